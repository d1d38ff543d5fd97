"""The training loop that every strategy's `site.fit` runs."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from potluck.core.messages import Message, is_finite
from potluck.core.strategy import Fit, Iteration
from potluck.core.weights import Weights
from potluck.data.examples import Batch, Examples, prefetch
from potluck.tasks.base import Objective
from potluck.training import optimizers, sharding
from potluck.training.batch_norm import running_statistics_for_one_row
from potluck.training.callbacks import TrainingCallback
from potluck.training.devices import Compute
from potluck.training.ranks import Ranks
from potluck.training.replica import Replica
from potluck.training.settings import LocalSettings

PREFETCH_STEPS = 1024
"""Examples are told the batches of this many steps at a time, since a fit may have millions."""


@dataclass(frozen=True)
class FitHooks:
    """The functions through which a strategy changes a fit. `Site.fit` describes each."""

    extra_loss: Callable[[Iteration], Tensor] | None = None
    edit_gradients: Callable[[Iteration], None] | None = None
    after_step: Callable[[Iteration], None] | None = None
    loss: Callable[[Iteration], Tensor] | None = None


@dataclass(frozen=True)
class FitConfig:
    """The settings of one fit, and what it shares with the fits before and after it."""

    settings: LocalSettings
    stage: range
    """The rounds that the learning-rate schedule spans."""
    optimizer_state: dict[str, Message] | None = None
    """The optimiser's state, if it is kept between fits. The fit updates it in place."""
    first_step: int = 0
    """The optimiser step to start from, which is above 0 if an interrupted fit resumes."""
    resumed_weights: Weights | None = None
    """The weights before `first_step`, if an interrupted fit resumes."""
    planned_steps: int | None = None
    """The steps per round that the learning-rate schedule assumes, if the fit may stop early."""

    def rate(self, round: int, step: int, steps: int) -> float:
        """Return the factor on the learning rate at one of a round's `steps`."""
        steps = self.planned_steps or steps
        step = min(step, steps - 1)
        rate = self.settings.rate(self.stage.index(round) * steps + step, len(self.stage) * steps)
        return rate * self.settings.round_factor(round, self.stage)


class Trainer:
    """The training loop. It reuses one copy of the model (a replica) for one site after another.

    A subclass may replace how the gradients are found from batches, in `find_gradients`.
    """

    needs_records: ClassVar[bool] = False
    """Whether this trainer has to know which examples come from the same record."""
    callback = TrainingCallback()
    """The callback that follows the running step, and may cancel it."""
    fused_layers: tuple[str, ...] = ()
    """The names of the convolutions that the extension runs, while PyTorch has one thread."""
    steps_taken = 0
    """The number of optimiser steps in the last fit."""

    def __init__(
        self,
        objective: Objective,
        replica: Replica,
        compute: Compute,
        settings: LocalSettings,
        rounds: int,
        ranks: Ranks | None = None,
    ) -> None:
        self.objective = objective
        self.replica = replica
        self.compute = compute
        self.settings = settings
        self.rounds = rounds
        self.ranks = ranks
        with compute.autocast():
            objective.prepare_for_precision(replica.model, compute.half)

    def fit(
        self,
        weights: Weights,
        examples: Examples,
        order: Sequence[Tensor],
        round: int,
        hooks: FitHooks,
        config: FitConfig | None = None,
    ) -> Fit:
        """Train on the batches whose row indices `order` lists."""
        config = config or FitConfig(self.settings, range(1, self.rounds + 1))
        settings, model, ranks = config.settings, self.replica.model, self.ranks
        rows_per_rank = (
            math.ceil(settings.batch_size / ranks.size) if ranks else settings.batch_size
        )
        self.replica.write(weights)
        self.objective.check_training_memory(model, examples, rows_per_rank)
        if not model.training:
            model.train()
        self.objective.before_fit(model)
        # Only now, since `before_fit` may reset what training had changed.
        if config.resumed_weights:
            self.replica.write(config.resumed_weights)
        parameters = list(self.replica.parameters.values())
        optimizer = settings.make_optimizer(parameters)
        if callable(settings.scheduler):
            optimizers.advance_scheduler(settings.scheduler, optimizer, config.stage.index(round))
        peak_rates = [group["lr"] for group in optimizer.param_groups]
        if config.optimizer_state:
            optimizers.write_optimizer_state(
                optimizer, self.replica.parameters, config.optimizer_state
            )
        if scaler := self.compute.loss_scaler(2.0**10):
            scaler.scale(parameters[0].new_zeros(()))  # starts it, even on a rank without rows

        steps = math.ceil(len(order) / settings.accumulate)
        iteration = Iteration(model, self.replica.parameters, optimizer)
        losses: list[tuple[Tensor, float]] = []
        for number in range(config.first_step, steps):
            iteration.number = number
            self.callback.check()
            for parameter in parameters:
                parameter.grad = None
            first = iteration.number * settings.accumulate
            if (number - config.first_step) % PREFETCH_STEPS == 0:
                prefetch(examples, order[first : first + PREFETCH_STEPS * settings.accumulate])
            batches = list(order[first : first + settings.accumulate])
            losses += self.find_gradients(iteration, examples, batches, hooks, scaler)
            iteration.loss = losses[-1][0] if losses else None
            if scaler:
                scaler.unscale_(optimizer)
            # The scaler skips a step whose gradients are not finite.
            if not scaler or is_finite([parameter.grad for parameter in parameters]):
                _edit_gradients(iteration, hooks, settings.clip)
            rate = config.rate(round, iteration.number, steps)
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * rate
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            with torch.no_grad():
                self.objective.after_step(model)
                if hooks.after_step:
                    hooks.after_step(iteration)
            if iteration.stopped:
                break

        if config.optimizer_state is not None:
            config.optimizer_state.update(
                optimizers.read_optimizer_state(optimizer, self.replica.parameters)
            )
        total, weight = _weighted_sum(losses)
        weights = self.replica.read()
        if ranks:
            weights, total, weight = sharding.merge_fits(ranks, weights, total, weight)
        self.steps_taken = iteration.number + 1
        rows = sum(map(len, order[: self.steps_taken * settings.accumulate]))
        return Fit(weights, self.steps_taken, rows, total / weight)

    def find_gradients(
        self,
        iteration: Iteration,
        examples: Examples,
        batches: list[Tensor],
        hooks: FitHooks,
        scaler: torch.amp.GradScaler | None,
    ) -> list[tuple[Tensor, float]]:
        """Compute one optimiser step's gradients into the parameters' `grad`.

        Return each micro-batch's mean loss, with the number of rows or tokens in that mean.
        """
        ranks, losses = self.ranks, []
        with sharding.own_randomness(ranks, self.compute.device) if ranks else nullcontext():
            micro_batches = self._micro_batches(examples, batches)
            weight = sum(micro_batch.weight for micro_batch in micro_batches)
            for batch in micro_batches:
                iteration.batch = batch
                loss = self._backward(iteration, batch.weight / weight, hooks, scaler)
                losses.append((loss, batch.weight))
        if ranks:
            sharding.average_gradients(ranks, list(iteration.parameters.values()), weight)
        return losses

    def _micro_batches(self, examples: Examples, batches: list[Tensor]) -> list[Batch]:
        """Return the micro-batches that this process runs for one optimiser step."""
        objective = self.objective
        if self.ranks:
            micro_batches = sharding.own_micro_batches(self.ranks, objective, examples, batches)
        else:
            micro_batches = [
                micro_batch
                for indices in batches
                for micro_batch in objective.split_micro_batches(examples.batch(indices))
            ]
        return [micro_batch.to(self.compute.device) for micro_batch in micro_batches]

    def _backward(
        self,
        iteration: Iteration,
        fraction: float,
        hooks: FitHooks,
        scaler: torch.amp.GradScaler | None,
    ) -> Tensor:
        is_one_row = iteration.batch.weight == 1
        norms = running_statistics_for_one_row(iteration.model) if is_one_row else nullcontext()
        with self.compute.autocast(), norms:
            loss = (
                hooks.loss(iteration)
                if hooks.loss
                else self.objective.loss(iteration.model, iteration.batch)
            )
            total = loss + hooks.extra_loss(iteration) if hooks.extra_loss else loss
        if fraction != 1:
            total = total * fraction
        (scaler.scale(total) if scaler else total).backward()
        return loss.detach()


def _edit_gradients(iteration: Iteration, hooks: FitHooks, clip: float) -> None:
    if hooks.edit_gradients:
        with torch.no_grad():
            hooks.edit_gradients(iteration)
    if clip:
        nn.utils.clip_grad_norm_(list(iteration.parameters.values()), clip)


def _weighted_sum(losses: list[tuple[Tensor, float]]) -> tuple[float, float]:
    """Return the weighted sum of the losses, and the total weight.

    The losses are read here all at once, so that the training loop need not wait for a GPU.
    """
    values = torch.stack([loss for loss, _ in losses]).tolist() if losses else []
    weights = [weight for _, weight in losses]
    return sum(v * w for v, w in zip(values, weights, strict=True)), sum(weights)
