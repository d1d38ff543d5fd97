"""Find the header above a table in a text file or sheet, and refuse a row of totals below it."""

import math
import re
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from potluck.core.errors import InputError, abbreviate
from potluck.data.column_blocks import is_standard_number
from potluck.data.readers import limits, number_formats
from potluck.data.readers.repeated_names import number_repeats
from potluck.data.readers.source import ResolvedSource
from potluck.data.rows import Rows, normalize_name

_SAMPLE_ROWS = 200
_FilledRows = dict[int, list[str]]
"""The rows that are not blank, by row number. Their cells are trimmed."""
_TOTALS_TITLE = re.compile(
    r"\s*(grand )?(totals?|totale|totaal|sum|summe|somme|gesamt)\b", re.IGNORECASE
)


@dataclass(frozen=True)
class TableHeader:
    """The column names of a table, and the row in which they stand."""

    row: int
    """The last row above the data, counting from 1: the header or a title. It is 0 if none is."""
    names: list[str]
    """The name of the column at each position, or "" where there is no column."""
    is_in_file: bool = True
    """Whether the names come from the file, and not from `data.columns`."""

    @property
    def columns(self) -> dict[str, int]:
        """The position of each named column."""
        return {name: position for position, name in enumerate(self.names) if name}


def header_sample_rows(source: ResolvedSource) -> int:
    """Return how many of a file's first rows `find_header` needs to see."""
    return (source.settings.header_row or 0) + _SAMPLE_ROWS


def find_header(first_rows: list[list[str]], source: ResolvedSource) -> TableHeader:
    """Return the header that the settings state, or else the one that the first rows show."""
    limits.check_limit(
        limits.MAX_COLUMNS, max(map(len, first_rows), default=0), "columns", source.origin
    )
    trimmed = (list(map(str.strip, row)) for row in first_rows)
    filled = {number: cells for number, cells in enumerate(trimmed, 1) if any(cells)}
    if not filled:
        raise InputError(f"{source.origin} is empty.")
    row, given = source.settings.header_row, source.settings.columns
    if row and row not in filled:
        raise InputError(f"data.header_row is {row}, but that row of {source.origin} is empty.")
    if given:
        wanted = set(map(normalize_name, given))
        matching = (
            number
            for number, cells in filled.items()
            if set(map(normalize_name, filter(None, cells))) == wanted
        )
        if not (row := next(matching, None)):
            return _header_from_settings(given, filled, source)
    row = row or _guess_header_row(filled, source)
    names = number_repeats(_header_names(row, filled, source))
    refuse_duplicate_names([name for name in names if name], source.origin)
    return TableHeader(row, names)


def refuse_duplicate_names(names: list[str], origin: str) -> None:
    """Raise an error if two column names differ only in case or spacing."""
    seen: dict[str, str] = {}
    for name in names:
        if normalize_name(name) in seen:
            raise InputError(
                f"{origin} has two columns of the same name, {seen[normalize_name(name)]!r} "
                f"and {name!r}. Rename one."
            )
        seen[normalize_name(name)] = name


def _header_from_settings(
    names: list[str], filled: _FilledRows, source: ResolvedSource
) -> TableHeader:
    """Return `data.columns` as the header, unless the file seems to have a header of its own."""
    refuse_duplicate_names(names, "data.columns")
    data_rows = (n for n in filled if not _is_title(n, filled, len(names)))
    first = next(data_rows, min(filled))
    if not source.settings.header_row and _names_number_columns(first, filled, source):
        raise InputError(
            f"data.columns is for a file with no header, but "
            f"{_describe_row(first, filled, source)} looks like one. Remove data.columns, or set "
            f"data.header_row = {first} to replace the file's names."
        )
    above = source.settings.header_row or first - 1
    return TableHeader(above, [name.strip() for name in names], is_in_file=False)


def _is_title(row: int, filled: _FilledRows, width: int) -> bool:
    """Return whether a row is one text that cannot be a row of a table with `width` columns."""
    text, *others = filled[row]
    if width == 1 or any(others) or number_formats.is_number(text):
        return False
    # A spreadsheet pads a title with empty cells, so there only the cells below can tell.
    below = [cells[0] for n, cells in filled.items() if n > row and cells[0] and any(cells[1:])]
    above_numbers = sum(map(number_formats.is_number, below)) > len(below) / 2
    return not others or above_numbers


def _guess_header_row(filled: _FilledRows, source: ResolvedSource) -> int:
    row = _first_full_row(filled)
    # What lies right above a full row may be a title, or a header that lacks a name.
    above = list(filter(None, filled.get(row - 1, [])))
    if len(above) > 1 and not _names_number_columns(row, filled, source):
        row -= 1
    if not _names_number_columns(row, filled, source) and _looks_like_data(row, filled):
        raise InputError(
            f"{source.origin} seems to have no header: {_describe_row(row, filled, source)} "
            f"looks like data. Name the columns in data.columns, or set data.header_row = {row} "
            "if that row does hold their names."
        )
    return row


def _first_full_row(filled: _FilledRows) -> int:
    """Return the number of the first row that has a cell in every well-filled column.

    A column is well filled if most rows have a cell in it. The leftmost column is not required.
    """
    wide = {n: cells for n, cells in filled.items() if any(cells[1:])}
    if not wide or (len(wide) < len(filled) / 3 and min(wide) > 10):
        return min(filled)
    has_cell = np.zeros((len(wide), max(map(len, wide.values()))), bool)
    for own, cells in zip(has_cell, wide.values(), strict=True):
        own[: len(cells)] = all(cells) or list(map(bool, cells))
    use = has_cell.sum(axis=0)
    is_needed = use > len(wide) / 2
    is_needed[use.nonzero()[0][0]] = False
    return next(compress(wide, map(np.all, has_cell[:, is_needed])), min(wide))


def _names_number_columns(row: int, filled: _FilledRows, source: ResolvedSource) -> bool:
    """Return whether a row looks like a header, with a word above some column of numbers."""
    missing = {
        "",
        *number_formats.MISSING_MARKERS,
        *number_formats.normalize_markers(source.settings.missing),
    }
    cells = {at: cell for at, cell in enumerate(filled[row]) if cell.lower() not in missing}
    numbers = {at: cell for at, cell in cells.items() if number_formats.is_number(cell)}
    words = [at for at in cells if at not in numbers]
    if len(words) <= len(numbers) and not _are_consecutive(list(numbers.values())):
        return False
    columns = (
        [cell for cell in _cells_below(row, position, filled) if cell.lower() not in missing]
        for position in words
    )
    return any(column and all(map(number_formats.is_number, column)) for column in columns)


def _are_consecutive(cells: list[str]) -> bool:
    """Return whether the cells count upwards, as numbered columns do: 0, 1, 2 or 2019, 2020."""
    if len(cells) < 2 or not re.fullmatch("[0-9]{1,4}", cells[0]):
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def _looks_like_data(row: int, filled: _FilledRows) -> bool:
    """Return whether a row holds a number, or a value that comes again further down its column."""
    return any(
        number_formats.is_number(cell) or cell in _cells_below(row, position, filled)
        for position, cell in enumerate(filled[row])
    )


def _header_names(row: int, filled: _FilledRows, source: ResolvedSource) -> list[str]:
    """Return the names in the header row, with a made-up name for some unnamed columns.

    An unnamed first column gets a name, because pandas and R write their row index that way. If
    `data.header_row` is set, every unnamed column that has cells gets one.
    """
    names = list(filled[row])
    first_named = next(position for position, name in enumerate(names) if name)
    for position, name in enumerate(names):
        may_be_unnamed = position == first_named - 1 or source.settings.header_row
        if not name and may_be_unnamed and _cells_below(row, position, filled):
            names[position] = f"column {position + 1}"
    return names


def unnamed_cell_error(
    cell: object, position: int, row: int, header: TableHeader, origin: str
) -> InputError:
    """Return the error for a value that stands under no column name."""
    found = f"Row {row} of {origin} has {cell!r:.60} in column {position + 1}"
    if not header.is_in_file:
        return InputError(f"{found}, but data.columns names only {len(header.names)}.")
    return InputError(
        f"{found}, which has no name in row {header.row}. Name the column or clear it; "
        "if the names are in another row, set data.header_row."
    )


def _cells_below(row: int, position: int, filled: _FilledRows) -> list[str]:
    below = (cells[position] for n, cells in filled.items() if n > row and position < len(cells))
    return list(filter(None, below))


def _describe_row(row: int, filled: _FilledRows, source: ResolvedSource) -> str:
    cells = abbreviate([cell[:30] for cell in filled[row] if cell], 6)
    return f"row {row} of {source.origin} ({cells})"


def refuse_totals_row(rows: Rows) -> Rows:
    """Return the rows unchanged, or raise an error if the last is a row of totals.

    Such a row would otherwise be learned as an example.
    """
    if len(rows) < 3:
        return rows
    last = [
        column[-1].as_py() for column in rows.table.columns if not is_standard_number(column.type)
    ]
    titles = [cell for cell in last if isinstance(cell, str) and _TOTALS_TITLE.match(cell)]
    if titles and any(_ends_in_its_sum(column) for column in rows.table.columns):
        raise InputError(
            f"Row {rows.numbers[-1]} of {rows.origin} ({titles[0][:60]!r}) adds up the rows above "
            "it, so it is not an example. Delete it."
        )
    return rows


def _ends_in_its_sum(column: pa.ChunkedArray) -> bool:
    if not is_standard_number(column.type):
        return False
    above, last = column[:-1], column[-1].as_py()
    if not last or pc.sum(pc.not_equal(above, 0), min_count=0).as_py() < 2:
        return False
    return math.isclose(pc.sum(above).as_py(), last, rel_tol=1e-6)
