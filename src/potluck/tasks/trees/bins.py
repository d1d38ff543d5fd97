"""Divide each column into bins: the ranges of values between which a tree may split it.

The sites send only counts. The coordinator starts from one range that holds every number, and keeps
dividing the ranges in which the sites together have many rows. So the bins depend only on the
pooled rows, whatever their scale, and no site is asked for its smallest or largest value.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from potluck.data.rows import Indices
from potluck.tasks.trees.inputs import LARGEST, Values

MIN_ROWS_TO_DIVIDE = 10
"""A range with fewer rows is never divided further, so that it does not close in on one value."""
_RANGES_PER_BIN = 4
_BITS_PER_PASS = 4
_SIGN_BIT = 2**31
_ROWS_IN_CACHE = 2**14


@dataclass(frozen=True)
class Bins:
    """The edges of each column's bins. A value that equals an edge is in the bin above it.

    A histogram has a *cell* for each bin. It has them column by column, and each column's cells
    begin with one more, for the rows in which it is missing.
    """

    edges: Sequence[Values]

    @classmethod
    def from_message(cls, message: Mapping[str, Tensor]) -> Self:
        edges, ends = message["edges"].numpy().copy(), message["counts"].numpy().cumsum().tolist()
        return cls([edges[start:end] for start, end in pairwise([0, *ends])])

    def message(self) -> dict[str, Tensor]:
        """Return the edges in two tensors, which travel faster than one for each column."""
        counts = torch.tensor([len(edges) for edges in self.edges])
        return {"edges": torch.from_numpy(np.concatenate(self.edges)), "counts": counts}

    def equals(self, other: "Bins") -> bool:
        return np.array_equal(self.starts, other.starts) and np.array_equal(
            np.concatenate(self.edges), np.concatenate(other.edges)
        )

    @cached_property
    def starts(self) -> Indices:
        """Each column's first cell, and at the end the number of all cells."""
        return np.cumsum([0, *(len(edges) + 2 for edges in self.edges)])

    def of_values(self, values: Values) -> NDArray[np.uint16]:
        """Return the bin of each value, from 1, or 0 if it is missing. Both are [rows, columns].

        The value's cell in a histogram is that number plus its column's entry in `starts`.
        """
        bins = np.empty(values.shape, np.uint16)
        for first in range(0, len(values), _ROWS_IN_CACHE):
            some = slice(first, first + _ROWS_IN_CACHE)
            for edges, column, own in zip(self.edges, values[some].T, bins[some].T, strict=True):
                own[:] = _find_bins(edges, column)
        return bins


def _find_bins(edges: Values, values: Values) -> Indices:
    """Return the bin of each of a column's values, from 1, or 0 if the value is NaN.

    This is a binary search for all values at once, which is faster than `np.searchsorted`.
    """
    levels = (1 + len(edges)).bit_length()
    lowest = np.full(2**levels, np.nan, np.float32)  # of each bin; no value reaches a NaN
    lowest[0], lowest[1 : 1 + len(edges)] = -np.inf, edges
    bins = np.zeros(len(values), np.int64)
    for step in 2 ** np.arange(levels)[::-1]:
        bins += step * (lowest[step - 1 :].take(bins) <= values)
    return bins


def count_below(ordered: Values, limits: Bins) -> NDArray[np.int32]:
    """Count, column by column, a site's values that are below each of the edges in `limits`.

    `ordered` is [rows, columns], with each column sorted. NaN sorts last, so it is below no edge.
    """
    counts = [
        np.searchsorted(column, edges)
        for column, edges in zip(ordered.T, limits.edges, strict=True)
    ]
    return np.concatenate(counts).astype(np.int32)


def choose_bins(
    categories: Sequence[int], most: int, rows: int, count: Callable[[Bins], Indices]
) -> Bins:
    """Return bins that hold about equally many rows, and a bin for each category.

    Args:
        categories: The number of categories in each column, which is 0 for a column of numbers.
        most: The most bins that a column of numbers may get.
        rows: The number of training rows at all sites.
        count: A function that returns the sum of all sites' `count_below`.
    """
    crowded = max(MIN_ROWS_TO_DIVIDE, rows / (_RANGES_PER_BIN * most))
    searches = [_RangeSearch(is_needed=not known) for known in categories]
    for bits in range(32 - _BITS_PER_PASS, -1, -_BITS_PER_PASS):
        ranks = [search.next_ranks(2**bits, crowded) for search in searches]
        if not any(map(len, ranks)):
            break
        below = count(Bins([_number_at(own) for own in ranks]))
        ends = np.cumsum([len(own) for own in ranks])
        for search, own, counts in zip(searches, ranks, np.split(below, ends[:-1]), strict=True):
            search.add(own, counts)
    return Bins(
        [
            np.arange(1, known, dtype=np.float32) if known else search.edges(most)
            for known, search in zip(categories, searches, strict=True)
        ]
    )


class _RangeSearch:
    """What is known so far of one column: how many rows are below each of some numbers.

    A number is given by its rank among all 2**32 single-precision numbers. Dividing ranks evenly
    finds a column's order of magnitude first, and then its digits.
    """

    def __init__(self, is_needed: bool) -> None:
        self._is_needed = is_needed
        self._ranks = np.zeros(1, np.int64)
        self._below = np.zeros(1, np.int64)

    def next_ranks(self, width: int, crowded: float) -> Indices:
        """Return the ranks that divide each range with `crowded` rows into parts of this width."""
        parts = width * np.arange(1, 2**_BITS_PER_PASS + 1)
        if len(self._ranks) == 1:
            return parts if self._is_needed else parts[:0]
        starts = self._ranks[:-1][np.diff(self._below) >= crowded]
        return np.asarray(starts[:, None] + parts[:-1]).ravel()

    def add(self, ranks: Indices, below: Indices) -> None:
        self._ranks, order = np.unique(np.concatenate([self._ranks, ranks]), return_index=True)
        self._below = np.concatenate([self._below, below])[order]

    def edges(self, most: int) -> Values:
        """Join neighbouring ranges into at most `most` bins, and return the edges between them."""
        counts = np.diff(self._below)
        starts, counts = self._ranks[:-1][counts > 0], counts[counts > 0]
        if len(counts) > most:
            # A very common value, such as 0, fills one bin and leaves the others to the rest.
            counts = np.minimum(counts, counts.sum() / most)
            bins = (counts.cumsum() - counts) * most // counts.sum()
            starts = starts[np.unique(bins, return_index=True)[1]]
        return _number_at(starts[1:])


def _number_at(ranks: Indices) -> Values:
    """Return the single-precision numbers with these ranks. Ranks beyond the last give infinity."""
    magnitudes = np.abs(ranks - _SIGN_BIT)
    infinity = int(np.float32(np.inf).view(np.int32))
    numbers = np.minimum(magnitudes, infinity).astype(np.int32).view(np.float32)
    return np.where(ranks < _SIGN_BIT, -np.minimum(numbers, np.float32(LARGEST)), numbers)
