"""A site's rows as trees use them, and the histograms that the site sums from them."""

import numpy as np
from numpy.typing import NDArray

from potluck.data.rows import Indices, Rows
from potluck.kernels import compiled_kernels
from potluck.tasks.tabular.cells import Floats
from potluck.tasks.tabular.identifiers import find_ids
from potluck.tasks.targets import Target
from potluck.tasks.trees.bins import Bins, count_below
from potluck.tasks.trees.forest import Forest, RowsByNode
from potluck.tasks.trees.inputs import TreeInputs, Values
from potluck.tasks.trees.losses import TreeLoss, row_weights

GRADIENT, HESSIAN, PEOPLE = range(3)
"""The three sums in each cell of a histogram."""
_STEP = 2.0**-24
"""Every term is rounded to a multiple of this, so that adding terms rounds nothing more.

The sums are then the same in any order. So the trees do not depend on how the rows are divided
among sites, on the back end, or on whether the sums are secure.
"""


class TreeExamples:
    """One split of a site's rows.

    It remembers its rows' bins, their outputs and gradients under the last forest, and the leaves
    that they have reached, but only to save time. So a site has nothing to save between calls, and
    a site that restarts works them out again.
    """

    def __init__(self, rows: Rows, inputs: TreeInputs, target: Target) -> None:
        self.values = inputs.read(rows)
        self.id_columns: list[str] = []
        """The number columns that may be ids. They count as missing, so no bin shows them."""
        for index, (name, categories) in enumerate(inputs.columns.items()):
            if not categories and find_ids([rows], name):
                self.id_columns.append(name)
                self.values[:, index] = np.nan
        self.targets = target.encode(rows)
        self.people = rows.count_people()
        self._loss = TreeLoss.of(target)
        self._ideal = self._loss.ideal_predictions(self.targets)
        self._weights = row_weights(target, self.targets)[:, None]
        self._shares = np.ceil(_share_of_person(rows) / _STEP) * _STEP
        self._ordered: Values | None = None
        self._binned: tuple[Bins, NDArray[np.uint16]] | None = None
        self._predicted: tuple[Forest, Floats] | None = None
        self._derived: tuple[Floats, Floats] | None = None
        self._moved: tuple[Forest, list[RowsByNode]] | None = None

    def __len__(self) -> int:
        return len(self.values)

    def sum_targets(self) -> tuple[Floats, float]:
        """Return the two sums that `TreeLoss.best_constant` needs."""
        weights = _rounded(self._weights)
        return _rounded(self._ideal * weights).sum(axis=0), float(weights.sum())

    def count_below(self, limits: Bins) -> NDArray[np.int32]:
        """Count, column by column, the values that are below each of the edges in `limits`."""
        if self._ordered is None:
            self._ordered = np.sort(self.values, axis=0)
        return count_below(self._ordered, limits)

    def outputs(self, forest: Forest) -> Floats:
        """Return a forest's outputs for these rows, as [rows, outputs]."""
        done, total = 0, np.zeros((len(self), forest.roots.shape[1]))
        if self._predicted and forest.begins_with(self._predicted[0]):
            done, total = len(self._predicted[0].roots), self._predicted[1]
        if done < len(forest.roots):
            for trees in map(forest.round, range(done, len(forest.roots))):
                total = total + trees.leaf_values(self._leaves(trees), len(self))
            self._predicted = forest.copy(), total
        return total

    def sum_loss(self, outputs: Floats) -> float:
        """Return the sum of the rows' losses, if the model gives these outputs."""
        return float((self._loss.values(outputs, self._ideal) * self._weights[:, 0]).sum())

    def histograms(self, outputs: Floats, bins: Bins, growing: Forest, nodes: Indices) -> Floats:
        """Return the histograms of some leaves of the trees that grow, as [nodes, cells, 3].

        `outputs` holds the outputs of the finished trees, whose errors the new ones are to correct.
        """
        reached = {
            leaf: (terms, rows)
            for terms, tree in zip(self._terms(outputs), self._leaves(growing), strict=True)
            for leaf, rows in tree.items()
        }
        row_bins, starts = self._bins(bins), bins.starts[:-1].astype(np.int32)
        kernels = compiled_kernels()
        write_histogram = kernels.leaf_histogram if kernels else leaf_histogram
        sums = np.zeros((len(nodes), bins.starts[-1], 3))
        for node, histogram in zip(nodes.tolist(), sums, strict=True):
            if node in reached:
                write_histogram(row_bins, starts, *reached[node], histogram)
        return sums

    def _bins(self, bins: Bins) -> NDArray[np.uint16]:
        if not (self._binned and self._binned[0].equals(bins)):
            self._binned = bins, bins.of_values(self.values)
        self._ordered = None  # the bins have been chosen, so this copy of the values can go
        return self._binned[1]

    def _terms(self, outputs: Floats) -> Floats:
        """Return what each row adds to the three sums of a cell, as [outputs, rows, 3]."""
        if not (self._derived and self._derived[0] is outputs):
            terms = np.empty((*outputs.T.shape, 3))
            gradients, hessians = self._loss.derivatives(outputs, self._ideal)
            terms[..., GRADIENT] = _rounded(gradients * self._weights).T
            terms[..., HESSIAN] = _rounded(hessians * self._weights).T
            terms[..., PEOPLE] = self._shares
            self._derived = outputs, terms
        return self._derived[1]

    def _leaves(self, trees: Forest) -> list[RowsByNode]:
        """Return the rows in each leaf of each of one round's trees.

        If the trees have only grown since the last call, the rows go on from where they were.
        """
        if self._moved and trees.has_splits_of(self._moved[0]):
            reached = self._moved[1]
        else:
            reached = trees.rows_at_roots(len(self))
        self._moved = trees.copy(), [trees.move_to_leaves(self.values, own) for own in reached]
        return self._moved[1]


def leaf_histogram(
    bins: NDArray[np.uint16],
    starts: NDArray[np.int32],
    terms: Floats,
    rows: NDArray[np.int32],
    histogram: Floats,
) -> None:
    """Sum the `terms` of a leaf's `rows` in the cells that they fall into, and write `histogram`.

    `bins` is [all rows, columns] and `terms` is [all rows, 3]. `starts` has each column's first
    cell. The compiled extension has a faster function with the same name and the same results.
    """
    from scipy.sparse import csc_array  # slow to import, and no other model needs it

    # A matrix with a column for each row, and a 1 in each cell that the row falls into.
    cells = (bins.take(rows, axis=0) + starts).ravel()
    falls_into = csc_array(
        (np.ones(len(cells)), cells, np.arange(len(rows) + 1) * len(starts)),
        shape=(len(histogram), len(rows)),
    )
    histogram[:] = falls_into @ terms.take(rows, axis=0)


def _share_of_person(rows: Rows) -> Floats:
    """Return each row's share of its person's rows.

    One person's shares add up to 1. So rows whose shares add up to n belong to n people or more.
    """
    if rows.people is None:
        return np.ones(len(rows))
    _, person, counts = np.unique(rows.people, return_inverse=True, return_counts=True)
    return 1 / counts[person]


def _rounded(terms: Floats) -> Floats:
    return np.rint(terms / _STEP) * _STEP
