"""A run's results, read from its folder for the report or the dashboard."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from potluck.core import disk
from potluck.core.errors import InputError
from potluck.core.formats import read_stored
from potluck.engine.recipes.settings import NETWORK_TABLES
from potluck.engine.rounds.journal import JOURNAL, read_journal
from potluck.tracking.summaries import SummaryPart, summary_parts

Points: TypeAlias = list[tuple[float, float]]
"""A curve, as pairs of a round and a value."""

_RECORD_SCHEMA = pa.schema(
    {"round": "int64", "site": "string", "split": "string", "metric": "string", "value": "float64"}
)


@contextmanager
def catch_damaged_results(what: object) -> Iterator[None]:
    """Turn the errors that malformed results cause into an `InputError` that names `what`.

    A run's result files may have come from another organisation, so they may have any structure.
    """
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{what} has damaged results, or ones not written by Potluck "
            f"({type(error).__name__}: {error!s:.200})."
        ) from error


@dataclass(frozen=True)
class RunResults:
    """The summary, the recipe, the metrics and the findings of one run."""

    name: str
    summary: Mapping[str, Any]
    recipe_text: str
    metrics_lines: bytes
    findings: Mapping[str, Any] = field(default_factory=dict)
    cohorts: Mapping[int, list[str]] | None = None
    """The sites that took part in each round, or None if the run's journal is not available."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the results in a run's folder."""
        if not (folder / "summary.json").is_file():
            raise InputError(f"{folder} is no run's folder: it has no summary.json.")
        summary = read_stored(folder / "summary.json", "status", "rounds_done", "metrics", "sites")
        try:
            with catch_damaged_results(folder):
                journal, _ = read_journal(folder / "checkpoints" / JOURNAL)
                return cls(
                    summary.get("run") or folder.resolve().name,
                    summary,
                    (folder / "recipe.toml").read_text(encoding="utf-8-sig"),
                    (folder / "metrics.jsonl").read_bytes(),
                    {p.stem: json.loads(p.read_bytes()) for p in folder.glob("findings/*.json")},
                    {j["record"]["round"]: j["record"]["cohort"] for j in journal[1:]} or None,
                )
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return tomllib.loads(self.recipe_text)

    @property
    def is_analysis(self) -> bool:
        return self.recipe.keys().isdisjoint(NETWORK_TABLES)

    @cached_property
    def parts(self) -> dict[str, SummaryPart]:
        """The parts of the summary that have metrics: one for each group, or one named ""."""
        return summary_parts(self.summary)

    @property
    def site_names(self) -> list[str]:
        """The sites that joined the run, including those whose figures are withheld."""
        withheld = self.summary.get("withheld_sites", self.summary.get("metrics_withheld_by", []))
        return list(dict.fromkeys([*self.summary["sites"], *withheld]))

    def pooled_curve(self, split: str, metric: str) -> Points:
        """Return a metric's finite values by round, for all sites together."""
        found = self._select(split, metric, per_site=False)
        return list(zip(found["round"].to_pylist(), found["value"].to_pylist(), strict=True))

    def site_records(self, split: str, metric: str) -> pa.Table:
        """Return a metric's finite values at single sites, in columns round, site and value."""
        return self._select(split, metric, per_site=True)

    def site_metric_names(self, split: str) -> list[str]:
        """Return the names of the metrics that single sites have on a split."""
        table = self._metrics
        table = table.filter(pc.and_(pc.equal(table["split"], split), pc.is_valid(table["site"])))
        return list(pc.unique(table["metric"]).to_pylist())

    def last_evaluation(self, split: str) -> tuple[int, dict[str, float]] | None:
        """Return the last round with metrics over all sites on `split`, and those metrics.

        `split` names the rows that were scored, such as "test". The result is None if there is no
        such round.
        """
        table = self._metrics
        table = table.filter(pc.and_(pc.equal(table["split"], split), pc.is_null(table["site"])))
        if (round := pc.max(table["round"]).as_py()) is None:
            return None
        last = table.filter(pc.equal(table["round"], round)).to_pydict()
        return round, dict(zip(last["metric"], last["value"], strict=True))

    def sites_by_round(self) -> Mapping[int, list[str]]:
        """Return the sites that took part in each round.

        The run's journal, its record of finished rounds, lists them. If the journal is not
        available, the sites that reported a training loss are returned instead.
        """
        return self.evaluated_sites("train") if self.cohorts is None else self.cohorts

    def evaluated_sites(self, split: str) -> dict[int, list[str]]:
        """Return the sites that reported a loss on a split, by round."""
        # Arrow's own grouping would import its query engine, and pandas with it.
        reported = self.site_records(split, "loss").select(["round", "site"]).to_pydict()
        sites: dict[int, list[str]] = {}
        for round, site in zip(reported["round"], reported["site"], strict=True):
            sites.setdefault(round, []).append(site)
        return sites

    def _select(self, split: str, metric: str, per_site: bool) -> pa.Table:
        table = self._metrics
        chosen = pc.and_(pc.equal(table["split"], split), pc.equal(table["metric"], metric))
        chosen = pc.and_(chosen, pc.equal(pc.is_valid(table["site"]), per_site))
        return table.filter(pc.and_(chosen, pc.is_finite(table["value"])))

    @cached_property
    def _metrics(self) -> pa.Table:
        """The records of `metrics.jsonl`, without a last line that is still being written."""
        whole_lines = disk.whole_lines(self.metrics_lines)
        if not whole_lines:
            return _RECORD_SCHEMA.empty_table()
        options = pyarrow.json.ParseOptions(_RECORD_SCHEMA, unexpected_field_behavior="ignore")
        reading = pyarrow.json.ReadOptions(use_threads=False)
        return pyarrow.json.read_json(pa.BufferReader(whole_lines), reading, options)
