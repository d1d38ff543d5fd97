"""The self-supervised task and its objective, which trains an encoder on pairs of views."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from potluck.core.errors import InputError, abbreviate
from potluck.core.reducers import Sum
from potluck.core.settings import Count, OneOrMore, Positive, Share
from potluck.core.setup import Agreement
from potluck.core.steps import Federation, Reply, step
from potluck.data.examples import Batch, Examples
from potluck.data.rows import Indices, Rows
from potluck.models.settings import ModelSettings
from potluck.tasks import labels
from potluck.tasks.base import DataSite, Objective, TaskTraits
from potluck.tasks.inputs import ImageInputs
from potluck.tasks.learner import Observer, Tally
from potluck.tasks.network import NetworkObjective, as_floats
from potluck.tasks.selfsupervised.knn import (
    ImageBatch,
    ImageExamples,
    sample_bank,
    tally_knn,
)
from potluck.tasks.selfsupervised.methods import (
    BYOL,
    MoCo,
    SiameseModel,
    SimCLR,
    SimSiam,
    nt_xent_loss,
)
from potluck.tasks.tabular import cells
from potluck.tasks.vision import image_shape
from potluck.tasks.vision.augmentation import DRAWS_PER_VIEW, Augmentation
from potluck.tasks.vision.backbones import backbone_defaults, names_backbone
from potluck.tasks.vision.image_task import ImageInputTask

EVALUATION_BATCH_SIZE = 128
"""How many held-out images are compared with each other in the evaluation loss."""
EVALUATION_TEMPERATURE = 0.2
COLLAPSED_SPREAD = 0.05
"""The standard deviation of the normalised projections below which a collapse is reported.

In a collapse, the encoder gives nearly the same features for every image.
"""

_METHOD_DEFAULTS: dict[str, dict[str, float]] = {
    "byol": {"momentum": 0.9},
    "simsiam": {},
    "simclr": {"temperature": 0.07},
    "moco-v1": {"momentum": 0.99, "temperature": 0.07, "queue": 4096},
    "moco-v2": {"momentum": 0.99, "temperature": 0.2, "queue": 4096},
}
"""The settings that each method has, with their defaults."""
_METHOD_VIEWS: dict[str, dict[str, float]] = {
    "byol": {"crop": 0.7, "strength": 0.5},
    "moco-v1": {"strength": 0.5},
}
"""The methods whose defaults for `augment` differ from those of `Augmentation`."""
_METHOD_MODELS: dict[str, type[SiameseModel]] = {
    "byol": BYOL,
    "simsiam": SimSiam,
    "simclr": SimCLR,
    "moco-v1": MoCo,
    "moco-v2": MoCo,
}


class SelfSupervised(ImageInputTask):
    """Learn features of images without labels.

    The encoder is trained to give similar features for two randomly changed views of an image.
    """

    kind: str = "self-supervised"
    method: Literal["byol", "simsiam", "simclr", "moco-v1", "moco-v2"] = "byol"
    """The method that trains the encoder to give two views of an image similar features."""
    features: str | None = None
    """The column of images, if there are several."""
    label: str | None = None
    """The column of classes that the features are evaluated on. Training never sees it.

    The default is the column "label", if there is one.
    """
    image_size: image_shape.ImageSize | None = None
    """The size that images are resized to: one side, or [height, width]. The default is their
    median size.
    """
    augment: Augmentation = Field(default_factory=Augmentation)
    """The random changes that make two views of an image differ.

    Here `crop` defaults to 0.7 for BYOL, and `strength` to 0.5 for BYOL and MoCo v1.
    """
    projector: Annotated[OneOrMore[Count], Field(min_length=1)] | None = None
    """The widths of the layers that follow the encoder in training."""
    momentum: Share | None = None
    """The share of its weights that BYOL's or MoCo's target network keeps at each step.

    The target network is a moving average of the trained one. The default is 0.9 for BYOL, and
    0.99 for MoCo.
    """
    temperature: Positive | None = None
    """The divisor of SimCLR's or MoCo's cosines. The default is 0.07, or 0.2 for MoCo v2."""
    queue: Count | None = None
    """How many keys (features of earlier images) a site keeps for MoCo. The default is 4,096."""
    neighbours: Count = 200
    """How many of the nearest labelled images vote on a held-out image's class."""
    bank: Count = 10_000
    """The most labelled training images that are searched for a held-out image's neighbours."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        method, augment = str(given.get("method", "byol")), given.get("augment", {})
        if method in _METHOD_VIEWS and isinstance(augment, dict):
            given = given | {"augment": _METHOD_VIEWS[method] | augment}
        return _METHOD_DEFAULTS.get(method, {}) | given

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("momentum", "temperature", "queue"):
            if getattr(self, key) is not None and key not in _METHOD_DEFAULTS[self.method]:
                raise ValueError(f"{self.method} has no {key}. Remove task.{key}.")
        if self.projector and self.projector[-1] < 2:
            raise ValueError("task.projector must end with 2 or more, as one output has no angle.")
        return self

    def defaults(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults for self-supervised training, with a small CNN as the encoder."""
        local = {"optimizer": "adam", "batch_size": 128, "drop_last": True, "schedule": "cosine"}
        if names_backbone(model) and type(self).objective is SelfSupervised.objective:
            defaults = backbone_defaults(model)
            return defaults | {"local": local | defaults["local"] | {"batch_size": 32}}
        return {"model": {} if "init" in model else {"name": "cnn"}, "local": local}

    def task_traits(self) -> TaskTraits:
        """Declare that the loss compares rows, and what MoCo's queue holds."""
        queue = (
            "Those parts include MoCo's queue, which holds features of up to "
            f"{self.queue or 0:,} of the site's images."
        )
        named = self._named_image_column()
        return replace(
            super().task_traits(),
            required_columns=named,
            readable_columns=[*named, self.label or "label"] if named else None,
            image_columns=named or ["image"],
            compares_rows=True,
            private_state_exposure=queue if self.queue else "",
        )

    def find_image_column(self, rows: Rows) -> str | None:
        """Name the column of images: `image` or `features`, or else the only one."""
        return image_shape.image_column(rows, self._named_image_column() or rows.table.column_names)

    def _named_image_column(self) -> list[str]:
        return [name for name in (self.image, self.features) if name][:1]

    def _label_column(self, rows: Rows) -> str | None:
        """Name the column of classes that these rows are evaluated on, if they have one."""
        column = self.label or "label"
        if rows.has(column) and labels.holds_lists(rows, column):
            if self.label:
                raise InputError(f"task.label needs one class a row, but {column!r} holds lists.")
            return None
        return column if rows.has(column) else None

    def classes_of(self, rows: Rows) -> Indices:
        """Return each image's class number. Images without a label are a class of their own."""
        if not (column := self._label_column(rows)):
            return super().classes_of(rows)
        return cells.read_categories(rows, column).ranks()

    @step(columns=Sum(), shapes=Sum(), labelled=Sum())
    def survey(self, site: DataSite) -> Reply:
        """The name of the column of images, how many of the site's training images have each
        height, width and number of colour channels, how many are 8-bit, and whether the site has a
        label column.
        """
        train = site.rows.get("train")
        rows = train or next(iter(site.rows.values()))
        if not (column := self.find_image_column(rows)):
            raise InputError(f"A self-supervised task needs images, and {rows.origin} has none.")
        shapes = image_shape.count_sizes(train, column) if train else {}
        labelled = any(map(self._label_column, site.rows.values()))
        return Reply(columns={column: 1}, shapes=shapes, labelled=int(labelled))

    def agree(self, fed: Federation) -> Agreement:
        """Agree on one shape for all sites' images, and return it under the key "inputs"."""
        if too_small := [site for site, size in fed.sizes.items() if size < 2]:
            raise InputError(
                f"{self.method} needs two images in a batch, but these sites train on one: "
                f"{abbreviate(too_small)}. Give them more, or list them in data.test_only."
            )
        survey = fed.call(self.survey, fed.sites)
        if self.label and not survey["labelled"]:
            raise InputError(f"task.label: no site has a column {self.label!r}.")
        column = min(survey["columns"])
        inputs = image_shape.choose_shape(column, survey["shapes"], self.image_size)
        inputs |= self._agree_on_intensity_if_needed(fed, survey["shapes"])
        if not self.augment.varies(inputs["channels"]):
            raise InputError(
                "With this task.augment, both views of an image are the same, and there is nothing "
                "to learn. Lower its crop, or raise its flip, jitter or blur."
            )
        return {"inputs": inputs}

    def objective(self, agreed: Agreement, model: ModelSettings, root: Path) -> Objective:
        """Return the objective, which saves the encoder without the layers around it."""
        if model.head is not None or model.freeze:
            raise InputError("model.head and model.freeze are for a task with labels. Remove them.")
        return SelfSupervisedObjective(self, ImageInputs(agreed["inputs"]), model, root)

    def _training_model(self, encoder: nn.Module, features: int, network: str) -> SiameseModel:
        """Wrap an encoder in the model that the method trains.

        `features` is the encoder's number of outputs, and `network` is its `model.name`.
        """
        widths = [4096, 2048] if network.startswith("resnet") else [512, 128]
        widths = {"moco-v1": [128], "moco-v2": [features, 128]}.get(self.method, widths)
        constants = {key: getattr(self, key) for key in _METHOD_DEFAULTS[self.method]}
        return _METHOD_MODELS[self.method](
            encoder, [features, *(self.projector or widths)], **constants
        )


class SelfSupervisedObjective(NetworkObjective):
    """Trains an encoder on pairs of views, evaluates its features, and saves only the encoder."""

    has_global_model = True
    evaluates_rows_independently = False

    def __init__(
        self, task: SelfSupervised, inputs: ImageInputs, model: ModelSettings, root: Path
    ) -> None:
        super().__init__(inputs, None, model, root)
        self._task = task

    @property
    def gains_from_bf16(self) -> bool:
        return self._settings.name in ("cnn", "resnet18", "resnet50") or super().gains_from_bf16

    def build(self) -> nn.Module:
        encoder = super().build()
        return self._task._training_model(
            encoder, self.count_features(encoder), self._settings.name
        )

    def private(self, model: nn.Module) -> list[str]:
        return list(cast(SiameseModel, model).private)

    def encode(self, rows: Rows) -> ImageExamples:
        keys = np.full(len(rows), "")
        if column := self._task._label_column(rows):
            categories = cells.read_categories(rows, column)
            keys = np.array(list(map(cells.cell_key, categories.spellings)))[categories.codes]
        return ImageExamples(self.inputs.encode_lazily(rows), keys)

    def concatenate_examples(self, parts: Sequence[Examples]) -> ImageExamples:
        return ImageExamples.join(cast(Sequence[ImageExamples], parts))

    def attach_reference_examples(
        self, examples: Examples, training: Iterable[Examples]
    ) -> ImageExamples:
        """Attach a sample of labelled training images, to vote on the held-out images' classes."""
        images = cast(ImageExamples, examples)
        if images.bank or not len(images.labeled_indices):
            return images
        bank = sample_bank(cast(Iterable[ImageExamples], training), self._task.bank)
        return replace(images, bank=bank)

    def before_fit(self, model: nn.Module) -> None:
        cast(SiameseModel, model).before_fit()

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss: Tensor = model(self._two_views(batch.inputs, None))
        return loss

    def after_step(self, model: nn.Module) -> None:
        cast(SiameseModel, model).after_step()

    def tally(self, model: nn.Module, batches: Iterable[Batch], observe: Observer | None) -> Tally:
        """Return sums for the loss, the projections' spread and the nearest neighbours' votes.

        Each is one number for all the images. No sum of features is sent, since at a site with one
        image it would give that image's features away.
        """
        siamese, parts, indices = cast(SiameseModel, model), [], []
        for batch in cast(Iterable[ImageBatch], batches):
            parts.append(siamese.encoder(as_floats(batch.inputs)).float())
            indices.append(batch.targets.cpu())
        images, device = batch.source, batch.inputs.device
        features, rows = torch.cat(parts), torch.cat(indices)
        projections = functional.normalize(siamese.projector(features).float())
        return {
            "loss": self._held_out_loss(siamese, images, rows, device),
            "weight": len(rows),
            "scatter": (projections - projections.mean(0)).square().sum().item(),
            "freedom": len(rows) - 1,
            **tally_knn(
                siamese.encoder, features, images, rows.numpy(), self._task.neighbours, observe
            ),
        }

    def metrics(self, tally: Tally) -> dict[str, float]:
        metrics = super().metrics(tally)
        if tally["voted"]:
            metrics["knn_accuracy"] = tally["correct"] / tally["voted"]
        if tally["freedom"]:
            metrics["spread"] = (tally["scatter"] / tally["freedom"]) ** 0.5
        return metrics

    def warnings_from_metrics(self, metrics: Mapping[str, float]) -> list[str]:
        if metrics.get("spread", 1) >= COLLAPSED_SPREAD:
            return []
        return [
            f"The features have collapsed: their spread is below {COLLAPSED_SPREAD}, so all images "
            "look alike to the model. That is usual in the first few dozen steps. If it lasts, "
            "lower local.lr, or try another task.method."
        ]

    def predict(self, model: nn.Module, rows: Rows, device: torch.device) -> pa.Table:
        features = self.forward_rows(model, rows, device).numpy()
        return pa.table({f"embedding_{index}": column for index, column in enumerate(features.T)})

    def describe(self) -> dict[str, str]:
        return {"Method": self._task.method} | super().describe()

    def save(self, model: nn.Module, folder: Path) -> None:
        super().save(model.encoder if isinstance(model, SiameseModel) else model, folder)

    def explain_outputs(self) -> str:
        return "A row of features for each image. Compare two rows by their cosine."

    def _two_views(self, pixels: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return a first view of every image, followed by a second."""
        images = as_floats(torch.cat([pixels, pixels]))
        draws = torch.rand(len(images), DRAWS_PER_VIEW, generator=generator)
        return self._task.augment.apply(images, draws)

    def _held_out_loss(
        self, siamese: SiameseModel, images: ImageExamples, rows: Tensor, device: torch.device
    ) -> float:
        """Return SimCLR's loss summed over the images, on views that are the same in every round.

        All methods are evaluated by it, because it needs no target network and a collapse cannot
        lower it.
        """
        generator, total = torch.Generator().manual_seed(0), torch.zeros((), device=device)
        for group in rows[torch.randperm(len(rows), generator=generator)].split(
            EVALUATION_BATCH_SIZE
        ):
            projected = siamese.project(self._two_views(images.pixels[group].to(device), generator))
            total += len(group) * nt_xent_loss(projected, EVALUATION_TEMPERATURE)
        return total.item()
