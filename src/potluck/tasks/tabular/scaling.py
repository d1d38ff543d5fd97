"""Compute means and standard deviations over all sites, from each site's sums.

The sites sum twice: first the values, and then their distances from the resulting mean. Squares
about zero would lose a small spread around a large mean to rounding.

A wild cell or a heavy tail inflates the standard deviation, until all other values look alike. So
the sites also describe where most of their values lie, and such a column is scaled by that.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from potluck.data.column_blocks import map_spans
from potluck.data.rows import Indices
from potluck.tasks.tabular.cells import Floats

ColumnSums = dict[str, float]

MIN_BULK_ROWS = 10
"""The fewest values that a column needs at a site before that site describes their bulk."""
LIMIT = 5.0
"""How many spreads from the median a cell must lie to be wild. It is moved to that distance."""
MAX_WILD_SHARE = 0.01
"""The largest share of a column's cells that are taken for wild cells, and not for a tail."""
WILD_RATIO, HEAVY_RATIO = 2, 4
"""How many spreads a standard deviation must exceed before wild cells, or a tail, are tamed."""
_MAD_TO_DEVIATION = 1.4826
"""The standard deviation of normal data, as a multiple of its median distance from the median."""


def column_sums(values: Floats, centers: Sequence[float] | None = None) -> list[ColumnSums]:
    """Return the "count" and "sum" of each column's values, which are given as [columns, rows].

    With `centers`, the sums are of the distances from them, and include their "squares".
    """
    return map_spans(
        lambda span: _block_sums(values[span], None if centers is None else centers[span]),
        *values.shape,
    )


def _block_sums(values: Floats, centers: Sequence[float] | None) -> list[ColumnSums]:
    present = ~np.isnan(values)
    if centers is not None:
        values = values - np.array(centers)[:, None]
    values = np.where(present, values, 0)
    totals = {"count": _count(present), "sum": values.sum(axis=1)}
    if centers is not None:
        totals["squares"] = np.square(values).sum(axis=1)
    by_column = zip(*(total.tolist() for total in totals.values()), strict=True)
    return [dict(zip(totals, column, strict=True)) for column in by_column]


def mean_of(total: Mapping[str, float]) -> float:
    """Return the mean of the values that were summed."""
    return total["sum"] / total["count"]


def mean_and_scale(center: float, total: Mapping[str, float]) -> dict[str, float]:
    """Return a column's mean and scale, given the `column_sums` of its distances from `center`.

    The scale is the standard deviation, or 1 if the column is constant.
    """
    return {"mean": center + mean_of(total), "scale": standard_deviation(center, total) or 1.0}


def standard_deviation(center: float, total: Mapping[str, float]) -> float:
    """Return a column's standard deviation, from the `column_sums` of its distances from `center`.

    The result is 0 if the deviation is so small that it is only rounding error.
    """
    shift = mean_of(total)
    spread = math.sqrt(max(total["squares"] / total["count"] - shift**2, 0))
    return spread if spread > 4 * math.ulp(center + shift) else 0.0


def bulk_sums(values: Floats, min_count: int, people: Indices | None) -> list[ColumnSums]:
    """Describe where most of each column's values lie, in sums that can be added across sites.

    `values` is [columns, rows]. The "bulk_" sums hold a column's median and the logarithm of its
    spread, weighted by numbers of rows. The spread comes from the median distance from the median,
    among the values that differ from it. Both are rounded, so that they give away no cell.
    `people` has each row's person, if known. A column with too few people gets no sums.
    """
    return map_spans(lambda span: _block_bulk_sums(values[span], min_count, people), *values.shape)


def _block_bulk_sums(values: Floats, min_count: int, people: Indices | None) -> list[ColumnSums]:
    counts = _count(~np.isnan(values))
    holders = counts if people is None else [len(set(people[~np.isnan(v)])) for v in values]
    is_described = np.asarray(holders) >= max(MIN_BULK_ROWS, min_count)
    if not is_described.any():
        return [{} for _ in values]
    medians = _lower_medians(values, counts)
    distances = np.abs(values - medians[:, None])
    distances[distances == 0] = np.nan
    varying = _count(~np.isnan(distances))
    spreads = np.nan_to_num(_MAD_TO_DEVIATION * _lower_medians(distances, varying), nan=1)
    log_spreads = np.round(4 * np.log2(spreads)) / 4
    steps = 2 ** (np.floor(log_spreads) - 2)
    rounded = np.where(varying > 0, np.round(medians / steps) * steps, medians)
    totals = {
        "bulk_count": counts,
        "bulk_sum": counts * rounded,
        "bulk_squares": counts * rounded**2,
        "bulk_varying": varying,
        "bulk_log_spread": varying * log_spreads,
        "bulk_outside": _count(distances > LIMIT * spreads[:, None]),
    }
    by_column = zip(is_described, *(total.tolist() for total in totals.values()), strict=True)
    return [dict(zip(totals, sums, strict=True)) if kept else {} for kept, *sums in by_column]


def _count(flags: NDArray[np.bool_]) -> Indices:
    """Count the true cells of each column. NumPy counts a lone column many times as fast."""
    return np.array([np.count_nonzero(flags)]) if len(flags) == 1 else flags.sum(axis=1)


def _lower_medians(values: Floats, counts: Indices) -> Floats:
    """Return the median of each column's `counts` present values, or the lower middle value."""
    middles = np.maximum(counts - 1, 0) // 2
    ordered = np.sort(values, axis=1) if np.ptp(middles) else np.partition(values, middles[0])
    medians: Floats = ordered[np.arange(len(values)), middles]
    return medians


def bulk_of(total: Mapping[str, float]) -> tuple[float, float] | None:
    """Return the centre and spread of most values, from all sites' `bulk_sums`, if those tell."""
    if not total.get("bulk_varying") or 2 * total["bulk_count"] < total["count"]:
        return None
    center = total["bulk_sum"] / total["bulk_count"]
    between_sites = max(total["bulk_squares"] / total["bulk_count"] - center**2, 0)
    within_sites = 2 ** (total["bulk_log_spread"] / total["bulk_varying"])
    return center, math.hypot(within_sites, math.sqrt(between_sites))


def is_skewed(center: float, total: Mapping[str, float]) -> bool:
    """Return whether a column's far values make up most of its standard deviation."""
    bulk = bulk_of(total)
    return bulk is not None and standard_deviation(center, total) > WILD_RATIO * bulk[1]


def robust_scaling(center: float, total: Mapping[str, float]) -> dict[str, Any] | None:
    """Return a scaling for a column that its standard deviation would flatten, or else None.

    `total` holds all sites' `column_sums` about `center`, and their `bulk_sums`. The result has a
    "limit" if a few cells are wild, and "asinh" if the column has a heavy tail.
    """
    if not (bulk := bulk_of(total)):
        return None
    scaling = {"mean": bulk[0], "scale": bulk[1]}
    ratio = standard_deviation(center, total) / bulk[1]
    outside = total["bulk_outside"] + total["count"] - total["bulk_count"]
    if outside <= max(2, MAX_WILD_SHARE * total["count"]):
        return scaling | {"limit": LIMIT} if ratio > WILD_RATIO else None
    return scaling | {"asinh": True} if ratio > HEAVY_RATIO else None
