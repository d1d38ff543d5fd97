"""Train only a linear head on a frozen backbone, whose features are computed once for each image.

The network that trains is the head alone. So it is as cheap as a linear model of a table, and
record privacy covers it even if the backbone has batch norm.
"""

import hashlib
from collections import OrderedDict
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from potluck.data.arrow_cache import ArrowCache
from potluck.data.examples import Batch
from potluck.data.images import LazyPixels
from potluck.data.rows import Rows
from potluck.models.backbones.loader import BackboneLoader
from potluck.models.settings import ModelSettings
from potluck.tasks.inputs import ModelInputs
from potluck.tasks.network import BACKBONE_ROWS, SupervisedObjective, as_floats
from potluck.tasks.targets import Target

_CACHE = ArrowCache("features")


class FeatureExtractor:
    """Computes a frozen backbone's features in fp32, and keeps those of each image on disk.

    An image's features depend on no other image, so the state of the cache changes no result.
    """

    def __init__(self, backbone: BackboneLoader) -> None:
        self._backbone = copy(backbone)  # the objective's may go on to read a saved model
        self.device = torch.device("cpu")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_network"}

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the features of images as [images, features], on the CPU."""
        # The device, the threads and PyTorch's version affect the last bits.
        method = [self._identity, self.device.type, torch.get_num_threads(), torch.__version__]
        keys = [
            f"{method} {hashlib.sha256(image.contiguous().numpy().data).hexdigest()}"
            for image in pixels
        ]
        found = {
            index: torch.tensor(batch["feature"].to_numpy())
            for index, key in enumerate(keys)
            if (batch := _CACHE.read(key)) is not None
        }
        if missing := [index for index in range(len(keys)) if index not in found]:
            for index, features in zip(missing, self._compute(pixels[missing]), strict=True):
                _CACHE.write(keys[index], pa.record_batch({"feature": features.numpy()}))
                found[index] = features
        return torch.stack([found[index] for index in range(len(keys))])

    def _compute(self, pixels: Tensor) -> Tensor:
        """Run the backbone on batches of one fixed size, since the size affects the last bits."""
        size, parts = 1 if self.device.type == "cpu" else BACKBONE_ROWS, []
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for part in pixels.split(size):
                padded = as_floats(part[torch.arange(size) % len(part)]).to(self.device)
                parts.append(self._network.to(self.device)(padded)[: len(part)].cpu())
        return torch.cat(parts)

    @cached_property
    def _identity(self) -> str:
        """All that decides which features the backbone gives for an image."""
        backbone, settings = self._backbone, self._backbone.settings
        layers = [backbone.read_config_text(), settings.args]
        return repr([settings.base_sha256, layers, backbone.preprocessing])

    @cached_property
    def _network(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):  # this may happen in the middle of training
            network = self._backbone.build()
        network.set_submodule(self._backbone.head_name(network), nn.Identity())
        return network.eval()


class FeatureExamples:
    """Examples whose inputs are the features of images, each computed when it is first used."""

    def __init__(
        self, pixels: Tensor | LazyPixels, targets: Tensor, extract: FeatureExtractor
    ) -> None:
        self._pixels = pixels
        self._targets = targets
        self._extract = extract
        # Not one tensor that is filled in, because worker processes would share its memory.
        self._features: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._targets)

    def batch(self, indices: Tensor) -> Batch:
        wanted = indices.tolist()
        missing = sorted({index for index in wanted if index not in self._features})
        for start in range(0, len(missing), BACKBONE_ROWS):
            part = missing[start : start + BACKBONE_ROWS]
            features = self._extract(self._pixels.index_select(0, torch.tensor(part)))
            self._features.update(zip(part, features, strict=True))
        inputs = torch.stack([self._features[index] for index in wanted])
        return Batch(inputs, self._targets[indices], len(wanted))


class LinearProbeObjective(SupervisedObjective):
    """Trains a head on a frozen backbone's features, and saves the backbone with that head."""

    gains_from_bf16 = False
    _backbone: BackboneLoader

    def __init__(
        self, inputs: ModelInputs, target: Target, model: ModelSettings, root: Path
    ) -> None:
        super().__init__(inputs, target, model, root)
        self._extract = FeatureExtractor(self._backbone)

    def build(self) -> nn.Module:
        """Return the head alone, nested so that its tensors are named as in the whole network."""
        network = self._backbone.build()
        self.values_outside_network = sum(p.numel() for p in network.parameters())
        path = self._backbone.head_name(network)
        head = network.get_submodule(path)
        for name in reversed(path.split(".")):
            head = nn.Sequential(OrderedDict({name: head}))
        return head

    def place_network_on_device(self, model: nn.Module, device: torch.device) -> nn.Module:
        self._extract.device = device
        return model.to(device)

    def encode(self, rows: Rows) -> FeatureExamples:  # type: ignore[override]
        pixels = self.inputs.encode_lazily(rows)
        return FeatureExamples(pixels, self.target.encode(rows), self._extract)

    def describe(self) -> dict[str, str]:
        cost = "frozen; the first round computes each image's features, unless they are cached"
        return super().describe() | {"Backbone": cost}

    def save(self, model: nn.Module, folder: Path) -> None:
        network = self._backbone.build()
        network.load_state_dict(network.state_dict() | model.state_dict())
        super().save(network, folder)
