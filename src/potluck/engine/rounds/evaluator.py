"""Which models of a run are evaluated, on whose rows, and which round is the best."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from potluck.core.errors import InputError, suggest
from potluck.core.steps import Federation
from potluck.core.strategy import State
from potluck.core.transport import NoReplies
from potluck.data.sites import COMMON_TEST
from potluck.engine.recipes.unseen import UNSEEN
from potluck.engine.rounds.assessor import Assessment, assess
from potluck.engine.rounds.journal import BestRound
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.evaluation import Scores, SiteEvaluation
from potluck.tasks.metric_names import LOWER_IS_BETTER

log = logging.getLogger(__name__)


class Evaluator:
    """The coordinator's side of evaluation. Under a quorum, it skips sites that are absent."""

    def __init__(self, plan: RunPlan) -> None:
        self.evaluation = SiteEvaluation(plan.recipe.evaluate, plan.recipe.data.root)
        self._plan = plan
        self._warned: set[str] = set()

    def evaluate(self, fed: Federation, state: State, finalized: bool = False) -> dict[str, Scores]:
        """Return the scores by split. If `finalized`, the sites have finished their own models."""
        scores: dict[str, Scores] = {}
        if not (fed.round or state.weights):  # a model that starts empty cannot predict yet
            return scores
        if not self._plan.learner.can_evaluate(state.weights):
            return scores
        for split in ("validation", "test"):
            if sites := list(self._plan.sizes(split)):
                with suppress(NoReplies):
                    scores[split] = self._evaluate_split(fed, state, split, sites, finalized)
        return scores | self._evaluate_unseen_sites(fed, state, finalized)

    def evaluate_finalized(
        self, fed: Federation, state: State, before: Mapping[str, Scores]
    ) -> dict[str, Scores]:
        """Return the scores of the sites' final models.

        Without fine-tuning, the training sites' models have not changed, so their scores in
        `before` are reused.
        """
        if self._plan.recipe.personal.finetune is not None:
            return self.evaluate(fed, state, finalized=True)
        unseen = self._evaluate_unseen_sites(fed, state, finalized=True)
        return {**(before or self.evaluate(fed, state)), **unseen}

    def _evaluate_split(
        self, fed: Federation, state: State, split: str, sites: list[str], finalized: bool
    ) -> Scores:
        learner, personal = self._plan.learner, self._plan.personal
        if sites == [COMMON_TEST] or not (finalized or personal.differs_in_rounds(learner)):
            return self.evaluation.score(fed, learner, state.weights, split, sites)
        arguments = personal.arguments(state, split=split, personal=True)
        scores = self.evaluation.score_with(fed, learner, sites, **arguments)
        if learner.has_global_model:
            scores["shared"] = self.evaluation.score(fed, learner, state.weights, split, sites)
        return scores

    def _evaluate_unseen_sites(
        self, fed: Federation, state: State, finalized: bool
    ) -> dict[str, Scores]:
        """Return the scores at the unseen sites, which took part in no round.

        If `finalized`, each site's own model is scored. Before that, the global model is scored,
        unless it lacks parts that are private to the sites.
        """
        plan, each, send = (
            self._plan,
            self._unseen_split,
            {"weights": state.weights, "personal": finalized},
        )

        if plan.unseen and (finalized or plan.learner.has_global_model):
            with suppress(NoReplies):
                score = self.evaluation.score_with
                return {UNSEEN: score(fed, plan.learner, plan.unseen, send=send, each=each)}
        return {}

    def _unseen_split(self, site: str) -> dict[str, str]:
        return {"split": self._plan.unseen_split(site)}

    def assess(
        self, fed: Federation, state: State, scores: Mapping[str, Scores]
    ) -> dict[str, Assessment]:
        """Return how sure the last model's scores are, for each split that the summary shows."""
        plan, found = self._plan, {}
        is_personal = plan.personal.differs(plan.learner)
        for split in ("validation", "test"):
            sites = list(plan.sizes(split))
            is_shown = split == plan.headline_split or any(
                site not in plan.sizes("test") and site != COMMON_TEST for site in sites
            )
            if split in scores and is_shown:
                arguments: Mapping[str, Any] = {"send": {"weights": state.weights, "split": split}}
                if is_personal and sites != [COMMON_TEST]:
                    arguments = plan.personal.arguments(state, split=split, personal=True)
                found[split] = assess(fed, plan, scores[split], sites, **arguments)
        if UNSEEN in scores:
            send = {"weights": state.weights, "personal": is_personal}
            each = self._unseen_split
            found[UNSEEN] = assess(fed, plan, scores[UNSEEN], plan.unseen, send=send, each=each)
        return found

    def warn(self, round: int, scores: Mapping[str, Scores]) -> None:
        """Log the learner's warnings about these scores. Each warning is logged only once."""
        for score in scores.values():
            for warning in self._plan.learner.warnings_from_metrics(score["pooled"]):
                if warning not in self._warned:
                    self._warned.add(warning)
                    log.warning("Round %d: %s", round, warning)

    def best(
        self, so_far: BestRound | None, round: int, scores: Mapping[str, Scores]
    ) -> BestRound | None:
        """Return the best round by the validation metric `evaluate.best`, this one included."""
        if "validation" not in scores:
            return so_far
        metric = self._plan.recipe.evaluate.best
        pooled = scores["validation"].get("shared", scores["validation"])["pooled"]
        if metric not in pooled:
            raise InputError(f"evaluate.best: no metric is {metric!r}. {suggest(metric, pooled)}")
        sign = -1 if metric.rpartition("/")[2] in LOWER_IS_BETTER else 1
        if so_far is None or sign * pooled[metric] > sign * so_far["value"]:
            return BestRound(round=round, metric=metric, value=pooled[metric])
        return so_far

    def is_out_of_patience(
        self, round: int, scores: Mapping[str, Scores], best: BestRound | None
    ) -> bool:
        """Say whether this round was validated, and is `evaluate.patience` past the best one."""
        patience = self._plan.recipe.evaluate.patience
        if patience is None or best is None or "validation" not in scores:
            return False
        return round - best["round"] >= patience
