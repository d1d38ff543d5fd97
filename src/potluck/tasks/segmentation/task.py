"""The segmentation task: its settings, and how its sites agree on a grid and on classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from potluck.core.errors import CellError, InputError, import_extra
from potluck.core.reducers import Sum
from potluck.core.settings import Count, OneOrMore, Positive
from potluck.core.setup import Agreement
from potluck.core.steps import Federation, Reply, step
from potluck.data.imaging.cells import ImageColumn
from potluck.data.rows import Rows, normalize_name
from potluck.models.networks import UNET
from potluck.models.settings import ModelSettings
from potluck.tasks.base import DataSite, Objective, TaskTraits
from potluck.tasks.segmentation.cases import CaseFormat
from potluck.tasks.segmentation.classes import (
    BACKGROUND,
    MAX_CLASSES,
    SEVERAL_WHITES,
    WHITES,
    MaskClasses,
    MaskValue,
    format_value,
    parse_value,
)
from potluck.tasks.segmentation.grid import WorkingGrid, count_geometries
from potluck.tasks.segmentation.network import SegmentationNetwork
from potluck.tasks.segmentation.objective import SegmentationObjective
from potluck.tasks.segmentation.patches import Flip
from potluck.tasks.vision.image_task import ImageInputTask

Sides = Annotated[OneOrMore[Annotated[Count, Field(le=4096)]], Field(min_length=1, max_length=3)]
ClassName = Annotated[str, Field(pattern=r"^[^/\x00-\x1f]{1,60}$")]


class Segmentation(ImageInputTask):
    """Give each pixel of an image or a volume a class, as a mask does."""

    kind: str = "segmentation"
    image: Annotated[str, Field(min_length=1)] = "image"
    """The column of images, or of their paths, which start at the table's folder."""
    mask: Annotated[str, Field(min_length=1)] = "mask"
    """The column of masks, or of their paths. A mask gives the class of each pixel of its image."""
    classes: dict[ClassName, Annotated[OneOrMore[MaskValue], Field(min_length=1)]] | None = None
    """The name of each class, with its value or values in the masks, as in { liver = [1, 2] }.

    A value may be a colour, such as "#ff0000". The class "background" is 0, unless it is listed.
    The default is a class for each value in the training masks.
    """
    ignore: OneOrMore[MaskValue] | None = None
    """The mask values of pixels that are neither trained on nor scored, such as 255."""
    spacing: Annotated[OneOrMore[Positive], Field(min_length=1, max_length=3)] | None = None
    """The millimetres between pixels that images are resampled to: one number, or one per axis.

    The default is the median of the training images, if they all record their spacing.
    """
    image_size: Sides | None = None
    """The size that all images are resized to, in place of a spacing: one side, or every side."""
    patch_size: Sides | None = None
    """The size of the pieces of an image that the network sees: one side, or every side.

    The default is the median image, cut down to about 256 x 256 or 96 x 96 x 96 pixels.
    """
    flip: Flip = "none"
    """The directions in which training patches are mirrored at random."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if normalize_name(self.image) == normalize_name(self.mask):
            raise ValueError("task.image and task.mask name the same column. Change one.")
        if self.spacing and self.image_size:
            raise ValueError("give spacing or image_size, not both.")
        if self.classes is not None:
            if not 0 < len(self.classes.keys() - {BACKGROUND}) < MAX_CLASSES:
                raise ValueError(f"classes needs 1 to {MAX_CLASSES - 1} besides the background.")
            listed = ({BACKGROUND: [0]} | self.classes).values()
            values = [*(parse_value(value) for own in listed for value in own), *self._ignored]
            if repeated := [value for value, count in Counter(values).items() if count > 1]:
                raise ValueError(
                    f"the value {format_value(repeated[0])} has two meanings in classes and "
                    'ignore. 0 is the background, unless classes lists a "background".'
                )
        return self

    @property
    def _ignored(self) -> list[int]:
        return list(map(parse_value, self.ignore or ()))

    def defaults(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults for training a U-Net on patches."""
        local = {"optimizer": "adam", "lr": 0.005, "schedule": "cosine"}
        return {
            "rounds": 30,
            "model": {} if "init" in model else {"name": UNET},
            "local": local | {"batch_size": 2, "steps": 25},
            "evaluate": {"batch_size": 1},
        }

    def task_traits(self) -> TaskTraits:
        """Declare the columns of images and of masks, and the steps that the settings spare."""
        columns = [self.image, self.mask]
        unused = {
            "count_mask_values": self.classes,
            "measure_intensity": self.intensity not in (None, "shared"),
        }
        return replace(
            super().task_traits(),
            required_columns=columns,
            readable_columns=columns,
            verbatim_columns=columns,
            image_columns=columns,
            mask_column=self.mask,
            row_requirement="a mask",
            unused_steps=[step for step, is_unused in unused.items() if is_unused],
        )

    def find_image_column(self, rows: Rows) -> str | None:
        """Name the column of images."""
        return self.image

    @step(images=Sum())
    def survey(self, site: DataSite) -> Reply:
        """How many of the site's training images have each number of channels and of axes. For
        each axis, how many have each number of pixels, each spacing and each length. The last two
        are rounded to three digits.
        """
        import_extra("monai", "imaging")  # so that a site that lacks it says so at once
        train = site.rows.get("train")
        return Reply(
            images=count_geometries(ImageColumn(train, self.image).facts() if train else ())
        )

    @step(values=Sum())
    def count_mask_values(self, site: DataSite) -> Reply:
        """Each value in the site's training masks, and how many people's masks have it. A value is
        left out if they are fewer than the owner's minimum count.
        """
        if not (train := site.rows.get("train")):
            return Reply(values={})
        images, masks = ImageColumn(train, self.image), ImageColumn(train, self.mask)
        rows_with: dict[str, list[int]] = {}
        for row, values in enumerate(masks.for_each(lambda i: _values_in(masks, images, i))):
            whites = set(values).intersection(WHITES).difference(self._ignored)
            for key in [*map(str, values), *[SEVERAL_WHITES] * (len(whites) > 1)]:
                rows_with.setdefault(key, []).append(row)
        people = {key: train.count_people(np.array(rows)) for key, rows in rows_with.items()}
        return Reply(values={key: n for key, n in people.items() if n >= site.min_count})

    def agree(self, fed: Federation) -> Agreement:
        """Agree on the network's grid, on the classes, and on how pixel values are scaled."""
        counts = fed.call(self.survey, fed.sites)["images"]
        grid = WorkingGrid.choose(counts, self.image_size, self.spacing, self.patch_size)
        if self.classes:
            classes = MaskClasses.stated(self.classes, self._ignored)
        else:
            values = fed.call(self.count_mask_values, fed.sites)["values"]
            classes = MaskClasses.found(values, self._ignored)
        return {"grid": asdict(grid), "classes": asdict(classes)} | self._agree_on_intensity(fed)

    def objective(self, agreed: Agreement, model: ModelSettings, root: Path) -> Objective:
        """Return the objective of a U-Net, or of the user's own network."""
        if model.head is not None or model.freeze:
            raise InputError("A segmentation has no model.head or model.freeze. Remove them.")
        format = CaseFormat.from_agreement(agreed)
        network = SegmentationNetwork(format, model, root)
        return SegmentationObjective(self.image, self.mask, self.flip, format, network)


def _values_in(masks: ImageColumn, images: ImageColumn, row: int) -> list[int]:
    """Return the different values in one row's mask, and refuse a mask that has too many."""
    values: list[int] = np.unique(masks.read_mask(row, images.facts_of(row))).tolist()
    if len(values) > MAX_CLASSES // 2:
        rest = (
            "different values, too many to be classes. Check that task.mask names the masks, and "
            "that they were not smoothed when they were resized. Or list them in task.classes."
        )
        raise CellError(
            f"The mask {masks.locate(row)} has {len(values):,} {rest}",
            redacted=f"A mask has over {MAX_CLASSES // 2} {rest}",
        )
    return values
