"""Grow a round's trees at the coordinator, level by level, from the sites' summed histograms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from potluck.data.rows import Indices, RowMask
from potluck.models.settings import TreeSettings
from potluck.tasks.tabular.cells import Floats
from potluck.tasks.trees.bins import Bins
from potluck.tasks.trees.forest import Forest
from potluck.tasks.trees.histograms import GRADIENT, HESSIAN, PEOPLE
from potluck.tasks.trees.inputs import LARGEST

MIN_GAIN = 1e-6
MIN_HESSIAN = 1e-3
"""The least that a leaf's gradient is divided by, so that its value stays finite without `l2`."""
_CELLS_IN_CACHE = 2**14


class _Splits(NamedTuple):
    """The best split of each of some nodes."""

    gain: Floats
    cell: Indices
    """The histogram's cell at which the right child begins, or which it is, for a category."""
    missing_left: RowMask
    children: Floats
    """The sums of the left and the right child, as [nodes, 2, 3]."""


class TreeGrower:
    """Chooses the splits and the leaves' values."""

    def __init__(self, settings: TreeSettings, bins: Bins, categories: Sequence[int]) -> None:
        """`categories` has each column's number of categories, which is 0 for numbers."""
        self._settings = settings
        self._starts = bins.starts
        # The other arrays have an entry for each cell.
        self._column = np.repeat(np.arange(len(categories)), np.diff(bins.starts))
        cells = np.arange(bins.starts[-1])
        is_missing = np.isin(cells, bins.starts)
        self._is_category = (np.array(categories) > 0)[self._column] & ~is_missing
        # A split at a cell sends a run of cells to the right: those after `_before`, up to `_last`.
        # That is the cell itself for a category, and otherwise the column's values from it upwards.
        self._before = np.where(is_missing, cells, cells - 1)
        self._last = np.where(self._is_category, cells, bins.starts[self._column + 1] - 1)
        self._threshold = np.concatenate(
            [
                [-LARGEST, 0 if known else -LARGEST, *edges]
                for known, edges in zip(categories, bins.edges, strict=True)
            ]
        )

    def grow(self, count: int, sum_histograms: Callable[[Forest, Indices], Floats]) -> Forest:
        """Grow `count` trees side by side, so that each level takes one exchange with the sites.

        `sum_histograms` takes the trees so far and some of their leaves, and returns the sum of the
        sites' histograms for those leaves.
        """
        nodes = np.arange(count)
        histograms = sum_histograms(Forest.of_leaves(np.zeros(count), np.zeros(count)), nodes)
        trees = self._leaves(self._totals(histograms))
        for level in range(1, self._settings.depth + 1):
            best = self._best_splits(histograms)
            is_split = best.gain > MIN_GAIN
            best = _Splits._make(part[is_split] for part in best)
            trees = self._split(trees, nodes[is_split], best)
            people = best.children[:, :, PEOPLE]
            can_grow = people.max(axis=1) >= 2 * self._settings.min_rows
            if level == self._settings.depth or not can_grow.any():
                break
            # The sites sum only the smaller child. Its sibling is their parent minus it.
            left, side = trees.left[nodes[is_split]][can_grow], people.argmin(axis=1)[can_grow]
            smaller = sum_histograms(trees, left + side)
            histograms = np.concatenate([smaller, histograms[is_split][can_grow] - smaller])
            nodes = np.concatenate([left + side, left + 1 - side])
        return trees

    def _totals(self, histograms: Floats) -> Floats:
        """Return the sums over each node's rows. Any one column's cells hold all of them."""
        return np.asarray(histograms[:, : self._starts[1]].sum(axis=1))

    def _best_splits(self, histograms: Floats) -> _Splits:
        """Return each node's best split. A few nodes are done at a time, to stay in the cache."""
        size = max(1, _CELLS_IN_CACHE // len(self._column))
        parts = [
            self._compare_splits(histograms[first : first + size])
            for first in range(0, len(histograms), size)
        ]
        return _Splits._make(map(np.concatenate, zip(*parts, strict=True)))

    def _compare_splits(self, histograms: Floats) -> _Splits:
        """Score every possible split of these nodes, and return the best of each."""
        totals, running = self._totals(histograms), histograms.cumsum(axis=1)
        right = running.take(self._last, axis=1) - running.take(self._before, axis=1)
        # The missing values go left. In a column that has any, they are also tried on the right.
        missing = histograms[:, self._starts[:-1]]
        again = np.flatnonzero(missing[..., PEOPLE].any(axis=0).take(self._column))
        with_missing = right.take(again, axis=1) + missing.take(self._column[again], axis=1)
        right = np.concatenate([right, with_missing], axis=1)
        cells = np.concatenate([np.arange(len(self._column)), again])

        left = totals[:, None].repeat(len(cells), axis=1) - right  # faster than broadcasting
        scores = self._score(left) + self._score(right)
        scores[np.minimum(left[..., PEOPLE], right[..., PEOPLE]) < self._settings.min_rows] = 0
        nodes, best = np.arange(len(totals)), scores.argmax(axis=1)
        children = np.stack([left[nodes, best], right[nodes, best]], axis=1)
        # Where training saw no missing value, a later one follows the majority.
        missing_left = np.where(
            missing[nodes, self._column[cells[best]], PEOPLE] > 0,
            best < len(self._column),
            children[:, 0, PEOPLE] >= children[:, 1, PEOPLE],
        )
        gain = scores[nodes, best] - self._score(totals)
        return _Splits(gain, cells[best], missing_left, children)

    def _score(self, sums: Floats) -> Floats:
        """Return twice the fall in the loss that a leaf with these sums would bring."""
        return np.asarray(np.square(sums[..., GRADIENT]) / self._curvature(sums))

    def _curvature(self, sums: Floats) -> Floats:
        return np.asarray(np.maximum(sums[..., HESSIAN] + self._settings.l2, MIN_HESSIAN))

    def _leaves(self, sums: Floats) -> Forest:
        steps = -self._settings.lr * sums[:, GRADIENT] / self._curvature(sums)
        return Forest.of_leaves(steps, sums[:, HESSIAN])

    def _split(self, trees: Forest, nodes: Indices, splits: _Splits) -> Forest:
        """Return the trees with these leaves split, and two new leaves for each."""
        grown = trees.with_nodes(self._leaves(splits.children.reshape(-1, 3)))
        grown.left[nodes] = len(trees.left) + 2 * np.arange(len(nodes))
        grown.column[nodes] = self._column[splits.cell]
        grown.threshold[nodes] = self._threshold[splits.cell]
        grown.is_category[nodes] = self._is_category[splits.cell]
        grown.missing_left[nodes] = splits.missing_left
        grown.gain[nodes] = splits.gain
        return grown
