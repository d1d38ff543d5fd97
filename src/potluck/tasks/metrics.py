"""Compute metrics from tallies: sums over predictions, which add exactly across sites."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from potluck.core.reducers import Sum
from potluck.data.rows import Indices, RowMask
from potluck.tasks.learner import Tally
from potluck.tasks.tabular.cells import Floats

_HISTOGRAM_RANGE = 6.0
"""The histograms for AUC cover asinh(log-odds) from minus this value to plus this value.

That is log-odds from about -200 to 200.
"""


def sum_tallies(tallies: Iterable[Tally]) -> Tally:
    """Return the tally of all the rows together. It reuses the first tally's memory."""
    total: Tally = reduce(Sum().merge, tallies)
    return total


def tally_classes(logits: Floats, classes: NDArray[Any]) -> Tally:
    """Tally logits of [rows, classes] against each row's class.

    If there are two classes, the second is the positive one.
    """
    if logits.shape[1] == 2:
        return tally_labels(logits[:, 1:] - logits[:, :1], classes[:, None] == 1)
    predicted, class_ids = logits.argmax(axis=1), np.arange(logits.shape[1])
    tally = _tally_one_vs_rest(
        _log_odds(logits), predicted[:, None] == class_ids, classes[:, None] == class_ids
    )
    return tally | {"correct": int((predicted == classes).sum()), "decisions": len(classes)}


def tally_labels(log_odds: Floats, truth: RowMask) -> Tally:
    """Tally log-odds of [rows, labels], where each label is a yes/no decision of its own."""
    predicted = log_odds > 0
    tally = _tally_one_vs_rest(log_odds, predicted, truth)
    return tally | {"correct": int((predicted == truth).sum()), "decisions": truth.size}


def tally_errors(errors: Floats) -> Tally:
    """Tally a regression's errors, for the mean squared and the mean absolute error."""
    return {
        "squared_error": float(np.square(errors).sum()),
        "absolute_error": float(np.abs(errors).sum()),
        "values": errors.size,
    }


def compute_metrics(tally: Tally) -> dict[str, float]:
    """Return every metric that can be computed from the sums in a tally."""
    metrics = {"loss": tally["loss"] / tally["weight"]}
    if tally.get("decisions"):
        metrics["accuracy"] = tally["correct"] / tally["decisions"]
        scores = {"auc": _aucs(tally["histograms"].numpy()), "f1": _f1s(tally["matches"].numpy())}
        metrics |= {
            name: float(by_label.mean()) for name, by_label in scores.items() if len(by_label)
        }
    if tally.get("values"):
        metrics["mse"] = tally["squared_error"] / tally["values"]
        metrics["mae"] = tally["absolute_error"] / tally["values"]
    return metrics


def score_bins(log_odds: Floats) -> tuple[Indices, int]:
    """Return the histogram bins of log-odds of [rows, labels], and the number of bins."""
    labels = log_odds.shape[1]
    bins = 2**14 if labels == 1 else min(max(2**16 // labels, 64), 2**10)
    # asinh keeps fine steps near even odds, and still tells confident predictions apart.
    position = (np.arcsinh(log_odds) + _HISTOGRAM_RANGE) * (bins / (2 * _HISTOGRAM_RANGE))
    bin_index = np.fmin(np.fmax(position, 0), bins - 1).astype(np.int64)  # fmax absorbs NaN too
    return bin_index, bins


def _log_odds(logits: Floats) -> Floats:
    """Return the log-odds of each class against all the others."""
    with np.errstate(divide="ignore", invalid="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
        odds = np.exp(shifted)
        return np.asarray(shifted - np.log(odds.sum(axis=1, keepdims=True) - odds))


def _tally_one_vs_rest(log_odds: Floats, predicted: RowMask, truth: RowMask) -> Tally:
    """Return each label's score histograms, for AUC, and its counts of matches, for F1.

    "histograms" is [negative or positive, labels, bins]. "matches" has the true positives, the
    predicted positives and the actual positives.
    """
    labels = truth.shape[1]
    bin_index, bins = score_bins(log_odds)
    bin_index += (truth * labels + np.arange(labels)) * bins
    histograms = np.bincount(bin_index.ravel(), minlength=2 * labels * bins).astype(np.int32)
    matches = np.stack([(predicted & truth).sum(axis=0), predicted.sum(axis=0), truth.sum(axis=0)])
    return {
        "histograms": torch.from_numpy(histograms.reshape(2, labels, bins)),
        "matches": torch.from_numpy(matches),
    }


def _aucs(histograms: NDArray[Any]) -> Floats:
    """Return the AUC of each label that has both negative and positive rows.

    A negative and a positive row whose scores are in the same histogram bin count as tied.
    """
    negatives, positives = histograms.astype(np.float64, copy=False)
    pairs = negatives.sum(axis=1) * positives.sum(axis=1)
    wins = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
    return np.asarray(wins[pairs > 0] / pairs[pairs > 0])


def _f1s(matches: NDArray[Any]) -> Floats:
    """Return the F1 score of each label that occurs or is predicted."""
    true_positives, predicted, actual = matches
    seen = predicted + actual > 0
    return np.asarray(2 * true_positives[seen] / (predicted + actual)[seen])
