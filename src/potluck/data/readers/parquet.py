"""Read Parquet files."""

import re
from contextlib import suppress

import pyarrow as pa

from potluck.data.arrow_types import is_bytes_type, is_image_type
from potluck.data.readers import limits
from potluck.data.readers.arrow_features import with_class_names, with_image_column
from potluck.data.readers.source import ResolvedSource
from potluck.data.rows import Rows

_ROW_INDEX = re.compile(r"__index_level_\d+__")


def read(source: ResolvedSource) -> Rows:
    import pyarrow.parquet as pq  # a slow import

    with pq.ParquetFile(source.path) as file:
        metadata = file.metadata
        limits.check_limit(limits.MAX_COLUMNS, metadata.num_columns, "columns", source.origin)
        cells = metadata.num_rows * metadata.num_columns
        limits.check_limit(limits.MAX_CELLS, cells, "cells", source.origin)
        size = sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
        limits.check_limit(limits.MAX_BYTES, size, "unpacked bytes", source.origin)
        table = _without_row_index(file.read())
    return source.to_rows(_decode_text_columns(with_image_column(with_class_names(table))))


def read_column_names(source: ResolvedSource) -> list[str]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(source.path) as file:
        table = file.schema_arrow.empty_table()
        if any(map(is_image_type, table.schema.types)) and file.metadata.num_rows:
            table = pa.Table.from_batches([next(file.iter_batches(batch_size=64))])
    return list(with_image_column(_without_row_index(table)).column_names)


def _without_row_index(table: pa.Table) -> pa.Table:
    """Drop the column in which pandas saves the row numbers of a shuffled or filtered frame."""
    names = enumerate(table.column_names)
    return table.select([at for at, name in names if not _ROW_INDEX.fullmatch(name)])


def _decode_text_columns(table: pa.Table) -> pa.Table:
    """Turn columns of UTF-8 bytes into text.

    Some databases export text as bytes, which would be taken for images.
    """
    for at, field in enumerate(table.schema):
        if is_bytes_type(field.type):
            with suppress(pa.ArrowInvalid):
                table = table.set_column(at, field.name, table[at].cast(pa.string()))
    return table
