"""The two exchanges of the checks: sites vote on their columns, and then judge themselves."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from potluck.core.errors import SiteDataError, abbreviate
from potluck.core.reducers import Gather, Sum
from potluck.core.run_warnings import RunWarning, log_warning, warn
from potluck.core.steps import Federation, Reply, engine_step
from potluck.data.arrow_types import is_image_type
from potluck.data.column_blocks import map_columns
from potluck.data.rows import Rows, normalize_name
from potluck.tasks.base import CheckedColumns, DataSite
from potluck.tasks.checks.headers import IMAGE, SiteFault, SourceHeader, find_column_faults
from potluck.tasks.checks.profiles import ColumnProfile, Votes
from potluck.tasks.checks.proposals import advice, prepare_line
from potluck.tasks.checks.verdicts import ColumnComparison, DataVerdict
from potluck.tasks.tabular.features import MIN_CATEGORY_ROWS

CHECK_STEPS = ("checks.profile", "checks.compare")
"""The names under which the two steps travel."""
MAX_CHECKED_COLUMNS = 1000
MAX_REFUSALS_SHOWN = 10


class _SourceProfile(NamedTuple):
    """The checked columns of one of a site's sources."""

    part: str
    inputs: list[ColumnProfile]
    labels: list[ColumnProfile]
    votes: dict[str, Votes]
    """The votes by normalised column name. Only a training source has any."""
    types: dict[str, str]
    """For each column of the source, checked or not, `IMAGE` if it holds images and else ""."""


class DataChecks:
    """The checks of a task's columns across sites, with their coordinator's and sites' halves."""

    def __init__(self, checked: CheckedColumns, is_private: bool) -> None:
        """If the run `is_private`, a verdict about only a few rows stays in the site's own log."""
        self._checked = checked
        self._is_private = is_private
        self._profiled: dict[str, list[_SourceProfile]] = {}
        """Each site's profiles, which the step `profile` keeps until `compare` has used them."""

    def run(self, fed: Federation, sites: Sequence[str]) -> None:
        """Check these sites' data. Warn of its faults, and raise if any would spoil the run."""
        profiled = fed.call(self.profile, sites)
        headers = [
            SourceHeader(site, part, types)
            for site, parts in profiled["headers"].items()
            for part, types in parts.items()
        ]
        compared = fed.call(self.compare, sites, send={"votes": profiled["votes"]})
        refusals = find_column_faults(headers, self._checked)
        for site, own in compared["refusals"].items():
            refusals += [SiteFault(site, f"Site {site!r}: {text}") for text in own]
        refuse(refusals)

    @engine_step("checks.profile", "setup", headers=Gather(role="public"), votes=Sum())
    def profile(self, site: DataSite) -> Reply:
        """To check that the sites' columns are alike, for each column that the task reads: its
        name, and whether it holds numbers or text, is mostly filled, varies, is never zero, or
        nearly equals the label. For measurements of 20 or more people: their low, middle and high
        values, rounded to within 5%. For categories and codes: the values that 5 or more people
        have, in order of how common they are. The other sites get the totals of all this. The
        owner's minimum count applies if it is higher.
        """
        sources = self._profiled[site.name] = self._profile_sources(site)
        headers = {source.part: source.types for source in sources}
        votes = {name: own for source in sources for name, own in source.votes.items()}
        return Reply(headers=headers, votes=votes)

    @engine_step("checks.compare", "setup", refusals=Gather(role="public"))
    def compare(self, site: DataSite, votes: Mapping[str, Votes]) -> Reply:
        """Warnings, such as that a column seems to be in other units than at the other sites. They
        name the column and the site, with any factor, missing-value code or common category that
        mends the fault. They quote no single cell, and are sent outside any secure sum.
        """
        refusals = []
        # A real site that has restarted since the first exchange has lost its profiles.
        for source in self._profiled.pop(site.name, None) or self._profile_sources(site):
            for verdict in self._judge(site.name, source, votes):
                text = verdict.text
                if source.part != "train":
                    text = f"In its {source.part} data, {text[0].lower()}{text[1:]}"
                if verdict.is_refusal:
                    refusals.append(text)
                elif verdict.concerns_few and self._is_private:
                    log_warning(RunWarning(f"Site {site.name!r}: {text}"))
                else:
                    warn(text)
        return Reply(refusals=refusals)

    def _profile_sources(self, site: DataSite) -> list[_SourceProfile]:
        return [self._profile(site, part, rows) for part, rows in _sources(site).items()]

    def _profile(self, site: DataSite, part: str, rows: Rows) -> _SourceProfile:
        checked = self._checked
        fewest = max(MIN_CATEGORY_ROWS, site.min_count, site.disclosure_rules.min_cell)
        types = {
            name: IMAGE if is_image_type(rows.column(name).type) else ""
            for name in rows.column_names
        }
        names = checked.among(list(types))
        labels = [name for name in checked.labels if rows.has(name)]
        if any(types[name] for name in names):
            names = []  # the images are the only input
        skipped = set(map(normalize_name, labels))
        inputs = [name for name in names if normalize_name(name) not in skipped]
        if len(inputs) > MAX_CHECKED_COLUMNS:
            warn(f"Only its first {MAX_CHECKED_COLUMNS:,} columns are checked against other sites.")

        def profiles(columns: list[str], holds_classes: bool) -> list[ColumnProfile]:
            plain = [name for name in columns if _is_plain(rows.column(name).type)]
            profile = partial(ColumnProfile, rows, fewest=fewest, holds_classes=holds_classes)
            return map_columns(profile, plain, len(rows))

        input_profiles = profiles(inputs[:MAX_CHECKED_COLUMNS], False)
        label_profiles = profiles(labels, checked.labels_are_classes)
        votes = {}
        if part == "train":
            cast = map_columns(lambda own: own.votes(label_profiles), input_profiles, len(rows))
            cast += [own.votes([]) for own in label_profiles]
            keys = (normalize_name(own.name) for own in [*input_profiles, *label_profiles])
            votes = dict(zip(keys, cast, strict=True))
        return _SourceProfile(part, input_profiles, label_profiles, votes, types)

    def _judge(
        self, site: str, source: _SourceProfile, totals: Mapping[str, Votes]
    ) -> Iterator[DataVerdict]:
        def compared(own: ColumnProfile) -> ColumnComparison:
            key = normalize_name(own.name)
            others = _without(totals.get(key, {}), source.votes.get(key, {}))
            positive = self._checked.positive if own in source.labels else ()
            return ColumnComparison(site, own, others, source.part == "train", positive)

        inputs = {own.name: compared(own) for own in source.inputs}
        for comparison in [*map(compared, source.labels), *inputs.values()]:
            yield from comparison.verdicts()
        useless = {
            "mostly empty here, but filled at another site": [
                name for name, own in inputs.items() if own.is_empty_only_here
            ],
            "constant here, unlike at other sites": [
                name for name, own in inputs.items() if own.is_constant_only_here
            ],
        }
        for label in source.labels:
            fault = f"nearly equal to the label {label.name!r}, so the scores will be too good"
            useless[fault] = [name for name, own in inputs.items() if own.gives_away(label)]
        for fault, names in useless.items():
            if names:
                listed = abbreviate([repr(name) for name in names], 20)
                start = f"Columns {listed} are" if len(names) > 1 else f"Column {listed} is"
                line = prepare_line(None, ["drop"], names)
                yield DataVerdict(f"{start} {fault}. The run can do without. {advice(line)}")


def refuse(faults: Sequence[SiteFault]) -> None:
    """Raise one error that has each of these faults on a line, if there are any."""
    if faults:
        more = len(faults) - MAX_REFUSALS_SHOWN
        ending = [f"There are {more} more such faults."] if more > 0 else []
        shown = [fault.text for fault in faults[:MAX_REFUSALS_SHOWN]]
        raise SiteDataError("\n".join([*shown, *ending]), first_fault_by_site(faults))


def first_fault_by_site(faults: Sequence[SiteFault]) -> dict[str, str]:
    """Return the message of each site's first fault."""
    first: dict[str, str] = {}
    for site, text in faults:
        first.setdefault(site, text)
    return first


def _sources(site: DataSite) -> dict[str, Rows]:
    """Return a site's rows by source, with the splits of one source joined again.

    Each source is under the name of its first split.
    """
    by_origin: dict[str, dict[str, Rows]] = {}
    for split, rows in sorted(site.rows.items(), key=lambda item: item[0] != "train"):
        by_origin.setdefault(rows.origin, {})[split] = rows
    return {next(iter(splits)): _joined(list(splits.values())) for splits in by_origin.values()}


def _joined(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1 or any(rows.table.schema != parts[0].table.schema for rows in parts):
        return parts[0]
    people = [rows.people for rows in parts if rows.people is not None]
    return replace(
        parts[0],
        table=pa.concat_tables([rows.table for rows in parts]),
        numbers=np.concatenate([rows.numbers for rows in parts]),
        people=np.concatenate(people) if people else None,
    )


def _is_plain(kind: pa.DataType) -> bool:
    """Return whether a column has one number, date or text in each row."""
    kind = getattr(kind, "storage_type", kind)
    return not (pa.types.is_nested(kind) or pa.types.is_binary(kind) or is_image_type(kind))


def _without(total: Votes, own: Votes) -> Votes:
    """Return the votes of the other sites."""
    others = {topic: Counter(votes) - Counter(own.get(topic)) for topic, votes in total.items()}
    return {topic: dict(votes) for topic, votes in others.items() if votes}
