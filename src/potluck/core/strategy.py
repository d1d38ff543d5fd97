"""What a strategy is, and what it may use at the coordinator and at a site."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from potluck.core.disclosure_rules import DisclosureRules
from potluck.core.errors import suggest
from potluck.core.messages import Message
from potluck.core.progress import Goal
from potluck.core.settings import Count, Settings
from potluck.core.setup import Setup
from potluck.core.steps import Federation
from potluck.core.weights import Weights


class State:
    """What the coordinator carries from round to round. It is saved after every round.

    It holds the global weights, and any other values that the strategy names in `start`.
    """

    weights: Weights
    """The global model's shared tensors."""

    def __init__(self, weights: Weights, **others: Message) -> None:
        vars(self).update(others, weights=weights)

    def replace(self, **changes: Message) -> "State":
        """Return a new state with these values changed. `start` must have named each one."""
        if new := changes.keys() - vars(self).keys():
            raise TypeError(
                f"The state has no {min(new)!r}. {suggest(min(new), vars(self))} "
                "A new name needs a value in Strategy.start."
            )
        return extended(self, **changes)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The state has no {name!r}. Give it a value in Strategy.start.")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A state never changes. Return state.replace({name}=...).")


def extended(state: State, /, **values: Message) -> State:
    """Return a new state with these values changed or added."""
    return State(**vars(state) | values)


@dataclass
class Iteration:
    """One optimiser step of local training, as the hooks of `Site.fit` see it."""

    model: nn.Module
    """The network, in training mode and on the site's device."""
    parameters: Weights
    """The model's own trainable tensors, on the site's device."""
    optimizer: Any = None
    """The optimiser, which has `param_groups` and `step` as PyTorch's optimisers do."""
    batch: Any = None
    """The current `Batch`. Once the gradients are known, it is the step's last one."""
    number: int = 0
    """The step's number, from 0 in each fit."""
    loss: Tensor | None = None
    """The last batch's loss, once the step's gradients are known."""
    stopped: bool = False
    """Internal. Whether `stop` was called."""

    def stop(self) -> None:
        """End the fit after this step."""
        self.stopped = True

    @property
    def gradients(self) -> Weights:
        """The live gradients, to edit in place. An unused parameter's is zero."""
        gradients = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients[name] = parameter.grad
        return Weights(gradients)


@dataclass(frozen=True)
class Fit:
    """The result of local training."""

    weights: Weights
    """The weights after the last step."""
    steps: int
    """The number of optimiser steps."""
    examples: int
    """The number of examples trained on. An example counts each time that it is seen."""
    loss: float
    """The task's mean loss over those examples, without any `extra_loss`."""
    has_loss: bool = True
    """Whether `loss` is known. It is NaN if the user's own training loop has reported none."""


@dataclass(frozen=True)
class Gradient:
    """The task's mean loss over all of a site's training rows, and its gradient."""

    loss: float
    """The mean loss at the weights that were given."""
    weights: Weights
    """The gradient, under the names of the parameters."""


class Site(Protocol):
    """One site, as a step sees it."""

    @property
    def name(self) -> str:
        """The site's name, which is the same in every round."""

    @property
    def round(self) -> int:
        """The round's number, from 1."""

    @property
    def size(self) -> int:
        """The number of training rows."""

    @property
    def rows(self) -> Mapping[str, Any]:
        """The site's `Rows` by split: "train", "validation" and "test". Empty splits are left out.

        Under record privacy a step cannot read them, because only `fit` adds the noise.
        """

    @property
    def examples(self) -> Mapping[str, Any]:
        """The site's rows by split, as `Objective.encode` or `Learner.prepare` has converted them.

        Under record privacy a step cannot read these either.
        """

    @property
    def min_count(self) -> int:
        """The fewest rows that must share a value, such as a label, before the site may reveal it.

        The site's owner sets it.
        """

    @property
    def disclosure_rules(self) -> DisclosureRules:
        """The owner's thresholds for analyses and trees, which the step has to apply."""

    @property
    def device(self) -> torch.device:
        """The device on which the network trains. Messages are always on the CPU."""

    @property
    def state(self) -> dict[str, Message]:
        """The site's own values, which never leave it and last across rounds and restarts.

        The changes of a round that fails are undone.
        """

    private: Weights
    """The model's tensors that never leave the site.

    `load`, `gradient` and `fit` take from here any tensor that their `weights` argument lacks, and
    `fit` stores the trained values back here. Hooks and results hold only the tensors that are
    named in `weights`.
    """

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a random generator that depends only on the seed, round, site and purpose."""

    def warn(self, text: str) -> None:
        """Add a warning to the run's summary and report, under this site's name.

        The text leaves the site unmasked, so it must quote no cell. With differential privacy, the
        warnings of training steps stay in the site's own log.
        """

    def discard_state(self) -> None:
        """Internal. Forget what this step has done to the state so far, so that it is not saved."""

    def load(self, weights: Weights) -> nn.Module:
        """Return the site's network with these weights, in evaluation mode.

        The site has one network, so the next `load`, `gradient` or `fit` overwrites it.
        """

    def gradient(self, weights: Weights) -> Gradient:
        """Return the mean loss over all training rows, and its gradient. No weight changes."""

    def loss(self, weights: Weights, split: str = "train") -> float:
        """Return the mean loss over a split's rows, in evaluation mode and without gradients."""

    def fit(
        self,
        weights: Weights,
        *,
        local: Mapping[str, Any] | None = None,
        keep: str | None = None,
        stage: range | None = None,
        examples: Any = None,
        shard: Sequence[int] | None = None,
        loss: Callable[[Iteration], Tensor] | None = None,
        extra_loss: Callable[[Iteration], Tensor] | None = None,
        edit_gradients: Callable[[Iteration], None] | None = None,
        after_step: Callable[[Iteration], None] | None = None,
    ) -> Fit:
        """Train from these weights for one round, as the recipe's `[local]` says.

        Args:
            weights: The weights to start from.
            local: Settings that replace those of `[local]`, such as `{"epochs": 5}`.
            keep: A key of `state` under which the optimiser is kept for the next round. Without
                one, the optimiser starts afresh.
            stage: The rounds that the learning-rate schedule spans. The default is all rounds. A
                kept optimiser starts afresh when a new stage begins.
            examples: Examples that replace the site's training examples, row for row.
            shard: `[start, n, count]` trains on every `count`th row from row `start + n` on, in a
                shuffled order that all sites share.
            loss: A hook that returns the batch's loss, in place of the task's.
            extra_loss: A hook that returns a term to add to the batch's loss.
            edit_gradients: A hook that changes the gradients in place, before they are clipped.
            after_step: A hook that runs after each step of the optimiser.
        """


@dataclass(frozen=True, kw_only=True)
class StrategyTraits:
    """What a strategy declares about itself, so that Potluck can check a run before it starts."""

    sites_keep_models: bool = False
    """Whether each site keeps a model of its own, which `Strategy.own_model` returns."""
    coordinator_keeps_models: bool = False
    """Whether the coordinator keeps a model for each site, which `Strategy.model_for` returns."""
    unused_steps: Collection[str] = ()
    """The names of the steps that these settings never call. Sites refuse to run them."""
    lora_step: str = "train"
    """The step whose update holds the LoRA adapters, for `model.lora.average = "products"`."""
    keeps_optimizer: bool = False
    """Whether a site keeps its optimiser from round to round. If so, the baselines keep theirs."""
    goal: Goal | None = None
    """The goal that ends a round's fits before `[local]` does, if there is one."""
    uses_fit_hooks: bool = False
    """Whether the strategy gives hooks to `Site.fit`, which a user's own loop cannot call."""
    sites_share_rows: bool = False
    """Whether all sites hold the same rows, so that no site can count its privacy alone."""
    record_privacy_obstacle: str = ""
    """Why record privacy cannot cover the strategy, if it cannot, followed by the fix."""
    secure_sum_obstacle: str = ""
    """Why the strategy cannot work with secure sums, if it cannot, followed by the fix."""
    robust_rule_obstacle: str = ""
    """Why a robust rule cannot protect the strategy, if it cannot, followed by the fix.

    The error message puts the rule's name before this text.
    """
    row_exposure: str = ""
    """How the strategy gives rows away, if it does. Each owner then has to approve each run."""
    coordinator_files: Sequence[str] = ()
    """The paths that the coordinator reads. A real coordinator's owner must allow them."""
    extend_group_model: Callable[[Any], None] | None = None
    """A function that adds the strategy's own layers to each model of a recipe with `[groups]`."""
    unseen_private_weights: Callable[[State], Weights] | None = None
    """A function that returns pretrained private weights for the unseen sites to start from.

    It is given the run's last state. Private tensors that it leaves out keep their initial values.
    """


class Strategy(Settings):
    """How sites learn together: a round, and the steps that it asks of sites.

    The class's fields are its settings, which a recipe gives under `[strategy]`. Values that change
    during a run belong in the coordinator's `State` or in `Site.state`.
    """

    name: str = ""
    """The name of a built-in strategy, or "file.py:Class" for your own."""
    sites_per_round: Count | None = None
    """How many sites are drawn for each round. The default is all."""

    def strategy_traits(self) -> StrategyTraits:
        """Return what the strategy declares about itself.

        In an override, apply `dataclasses.replace` to the result of `super().strategy_traits()`.
        """
        return StrategyTraits(
            sites_keep_models=type(self).own_model is not Strategy.own_model,
            coordinator_keeps_models=type(self).model_for is not Strategy.model_for,
        )

    def check(self, setup: Setup) -> None:
        """Raise `InputError` if the settings do not fit the run. It runs before any training."""

    def adapt(self, tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Return defaults for `[data]` and `[local]`, such as `{"local": {"steps": 32}}`.

        `tables` holds the recipe's `data` and `local` as they were written, and its `task`. Raise
        `InputError` for settings that do not suit the strategy.
        """
        return {}

    def start(self, weights: Weights) -> State:
        """Return the state before the first round, given the initial weights."""
        return State(weights)

    @abstractmethod
    def round(self, state: State, fed: Federation) -> State:
        """Run one round at the coordinator, and return the next state."""

    def model_for(self, state: State, site: str) -> Weights:
        """Return a site's own model. Override it if the coordinator keeps one for each site."""
        return state.weights

    def own_model(self, site: Site, weights: Weights) -> Weights:
        """Return a site's own model, at that site. Override it if the site keeps one.

        `weights` is what `model_for` returned for this site.
        """
        return weights

    def to_publish(self, state: State) -> State:
        """Return the state that `[hub]` publishes, from which another run may start.

        The sites of that run may start with an empty `Site.state`, so reset any value that assumes
        that they have stored something.
        """
        return state

    def findings(self, state: State) -> dict[str, Any]:
        """Return other results as JSON by name. Each is written to `findings/NAME.json`."""
        return {}
