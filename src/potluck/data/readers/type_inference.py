"""Infer which columns hold numbers or booleans, and convert them.

CSV files give their cells as text. Workbooks, JSON and openers give Python values, which are typed
by the same rules, so that a table reads the same in every format.
"""

import datetime
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from potluck.core.errors import InputError
from potluck.data.column_blocks import map_columns
from potluck.data.fingerprints import record_nested_types
from potluck.data.readers import limits, number_formats
from potluck.data.readers.plain_numbers import PlainNumbers, read_plain_numbers
from potluck.data.readers.settings import ReadSettings
from potluck.data.readers.source import ResolvedSource
from potluck.data.readers.table_layout import refuse_duplicate_names
from potluck.data.rows import Indices, Rows, normalize_name

StoredAsFloat = dict[str, pa.Array]
"""A mask, by column name, of the cells that the file stores as floats and not as text.

The decimal mark of such a cell is always a point, whichever mark the file's text uses.
"""
_NESTED = (list, tuple, dict, np.ndarray)
_TOOL_ARGUMENT_KEYS = ("arguments", "parameters", "input_schema")


def infer_types(
    rows: Rows,
    settings: ReadSettings,
    stored_floats: StoredAsFloat | None = None,
    usual_mark: str | None = ".",
) -> Rows:
    """Turn text columns into numbers or booleans where every cell allows it.

    `stored_floats` marks the cells that the file stored as floats. `usual_mark` is the decimal mark
    that this kind of file normally uses, or None if it has no normal one.
    """
    names, columns = rows.table.column_names, rows.table.columns
    floats = stored_floats or {}
    verbatim = {normalize_name(name) for name in settings.verbatim}
    missing = number_formats.MissingCells(settings.missing)
    positions = [
        at
        for at, name in enumerate(names)
        if columns[at].type == pa.string() and normalize_name(name) not in verbatim
    ]

    def as_number_column(at: int) -> _NumberColumn:
        return _NumberColumn(rows, names[at], missing.to_null(columns[at]), floats.get(names[at]))

    def infer_column(at: int) -> pa.ChunkedArray | _NumberColumn:
        distinct = missing.to_null(columns[at].unique()).drop_null()
        if not len(distinct):
            return pa.nulls(len(rows))
        if _all(pc.is_in(pc.ascii_lower(distinct), pa.array(["true", "false"]))):
            return pc.equal(pc.ascii_lower(missing.to_null(columns[at])), "true")
        if names[at] in floats or _any(
            pc.match_substring_regex(distinct, number_formats.ANY_NUMBER)
        ):
            column = as_number_column(at)
            return column if column.holds_numbers() else columns[at]
        return columns[at]

    def to_typed(at: int) -> pa.ChunkedArray:
        column = inferred[at]
        if isinstance(column, PlainNumbers):
            mark = column.mark or file_mark or usual_mark
            if column.assumed_mark in (None, mark):
                return column.numbers
            column = as_number_column(at)
        if isinstance(column, _NumberColumn):
            return column.parse(column.mark or file_mark or column.assume_mark(usual_mark))
        return column

    only_text = [at for at in positions if names[at] not in floats]
    inferred: dict[int, Any] = dict(read_plain_numbers(rows.table, only_text, missing))
    others = [at for at in positions if at not in inferred]
    inferred |= zip(others, map_columns(infer_column, others, len(rows)), strict=True)
    shown = {
        column.mark: at
        for at in positions
        if isinstance(column := inferred[at], PlainNumbers | _NumberColumn) and column.mark
    }
    if len(shown) == 2 and usual_mark == "." and not settings.decimal:
        raise as_number_column(shown[","]).unlike_points_error(names[shown["."]])
    file_mark = next(iter(shown)) if len(shown) == 1 else settings.decimal
    for at, typed in zip(positions, map_columns(to_typed, positions, len(rows)), strict=True):
        columns[at] = typed
    return replace(rows, table=pa.table(columns, names))


def to_integers_if_whole(numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the numbers as integers if they are all whole.

    Formats differ in whether they write 63 or 63.0, so that cannot decide a column's type.
    """
    is_exact = pc.less(pc.abs(numbers), number_formats.MAX_WHOLE)
    whole = pc.and_(pc.equal(pc.floor(numbers), numbers), is_exact)
    return numbers.cast(pa.int64()) if _all(whole) else numbers


class _NumberColumn:
    """A column of text that may hold numbers. Its cells are trimmed, and null where missing."""

    def __init__(
        self, rows: Rows, name: str, cells: pa.ChunkedArray, stored_floats: pa.Array | None
    ):
        self.rows, self.name, self.cells, self.stored_floats = rows, name, cells, stored_floats
        self._fits_mark = {
            mark: self._match(pattern) for mark, pattern in number_formats.NUMBER.items()
        }
        if stored_floats is not None:
            self._fits_mark = {
                mark: pc.or_(fit, stored_floats) for mark, fit in self._fits_mark.items()
            }
        self._marks = [mark for mark, fit in self._fits_mark.items() if _all(fit)]

    @property
    def mark(self) -> str | None:
        """The decimal mark, if only one fits all the cells."""
        return self._marks[0] if len(self._marks) == 1 else None

    def holds_numbers(self) -> bool:
        """Return whether the column is numeric. Numbers mixed with stray text raise an error."""
        number = pc.or_(*self._fits_mark.values())
        if not _any(number) or _any(self._match(number_formats.DIGIT_CODE)):
            return False
        if _any(self._match(number_formats.LONG_ID)) and _all(self._match("^[^.,]*$")):
            return False
        if not _all(number):
            self._refuse_stray_text(number)
            return False
        if not self._marks:
            comma, point = (
                self._describe_first(pc.invert(fit)) for fit in self._fits_mark.values()
            )
            raise InputError(
                f"Column {self.name!r} mixes decimal marks: {point} and {comma}. "
                "Use one mark in the file, or list the column in data.verbatim."
            )
        return True

    def assume_mark(self, usual: str | None) -> str:
        """Return "." as the decimal mark of a column for which neither file nor user gives one.

        Raise an error if the value of any cell depends on that choice. `usual` is the mark that
        this kind of file normally uses. If it is ".", a cell such as 1.234 raises no error.
        """
        ambiguous = self._match(number_formats.AMBIGUOUS_NUMBER)
        if self.stored_floats is not None:
            ambiguous = pc.and_not(ambiguous, self.stored_floats)
        if usual == ".":
            ambiguous = pc.and_(ambiguous, pc.match_substring(self.cells, ","))
        if _any(ambiguous):
            raise InputError(
                f"In column {self.name!r}, {self._describe_first(ambiguous)} may have a decimal "
                'mark or a thousands separator. Set data.decimal to the decimal mark, "." or ",".'
            )
        return "."

    def parse(self, mark: str) -> pa.ChunkedArray:
        """Return the cells as numbers, read with this decimal mark."""
        plain = self.cells
        for old, new in [(number_formats.OTHER_MARK[mark], ""), (",", ".")]:
            plain = pc.replace_substring(plain, old, new)
        if self.stored_floats is not None:
            plain = pc.if_else(self.stored_floats, self.cells, plain)
        try:
            return to_integers_if_whole(plain.cast(pa.float64()))
        except pa.ArrowInvalid:
            plain = pc.replace_substring_regex(plain, f"[{number_formats.GROUP_SEPARATORS}]", "")
            plain = pc.replace_substring(plain, number_formats.MINUS, "-")
            return to_integers_if_whole(plain.cast(pa.float64()))

    def unlike_points_error(self, other: str) -> InputError:
        """Return the error for this column's decimal commas, if column `other` has points."""
        comma = self._describe_first(pc.invert(self._fits_mark["."]))
        return InputError(
            f"Column {self.name!r} has {comma}, but column {other!r} has decimal points. "
            'Set data.decimal = "," if that is a number, or list the column in data.verbatim.'
        )

    def _refuse_stray_text(self, number: pa.ChunkedArray) -> None:
        """Raise an error if the cells that are not numbers look like typos or missing values.

        `number` marks the cells that are numbers.
        """
        numbers, others = self.cells.filter(number), self.cells.filter(pc.invert(number))
        rare = len(others) <= max(1, len(numbers) // 50) < len(numbers)
        marker_like = len(others.unique()) <= 3 and len(numbers.unique()) > 10
        if (
            rare
            or marker_like
            or _all(pc.or_(number, self._match(number_formats.ACCOUNTING_NEGATIVE)))
        ):
            stray = self._describe_first(pc.invert(number))
            raise InputError(
                f"Column {self.name!r} holds numbers, but also {stray}. "
                "Correct or delete that, add it to data.missing if it marks a missing cell, "
                "or list the column in data.verbatim (in task.categorical, if it holds categories)."
            )

    def _match(self, pattern: str) -> pa.ChunkedArray:
        return pc.match_substring_regex(self.cells, pattern)

    def _describe_first(self, mask: pa.ChunkedArray) -> str:
        """Quote the first cell that `mask` marks, and name its row, for a message."""
        at = pc.index(mask, True).as_py()
        cell = self.cells[at].as_py()[:60]
        return f"{cell!r} in row {self.rows.numbers[at]} of {self.rows.origin}"


def _all(mask: pa.ChunkedArray) -> bool:
    return bool(pc.all(mask, min_count=0).as_py())


def _any(mask: pa.ChunkedArray) -> bool:
    return bool(pc.any(mask, min_count=0).as_py())


def records_to_columns(
    records: Sequence[Any], numbers: Indices, origin: str
) -> dict[str, list[Any]]:
    """Turn a dict for each row into a list for each column. An absent key is a missing cell.

    `numbers` are the rows' numbers and `origin` is their file's name, both for error messages.
    """
    names: dict[str, Any] = {}
    for number, record in zip(numbers, records, strict=True):
        if not isinstance(record, Mapping):
            raise InputError(
                f"Row {number} of {origin} should be an object with a key for each column, "
                f"not {record!r:.60}."
            )
        names.update(record)
    refuse_duplicate_names(list(map(str, names)), origin)
    limits.check_limit(limits.MAX_COLUMNS, len(names), "columns", origin)
    limits.check_limit(limits.MAX_PYTHON_CELLS, len(names) * len(records), "cells", origin)
    return {str(name): [record.get(name) for record in records] for name in names}


def columns_to_rows(
    columns: Mapping[str, Sequence[Any]], numbers: Indices, source: ResolvedSource
) -> Rows:
    """Return columns of Python values as `Rows`, typed as the same cells would be in a CSV file."""
    arrays: dict[str, pa.Array] = {}
    stored_floats: StoredAsFloat = {}
    nested_types: dict[str, pa.DataType] = {}
    for name, values in columns.items():
        kinds = set(map(type, values)) - {type(None)}
        if kinds <= {str}:
            arrays[name] = pa.array(values, pa.string())
        elif kinds <= {int, float} and (exact := _exact_numbers(values)) is not None:
            arrays[name] = exact
        elif any(issubclass(kind, (*_NESTED, bytes)) for kind in kinds):
            arrays[name] = _nested_array(values, source.origin)
            # Arrow gives all dicts in one place the same keys, in the same order and with the same
            # types. One tool call's arguments would then change another's.
            is_verbatim = normalize_name(name) in map(normalize_name, source.settings.verbatim)
            if is_verbatim and pa.types.is_nested(arrays[name].type) and _has_arguments(values):
                nested_types[name], arrays[name] = arrays[name].type, _json_array(values)
        else:
            arrays[name] = pa.array([to_cell_text(value) for value in values], pa.string())
            stored_floats[name] = pa.array([isinstance(value, float) for value in values])
    rows = Rows(pa.table(arrays), source.origin, numbers)
    rows = infer_types(rows, source.settings, stored_floats)
    return replace(rows, table=record_nested_types(rows.table, nested_types))


def to_cell_text(value: object) -> str | None:
    """Return a value as a CSV file would hold it, or None if it is missing."""
    match value:
        case float() if value.is_integer() and abs(value) < number_formats.MAX_WHOLE:
            return str(int(value))
        case None:
            return None
        case float() if value != value:
            return None
        case datetime.datetime() if value.time() == datetime.time() and value.tzinfo is None:
            return value.date().isoformat()
        case _:
            return str(value)


def _exact_numbers(values: Sequence[Any]) -> pa.Array | None:
    """Return the values as numbers, or None if some are so long that they may be ids."""
    try:
        numbers = pa.array(values, pa.float64())
    except (pa.ArrowInvalid, OverflowError):
        return None
    if pc.any(pc.greater_equal(pc.abs(numbers), number_formats.MAX_WHOLE)).as_py():
        return None
    return to_integers_if_whole(pc.if_else(pc.is_nan(numbers), None, numbers))


def _nested_array(values: Sequence[Any], origin: str) -> pa.Array:
    """Return lists and dicts as a nested Arrow array, or as JSON text if their shapes differ."""
    level, depth = values, 0
    while level := [value for value in level if isinstance(value, list | tuple | dict)]:
        depth += 1
        limits.check_limit(limits.MAX_DEPTH, depth, "levels of nesting", origin)
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(values)
    return _json_array(values)


def _json_array(values: Sequence[Any]) -> pa.Array:
    return pa.array([_to_json_text(value) for value in values], pa.string())


def _has_arguments(value: object) -> bool:
    """Return whether a value has, at any depth, a dict under one of `_TOOL_ARGUMENT_KEYS`."""
    if isinstance(value, dict):
        if any(isinstance(value.get(key), dict) for key in _TOOL_ARGUMENT_KEYS):
            return True
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(_has_arguments, value))


def _to_json_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
