"""The vision models of transformers, such as DINOv2, ViT, ConvNeXt and Swin."""

import inspect
import json
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potluck.core.errors import InputError, abbreviate
from potluck.core.validation import validate
from potluck.models.backbones.library import BackboneLibrary, UsageCode
from potluck.models.backbones.preprocessing import Preprocessing
from potluck.models.huggingface import loading, memory
from potluck.models.settings import DEFAULT_BACKBONE

_PROCESSOR_FILE = "preprocessor_config.json"
_AUTO_CLASS = "AutoModelForImageClassification"
_CONVNEXT_UNCROPPED_SIDE = 384
"""From this size up, ConvNeXt's image processor resizes the whole image, and crops nothing."""


class TransformersModel(BackboneLibrary):
    """A model that transformers can give a head for image classification."""

    @cached_property
    def _stored_config(self) -> Any:
        """The model's configuration, with `model.args` applied."""
        with loading.explain_load_errors(self.source) as transformers:
            config = loading.read_config(self.source, self.settings)
            suits = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        if not suits:
            raise InputError(
                f"model.name: {self.settings.name} is a {config.model_type} model, which cannot "
                f'classify images. Choose one that can, such as "{DEFAULT_BACKBONE}".'
            )
        if getattr(config, "quantization_config", None):
            raise InputError(f"model.name: {self.settings.name} is quantised. Name its original.")
        return config

    def preprocessing(self) -> Preprocessing:
        self._stored_config  # noqa: B018 - read first, because its errors explain more
        with loading.explain_load_errors(self.source) as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(
                self.source, revision=self.settings.revision, trust_remote_code=False
            )
            steps = validate(Preprocessing, _read_steps(processor.to_dict()), _PROCESSOR_FILE)
            standard = transformers.BitImageProcessor(**_processor_settings(steps))
            is_reproduced = _give_same_pixels(processor, standard)
        if not is_reproduced:
            raise InputError(
                f"model.name: {self.settings.name} prepares images in a way that Potluck lacks. "
                "It can only resize them, crop their centre, and normalise their channels. "
                f'Choose another model, such as "{DEFAULT_BACKBONE}".'
            )
        return steps

    def stored_labels(self) -> list[str]:
        return [name for _, name in sorted((self._stored_config.id2label or {}).items())]

    def read(self) -> nn.Module:
        settings, config = self.settings, deepcopy(self._stored_config)
        config.update(self._config_changes)
        with loading.explain_load_errors(self.source) as transformers:
            auto = getattr(transformers, _AUTO_CLASS)
            with torch.device("meta"):
                outline = auto.from_config(deepcopy(config), trust_remote_code=False)
            memory.check_weights_fit(outline, settings)
            model, untrained = loading.read_weights(
                auto, self.source, config, torch.float32, settings
            )
        head = f"{self.head_name(model)}."
        if lacking := [name for name in untrained if not name.startswith(head)]:
            raise InputError(
                f"model.name: {settings.name} has no weights that fit {abbreviate(lacking, 4)}. "
                "Choose another model, or set model.pretrained = false to start from scratch."
            )
        if settings.gradient_checkpointing:
            loading.enable_gradient_checkpointing(model, settings.name)
        network: nn.Module = model
        return network

    def head_name(self, model: nn.Module) -> str:
        """Return the head's name. Without labels, that is the name of an identity in its place."""
        kind = nn.Linear if self.labels.names else nn.Identity
        heads: list[str] = [
            name
            for name, module in model.named_modules()
            if isinstance(module, kind) and name.partition(".")[0] in ("classifier", "head")
        ]
        if len(heads) != 1 or hasattr(model, "dist_head"):
            raise InputError(
                f"model.name: {self.settings.name} does not end in one linear layer that can be "
                f'replaced. Choose another model, such as "{DEFAULT_BACKBONE}".'
            )
        return heads[0]

    def run(self, model: nn.Module, pixels: Tensor) -> Tensor:
        outputs: Tensor = model(pixel_values=pixels, **self._forward_options).logits
        return outputs

    def write(self, model: Any, folder: Path, preprocessing: Preprocessing) -> None:
        with loading.quiet_transformers():
            model.save_pretrained(folder)

    def write_companions(self, folder: Path, preprocessing: Preprocessing) -> None:
        settings = _processor_settings(preprocessing)
        text = json.dumps({"image_processor_type": "BitImageProcessor"} | settings, indent=2)
        (folder / _PROCESSOR_FILE).write_text(text + "\n", encoding="utf-8")

    def usage(self, preprocessing: Preprocessing, base: bool) -> UsageCode:
        arguments = '"."'
        if base:
            named = self.settings.args | self._config_changes | {"ignore_mismatched_sizes": True}
            named |= {"dtype": "float32"}
            if not Path(self.source).is_dir():
                named["revision"] = self.settings.revision
            arguments = ", ".join([repr(self.source), *(f"{k}={v!r}" for k, v in named.items())])
        options = "".join(f", {key}={value}" for key, value in self._forward_options.items())
        return UsageCode(
            ["PyTorch", "transformers", "Pillow"],
            f"from transformers import AutoImageProcessor, {_AUTO_CLASS}",
            f"model = {_AUTO_CLASS}.from_pretrained({arguments})",
            'inputs = AutoImageProcessor.from_pretrained(".")(image, return_tensors="pt")\n'
            f"outputs = model(**inputs{options}).logits",
        )

    @property
    def _config_changes(self) -> dict[str, Any]:
        """The values that the task's labels set in the model's configuration."""
        names = self.labels.names
        return {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
            "problem_type": self.labels.problem_type,
        }

    @cached_property
    def _forward_options(self) -> dict[str, bool]:
        """The arguments that let a transformer take another image size than it was trained on."""
        with loading.quiet_transformers() as transformers:
            kind = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(self._stored_config)]
        kind = kind[0] if isinstance(kind, tuple) else kind  # DeiT also has one with a teacher
        known = inspect.signature(kind.forward).parameters
        return {option: True for option in ["interpolate_pos_encoding"] if option in known}


def _read_steps(processor: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Preprocessing`, given the settings of an image processor."""
    from PIL import Image

    resize_to = size = _read_size(processor["size"])
    if processor.get("do_center_crop"):
        size = _read_size(processor["crop_size"])
    elif isinstance(size, int) and processor.get("crop_pct") and size < _CONVNEXT_UNCROPPED_SIDE:
        resize_to = int(size / processor["crop_pct"])
    elif isinstance(size, int):
        resize_to = (size, size)
    height, width = (size, size) if isinstance(size, int) else size
    normalizes = processor.get("do_normalize")
    return {
        "height": height,
        "width": width,
        "resize_to": resize_to,
        "filter": Image.Resampling(processor["resample"]).name.lower(),
        "mean": np.broadcast_to(processor["image_mean"] if normalizes else 0.0, 3).tolist(),
        "std": np.broadcast_to(processor["image_std"] if normalizes else 1.0, 3).tolist(),
    }


def _read_size(size: Mapping[str, int]) -> int | tuple[int, int]:
    """Return an image processor's size as the shorter side's length, or as height and width."""
    return size.get("shortest_edge") or (size["height"], size["width"])


def _processor_settings(steps: Preprocessing) -> dict[str, Any]:
    """Return the settings with which transformers' plainest image processor takes these steps."""
    from PIL import Image

    to = steps.resize_to
    return {
        "size": {"shortest_edge": to} if isinstance(to, int) else {"height": to[0], "width": to[1]},
        "do_center_crop": steps.crops,
        "crop_size": {"height": steps.height, "width": steps.width},
        "resample": int(Image.Resampling[steps.filter.upper()]),
        "image_mean": list(steps.mean),
        "image_std": list(steps.std),
    }


def _give_same_pixels(processor: Any, other: Any) -> bool:
    """Return whether two image processors agree on an oblong image of random colours."""
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (61, 83, 3), np.uint8))
    own, others = (p(image, return_tensors="pt")["pixel_values"] for p in (processor, other))
    return own.shape == others.shape and torch.allclose(own, others, atol=0.05)
