"""Convert the text columns that hold only plain numbers, such as -12.5, by blocks of columns.

A plain number has no thousands separator, plus sign or leading zero. Most columns of numbers are
written so. They need none of the patterns that `type_inference` matches against each cell of other
columns, and they get the same values as they would there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from potluck.data.column_blocks import join_columns, map_blocks
from potluck.data.readers import number_formats
from potluck.data.readers.number_formats import MissingCells

_SAMPLE_ROWS = 16
_LONG_ID_DIGITS = 16


@dataclass(frozen=True)
class PlainNumbers:
    """The numbers of one column, and what its cells show about the file's decimal mark."""

    numbers: pa.Array
    assumed_mark: str | None
    """The character that was read as a decimal mark, or None if no cell has a point or a comma."""
    mark: str | None
    """The decimal mark that the cells prove, or None if either could be meant, as in 1.234."""


def read_plain_numbers(
    table: pa.Table, positions: Sequence[int], missing: MissingCells
) -> dict[int, PlainNumbers]:
    """Return, by position, those of the text columns at `positions` that hold plain numbers."""
    if not (positions and len(table)):
        return {}
    columns = table.columns
    first_cells = join_columns(table.select(positions).slice(0, _SAMPLE_ROWS).columns)
    first_cells = missing.to_null(first_cells)
    point, comma = (_fits(first_cells, mark, len(positions)) for mark in ".,")
    shows_mark = dict(zip(positions, (point != comma).tolist(), strict=True))

    def read_block(block: Sequence[int]) -> Sequence[PlainNumbers | None]:
        return _read_block([columns[at] for at in block], [shows_mark[at] for at in block], missing)

    likely = [at for at, fits in zip(positions, point | comma, strict=True) if fits]
    converted = zip(likely, map_blocks(read_block, likely, len(table)), strict=True)
    return {at: plain for at, plain in converted if plain}


def _read_block(
    columns: list[pa.ChunkedArray], shows_mark: list[bool], missing: MissingCells
) -> list[PlainNumbers | None]:
    """Convert a block of columns. If some cell is no plain number, try each half on its own."""
    cells = join_columns(columns)
    # Most columns have no padding and no markers such as "NA", so first try them as they are.
    if not missing.has_own_markers and (found := _convert(cells, shows_mark)):
        return found
    if found := _convert(missing.to_null(cells), shows_mark):
        return found
    if not (half := len(columns) // 2):
        return [None]
    first = _read_block(columns[:half], shows_mark[:half], missing)
    return first + _read_block(columns[half:], shows_mark[half:], missing)


def _fits(cells: pa.Array, mark: str, column_count: int) -> NDArray[np.bool_]:
    """Return whether each column holds only numbers, if it is read with this decimal mark.

    `cells` holds `column_count` columns of equal length, one after another.
    """
    fits = pc.match_substring_regex(cells, number_formats.NUMBER[mark]).fill_null(True)
    return np.asarray(fits.to_numpy(zero_copy_only=False).reshape(column_count, -1).all(axis=1))


def _convert(cells: pa.Array, shows_mark: list[bool]) -> list[PlainNumbers | None] | None:
    """Convert a block of columns, or return None if a cell is neither empty nor a finite number.

    `cells` holds the columns one after another. `shows_mark` says for each column whether its first
    cells rule out one of the decimal marks. In the returned list, a column has None if it is empty,
    or if its digits may be codes or ids.
    """
    shape = len(shows_mark), len(cells) // len(shows_mark)
    _, offset_buffer, text_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(cells) + 1, 4 * cells.offset)
    lengths = np.diff(offsets)
    is_filled = lengths > 0
    if cells.null_count:
        is_filled &= cells.is_valid().to_numpy(zero_copy_only=False)
    if not is_filled.any():
        return [None] * shape[0]
    text = text_buffer.to_pybytes()
    mark = "," if b"," in text else "."
    if mark == "," and b"." in text:
        return None
    buffers = [_to_bitmap(is_filled), offsets, text.replace(b",", b".")]
    with_points = pa.Array.from_buffers(pa.string(), len(cells), list(map(pa.py_buffer, buffers)))
    try:
        parsed = with_points.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    values = np.where(is_filled, np.frombuffer(parsed.buffers()[1], np.float64, len(cells)), 0)
    if not np.isfinite(values).all():
        return None

    ends = offsets[:: shape[1]].tolist()
    has_mark = np.array([text.find(mark.encode(), *span) >= 0 for span in pairwise(ends)])
    is_shown = has_mark & shows_mark
    if (has_mark & ~is_shown).any():
        filled_cells = pc.if_else(is_filled, cells, None)
        is_shown = has_mark & ~_fits(filled_cells, number_formats.OTHER_MARK[mark], shape[0])
    may_be_codes = _start_like_codes(text, offsets[:-1], lengths).reshape(shape).any(axis=1)
    may_be_ids = ~has_mark & (lengths.reshape(shape).max(axis=1) >= _LONG_ID_DIGITS)
    is_filled = is_filled.reshape(shape)
    is_plain = is_filled.any(axis=1) & ~may_be_codes & ~may_be_ids
    columns = zip(
        _to_arrays(values.reshape(shape), is_filled), is_plain, has_mark, is_shown, strict=True
    )
    return [
        PlainNumbers(numbers, mark if marked else None, mark if shown else None) if plain else None
        for numbers, plain, marked, shown in columns
    ]


def _start_like_codes(
    text: bytes, starts: NDArray[np.int32], lengths: NDArray[np.int32]
) -> NDArray[np.bool_]:
    """Return whether each cell starts with a plus sign, or with a zero and another digit."""
    characters = np.frombuffer(text, np.uint8)
    first = characters.take(starts, mode="clip")
    found: NDArray[np.bool_] = first == ord("+")
    zeros = np.flatnonzero((first == ord("0")) & (lengths > 1))
    second = characters[starts[zeros] + 1]
    found[zeros] = (second >= ord("0")) & (second <= ord("9"))
    return found


def _to_arrays(values: NDArray[np.float64], is_filled: NDArray[np.bool_]) -> list[pa.Array]:
    """Return an array for each column of [columns, rows], of integers if its numbers are whole.

    Each array has buffers of its own. A slice of one large array would be sent to a worker process
    together with all the other columns' values.
    """
    is_whole = (np.floor(values) == values).all(axis=1)
    is_whole[is_whole] = np.abs(values[is_whole]).max(axis=1) < number_formats.MAX_WHOLE
    null_counts = (values.shape[1] - np.count_nonzero(is_filled, axis=1)).tolist()
    columns = zip(values, is_whole, _to_bitmap(is_filled), null_counts, strict=True)
    return [
        pa.Array.from_buffers(
            pa.int64() if whole else pa.float64(),
            len(own),
            [
                pa.py_buffer(bitmap) if nulls else None,
                pa.py_buffer(own.astype(np.int64) if whole else own),
            ],
            nulls,
        )
        for own, whole, bitmap, nulls in columns
    ]


def _to_bitmap(flags: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Pack booleans along the last axis, as Arrow stores which cells are filled."""
    return np.packbits(flags, axis=-1, bitorder="little")
