"""What a site works out about each column of one source, and the votes that it sends of that.

A site sends no counts of rows. It casts one vote for each statement that is true of a column, such
as "it holds numbers" or "its median is about 240". Votes add up, in a secure sum too. So a site can
take its own away from the total, and see what the other sites are like. A large site cannot
outvote small ones.
"""

import math
from collections import Counter
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from potluck.data.readers import quantities
from potluck.data.rows import Rows
from potluck.tasks.checks import extremes
from potluck.tasks.tabular import cells, identifiers

Votes: TypeAlias = dict[str, dict[str, int]]
"""For one column: by topic, the number of sites for which each statement is true."""

MIN_PEOPLE = 20
"""The fewest people from whom a site says anything about a column's numbers or empty cells."""
MAX_CODES = 10
"""The most different whole numbers that are taken for codes, and not for measurements."""
MAX_CATEGORIES = 50
MAX_CLASSES = 1000
STEPS_PER_DOUBLING = 8
QUANTILES = {"low": 0.1, "median": 0.5, "high": 0.9}
_MOSTLY = 0.8
_VARIED_SHARE = 0.3
"""The share of cells that must differ from the commonest value in a column that plainly varies."""
_MIN_MISSES = 10
_NEARLY_ALL = 0.98


class ColumnProfile:
    """One column of one source, as its own site sees it. Only `votes` leaves the site."""

    def __init__(self, rows: Rows, name: str, fewest: int, holds_classes: bool = False) -> None:
        """`fewest` is the fewest people who must share a value before the site names it."""
        self.name = name
        self.holds_classes = holds_classes
        self.fewest = fewest
        self.rows = rows
        self.words: list[str] = []
        """The keys of the cells that are text."""
        self.is_dates = pa.types.is_temporal(rows.column(name).type)
        self.numbers = self._read_numbers()
        """Each row's number, or NaN."""
        self.is_ids = identifiers.find_ids([rows], name) is not None
        self._is_number: NDArray[np.bool_] = ~np.isnan(self.numbers)
        self._mirrored: dict[str, bool | None] = {}

    def _read_numbers(self) -> cells.Floats:
        column = self.rows.column(self.name)
        if cells.is_numeric_type(column.type):
            numbers = np.asarray(column.to_numpy(), np.float64)
            is_huge = (numbers > cells.MAX_MAGNITUDE) | (numbers < -cells.MAX_MAGNITUDE)
            return np.where(is_huge, np.nan, numbers) if is_huge.any() else numbers
        counts = cells.counts_by_key(self.categories.counts())
        parsed = cells.parse_keys(counts, self.rows)
        self.words = [key for key, number in parsed.items() if number is None]
        dates = sum(n for key, n in counts.items() if quantities.unit_of(key) == quantities.DATE)
        self.is_dates |= 2 * dates > counts.total()
        usable = {
            k: n for k, n in parsed.items() if n is not None and abs(n) <= cells.MAX_MAGNITUDE
        }
        if not usable:
            return np.broadcast_to(math.nan, len(column))  # which takes no memory
        return self.categories.map(lambda key: usable.get(key, math.nan), np.float64)

    @cached_property
    def categories(self) -> cells.CategoricalColumn:
        return cells.read_categories(self.rows, self.name)

    @cached_property
    def is_filled(self) -> NDArray[np.bool_]:
        """Whether each row has a value."""
        if not self.words:
            return self._is_number
        is_word: NDArray[np.bool_] = self.categories.map(set(self.words).__contains__, bool)
        return self._is_number | is_word

    @property
    def filled_count(self) -> int:
        """The number of rows that have a value."""
        return int(np.count_nonzero(self.is_filled))

    @cached_property
    def kind(self) -> str:
        """What most of its values are: "numbers", "dates" or "text". It is "" if it has none."""
        if not (filled := self.filled_count):
            return ""
        if self.is_dates:
            return "dates"
        return "numbers" if 2 * np.count_nonzero(self._is_number) >= filled else "text"

    @cached_property
    def distinct(self) -> tuple[cells.Floats, NDArray[np.int64]]:
        """Its different numbers in order, and the rows of each."""
        return np.unique(self.numbers[self._is_number], return_counts=True)

    @cached_property
    def is_measurement(self) -> bool:
        """Whether it holds quantities, and not classes, codes, dates or ids."""
        is_plain = self.kind == "numbers" and not (self.holds_classes or self.is_ids)
        return is_plain and len(self.distinct[0]) > MAX_CODES

    @cached_property
    def has_few_values(self) -> bool:
        """Whether it holds classes, categories or codes."""
        count = len(self.words) + len(self.distinct[0])
        if self.holds_classes:
            return 0 < count <= MAX_CLASSES
        if self.kind == "numbers":
            return count <= MAX_CODES and not (self.distinct[0] % 1).any()
        return self.kind == "text" and count <= MAX_CATEGORIES

    @cached_property
    def named_values(self) -> list[str]:
        """The values that enough people share for the site to name them, commonest first.

        Of a measurement, only the words among its numbers are named.
        """
        if not (self.has_few_values or (self.is_measurement and self.words)):
            return []
        if identifiers.find_ids([self.rows], self.name, as_categories=self.has_few_values):
            return []
        people = identifiers.people_by_value([(self.categories, self.rows.people)])
        spellings = {cells.cell_key(s): s for s in cells.usual_spellings(self.categories.counts())}
        keys = [key for key, count in people.most_common() if count >= self.fewest]
        if self.kind == "numbers":
            keys = [key for key in keys if key not in cells.MISSING_NUMBERS]
        return [spellings[key] for key in keys if self.has_few_values or key in self.words]

    def is_enough(self, chosen: NDArray[np.bool_] | None = None) -> bool:
        """Return whether the chosen rows, or all, are of enough people to say anything about."""
        return self.rows.count_people(chosen) >= max(MIN_PEOPLE, self.fewest)

    @cached_property
    def odd_numbers(self) -> extremes.OddNumbers:
        """Its missing-value codes and wild cells."""
        if self.kind != "numbers" or self.is_ids or not self.is_enough(self.is_filled):
            return extremes.OddNumbers()
        return extremes.find_odd_numbers(*self.distinct, MAX_CODES)

    @cached_property
    def sizes(self) -> dict[str, float]:
        """The `QUANTILES` of a measurement's size, without zeros and codes. It needs one sign."""
        if not self.is_measurement:
            return {}
        chosen = self._is_number.copy()
        values, counts = self.distinct
        for left_out in [0, *self.odd_numbers.codes]:
            chosen &= self.numbers != left_out
            counts = np.where(values == left_out, 0, counts)
        if not self.is_enough(chosen) or 0.05 < counts[values < 0].sum() / counts.sum() < 0.95:
            return {}
        order = np.argsort(np.abs(values), kind="stable")  # which only merges two sorted runs
        sizes, ends = np.abs(values[order]), counts[order].cumsum()
        return {name: _quantile(sizes, ends, share) for name, share in QUANTILES.items()}

    @cached_property
    def is_empty(self) -> bool:
        """Whether most of its cells are missing."""
        return self.is_enough() and self.filled_count / len(self.rows) <= 1 - _MOSTLY

    @cached_property
    def commonest_share(self) -> float | None:
        """The share of its filled cells that hold its commonest value, if enough are filled."""
        if not self.is_enough(self.is_filled):
            return None
        if not self.words:
            return float(self.distinct[1].max() / self.filled_count)
        counts = cells.counts_by_key(self.categories.counts())
        return max(counts.values()) / counts.total()

    def mirrors(self, label: "ColumnProfile") -> bool | None:
        """Return whether it gives a label away, or None if there are too few rows to tell."""
        if label.name not in self._mirrored:
            self._mirrored[label.name] = self._mirrors(label)
        return self._mirrored[label.name]

    def _mirrors(self, label: "ColumnProfile") -> bool | None:
        both = self.is_filled & label.is_filled
        if not self.is_enough(both):
            return None
        if self.is_measurement and label.is_measurement:
            both &= ~np.isnan(self.numbers + label.numbers)
            own, target = self.numbers[both], label.numbers[both]
            if len(own) < MIN_PEOPLE or not (np.ptp(own) and np.ptp(target)):
                return None
            # A few large values alone can make a high correlation, so the ranks must agree too.
            ranks = [np.searchsorted(np.sort(side), side) for side in (own, target)]
            correlations = np.corrcoef(own, target)[0, 1], np.corrcoef(ranks[0], ranks[1])[0, 1]
            return all(correlation**2 >= _NEARLY_ALL for correlation in correlations)
        if not (self.has_few_values and label.has_few_values):
            return False
        table = self.categories.crosstab(label.categories, both)
        count = table.sum()
        misses_without = count - table.sum(axis=0).max()
        if misses_without < _MIN_MISSES or count < 5 * np.count_nonzero(table.sum(axis=1)):
            return None
        misses_with = count - table.max(axis=1).sum()
        return bool(misses_with <= 2.5 * (1 - _NEARLY_ALL) * misses_without)

    def votes(self, labels: "list[ColumnProfile]") -> Votes:
        """Return the statements about the column that are true here, each with one vote.

        "places" is the exception: it has each named value's position among the commonest.
        """
        true = Counter[str]()
        if self.is_enough():
            true["judged"] = 1
            true["filled"] = int(self.filled_count / len(self.rows) >= _MOSTLY)
        if self.is_enough(self.is_filled):
            true[self.kind] = 1
            true["only numbers"] = int(self.kind == "numbers" and not self.words)
            true["varies"] = int((self.commonest_share or 1) <= 1 - _VARIED_SHARE)
        if self.sizes:
            true["never zero"] = int(0 not in self.distinct[0])
        mirrored = {label.name: self.mirrors(label) for label in labels}
        named = self.named_values if self.has_few_values else []
        votes = {
            "is": dict(+true),
            **{topic: {f"step {size_step(size)}": 1} for topic, size in self.sizes.items()},
            "values": dict.fromkeys(named, 1),
            "places": {value: place for place, value in enumerate(named)},
            "compared with": {name: 1 for name, found in mirrored.items() if found is not None},
            "mirrors": {name: 1 for name, found in mirrored.items() if found},
        }
        return {topic: own for topic, own in votes.items() if own}


def _quantile(ordered: cells.Floats, ends: NDArray[np.int64], share: float) -> float:
    """Return what `np.quantile` gives for a `share` below 1.

    `ordered` holds the different numbers in order, and `ends` is the running total of their rows.
    """
    index, fraction = divmod((ends.item(-1) - 1) * share, 1)
    low, high = ordered[ends.searchsorted([int(index), int(index) + 1], side="right")].tolist()
    step = high - low
    return float(low + step * fraction if fraction < 0.5 else high - step * (1 - fraction))


def size_step(size: float) -> int:
    """Round a positive number to a step on a logarithmic scale, whose steps are 9% apart."""
    return round(STEPS_PER_DOUBLING * math.log2(size))


def voted_step(statement: str) -> int:
    """Return the `size_step` that a site has voted for, as in "step 63"."""
    return int(statement.removeprefix("step "))


def typical_size(steps: dict[str, int]) -> float:
    """Return the median of the sizes that sites have voted for, given the votes by `size_step`."""
    voted = np.repeat(list(map(voted_step, steps)), list(steps.values()))
    return float(2 ** (np.median(voted) / STEPS_PER_DOUBLING))
