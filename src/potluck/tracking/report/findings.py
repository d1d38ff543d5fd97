"""The report's sections on findings: what particular methods learn about the sites.

Each finding is a JSON file in the run's `findings/` folder.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from potluck.core.errors import abbreviate
from potluck.models import TREES
from potluck.tracking.report import charts
from potluck.tracking.report.blocks import (
    MAX_SITES_LISTED,
    PageBlock,
    TableBlock,
    TextBlock,
    heat_map,
    site_table,
)
from potluck.tracking.report.curves import per_site_chart
from potluck.tracking.report.run_results import RunResults

_Number = Annotated[float, Field(gt=-1e100, lt=1e100)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class _AlphaFinding(BaseModel):
    """PGFed's weight for each pair of sites."""

    initial: _Number
    rows: dict[str, dict[str, _Number]]


class _NeighboursEntry(BaseModel):
    """The neighbours that the ATC strategy chose for each site in one round."""

    neighbours: dict[str, dict[str, _Number]]


class _ClustersEntry(BaseModel):
    """The clusters of sites that the ATC strategy found in one round."""

    clusters: list[list[str]]


_SHAPES: dict[str, Any] = {
    "alpha": _AlphaFinding,
    "neighbours": list[_NeighboursEntry],
    "clusters": list[_ClustersEntry],
    "contributions": dict[str, _Number],
    "outliers": dict[str, dict[str, Annotated[list[_Count], Field(min_length=1)]]],
    "importance": dict[str, Annotated[float, Field(ge=0, le=1)]],
    "labels": dict[str, dict[str, _Count]],
}
"""The findings that the report can draw, each with the shape in which Potluck writes it."""


def _known_finding(results: RunResults, name: str) -> Any:
    """Return the finding of this name if it is one that Potluck's own methods write, or else None.

    A user's strategy may store any JSON under any name, so the finding's structure is checked as
    well as its name.
    """
    finding = results.findings.get(_stored_name(results, name))
    if finding is None or (name == "contributions" and "contributions" not in results.recipe):
        return None
    if name == "importance" and results.recipe.get("model", {}).get("name") != TREES:
        return None
    try:
        TypeAdapter(_SHAPES[name]).validate_json(json.dumps(finding), strict=True)
    except ValidationError:
        return None
    if name == "labels" and not _are_label_counts(finding, results.summary["sites"]):
        return None
    return finding


def _stored_name(results: RunResults, name: str) -> str:
    """Return the name under which Potluck's own finding `name` is stored.

    That is `potluck-NAME` if the run's strategy used `name` for a finding of its own, and otherwise
    `name`.
    """
    displaced = f"potluck-{name}"
    return displaced if displaced in results.findings else name


def _are_label_counts(finding: dict[str, dict[str, int]], sites: Collection[str]) -> bool:
    """Return whether a finding has the form of row counts by site and label.

    Every key must be one of `sites`. Every site must list the same labels and have at least one
    row.
    """
    same_labels = len({tuple(counts) for counts in finding.values()}) <= 1
    return same_labels and all(site in sites and any(own.values()) for site, own in finding.items())


def label_counts(results: RunResults) -> dict[str, dict[str, int]]:
    """Return the number of training rows by site and label, or nothing if it was not recorded."""
    return _known_finding(results, "labels") or {}


def other_finding_blocks(results: RunResults) -> Iterator[PageBlock]:
    """Yield the names of the findings that the report does not draw, such as a user's own."""
    drawn = {
        _stored_name(results, name) for name in _SHAPES if _known_finding(results, name) is not None
    }
    if files := [f"findings/{name}.json" for name in sorted(results.findings.keys() - drawn)]:
        yield TextBlock(f"The run's folder has more, as JSON: {abbreviate(files, 40)}.")


def importance_blocks(results: RunResults) -> Iterator[PageBlock]:
    """Yield how much boosted trees gained from each column."""
    if shares := _known_finding(results, "importance"):
        yield TextBlock(
            "Each column's share of the fall in the training loss, over all the trees' splits. It "
            "shows what the model uses, and not what causes the outcome."
        )
        rows = [[column, f"{share:.1%}"] for column, share in shares.items()]
        yield TableBlock("Importance of the columns", ["column", "share"], rows)


def pgfed_blocks(results: RunResults) -> Iterator[PageBlock]:
    """Yield how much weight PGFed gave each pair of sites."""
    if not (found := _known_finding(results, "alpha")) or not found["rows"]:
        return
    rows, initial = found["rows"], found["initial"]
    yield TextBlock(
        f"How much each site's model heeds each other site's loss. All start at {initial:.3g}."
    )
    sites = [name for name, site in results.summary["sites"].items() if site["train_rows"]]
    if len(sites) <= MAX_SITES_LISTED:
        matrix = {site: [rows.get(site, {}).get(peer, initial) for peer in sites] for site in sites}
        yield heat_map("From each row's site to each column's", sites, matrix, ".2g")
    elif learned := [value for row in rows.values() for value in row.values()]:
        yield charts.histogram(
            "Pairs of sites by their weight", learned, "weight", "pairs that met"
        )


def neighbour_blocks(results: RunResults) -> Iterator[PageBlock]:
    """Yield the neighbours and the clusters that ATC found among the sites."""
    if rounds := _known_finding(results, "neighbours"):
        chosen: dict[str, Counter[str]] = {}
        present = Counter[str]()
        for entry in rounds:
            for site, peers in entry["neighbours"].items():
                chosen.setdefault(site, Counter()).update(list(peers))
                present[site] += 1
        if len(chosen) <= MAX_SITES_LISTED:
            shares: dict[str, list[float | None]] = {
                site: [None if peer == site else own[peer] / present[site] for peer in chosen]
                for site, own in chosen.items()
            }
            title = "How often each row's site had each column's as a neighbour"
            yield heat_map(title, list(chosen), shares, ".0%")
        else:
            rows = [[s, ", ".join(p for p, _ in own.most_common(3))] for s, own in chosen.items()]
            yield site_table("Neighbours", ["most often with"], rows, holds_words=True)
    if rounds := _known_finding(results, "clusters"):
        rows = [[str(n), abbreviate(sites)] for n, sites in enumerate(rounds[-1]["clusters"], 1)]
        yield TableBlock(
            "Clusters at the end of Assign", ["cluster", "sites"], rows, holds_words=True
        )


def contribution_blocks(results: RunResults) -> Iterator[PageBlock]:
    """Yield the sites' contribution scores, and the sites whose updates were outliers."""
    if shares := _known_finding(results, "contributions"):
        ranked = sorted(shares.items(), key=lambda item: -item[1])
        rows = [[site, f"{share:.1%}"] for site, share in ranked]
        yield site_table("Each site's share", ["share"], rows)
    if chart := per_site_chart(results, "Contribution scores", "train", "contribution"):
        yield chart
    rows = [
        [site, reason, _format_round_ranges(rounds)]
        for site, reasons in (_known_finding(results, "outliers") or {}).items()
        for reason, rounds in reasons.items()
    ]
    if rows:
        title = "Sites whose updates stood out"
        yield site_table(title, ["how", "in rounds"], rows, holds_words=True)


def _format_round_ranges(rounds: list[int]) -> str:
    """Format a sorted list of rounds compactly, as "1 to 4, 7"."""
    ranges = np.split(rounds, np.flatnonzero(np.diff(rounds) > 1) + 1)
    return abbreviate([f"{s[0]} to {s[-1]}" if len(s) > 1 else s[0] for s in ranges], 8)
