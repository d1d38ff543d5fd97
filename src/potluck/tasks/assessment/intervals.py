"""95% intervals from sums that add across sites, with a person as the unit that was sampled.

Most metrics are a ratio of two sums over people, as accuracy is the correct rows over all rows.
Such a ratio's variance follows from the sums of those people's squares and products (the delta
method), so a site never sends one person's value.
"""

import math
from functools import cache
from typing import TypeAlias, TypedDict

import numpy as np

from potluck.data.rows import Indices
from potluck.tasks.tabular.cells import Floats

Interval: TypeAlias = list[float]
"""The low and the high end of a 95% interval."""

_NORMAL_QUANTILE = 1.959963984540054


class Moments(TypedDict):
    """The sums behind a ratio `total / weight` and its variance, over units such as people."""

    total: float
    weight: float
    squares: float
    """The sum of the square of each unit's part of `total`."""
    products: float
    """The sum of each unit's part of `total` times its part of `weight`."""
    weight_squares: float
    units: int
    strata: int
    """The number of sites whose `squares` were taken around the site's own mean."""
    unbounded: int
    """The number of sites at which a unit's ratio is outside the range from 0 to 1."""
    sites: int


def sum_by_person(values: Floats, people: Indices | None) -> Floats:
    """Return each person's sum of `values`. Without `people`, each row is a person."""
    if people is None:
        return np.asarray(values, np.float64)
    return np.bincount(np.unique(people, return_inverse=True)[1], values).astype(np.float64)


def ratio_moments(totals: Floats, weights: Floats, people: Indices | None = None) -> Moments:
    """Return the moments of `totals.sum() / weights.sum()`. Both have a value for each row."""
    totals, weights = sum_by_person(totals, people), sum_by_person(weights, people)
    return Moments(
        total=float(totals.sum()),
        weight=float(weights.sum()),
        squares=float(totals @ totals),
        products=float(totals @ weights),
        weight_squares=float(weights @ weights),
        units=int(np.count_nonzero(weights)),
        strata=0,
        unbounded=int(((totals < 0) | (totals > weights)).any()),
        sites=1,
    )


def stratum_moments(value: float, weight: float, deviations: Floats, is_share: bool) -> Moments:
    """Return the moments of a site's `value`, whose error is the sum of `deviations / weight`.

    `deviations` has a term for each unit, and they add up to 0. `is_share` says whether the value
    can only lie between 0 and 1.
    """
    return Moments(
        total=value * weight,
        weight=weight,
        squares=float(deviations @ deviations),
        products=0.0,
        weight_squares=0.0,
        units=len(deviations),
        strata=1,
        unbounded=int(not is_share),
        sites=1,
    )


def ratio_variance(moments: Moments) -> float:
    """Return the variance of the ratio, with no correction for a small sample."""
    ratio = moments["total"] / moments["weight"]
    squares = moments["squares"] - 2 * ratio * moments["products"]
    squares += ratio**2 * moments["weight_squares"]
    # What is left of a sum that cancels exactly is rounding error.
    return squares / moments["weight"] ** 2 if squares > 1e-12 * moments["squares"] else 0.0


def degrees_of_freedom(moments: Moments) -> int:
    """Return the number of units, less the number of means that were taken from them."""
    return moments["units"] - max(1, moments["strata"])


def quantile(units: int, degrees: int) -> float:
    """Return how many uncorrected standard errors a 95% interval reaches on each side."""
    return _student_quantile(degrees) * math.sqrt(units / degrees)


@cache
def _student_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t distribution with that many degrees of freedom.

    SciPy has this function, but importing SciPy takes longer than a small run does. The formulas
    are 26.7.3 to 26.7.5 of Abramowitz and Stegun's Handbook of Mathematical Functions.
    """
    z = _NORMAL_QUANTILE
    if degrees > 1000:  # from here on, the series in 1 / degrees is exact to rounding
        terms = (
            (z**3 + z) / 4,
            (5 * z**5 + 16 * z**3 + 3 * z) / 96,
            (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
            (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
        )
        return z + sum(term / degrees**power for power, term in enumerate(terms, 1))
    # Newton's method finds the angle, atan(t / √degrees), that encloses a probability of 95%.
    angle, odd = math.atan(z / math.sqrt(degrees)), degrees % 2
    for _ in range(8):
        sine, cosine = math.sin(angle), math.cos(angle)
        total, term = 0.0, cosine**odd
        for power in range(odd, degrees - 1, 2):
            total += term
            term *= cosine**2 * (power + 1) / (power + 2)
        scale = 2 / math.pi if odd else 1.0
        enclosed = scale * (odd * angle + sine * total)
        angle += (0.95 - enclosed) / (scale * degrees * term / cosine)
    return math.sqrt(degrees) * math.tan(angle)


def ratio_interval(value: float, moments: Moments, is_error: bool = False) -> Interval | None:
    """Return the interval of a metric, or None if there are too few units to tell.

    `is_error` marks a loss or an error, which is positive and has a long tail of large values.
    """
    if not moments["weight"] or (degrees := degrees_of_freedom(moments)) < 1:
        return None
    variance, reach = ratio_variance(moments), quantile(moments["units"], degrees)
    if is_error and value > 0:
        return positive_interval(value, variance, reach)
    if not (is_error or moments["unbounded"]) and 0 <= value <= 1:
        if moments["weight_squares"] == moments["weight"]:  # each person has one row
            reach = _NORMAL_QUANTILE
        squares = moments["weight_squares"]
        fallback = moments["weight"] ** 2 / squares if squares else moments["units"]
        return share_interval(value, variance, fallback, reach)
    half = reach * math.sqrt(variance)
    return [value - half, value + half] if half else None


def share_interval(
    value: float, variance: float, fallback_size: float, reach: float = _NORMAL_QUANTILE
) -> Interval:
    """Return Wilson's interval for a value from 0 to 1, at the sample size that has this variance.

    A value such as 100% shows no variance, and then `fallback_size` is the sample size.
    """
    size = value * (1 - value) / variance if variance > 0 and 0 < value < 1 else fallback_size
    pull = reach**2 / size
    center = (value + pull / 2) / (1 + pull)
    half = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    return [max(0.0, min(value, center - half)), min(1.0, max(value, center + half))]


def positive_interval(value: float, variance: float, reach: float) -> Interval | None:
    """Return an interval for a positive value that is symmetric on the logarithmic scale."""
    half = reach * math.sqrt(variance) / value
    return [value * math.exp(-half), value * math.exp(half)] if 0 < half < 50 else None


def difference_interval(value: float, moments: Moments, of_counts: bool) -> Interval | None:
    """Return the interval of a paired difference, or None if there are too few units to tell.

    `of_counts` marks a difference in the share of rows that two models get right. Such models may
    disagree on very few rows, so half a row is added to each of the four ways in which a pair of
    answers can fall (Agresti and Min, 2005).
    """
    if not moments["weight"] or (degrees := degrees_of_freedom(moments)) < 1:
        return None
    center, reach = value, quantile(moments["units"], degrees)
    if of_counts:
        moments = moments.copy()
        moments["weight"] += 2
        moments["weight_squares"] += 2
        moments["squares"] += 1
        center = moments["total"] / moments["weight"]
    half = reach * math.sqrt(ratio_variance(moments))
    return [min(value, center - half), max(value, center + half)]
