"""The writer of `summary.json`, which holds a run's status and results."""

import logging
import platform
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from potluck.core.errors import PotluckError, RunError
from potluck.core.formats import FORMAT
from potluck.core.run_warnings import RunWarning, WarningLog
from potluck.data.sites import COMMON_TEST
from potluck.engine.recipes.disclosure import all_sent
from potluck.engine.recipes.guarantee import privacy_summary
from potluck.engine.recipes.protections import protection_states_in
from potluck.engine.results.analysis_result import analysis_result
from potluck.engine.results.breakdown import with_groups, with_unseen
from potluck.engine.results.certainty import add_certainty, result_warnings
from potluck.engine.results.identity import code_digests
from potluck.engine.results.participation import Absence, add_participation
from potluck.engine.results.run_folder import RunFolder
from potluck.engine.results.site_reports import summarize_sites
from potluck.engine.rounds.assessor import Assessment, Gains
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.evaluation import Scores
from potluck.tasks.analysis import Analysis

log = logging.getLogger(__name__)


class RunSummary:
    """A context that keeps `summary.json` up to date, and writes the last good models at exit."""

    def __init__(
        self,
        folder: RunFolder,
        plan: RunPlan,
        checkpoints: Checkpoints,
        facts: Mapping[str, Any],
        warnings: WarningLog,
    ) -> None:
        self.scores: dict[str, Scores] = {}
        self.assessments: dict[str, Assessment] = {}
        """How sure `scores` are, by split."""
        self.gains = Gains()
        self.baselines: dict[str, Scores] = {}
        """Each baseline's scores on the test split, or on validation if there is none."""
        self.asked_sites: list[str] = []
        """The real sites that the run asked to take part."""
        self.absences: Mapping[str, Absence] = {}
        """Why real sites were left out of the run, or of some of its rounds."""
        self._analysis: dict[str, Any] = {}
        self._folder = folder
        self.plan = plan
        self._checkpoints = checkpoints
        self._facts = facts
        self._warning_log = warnings

    def __enter__(self) -> "RunSummary":
        self._write("running")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            try:
                self._folder.write_models(self.plan, self._checkpoints)
                self._conclude_analysis()
                self._write("done")
            except OSError as failure:
                raise _resumable_error(failure) from failure
            return
        with suppress(OSError, PotluckError):  # the first error is the one to report
            self._checkpoints.recover()
            if isinstance(error, Exception):
                self._write("failed", error=str(error))
            else:
                self._write("stopped")
            if self._checkpoints.records:
                self._folder.write_models(self.plan, self._checkpoints)
        if isinstance(error, OSError):
            raise _resumable_error(error) from error

    def _conclude_analysis(self) -> None:
        """Keep an analysis's result for the summary, write its tables, and give its warnings."""
        if not isinstance(task := self.plan.recipe.task, Analysis):
            return
        self._analysis = analysis_result(task, self.plan, self._checkpoints, self.asked_sites)
        for warning in self._analysis.pop("warnings", []):
            self._warning_log.add(RunWarning(warning))
        if self._analysis:
            self._folder.write_tables(task.result_tables(self._analysis))

    def _write(self, status: str, **details: str) -> None:
        rounds = self._checkpoints.records[1:]  # the first record is the state before any round
        recipe = self.plan.recipe
        self.values: dict[str, Any] = {
            "format": FORMAT,
            "status": status,
            **details,
            "rounds_done": self._checkpoints.rounds_done,
            **self._convergence(),
            **({"analysis": self._analysis} if self._analysis else {}),
            **self._results(status),
            **self._privacy(),
            "sent": all_sent(recipe),
            "best": self._checkpoints.best,
            "round_seconds": [record["seconds"] for record in rounds],
            "bytes_up": sum(record["bytes_up"] for record in rounds),
            "bytes_down": sum(record["bytes_down"] for record in rounds),
            "date": datetime.now(UTC).date().isoformat(),
            "seed": recipe.seed,
            "versions": dict(_versions()),
            "code": code_digests(recipe),
            **self._facts,
        }
        self._folder.write_summary(self.values)

    def _convergence(self) -> dict[str, bool]:
        has_converged = self._checkpoints.has_converged
        if self._checkpoints.has_stopped_early:
            return {"stopped_early": True}
        if has_converged or self.plan.recipe.is_analysis:
            return {"converged": has_converged}
        return {}

    def _warnings(self, status: str, headline: Scores | None) -> list[str]:
        """Return the run's warnings, and then those that hold only for its present result."""
        plan, warnings = self.plan, self._warning_log.texts
        if headline:
            warnings += plan.learner.warnings_from_metrics(headline["pooled"])
        if status in ("done", "evaluated"):
            for text in result_warnings(plan, self.scores, self.assessments, self._checkpoints):
                log.warning("%s", text)
                warnings.append(text)
        if status == "done" and plan.recipe.is_analysis and not self._checkpoints.has_converged:
            unfinished = (
                f"The analysis has not converged by round {plan.recipe.rounds}, so it has no final "
                "result. Raise rounds, and run the same command again."
            )
            log.warning("%s", unfinished)
            return [*warnings, unfinished]
        return warnings

    def _privacy(self) -> dict[str, Any]:
        recipe, checkpoints = self.plan.recipe, self._checkpoints
        if not recipe.privacy:
            return {}
        done = checkpoints.rounds_done
        state = protection_states_in(checkpoints.load(done)[0]).get("privacy", {}) if done else {}
        return {"privacy": privacy_summary(recipe, recipe.privacy, state, bool(self.baselines))}

    def _results(self, status: str) -> dict[str, Any]:
        plan = self.plan
        sites = plan.describe_sites()
        reports = {}
        for split in ("validation", "test"):  # a site with both is judged by its test rows
            by_site = self.scores[split]["sites"] if split in self.scores else {}
            if own := {site: metrics for site, metrics in by_site.items() if site != COMMON_TEST}:
                reports[split] = summarize_sites(
                    own, plan.sizes(split), plan.recipe.evaluate, plan.groups
                )
                for site, metrics in own.items():
                    sites[site]["metrics"] = metrics
                if shared := self.scores[split].get("shared"):
                    for site in own.keys() & shared["sites"].keys():
                        sites[site]["global"] = shared["sites"][site]
        for name, entry in sites.items():
            entry.setdefault("metrics", {})
            baselines = {
                kind: scores["sites"][name]
                for kind, scores in self.baselines.items()
                if name in scores["sites"]
            }
            if baselines:
                entry["baselines"] = baselines
        headline = self.scores.get(plan.headline_split)
        results: dict[str, Any] = {
            "metrics": headline["pooled"] if headline else {},
            "split": plan.headline_split if headline else None,
            "site_means": headline["site_means"] if headline else [],
            "sites": sites,
            "reports": reports,
        }
        if plan.is_judged_by_own_models:
            results["personal"] = True
        if headline and "shared" in headline:
            results["global"] = headline["shared"]["pooled"]
        if warnings := self._warnings(status, headline):
            results["warnings"] = warnings
        if plan.recipe.data.train_on_validation:
            results["trained_on_validation"] = True
        if any(scores["pooled"] for scores in self.baselines.values()):
            results["baselines"] = {
                name: scores["pooled"] for name, scores in self.baselines.items()
            }
        results = with_unseen(with_groups(results, plan, self.scores), plan, self.scores)
        records = self._checkpoints.records
        add_participation(results, plan, self.scores, records, self.asked_sites, self.absences)
        add_certainty(results, plan, self.assessments, self.gains)
        return results


@cache
def _versions() -> Mapping[str, str]:
    libraries = {name: version(name) for name in ("potluck", "torch", "numpy", "pyarrow")}
    return {"python": platform.python_version()} | libraries


def _resumable_error(error: OSError) -> RunError:
    return RunError(f"The run stopped: {error}. The same command resumes it.")
