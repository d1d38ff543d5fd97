"""Score a finished model on new rows, as a run that starts from the model and has no rounds.

Files on this machine and real sites go through the same code, so they give the same results.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from potluck.core import disk
from potluck.core.errors import InputError, RunError
from potluck.core.run_warnings import WarningLog
from potluck.core.setup import Agreement
from potluck.core.strategy import State
from potluck.core.transport import Backend
from potluck.core.weights import Weights
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.results.models import TrainedModel
from potluck.engine.results.run_folder import RunFolder
from potluck.engine.results.summary import RunSummary
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.context import RoundContext
from potluck.engine.rounds.coordinator import Coordinator
from potluck.engine.rounds.importance import measure_importance
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.evaluation import Scores
from potluck.engine.sites.runtime import count_rows
from potluck.tasks.learner import Learner
from potluck.training.learner import TorchLearner

STARTING_POINT_KEYS = ("init", "init_sha256", "freeze", "base_sha256")
"""The keys of `[model]` that only say how training began. Without them, all weights travel."""


class _FolderWithoutModel(RunFolder):
    """An evaluation's folder. Other owners decide who may read it, so it never holds the model."""

    def write_models(self, plan: RunPlan, checkpoints: Checkpoints) -> None:
        """Write nothing."""


class _EvaluationSummary(RunSummary):
    """An evaluation's summary, which says nothing of fitting, even if the model is an analysis."""

    def _conclude_analysis(self) -> None:
        """Leave the analysis's result with the run that fitted it."""

    def _convergence(self) -> dict[str, bool]:
        return {}

    def _warnings(self, status: str, headline: Scores | None) -> list[str]:
        return super()._warnings("evaluated", headline)


def plan_evaluation(recipe: Recipe, agreed: Agreement, backend: Backend) -> RunPlan:
    """Count the sites' rows, and return a plan that keeps what the model's own sites agreed."""
    fed = RoundContext(backend, recipe.seed)
    return RunPlan(recipe, dict(fed.call(count_rows, fed.sites)["counts"]), agreed)


def weights_of(model: TrainedModel, learner: Learner) -> Weights:
    """Return a stored model as the weights that are sent to the sites of `learner`'s run."""
    if isinstance(learner, TorchLearner):
        shared, stored = learner.initial_weights(), model.loaded.state_dict()
        if lacking := shared.keys() - stored.keys():
            raise InputError(f"The recipe's model has {min(lacking)}, which the stored one lacks.")
        return Weights({name: stored[name].cpu() for name in shared}, list(shared.buffers))
    weights = Learner().load(model.folder)
    if not (weights and learner.can_evaluate(weights)):
        raise InputError("The run has no model that makes predictions, so it cannot be scored.")
    return Weights(weights)


def evaluate_model(
    plan: RunPlan,
    backend: Backend,
    weights: Weights,
    out: Path,
    scratch: Path,
    facts: Mapping[str, Any],
    warnings: WarningLog,
) -> dict[str, Any]:
    """Have the sites score a model on their test rows. Write the results, and return the summary.

    `out` gets the summary, the metrics and the recipe. `scratch` gets a checkpoint of the model.
    `facts` are further entries for the summary.
    """
    disk.remove(scratch)
    out.mkdir(parents=True, exist_ok=True)
    disk.write_text(out / "recipe.toml", plan.recipe.toml())
    plan = replace(plan, recipe=plan.recipe.model_copy(update={"rounds": 0}))
    checkpoints, facts = Checkpoints(scratch, out / "metrics.jsonl"), dict(facts)
    with _EvaluationSummary(
        _FolderWithoutModel(out), plan, checkpoints, facts, warnings
    ) as summary:
        run = Coordinator(plan, backend, checkpoints)
        summary.scores = run.run(start=lambda fresh: (0, State(weights)))
        if not summary.scores:
            raise RunError("No site sent its scores.")
        summary.assessments = run.assess(summary.scores)
        facts |= measure_importance(run)
    return summary.values
