"""The interface of a task: its settings, what it declares, and the objective that it trains.

Built-in tasks and users' tasks implement the same interface. A user's subclass may already use any
name that these classes do not, so a member that is added here needs a name that nobody would have
chosen.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from potluck.core import messages
from potluck.core.disclosure_rules import DisclosureRules
from potluck.core.errors import InputError
from potluck.core.settings import Settings
from potluck.core.setup import Agreement
from potluck.core.steps import Federation
from potluck.data.examples import Batch, ConcatenatedExamples, Examples
from potluck.data.people import join_by_person
from potluck.data.rows import Indices, RowMask, Rows, normalize_name
from potluck.models.settings import ModelSettings
from potluck.tasks.learner import MODEL_FILE, Learner, Observer, Tally

CARD = "potluck.json"


class DataSite(Protocol):
    """One site, as a task's steps see it before training, when `Task.agree` calls them."""

    @property
    def name(self) -> str:
        """The site's name."""

    @property
    def rows(self) -> Mapping[str, Rows]:
        """The site's rows by split: "train", "validation" and "test". Empty splits are left out.

        A site that is left out of training has "unseen" in place of "train", so that its rows do
        not shape the scaling.
        """

    @property
    def min_count(self) -> int:
        """The fewest rows that a value must have before the site's owner lets a step send it."""

    @property
    def disclosure_rules(self) -> DisclosureRules:
        """The owner's thresholds for analyses and trees, which the step has to apply."""


class Objective(ABC):
    """A PyTorch network with its loss and metrics. Every party builds the same objective."""

    evaluates_rows_independently: bool = True
    """Whether a row's score is independent of the other rows at its site.

    If it is, a baseline model is scored on all sites' rows in one pass.
    """
    is_first_rank: bool = True
    """Whether this process is the first (rank 0) of the site's processes under `torchrun`.

    Potluck sets it, so that the other processes can skip work that is needed only once.
    """
    values_outside_network: int = 0
    """The number of frozen values that the objective runs apart from its network.

    They count when Potluck chooses how many threads and workers to use.
    """

    @cached_property
    def has_global_model(self) -> bool:
        """Whether the shared weights alone make a model that can predict.

        The default is true, unless the objective overrides `private`.
        """
        return type(self).private is Objective.private

    @property
    def gains_from_bf16(self) -> bool:
        """Whether the network is wide enough to train faster in bf16 on a CPU that supports it."""
        return False

    @abstractmethod
    def build(self) -> nn.Module:
        """Return a new network. PyTorch's global generator is seeded beforehand."""

    @abstractmethod
    def encode(self, rows: Rows) -> Examples:
        """Encode rows as an object that has a length, and whose `batch(indices)` is a `Batch`."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the batch's mean loss."""

    def tally(self, model: nn.Module, batches: Iterable[Batch], observe: Observer | None) -> Tally:
        """Evaluate the model on these batches, and return sums that can be added across sites.

        The sums are numbers and tensors, in dicts. The model is in evaluation mode, with gradients
        off. If `observe` is given, call it with each batch's targets and predictions, as NumPy
        arrays or lists.
        """
        loss = weight = 0.0
        for batch in batches:
            loss += self.loss(model, batch).item() * batch.weight
            weight += batch.weight
        return {"loss": loss, "weight": weight}

    def metrics(self, tally: Tally) -> dict[str, float]:
        """Compute metrics from the sums that `tally` returns.

        Include "loss", and leave out any metric that is undefined.
        """
        return {"loss": tally["loss"] / tally["weight"]}

    def predict(self, model: nn.Module, rows: Rows, device: torch.device) -> pa.Table:
        """Return a row of predictions for each of these rows, which need no labels.

        The model is on the device and in evaluation mode, with gradients off.
        """
        raise InputError(f"{type(self).__name__} has no predict method.")

    def private(self, model: nn.Module) -> list[str]:
        """Name the modules or tensors that each site trains for itself and never sends."""
        return []

    def origins(self, rows: Rows) -> Indices:
        """Return, for each example that `encode` makes, the number of the row that it comes from.

        The result is a NumPy array of positions in `rows`. Record-level privacy needs it, so
        override this if `encode` does not make exactly one example from each row.
        """
        return np.arange(len(rows))

    def before_fit(self, model: nn.Module) -> None:  # noqa: B027
        """Prepare the model for local training, once it has the weights to start from."""

    def after_step(self, model: nn.Module) -> None:  # noqa: B027
        """Do any work that follows each optimiser step, such as updating a moving average.

        Gradients are off.
        """

    def describe(self) -> dict[str, str]:
        """Describe what the sites agreed on for `potluck check`, as plain text for each heading."""
        return {}

    def warnings(self) -> list[str]:
        """List what the user might not expect, such as a column that is left out."""
        return []

    def warnings_from_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        """Return warnings about what a trained model's metrics show, such as collapsed features."""
        return []

    def save(self, model: nn.Module, folder: Path) -> None:
        """Write the model into an empty folder, in a form that loads without Potluck."""
        messages.save_tensors(model.state_dict(), folder / MODEL_FILE, {"format": "pt"})

    def load(self, folder: Path) -> nn.Module:
        """Read the model that `save` wrote."""
        model = self.build()
        model.load_state_dict(load_file(folder / MODEL_FILE))
        return model

    def verbatim_input_columns(self) -> list[str]:
        """Name the columns to read as text for prediction, even if they look numeric."""
        return []

    def merge_adapter_weights(self, model: nn.Module) -> nn.Module:
        """Return a loaded model with any adapter folded into its weights, for `export --merge`."""
        return model

    def place_network_on_device(self, model: nn.Module, device: torch.device) -> nn.Module:
        """Return a new or a loaded model, ready to compute on a device."""
        return model.to(device)

    def prepare_for_precision(self, model: nn.Module, half: torch.dtype | None) -> None:  # noqa: B027
        """Adjust a new model, which is already on its device, to the precision of training.

        `half` is the 16-bit type of mixed precision, or None for training in fp32.
        """

    def check_training_memory(
        self, model: nn.Module, examples: Examples, batch_size: int
    ) -> float | None:
        """Return an estimate of the bytes that training needs, or None if there is none.

        Raise an error if the device has too little memory.
        """
        return None

    def split_micro_batches(self, batch: Batch) -> list[Batch]:
        """Split a training batch into the parts that go through the model one after another."""
        return [batch]

    def shard_micro_batches(self, examples: Examples, indices: Tensor, rows: slice) -> list[Batch]:
        """Return one process's share of a training batch under `torchrun`, as micro-batches.

        `indices` selects the whole batch from `examples`, and `rows` is this process's slice of it.
        """
        return self.split_micro_batches(examples.batch(indices[rows].contiguous()))

    def concatenate_examples(self, parts: Sequence[Examples]) -> Examples:
        """Join several sets of examples into one, as for the baseline that pools all sites."""
        return ConcatenatedExamples(parts)

    def attach_reference_examples(
        self, examples: Examples, training: Iterable[Examples]
    ) -> Examples:
        """Return held-out `examples` with any `training` examples that evaluating them needs.

        For example, a nearest-neighbour vote compares held-out images with training images.
        """
        return examples


@dataclass(frozen=True, kw_only=True)
class CheckedColumns:
    """The columns of a task that are compared across sites before a run starts."""

    inputs: Sequence[str] | None = None
    """The input columns. None means every column that is not a label."""
    labels: Sequence[str] = ()
    """The columns that are predicted. An input that nearly equals one gets a warning."""
    labels_are_classes: bool = False
    """Whether the labels' values are classes, even if they are numbers."""
    positive: Sequence[Any] = ()
    """The values that make the label binary. A site that has one may differ in all others."""

    def among(self, columns: Sequence[str]) -> list[str]:
        """Internal. Return those of a source's columns that are checked."""
        named = set(map(normalize_name, [*self.labels, *(self.inputs or ())]))
        return [name for name in columns if self.inputs is None or normalize_name(name) in named]


@dataclass(frozen=True, kw_only=True)
class TaskTraits:
    """What a task declares about itself, so that Potluck can check a run before it starts."""

    required_columns: Sequence[str] = ()
    """The columns that training rows must have."""
    optional_in_held_out: Sequence[str] = ()
    """The required columns that a source in `data.validation` or `data.test` may lack."""
    readable_columns: Sequence[str] | None = None
    """The only columns that the task reads, or None if it may read them all.

    A real site hides all other columns from the task.
    """
    verbatim_columns: Sequence[str] = ()
    """The columns that are read as text, even if they look numeric."""
    image_columns: Sequence[str] = ()
    """The columns that hold images or masks. If one is text, its cells are read as paths."""
    mask_column: str | None = None
    """The column of the masks that belong to the images. A row without its mask is unusable."""
    checked_columns: CheckedColumns | None = None
    """The columns to compare across sites, for their units, spellings and missing-value codes."""
    row_requirement: str = "a label"
    """What `Task.usable` looks for in a row, as a phrase for messages, such as "a label"."""
    external_addresses: Sequence[str] = ()
    """The URLs and paths that a site opens, apart from `model.name`. Its owner must allow them."""
    groups_rows: bool = False
    """Whether several rows can belong to one record, such as the visits of one patient."""
    compares_rows: bool = False
    """Whether the loss compares the rows of a batch with each other, and evaluation compares
    held-out rows with training rows. A batch then needs two rows, and record privacy is refused."""
    record_privacy_obstacle: str = ""
    """A reason why record privacy cannot cover the task, followed by the fix.

    Record privacy is refused if this is not empty, or if `compares_rows` is true.
    """
    unused_steps: Collection[str] = ()
    """The names of the steps that these settings never call. Sites refuse to run them."""
    applies_disclosure_rules: bool = False
    """Internal. Whether the task is a built-in analysis, whose steps obey `DisclosureRules`."""
    runs_own_model: bool = False
    """Internal. Whether the task holds a network or a loss that the user passed from Python."""
    runs_own_loop: bool = False
    """Internal. Whether sites train with the user's own loop, in place of Potluck's."""
    private_state_exposure: str = ""
    """What the parts of the model that stay at a site reveal of that site's rows.

    The text is shown to a site's owner who publishes those parts.
    """

    @property
    def held_out_columns(self) -> list[str]:
        """Internal. The columns that a source in `data.validation` or `data.test` must have."""
        return [name for name in self.required_columns if name not in self.optional_in_held_out]


class Task(Settings):
    """The base class of tasks. A task says what the model learns from the sites' rows.

    A subclass's fields are its settings, which a recipe gives in `[task]`.
    """

    kind: str = ""
    """The name of a built-in task, or "file.py:Class" for your own."""

    @abstractmethod
    def objective(self, agreed: Agreement, model: ModelSettings, root: Path) -> Objective | Learner:
        """Return the `Objective` of a PyTorch network, or a `Learner` for another kind of model.

        `agreed` is what `agree` returned, and `root` is the folder that the recipe's paths start
        at. `model` has the keys of the recipe's `[model]` as attributes. They take effect only if
        the objective that you return reads them.
        """

    def agree(self, fed: Federation) -> Agreement:
        """Work out what all sites must share, such as scaling, and return it as JSON.

        It runs once at the coordinator, before training, and may call the task's steps.
        """
        return {}

    def defaults(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """Return defaults for the rest of the recipe, as `{"rounds": 5, "local": {"clip": 1.0}}`.

        `model` is the recipe's `[model]` table as it was written.
        """
        return {}

    def task_traits(self) -> TaskTraits:
        """Declare what the task needs, so that Potluck can check a run before it starts.

        To override it, pass the result of `super().task_traits()` to `dataclasses.replace`.
        """
        own = type(self)
        return TaskTraits(
            groups_rows=own.leaders is not Task.leaders
            or own.row_group_ids is not Task.row_group_ids
        )

    def usable(self, rows: Rows) -> RowMask:
        """Return a NumPy array that says whether each row has what training needs.

        The recipe's `data.unusable` decides what happens to the other rows.
        """
        return np.ones(len(rows), dtype=bool)

    def find_image_column(self, rows: Rows) -> str | None:
        """Name the column of images that the task reads. A row with a broken image is unusable."""
        return None

    def classes_of(self, rows: Rows) -> Indices:
        """Return each row's class number as a NumPy array.

        `data.partition` uses it to give simulated sites different mixes of the classes.
        """
        raise InputError(
            f"A {self.kind} task has no classes to divide by. "
            'Set data.partition.by to "iid", "quantity" or "column".'
        )

    def row_group_ids(self, rows: Rows) -> Sequence[Any] | None:
        """Return a group id for each row, or None if each row stands alone.

        Rows with one id, such as a patient's visits, make one record. Splits, partitions and record
        privacy never take a record apart.
        """
        return None

    def leaders(self, rows: Rows) -> Indices:
        """Return a NumPy array with the position of each row's leader.

        A leader is the one row that stands for a group of rows, such as a patient's visits. The
        default picks the first row with the same id in `row_group_ids`, which is the easier method
        to override. Rows of one person in `data.group` get one leader too.
        """
        if (ids := self.row_group_ids(rows)) is None:
            return join_by_person(np.arange(len(rows)), rows)
        if len(ids) != len(rows):
            raise InputError(f"row_group_ids gave {len(ids)} ids for {len(rows)} rows.")
        if isinstance(ids, pa.Array | pa.ChunkedArray | Tensor):
            ids = ids.tolist() if isinstance(ids, Tensor) else ids.to_pylist()
        first_rows: dict[Any, int] = {}
        leaders = [first_rows.setdefault(id, row) for row, id in enumerate(ids)]
        return join_by_person(np.array(leaders, np.int64), rows)
