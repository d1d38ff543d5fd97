"""`potluck predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from potluck.cli.output import write_csv
from potluck.core import disk
from potluck.core.errors import InputError
from potluck.data.rows import Rows


def kept_columns(rows: Rows, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    return {name: _plain(rows.column(name)) for name in names}


def beside(kept: dict[str, pa.ChunkedArray], predictions: pa.Table) -> pa.Table:
    """A kept column that is named like a prediction's is marked as the input's."""
    for position, (name, column) in enumerate(kept.items()):
        while name in predictions.column_names:
            name = f"input_{name}"
        predictions = predictions.add_column(position, name, column)
    return predictions


def write_file(table: pa.Table, out: Path) -> None:
    try:
        with disk.replacing(out) as draft:
            if out.suffix.lower() == ".parquet":
                pq.write_table(table, draft)
            else:
                with draft.open("w", encoding="utf-8", newline="") as file:
                    write_table(table, file)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}.") from error


def write_table(table: pa.Table, file: TextIO) -> None:
    rows = (
        row
        for batch in table.to_batches(max_chunksize=10_000)
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    )
    write_csv(table.column_names, rows, file)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """An image is known by its path."""
    if pa.types.is_struct(column.type) and "path" in column.type.names:
        return column.flatten()[column.type.get_field_index("path")]
    return column
