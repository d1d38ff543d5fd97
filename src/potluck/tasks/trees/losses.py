"""The loss that trees minimise for each kind of target, with its gradient and its Hessian."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from torch import Tensor

from potluck.tasks.tabular.cells import Floats
from potluck.tasks.targets import ClassTarget, RegressionTarget, Target


@dataclass(frozen=True)
class TreeLoss:
    """A loss of a model's outputs. Each round grows one tree for each output."""

    kind: Literal["squared", "logistic", "softmax"]
    outputs: int

    @classmethod
    def of(cls, target: Target) -> Self:
        """Return the target's loss. Two classes need one output, the log-odds of the second."""
        outputs = min(target.widths)
        if isinstance(target, RegressionTarget):
            return cls("squared", outputs)
        is_one_of_many = isinstance(target, ClassTarget) and outputs > 1
        return cls("softmax" if is_one_of_many else "logistic", outputs)

    def ideal_predictions(self, targets: Tensor) -> Floats:
        """Return the values or probabilities that a perfect model gives, as [rows, outputs]."""
        if self.kind == "softmax":
            return np.asarray(targets.numpy()[:, None] == np.arange(self.outputs), np.float64)
        return targets.reshape(len(targets), -1).double().numpy()

    def values(self, outputs: Floats, ideal: Floats) -> Floats:
        """Return each row's loss, as the target's own `loss` defines it, before class weights."""
        if self.kind == "softmax":
            shifted = outputs - outputs.max(axis=1, keepdims=True)
            return np.asarray(np.log(np.exp(shifted).sum(axis=1)) - (shifted * ideal).sum(axis=1))
        if self.kind == "squared":
            each = np.square(outputs - ideal)
        else:
            each = np.maximum(outputs, 0) - outputs * ideal + np.log1p(np.exp(-np.abs(outputs)))
        return np.asarray(each.mean(axis=1))

    def derivatives(self, outputs: Floats, ideal: Floats) -> tuple[Floats, Floats]:
        """Return the gradient and the Hessian for each row and output."""
        if self.kind == "squared":
            return outputs - ideal, np.ones_like(outputs)
        if self.kind == "logistic":
            odds = np.exp(-np.abs(outputs))
            chances = np.maximum(odds, outputs >= 0) / (1 + odds)
            return chances - ideal, chances * (1 - chances)
        odds = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        # All classes' trees move at once, so the Hessian is doubled to bound their joint step.
        return chances - ideal, 2 * chances * (1 - chances)

    def best_constant(self, sums: Floats, weight: float) -> Floats:
        """Return the outputs that fit best without any input.

        `sums` is the weighted sum of the rows' `ideal_predictions`, and `weight` that of their
        weights. Half a row is added to each class, so that one with no rows gets a finite output.
        """
        if self.kind == "squared":
            return sums / weight
        others = weight - sums if self.kind == "logistic" else sums.mean()
        return np.asarray(np.log((sums + 0.5) / (others + 0.5)))


def row_weights(target: Target, targets: Tensor) -> Floats:
    """Return how much each row counts in the loss, which is 1 unless classes have weights."""
    if isinstance(target, ClassTarget) and target.class_weights is not None:
        return target.class_weights[targets].double().numpy()
    return np.ones(len(targets))
