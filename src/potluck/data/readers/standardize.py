"""Give tables from every format the same column names, types and missing cells."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from potluck.core.errors import InputError
from potluck.data.column_blocks import is_standard_number, map_blocks, map_columns, to_floats
from potluck.data.readers import limits, number_formats
from potluck.data.readers.quantities import with_conventions
from potluck.data.readers.repeated_names import merge_equal_repeats, number_repeats
from potluck.data.readers.settings import ReadSettings
from potluck.data.readers.table_layout import refuse_duplicate_names
from potluck.data.readers.type_inference import to_integers_if_whole
from potluck.data.rows import Rows, normalize_name


def standardize_names(names: list[str], origin: str) -> list[str]:
    """Trim column names, number the empty ones, and tell repeated ones apart."""
    limits.check_limit(limits.MAX_COLUMNS, len(names), "columns", origin)
    names = [name.strip() or f"column {at}" for at, name in enumerate(names, 1)]
    names = number_repeats(names)
    refuse_duplicate_names(names, origin)
    return names


def standardize_rows(rows: Rows, settings: ReadSettings) -> Rows:
    """Return the rows with standard names and types, and with null in every missing cell.

    An empty table or an infinite number raises an error.
    """
    if not len(rows) or not rows.table.num_columns:
        raise InputError(f"{rows.origin} has no rows of data.")
    names = standardize_names(rows.table.column_names, rows.origin)
    verbatim = {normalize_name(name) for name in settings.verbatim}
    missing = number_formats.normalize_markers(settings.missing)
    columns = rows.table.columns

    def standardize_column(position: int) -> pa.ChunkedArray:
        name, stored = names[position], columns[position]
        column = _markers_to_null(_cast_to_standard_type(stored), missing, stored.type)
        is_parsed = column.type in (pa.int64(), pa.float64(), pa.bool_())
        if is_parsed and normalize_name(name) in verbatim:
            whole = to_integers_if_whole(column) if column.type == pa.float64() else column
            column = whole.cast(pa.string())
        if column.type == pa.float64() and (at := pc.index(pc.is_inf(column), True).as_py()) >= 0:
            raise InputError(
                f"Column {name!r} is infinite in row {rows.numbers[at]} of {rows.origin}. "
                f'Correct it, or add "{column[at].as_py()}" to data.missing.'
            )
        return pa.nulls(len(rows)) if column.null_count == len(rows) else column

    clean = _find_clean_numbers(rows.table, missing)
    others = [at for at, n in enumerate(names) if at not in clean or normalize_name(n) in verbatim]
    fields = list(rows.table.schema)
    for at, column in zip(others, map_columns(standardize_column, others, len(rows)), strict=True):
        columns[at], fields[at] = column, fields[at].with_type(column.type)
    named = zip(names, fields, strict=True)
    schema = pa.schema(pa.field(name, own.type, metadata=own.metadata) for name, own in named)
    table = merge_equal_repeats(pa.table(columns, schema=schema))
    return with_conventions(replace(rows, table=table), settings)


def _find_clean_numbers(table: pa.Table, markers: list[str]) -> set[int]:
    """Return the positions of the number columns that need no change of type or values.

    Such a column has at least one int64 or float64 value. No value is NaN, infinite, or one of
    `markers`, which are the user's texts for a missing cell.
    """
    columns, codes = table.columns, _numbers_among(markers)

    def are_clean(block: Sequence[int]) -> list[bool]:
        values = to_floats(table, block)
        usable = np.count_nonzero(np.isfinite(values) & ~np.isin(values, codes), axis=1).tolist()
        filled = (len(table) - columns[at].null_count for at in block)
        return [0 < count == own for count, own in zip(usable, filled, strict=True)]

    numeric = [at for at, column in enumerate(columns) if is_standard_number(column.type)]
    return set(compress(numeric, map_blocks(are_clean, numeric, len(table))))


def _numbers_among(markers: list[str]) -> list[float]:
    numbers = []
    for marker in markers:
        with suppress(ValueError):
            numbers.append(float(marker))
    return numbers


def _cast_to_standard_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast numbers to int64 or float64, and text to string.

    A column of numbers with too many digits for those types becomes text.
    """
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _cast_to_standard_type(column.cast(kind.value_type))
    if kind == pa.uint64() and (pc.max(column).as_py() or 0) >= 2**63:
        return column.cast(pa.string())
    if pa.types.is_integer(kind):
        return column.cast(pa.int64())
    if pa.types.is_decimal(kind):
        digits = column.cast(pa.string())
        is_id = pc.any(pc.match_substring_regex(digits, number_formats.LONG_ID)).as_py()
        return digits if is_id else digits.cast(pa.float64())
    if pa.types.is_floating(kind):
        return column.cast(pa.float64())
    if kind in (pa.large_string(), pa.string_view()):
        return column.cast(pa.string())
    return column


def _markers_to_null(
    column: pa.ChunkedArray, markers: list[str], stored: pa.DataType
) -> pa.ChunkedArray:
    """Replace blank cells, NaN and the user's missing-cell markers with null.

    `stored` is the column's type in the file, which may have rounded a marker such as -99.9.
    """
    if column.type == pa.string() and markers:
        absent = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(column)), pa.array(["", *markers]))
    elif column.type == pa.string():
        absent = pc.or_(pc.utf8_is_space(column), pc.equal(pc.binary_length(column), 0))
    elif column.type in (pa.int64(), pa.float64()):
        numbers = column.cast(pa.float64(), safe=False)
        absent = pc.is_nan(numbers)
        for value in map(pa.scalar, _numbers_among(markers)):
            if pa.types.is_floating(stored):
                value = value.cast(stored).cast(pa.float64())
            absent = pc.or_(absent, pc.equal(numbers, value))
    else:
        return column
    return pc.if_else(absent, None, column) if pc.any(absent).as_py() else column
