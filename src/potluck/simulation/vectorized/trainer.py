"""The training loop of `potluck.training`, for many sites at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from potluck.core.weights import Weights
from potluck.simulation.vectorized.batches import SiteBatches, stacked_batches
from potluck.simulation.vectorized.losses import site_losses
from potluck.simulation.vectorized.model import VectorizedModel
from potluck.simulation.vectorized.sgd import BatchedSgd
from potluck.simulation.vectorized.tracing import ModelTrace
from potluck.training.trainer import Trainer


@dataclass(frozen=True)
class VectorizedTrainer:
    """A trainer that takes each SGD step at several sites at once."""

    trainer: Trainer
    """The ordinary trainer, whose settings, objective and device this one follows."""
    trace: ModelTrace
    proximal_mu: float
    """FedProx's mu, or 0."""

    def fit(
        self, weights: Weights, sites: Sequence[SiteBatches], round: int
    ) -> tuple[Weights, list[float]]:
        """Train every site. Return the weighted sum of their changes, and each one's mean loss."""
        # Sites with more steps come first, so those that still train are always the first few.
        ranking = sorted(range(len(sites)), key=lambda index: -len(sites[index].lengths))
        ranked = [sites[index] for index in ranking]
        start = weights.to(self.trainer.compute.device)
        like = next(iter(start.parameters.values()))  # new tensors take its type and device
        seeds = [site.seed for site in ranked]
        model = VectorizedModel(self.trace, start, self._make_sgd(ranked, round, like), seeds)
        loss_sums = dict(zip(ranking, self._train(model, ranked, like), strict=True))
        changes = model.total_change(like.new_tensor([site.weight for site in ranked]))
        total = Weights(changes).to("cpu") | weights.buffers.zeros()
        losses = [loss_sums[index] / len(site.order) for index, site in enumerate(sites)]
        return Weights({name: total[name] for name in weights}, weights.buffer_names), losses

    def _train(
        self, model: VectorizedModel, sites: Sequence[SiteBatches], like: Tensor
    ) -> list[float]:
        """Take all SGD steps of the round, and return each site's loss, summed over its rows.

        `like` is a tensor with the type and the device to compute with.
        """
        loss_sums = like.new_zeros(len(sites))
        for step, (batch, lengths) in enumerate(stacked_batches(sites)):
            batch, by_site = batch.to(like.device), (len(lengths), -1)
            outputs = model.forward(step, batch.inputs, lengths).unflatten(0, by_site)
            targets = batch.targets.unflatten(0, by_site)
            losses = site_losses(self.trainer.objective, outputs, targets, lengths)
            model.take_step(losses.sum())
            loss_sums[: len(lengths)].addcmul_(losses.detach(), like.new_tensor(lengths))
        return loss_sums.tolist()

    def _make_sgd(self, sites: Sequence[SiteBatches], round: int, like: Tensor) -> BatchedSgd:
        """Return the round's SGD settings. A site's schedule depends on its number of steps."""
        local, rounds = self.trainer.settings, self.trainer.rounds
        counts = [len(site.lengths) for site in sites]
        schedules = {
            n: [local.lr * local.rate((round - 1) * n + step, rounds * n) for step in range(n)]
            for n in set(counts)
        }
        rates = [[schedules[n][step] for n in counts if step < n] for step in range(counts[0])]
        tensors = list(map(like.new_tensor, rates))
        return BatchedSgd(tensors, local.momentum, local.weight_decay, self.proximal_mu, local.clip)
