"""The parts of a summary that say how sure its metrics are, and what is wrong with its model."""

from collections.abc import Mapping
from typing import Any

from potluck.core.errors import abbreviate
from potluck.data.sites import COMMON_TEST
from potluck.engine.recipes.unseen import UNSEEN
from potluck.engine.rounds.assessor import Assessment, Gains
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.evaluation import Scores
from potluck.tasks.assessment.scored_rows import Gain
from potluck.tasks.metric_names import LOWER_IS_BETTER

_MAIN_GAINS = ("accuracy", "dice", "mae", "concordance", "loss")
_WORSE_ERROR, _WORSE_SCORE, _LEAST_CHANGE = 0.1, 0.05, 0.005
"""A model has got worse if an error has risen, or a score has fallen, by this share of its best
value, and by at least `_LEAST_CHANGE`."""


def add_certainty(
    results: dict[str, Any], plan: RunPlan, assessments: Mapping[str, Assessment], gains: Gains
) -> None:
    """Add the intervals, diagnostics and gains to a summary's `results`."""
    for split, found in assessments.items():
        for site in found.sites.keys() - {COMMON_TEST}:
            if split != "validation" or site not in plan.sizes("test"):
                results["sites"][site] |= found.sites[site]
    if UNSEEN in assessments:
        results[UNSEEN] |= assessments[UNSEEN].pooled
    if headline := assessments.get(plan.headline_split):
        results |= headline.pooled
        if plan.recipe.data.group and headline.people:
            results["evaluated"]["people"] = headline.people
    for name, group in results.get("groups", {}).items():
        if (own := assessments.get(group.get("split"))) and name in own.groups:
            group |= own.groups[name].pooled
    for site, by_metric in gains.sites.items():
        results["sites"][site] |= _gain_entries(by_metric)
    for name, by_metric in gains.pooled.items():
        (results if name is None else results["groups"][name]).update(_gain_entries(by_metric))


def result_warnings(
    plan: RunPlan,
    scores: Mapping[str, Scores],
    assessments: Mapping[str, Assessment],
    checkpoints: Checkpoints,
) -> list[str]:
    """Return the warnings about the last model, which more rounds may make untrue."""
    return [
        *assessments.get(plan.headline_split, Assessment()).warnings,
        *_untrained_parts(plan, checkpoints),
        *_worse_than_best(plan, scores, checkpoints),
    ]


def _untrained_parts(plan: RunPlan, checkpoints: Checkpoints) -> list[str]:
    if plan.learner.has_global_model or plan.recipe.personal.finetune is not None:
        return []
    drawn = {site for record in checkpoints.records for site in record["cohort"]}
    if not (idle := [site for site in plan.sizes("train") if site not in drawn]):
        return []
    return [
        "These sites trained in no round, so the private parts on which they are measured "
        f"are untrained: {abbreviate(idle)}. Raise rounds, or set personal.finetune."
    ]


def _worse_than_best(
    plan: RunPlan, scores: Mapping[str, Scores], checkpoints: Checkpoints
) -> list[str]:
    best, warnings = checkpoints.best, list[str]()
    is_comparable = plan.learner.has_global_model and not checkpoints.has_stopped_early
    if not (best and is_comparable and "validation" in scores):
        return warnings
    metric, value = best["metric"], best["value"]
    last = scores["validation"].get("shared", scores["validation"])["pooled"].get(metric, value)
    is_error = metric.rpartition("/")[2] in LOWER_IS_BETTER
    loss, share = (last - value, _WORSE_ERROR) if is_error else (value - last, _WORSE_SCORE)
    if loss > max(share * abs(value), _LEAST_CHANGE) and best["round"] < checkpoints.rounds_done:
        advice = "Add --best to predict or export to use that model, or set evaluate.patience."
        if not best["round"]:
            advice = "That is the model before any training, so lower the learning rate."
        warnings.append(
            f"The last model is worse than an earlier one: its validation {metric} is {last:.4g}, "
            f"against {value:.4g} in round {best['round']}. {advice}"
        )
    return warnings


def _gain_entries(by_metric: Mapping[str, Gain]) -> dict[str, Any]:
    main = next((name for name in _MAIN_GAINS if name in by_metric), None)
    return {"gain": by_metric[main], "gains": by_metric} if main else {}
