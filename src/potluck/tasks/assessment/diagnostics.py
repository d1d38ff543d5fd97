"""Intervals, further metrics and the data for plots, from the sums of one or many sites."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from potluck.tasks.assessment import intervals
from potluck.tasks.assessment.intervals import Interval
from potluck.tasks.assessment.predictions import DIAGNOSTIC_METRICS, R2_TERMS
from potluck.tasks.assessment.ranking import INFLUENCES
from potluck.tasks.learner import Tally
from potluck.tasks.metric_names import LOWER_IS_BETTER, THRESHOLD_METRICS

ROC_POINTS = 100


class Estimates(NamedTuple):
    """Metrics, and the intervals of those that have one."""

    metrics: dict[str, float]
    intervals: dict[str, Interval]

    def select(self, names: Mapping[str, float], *, inside: bool) -> "Estimates":
        """Return the metrics that are among `names` if `inside`, and otherwise the others."""
        metrics = {name: v for name, v in self.metrics.items() if (name in names) == inside}
        return Estimates(metrics, {n: self.intervals[n] for n in metrics if n in self.intervals})


def estimate(sums: Tally, known: Mapping[str, float], min_count: int = 1) -> Estimates:
    """Return every metric that the sums give, with its interval.

    A metric in `known`, which the learner has computed from the same rows, keeps that value.
    """
    found: dict[str, tuple[float, Interval | None]] = {}
    hidden = THRESHOLD_METRICS if has_small_cell(sums, min_count) else ()
    for name, moments in sums["moments"].items():
        is_whole = moments["sites"] == sums["sites"] and moments["weight"]
        if is_whole and (name in known or name not in hidden):
            value = known.get(name, moments["total"] / moments["weight"])
            is_error = name in LOWER_IS_BETTER or (name == "brier" and name not in known)
            found[name] = value, intervals.ratio_interval(value, moments, is_error)
    if "counts" in sums:
        found = _counted_metrics(sums, known) | found
    if "r2" in sums and (r2 := _r_squared(sums["r2"], sums["people"])):
        found.setdefault("r2", r2)
    for name in DIAGNOSTIC_METRICS:
        if name in known and name not in sums.get("given", ()):  # the user's own, for a whole site
            found.pop(name, None)
    names = [name for name in (*known, *DIAGNOSTIC_METRICS, *found) if name in found]
    return Estimates(
        {name: float(found[name][0]) for name in names},
        {name: [float(end) for end in ends] for name in names if (ends := found[name][1])},
    )


def has_small_cell(sums: Tally, min_count: int) -> bool:
    """Say whether a cell of a two-class confusion matrix has too few people to be shown."""
    people = sums.get("confusion_people")
    return people is not None and bool(((people > 0) & (people < min_count)).any())


def sole_predicted_class(sums: Tally) -> int | None:
    """Return the class that the model predicts for all rows, if the rows have other classes too."""
    if "confusion" not in sums:
        return None
    if "confusion_people" in sums:
        actual, predicted = sums["confusion"].sum(dim=1), sums["confusion"].sum(dim=0)
    else:
        decisions = sums["counts"]["decisions"]
        actual, predicted = decisions[1].sum(dim=1), decisions[:, :, 1].sum(dim=0)
    is_sole = (predicted > 0).sum() == 1 < (actual > 0).sum()
    return int(predicted.argmax()) if is_sole else None


def describe_plots(sums: Tally, labels: Sequence[str], min_count: int) -> dict[str, Any]:
    """Return the confusion matrix, the ROC curve and the calibration plot, as far as they exist.

    Under "withheld" is a sentence for each thing that the minimum count leaves out.
    """
    if "confusion" not in sums:
        return {}
    counts = sums["confusion"].round().long().numpy()
    plots: dict[str, Any] = {}
    withheld, too_few = [], f"fewer than {min_count} people, an owner's minimum count"
    if "calibration" in sums:
        # With the totals of both classes known, one cell of four gives the others away.
        is_withheld = np.full((2, 2), has_small_cell(sums, min_count))
        if is_withheld.any():
            withheld.append(
                "The confusion matrix, sensitivity, specificity and predictive values are "
                f"withheld, because a cell has {too_few}."
            )
        step = min_count * sums["rows"] / sums["people"]
        if curve := _roc_curve(sums["counts"]["scores"][:, 0].numpy(), step):
            plots["roc"] = curve
        bins = [sums["calibration"][name] for name in sorted(sums["calibration"], key=int)]
        shown = [own for own in bins if own["observed"]["units"] >= min_count]
        plots["calibration"] = list(map(_calibration_point, shown))
        if len(shown) < len(bins):
            withheld.append(f"The calibration plot leaves out its points with {too_few}.")
    elif (is_withheld := sums["confusion_withheld"].numpy() > 0.5).any():
        withheld.append(
            "Some cells of the confusion matrix are withheld, because a site has fewer people in "
            "them than its minimum count, or because they would give such a cell away."
        )
    cells = np.where(is_withheld, np.array(None), counts).tolist()
    plots["confusion"] = {"labels": list(labels), "counts": cells}
    return plots | {"withheld": withheld}


def _counted_metrics(
    sums: Tally, known: Mapping[str, float]
) -> dict[str, tuple[float, Interval | None]]:
    """Return AUC, average precision and F1, which are computed from counts of rows."""
    used = {name: counts.numpy() for name, counts in sums["counts"].items()}
    used["scores"] = used["scores"][:, :, used["scores"].any(axis=(0, 1))]  # most bins are empty
    found: dict[str, tuple[float, Interval | None]] = {}
    for metric, (kind, influence_of) in INFLUENCES.items():
        if not (influence := influence_of(counts := used[kind])):
            continue
        value, variance = known.get(metric, influence.value), influence.variance(counts)
        dependence = sums["dependence"].get(metric, {})
        rows_each = sums["rows"] / sums["people"]
        apart = dependence.get("apart")
        variance *= dependence["together"] / apart if apart else rows_each
        negatives, positives = counts.sum(axis=(1, 2))
        size = max(1, min(negatives or positives, positives or negatives) / rows_each)
        if sums["people"] < 2:
            found[metric] = value, None
        elif rows_each == 1:
            found[metric] = value, intervals.share_interval(value, variance, size)
        else:
            reach = intervals.quantile(sums["people"], sums["people"] - 1)
            found[metric] = value, intervals.share_interval(value, variance, size, reach)
    return found


def _r_squared(sums: Mapping[str, float], people: int) -> tuple[float, Interval | None] | None:
    """Return R², which is 1 less the squared error over the label's squared spread."""
    mean = sums["label"] / sums["rows"]
    spread = sums["label_squared"] - mean * sums["label"]
    if spread <= 1e-12 * sums["label_squared"]:  # the label is constant
        return None
    unexplained = sums["error_squared"] / spread
    # The fourth powers of a label that is far from 0 keep too few digits of its spread.
    if people < 2 or not unexplained or spread < 1e-6 * sums["label_squared"]:
        return 1 - unexplained, None
    slopes = np.array([-unexplained * mean**2, 2 * unexplained * mean, -unexplained, 1]) / spread
    products = [
        [sums.get(f"{a} * {b}", sums.get(f"{b} * {a}")) for b in R2_TERMS] for a in R2_TERMS
    ]
    variance = max(0.0, float(slopes @ np.array(products) @ slopes))
    ends = intervals.positive_interval(
        unexplained, variance, intervals.quantile(people, people - 1)
    )
    return 1 - unexplained, ends and [1 - ends[1], 1 - ends[0]]


def _roc_curve(counts: NDArray[Any], fewest_rows: float) -> list[list[float]]:
    """Return [false positive rate, true positive rate] at thresholds from the highest down.

    At least `fewest_rows` rows lie between two points.
    """
    called = counts[:, counts.any(axis=0)][:, ::-1].cumsum(axis=1)
    if not (totals := called[:, -1]).all():
        return []
    rows, step = called.sum(axis=0), max(fewest_rows, totals.sum() / ROC_POINTS)
    points, position = [[0.0, 0.0]], int(np.searchsorted(rows, step))
    while position < len(rows) and rows[-1] - rows[position] >= fewest_rows:
        points.append((called[:, position] / totals).round(4).tolist())
        position = int(np.searchsorted(rows, rows[position] + step))
    return [*points, [1.0, 1.0]]


def _calibration_point(sums: Tally) -> dict[str, float]:
    moments = sums["observed"]
    observed = moments["total"] / moments["weight"]
    low, high = intervals.ratio_interval(observed, moments) or (0.0, 1.0)
    return {
        "predicted": sums["predicted"] / moments["weight"],
        "observed": observed,
        "low": low,
        "high": high,
        "rows": round(moments["weight"]),
    }
