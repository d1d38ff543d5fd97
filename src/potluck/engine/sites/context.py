"""One site during one step: what the step can read, keep and train there."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from potluck.core import messages
from potluck.core.disclosure_rules import DisclosureRules
from potluck.core.errors import InputError, RunError
from potluck.core.messages import Message
from potluck.core.run_warnings import warn
from potluck.core.seeds import derive_seed, generator
from potluck.core.strategy import Fit, Gradient, Iteration, Strategy
from potluck.core.transport import Call, ReplyMetadata, SiteRequest
from potluck.core.weights import Weights
from potluck.data.examples import Examples
from potluck.data.rows import Rows
from potluck.data.sites import SiteData
from potluck.engine.recipes.unseen import UNSEEN
from potluck.protections.base import LossVisibility, ProtectedSite, Protection
from potluck.tasks.learner import Learner
from potluck.training.batches import BatchOrder, ShardOrder
from potluck.training.devices import CPU, seed_globals
from potluck.training.goals import FitToGoal
from potluck.training.gradients import full_batch_gradient
from potluck.training.learner import TorchLearner, require_network
from potluck.training.module_learner import ModuleLearner
from potluck.training.own_loop import OwnLoopTrainer
from potluck.training.private_parts import hide_parameters
from potluck.training.ranks import Ranks
from potluck.training.settings import LocalSettings
from potluck.training.trainer import FitConfig, FitHooks, Trainer

# The engine's keys in a site's state. They are stored, so they never change.
FINAL_MODEL = "potluck.model"
"""The site's own model, once the last round is over."""
_POSITION = "potluck.position"
"""The number of batches that earlier rounds have used, if `local.steps` is set."""
_PRIVATE = "potluck.private"


@dataclass(frozen=True, kw_only=True)
class StepEnvironment:
    """What is the same for every step of a run at every site."""

    seed: int
    rounds: int
    local: LocalSettings
    strategy: Strategy
    protections: Sequence[Protection]
    loss_visibility: LossVisibility
    outside_agreement: Collection[str]
    """The unseen sites, at which `Site.rows` has the training rows under "unseen", not "train"."""
    ranks: Ranks | None


class StateStore(Protocol):
    """Where a step's state comes from and goes to."""

    def load_state(self, request: SiteRequest) -> dict[str, Message]: ...

    def save_state(self, request: SiteRequest, version: str, state: dict[str, Message]) -> None: ...


class SiteContext(ProtectedSite):
    """The `Site` that a step is given. It has no learner until the sites have agreed."""

    def __init__(
        self,
        environment: StepEnvironment,
        store: StateStore,
        call: Call,
        request: SiteRequest,
        data: SiteData,
        learner: Learner | None,
    ) -> None:
        self.privacy_spent = None
        self.own_model_used: Weights | None = None
        """The site's own model, if the step has evaluated or finished it."""
        self._environment = environment
        self._store = store
        self._call = call
        self._request = request
        self._data = data
        self._learner = learner and learner.for_site_model(request.site)
        if isinstance(self._learner, ModuleLearner):
            self._learner.begin_step(self)
        self._fits: list[tuple[int, float]] = []
        """The number of examples and the mean loss of each fit so far."""
        self._hidden_data_error: Callable[[], Exception] | None = None
        self.seed = self._seed("globals", call.number)

    @property
    def name(self) -> str:
        return self._request.site

    @property
    def round(self) -> int:
        return self._call.round

    @property
    def ranks(self) -> Ranks | None:
        return self._environment.ranks

    def seed_globals(self) -> None:
        """Seed the global random generators for this step."""
        seed_globals(self.seed, self.device)

    def warn(self, text: str) -> None:
        warn(str(text))

    # The data

    @property
    def data(self) -> SiteData:
        if self._hidden_data_error:
            raise self._hidden_data_error()
        return self._data

    @contextmanager
    def hiding_data(self, error: Callable[[], Exception]) -> Iterator[None]:
        self._hidden_data_error = error
        try:
            yield
        finally:
            self._hidden_data_error = None

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def min_count(self) -> int:
        return self._data.min_count

    @property
    def disclosure_rules(self) -> DisclosureRules:
        return self._data.disclosure_rules

    @property
    def rows(self) -> Mapping[str, Rows]:
        rows = self.data.rows
        if "train" in rows and self.name in self._environment.outside_agreement:
            rows[UNSEEN] = rows.pop("train")
        return rows

    @property
    def examples(self) -> Mapping[str, Any]:
        return self.data.examples

    # The state

    @cached_property
    def state(self) -> dict[str, Message]:
        return self._store.load_state(self._request)

    @property
    def state_version(self) -> str:
        return self._call.state_version

    def check_state(self) -> None:
        """Raise if the step has left anything in the state that cannot be saved."""
        if self._has_touched_state:
            messages.pack(self.state)

    @property
    def _has_touched_state(self) -> bool:
        return "state" in vars(self)

    def discard_state(self) -> None:
        vars(self).pop("state", None)

    @contextmanager
    def _only_reading_state(self) -> Iterator[None]:
        """Within this context, reading the state does not cause it to be saved again.

        This spares an evaluation the cost of a save.
        """
        had_touched = self._has_touched_state
        yield
        if not had_touched:
            self.discard_state()

    # The model

    @property
    def learner(self) -> Learner:
        """The run's learner, or that of the site's group."""
        if self._learner is None:
            raise RunError("A set-up step has no model, because the sites have not agreed yet.")
        return self._learner

    @property
    def trainer(self) -> Trainer:
        return require_network(self.learner, "site.fit").trainer

    @property
    def device(self) -> torch.device:
        return self.trainer.compute.device if isinstance(self._learner, TorchLearner) else CPU

    @property
    def private(self) -> Weights:
        initial = self.learner.initial_private_weights
        return self.state.get(_PRIVATE, initial) if initial else initial

    @private.setter
    def private(self, weights: Weights) -> None:
        self.state[_PRIVATE] = (self.private | weights).only(self.learner.initial_private_weights)

    def _private_missing_from(self, weights: Weights) -> Weights:
        missing = self.learner.initial_private_weights.without(weights)
        return self.private.only(missing) if missing else missing

    def with_private(self, weights: Weights) -> Weights:
        """Complete a model with the site's private tensors."""
        with self._only_reading_state():
            return weights | self._private_missing_from(weights)

    def own_model(self, weights: Weights) -> Weights:
        """Return the site's own model with its private tensors, given the coordinator's copy."""
        with self._only_reading_state(), ExitStack() as guards:
            for protection in self._environment.protections:
                guards.enter_context(protection.guarding_own_model(self))
            own = self.state.get(FINAL_MODEL) or self._environment.strategy.own_model(self, weights)
            self.own_model_used = self.with_private(own)
        return self.own_model_used

    def load(self, weights: Weights) -> nn.Module:
        return require_network(self.learner, "site.load").network_with(self.with_private(weights))

    def gradient(self, weights: Weights) -> Gradient:
        examples, whole = self.examples["train"], weights | self._private_missing_from(weights)
        shuffled = torch.from_numpy(self.rng("gradient").permutation(len(examples)))
        found = full_batch_gradient(self.trainer, whole, examples, shuffled)
        return replace(found, weights=found.weights.only(weights))

    def loss(self, weights: Weights, split: str = "train") -> float:
        if split not in self.examples:
            raise InputError(f"site.loss: site {self.name!r} has no {split!r} rows.")
        tally = self.learner.tally(self.with_private(weights), self.examples[split], None)
        return self.learner.metrics(tally)["loss"]

    def find_non_finite(self, split: str) -> str | None:
        """Return a sentence that blames a NaN or an infinity in a split's data, if it holds one."""
        learner, examples = self._learner, self._data.examples.get(split)
        if isinstance(learner, ModuleLearner) and examples and learner.has_non_finite(examples):
            return f"Its {split} data holds NaN or infinity. Fill in or remove those values."
        return None

    # The end of the step

    def withhold_training(self) -> dict[str, float]:
        examples, loss = self._training_totals()
        self._fits = []
        return {"examples": examples, "loss": loss}

    def _training_totals(self) -> tuple[int, float]:
        return sum(n for n, _ in self._fits), sum(n * loss for n, loss in self._fits)

    def finish(self, weight: float, reply_bytes: int) -> ReplyMetadata:
        """Save the state if the step has touched it, and return the reply's metadata."""
        examples, loss = self._training_totals()
        saves = self._has_touched_state and bool(self.state or self._request.base)
        if saves:
            self._store.save_state(self._request, self.state_version, self.state)
        metadata = ReplyMetadata(
            weight=float(weight), bytes=reply_bytes, saved=saves, examples=examples, loss=loss
        )
        if self.privacy_spent is not None:
            metadata["spent"] = self.privacy_spent
        return metadata

    # Training

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self._seed(purpose))

    def fit(
        self,
        weights: Weights,
        *,
        local: Mapping[str, Any] | None = None,
        keep: str | None = None,
        stage: range | None = None,
        examples: Examples | None = None,
        shard: Sequence[int] | None = None,
        loss: Callable[[Iteration], Tensor] | None = None,
        extra_loss: Callable[[Iteration], Tensor] | None = None,
        edit_gradients: Callable[[Iteration], None] | None = None,
        after_step: Callable[[Iteration], None] | None = None,
    ) -> Fit:
        loop, run = self._training_loop(), self._environment
        if examples is None:
            examples = self._data.examples["train"]
        settings = run.local.changed(local) if local else run.local
        optimizer_state = self._kept_optimizer_state(keep, stage)
        config = FitConfig(settings, stage or range(1, run.rounds + 1), optimizer_state)
        private = self._private_missing_from(weights)
        hooks = hide_parameters(FitHooks(extra_loss, edit_gradients, after_step, loss), private)
        order = self.next_batches(examples, settings, shard)
        fit = loop.fit(weights | private, examples, order, self.round, hooks, config)
        if private:
            self.private = fit.weights.only(private)
            fit = replace(fit, weights=fit.weights.without(private))
        if settings.steps and not shard:
            # A fit that stopped early leaves its other batches to the next.
            self.state[_POSITION] -= max(0, settings.steps - fit.steps * settings.accumulate)
        if fit.has_loss:
            self.record_fit(fit.examples, fit.loss)
        else:  # only the weights can show that the user's own loop has diverged
            self.record_fit(0, 0.0 if messages.is_finite(fit.weights.parameters) else math.nan)
        return fit

    def _training_loop(self) -> Trainer | FitToGoal:
        if not (goal := self._call.until):
            return self.trainer
        if isinstance(self.trainer, OwnLoopTrainer):
            raise InputError("A call with `until` ends a fit early, which needs Potluck's loop.")
        hidden = self._environment.loss_visibility != "open"
        return FitToGoal(self.trainer, goal, len(self._fits), self.privacy_spent, hides_loss=hidden)

    def _kept_optimizer_state(
        self, name: str | None, stage: range | None
    ) -> dict[str, Message] | None:
        """Return the optimiser state that is kept under a name. It is empty in a new stage."""
        if name is None:
            return None
        start = stage.start if stage else 1
        if self.state.get(name, {}).get("stage") != start:
            self.state[name] = {"stage": start, "moments": {}}
        kept: dict[str, Message] = self.state[name]["moments"]
        return kept

    def record_fit(self, examples: int, loss: float) -> None:
        """Count one fit's examples and mean loss towards the reply's metadata."""
        if not math.isfinite(loss):
            advice = "Lower local.lr, or set local.clip."
            if (
                isinstance(self.trainer, OwnLoopTrainer)
                or self._environment.local.has_own_optimizer
            ):
                advice = "Lower your optimiser's learning rate."
            raise RunError(
                f"The loss became {loss} at site {self.name!r} in round {self.round}. "
                + (self.find_non_finite("train") or advice)
            )
        is_hidden = self._environment.loss_visibility == "hidden"
        self._fits.append((0, 0.0) if is_hidden else (examples, loss))

    def next_batches(
        self,
        examples: Examples,
        local: LocalSettings | None = None,
        shard: Sequence[int] | None = None,
    ) -> Sequence[Tensor]:
        """Return the indices of each batch of the next fit."""
        local = local or self._environment.local
        if shard:
            seed = derive_seed(self._environment.seed, "shards")
            dealt = ShardOrder(len(examples), local.batch_size, local.drop_last, seed, *shard)
            count = local.steps or (local.epochs or 1) * dealt.batches_per_pass
            return dealt.sequence(0, count)
        order, start, count = self.next_batch_range(len(examples), local)
        return order.sequence(start, count)

    def next_batch_range(
        self, rows: int, local: LocalSettings | None = None
    ) -> tuple[BatchOrder, int, int]:
        """Return the next fit's series of batches, its first batch's number, and how many it takes.

        With `local.steps`, this moves the site's saved position past those batches.
        """
        local = local or self._environment.local
        if local.steps is None:
            seed = self._seed("batches", self._call.number, len(self._fits))
            order = BatchOrder(rows, local.batch_size, local.drop_last, seed)
            return order, 0, (local.epochs or 1) * order.batches_per_pass
        seed = derive_seed(self._environment.seed, self.name, "batches")
        order = BatchOrder(rows, local.batch_size, local.drop_last, seed)
        position = self.state.get(_POSITION, 0)
        self.state[_POSITION] = position + local.steps
        return order, position, local.steps

    def _seed(self, *purpose: str | int) -> int:
        return derive_seed(self._environment.seed, self.round, self.name, *purpose)
