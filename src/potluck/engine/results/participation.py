"""The parts of a summary that say who trained, whose rows were scored, and who was missing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from potluck.data.sites import COMMON_TEST
from potluck.engine.recipes.unseen import UNSEEN
from potluck.engine.rounds.journal import RoundRecord
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.evaluation import Scores

_NO_ANSWER = "it did not answer the last evaluation"
_NOT_JOINED = "it did not approve the run, or failed as the run began"


@dataclass(frozen=True)
class Absence:
    """Why a real site was left out of a run, or of some of its rounds."""

    reason: str
    """The latest reason, in whole sentences."""
    rounds_missed: int = 0
    last_round: int = 0
    """The last round that the site missed, or 0 if it missed only the run's set-up."""

    @property
    def clause(self) -> str:
        """The reason in a form that can follow the word "because"."""
        first_word = self.reason.partition(" ")[0]
        start = self.reason[:1] if first_word.isupper() else self.reason[:1].lower()
        return start + self.reason[1:].rstrip(".")


def add_participation(
    results: dict[str, Any],
    plan: RunPlan,
    scores: Mapping[str, Scores],
    records: Sequence[RoundRecord],
    asked: Sequence[str],
    absences: Mapping[str, Absence],
) -> None:
    """Add to a summary's `results` each site's rounds and scored rows, and the entry "evaluated".

    `asked` are the sites that a real run has asked, whether they joined it or not. `absences` says
    why any of them were left out.
    """
    rounds = Counter(site for record in records for site in record["cohort"])
    absent = {split: _absent_sites(plan, split, own) for split, own in scores.items()}
    for site, entry in results["sites"].items():
        entry["rounds_trained"] = rounds[site] if site in plan.sizes("train") else 0
        if (absence := absences.get(site)) and absence.rounds_missed:
            entry["missed"] = {
                "rounds": absence.rounds_missed,
                "last_round": absence.last_round,
                "reason": absence.clause,
            }
        if not entry["rounds_trained"] and len(records) > 1:
            entry["not_trained"] = _why_not_trained(plan, site, absence)
        if scores:
            entry |= _describe_scored_rows(plan, site, absent)
    left_out = {
        site: absences[site].clause if site in absences else _NOT_JOINED
        for site in asked
        if site not in plan.counts
    }
    if left_out:
        results["left_out"] = left_out
    if (split := plan.headline_split) not in scores:
        return
    scored = [site for site in plan.sizes(split) if site not in absent[split]]
    is_common = COMMON_TEST in scored
    without_rows = [] if is_common else plan.sizes("train").keys() - plan.sizes(split).keys()
    missing = dict.fromkeys(sorted(without_rows), f"it has no {split} rows to measure")
    missing |= dict.fromkeys(sorted(absent[split]), _NO_ANSWER) | left_out
    sites = [site for site in scored if site != COMMON_TEST]
    results["evaluated"] = {
        "split": split,
        "model": "own" if plan.personal.differs(plan.learner) and sites else "global",
        "common_test": is_common,
        "rows": sum(plan.sizes(split)[site] for site in scored),
        "sites": sites,
        "site_count": len(sites),
        "missing": missing,
        "missing_count": len(missing),
    }


def _absent_sites(plan: RunPlan, split: str, scores: Scores) -> set[str]:
    """Return the sites that have rows in a split, and that are not in its `scores`."""
    if not scores["sites"]:  # under secure sums
        return set(scores.get("missing", ()))
    asked = plan.unseen if split == UNSEEN else plan.sizes(split)  # type: ignore[arg-type]
    return {site for site in asked if site not in scores["sites"]}


def _why_not_trained(plan: RunPlan, site: str, absence: Absence | None) -> str:
    if site in plan.unseen:
        return "evaluate.unseen leaves it out of training"
    if site not in plan.sizes("train"):
        return "it has no training rows"
    if absence and absence.rounds_missed:
        return absence.clause
    if plan.cohort_size >= len(plan.sizes("train")):
        return "it failed, or did not answer in time, in every round"
    if plan.recipe.federation.quorum:
        return "it was not drawn for any round, or did not answer in time"
    return "it was not drawn for any round"


def _describe_scored_rows(
    plan: RunPlan, site: str, absent: Mapping[str, set[str]]
) -> dict[str, Any]:
    """Say which of a site's rows the last model was scored on, or why none were."""
    if site in plan.unseen:
        scored_as, split = UNSEEN, plan.unseen_split(site)
    else:
        scored_as = split = "test" if site in plan.sizes("test") else "validation"
    if not (rows := plan.count_rows(site, split)):
        return {"not_evaluated": "it has no held-out rows to measure"}
    if scored_as not in absent or site in absent[scored_as]:
        return {"not_evaluated": _NO_ANSWER}
    return {"evaluated_split": split, "evaluated_rows": rows}
