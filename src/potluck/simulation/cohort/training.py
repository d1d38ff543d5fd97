"""The training loop of `engine.local`, for many sites in lockstep."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, Self

import torch
from torch import Tensor

from potluck.core.weights import Weights
from potluck.engine.local import Trainer
from potluck.simulation.cohort.descent import Descent
from potluck.simulation.cohort.ensemble import Ensemble
from potluck.simulation.cohort.tracing import Trace
from potluck.tasks.contract import Batch, Examples
from potluck.tasks.custom import DatasetExamples
from potluck.tasks.objective import TensorExamples


@dataclass(frozen=True)
class Lesson:
    """What one site trains on in one round."""

    inputs: Tensor
    targets: Tensor
    """Both hold one batch after another."""
    lengths: list[int]
    """The rows in each batch."""
    weight: float
    seed: int
    """Of the site's generator."""

    @classmethod
    def of(cls, examples: Examples, order: list[Tensor], weight: float, seed: int) -> Self:
        lengths = [indices.shape[0] for indices in order]
        if type(examples) in (TensorExamples, DatasetExamples):  # these keep the order asked for
            rows = examples.batch(torch.cat(order))
            return cls(rows.inputs, rows.targets, lengths, weight, seed)
        inputs, targets = zip(
            *((b.inputs, b.targets) for b in map(examples.batch, order)), strict=True
        )
        return cls(torch.cat(inputs), torch.cat(targets), lengths, weight, seed)


@dataclass(frozen=True)
class Lockstep:
    trainer: Trainer
    trace: Trace
    pull: float

    def fit(
        self, weights: Weights, lessons: Sequence[Lesson], round: int
    ) -> tuple[Weights, list[float]]:
        """The weighted sum of the sites' changes, and each site's mean loss."""
        device = self.trainer.compute.device
        ranking = sorted(range(len(lessons)), key=lambda site: -len(lessons[site].lengths))
        ranked = [lessons[site] for site in ranking]
        start = weights.to(device)
        like = next(iter(start.parameters.values()))
        seeds = [lesson.seed for lesson in ranked]
        ensemble = Ensemble(self.trace, start, self._descent(ranked, round, like), seeds)
        width = max(max(lesson.lengths) for lesson in ranked)
        inputs = _by_step([lesson.inputs.split(lesson.lengths) for lesson in ranked])
        targets = _by_step([lesson.targets.split(lesson.lengths) for lesson in ranked])
        losses = like.new_zeros(len(ranked))
        for step, lengths in enumerate(_by_step([lesson.lengths for lesson in ranked])):
            outputs = ensemble.forward(step, _join(inputs[step], width).to(device), lengths)
            own = self._losses(outputs, _join(targets[step], width).to(device), lengths)
            ensemble.descend(own.sum())
            losses[: len(lengths)] += own.detach() * like.new_tensor(lengths)
        changes = ensemble.total_change(like.new_tensor([lesson.weight for lesson in ranked]))
        total = Weights(changes).to("cpu") | weights.buffers.zeros()
        sums = dict(zip(ranking, losses.tolist(), strict=True))
        means = [sums[site] / sum(lesson.lengths) for site, lesson in enumerate(lessons)]
        return Weights({name: total[name] for name in weights}, weights.buffer_names), means

    def _descent(self, lessons: Sequence[Lesson], round: int, like: Tensor) -> Descent:
        local, rounds = self.trainer.settings, self.trainer.rounds
        counts = [len(lesson.lengths) for lesson in lessons]
        schedules = {
            n: [local.lr * local.rate((round - 1) * n + step, rounds * n) for step in range(n)]
            for n in set(counts)
        }
        rates = [like.new_tensor(rate) for rate in _by_step([schedules[n] for n in counts])]
        return Descent(rates, local.momentum, local.weight_decay, self.pull)

    def _losses(self, outputs: Tensor, targets: Tensor, lengths: Sequence[int]) -> Tensor:
        """The task's own loss on each site's real rows, so the padding gets no gradient."""
        outputs, targets = (rows.unflatten(0, (len(lengths), -1)) for rows in (outputs, targets))
        loss = torch.vmap(self._loss)
        if min(lengths) == outputs.shape[1]:
            return loss(outputs, targets)  # type: ignore[no-any-return]
        alike = defaultdict(list)
        for site, length in enumerate(lengths):
            alike[length].append(site)
        losses = outputs.new_zeros(len(lengths))
        for length, sites in alike.items():
            losses[sites] = loss(outputs[sites, :length], targets[sites, :length]).to(losses)
        return losses

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        done: Any = lambda inputs: inputs  # noqa: E731
        return self.trainer.objective.loss(done, Batch(outputs, targets, len(outputs))).reshape(())


def _by_step(by_site: Sequence[Sequence[Any]]) -> list[list[Any]]:
    return [[item for item in step if item is not None] for step in zip_longest(*by_site)]


def _join(batches: list[Tensor], width: int) -> Tensor:
    """Short batches repeat their rows, since made-up ones might not give finite numbers."""
    return torch.cat([b if b.shape[0] == width else b[_cycle(b.shape[0], width)] for b in batches])


@lru_cache(maxsize=1024)
def _cycle(length: int, width: int) -> Tensor:
    return torch.arange(width) % length
