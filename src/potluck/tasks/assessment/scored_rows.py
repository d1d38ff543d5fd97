"""One model's results on one site's rows, and the paired gain of one such model over another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypedDict

import numpy as np

from potluck.tasks.assessment import intervals
from potluck.tasks.assessment.intervals import Moments
from potluck.tasks.assessment.predictions import DIAGNOSTIC_METRICS, Predictions
from potluck.tasks.learner import Tally
from potluck.tasks.metric_names import LOWER_IS_BETTER
from potluck.tasks.tabular.cells import Floats

Verdict = Literal["better", "worse", "too close to tell"]

_ADDITIVE_METRICS = ("accuracy", "dice", "iou", "mse", "mae", "loss")
"""The metrics whose value on all sites' rows is the weighted mean of the sites' values."""


class Gain(TypedDict):
    """A metric of the federated model less that of a lone model, on the same rows."""

    metric: str
    estimate: float
    low: float
    high: float
    verdict: Verdict
    federated: float
    alone: float
    rows: int


class GainSums(TypedDict):
    """The sums behind the gain in one metric. Each model's value is multiplied by the weight."""

    difference: Moments
    federated: float
    alone: float
    rows: int


@dataclass(frozen=True)
class ScoredRows:
    """A model's results on a site's rows, in enough detail for intervals. They stay at the site."""

    metrics: Mapping[str, float]
    rows: int
    people: int
    predictions: Predictions | None = None
    by_block: Mapping[str, Floats] = field(default_factory=dict)
    """The metrics that `predictions` cannot give, each on several blocks of whole people."""
    block_sizes: Floats = field(default_factory=lambda: np.zeros(0))

    def sums(self) -> Tally:
        """Return the sums from which the metrics' intervals are computed."""
        sums: Tally = {"sites": 1, "rows": self.rows, "people": self.people, "moments": {}}
        if self.predictions:
            sums = self.predictions.sums()
        for name, values in self.by_block.items():
            sums["moments"][name] = self.block_moments(self.metrics[name], values)
        return sums

    def block_moments(self, value: float, by_block: Floats) -> Moments:
        """Return the moments of `value`, from how it varies between the blocks."""
        sizes = self.block_sizes
        deviations = sizes * (by_block - np.average(by_block, weights=sizes))
        is_share = bool(((by_block >= 0) & (by_block <= 1)).all())
        return intervals.stratum_moments(value, float(sizes.sum()), deviations, is_share)


def gain_sums(federated: ScoredRows, alone: ScoredRows) -> dict[str, GainSums]:
    """Return the sums behind the gain in each metric. Both models must have had the same rows."""
    return {
        name: {
            "difference": moments,
            "federated": federated.metrics[name] * moments["weight"],
            "alone": alone.metrics[name] * moments["weight"],
            "rows": federated.rows,
        }
        for name, moments in _paired_moments(federated, alone)
        if name in federated.metrics and name in alone.metrics and name not in DIAGNOSTIC_METRICS
    }


def additive_gain_sums(sums: Tally) -> Tally:
    """Return those of a site's `gain_sums` that may be added to other sites'."""
    return {name: sums[name] for name in _ADDITIVE_METRICS if name in sums}


def describe_gains(sums: Tally, sites: int = 1) -> dict[str, Gain]:
    """Return the gain in each metric, from the `gain_sums` of a number of sites."""
    gains = {}
    for name, own in sums.items():
        moments = own["difference"]
        if moments["sites"] != sites or not moments["weight"]:
            continue
        federated, alone = own["federated"] / moments["weight"], own["alone"] / moments["weight"]
        of_counts = name == "accuracy" and not moments["strata"]
        if ends := intervals.difference_interval(federated - alone, moments, of_counts):
            gains[name] = Gain(
                metric=name,
                estimate=federated - alone,
                low=ends[0],
                high=ends[1],
                verdict=verdict(name, *ends),
                federated=federated,
                alone=alone,
                rows=int(own["rows"]),
            )
    return gains


def verdict(metric: str, low: float, high: float) -> Verdict:
    """Say what an interval of the federated model's metric less the lone model's shows."""
    if low <= 0 <= high:
        return "too close to tell"
    return "better" if (low > 0) != (metric in LOWER_IS_BETTER) else "worse"


def _paired_moments(federated: ScoredRows, alone: ScoredRows) -> Iterator[tuple[str, Moments]]:
    for name in federated.by_block:
        if name in alone.by_block:
            differences = federated.by_block[name] - alone.by_block[name]
            value = federated.metrics[name] - alone.metrics[name]
            # Blocks that all agree leave a difference unmeasured. A single block still counts
            # towards the gain of all sites.
            if np.ptp(differences) or not value or len(differences) == 1:
                yield name, federated.block_moments(value, differences)
    if not (federated.predictions and alone.predictions):
        return
    people, other_terms = federated.predictions.people, alone.predictions.terms()
    for name, (totals, weights) in federated.predictions.terms().items():
        if name in other_terms and np.array_equal(weights, other_terms[name][1]):
            yield name, intervals.ratio_moments(totals - other_terms[name][0], weights, people)
    others = alone.predictions.influences()
    for name, (value, influence) in federated.predictions.influences().items():
        if name in others:
            difference = value - others[name][0]
            deviations = intervals.sum_by_person((influence - others[name][1]).sum(axis=1), people)
            if deviations.any() or not difference:
                yield name, intervals.stratum_moments(difference, 1.0, deviations, False)
