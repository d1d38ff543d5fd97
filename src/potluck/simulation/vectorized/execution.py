"""Choose whether a run's sites train at once or in turn, and train a block of sites at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from potluck.core import messages
from potluck.core.reducers import Mean
from potluck.core.steps import Reducer
from potluck.core.transport import Call, PartialAggregate, SiteRequest
from potluck.core.weights import Weights
from potluck.engine.recipes.steps import step_spec
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.context import SiteContext
from potluck.engine.sites.runtime import SiteRuntime
from potluck.simulation.vectorized.batches import SiteBatches
from potluck.simulation.vectorized.eligibility import (
    MIN_ROUND_SITES,
    make_vectorized_trainer,
    max_block_size,
    vectorizable_step,
)
from potluck.simulation.vectorized.tracing import CannotVectorize
from potluck.simulation.vectorized.trainer import VectorizedTrainer
from potluck.tasks.network import TensorExamples


@dataclass(frozen=True)
class ExecutionMode:
    """Whether a run's sites train at once (the cohort path) or in turn (the ordinary path)."""

    block_size: int = 0
    """The most sites that train at once, or 0 on the ordinary path."""
    reason: str = ""
    """Why the run takes this path, as a clause."""
    step: str = ""
    """The name, as a `Call` gives it, of the step that sites run at once."""

    @classmethod
    def choose(cls, plan: RunPlan, runtime: SiteRuntime) -> Self:
        """Return the mode that trains sites at once if the run allows it, and otherwise in turn."""
        try:
            size = max_block_size(plan, runtime)
        except CannotVectorize as obstacle:
            return cls(0, str(obstacle))
        reason = f"the model and its settings let up to {size} sites train at once"
        return cls(size, reason, step_spec(vectorizable_step(plan.recipe.strategy)).name)

    @property
    def name(self) -> str:
        """The mode's name in the log and the summary: "cohort" or "ordinary"."""
        return "cohort" if self.block_size else "ordinary"

    def regroup(
        self, call: Call, reducers: Mapping[str, Reducer], blocks: list[list[str]]
    ) -> list[list[str]] | None:
        """Divide a call's sites into blocks that each train at once. Return None if they cannot."""
        is_training_call = call.step == self.step and call.send.keys() == {"weights"}
        if call.until or not self.block_size or not is_training_call:
            return None
        if type(reducers["delta"]) is not Mean:
            return None
        sites = [site for block in blocks for site in block]
        if len(sites) < MIN_ROUND_SITES:
            return None
        # An even number of blocks divides well among the cores of most machines, and four blocks
        # suit a laptop.
        count = 2 * math.ceil(len(sites) / (2 * self.block_size))
        if len(sites) >= 4 * MIN_ROUND_SITES:
            count = max(count, 4)
        return [block.tolist() for block in np.array_split(np.array(sites, object), count)]


SEQUENTIAL = ExecutionMode()


class VectorizedStep:
    """A strategy's plain `train` step, run for a whole block of sites at once."""

    def __init__(self, runtime: SiteRuntime) -> None:
        self._runtime = runtime
        self._trainer: VectorizedTrainer | None = None

    def answer(self, call: Call, requests: Sequence[SiteRequest]) -> PartialAggregate:
        """Train the sites, and return the weighted sum of their changes, with their metadata.

        It is the same sum that the reducer `Mean` would make of the sites' separate replies.
        """
        weights: Weights = call.send["weights"]
        if self._trainer is None:
            examples = self._runtime.sites[requests[0].site].examples["train"]
            self._trainer = make_vectorized_trainer(self._runtime, examples)
        contexts = [self._runtime.context_for(call, request) for request in requests]
        batches = list(map(_site_batches, contexts))
        total, losses = self._trainer.fit(weights, batches, call.round)
        for site, own_batches, loss in zip(contexts, batches, losses, strict=True):
            site.record_fit(len(own_batches.order), loss)
        size = messages.size(weights - weights if weights.buffer_names else weights)
        metadata = {site.name: site.finish(site.size, size) for site in contexts}
        return PartialAggregate(metadata, {"delta": total})


def _site_batches(site: SiteContext) -> SiteBatches:
    examples = site.data.examples["train"]
    if type(examples) is not TensorExamples:  # a user's dataset may augment at random
        site.seed_globals()
    order, start, count = site.next_batch_range(len(examples))
    spans = list(order.spans(start, count))
    return SiteBatches.of(examples, spans, order.batch_size, site.size, site.seed)
