"""Find the missing-value codes, such as 999, and the wild cells among one column's numbers."""

import math
import re
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from potluck.tasks.tabular.cells import Floats

_CODE = re.compile(r"-?(9+[789]?(\.9+)?|8{3,}|7{3,})|-1")
"""The numbers that commonly stand for "not known". They say nothing about a person."""
_CODE_GAP = 3
"""How far a code must lie from all other numbers, as a multiple of their range."""
_WILD_GAP = 20
_LONG_TAIL_FACTOR = 7
"""The factor by which both gaps must be larger in a column with a long tail, such as income."""
_MAX_ODD_VALUES = 3
_MAX_WILD_SHARE = 0.05


@dataclass(frozen=True)
class OddNumbers:
    """The numbers in a column that are unlikely to be real."""

    codes: list[float] = field(default_factory=list)
    limits: dict[str, float] = field(default_factory=dict)
    """A round number "above" or "below" which the wild cells lie, in place of their values."""
    rows: int = 0
    """The number of rows that hold either."""


def find_odd_numbers(values: Floats, counts: NDArray[np.int64], max_codes: int) -> OddNumbers:
    """Judge the ends of a column, given its different numbers in order and the rows of each.

    A column with at most `max_codes` different numbers may hold codes, but no wild cells.
    """
    odd = np.zeros(len(values), bool)
    limits = {}
    # The most cells are set aside first, since one wild cell would hide a second among the rest.
    ends = range(_MAX_ODD_VALUES + 1)
    for low, high in sorted(((a, b) for a in ends for b in ends), key=sum, reverse=True)[:-1]:
        rest = slice(low, len(values) - high)
        if len(values) - low - high < 2 or not _stand_apart(values, low, high):
            continue
        outer = [*range(low), *range(len(values) - high, len(values))]
        gaps = _gaps(values[outer], values[rest], counts[rest], max_codes)
        is_code = np.array([_is_code(value) for value in values[outer]]) & (gaps > _CODE_GAP)
        is_wild = ~is_code & (gaps > _WILD_GAP) & (len(values[rest]) > max_codes)
        if (is_code | is_wild).all() and counts[outer][
            is_wild
        ].sum() <= _MAX_WILD_SHARE * counts.sum():
            odd[outer] = True
            wild = values[outer][is_wild]
            if len(above := wild[wild > values[rest][-1]]):
                limits["above"] = _round_between(values[rest][-1], above.min())
            if len(below := wild[wild < values[rest][0]]):
                limits["below"] = -_round_between(-values[rest][0], -below.max())
            break
    odd[0] |= _is_negative_code(values, counts, max_codes)
    codes = [value for value in values[odd].tolist() if _is_code(value)]
    return OddNumbers(codes, limits, int(counts[odd].sum()))


def zeros_stand_apart(values: Floats, counts: NDArray[np.int64]) -> bool:
    """Return whether a measurement has many zeros, and all its other values are far from zero."""
    if values[0] != 0 or counts[0] < max(3, 0.02 * counts.sum()):
        return False
    low, median, high = _quantiles(values[1:], counts[1:], [0.25, 0.5, 0.75])
    return bool(values[1] >= median / 4 and median >= 2.5 * (high - low))


def _stand_apart(values: Floats, low: int, high: int) -> bool:
    """Return whether the `low` least and `high` greatest numbers are far enough out to be codes.

    A wild cell must lie even further out than a code. So if this quick test fails, as it does for
    most columns, the slower tests for codes and wild cells can be skipped.
    """
    first, last = values.item(low), values.item(-high - 1)
    below = first - values.item(low - 1) if low else math.inf
    above = values.item(-high) - last if high else math.inf
    return bool(min(below, above) / (last - first) > _CODE_GAP)


def _is_code(value: float) -> bool:
    return _CODE.fullmatch(f"{value:.12g}") is not None


def _is_negative_code(values: Floats, counts: NDArray[np.int64], max_codes: int) -> bool:
    """Return whether a measurement's only negative number is a code, such as -1, that recurs."""
    if len(values) <= max_codes or not values[0] < 0 <= values[1] or not _is_code(values[0]):
        return False
    return bool(counts[0] >= max(3, 0.02 * counts.sum()))


def _gaps(outer: Floats, rest: Floats, counts: NDArray[np.int64], max_codes: int) -> Floats:
    """Return how far each outer number lies from the rest, as a multiple of the rest's range."""
    spread = rest[-1] - rest[0]
    low, high = _quantiles(rest, counts, [0.25, 0.75])
    are_codes = spread <= max_codes and not (rest % 1).any()
    if spread > 10 * (high - low) and not are_codes:
        spread *= _LONG_TAIL_FACTOR
    gaps: Floats = np.maximum(outer - rest[-1], rest[0] - outer) / spread
    return gaps


def _quantiles(values: Floats, counts: NDArray[np.int64], shares: list[float]) -> Floats:
    found: Floats = values[np.searchsorted(counts.cumsum(), np.array(shares) * counts.sum())]
    return found


def _round_between(usual: float, wild: float) -> float:
    """Return a round number between the last usual number and a far larger wild one."""
    if usual < 0 < wild or usual == 0:
        return 0.0
    if usual > 0 and (power := 10.0 ** math.ceil(math.log10(2 * usual))) < wild:
        return power
    middle = (usual + wild) / 2
    return round(middle, -math.floor(math.log10((wild - usual) / 2)))
