"""The one round loop."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TypeAlias

from potluck.core.errors import RunError, abbreviate
from potluck.core.messages import is_finite
from potluck.core.seeds import derive_seed
from potluck.core.strategy import State
from potluck.core.transport import Backend, NoReplies
from potluck.core.weights import Weights
from potluck.engine.recipes.protections import (
    ProtectionStates,
    make_protections,
    protection_states_in,
    with_protection_states,
)
from potluck.engine.rounds.assessor import Assessment
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.context import RoundContext
from potluck.engine.rounds.evaluator import Evaluator
from potluck.engine.rounds.held_out import HeldOutValidator
from potluck.engine.rounds.journal import RoundRecord
from potluck.engine.rounds.metrics import metric_records, training_losses, training_scores
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.evaluation import Scores
from potluck.engine.sites.personalization import fit_private_parts, start_private_parts
from potluck.protections.secure_aggregation.journal import journal_of
from potluck.training.devices import CPU, seed_globals

Progress: TypeAlias = Callable[
    [str, int, int | None], AbstractContextManager[Callable[[RoundRecord], None]]
]
"""A display of progress. It takes a title, the rounds done and the rounds in all, and its context
gives a function to call after each round. The rounds in all are None if they are not yet known."""
StopRule: TypeAlias = Callable[[RoundRecord, State, dict[str, Scores]], bool]
"""A function that is given each saved round with its scores, and says whether to stop there."""


def no_progress(
    title: str, done: int, total: int | None
) -> AbstractContextManager[Callable[[RoundRecord], None]]:
    """Show nothing."""
    return nullcontext(lambda record: None)


class Coordinator:
    """Runs a plan's rounds over a back end, starting after the last checkpoint if there is one."""

    def __init__(
        self, plan: RunPlan, backend: Backend, checkpoints: Checkpoints, is_baseline: bool = False
    ) -> None:
        """In a baseline no part of the model is private, and sites get no models of their own."""
        self.plan = plan
        self.backend = backend
        self.checkpoints = checkpoints
        self.final_versions: dict[str, str] = {}
        """After the run, the version of the state that holds each site's own model."""
        self.last_state = State(Weights({}))
        """After the run, the state that its last round has left."""
        self._is_baseline = is_baseline
        self._evaluator = Evaluator(plan)
        self.evaluation = self._evaluator.evaluation
        self._training_sites = list(plan.sizes("train"))
        self._protections = make_protections(
            plan.recipe, journal=journal_of(backend), held_out=HeldOutValidator.of(plan)
        )
        self._protection_states: ProtectionStates = {}

    def run(
        self,
        progress: Progress = no_progress,
        title: str = "federated",
        start: Callable[[State], tuple[int, State]] = lambda fresh: (0, fresh),
        should_stop: StopRule | None = None,
    ) -> dict[str, Scores]:
        """Run the rounds that remain, and return the last model's scores by split.

        `start` is called only for a new run. It takes the strategy's initial state, and returns the
        number of rounds that are already done and the state to start from.
        """
        recipe, checkpoints = self.plan.recipe, self.checkpoints
        self._clock = time.perf_counter()
        if checkpoints.records:
            state, scores = checkpoints.load(checkpoints.rounds_done)
            self._protection_states = protection_states_in(state)
        else:
            done, state = start(self._initial_state())
            self._check_best_metric(done, state)
            scores = self._commit(self.federation(done), state)
        is_over = checkpoints.has_converged or checkpoints.rounds_done == recipe.rounds
        total = checkpoints.rounds_done if is_over else recipe.planned_rounds
        with progress(title, checkpoints.rounds_done, total) as advance:
            while checkpoints.rounds_done < recipe.rounds and not checkpoints.has_converged:
                fed = self.federation(checkpoints.rounds_done + 1)
                state = self._run_round(fed, state)
                scores = self._commit(fed, state)
                advance(checkpoints.records[-1])
                if should_stop and should_stop(checkpoints.records[-1], state, scores):
                    break
            self.last_state = state
            return self._finalize(state, scores)

    def assess(self, scores: Mapping[str, Scores]) -> dict[str, Assessment]:
        """Return how sure the scores are that `run` has returned, by split."""
        return self._evaluator.assess(self.after_last_round(1), self.last_state, scores)

    def after_last_round(self, stage: int) -> RoundContext:
        """Return a `Federation` for calls that follow `run`, at the sites' final models.

        Each `stage`, from 1 on, has call numbers of its own.
        """
        fed = self.federation(self.checkpoints.rounds_done)
        fed.state_versions = dict(self.final_versions)
        for _ in range(stage + 1):
            fed.skip_calls()
        return fed

    def federation(self, round: int) -> RoundContext:
        """Return the `Federation` for a new attempt at a round."""
        return RoundContext(
            self.backend,
            self.plan.recipe.seed,
            round,
            setup=self.plan.setup,
            training_sites=self._training_sites,
            committed=self.checkpoints.state_versions,
            protections=self._protections,
            protection_states=self._protection_states,
        )

    def _initial_state(self) -> State:
        learner = self.plan.learner
        make = learner.initial_weights if self._is_baseline else learner.initial_shared_weights
        return self.plan.recipe.strategy.start(make())

    def _check_best_metric(self, done: int, state: State) -> None:
        """Evaluate once, so that a typo in `evaluate.best` shows before any training."""
        recipe, evaluator = self.plan.recipe, self._evaluator
        if recipe.evaluate.best != "loss" and not recipe.evaluate.due(done, recipe.rounds):
            evaluator.best(None, done, evaluator.evaluate(self.federation(done), state))

    def _run_round(self, fed: RoundContext, state: State) -> State:
        seed_globals(derive_seed(self.plan.recipe.seed, fed.round, "coordinator"), CPU)
        fed.global_weights = state.weights
        state = self.plan.recipe.strategy.round(state, fed)
        if not isinstance(state, State):
            raise RunError("A round must return the new State.")
        if not isinstance(state.weights, Weights):
            raise RunError("A state's weights must be Weights, as in Weights({'mean': tensor}).")
        if not is_finite(state.weights.parameters):
            advice = " Lower local.lr or strategy.lr, or set local.clip."
            raise RunError(
                f"The model's weights stopped being finite in round {fed.round}."
                + ("" if self.plan.recipe.is_analysis else advice)
            )
        return state

    def _commit(self, fed: RoundContext, state: State) -> dict[str, Scores]:
        """Evaluate the model if that is due, commit the round, and return the scores."""
        recipe = self.plan.recipe
        replies, bytes_down = list(fed.metadata), fed.bytes_down  # before evaluation adds its own
        loss, losses = training_losses(fed)
        is_due = fed.has_converged or recipe.evaluate.due(fed.round, recipe.rounds)
        scores = self._evaluator.evaluate(fed, state) if is_due else {}
        if fed.round:
            self._evaluator.warn(fed.round, scores)
        started, self._clock = self._clock, time.perf_counter()
        record = RoundRecord(
            round=fed.round,
            seconds=round(self._clock - started, 4),
            cohort=list(dict.fromkeys(site for site, _ in replies)),
            loss=loss,
            bytes_up=sum(metadata["bytes"] for _, metadata in replies),
            bytes_down=bytes_down,
            stamps=fed.state_versions,
            best=self._evaluator.best(self.checkpoints.best, fed.round, scores),
        )
        if fed.has_converged:
            record["converged"] = True
        elif self._evaluator.is_out_of_patience(fed.round, scores, record["best"]):
            record["converged"] = record["stopped_early"] = True
        metrics = metric_records(fed.round, {"train": training_scores(fed, loss, losses)} | scores)
        whole = with_protection_states(state, fed.protection_states)
        self.checkpoints.commit(record, whole, scores, metrics)
        return scores

    def _finalize(self, state: State, scores: dict[str, Scores]) -> dict[str, Scores]:
        """Have sites finish their own models, if they have any, and return the last scores.

        This step is never committed, so a run that is later continued goes on from the last round.
        """
        plan, fed = self.plan, self.federation(self.checkpoints.rounds_done)
        if self._is_baseline or not plan.personal.differs(plan.learner):
            # `rounds` may have been lowered to a round that was not due for evaluation.
            return scores or self._evaluator.evaluate(fed, state)
        fed.skip_calls()
        with suppress(NoReplies):
            plan.personal.finalize(fed, state, self._training_sites)
        if plan.unseen:
            self._finalize_unseen_sites(fed, state)
        self.final_versions = dict(fed.state_versions)
        return self._evaluator.evaluate_finalized(fed, state, scores)

    def _finalize_unseen_sites(self, fed: RoundContext, state: State) -> None:
        """Have each unseen site make a model of its own from the global weights."""
        plan, send = self.plan, {"weights": state.weights}
        with suppress(NoReplies):  # under a quorum, the run ends without them
            if not plan.learner.has_global_model:
                self._start_unseen_sites(fed, state)
                rounds = {"turns": plan.mean_participations}
                fed.call(fit_private_parts, plan.unseen, send=send | rounds)
            fed.call(plan.personal.finish_own_model, plan.unseen, send=send)

    def _start_unseen_sites(self, fed: RoundContext, state: State) -> None:
        """Send the unseen sites any private weights that the strategy has pretrained."""
        plan = self.plan
        pretrained = plan.recipe.strategy.strategy_traits().unseen_private_weights
        if not (pretrained and (weights := pretrained(state))):
            return
        if older := [site for site in plan.unseen if site in plan.older_sites]:
            fed.warn(
                f"These unseen sites began the run with an older Potluck: {abbreviate(older)}. So "
                "their private parts do not start from the weights that the run has pretrained."
            )
        if able := [site for site in plan.unseen if site not in older]:
            fed.call(start_private_parts, able, send={"weights": weights})
