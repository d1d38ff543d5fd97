"""What a step must ask before it names a value: is it an id, and do enough people share it?

This module also tells a column of integer ids from a measurement that happens not to repeat.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from potluck.core.errors import CellError
from potluck.data.id_columns import judge_column
from potluck.data.rows import IdColumn, Indices, Rows, normalize_name
from potluck.tasks.tabular.cells import CategoricalColumn, Floats, cell_key

HOW_TO_ALLOW = (
    "If it identifies nobody, list it in data.not_ids; a real site's owner does that with "
    "`potluck site add --not-ids`"
)

_WITHHELD_SHARE = 0.1
"""The share of a column's cells that sites must withhold for it to be left out at all sites."""
_MIN_IDS_IN_SUM = 3

_ENTITY = (
    "account|case|client|customer|employee|invoice|item|member|order|participant|passenger"
    "|patient|person|product|record|row|sample|serial|student|subject|ticket|transaction|user"
)
_ID_NAME = re.compile(
    rf"(.* )?(id|identifier|uid|uuid|guid|mrn|ssn|({_ENTITY}) ?(id|key|no|nr|num|number))( .*)?"
    r"|index|idx|key|row|no|nr|unnamed 0|"
)
_MIN_LONG_ID = 10**8
"""The smallest number of nine digits."""
_FIRST_ROWS = 1000


def find_ids(splits: Iterable[Rows], column: str, as_categories: bool = False) -> IdColumn | None:
    """Return the evidence that a column identifies people, or None if its values may be named.

    `splits` are all of a site's rows. Set `as_categories` before naming the values of a column that
    may hold numbers or dates, which are otherwise judged as measurements.
    """
    name = normalize_name(column)
    holders = [rows for rows in splits if rows.has(column) and name not in rows.not_ids]
    largest = max(holders, key=len, default=None)
    for rows in holders:
        ids = (rows.id_columns or {}).get(name)
        # In a small test file, even an honest column has many values with few rows each.
        if ids and (ids.is_certain or rows is largest):
            return ids
    if largest and (as_categories or largest.id_columns is None):
        return judge_column(largest, column, as_categories)
    return None


def find_id_columns(splits: Sequence[Rows], columns: Sequence[str]) -> dict[str, IdColumn]:
    """Return those of the columns that may identify people, each with its evidence."""
    if all(rows.id_columns is not None for rows in splits):
        suspects = {name for rows in splits for name in rows.id_columns or ()}
        columns = [name for name in columns if normalize_name(name) in suspects] if suspects else []
    return {column: ids for column in columns if (ids := find_ids(splits, column))}


def refuse_ids_as_labels(splits: Iterable[Rows], column: str) -> None:
    """Refuse a label that is surely ids, since the names of its classes would leave the site."""
    if (ids := find_ids(splits, column, as_categories=True)) and ids.is_certain:
        message = (
            f"The label {column!r} seems to identify people, so its values stay at the site: "
            f"{ids.reason}. {HOW_TO_ALLOW}."
        )
        raise CellError(message, redacted=message)


def blank_few_ids(splits: Sequence[Rows], columns: Sequence[str], values: Floats) -> None:
    """Make a column of ids missing if it has so few different ids that their sum could reveal one.

    `values` holds the `columns` as [columns, rows], and is changed in place.
    """
    id_columns = find_id_columns(splits, columns)
    for index, column in enumerate(columns):
        ids = id_columns.get(column)
        if ids and ids.is_certain and len(np.unique(values[index])) < _MIN_IDS_IN_SUM:
            values[index] = np.nan


def why_withheld(total: Mapping[str, Any], cell_count: float) -> str | None:
    """Say why a column is left out, if the sites that withhold it have enough of its cells.

    `total` is the sum of the sites' replies about the column. Its "withheld" holds the number of
    cells that are withheld for each reason.
    """
    withheld: Mapping[str, float] = total.get("withheld", {})
    if not withheld or sum(withheld.values()) < _WITHHELD_SHARE * cell_count:
        return None
    reason = max(sorted(withheld), key=lambda reason: withheld[reason])
    return f"it may be an id, so its values stay at the sites: {reason}. {HOW_TO_ALLOW}"


def people_by_value(parts: Iterable[tuple[CategoricalColumn, Indices | None]]) -> Counter[str]:
    """Return how many people have each value, by its `cell_key`. Missing cells are left out.

    Each part is some cells and the person of each. Where that is None, each cell is a person.
    """
    totals: Counter[str] = Counter()
    seen: set[tuple[str, int]] = set()
    for cells, people in parts:
        keys = [cell_key(spelling) for spelling in cells.spellings]
        if people is None:
            for key, count in zip(keys, cells.sizes, strict=False):
                totals[key] += count
        else:
            pairs = zip(cells.codes.tolist(), people.tolist(), strict=True)
            seen.update((keys[code], person) for code, person in pairs)
    totals.update(key for key, _ in seen)
    del totals[""]
    return totals


def id_candidates(values: Floats) -> list[int]:
    """Return the indices of the columns that hold only whole numbers with no repeats.

    `values` is [columns, rows]. This is a quick first filter, before `looks_like_ids`.
    """
    likely = _distinct_whole_columns(values[:, :_FIRST_ROWS])  # which rules out most columns
    candidates: list[int] = likely[_distinct_whole_columns(values[likely])].tolist()
    return candidates


def _distinct_whole_columns(values: Floats) -> Indices:
    whole = np.flatnonzero(~(np.floor(values) < values).any(axis=1))
    ordered = np.sort(values[whole], axis=1)
    # Floats cannot tell neighbours apart above 2**53.
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] < 2**53)).any(axis=1)
    return whole.compress(~repeats)


def looks_like_ids(rows: Rows, column: str, values: Floats) -> bool:
    """Return whether a column of distinct whole numbers holds ids.

    It does if its name is like an id's, or if its numbers have nine digits or more, rise with the
    row numbers, or leave few gaps. The column must have passed `id_candidates`.
    """
    present = ~np.isnan(values)
    values, count = values[present], int(present.sum())
    if count == 0:
        return False
    low, high = values.min(), values.max()
    named = _ID_NAME.fullmatch(re.sub(r"[\W_]+", " ", normalize_name(column)).strip()) is not None
    long = low >= _MIN_LONG_ID and high < 100 * low
    # A site's part of a file is no longer dense, but its ids still follow the file's row numbers.
    follows_row_number = count >= 5 and np.ptp(values - rows.numbers[present]) == 0
    dense = count >= 20 and high - low < 1.5 * count
    return bool(named or long or follows_row_number or dense)
