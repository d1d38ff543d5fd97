"""Guess the settings of a recipe on images, for `potluck init`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from potluck.core.errors import InputError
from potluck.data.arrow_types import is_image_type
from potluck.data.imaging.cells import ImageColumn
from potluck.data.imaging.paths import image_path_columns
from potluck.data.readers.mask_folders import class_names
from potluck.data.rows import Rows, normalize_name
from potluck.models.settings import DEFAULT_BACKBONE
from potluck.tasks.vision.backbones import are_photographs, names_backbone
from potluck.tracking.terminal import print_notice

_SAMPLED_IMAGES = 20
_MASK_NAME = re.compile(r"mask|label|seg|outline|contour|annot|truth", re.IGNORECASE)


def has_images(rows: Rows) -> bool:
    return any(is_image_type(column.type) for column in rows.table.schema)


def guess_path_columns(rows: Rows, chosen: Mapping[str, Any]) -> dict[str, str]:
    """Guess `task.image` for a table with paths of images, and `task.mask` if it has two such."""
    if chosen.keys() & {"features", "text"}:
        return {}
    named = {key: chosen[key] for key in ("image", "mask") if isinstance(chosen.get(key), str)}
    taken = set(map(normalize_name, named.values()))
    found = [name for name in image_path_columns(rows) if normalize_name(name) not in taken]
    masks = [name for name in found if _MASK_NAME.search(name)]
    if "image" not in named and (others := [name for name in found if name not in masks]):
        named["image"] = others[0]
        print_notice(f"The input is taken to be the images whose paths are in {others[0]!r}.")
    if "image" in named and masks and chosen.get("kind", "segmentation") == "segmentation":
        named.setdefault("mask", masks[0])
    return named


def guess_image_network(rows: Rows, chosen: object) -> dict[str, Any]:
    """Guess `model` and `local` for labelled images. `chosen` is the user's `[model]` table."""
    chosen = chosen if isinstance(chosen, dict) else {}
    if names_backbone(chosen):
        return {}
    if chosen.keys() & {"name", "init", "head"} or not _holds_photographs(rows):
        return {"model": {"name": "lenet"}, "local": {"optimizer": "adam"}}
    print_notice(
        f"The model is the pretrained {DEFAULT_BACKBONE}, which the run downloads. To train "
        'without a download, set model.name = "cnn", and remove model.freeze.'
    )
    is_tuned = "lora" in chosen or chosen.get("pretrained") is False
    return {"model": {"name": DEFAULT_BACKBONE} | ({} if is_tuned else {"freeze": True})}


def _holds_photographs(rows: Rows) -> bool:
    """Return whether most of a sample of the rows' images are flat and large."""
    name = next(column.name for column in rows.table.schema if is_image_type(column.type))
    images, verdicts = ImageColumn(rows, name), []
    for index in range(0, len(rows), len(rows) // _SAMPLED_IMAGES + 1):
        with suppress(InputError):  # `potluck check` names the images that cannot be read
            facts = images.facts_of(index)
            verdicts.append(are_photographs((facts.channels, *facts.size)))
    return 2 * sum(verdicts) > len(verdicts)


def guess_segmentation(rows: Rows, chosen: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a segmentation's `task` table, if the user asks for one or the rows have masks."""
    pictured = [field.name for field in rows.table.schema if is_image_type(field.type)]
    masks = [name for name in pictured if _MASK_NAME.search(name)]
    others = [name for name in pictured if name not in masks]
    has_masks = "mask" in chosen or (masks and others and "label" not in chosen)
    if chosen.get("kind", has_masks and "segmentation") != "segmentation":
        return None
    task: dict[str, Any] = {"kind": "segmentation"}
    task |= {key: names[0] for key, names in (("image", others), ("mask", masks)) if names}
    if "classes" not in chosen and (names := class_names(rows)):
        # A class's name becomes part of a metric's, in which "/" would mark a group.
        task["classes"] = {name.replace("/", "-"): value for value, name in names.items() if value}
        if "ignore" in task["classes"]:  # as nnU-Net calls it
            task["ignore"] = task["classes"].pop("ignore")
    return task
