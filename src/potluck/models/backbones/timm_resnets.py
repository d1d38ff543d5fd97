"""timm's ResNets, which load into Potluck's own ResNet, so that timm is not needed."""

import inspect
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from potluck.core import messages
from potluck.core.errors import InputError, abbreviate
from potluck.core.validation import validate
from potluck.models.backbones.library import BackboneLibrary, HeadLabels, UsageCode
from potluck.models.backbones.preprocessing import Preprocessing
from potluck.models.huggingface import weight_files
from potluck.models.networks import resnet
from potluck.models.settings import ModelSettings
from potluck.models.spec import NETWORK_FILE

_ARCHITECTURES: dict[str, type[resnet.ResNet18]] = {
    "resnet18": resnet.ResNet18,
    "resnet34": resnet.ResNet34,
    "resnet50": resnet.ResNet50,
    "resnet101": resnet.ResNet101,
    "resnet152": resnet.ResNet152,
}
_IMAGENET_SHAPE = (3, 224, 224)
"""The shape that the network is built for. It gives the stem that timm has, for any image size."""
_HEAD = "fc"


def is_timm_config(config: Mapping[str, Any]) -> bool:
    """Return whether the contents of a `config.json` describe a model of timm."""
    return "architecture" in config and "pretrained_cfg" in config


class TimmResNet(BackboneLibrary):
    """A plain ResNet in timm's format: `config.json` and `model.safetensors`."""

    def __init__(
        self, source: str, settings: ModelSettings, labels: HeadLabels, config: Mapping[str, Any]
    ) -> None:
        """`config` holds the contents of the model's `config.json`."""
        super().__init__(source, settings, labels)
        self._config = config
        is_plain = not config.get("model_args") and config.get("global_pool", "avg") == "avg"
        if not (is_plain and config["architecture"] in _ARCHITECTURES):
            raise InputError(
                f"model.name: {settings.name} is timm's {config['architecture']}, but of timm's "
                f"models only these load, with no changes to their layers: "
                f"{', '.join(_ARCHITECTURES)}. Choose one, or a model of transformers such as "
                '"google/vit-base-patch16-224".'
            )
        if settings.args or settings.gradient_checkpointing:
            key = "args" if settings.args else "gradient_checkpointing"
            raise InputError(f"model.{key} is not for timm's ResNets. Remove it.")
        self._network = _ARCHITECTURES[config["architecture"]]

    def preprocessing(self) -> Preprocessing:
        stored = self._config["pretrained_cfg"]
        _, height, width = stored["input_size"]
        resized = [int(side / stored["crop_pct"]) for side in (height, width)]
        squashes = stored.get("crop_mode") == "squash" or height != width
        steps = {
            "height": height,
            "width": width,
            "resize_to": resized if squashes else resized[0],
            "filter": stored["interpolation"],
            "mean": stored["mean"],
            "std": stored["std"],
        }
        return validate(Preprocessing, steps, "pretrained_cfg")

    def stored_labels(self) -> list[str]:
        return list(self._config.get("label_names") or [])

    def read(self) -> nn.Module:
        model = self._network(*_IMAGENET_SHAPE, len(self.labels.names) or None)
        if self.settings.pretrained is False:
            return model
        stored = load_file(self._weights_file())
        own = model.state_dict()
        fitting = {n: t for n, t in stored.items() if n in own and t.shape == own[n].shape}
        if lacking := [name for name in own if name not in fitting and not _is_optional(name)]:
            raise InputError(
                f"model.name: {self.settings.name} has no weights that fit "
                f"{abbreviate(lacking, 4)}. Choose another model."
            )
        model.load_state_dict(own | fitting)
        return model

    def head_name(self, model: nn.Module) -> str:
        return _HEAD

    def run(self, model: nn.Module, pixels: Tensor) -> Tensor:
        outputs: Tensor = model(pixels)
        return outputs

    def write(self, model: Any, folder: Path, preprocessing: Preprocessing) -> None:
        stored = self._config["pretrained_cfg"]
        steps = {key: value for key, value in stored.items() if not key.startswith("test_")}
        steps["input_size"] = [3, preprocessing.height, preprocessing.width]
        steps["num_classes"] = len(self.labels.names)
        if not preprocessing.crops:
            steps |= {"crop_mode": "squash", "crop_pct": 1.0}
        config = {
            "architecture": self._config["architecture"],
            "num_classes": len(self.labels.names),
            "num_features": self._network.stages[-1][0],
            "label_names": self.labels.names,
            "pretrained_cfg": steps,
        }
        text = json.dumps(config, indent=2) + "\n"
        (folder / weight_files.CONFIG_FILE).write_text(text, encoding="utf-8")
        path = folder / weight_files.WEIGHTS_FILE
        messages.save_tensors(model.state_dict(), path, {"format": "pt"})

    def write_companions(self, folder: Path, preprocessing: Preprocessing) -> None:
        shutil.copyfile(inspect.getfile(resnet), folder / NETWORK_FILE)

    def usage(self, preprocessing: Preprocessing, base: bool) -> UsageCode:
        packages, name = ["PyTorch", "safetensors", "NumPy", "Pillow"], self._network.__name__
        imports = "import numpy as np\nfrom safetensors.torch import load_file\n"
        arguments = ", ".join(map(str, (*_IMAGENET_SHAPE, len(self.labels.names) or None)))
        loading = f"model = {name}({arguments})\n"
        file = repr(weight_files.WEIGHTS_FILE)
        if not base:
            loading += f"model.load_state_dict(load_file({file}))"
        else:
            if Path(self.source).is_dir():
                loading += f"base = load_file({self.source!r} + '/' + {file})\n"
            else:
                packages.append("huggingface_hub")
                imports += "from huggingface_hub import hf_hub_download\n"
                where = f"{self.source!r}, {file}, revision={self.settings.revision!r}"
                loading += f"base = load_file(hf_hub_download({where}))\n"
            loading += (
                f'body = {{key: value for key, value in base.items() if key[:3] != "{_HEAD}."}}\n'
                "model.load_state_dict(body, strict=False)"
            )
        running = (
            f"{preprocessing.resizing_source()}\n\n"
            "pixels = torch.tensor(np.array(resize(image))) / 255\n"
            f"pixels = (pixels - torch.tensor({preprocessing.mean})) "
            f"/ torch.tensor({preprocessing.std})\n"
            "outputs = model(pixels.permute(2, 0, 1)[None])"
        )
        return UsageCode(packages, f"{imports}from network import {name}", loading, running)

    def _weights_file(self) -> Path:
        return weight_files.find_file(
            self.source, weight_files.WEIGHTS_FILE, self.settings.revision
        )


def _is_optional(tensor: str) -> bool:
    """Return whether a file may lack a tensor: the head's, or batch norm's count of batches."""
    return tensor.startswith(f"{_HEAD}.") or tensor.endswith(".num_batches_tracked")
