"""The base of classification and regression, which share their inputs: tables, images or text."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from potluck.core.errors import InputError
from potluck.core.reducers import Gather, Sum
from potluck.core.run_warnings import warn
from potluck.core.settings import OneOrMore
from potluck.core.setup import Agreement
from potluck.core.steps import Federation, Reply, step
from potluck.data.imaging.paths import holds_image_paths
from potluck.data.rows import RowMask, Rows, normalize_name
from potluck.data.text_columns import rows_with_text
from potluck.models.huggingface.pretrained import DEFAULT_ENCODER
from potluck.models.settings import TREES, ModelSettings
from potluck.tasks.base import CheckedColumns, DataSite, Objective, TaskTraits
from potluck.tasks.inputs import agreed_inputs
from potluck.tasks.learner import Learner
from potluck.tasks.linear_probe import LinearProbeObjective
from potluck.tasks.network import SupervisedObjective
from potluck.tasks.tabular import features
from potluck.tasks.targets import agreed_target
from potluck.tasks.text.sequence_classification import SequenceClassificationObjective
from potluck.tasks.text.settings import Columns, TokenCount, text_defaults
from potluck.tasks.trees.learner import TreeLearner
from potluck.tasks.vision import image_shape
from potluck.tasks.vision.augmentation import SupervisedAugmentation
from potluck.tasks.vision.backbones import backbone_defaults, names_backbone
from potluck.tasks.vision.image_task import ImageInputTask

DEFAULT_TREE_ROUNDS = 100
ENCODING_VERSION = 2
"""Tells the coordinator that a site can tame wild columns, and merge spellings of yes and no."""


class SupervisedTask(ImageInputTask):
    """The base of the tasks that predict labels.

    This class makes the sites agree on how to encode the inputs. A subclass makes them agree on how
    to encode the labels, which are called the target.
    """

    label: Columns = Field(default_factory=lambda: ["label"])
    """The column to predict, or a list of several."""
    features: Columns | None = None
    """The columns to predict from. The default is every other column."""
    categorical: OneOrMore[str] = Field(default_factory=list)
    """The columns whose numbers are categories, not quantities."""
    scaling: Literal["robust", "standard"] | None = None
    """How a table's numbers are scaled. "standard" always uses the mean and standard deviation.

    The default, "robust", does so too, except in columns with wild cells or a heavy tail. It
    also takes smaller training steps for a skewed regression label, which would else be biased.
    """
    image_size: image_shape.ImageSize | None = None
    """The size that images are resized to: one side, or [height, width]. The default is their
    median size.
    """
    augment: SupervisedAugmentation | None = None
    """Random crops, flips and colour changes of the training images: true, or a table."""
    text: Columns | None = None
    """The columns of text to predict from with a Hugging Face model, in place of `features`."""
    max_length: TokenCount | None = None
    """The most tokens of a text. The default is 512, or the model's limit if that is lower."""

    @field_validator("augment", mode="before")
    @classmethod
    def _read_augment_flag(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.text and (self.features or self.categorical or self.image_size):
            raise ValueError(
                "task.text is the only input. Remove features, categorical and image_size."
            )
        if self.image and (self.text or self.features or self.categorical):
            raise ValueError("task.image is the only input. Remove text, features and categorical.")
        if self.image and normalize_name(self.image) in _normalized(self.label):
            raise ValueError("task.image names the label. Give it the column of images.")
        for key in ("intensity", "augment"):
            if self.text and getattr(self, key):
                raise ValueError(f"task.{key} is only for images. Remove it.")
        if set(_normalized(self.text)) & set(_normalized(self.label)):
            raise ValueError("task.text names the label. Give it the column to predict from.")
        if self.max_length and not self.text:
            raise ValueError("task.max_length is only for task.text. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        labels, inputs = _normalized(self.label), _normalized(self.features)
        for setting, columns in (("label", labels), ("features", inputs)):
            if len(set(columns)) < len(columns):
                raise ValueError(f"task.{setting} names a column twice. Remove one.")
        for column in [*(self.features or []), *self.categorical]:
            if normalize_name(column) in labels:
                raise ValueError(
                    f"{column!r} is the label. Remove it from task.features and task.categorical."
                )
            if inputs and normalize_name(column) not in inputs:
                raise ValueError(f"{column!r} is in task.categorical. Add it to task.features.")
        return self

    def defaults(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults for boosted trees, or for a pretrained model of text or images."""
        if model.get("name") == TREES:
            return {"rounds": DEFAULT_TREE_ROUNDS}
        if self.text:
            return text_defaults(model, DEFAULT_ENCODER, batch_size=32)
        if names_backbone(model) and type(self).objective is SupervisedTask.objective:
            return backbone_defaults(model, classifies=self._checked_columns().labels_are_classes)
        return {}

    def task_traits(self) -> TaskTraits:
        """Declare the columns that the settings name."""
        image = [self.image] if self.image else []
        named = [*self.label, *(self.text or self.features or self.categorical), *image]
        return replace(
            super().task_traits(),
            required_columns=named,
            readable_columns=named if self.text or self.features or image else None,
            image_columns=image,
            verbatim_columns=list(self.text or self.categorical),
            checked_columns=self._checked_columns(),
            row_requirement="a text with a label" if self.text else "a label",
        )

    def _checked_columns(self) -> CheckedColumns:
        return CheckedColumns(
            inputs=[] if self.text or self.image else self.features, labels=self.label
        )

    def find_image_column(self, rows: Rows) -> str | None:
        """Name the input column that holds images, if one does."""
        return None if self.text else image_shape.image_column(rows, self._input_columns(rows))

    def _input_columns(self, rows: Rows) -> list[str]:
        if self.image:
            return [self.image]
        if self.features:
            return self.features
        labels = set(_normalized(self.label))
        return [name for name in rows.column_names if normalize_name(name) not in labels]

    def usable(self, rows: Rows) -> RowMask:
        """Return whether each row has its text, if the input is text."""
        return rows_with_text(rows, *self.text) if self.text else super().usable(rows)

    def agree(self, fed: Federation) -> Agreement:
        """Agree on how to encode the labels and, unless the input is text, the inputs.

        The result holds these under the keys "target" and "inputs".
        """
        target = self._agree_on_target(fed)
        if self.text:
            return {"target": target}
        return {"target": target, "inputs": self._agree_on_inputs(fed, target)}

    @abstractmethod
    def _agree_on_target(self, fed: Federation) -> Agreement:
        """Return the description of the target that `targets.agreed_target` reads."""

    def objective(self, agreed: Agreement, model: ModelSettings, root: Path) -> Objective | Learner:
        """Return a network's objective for the agreed target and inputs, or the trees' learner."""
        if model.name == TREES:
            return TreeLearner(agreed, model.tree_settings)
        target = agreed_target(agreed["target"])
        if self.text:
            return SequenceClassificationObjective(self.text, self.max_length, target, model, root)
        inputs = agreed_inputs(agreed["inputs"])
        if inputs.preprocessing and model.freeze and not self.augment:
            return LinearProbeObjective(inputs, target, model, root)
        return SupervisedObjective(inputs, target, model, root, self.augment)

    @step(header=Gather(role="public"), columns=Sum(), images=Sum())
    def survey(self, site: DataSite) -> Reply:
        """For a table: the names of the input columns, how many cells of each are numbers and how
        many are text, the sum of each number column, its unit (such as dates or $), and whether it
        looks like ids. For images: the name of their column, and how many have each height, width
        and number of colour channels or slices, and how many are 8-bit.
        """
        train = site.rows.get("train")
        rows = train or next(iter(site.rows.values()))
        for column in self.task_traits().required_columns:
            rows.column(column)  # raises if it is missing
        columns = self._input_columns(rows)
        if image := self.find_image_column(rows):
            self._check_only_input(image, rows)
            shapes = image_shape.count_sizes(train, image) if train else {}
            return Reply(header={"image": image}, columns={}, images=shapes)
        if self.image:
            raise InputError(f"task.image: column {self.image!r} of {rows.origin} holds no images.")
        if not self.features:
            _warn_of_unused_paths(rows, columns)
            features.refuse_repeated_names(columns, rows.origin)
        header = {"table": columns, "encoding": ENCODING_VERSION}
        return Reply(header=header, columns=features.survey_columns(site, columns), images={})

    @step(columns=Sum())
    def measure(self, site: DataSite, centres: dict[str, float], categorical: list[str]) -> Reply:
        """For each number column of a table: its count, mean and standard deviation. If it has 10
        values or more, also its rounded median and spread, and how many values lie far from the
        rest. For each text or category column: every value that 5 or more of the site's training
        rows have, with its count, and how many different values there are. The owner's minimum
        count applies if it is higher. No value of a column that may be an id is named.
        """
        return Reply(columns=features.measure_columns(site, centres, categorical))

    def _check_only_input(self, image: str, rows: Rows) -> None:
        """Refuse settings that name input columns beside a column of images."""
        named = [*(self.features or []), *self.categorical]
        unused = [column for column in named if normalize_name(column) != normalize_name(image)]
        if unused:
            raise InputError(
                f"The images of {rows.origin} are the only input, so {unused[0]!r} would not be "
                "used. Remove it from [task], or set task.features to columns without the images."
            )

    def _agree_on_inputs(self, fed: Federation, target: Agreement | None = None) -> Agreement:
        """Return the description of the inputs that `inputs.agreed_inputs` reads."""
        survey = fed.call(self.survey, fed.sites)
        headers = {site: survey["header"][site] for site in fed.sites if site in survey["header"]}
        images = {site: header["image"] for site, header in headers.items() if "image" in header}
        tables = {site: header["table"] for site, header in headers.items() if "table" in header}
        if images and tables:
            raise InputError(
                f"Site {next(iter(images))!r} has images, but site {next(iter(tables))!r} has "
                "none. Give all sites the same kind of data, or set task.features."
            )
        if images:
            column = next(iter(images.values()))
            shape = image_shape.choose_shape(column, survey["images"], self.image_size)
            return shape | self._agree_on_intensity_if_needed(fed, survey["images"])
        for key in ("image_size", "intensity", "augment"):
            if getattr(self, key):
                raise InputError(f"task.{key} is set, but the data has no images. Remove it.")

        plan = features.FeaturePlan(features.shared_columns(tables, fed.sizes))
        plan.training_rows = sum(fed.sizes.values())
        plan.outdated_sites = [site for site, header in headers.items() if "encoding" not in header]
        plan.tamings = features.allowed_tamings(self.scaling, target or {})
        forced = set(_normalized(self.categorical))
        for column in plan.columns:
            name = normalize_name(column)
            total = survey["columns"][name]
            plan.classify(column, total, listed=bool(self.features), forced=name in forced)
        send = {"centres": plan.centers, "categorical": plan.categorical}
        return plan.agreement(fed.call(self.measure, fed.sites, send=send)["columns"])


def _warn_of_unused_paths(rows: Rows, columns: list[str]) -> None:
    for name in columns:
        if name not in rows.standard_numbers and holds_image_paths(rows, name):
            warn(f"Column {name!r} holds paths of images. To use them, name it in task.image.")


def _normalized(columns: list[str] | None) -> list[str]:
    return [normalize_name(column) for column in columns or []]
