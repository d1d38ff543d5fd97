"""A site's verdicts on its own columns, which it reaches by comparing them with the others' votes.

A site speaks up only if it is outvoted, so that one fault gives one warning. A tie is settled by a
fixed rule, which both sides apply alike.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potluck.core.errors import abbreviate
from potluck.tasks.checks.extremes import zeros_stand_apart
from potluck.tasks.checks.profiles import (
    QUANTILES,
    ColumnProfile,
    Votes,
    size_step,
    typical_size,
    voted_step,
)
from potluck.tasks.checks.proposals import advice, prepare_line
from potluck.tasks.checks.spellings import ValueComparison
from potluck.tasks.tabular import cells

_UNIT_FACTORS = {
    2.2046: "pounds and kilograms",
    2.54: "centimetres and inches",
    3.2808: "feet and metres",
    4.184: "kilojoules and kilocalories",
    7.5006: "mmHg and kPa",
    10.0: "units a power of ten apart",
    12.0: "months and years",
    18.016: "mg/dL and mmol/L of glucose",
    30.44: "days and months",
    38.67: "mg/dL and mmol/L of cholesterol",
    60.0: "minutes and hours",
    88.42: "µmol/L and mg/dL of creatinine",
    **{10.0**power: "units a power of ten apart" for power in (2, 3, 6, 9)},
    365.25: "days and years",
}
_FACTOR_TOLERANCE = 1.15
_SURELY_OTHER_UNITS = 8
"""The ratio of sizes from which a site is warned even if no known pair of units explains it."""
_MIN_ROWS_FOR_CONSTANT = 30


@dataclass(frozen=True)
class DataVerdict:
    """A fault that a site has found in its data, with the lines that mend it. It quotes no cell."""

    text: str
    is_refusal: bool = False
    """Whether the run would be pointless as it stands."""
    concerns_few: bool = False
    """Whether it tells of fewer rows than a value needs before the site may name it."""


class ColumnComparison:
    """One column of one source, beside the votes of all other training sources."""

    def __init__(
        self, site: str, own: ColumnProfile, others: Votes, trains: bool, positive: Sequence[Any]
    ) -> None:
        """`positive` has the values that make a label binary, if it is such a label."""
        self._site = site
        self._own = own
        self._others = others
        self._sites_that = Counter(others.get("is", {}))
        self._own_vote = int(trains)
        self._positive = set(map(cells.cell_key, positive))
        self._start = f"Column {own.name!r}"

    def verdicts(self) -> Iterator[DataVerdict]:
        """Yield the column's faults, apart from being empty, constant or too like a label."""
        found = (self._judge_missing_codes(), self._judge_scale(), self._judge_values())
        yield from filter(None, found)

    @property
    def is_empty_only_here(self) -> bool:
        """Whether it is mostly empty, although another site has filled it."""
        return self._own.is_empty and bool(self._sites_that["filled"])

    @property
    def is_constant_only_here(self) -> bool:
        """Whether it has one value, although it plainly varies at nearly all other sites."""
        own, varies = self._own, self._sites_that["varies"]
        is_constant = own.commonest_share == 1 and own.filled_count >= _MIN_ROWS_FOR_CONSTANT
        is_alone = varies > 0 and 4 * varies >= 3 * self._sites_that["judged"]
        return bool(is_constant and is_alone and not self._zeros_mean_missing)

    def gives_away(self, label: ColumnProfile) -> bool:
        """Return whether it nearly equals a label here, and at half of the sites or more."""
        mirrors, compared = (
            self._others.get(topic, {}).get(label.name, 0) + 1
            for topic in ("mirrors", "compared with")
        )
        return bool(self._own_vote and 2 * mirrors >= compared and self._own.mirrors(label))

    def _advice(self, step: str, value: Any) -> str:
        return advice(prepare_line(self._site, [step, self._own.name], value))

    # Numbers

    @property
    def _zeros_mean_missing(self) -> bool:
        own = self._own
        if not (self._sites_that["never zero"] and own.kind == "numbers" and own.is_enough()):
            return False
        values, counts = own.distinct
        if values.tolist() == [0]:
            return True
        return own.is_measurement and counts[0] >= own.fewest and zeros_stand_apart(values, counts)

    def _judge_missing_codes(self) -> DataVerdict | None:
        own, odd = self._own, self._own.odd_numbers
        faults, missing = [], list[Any]()
        if self._zeros_mean_missing:
            faults.append("has zeros that seem to mean “not measured”, as other sites have none")
            missing.append(0)
        if own.is_measurement and own.named_values and self._sites_that["only numbers"]:
            faults.append("has text among its numbers, unlike at other sites")
            missing += own.named_values
        concerns_few = not faults and odd.rows < own.fewest
        if odd.codes:
            faults.append("seems to use a code for missing values, far from its other numbers")
            missing += odd.codes
        if odd.limits:
            faults.append("has wild cells, far from all its other numbers")
            missing.append(odd.limits)
        if not faults:
            return None
        text = f"{self._start} {', and '.join(faults)}. {self._advice('missing', missing)}"
        return DataVerdict(text, concerns_few=concerns_few)

    def _judge_scale(self) -> DataVerdict | None:
        """Judge whether the numbers are in other units: of another size, but of the same shape."""
        own = self._own.sizes
        if not (own and all(topic in self._others for topic in QUANTILES)):
            return None
        step, medians = size_step(own["median"]), self._others["median"]
        is_far = {other: abs(voted_step(other) - step) >= size_step(1.9) for other in medians}
        far = {other: count for other, count in medians.items() if is_far[other]}
        near = sum(medians.values()) - sum(far.values()) + self._own_vote
        if not far or sum(far.values()) < near:
            return None
        ratio = typical_size(far) / own["median"]
        if sum(far.values()) == near and ratio < 1:
            return None
        # The sites that are like this one must not count among the others.
        low, high = (
            typical_size(_beyond(self._others[topic], sum(far.values()), ratio > 1))
            for topic in ("low", "high")
        )
        size = max(ratio, 1 / ratio)
        known = min(_UNIT_FACTORS, key=lambda factor: abs(math.log(factor / size)))
        is_known = abs(math.log(known / size)) <= math.log(_FACTOR_TOLERANCE)
        if size >= 3 * _SURELY_OTHER_UNITS:
            is_apart = not low <= own["median"] <= high
        else:
            widths = math.log(high / low) + 0.1, math.log(own["high"] / own["low"]) + 0.1
            is_apart = (own["high"] < low or own["low"] > high) and max(widths) <= 2 * min(widths)
        if not is_apart or not (is_known or size >= _SURELY_OTHER_UNITS):
            return None
        size = known if is_known else float(f"{size:.2g}")
        factor = size if ratio > 1 else float(f"{1 / size:.5g}")
        units = f" ({_UNIT_FACTORS[known]}, perhaps)" if is_known else ""
        return DataVerdict(
            f"{self._start} has numbers about {size:,g} times "
            f"{'smaller' if ratio > 1 else 'larger'} than at other sites, which suggests other "
            f"units{units}. Ask its owner for the exact factor. {self._advice('scale', factor)}"
        )

    # Categories and classes

    def _judge_values(self) -> DataVerdict | None:
        """Judge whether the values are spelled or coded otherwise than at other sites."""
        own = self._own
        values = ValueComparison(own, self._others, self._own_vote)
        if not (values.mine and values.votes):
            return self._judge_kind()
        if values.are_yes_and_no or self._positive & values.mine.keys():
            return None
        if not (mismatch := values.mismatch()):
            return None
        text = (
            f"{self._start} has {_quoted(mismatch.mine)}, where other sites have "
            f"{_quoted(mismatch.theirs)}. "
        )
        if not mismatch.new_values:
            return DataVerdict(
                f"{text}If they mean the same, map them with recode under [prepare]."
            )
        if mismatch.is_guess:
            text += "The proposed pairs are a guess, so ask its owner whether they are right. "
        misses_all = len(mismatch.new_values) == len(values.mine) and not mismatch.is_guess
        if is_refusal := own.holds_classes and misses_all and not self._own_vote:
            text += "So the model could be right on none of these rows. "
        return DataVerdict(text + self._advice("recode", mismatch.new_values), is_refusal)

    def _judge_kind(self) -> DataVerdict | None:
        """Judge a column of text that holds numbers or dates elsewhere, with no codes to pair."""
        own = self._own
        theirs = max(("numbers", "dates"), key=lambda kind: self._sites_that[kind])
        if own.kind != "text" or not self._sites_that[theirs] or not own.is_enough(own.is_filled):
            return None
        line = prepare_line(None, ["drop"], [own.name])
        return DataVerdict(
            f"{self._start} holds text, where other sites have {theirs}. Map the text with recode "
            f"or missing, or leave the column out. {advice(line)}"
        )


def _beyond(steps: Mapping[str, int], count: int, largest: bool) -> dict[str, int]:
    """Return the `count` largest, or smallest, of the votes for sizes."""
    ordered = sorted(Counter(steps).elements(), key=voted_step, reverse=largest)
    return Counter(ordered[:count])


def _quoted(values: Sequence[str]) -> str:
    return abbreviate([repr(value[:40]) for value in values])
