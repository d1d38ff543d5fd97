"""Robust aggregation rules: ways to combine updates that a minority of bad sites cannot derail.

The median and the trimmed mean of each coordinate are from Yin et al. 2018 (arXiv:1803.01498),
Krum from Blanchard et al. 2017 (arXiv:1703.02757), and norm bounding from Sun et al. 2019
(arXiv:1911.07963). Krum is in its Multi-Krum form, which averages all but the `faulty` worst.
Every site has one vote, since a bad one could overstate its rows. Buffers take the median under
every rule, since distances and norms are those of the parameters.

Where sites' data differ, a rule cannot tell an unusual honest update from a bad one, and loses what
such updates carry. So the updates are first mixed: each is replaced by a mean of those near it.
This is the nearest-neighbour mixing of Allouah et al. 2023 (arXiv:2302.01772), except that the
furthest updates fade out and are not cut off. The norm bound clips the updates that enter those
means, and not the means, so that no site can exceed it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Self

import numpy as np
import torch
from torch import Tensor

from potluck.protections.robust.update_matrix import UpdateMatrix
from potluck.protections.settings import AggregationSettings

OUTLIER_FACTOR = 3
"""An outlier's distance from the median update is more than this times the median distance."""


@dataclass(frozen=True)
class MedianDistances:
    """The coordinate-wise median of a round's updates, and each update's L2 distance from it."""

    median_update: Tensor
    distances: dict[str, float]

    @classmethod
    def of(cls, updates: UpdateMatrix, sites: Sequence[str]) -> Self:
        """Compute the median and the distances for these sites. Distances leave out buffers."""
        median_update = torch.empty(updates.width, dtype=updates.dtype)
        squares = torch.zeros(len(sites), dtype=torch.float64)
        for columns, values in updates.column_chunks(sites):
            median_update[columns] = _trimmed_mean(values, (len(sites) - 1) // 2)
            if columns.start < updates.parameter_count:
                squares += (values.double() - median_update[columns]).square_().sum(1)
        return cls(median_update, dict(zip(sites, squares.sqrt().tolist(), strict=True)))

    @property
    def far(self) -> list[str]:
        """The sites whose updates are outliers.

        With only two sites there are none, since both are equally far from the median.
        """
        limit = OUTLIER_FACTOR * median(self.distances.values())
        return [site for site, distance in self.distances.items() if distance > limit]


def assumed_faulty(settings: AggregationSettings, sites: int, outliers: int) -> int:
    """Return how many bad sites a rule allows for, in a round of so many sites and outliers.

    A round may have fewer sites than the `faulty` setting was meant for, so the number is capped at
    just under half of them. The median withstands that many without mixing. So that mixing does not
    weaken it, its default covers every outlier: the other updates are too near to do much harm.
    """
    default = max(1, sites // 5, outliers if settings.rule == "median" else 0)
    return min(settings.faulty or default, (sites - 1) // 2)


def min_sites_for_rule(settings: AggregationSettings) -> int:
    """Return the fewest sites that a round needs for the rule to protect it."""
    if settings.rule == "mean" or settings.bound:
        return 1
    return 2 * (settings.faulty or 1) + (3 if settings.rule == "krum" else 1)


def apply_rule(
    settings: AggregationSettings, updates: UpdateMatrix, from_median: MedianDistances
) -> Tensor:
    """Combine the updates of the sites in `from_median` into one row."""
    sites, result = list(from_median.distances), from_median.median_update.clone()
    if settings.rule == "median" and not settings.mixes:
        return result
    faulty = assumed_faulty(settings, len(sites), len(from_median.far))
    votes = _Votes(updates, sites, from_median.median_update)
    if settings.mixes:
        votes = votes.mixed(len(sites) - faulty)
    if settings.rule in ("median", "trimmed-mean"):
        cut = faulty if settings.rule == "trimmed-mean" else (len(sites) - 1) // 2
        for columns, values in votes.column_chunks():
            result[columns] = _trimmed_mean(values, cut)
        return result
    if settings.rule == "krum":
        factors = _multi_krum_factors(votes.squared_distances(), faulty)
    else:
        factors = torch.full((len(sites),), 1 / len(sites), dtype=torch.float64)
    if votes.mixing is not None:
        factors = factors @ votes.mixing.double()
    norms = [updates.norms[site] for site in sites]
    bound = (settings.bound or median(norms)) if settings.rule == "norm-bound" else math.inf
    total = result[: updates.parameter_count].zero_()
    for site, factor, norm in zip(sites, factors.tolist(), norms, strict=True):
        clipped = factor * bound / norm if norm > bound else factor
        total.add_(updates.row(site)[: len(total)], alpha=clipped)
    return result


@dataclass(frozen=True)
class _Votes:
    """The vectors that a rule combines: each site's change of the parameters, or a mix of those.

    They are computed in chunks whenever they are read, so that memory does not grow with the sites.
    """

    updates: UpdateMatrix
    sites: list[str]
    median_update: Tensor
    mixing: Tensor | None = None
    """A matrix whose row i holds the share of each site's update in the vote of site i."""

    def column_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        for columns, values in self.updates.column_chunks(self.sites):
            if columns.start < self.updates.parameter_count:
                yield columns, values if self.mixing is None else self.mixing @ values

    def mixed(self, neighbors: int) -> Self:
        """Replace each update by a weighted mean of the updates near it."""
        mixing = _mixing_matrix(self.squared_distances(), neighbors)
        return replace(self, mixing=mixing.to(self.updates.dtype))

    def squared_distances(self) -> Tensor:
        """Return the squared L2 distance between each two votes."""
        gram = torch.zeros(len(self.sites), len(self.sites), dtype=torch.float64)
        for columns, values in self.column_chunks():
            # Centring keeps the products small, so that their differences below stay precise.
            centered = values.double() - self.median_update[columns]
            gram += centered @ centered.T
        return gram.diag()[:, None] + gram.diag() - 2 * gram


def _mixing_matrix(squared_distances: Tensor, neighbors: int) -> Tensor:
    """Return a matrix whose row i holds the share of each update in the mix around update i.

    An update's radius is the distance that reaches its `neighbors` nearest, counting itself. Those
    have weight 1. The weight of the others falls in a straight line, to 0 at twice the radius.

    A cut at the radius would let bad updates that hide among the honest ones push as many honest
    ones out. Twice the radius is the widest fade in which weight times distance never exceeds the
    radius, so an update outside the radius pulls no harder than one inside it could.
    """
    # Rounding can make a square negative, and an overflow can make it NaN.
    distances = squared_distances.nan_to_num(math.inf).clamp(min=0).sqrt()
    radii = distances.kthvalue(neighbors, dim=1, keepdim=True).values
    weights = torch.where(distances <= radii, 1, (2 - distances / radii).clamp(min=0))
    return weights / weights.sum(1, keepdim=True)


def _trimmed_mean(values: Tensor, cut: int) -> Tensor:
    """Return each column's mean, without its `cut` smallest and `cut` largest values."""
    ordered = torch.from_numpy(np.sort(values.numpy(), axis=0))  # several times as fast as torch
    return ordered[cut : len(values) - cut].mean(0)


def _multi_krum_factors(squared_distances: Tensor, faulty: int) -> Tensor:
    """Return each vote's factor in Multi-Krum's mean of all but the `faulty` highest scores.

    Of n votes, each one's score is its summed squared distance to its n - faulty - 2 nearest.
    """
    kept = len(squared_distances) - faulty
    neighbors = max(1, kept - 2)
    scores = squared_distances.sort(1).values[:, : 1 + neighbors].sum(1)  # the first is itself
    return torch.zeros_like(scores).index_fill_(0, scores.argsort(stable=True)[:kept], 1 / kept)
