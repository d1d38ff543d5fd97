"""The one round loop."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeAlias

from potluck.core.errors import InputError, RunError, suggest
from potluck.core.seeds import derive_seed
from potluck.core.strategy import State
from potluck.core.weights import Weights
from potluck.engine.attendance import NoReplies
from potluck.engine.calls import Backend
from potluck.engine.checkpoints import Best, Checkpoints, Record
from potluck.engine.devices import CPU, seed_globals
from potluck.engine.evaluation import LOWER_IS_BETTER, Evaluation, Scores
from potluck.engine.federation import Round
from potluck.engine.plan import Plan
from potluck.engine.private import set_apart
from potluck.engine.protections import Memories, memories_in, protections_of, with_memories
from potluck.engine.replica import Replica
from potluck.engine.sitedata import COMMON_TEST
from potluck.engine.unseen import UnseenSites

log = logging.getLogger(__name__)

Progress: TypeAlias = Callable[[str, int, int], AbstractContextManager[Callable[[Record], None]]]
"""Takes a title, the rounds done and the rounds in all. Its context is told of each commit."""


def silent(title: str, done: int, total: int) -> AbstractContextManager[Callable[[Record], None]]:
    return nullcontext(lambda record: None)


class Coordinator:
    """Runs a plan's rounds over a back end, from wherever its checkpoints stand."""

    def __init__(
        self, plan: Plan, backend: Backend, checkpoints: Checkpoints, whole: bool = False
    ) -> None:
        """With `whole`, as for a baseline, no part of the model is private."""
        self.plan = plan
        self.kept: dict[str, str] = {}
        """After the run, the stamp of the state that holds each site's own model."""
        self._whole = whole
        self._alarms: set[str] = set()
        self.backend = backend
        self.checkpoints = checkpoints
        self.evaluation = Evaluation(plan.recipe.evaluate, plan.recipe.data.root)
        self._unseen = UnseenSites(plan)
        self._sizes = plan.sizes("train")
        self._trainers = list(self._sizes)
        self._protections = protections_of(plan.recipe)
        for protection in self._protections:
            protection.adopt(plan.agreed)
        self._memories: Memories = {}

    def run(
        self,
        progress: Progress = silent,
        title: str = "federated",
        start: Callable[[State], tuple[int, State]] = lambda fresh: (0, fresh),
    ) -> dict[str, Scores]:
        """Run the rounds that remain, and return the last model's scores by split.

        `start` gives a new run its state, and the number of rounds that lie behind that state.
        """
        recipe, checkpoints = self.plan.recipe, self.checkpoints
        self._clock = time.perf_counter()
        if checkpoints.records:
            state, scores = checkpoints.load(checkpoints.rounds_done)
            self._memories = memories_in(state)
        else:
            done, state = start(recipe.strategy.start(self._first_weights()))
            if recipe.evaluate.best != "loss" and not recipe.evaluate.due(done, recipe.rounds):
                self._best(done, self.evaluate(self.federation(done), state))  # finds a typo
            scores = self._finish_round(self.federation(done), state)
        with progress(title, checkpoints.rounds_done, recipe.rounds) as advance:
            for number in range(checkpoints.rounds_done + 1, recipe.rounds + 1):
                fed = self.federation(number)
                state = self._play(fed, state)
                scores = self._finish_round(fed, state)
                advance(checkpoints.records[-1])
            fed = self.federation(recipe.rounds)
            if self.plan.personal.differs(self.plan.objective) and not self._whole:
                self._keep_own_models(fed, state)
                if recipe.personal.finetune is not None:
                    return self.evaluate(fed, state, tuned=True)
                if own := self._unseen.measure(fed, self.evaluation, state, finished=True):
                    return (scores or self.evaluate(fed, state)) | own
            # `rounds` may have been lowered to a round that was not due for evaluation.
            return scores or self.evaluate(fed, state)

    def _first_weights(self) -> Weights:
        objective, recipe = self.plan.objective, self.plan.recipe
        replica = set_apart(Replica(objective, recipe.seed), objective, recipe.personal.private)
        return replica.read().without(() if self._whole else replica.private)

    def _keep_own_models(self, fed: Round, state: State) -> None:
        """This is never committed, so a run that is continued knows nothing of it."""
        fed.skip_calls()
        with suppress(NoReplies):
            self.plan.personal.finish(fed, state, self._trainers)
        self._unseen.settle(fed, state)
        self.kept = dict(fed.stamps)

    def federation(self, round: int) -> Round:
        recipe = self.plan.recipe
        cohort_size = recipe.strategy.sites_per_round
        stamps = self.checkpoints.stamps
        fed = Round(
            self.backend,
            recipe.seed,
            round,
            self._sizes,
            cohort_size,
            stamps,
            self._trainers,
            protections=self._protections,
            memories=self._memories,
        )
        fed.setup = self.plan.setup
        fed.groups = self.plan.groups
        return fed

    def evaluate(self, fed: Round, state: State, tuned: bool = False) -> dict[str, Scores]:
        scores: dict[str, Scores] = {}
        for split in ("validation", "test"):
            if sites := list(self.plan.sizes(split)):
                with suppress(NoReplies):  # under a quorum, training does not wait for testers
                    scores[split] = self._measure(fed, state, split, sites, tuned)
        return scores | self._unseen.measure(fed, self.evaluation, state, finished=tuned)

    def _measure(
        self, fed: Round, state: State, split: str, sites: list[str], tuned: bool
    ) -> Scores:
        objective, personal = self.plan.objective, self.plan.personal
        if sites == [COMMON_TEST] or not (tuned or personal.differs_in_rounds(objective)):
            return self.evaluation.run(fed, objective, state.weights, split, sites)
        arguments = personal.arguments(state, split=split, personal=True)
        scores = self.evaluation.ask(fed, objective, sites, **arguments)
        if personal.has_global_model(objective):
            scores["shared"] = self.evaluation.run(fed, objective, state.weights, split, sites)
        return scores

    def _play(self, fed: Round, state: State) -> State:
        seed_globals(derive_seed(self.plan.recipe.seed, fed.round, "coordinator"), CPU)
        state = self.plan.recipe.strategy.round(state, fed)
        if not isinstance(state, State):
            raise RunError("A strategy's round must return the new State.")
        tensors = state.weights.parameters.values()
        if not all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in tensors):
            raise RunError(
                f"The model's weights stopped being finite in round {fed.round}. "
                "Lower local.lr or strategy.lr, or set local.clip."
            )
        return state

    def _finish_round(self, fed: Round, state: State) -> dict[str, Scores]:
        """Evaluate if that is due, and commit."""
        recipe = self.plan.recipe
        notes, bytes_down = list(fed.notes), fed.bytes_down
        examples, losses = Counter[str](), dict[str, float]()
        for site, note in notes:
            if note["examples"]:
                examples[site] += note["examples"]
                losses[site] = losses.get(site, 0) + note["loss"]
        loss = sum(losses.values()) / examples.total() if losses else None
        if fed.summed_training["examples"]:
            loss = fed.summed_training["loss"] / fed.summed_training["examples"]
        due = recipe.evaluate.due(fed.round, recipe.rounds)
        scores = self.evaluate(fed, state) if due else {}
        if fed.round:
            self._warn(fed.round, scores)
        training = Scores(
            pooled={} if loss is None else {"loss": loss},
            sites={site: {"loss": losses[site] / examples[site]} for site in losses},
            site_means=[],
        )
        for subject, values in fed.logged.items():
            entry = training["sites"].setdefault(subject, {}) if subject else training["pooled"]
            entry |= values
        started, self._clock = self._clock, time.perf_counter()
        record = Record(
            round=fed.round,
            seconds=round(self._clock - started, 4),
            cohort=list(dict.fromkeys(site for site, _ in notes)),
            loss=loss,
            bytes_up=sum(note["bytes"] for _, note in notes),
            bytes_down=bytes_down,
            stamps=fed.stamps,
            best=self._best(fed.round, scores),
        )
        metrics = _metric_records(fed.round, {"train": training} | scores)
        self.checkpoints.commit(record, with_memories(state, fed.memories), scores, metrics)
        return scores

    def _warn(self, round: int, scores: Mapping[str, Scores]) -> None:
        for score in scores.values():
            for alarm in self.plan.objective.alarms(score["pooled"]):
                if alarm not in self._alarms:
                    self._alarms.add(alarm)
                    log.warning("Round %d: %s", round, alarm)

    def _best(self, round: int, scores: Mapping[str, Scores]) -> Best | None:
        best, metric = self.checkpoints.best, self.plan.recipe.evaluate.best
        if "validation" not in scores:
            return best
        pooled = scores["validation"].get("shared", scores["validation"])["pooled"]
        if metric not in pooled:
            raise InputError(f"evaluate.best: no metric is {metric!r}. {suggest(metric, pooled)}")
        sign = -1 if metric.rpartition("/")[2] in LOWER_IS_BETTER else 1
        if best is None or sign * pooled[metric] > sign * best["value"]:
            return Best(round=round, metric=metric, value=pooled[metric])
        return best


def _metric_records(
    round: int, scores: Mapping[str, Scores], prefix: str = ""
) -> Iterator[dict[str, Any]]:
    for split, score in scores.items():
        if "shared" in score:
            yield from _metric_records(round, {split: score["shared"]}, "global_")
        for site, metrics in [(None, score["pooled"]), *score["sites"].items()]:
            if site != COMMON_TEST:
                for metric, value in metrics.items():
                    yield {
                        "round": round,
                        "site": site,
                        "split": split,
                        "metric": prefix + metric,
                        "value": value,
                    }
