"""Training towards a goal, such as a deadline, with progress reports and checkpoints."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from potluck.core.messages import Message
from potluck.core.progress import Goal
from potluck.core.strategy import Fit, Iteration
from potluck.core.weights import Weights
from potluck.data.examples import Examples
from potluck.training import optimizers
from potluck.training.callbacks import FitProgress
from potluck.training.trainer import FitConfig, FitHooks, Trainer


class FitToGoal:
    """A wrapper that runs one fit of a trainer until a goal is reached, and can resume it."""

    def __init__(
        self, trainer: Trainer, goal: Goal, number: int, privacy_spent: Message, *, hides_loss: bool
    ) -> None:
        """Wrap a trainer. `number` is the fit's position among the fits of its step.

        `privacy_spent` is what the site will have spent once this step is paid for. Privacy is
        charged only when a step ends, so a checkpoint is resumed only if it was saved with the same
        `privacy_spent`. With `hides_loss`, progress reports leave out the loss.
        """
        self._trainer = trainer
        self._goal = goal
        self._fit_number = number
        self._privacy_spent = privacy_spent
        self._hides_loss = hides_loss
        self._samples = self._samples_before = 0
        self._losses: Tensor | float = 0.0
        """The sum of the steps' losses."""
        self._started = time.monotonic()

    def fit(
        self,
        weights: Weights,
        examples: Examples,
        order: Sequence[Tensor],
        round: int,
        hooks: FitHooks,
        config: FitConfig,
    ) -> Fit:
        """Train as `Trainer.fit` does, from the last checkpoint if there is one, until the goal."""
        config = self._resume(config)
        config = replace(config, planned_steps=self._planned_steps(config, len(order)))
        earlier_losses = float(self._losses)
        hooks = replace(hooks, after_step=partial(self._after_step, order, hooks, config))
        fit = self._trainer.fit(weights, examples, order, round, hooks, config)
        # The trainer's mean loss lacks the steps before a restart.
        return replace(
            fit, loss=fit.loss + (earlier_losses - fit.loss * config.first_step) / fit.steps
        )

    def _planned_steps(self, config: FitConfig, batches: int) -> int:
        """Return how many optimiser steps the learning-rate schedule expects of a site in a round.

        Under a deadline they are unknown. One step is planned then, which keeps the learning rate
        constant during the round.
        """
        settings, goal = config.settings, self._goal
        if goal.samples:
            batches = min(batches, math.ceil(goal.samples / goal.peers / settings.batch_size))
        elif goal.seconds:
            return 1
        return math.ceil(batches / settings.accumulate)

    def _after_step(
        self, order: Sequence[Tensor], hooks: FitHooks, config: FitConfig, iteration: Iteration
    ) -> None:
        if hooks.after_step:
            hooks.after_step(iteration)
        callback, ranks, goal = self._trainer.callback, self._trainer.ranks, self._goal
        first = config.settings.accumulate * iteration.number
        end = first + config.settings.accumulate
        seconds = time.monotonic() - self._started
        progress = self._record_progress(iteration, order[first:end], seconds)
        is_finished = callback.is_enough(progress, goal) or seconds >= (goal.seconds or math.inf)
        if ranks:  # their clocks differ, so rank 0 decides
            is_finished = ranks.broadcast(is_finished)
        if is_finished:
            iteration.stop()
        if not iteration.stopped and end < len(order) and callback.wants_checkpoint(goal):
            self._save_checkpoint(iteration)

    def _record_progress(
        self, iteration: Iteration, batches: Sequence[Tensor], seconds: float
    ) -> FitProgress:
        self._samples += sum(map(len, batches))
        speed = (self._samples - self._samples_before) / max(seconds, 1e-6)
        if iteration.loss is not None:
            self._losses = self._losses + iteration.loss.float()
        return FitProgress(
            iteration.number + 1, self._samples, speed, None if self._hides_loss else self._losses
        )

    def _save_checkpoint(self, iteration: Iteration) -> None:
        checkpoint = {
            "number": self._fit_number,
            "spent": self._privacy_spent,
            "weights": self._trainer.replica.read(),
            "moments": optimizers.read_optimizer_state(iteration.optimizer, iteration.parameters),
            "steps": iteration.number + 1,
            "samples": self._samples,
            "losses": float(self._losses),
            "generators": _generator_states(self._trainer.compute.device),
        }
        self._trainer.callback.save(checkpoint)

    def _resume(self, config: FitConfig) -> FitConfig:
        saved, ranks = self._trainer.callback.load(), self._trainer.ranks
        if ranks:
            saved = ranks.broadcast(saved)
        if not saved or (saved["number"], saved["spent"]) != (
            self._fit_number,
            self._privacy_spent,
        ):
            return config
        self._samples = self._samples_before = saved["samples"]
        self._losses = saved["losses"]
        _restore_generators(saved["generators"], self._trainer.compute.device)
        optimizer_state = {} if config.optimizer_state is None else config.optimizer_state
        optimizer_state.update(saved["moments"])
        return replace(
            config,
            optimizer_state=optimizer_state,
            first_step=saved["steps"],
            resumed_weights=saved["weights"],
        )


def _generator_states(device: torch.device) -> dict[str, Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def _restore_generators(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"].clone())
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type].clone(), device)
