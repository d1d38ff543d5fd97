"""`Forest`: trees as a table of nodes, and how rows find their way to the leaves."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from potluck.core.weights import Weights
from potluck.tasks.tabular.cells import Floats
from potluck.tasks.trees.inputs import Values

LEAF = -1
"""What a leaf has as its `column` and as its `left` child."""
RowsByNode = dict[int, NDArray[np.int32]]
"""The indices of the rows that have reached each of some nodes of one tree."""


@dataclass(frozen=True)
class Forest:
    """Trees whose leaves add up to a model's outputs. The arrays' names are stored in models.

    Every array but `roots` has an entry for each node.
    """

    roots: NDArray[np.int32]
    """The node at which each tree begins, as [rounds, outputs]."""
    left: NDArray[np.int32]
    """The node's left child. Its right child is the next node after that."""
    column: NDArray[np.int32]
    threshold: Values
    """A row goes left if its value in `column` is below this."""
    is_category: NDArray[np.bool_]
    """Whether a row goes left if its value differs from `threshold`, and not if it is below it."""
    missing_left: NDArray[np.bool_]
    """Whether a row goes left if it has no value in `column`."""
    value: Values
    """What the node adds to the output if it is a leaf."""
    gain: Values
    """How much the node's split lowered the training loss."""
    cover: Values
    """The sum of the Hessians of the node's training rows, which SHAP values are weighted by."""

    @classmethod
    def of_leaves(cls, value: Floats, cover: Floats) -> Self:
        """Return a round of trees that are each a single leaf."""
        count = len(value)
        return cls(
            roots=np.arange(count, dtype=np.int32)[None],
            left=np.full(count, LEAF, np.int32),
            column=np.full(count, LEAF, np.int32),
            threshold=np.zeros(count, np.float32),
            is_category=np.zeros(count, bool),
            missing_left=np.zeros(count, bool),
            value=value.astype(np.float32),
            gain=np.zeros(count, np.float32),
            cover=cover.astype(np.float32),
        )

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> Self:
        """Return the forest that `weights` made. It shares the tensors' memory."""
        forest = cls(**{field.name: weights[field.name].numpy() for field in fields(cls)})
        if ((forest.left != LEAF) & (forest.left <= np.arange(len(forest.left)))).any():
            raise ValueError("A node's child comes before it, so rows would go round for ever.")
        return forest

    def weights(self) -> Weights:
        """Return the arrays as tensors, in which form the forest travels and is saved."""
        return Weights({name: torch.from_numpy(array) for name, array in vars(self).items()})

    def copy(self) -> Self:
        return replace(self, **{name: array.copy() for name, array in vars(self).items()})

    def with_nodes(self, other: "Forest") -> Self:
        """Return this forest with another's nodes after its own. No tree leads to them yet."""
        moved = replace(other, left=np.where(other.left == LEAF, LEAF, other.left + len(self.left)))
        joined: dict[str, Any] = {
            name: np.concatenate([array, getattr(moved, name)])
            for name, array in vars(self).items()
            if name != "roots"
        }
        return replace(self, **joined)

    def followed_by(self, other: "Forest") -> Self:
        """Return this forest with the rounds of another after its own."""
        roots = np.concatenate([self.roots, other.roots + len(self.left)])
        return replace(self.with_nodes(other), roots=roots)

    def begins_with(self, other: "Forest") -> bool:
        """Say whether this forest is another one, perhaps with more rounds after it."""
        return all(
            np.array_equal(getattr(self, name)[: len(array)], array)
            for name, array in vars(other).items()
        )

    def round(self, index: int) -> Self:
        """Return one round's trees as a forest of their own."""
        ends = [*self.roots[1:, 0].tolist(), len(self.left)]  # a round's nodes lie together
        start, end = int(self.roots[index, 0]), ends[index]
        own = replace(self, **{name: array[start:end] for name, array in vars(self).items()})
        left = np.where(own.left == LEAF, LEAF, own.left - start)
        return replace(own, roots=self.roots[index : index + 1] - start, left=left)

    def has_splits_of(self, other: "Forest") -> bool:
        """Say whether this forest is another one, perhaps with some of its leaves split."""
        splits = np.flatnonzero(other.left != LEAF)
        return (
            np.array_equal(self.roots, other.roots)
            and len(self.left) >= len(other.left)
            and all(
                np.array_equal(getattr(self, name)[splits], getattr(other, name)[splits])
                for name in ("left", "column", "threshold", "is_category", "missing_left")
            )
        )

    def rows_at_roots(self, rows: int) -> list[RowsByNode]:
        """Return, for each tree of the first round, this many rows at its root."""
        indices = np.arange(rows, dtype=np.int32)
        return [{root: indices} for root in self.roots[0].tolist()]

    def move_to_leaves(self, values: Values, reached: RowsByNode) -> RowsByNode:
        """Move rows down a tree from the nodes that they have reached, and return them by leaf.

        `values` holds all rows, as [rows, columns]. A leaf that no row reaches is left out.
        """
        leaves, waiting = RowsByNode(), list(reached.items())
        while waiting:
            node, rows = waiting.pop()
            if not len(rows):
                continue
            if (left := int(self.left[node])) == LEAF:
                leaves[node] = rows
                continue
            cells, threshold = values[:, self.column[node]].take(rows), self.threshold[node]
            goes_left = cells != threshold if self.is_category[node] else cells < threshold
            goes_left[np.isnan(cells)] = self.missing_left[node]
            waiting += (left, rows.compress(goes_left)), (left + 1, rows.compress(~goes_left))
        return leaves

    def leaf_values(self, leaves: list[RowsByNode], rows: int) -> Values:
        """Return the value of each row's leaf in each of a round's trees, as [rows, outputs]."""
        values = np.empty((len(leaves), rows), np.float32)
        for own, tree in zip(values, leaves, strict=True):
            for leaf, indices in tree.items():
                own[indices] = self.value[leaf]
        return values.T

    def outputs(self, values: Values) -> Floats:
        """Return the sum of each row's leaves, as [rows, outputs]."""
        total = np.zeros((len(values), self.roots.shape[1]))
        for trees in map(self.round, range(len(self.roots))):
            leaves = [trees.move_to_leaves(values, top) for top in trees.rows_at_roots(len(values))]
            total += trees.leaf_values(leaves, len(values))
        return total

    def gain_by_column(self, columns: int) -> Floats:
        """Return how much all the splits on each column lowered the training loss."""
        splits = self.left != LEAF
        return np.bincount(self.column[splits], self.gain[splits], columns).astype(np.float64)
