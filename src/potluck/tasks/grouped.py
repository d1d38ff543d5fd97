"""Train a different task in each group of sites.

All sites share the model's encoder, and each site keeps the rest of its model to itself.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from potluck.core.errors import InputError, RunError
from potluck.core.setup import Agreement
from potluck.core.steps import Federation
from potluck.data.examples import Batch, Examples
from potluck.data.rows import Rows
from potluck.models.huggingface.loading import quiet_transformers
from potluck.models.huggingface.shared_encoder import SharedEncoderModel, model_fingerprints
from potluck.models.settings import BASE_PIN_KEY, ModelSettings
from potluck.tasks.base import Objective, Task, TaskTraits
from potluck.tasks.learner import Observer, Tally
from potluck.tasks.text.objective import TextObjective

ModelExtension = Callable[[SharedEncoderModel], None]
"""A function that adds a strategy's own layers to a site's model."""

BASE_MODEL_KEY = "(base)"
"""The key under which the result of `agree` holds digests of the coordinator's base model.

The base model is the pretrained model that every group starts from.
"""

_README = """\
# An encoder trained with Potluck

The sites of a federation shared it, and kept their heads and decoders. Any head or decoder in this
folder is as they started with it. For a whole model, use `potluck export RUN DIR --site NAME`.
"""


class GroupedTask(Task):
    """The task of a recipe with `[groups]`, which holds each group's own task."""

    kind: str = "grouped"
    tasks: dict[str, Task]
    equip: ModelExtension | None = None
    """A function that adds a strategy's own layers to each site's model."""

    def defaults(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults of the most demanding task: the one with the smallest batch size."""
        by_group = (task.defaults(model) for task in self.tasks.values())
        return min(by_group, key=lambda defaults: defaults["local"]["batch_size"])

    def task_traits(self) -> TaskTraits:
        by_group = (task.task_traits().external_addresses for task in self.tasks.values())
        return TaskTraits(
            external_addresses=[address for addresses in by_group for address in addresses]
        )

    def agree(self, fed: Federation) -> Agreement:
        """Run each group's `Task.agree` on that group's sites, and return the results by group."""
        agreed = {}
        for group, task in self.tasks.items():
            with errors_in_group(group):
                agreed[group] = task.agree(_group_federation(fed, group))
        return agreed

    def with_base(self, agreed: Agreement, model: ModelSettings, root: Path) -> Agreement:
        """Return `agreed` with digests of the pretrained model added.

        Each site checks its own copy of that model against them.
        """
        return agreed | {
            BASE_MODEL_KEY: model_fingerprints(self.objective(agreed, model, root).own.pretrained)
        }

    def objective(
        self, agreed: Agreement, model: ModelSettings, root: Path
    ) -> "AllGroupsObjective":
        members = {}
        for group in (group for group in self.tasks if group in agreed):
            with errors_in_group(group):
                objective: Any = self.tasks[group].objective(agreed[group], model, root)
            members[group] = GroupObjective(group, objective, self.equip)
        all_groups = AllGroupsObjective(members)
        if BASE_MODEL_KEY in agreed:
            _require_same_base(
                model.name, model_fingerprints(all_groups.own.pretrained), agreed[BASE_MODEL_KEY]
            )
        return all_groups


def group_agreement(agreed: Agreement, group: str) -> Agreement:
    """Return the part of `GroupedTask.agree`'s result that the sites of one group need."""
    return {key: agreed[key] for key in (group, BASE_MODEL_KEY, BASE_PIN_KEY) if key in agreed}


def _require_same_base(name: str, ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    """Refuse a site whose copy of the pretrained model differs from the coordinator's."""
    for part, words in (("shapes", "other shapes"), ("tokenizer", "another tokenizer")):
        if ours[part] != theirs[part]:
            raise RunError(
                f"Its copy of {name} has {words} than the coordinator's, so they cannot share an "
                f"encoder. Register the same files with `potluck site add --model {name}=FOLDER`."
            )


@contextmanager
def errors_in_group(group: str) -> Iterator[None]:
    """Start the message of any `InputError` that is raised inside with the group's name."""
    try:
        yield
    except InputError as error:
        error.args = (f"In groups.{group}: {error}",)
        raise


def _group_federation(fed: Any, group: str) -> Any:
    """Return a view of the federation that has only one group's sites."""
    view = copy(fed)
    view.sites = [site for site in fed.sites if fed.groups[site] == group]
    view.sizes = {site: fed.sizes[site] for site in view.sites if site in fed.sizes}
    view.call = fed.call  # the original's method, so that all groups' calls share one numbering
    return view


class GroupObjective(Objective):
    """The objective of one group of sites, on a model whose encoder all groups share.

    `own` is the objective of the group's task. `equip` adds any layers that the strategy needs.
    """

    def __init__(self, group: str, own: TextObjective, equip: ModelExtension | None) -> None:
        self.group = group
        self.own = own
        self._equip = equip

    @property
    def gains_from_bf16(self) -> bool:
        return self.own.gains_from_bf16

    def build(self) -> SharedEncoderModel:
        with errors_in_group(self.group):
            model = SharedEncoderModel(self.own.pretrained, self.own.build())
        if self._equip:
            # Reseed, so that the new layers are the same however many numbers the head drew.
            torch.default_generator.manual_seed(torch.initial_seed())
            self._equip(model)
        return model

    def private(self, model: Any) -> list[str]:
        parts: list[str] = model.private_parts()
        return parts

    def place_network_on_device(self, model: Any, device: torch.device) -> Any:
        self.own.place_network_on_device(model.task, device)
        return model.to(device)

    def prepare_for_precision(self, model: Any, half: torch.dtype | None) -> None:
        self.own.is_first_rank = self.is_first_rank
        self.own.prepare_for_precision(model, half)

    def check_training_memory(self, model: Any, examples: Examples, batch_size: int) -> float:
        return self.own.check_training_memory(model.task, examples, batch_size)

    def encode(self, rows: Rows) -> Examples:
        with errors_in_group(self.group):
            return self.own.encode(rows)

    def concatenate_examples(self, parts: Sequence[Examples]) -> Examples:
        return self.own.concatenate_examples(parts)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return self.own.loss(model.task, batch)

    def tally(self, model: Any, batches: Iterable[Batch], observe: Observer | None) -> Tally:
        """Return the tally under the group's name, so that a sum over sites keeps groups apart."""
        return {self.group: self.own.tally(model.task, batches, observe)}

    def metrics(self, tally: Tally) -> dict[str, float]:
        return self.own.metrics(tally[self.group])

    def save(self, model: Any, folder: Path) -> None:
        self.own.save(model.task, folder)


class AllGroupsObjective(GroupObjective):
    """The objective of all groups, as the coordinator sees them. Its model is the first group's."""

    def __init__(self, members: Mapping[str, GroupObjective]) -> None:
        first = next(iter(members.values()))
        super().__init__(first.group, first.own, first._equip)
        self.members = members

    def metrics(self, tally: Tally) -> dict[str, float]:
        measured = (group for group in self.members if group in tally)
        return combine_group_metrics(
            {group: self.members[group].metrics(tally) for group in measured}
        )

    def save(self, model: Any, folder: Path) -> None:
        """Write the shared encoder to a folder.

        If transformers cannot load the encoder alone, the whole model of the first group's task is
        written instead.
        """
        saved = model.encoder if self._encoder_loads_alone else model.task
        self.own.pretrained.save(saved, folder)
        if (folder / "config.json").exists():
            _without_labels(saved.config).save_pretrained(folder)
        (folder / "README.md").write_text(_README, encoding="utf-8")

    def load(self, folder: Path) -> Any:
        """Read the shared encoder."""
        if not self._encoder_loads_alone:
            return SharedEncoderModel(self.own.pretrained, self.own.load(folder)).encoder
        with quiet_transformers() as transformers:
            return transformers.AutoModel.from_pretrained(folder, use_safetensors=True)

    @property
    def _encoder_loads_alone(self) -> bool:
        """Whether transformers can load the encoder without a task's model around it."""
        pretrained = self.own.pretrained
        return not (pretrained.config.is_encoder_decoder or pretrained.settings.lora)

    def warnings(self) -> list[str]:
        members = self.members.items()
        return [f"In groups.{name}: {text}" for name, m in members for text in m.own.warnings()]


def objective_for_group(objective: Objective, group: str | None) -> Objective:
    """Return the objective of one of the recipe's groups, or `objective` itself if it has none."""
    if group is not None and isinstance(objective, AllGroupsObjective):
        return objective.members[group]
    return objective


def _without_labels(config: Any) -> Any:
    """Return a config with neutral label names.

    Every group may get the shared model, so it must not name the first group's labels.
    """
    plain = deepcopy(config)
    plain.id2label = {index: f"LABEL_{index}" for index in config.id2label}
    plain.label2id = {name: index for index, name in plain.id2label.items()}
    return plain


def combine_group_metrics(groups: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return each group's metrics as "GROUP/metric", and as "loss" the mean of their losses."""
    named = {f"{group}/{k}": v for group, metrics in groups.items() for k, v in metrics.items()}
    return {"loss": fmean(metrics["loss"] for metrics in groups.values())} | named


def metrics_of_group(metrics: Mapping[str, float], group: str) -> dict[str, float]:
    """Return one group's metrics from those of `combine_group_metrics`, without their prefix."""
    prefix = f"{group}/"
    return {
        name.removeprefix(prefix): value
        for name, value in metrics.items()
        if name.startswith(prefix)
    }
