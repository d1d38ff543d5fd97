"""DP-SGD (Abadi et al. 2016, arXiv:1607.00133) in the one training loop.

The loop takes as many steps as it would without privacy, but ignores its seeded batches. Each step
draws a secret Poisson sample of records, clips each one's gradient, and adds noise to their sum.
"""

import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from potluck.core.errors import CellError
from potluck.core.strategy import Fit, Iteration
from potluck.core.weights import Weights
from potluck.data.examples import Batch, Examples
from potluck.protections.privacy import secure_rng
from potluck.protections.privacy.accounting import PrivacySpend
from potluck.protections.privacy.batched_clipping import GradientSums, zero_sums
from potluck.protections.privacy.per_sample_clipping import PerSampleClipper, TrainingRecords
from potluck.protections.privacy.settings import INSTEAD_OF_BATCH_NORM
from potluck.training.devices import restoring_global_state, seed_globals
from potluck.training.settings import LocalSettings
from potluck.training.trainer import FitHooks, Trainer


def poisson_schedule(local: LocalSettings, examples: int) -> tuple[float, int]:
    """Return the chance that a record is in a step, and the number of steps in a round."""
    batches = math.ceil(examples / local.batch_size)
    in_round = local.steps or (local.epochs or 1) * batches
    return 1 / math.ceil(batches / local.accumulate), math.ceil(in_round / local.accumulate)


@dataclass
class PrivateFitBudget:
    """What a site may do with its rows in one training step: one fit, with this much noise."""

    records: TrainingRecords
    spend: PrivacySpend
    clip: float
    is_exhausted: bool
    """Whether the run's ε is used up, so that no row may be read."""
    steps_taken: int = 0


class PrivateTrainer(Trainer):
    """The training loop with DP-SGD. It trains only within a budget that it has been granted."""

    needs_records = True

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        _refuse_batch_norm(self.replica.model)
        self.passes = PerSampleClipper(self)
        self._budget: PrivateFitBudget | None = None

    @contextmanager
    def granting(self, budget: PrivateFitBudget | None) -> Iterator[None]:
        """Allow one fit within this budget, for as long as the context lasts."""
        self._budget = budget
        try:
            yield
        finally:
            self._budget = None

    def fit(self, weights: Weights, *arguments: Any, **named: Any) -> Fit:
        fit = super().fit(weights, *arguments, **named)
        for name, after in fit.weights.buffers.items():
            if not torch.equal(weights[name], after):
                raise record_privacy_error(
                    f"training changes the model's buffer {name!r}, which would carry rows out "
                    'without noise. Remove it, or set privacy.unit = "site".'
                )
        return fit

    def find_gradients(
        self,
        iteration: Iteration,
        examples: Examples,
        batches: list[Tensor],
        hooks: FitHooks,
        scaler: torch.amp.GradScaler | None,
    ) -> list[tuple[Tensor, float]]:
        budget, ranks = self._count_step(examples, batches), self.ranks
        sums = zero_sums(self.replica.parameters.values())
        if not budget.is_exhausted:
            self._add_sample(sums, budget, iteration, hooks)
        adds_noise = not budget.is_exhausted and (ranks is None or ranks.rank == 0)
        expected = budget.spend.rate * len(budget.records.groups)  # the real number is a secret too
        for parameter, total in sums.items():
            if adds_noise:
                total = secure_rng.add_gaussian_noise(total, budget.spend.noise * budget.clip)
            mean = (ranks.add(total) if ranks else total) / expected
            parameter.grad = torch.empty_like(parameter).copy_(
                scaler.scale(mean) if scaler else mean
            )
        iteration.batch = None
        return [(torch.zeros(()), 1.0)]  # the real loss has no noise, so it is not reported

    def _count_step(self, examples: Examples, batches: list[Tensor]) -> PrivateFitBudget:
        budget, size = self._budget, min(self.settings.batch_size, len(examples))
        if (
            budget is None
            or budget.steps_taken >= budget.spend.steps
            or examples is not budget.records.examples
            or max(map(len, batches)) > size
        ):
            raise record_privacy_error(
                "the noise is calibrated for one fit in a round, on the site's own examples and "
                'as [local] says. This strategy asks for more. Use "fedavg", or set '
                'privacy.unit = "site".'
            )
        budget.steps_taken += 1
        return budget

    def _add_sample(
        self, sums: GradientSums, budget: PrivateFitBudget, iteration: Iteration, hooks: FitHooks
    ) -> None:
        def loss(batch: Batch) -> Tensor:
            iteration.batch = batch
            with self.compute.autocast():
                own = (
                    hooks.loss(iteration)
                    if hooks.loss
                    else self.objective.loss(iteration.model, batch)
                )
                return own + hooks.extra_loss(iteration) if hooks.extra_loss else own

        drawn = secure_rng.poisson_sample(len(budget.records.groups), budget.spend.rate).numpy()
        if self.ranks:
            drawn = drawn[drawn % self.ranks.size == self.ranks.rank]
        may_mix_rows = bool(hooks.loss or hooks.extra_loss)
        device, parameters = self.compute.device, self.replica.parameters
        versions = {name: parameter._version for name, parameter in parameters.items()}
        with restoring_global_state(), torch.random.fork_rng([device] * (device.type == "cuda")):
            # Under a known seed, one record more would shift the others' dropout masks.
            seed_globals(secrets.randbits(63), device)
            self.passes.add(sums, budget.records, drawn, loss, budget.clip, apart=may_mix_rows)
        for name, version in versions.items():
            if parameters[name]._version != version:
                raise record_privacy_error(
                    f"reading a row changes the parameter {name!r} without noise, as an "
                    'embedding\'s max_norm does. Remove that, or set privacy.unit = "site".'
                )


def _refuse_batch_norm(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm):
            raise record_privacy_error(
                f"the model cannot have batch norm ({name!r}), which mixes the records of a "
                f"batch. {INSTEAD_OF_BATCH_NORM}"
            )


def record_privacy_error(reason: str) -> CellError:
    """Return the error for an action that record-level privacy cannot protect.

    It quotes no data, so a real site may pass it on whole.
    """
    message = f'With privacy.unit = "record", {reason}'
    return CellError(message, redacted=message)
