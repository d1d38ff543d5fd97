"""Read a column as numbers or as categories, whichever type its file gave it.

A cell has two string forms. Its spelling (`cell_text`) is what the user sees. Its key (`cell_key`)
is what is compared, so that different spellings of one value are one category.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from potluck.core.errors import CellError, InputError, abbreviate
from potluck.data.column_blocks import is_standard_number, to_floats
from potluck.data.readers import quantities
from potluck.data.readers.number_formats import MISSING_MARKERS
from potluck.data.rows import Indices, RowMask, Rows, normalize_name

Floats = NDArray[np.float64]

BLANKS = frozenset({"", "?"})
"""The spellings that mean a missing value in any column."""
MISSING_NUMBERS = BLANKS.union(MISSING_MARKERS)
"""The keys that mean a missing value in a column of numbers. In text, only `BLANKS` do."""
MAX_MAGNITUDE = 1e100
"""The largest number that a cell may hold. Beyond it, squares would overflow."""
UNCLEAR_HINT = (
    'Set data.day_first (true or false) for dates, or data.decimal ("." or ",") for amounts'
)

_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*|,([0-9]{1,2}|[0-9]{4,}))?|\.[0-9]+)")
_SCIENTIFIC = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)e[+-]?[0-9]+|inf|infinity)")
_COMMA_NUMBER = re.compile(r"[+-]?[0-9][0-9.]*,[0-9][0-9,.]*")


def cell_text(value: object) -> str:
    """Return a cell's spelling: its text with the spacing tidied, or "" if it is missing."""
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return _shortest_decimal(repr(value))
    text = " ".join(str(value).split())
    return "" if text in BLANKS else text


@lru_cache(maxsize=2**16, typed=True)
def cell_key(value: object) -> str:
    """Return the key by which a cell is compared.

    1, 1.0 and "1,0" have the same key. "Yes" and " yes" also have the same key.
    """
    name = normalize_name(cell_text(value))
    return _shortest_decimal(name.replace(",", ".")) if is_number(name) else name


def _shortest_decimal(number: str) -> str:
    """Return a number as plain digits, with no exponent and no trailing zeros."""
    digits = f"{Decimal(number):zf}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def is_number(name: str) -> bool:
    """Return whether a result of `cell_key` is a number. Codes like "007" and "2e1" are not."""
    return _NUMBER.fullmatch(name) is not None


def has_commas(name: str) -> bool:
    """Return whether a cell's key is a number with a comma, such as "1,250".

    The comma may be a decimal mark or separate thousands. Only the file's reader can tell which.
    """
    return _COMMA_NUMBER.fullmatch(name) is not None


def to_float(name: str) -> float | None:
    """Return a cell's key as a float: NaN if the cell is missing, and None if it is no number."""
    if name in MISSING_NUMBERS:
        return math.nan
    return float(name) if is_number(name) or _SCIENTIFIC.fullmatch(name) else None


def natural_order(name: str) -> tuple[bool, float, str]:
    """Return the sort key that puts numbers first, by value, and then words."""
    return (False, float(name), name) if is_number(name) else (True, 0, name)


def counts_by_key(counts: Mapping[str, int]) -> Counter[str]:
    """Add up the counts of all spellings of one value, and return the totals by `cell_key`."""
    totals: Counter[str] = Counter()
    for spelling, count in counts.items():
        totals[cell_key(spelling)] += count
    return totals


def usual_spellings(counts: Mapping[str, int]) -> list[str]:
    """Return each category once, in natural order, in the spelling that has the most rows."""
    usual: dict[str, str] = {}
    for spelling in sorted(counts, key=lambda spelling: (-counts[spelling], spelling)):
        usual.setdefault(cell_key(spelling), spelling)
    keys = sorted(usual, key=natural_order)
    return keys if all(map(is_number, keys)) else [usual[name] for name in keys]


def is_numeric_type(data_type: pa.DataType) -> bool:
    """Return whether an Arrow type converts to numbers without parsing any text."""
    if is_standard_number(data_type):
        return True
    types = pa.types
    plain = (
        types.is_integer(data_type) or types.is_floating(data_type) or types.is_boolean(data_type)
    )
    return bool(plain or types.is_null(data_type) or types.is_decimal(data_type))


@dataclass(frozen=True)
class CategoricalColumn:
    """A column as its distinct values and a code for each row.

    Work on text is then done once for each value, and not for each row.
    """

    spellings: list[str]
    codes: Indices
    """Each row's index in `spellings`."""

    @classmethod
    def of(cls, cells: pa.Array | pa.ChunkedArray) -> Self:
        if isinstance(cells, pa.ChunkedArray):
            cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        if pa.types.is_null(cells.type):
            return cls([""], np.zeros(len(cells), np.int64))
        if pa.types.is_temporal(cells.type) or cells.type == pa.float32():
            cells = cells.cast(pa.string())
        return cls.from_encoded(cells.dictionary_encode(null_encoding="encode"))

    @classmethod
    def from_encoded(cls, encoded: pa.DictionaryArray) -> Self:
        spellings = [cell_text(value) for value in encoded.dictionary.to_pylist()]
        return cls(spellings, encoded.indices.to_numpy())

    def map(self, function: Callable[[str], Any], dtype: type) -> NDArray[Any]:
        """Apply `function` to each row's `cell_key`, and return the results as an array."""
        values = [function(cell_key(spelling)) for spelling in self.spellings]
        return np.array(values, dtype).take(self.codes)

    def lookup(self, known: Mapping[str, int]) -> Indices:
        """Return the number that `known` gives each row's key, or -1 if it has none."""
        return self.map(lambda name: known.get(name, -1), np.int64)

    def ranks(self) -> Indices:
        """Return each row's index among the column's keys, in their natural order."""
        return self._spelling_ranks().take(self.codes)

    def _spelling_ranks(self) -> Indices:
        keys = list(map(cell_key, self.spellings))
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys), key=natural_order))}
        return np.array([ranks[key] for key in keys], np.int64)

    def crosstab(self, other: "CategoricalColumn", among: RowMask) -> Indices:
        """Count the rows that have each pair of keys, one of this column and one of `other`.

        Only the rows in the mask `among` are counted. The result has a row for each key of this
        column and a column for each key of `other`, both in the order of `ranks`.
        """
        own, theirs = self._spelling_ranks(), other._spelling_ranks()
        height, width = own.max() + 1, theirs.max() + 1
        pairs = (own * width).astype(np.int32).take(self.codes)
        pairs += theirs.astype(np.int32).take(other.codes)
        counted = pairs if among.all() else pairs[among]
        return np.bincount(counted, minlength=height * width).reshape(height, width)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of rows that have each of the `spellings`."""
        sizes: list[int] = np.bincount(self.codes).tolist()
        return sizes

    def counts(self) -> Counter[str]:
        """Return the number of rows with each spelling, leaving out missing cells."""
        counts: Counter[str] = Counter()
        for spelling, count in zip(self.spellings, self.sizes, strict=False):
            if spelling:
                counts[spelling] += count
        return counts

    def quote(self, indices: Indices) -> str:
        """Return a few distinct values of the rows at `indices`, for an error message."""
        spellings = dict.fromkeys(self.spellings[code] for code in self.codes[indices])
        return abbreviate([repr(spelling[:40]) for spelling in spellings], 4)


def read_categories(rows: Rows, column: str) -> CategoricalColumn:
    """Read a column as categories. A column of lists or records is refused."""
    cells = rows.column(column)
    if pa.types.is_nested(getattr(cells.type, "storage_type", cells.type)):
        raise InputError(
            f"Column {column!r} of {rows.origin} holds {cells.type}, but it must have one number "
            "or text in each row. Choose other columns with task.features and task.label."
        )
    if not (pa.types.is_string(cells.type) or is_standard_number(cells.type)):
        return CategoricalColumn.of(cells)
    key = "categories", rows.position(column)
    return rows.remember(key, lambda: CategoricalColumn.from_encoded(rows.encoded(column)))


def read_numbers(rows: Rows, columns: Sequence[str], hint: str) -> Floats:
    """Read columns as an array of [columns, rows], with NaN where a cell is missing.

    Dates, money and percentages are converted as `parse_keys` says. A cell with other text raises
    an error. `hint` is added to the end of that error, as advice for a user who did not mean the
    column to hold numbers.
    """
    positions = list(map(rows.standard_numbers.get, columns))
    if None not in positions:
        values = to_floats(rows.table, cast(list[int], positions))
    else:
        values = np.empty((len(columns), len(rows)))
        for index, column in enumerate(columns):
            cells = rows.column(column)
            is_numeric = is_numeric_type(cells.type)
            values[index] = cells.to_numpy() if is_numeric else _parse_numbers(rows, column, hint)
    largest = max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0))
    if largest > MAX_MAGNITUDE:
        infinite = np.abs(values) > MAX_MAGNITUDE
        index = int(infinite.any(axis=1).argmax())
        raise InputError(
            f"Column {columns[index]!r} is infinite, or beyond {MAX_MAGNITUDE:g}, in "
            f"{rows.locate(np.flatnonzero(infinite[index]))}. Correct or empty those cells."
        )
    return values


def parse_keys(counts: Mapping[str, int], rows: Rows) -> dict[str, float | None]:
    """Return the number that each key of a column stands for, in the manner of `to_float`.

    `counts` has the number of cells with each key, and `rows` knows how their file writes dates and
    amounts. If most cells are dates, they become days since 1970. If most are percentages, they
    become shares. A plain number among either is a mistake, but not among amounts of money.
    """
    values = {key: to_float(key) for key in counts}
    units = {key: quantities.unit_of(key) for key, value in values.items() if value is None}
    if not any(units.values()):
        return values
    filled = [key for key in counts if key not in MISSING_NUMBERS]
    dates = [key for key, unit in units.items() if unit == quantities.DATE]
    percentages = [key for key, unit in units.items() if unit == quantities.PERCENT]
    money = set(filled).difference(dates, percentages)
    money -= {key for key, unit in units.items() if not unit and not has_commas(key)}
    kinds = [dates, percentages, list(money)]
    keys = max(kinds, key=lambda keys: sum(counts[key] for key in keys))
    if 2 * sum(counts[key] for key in keys) <= sum(counts[key] for key in filled):
        return values
    values |= dict.fromkeys(filled)
    if keys is dates:
        shown = quantities.shown_day_first(keys)
        day_first = rows.day_first if shown is None else shown
        return values | {key: quantities.to_days(key, day_first) for key in keys}
    mark = quantities.shown_decimal_mark(key for key in keys if key in units) or rows.decimal_mark
    amounts = {k: quantities.to_amount(k, mark) if k in units else to_float(k) for k in keys}
    return values | amounts | ({"0": 0.0} if "0" in values else {})


def is_unclear(key: str, rows: Rows) -> bool:
    """Return whether a date or an amount has two readings, and its file does not say which."""
    if (unit := quantities.unit_of(key)) == quantities.DATE:
        readings = {quantities.to_days(key, day_first) for day_first in (True, False)}
        return rows.day_first is None and len(readings - {None}) > 1
    readings = {quantities.to_amount(key, mark) for mark in ".,"}
    return bool(unit) and rows.decimal_mark is None and len(readings - {None}) > 1


def count_units(rows: Rows, column: str) -> Counter[str]:
    """Return how many cells of a column are dates, percentages or amounts in each currency."""
    units: Counter[str] = Counter()
    if not is_numeric_type(rows.column(column).type):
        counts = counts_by_key(read_categories(rows, column).counts())
        for key, value in parse_keys(counts, rows).items():
            if value is not None and (unit := quantities.unit_of(key)):
                units[unit] += counts[key]
    return units


def _parse_numbers(rows: Rows, column: str, hint: str) -> Floats:
    """Parse a text column as numbers, or raise an error that names the cells that are not."""
    cells = read_categories(rows, column)
    values = {"": math.nan} | parse_keys(counts_by_key(cells.counts()), rows)
    not_numbers = cells.map(lambda name: values[name] is None, bool)
    if not not_numbers.any():
        return cells.map(values.__getitem__, np.float64)
    unclear = not_numbers & cells.map(lambda name: is_unclear(name, rows), bool)
    if len(indices := np.flatnonzero(unclear)):
        start, end = f"Column {column!r} has", f"that can be read in two ways. {UNCLEAR_HINT}."
        quoted = f"{cells.quote(indices)} in {rows.locate(indices)}"
        raise CellError(f"{start} values ({quoted}) {end}", f"{start} values {end}")
    words = not_numbers & ~cells.map(has_commas, bool)
    indices = np.flatnonzero(words if words.any() else not_numbers)
    start = f"Column {column!r} should hold numbers, but has"
    end = (
        f"in {rows.locate(indices)}. Correct those cells, or list the text in data.missing "
        f"if it means that there is no value. {hint}"
    )
    raise CellError(f"{start} {cells.quote(indices)} {end}", f"{start} text {end}")
