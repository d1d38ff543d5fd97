"""The learner of a PyTorch network, which is made from a task's objective."""

from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from potluck.core.errors import InputError
from potluck.core.reducers import Sum
from potluck.core.seeds import derive_seed
from potluck.core.weights import Weights
from potluck.data.examples import Batch, Examples, prefetch
from potluck.data.groups import RowGroups
from potluck.data.people import join_by_person
from potluck.data.rows import Rows
from potluck.data.sites import COMMON_TEST, SiteData, prepare_each
from potluck.tasks.base import Objective, Task
from potluck.tasks.grouped import objective_for_group
from potluck.tasks.learner import Learner, Observer, Tally
from potluck.training.callbacks import TrainingCallback
from potluck.training.devices import CPU, Compute, Precision, find_device, restoring_global_state
from potluck.training.fusion import fuse_convolutions
from potluck.training.memory_layouts import use_channels_last
from potluck.training.private_parts import mark_private_parts
from potluck.training.ranks import Ranks
from potluck.training.replica import Replica
from potluck.training.settings import LocalSettings
from potluck.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How a network is trained and evaluated. The defaults suit a model that only predicts."""

    seed: int = 0
    rounds: int = 1
    local: LocalSettings = field(default_factory=LocalSettings)
    device: str = "auto"
    precision: Precision = "fp32"
    private_parts: Sequence[str] = ()
    evaluation_batch_size: int = 256
    keeps_rows: bool = False
    """Whether the rows stay in memory beside the examples, for steps that may read them."""
    subgroup_columns: Sequence[str] = ()
    """The columns in `evaluate.by`, which stay in memory beside the examples."""
    expects_adapters: bool = False
    """Whether the recipe asks the user's own task for LoRA, which that task might ignore."""
    trainer_type: type[Trainer] = Trainer
    ranks: Ranks | None = None
    callback: TrainingCallback = field(default_factory=TrainingCallback)


@dataclass(frozen=True)
class SiteEncoder:
    """A function that turns a site's rows into a network's examples."""

    objective: Objective
    records_of: Task | None = None
    """The task that says which rows make one record, if training has to know that."""
    keeps_rows: bool = False
    subgroup_columns: Sequence[str] = ()

    def __call__(self, data: SiteData) -> SiteData:
        if data.is_prepared:
            return data
        objective, rows = self.objective, data.rows
        unencoded = [split for split in rows if split not in data.examples]
        examples = data.examples | {split: objective.encode(rows[split]) for split in unencoded}
        training = [examples["train"]] if "train" in examples else []
        for split in set(unencoded) - {"train"}:
            examples[split] = objective.attach_reference_examples(examples[split], training)
        if len(data.training_splits) > 1:  # joined as examples, since two files' ids may collide
            parts = [examples[split] for split in data.training_splits]
            examples["train"] = objective.concatenate_examples(parts)
        if self.records_of and "train" in unencoded:
            leaders = join_by_person(self.records_of.leaders(rows["train"]), rows["train"])
            data = replace(data, records=RowGroups.of(leaders[objective.origins(rows["train"])]))
        example_rows = {
            split: own.only(self.subgroup_columns).take(objective.origins(own))
            for split, own in rows.items()
            if own.people is not None or self.subgroup_columns
        }
        data = replace(data, example_rows=example_rows)
        return data.with_examples(examples, keep_rows=self.keeps_rows)


class TorchLearner(Learner):
    """A PyTorch network as the engine sees it. Only a site builds its `trainer`."""

    def __init__(
        self, objective: Objective, config: TrainingConfig, tasks: Mapping[str | None, Task]
    ) -> None:
        """Make the learner for an objective.

        `tasks` maps None to the objective's own task, and each group's name to that group's task.
        """
        self.objective = objective
        self._config = config
        self._tasks = tasks

    def for_group(self, group: str | None) -> "TorchLearner":
        if group is None:
            return self
        objective = objective_for_group(self.objective, group)
        return TorchLearner(objective, self._config, {None: self._tasks[group]})

    @property
    def has_global_model(self) -> bool:
        return self.objective.has_global_model and not self._config.private_parts

    # At the coordinator, which keeps no network in memory

    def build_replica(self) -> Replica:
        """Build the network on the CPU, as every site starts with it."""
        return Replica(self.objective, self._config.seed)

    def initial_weights(self) -> Weights:
        return self.build_replica().read()

    def initial_shared_weights(self) -> Weights:
        replica = self.build_replica()
        mark_private_parts(replica, self.objective, self._config.private_parts)
        return replica.read().without(replica.private)

    def new_weights(self, name: str) -> Weights:
        """Return the shared weights of a new network, which is seeded by `name` and the run."""
        with restoring_global_state():
            replica = self._new_replica(derive_seed(self._config.seed, "new model", name))
        mark_private_parts(replica, self.objective, self._config.private_parts)
        return replica.read().without(replica.private)

    def _new_replica(self, seed: int) -> Replica:
        return Replica(self.objective, seed)

    def metrics(self, tally: Tally) -> dict[str, float]:
        return self.objective.metrics(tally)

    def describe(self) -> dict[str, str]:
        return self.objective.describe()

    def warnings(self) -> list[str]:
        return self.objective.warnings()

    def warnings_from_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        return self.objective.warnings_from_metrics(metrics)

    # At a site

    @cached_property
    def trainer(self) -> Trainer:
        """The training loop, with the one network that serves every site of this process."""
        config, objective = self._config, self.objective
        compute = Compute.choose(config.device, config.precision, objective.gains_from_bf16)
        if config.ranks:
            config.ranks.check_device(compute.device)
            objective.is_first_rank = config.ranks.rank == 0
        replica = Replica(objective, config.seed, compute.device)
        if config.expects_adapters and all(p.requires_grad for p in replica.model.parameters()):
            raise InputError(
                "model.lora is set, but your task's network trains all its weights. Have the "
                "objective add the adapters and freeze the rest, or remove model.lora."
            )
        trainer = config.trainer_type(
            objective, replica, compute, config.local, config.rounds, config.ranks
        )
        trainer.callback = config.callback
        mark_private_parts(replica, objective, config.private_parts)
        return trainer

    @property
    def initial_private_weights(self) -> Weights:
        return self.trainer.replica.private

    def prepare_sites(
        self, sites: Mapping[str, SiteData], unseen: Collection[str]
    ) -> Mapping[str, SiteData]:
        trainer = self.trainer  # first, since an objective may rely on `build` before `encode`
        records_of = self._tasks[None] if trainer.needs_records else None
        config = self._config
        encoder = SiteEncoder(
            self.objective, records_of, config.keeps_rows, config.subgroup_columns
        )
        sites = prepare_each(sites, encoder)
        if COMMON_TEST in sites:
            self._give_common_test_references(cast(MutableMapping[str, SiteData], sites), unseen)
        self._try_network(sites)
        return sites

    def _try_network(self, sites: Mapping[str, SiteData]) -> None:
        """Run the network on a small batch, to find how its convolutions run fastest."""
        trainer = self.trainer
        if trainer.fused_layers:  # they would hide a `view` that fails on channels-last
            return
        examples = max(next(iter(sites.values())).examples.values(), key=len)
        probe = examples.batch(torch.arange(min(2, len(examples)))).to(trainer.compute.device)
        model = trainer.replica.model
        use_channels_last(model, lambda: self.objective.loss(model, probe))
        if self._may_fuse():
            trainer.fused_layers = fuse_convolutions(model, lambda m: self.objective.loss(m, probe))

    def _may_fuse(self) -> bool:
        # Record privacy clips gradients by each convolution's full-size output.
        return self.trainer.compute == Compute(CPU, half=None) and not self.trainer.needs_records

    def _give_common_test_references(
        self, sites: MutableMapping[str, SiteData], unseen: Collection[str]
    ) -> None:
        """Attach all sites' training examples to a simulation's common test rows, as references.

        Some metrics compare test rows with the site's own training rows, but the common test rows
        belong to no site. The `unseen` sites are left out.
        """
        common, splits = sites[COMMON_TEST], {}
        for split, examples in common.examples.items():
            seen = (sites[name] for name in sites if name not in unseen)
            training = (data.examples["train"] for data in seen if "train" in data.splits)
            splits[split] = self.objective.attach_reference_examples(examples, training)
        sites[COMMON_TEST] = replace(common, splits=splits)

    def network_with(self, weights: Weights) -> nn.Module:
        """Return the site's network with these weights, in evaluation mode."""
        self.trainer.replica.write(weights)
        model = self.trainer.replica.model
        return model.eval() if model.training else model

    def tally(self, weights: Weights, examples: Examples, observe: Observer | None) -> Tally:
        """Evaluate the network. Under torchrun each rank takes a shard of the examples."""
        model, ranks = self.network_with(weights), self._config.ranks
        indices = torch.arange(len(examples))
        if not ranks:
            return self._tally(model, examples, indices, observe)
        indices = indices.tensor_split(ranks.size)[ranks.rank]
        pairs: list[list[Any]] = []

        def keep_pair(*pair: Any) -> None:
            pairs.append([_as_message(values) for values in pair])

        tally: Tally = {}
        if len(indices):
            tally = self._tally(model, examples, indices, keep_pair if observe else None)
        tallies, pairs_by_rank = zip(*ranks.gather([tally, pairs]), strict=True)
        if observe:
            for pair in (pair for own in pairs_by_rank for pair in own):
                observe(*map(_from_message, pair))
        return reduce(Sum().merge, tallies, {})

    def _tally(
        self, model: nn.Module, examples: Examples, indices: Tensor, observe: Observer | None
    ) -> Tally:
        trainer = self.trainer

        def batches() -> Iterator[Batch]:
            order = indices.split(self._config.evaluation_batch_size)
            prefetch(examples, order)
            for part in order:
                trainer.callback.check()
                yield examples.batch(part).to(trainer.compute.device)

        with torch.no_grad(), trainer.compute.autocast():
            return self.objective.tally(model, batches(), observe)

    # In a model's folder

    def save(self, weights: Weights, folder: Path) -> None:
        """Save the network. Tensors that `weights` lacks keep their initial values."""
        self.model_saver()(weights, folder)

    def model_saver(self) -> Callable[[Weights, Path], None]:
        return partial(self._save_through, self.build_replica())

    def _save_through(self, replica: Replica, weights: Weights, folder: Path) -> None:
        replica.write(weights if len(weights) == len(replica.names) else replica.read() | weights)
        self.objective.save(replica.model, folder)

    def load(self, folder: Path) -> nn.Module:
        return self.objective.load(folder).eval()

    def predict(self, model: nn.Module, rows: Rows) -> pa.Table:
        device = find_device(self._config.device)
        model = self.objective.place_network_on_device(model, device)
        with torch.no_grad():
            return self.objective.predict(model, rows, device)

    def verbatim_input_columns(self) -> list[str]:
        return self.objective.verbatim_input_columns()


def require_network(learner: Learner, purpose: str = "This") -> TorchLearner:
    """Return the learner, or raise if it does not train a PyTorch network.

    `purpose` names the feature that needs a network, for the error message.
    """
    if not isinstance(learner, TorchLearner):
        raise InputError(f"{purpose} needs a PyTorch network, and this task trains none.")
    return learner


def _as_message(values: Any) -> Any:
    return values if isinstance(values, list) else torch.tensor(np.asarray(values))


def _from_message(values: Any) -> Any:
    return values if isinstance(values, list) else values.numpy()
