"""`potluck predict`."""

import csv
import re
import sys
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from potluck.core import disk
from potluck.core.errors import InputError
from potluck.engine.recipes.reading import parse_reading
from potluck.engine.results.site_models import open_model
from potluck.tracking.terminal import notify

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?")


def predict_file(
    run: Path,
    file: str,
    out: Path | None,
    keep: list[str],
    best: bool,
    site: str | None,
    assignments: list[str],
) -> None:
    reading = parse_reading(assignments)
    if out and out.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--out should end in .csv or .parquet, which {out} does not.")
    if out and out.exists():
        raise InputError(f"{out} exists. Give another --out, or delete it.")
    model = open_model(run, best, site)
    rows = model.read(file, reading)
    kept = [(name, rows.column(name)) for name in keep]
    table = model.predict(rows)
    for position, (name, column) in enumerate(kept):
        table = table.add_column(position, name, _plain(column))
    if out is None:
        write_csv(table, sys.stdout)
    else:
        _write_file(table, out)
        notify(f"Wrote {len(table):,} predictions to {out}.")


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """An image is known by its path."""
    if pa.types.is_struct(column.type) and "path" in column.type.names:
        return column.flatten()[column.type.get_field_index("path")]
    return column


def _write_file(table: pa.Table, out: Path) -> None:
    try:
        with disk.replacing(out) as draft:
            if out.suffix.lower() == ".parquet":
                pq.write_table(table, draft)
            else:
                with draft.open("w", encoding="utf-8", newline="") as file:
                    write_csv(table, file)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}.") from error


def write_csv(table: pa.Table, file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, table.column_names))
    for batch in table.to_batches(max_chunksize=10_000):
        columns = (map(_cell, column.to_pylist()) for column in batch.columns)
        writer.writerows(zip(*columns, strict=True))


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe, which keeps it text."""
    if isinstance(value, list):
        value = "; ".join(map(str, value))
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
