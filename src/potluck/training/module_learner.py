"""The learners of the user's own modules, which try each site's data before any training."""

import math
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from potluck.core import messages
from potluck.core.errors import CellError, InputError
from potluck.core.run_warnings import warn
from potluck.core.setup import Agreement
from potluck.core.strategy import Fit, Site
from potluck.core.weights import Weights
from potluck.data.examples import Batch, Examples
from potluck.data.sites import SiteData
from potluck.data.torch_examples import DatasetExamples, NamedBatch
from potluck.tasks.base import Task
from potluck.tasks.learner import SITE_MEANS, Learner, Observer, Tally
from potluck.tasks.module_task import ONE_SITE, SiteObjectives
from potluck.tasks.torch_datasets import DatasetObjective
from potluck.training.learner import TorchLearner, TrainingConfig
from potluck.training.own_loop import LoopContext, OwnLoopTrainer, as_number, call_loop
from potluck.training.replica import Replica
from potluck.training.trainer import FitConfig, FitHooks, Trainer

MAX_TRIAL_SITES = 50
TRIAL_ROWS = 4


def make_module_learner(
    objective: DatasetObjective | SiteObjectives,
    config: TrainingConfig,
    task: Task,
    agreed: Agreement,
) -> TorchLearner:
    """Return the learner of the user's module, or of their module for each site."""
    if isinstance(objective, SiteObjectives):
        return SiteModelsLearner(objective, config, task)
    return ModuleLearner(objective, config, task, is_only_site=ONE_SITE in agreed)


class ModuleLearner(TorchLearner):
    """The learner of the user's own module. It runs their own loops, if they gave any."""

    objective: DatasetObjective
    _site: Site

    def __init__(
        self,
        objective: DatasetObjective,
        config: TrainingConfig,
        task: Task,
        is_only_site: bool = False,
    ) -> None:
        if config.ranks and (objective.train or objective.evaluate):
            raise InputError("torchrun divides Potluck's batches, so it cannot run your own loop.")
        if objective.train:
            config = replace(config, trainer_type=OwnLoopTrainer, precision="fp32")
        elif config.trainer_type is Trainer and not config.ranks:
            config = replace(config, trainer_type=LoaderTrainer)
        super().__init__(objective, config, {None: task})
        self._is_only_site = is_only_site

    def begin_step(self, site: Site) -> None:
        """Note the site whose step is starting, for the context of the user's loops."""
        self._site = site
        if isinstance(trainer := self.trainer, OwnLoopTrainer):
            trainer.site, trainer.is_only_site = site, self._is_only_site

    def _new_replica(self, seed: int) -> Replica:
        replica = super()._new_replica(seed)
        if isinstance(self.objective.source, nn.Module):  # so far it is a copy
            for layer in reversed(list(replica.model.modules())):
                reset = getattr(
                    layer, "reset_parameters", getattr(layer, "_reset_parameters", None)
                )
                if reset and all(parameter.requires_grad for parameter in layer.parameters()):
                    reset()
        return replica

    # Evaluation

    def tally(self, weights: Weights, examples: Examples, observe: Observer | None) -> Tally:
        if not self.objective.evaluate:
            return super().tally(weights, examples, observe)
        context = LoopContext(self._site, self._config.rounds)
        with torch.no_grad():
            result = call_loop(
                self.objective.evaluate, self.network_with(weights), examples, context
            )
        sums = {name: value * len(examples) for name, value in _as_metrics(result).items()}
        # The function may have moved the model, as Lightning does.
        self.trainer.replica.model.to(self.trainer.compute.device)
        tally = {"weight": len(examples)}
        if "loss" not in sums or observe:
            advice = ' Or have your evaluate function return a "loss".' * ("loss" not in sums)
            with _explaining_failure(f"site {context.site!r}", advice):
                tally = super().tally(weights, examples, observe)
        return tally | {SITE_MEANS: sums}

    def metrics(self, tally: Tally) -> dict[str, float]:
        built_in = super().metrics(tally) if "loss" in tally else {}
        means = {name: sum / tally["weight"] for name, sum in tally.get(SITE_MEANS, {}).items()}
        return built_in | means

    def has_non_finite(self, examples: Examples) -> bool:
        """Return whether any example holds a NaN or an infinity."""
        for index in torch.arange(len(examples)).split(1):
            with suppress(InputError):  # only the user's own loop may know how to read the items
                batch = examples.batch(index)
                if not messages.is_finite([batch.inputs, batch.targets]):
                    return True
        return False

    # The trial

    def _try_network(self, sites: Mapping[str, SiteData]) -> None:
        """Run the network and its loss on a few rows of each split that Potluck's loops read."""
        for site, data in islice(sites.items(), MAX_TRIAL_SITES):
            for split, examples in data.examples.items():
                own_loop = self.objective.train if split == "train" else self.objective.evaluate
                if not own_loop:
                    self._try_split(examples, f"the {split} data of site {site!r}")
        if not self.objective.train:  # another memory layout would change a loop's last bits
            super()._try_network(sites)

    def _may_fuse(self) -> bool:
        # The user's function gets the network itself, and may save, script or hook it.
        return super()._may_fuse() and not self.objective.evaluate

    def _try_split(self, examples: Examples, where: str) -> None:
        if isinstance(examples, DatasetExamples) and examples.has_own_sampler:
            raise InputError(
                f"Potluck draws its own batches, so it would ignore the sampler of {where}. "
                "Give the dataset itself, or use the loader in a loop of your own."
            )
        trainer, advice = self.trainer, ""
        if self.objective.train:
            advice = " Potluck scores the model itself unless you give evaluate=function."
        with _explaining_failure(where, advice), torch.no_grad(), trainer.compute.autocast():
            batch = examples.batch(torch.arange(min(TRIAL_ROWS, len(examples))))
            self.objective.loss(trainer.replica.model.eval(), batch.to(trainer.compute.device))
        if isinstance(batch, NamedBatch):
            self._warn_of_unused_entries(batch)

    def _warn_of_unused_entries(self, batch: NamedBatch) -> None:
        arguments = self.objective.forward_arguments(self.trainer.replica.model)
        positional, named = arguments.for_entries(batch.inputs)
        tensors = {key for key, value in batch.inputs.items() if isinstance(value, Tensor)}
        if not positional and (unused := tensors - named.keys()):
            names = ", ".join(map(repr, sorted(unused)))
            warn(f"The model's forward takes no {names}, so it is not given that entry.")


@contextmanager
def _explaining_failure(where: str, advice: str) -> Iterator[None]:
    """Turn a failure of the user's model or data into an `InputError`. `where` names the data."""
    start = f"The model cannot be run on {where}"
    try:
        yield
    except InputError as error:
        raise InputError(f"{start}. {error}{advice}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not {"torch", "potluck"} & set(Path(f.filename).parts)][1:]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        kind = f"{start}: {type(error).__name__}{place}"
        raise CellError(f"{kind}: {error}.{advice}", f"{kind}.{advice}") from error


def _as_metrics(result: Any) -> dict[str, float]:
    """Return what the user's evaluation function returned as metrics by name."""
    if isinstance(result, list) and len(result) == 1:  # as Lightning returns them
        result = result[0]
    if isinstance(result, float | int) or hasattr(result, "item"):
        result = {"score": result}
    if not (isinstance(result, Mapping) and result):
        raise InputError(
            f"Your evaluate function returned a {type(result).__name__}. It should return a dict "
            'of numbers, such as {"loss": 0.3, "accuracy": 0.9}.'
        )
    metrics = {str(k): as_number(v, f"The metric {k!r} of evaluate") for k, v in result.items()}
    if undefined := [k for k, value in metrics.items() if k != "loss" and not math.isfinite(value)]:
        raise InputError(
            f"Your evaluate function returned {metrics[undefined[0]]} for {undefined[0]!r}, which "
            "cannot be averaged over the sites."
        )
    return metrics


class LoaderTrainer(Trainer):
    """Potluck's training loop, which lets the workers of a user's DataLoader load the batches."""

    _loaded: Iterator[Batch] | None = None

    def fit(
        self,
        weights: Weights,
        examples: Examples,
        order: Sequence[Tensor],
        round: int,
        hooks: FitHooks,
        config: FitConfig | None = None,
    ) -> Fit:
        loader = examples.loader if isinstance(examples, DatasetExamples) else None
        if isinstance(examples, DatasetExamples) and loader is not None and loader.num_workers:
            first = config.first_step * config.settings.accumulate if config else 0
            self._loaded = examples.batches_from_workers(order[first:])
        try:
            return super().fit(weights, examples, order, round, hooks, config)
        finally:
            self._loaded = None

    def _micro_batches(self, examples: Examples, batches: list[Tensor]) -> list[Batch]:
        if self._loaded is None:
            return super()._micro_batches(examples, batches)
        return [batch.to(self.compute.device) for batch in islice(self._loaded, len(batches))]


class _PrivateModuleLearner(ModuleLearner):
    """The learner of one site's own architecture, all of whose tensors stay at that site."""

    @cached_property
    def initial_private_weights(self) -> Weights:
        return self.build_replica().read()


class SiteModelsLearner(TorchLearner):
    """The learner of sites with different architectures, which therefore share no weights."""

    def __init__(self, objectives: SiteObjectives, config: TrainingConfig, task: Task) -> None:
        if config.private_parts:
            raise InputError("Each site's whole model is private already. Remove personal.private.")
        super().__init__(objectives, config, {None: task})
        self._by_site = {
            site: _PrivateModuleLearner(objective, config, task)
            for site, objective in objectives.by_site.items()
        }
        self._first = next(iter(self._by_site.values()))

    def for_site_model(self, site: str | None) -> Learner:
        return self if site is None else self._by_site[site]

    @property
    def has_global_model(self) -> bool:
        return False

    @cached_property
    def trainer(self) -> Trainer:
        """The training loop of one site, by which the run's threads and workers are chosen."""
        trainer = self._first.trainer
        trainer.replica.private = self._first.initial_private_weights
        return trainer

    def initial_shared_weights(self) -> Weights:
        return Weights({})

    def metrics(self, tally: Tally) -> dict[str, float]:
        return self._first.metrics(tally)

    def prepare_sites(
        self, sites: Mapping[str, SiteData], unseen: Collection[str]
    ) -> Mapping[str, SiteData]:
        return {
            site: self._by_site[site].prepare_sites({site: data}, unseen)[site]
            for site, data in sites.items()
        }

    def model_saver(self) -> Callable[[Weights, Path], None]:
        return Learner().save

    def load(self, folder: Path) -> nn.Module:
        return nn.ModuleDict()
