"""The defaults and agreed settings that a pretrained model of images (a backbone) brings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from potluck.core.errors import InputError
from potluck.core.setup import Agreement
from potluck.models.backbones.library import HeadLabels
from potluck.models.backbones.loader import BackboneLoader, open_backbone
from potluck.models.backbones.preprocessing import Preprocessing
from potluck.models.huggingface import loading
from potluck.models.settings import BASE_PIN_KEY, ModelSettings, is_base_model

MIN_PHOTOGRAPH_SIDE = 96
"""The length of side from which images are taken for photographs, which a backbone suits."""


def are_photographs(shape: Sequence[int]) -> bool:
    """Return whether inputs of this shape are grey or colour images that suit a backbone."""
    return len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) >= MIN_PHOTOGRAPH_SIDE


def names_backbone(model: Mapping[str, Any]) -> bool:
    """Return whether a `[model]` table, as it was written, names a pretrained model."""
    return isinstance(name := model.get("name"), str) and is_base_model(name)


def backbone_defaults(model: Mapping[str, Any], classifies: bool = False) -> dict[str, Any]:
    """Return the recipe's defaults for training the backbone of a `[model]` table.

    Pretrained weights need small steps, and a transformer's need much smaller ones than a ResNet's.
    A head alone is cheap to train, so it gets more rounds. If it `classifies`, it takes large steps
    of SGD, because Adam loses several points of accuracy when the sites' classes are skewed.
    """
    local: dict[str, Any] = {"optimizer": "adamw", "lr": 1e-3, "clip": 1.0}
    is_frozen = model.get("freeze")
    if is_frozen and classifies:
        local |= {"optimizer": "sgd", "lr": 0.5}
    elif not (is_frozen or "lora" in model or model.get("pretrained") is False):
        local["lr"] = 5e-4 if "resnet" in model["name"].lower() else 2e-5
    return {"rounds": 50 if is_frozen else 5, "local": local, "evaluate": {"batch_size": 32}}


def agree_on_backbone(
    agreed: Agreement, model: ModelSettings, root: Path, size: Sequence[int] | None
) -> Agreement:
    """Return the sites' agreement with the backbone's own preprocessing, and its pin if frozen.

    `size` is `task.image_size`, which replaces the backbone's own resizing and cropping.
    """
    _check_settings(model)
    _check_images(agreed["inputs"], model.name)
    source = loading.resolve_source(model.name, root)
    library = open_backbone(source, model, HeadLabels())
    with loading.explain_load_errors(source):
        preprocessing = library.preprocessing()
    if size:
        preprocessing = preprocessing.with_size(size)
        _check_size(model, root, preprocessing)
    agreed = agreed | {"inputs": agreed["inputs"] | preprocessing.as_agreement()}
    if model.has_frozen_base:
        agreed[BASE_PIN_KEY] = loading.pin_weights(source, model).model_dump()
    return agreed


def _check_settings(model: ModelSettings) -> None:
    if model.init:
        raise InputError("model.init is not for a pretrained model. Remove it, or model.name.")
    if model.head:
        raise InputError("A pretrained model's head is one linear layer. Remove model.head.")
    if model.quantize:
        raise InputError("model.quantize is only for models of text. Remove it.")


def _check_images(inputs: Agreement, name: str) -> None:
    if inputs.get("slices") or inputs["channels"] not in (1, 3):
        found = "are volumes" if inputs.get("slices") else f"have {inputs['channels']} channels"
        raise InputError(
            f"{name} takes flat images in grey or RGB, but the sites' images {found}. "
            'Set model.name = "cnn" or "resnet18".'
        )


def _check_size(model: ModelSettings, root: Path, preprocessing: Preprocessing) -> None:
    """Run a blank image through the backbone, so that a size that it cannot take is explained."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        network = BackboneLoader(model, root, HeadLabels(), preprocessing).build().eval()
        try:
            network(torch.zeros(1, 3, preprocessing.height, preprocessing.width))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"{model.name} cannot take images of {preprocessing.height} by "
                f"{preprocessing.width} pixels. Remove task.image_size. The cause: {error}"
            ) from error
