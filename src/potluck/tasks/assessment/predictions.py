"""A model's predictions on one site's rows, and the sums that the site may send about them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from potluck.data.rows import Indices, RowMask
from potluck.tasks.assessment.intervals import ratio_moments, sum_by_person
from potluck.tasks.assessment.ranking import INFLUENCES
from potluck.tasks.learner import Tally
from potluck.tasks.metric_names import THRESHOLD_METRICS
from potluck.tasks.metrics import score_bins
from potluck.tasks.tabular.cells import Floats

Terms: TypeAlias = tuple[Floats, Floats]
"""Each row's part of a metric's numerator, and of its denominator."""

DIAGNOSTIC_METRICS = (*THRESHOLD_METRICS, "average_precision", "brier", "r2")
"""The metrics that only the last model gets. A user's own metric may have one of these names."""
CALIBRATION_BINS = 10
MAX_CONFUSION_CLASSES = 100
R2_TERMS = ("rows", "label", "label_squared", "error_squared")


@dataclass(frozen=True)
class Predictions(ABC):
    """The labels and predictions of some rows. They never leave the site."""

    truth: NDArray[Any]
    """[rows, labels]: whether the row has each label, or the row's true values."""
    predicted: Floats
    """[rows, labels]: the probability of each label, or the predicted values."""
    people: Indices | None = None
    given_terms: Mapping[str, Terms] = field(default_factory=dict)
    """The terms of further metrics, such as the loss."""

    def take(self, rows: RowMask) -> Self:
        """Return the predictions of some of the rows."""
        return replace(
            self,
            truth=self.truth[rows],
            predicted=self.predicted[rows],
            people=None if self.people is None else self.people[rows],
            given_terms={name: (a[rows], b[rows]) for name, (a, b) in self.given_terms.items()},
        )

    def count_people(self, rows: RowMask | None = None) -> int:
        """Return how many people the rows belong to, or only those in the mask `rows`."""
        if self.people is None:
            return len(self.truth) if rows is None else int(rows.sum())
        return len(np.unique(self.people if rows is None else self.people[rows]))

    @abstractmethod
    def terms(self) -> dict[str, Terms]:
        """Return the terms of each metric that is a ratio of two sums over rows."""

    @abstractmethod
    def usual_losses(self) -> Floats:
        """Return each row's loss, by the loss function that is usual for this kind of label."""

    def influences(self) -> dict[str, tuple[float, Floats]]:
        """Return each metric that is no ratio, with each row's and label's influence on it."""
        return {}

    def sums(self) -> Tally:
        """Return the sums from which the metrics and their intervals are computed."""
        moments = {name: ratio_moments(*terms, self.people) for name, terms in self.terms().items()}
        return {
            "sites": 1,
            "rows": len(self.truth),
            "people": self.count_people(),
            "moments": moments,
            "given": dict.fromkeys(self.given_terms, 1),
        }

    def plot_sums(self, min_count: int) -> Tally:
        """Return the further sums for the plots and tables of all rows."""
        return {}

    def is_large_enough(self, min_count: int) -> bool:
        """Say whether the owner's minimum count lets the site send `sums` for these rows."""
        return self.count_people() >= min_count


@dataclass(frozen=True)
class ValuePredictions(Predictions):
    """The predictions of a regression."""

    def terms(self) -> dict[str, Terms]:
        errors = self.predicted - self.truth
        values = np.full(len(errors), errors.shape[1], np.float64)
        squared, absolute = np.square(errors).sum(axis=1), np.abs(errors).sum(axis=1)
        return {"mse": (squared, values), "mae": (absolute, values), **self.given_terms}

    def usual_losses(self) -> Floats:
        return np.asarray(np.square(self.predicted - self.truth).mean(axis=1))

    def sums(self) -> Tally:
        if self.truth.shape[1] > 1:
            return super().sums()
        label = self.truth[:, 0]
        columns = (np.ones(len(label)), label, label**2, self.usual_losses())
        by_person = {
            name: sum_by_person(column, self.people)
            for name, column in zip(R2_TERMS, columns, strict=True)
        }
        r2 = {name: float(values.sum()) for name, values in by_person.items()}
        for first, second in combinations_with_replacement(R2_TERMS, 2):
            r2[f"{first} * {second}"] = float(by_person[first] @ by_person[second])
        return super().sums() | {"r2": r2}


@dataclass(frozen=True)
class LabelPredictions(Predictions):
    """The predictions of labels, each of which is a yes/no decision of its own."""

    @cached_property
    def decisions(self) -> RowMask:
        """[rows, labels]: whether the model predicts the label."""
        return self.predicted > 0.5

    @cached_property
    def _log_odds(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predicted) - np.log1p(-self.predicted))

    @property
    def _scored(self) -> slice:
        """The labels over which AUC and F1 are averaged."""
        return slice(None)

    def terms(self) -> dict[str, Terms]:
        labels = np.full(len(self.truth), self.truth.shape[1], np.float64)
        squared = np.square(self.predicted - self.truth).sum(axis=1)
        correct = (self.decisions == self.truth).sum(axis=1)
        return {"accuracy": (correct, labels), "brier": (squared, labels), **self.given_terms}

    def usual_losses(self) -> Floats:
        of_truth = np.where(self.truth, self.predicted, 1 - self.predicted)
        return np.asarray(_surprise(of_truth).mean(axis=1))

    @cached_property
    def _cells(self) -> dict[str, tuple[Indices, tuple[int, int, int]]]:
        """For the counts by score and by decision: each row's flat positions, and the shape."""
        truth = self.truth[:, self._scored]
        labels = truth.shape[1]
        kinds = {
            "scores": score_bins(self._log_odds[:, self._scored]),
            "decisions": (self.decisions[:, self._scored], 2),
        }
        return {
            name: (cells + (truth * labels + np.arange(labels)) * size, (2, labels, size))
            for name, (cells, size) in kinds.items()
        }

    @cached_property
    def _counts(self) -> dict[str, Indices]:
        return {
            name: np.bincount(cells.ravel(), minlength=np.prod(shape)).reshape(shape)
            for name, (cells, shape) in self._cells.items()
        }

    def influences(self) -> dict[str, tuple[float, Floats]]:
        influences = {}
        for metric, (kind, influence_of) in INFLUENCES.items():
            counts, (cells, (_, _, size)) = self._counts[kind], self._cells[kind]
            # Most score bins are empty, and leaving them out changes nothing.
            used = np.unique(cells % size) if kind == "scores" else np.arange(size)
            if found := influence_of(counts[:, :, used]):
                by_cell = found.by_cell.reshape(-1, len(used))
                positions = np.searchsorted(used, cells % size)
                influences[metric] = found.value, by_cell[cells // size, positions]
        return influences

    def sums(self) -> Tally:
        counts = {name: torch.from_numpy(own).int() for name, own in self._counts.items()}
        sums: Tally = super().sums() | {"counts": counts, "dependence": {}}
        if self.people is not None or counts["scores"].shape[1] > 1:
            # Counts cannot show that a person's rows, or a row's labels, err together. The ratio
            # of these two sums says how much that adds to the variance.
            for metric, (_, influence) in self.influences().items():
                scaled = influence * len(influence)
                together = sum_by_person(scaled.sum(axis=1), self.people)
                sums["dependence"][metric] = {
                    "together": float(together @ together),
                    "apart": float(np.square(scaled).sum()),
                }
        return sums


@dataclass(frozen=True)
class ClassPredictions(LabelPredictions):
    """The predictions of one class for each row."""

    @cached_property
    def decisions(self) -> RowMask:
        return np.asarray(self.predicted.argmax(axis=1)[:, None] == np.arange(self.truth.shape[1]))

    def terms(self) -> dict[str, Terms]:
        rows = np.ones(len(self.truth))
        squared = np.square(self.predicted - self.truth).sum(axis=1)
        correct = (self.decisions & self.truth).sum(axis=1)
        return {"accuracy": (correct, rows), "brier": (squared, rows), **self.given_terms}

    def usual_losses(self) -> Floats:
        return _surprise(self.predicted[self.truth])

    def plot_sums(self, min_count: int) -> Tally:
        if (classes := self.truth.shape[1]) > MAX_CONFUSION_CLASSES:
            return {}
        cells = self.truth.argmax(axis=1) * classes + self.predicted.argmax(axis=1)
        rows, people = self._count_by(cells, classes**2)
        is_small = (people > 0) & (people < min_count)
        is_withheld = _with_complements(is_small.reshape(classes, -1), rows.reshape(classes, -1))
        return {
            "confusion": torch.from_numpy(rows.reshape(classes, -1) * ~is_withheld).double(),
            "confusion_withheld": torch.from_numpy(is_withheld).double(),
        }

    def _count_by(self, cells: Indices, size: int) -> tuple[Indices, Indices]:
        """Return the number of rows, and of people, in each of `size` cells."""
        rows = np.bincount(cells, minlength=size)
        if self.people is None:
            return rows, rows
        pairs = np.unique(np.stack([cells, self.people]), axis=1)
        return rows, np.bincount(pairs[0], minlength=size)


@dataclass(frozen=True)
class BinaryPredictions(ClassPredictions):
    """The predictions of two classes, of which the second is the positive one."""

    threshold: float = 0.5
    """The probability above which a row counts as positive, for sensitivity and its kin."""

    @cached_property
    def _log_odds(self) -> Floats:
        with np.errstate(divide="ignore"):
            logs = np.log(self.predicted)
        return np.asarray(logs - logs[:, ::-1])

    @property
    def _scored(self) -> slice:
        return slice(1, 2)

    def terms(self) -> dict[str, Terms]:
        actual, called = self.truth[:, 1] * 1.0, (self.predicted[:, 1] > self.threshold) * 1.0
        hits, rejections = actual * called, (1 - actual) * (1 - called)
        return super().terms() | {
            "brier": (np.square(self.predicted[:, 1] - actual), np.ones(len(actual))),
            "sensitivity": (hits, actual),
            "specificity": (rejections, 1 - actual),
            "ppv": (hits, called),
            "npv": (rejections, 1 - called),
            **self.given_terms,
        }

    def sums(self) -> Tally:
        cells = 2 * self.truth[:, 1] + (self.predicted[:, 1] > self.threshold)
        rows, people = (torch.from_numpy(n.reshape(2, 2)) for n in self._count_by(cells, 4))
        return super().sums() | {"confusion": rows.double(), "confusion_people": people.double()}

    def plot_sums(self, min_count: int) -> Tally:
        """Return the sums for the calibration plot.

        They and the confusion matrix tell no more than the counts by label and score that every
        evaluation sends. So the minimum count is applied to their totals over all sites.
        """
        chances = self.predicted[:, 1]
        bins = np.minimum(chances * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
        calibration = {}
        for number in np.unique(bins):
            rows = bins == number
            people = None if self.people is None else self.people[rows]
            calibration[str(number)] = {
                "predicted": float(chances[rows].sum()),
                "observed": ratio_moments(self.truth[rows, 1], np.ones(rows.sum()), people),
            }
        return {"calibration": calibration}

    def is_large_enough(self, min_count: int) -> bool:
        return not any(0 < self.count_people(rows) < min_count for rows in self.truth.T)


def as_predictions(
    targets: Any, outputs: Any, metrics: Mapping[str, float], threshold: float = 0.5
) -> Predictions | None:
    """Return what a learner has passed to its observer, or None if that is of an unknown kind.

    `metrics` are the learner's own for the same rows. The predictions must give those again.
    """
    if not (isinstance(targets, np.ndarray) and isinstance(outputs, np.ndarray) and len(targets)):
        return None
    if targets.dtype.kind not in "biuf" or outputs.dtype.kind != "f" or outputs.ndim > 2:
        return None
    outputs = outputs.astype(np.float64).reshape(len(outputs), -1)
    if "mse" in metrics and targets.size == outputs.size:
        found = ValuePredictions(targets.astype(np.float64).reshape(outputs.shape), outputs)
        return found if _reproduces(found, "mse", metrics) else None
    if "accuracy" not in metrics or outputs.min() < 0 or outputs.max() > 1:
        return None
    if targets.shape == outputs.shape:
        labels = LabelPredictions(targets == 1, outputs)
        return labels if _reproduces(labels, "accuracy", metrics) else None
    if outputs.shape[1] == 1:
        outputs = np.hstack([1 - outputs, outputs])
    truth = targets.reshape(-1, 1) == np.arange(outputs.shape[1])
    if truth.shape != outputs.shape or not truth.any(axis=1).all():
        return None
    classes = ClassPredictions(truth, outputs)
    if outputs.shape[1] == 2:
        classes = BinaryPredictions(truth, outputs, threshold=threshold)
    return classes if _reproduces(classes, "accuracy", metrics) else None


def with_loss(predictions: Predictions, loss: float) -> Predictions:
    """Add each row's loss, if the usual losses add up to the learner's `loss`.

    They do not with class weights, or with a loss of the user's own.
    """
    if not (losses := predictions.usual_losses()).any():
        return predictions
    if isinstance(predictions, ValuePredictions) and predictions.truth.shape[1] == 1:
        losses = losses * loss / losses.mean()  # a network's loss is in standardised units
    if not np.isclose(losses.mean(), loss, rtol=1e-3):
        return predictions
    terms = {**predictions.given_terms, "loss": (losses, np.ones(len(losses)))}
    return replace(predictions, given_terms=terms)


def _reproduces(predictions: Predictions, metric: str, metrics: Mapping[str, float]) -> bool:
    totals, weights = predictions.terms()[metric]
    return bool(np.isclose(totals.sum() / weights.sum(), metrics[metric], rtol=1e-3))


def _surprise(probabilities: Floats) -> Floats:
    return np.asarray(-np.log(np.maximum(probabilities, np.finfo(np.float64).tiny)))


def _with_complements(is_withheld: RowMask, counts: Indices) -> RowMask:
    """Withhold one more cell wherever a row's or a column's total would give a single one away."""
    is_withheld = is_withheld.copy()
    while True:
        before = is_withheld.sum()
        for hidden, line in zip([*is_withheld, *is_withheld.T], [*counts, *counts.T], strict=True):
            if hidden.sum() == 1:
                # An empty cell is a last resort, since its line may be known to be empty.
                others = np.where(hidden, np.inf, np.where(line > 0, line, line.sum() + 1))
                hidden[others.argmin()] = True
        if is_withheld.sum() == before:
            return is_withheld
