"""Build, check, save and load a segmentation's network: the U-Net, or the user's own."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from potluck.core.errors import InputError, import_extra
from potluck.core.setup import Agreement
from potluck.core.usercode import is_reference
from potluck.models.networks import UNET
from potluck.models.settings import ModelSettings
from potluck.models.spec import ModelSpec, check_pixel_outputs, load_spec
from potluck.tasks.learner import MODEL_FILE
from potluck.tasks.network import load_saved_weights
from potluck.tasks.segmentation.cases import CaseFormat
from potluck.tasks.segmentation.classes import format_value
from potluck.tasks.segmentation.patches import PADDING
from potluck.tasks.warm_start import WarmStart

FIRST_WIDTH = 16
"""The channels of the default U-Net's first level. Each further level has twice as many."""

_README = """\
# A segmentation model trained with Potluck

It needs only PyTorch, MONAI and safetensors. In this folder:

```python
import torch
from monai.inferers import sliding_window_inference
from safetensors.torch import load_file

from network import {name}

model = {call}
model.load_state_dict(load_file("{file}"))
model.eval()

inputs = torch.zeros(1, {shape})  # one image of any size, as float32, prepared as below
with torch.no_grad():
    outputs = sliding_window_inference(
        inputs, {patch}, 1, model, {overlap}, mode="gaussian", cval={padding}
    )
classes = outputs.argmax(dim=1)
```

## Inputs

The model takes {grid}.
{axes}
Values are {intensity}. So they lie from 0 to 1, and any beyond that are clipped.

## Outputs

Each pixel gets a logit for each class. These are the classes in order, with their values in a mask:

{classes}
"""
_AXES = {
    2: "An image's axes are its height and its width.",
    3: "A volume's axes must point to the patient's head, back and left, in that order.",
}


class SegmentationWarmStart(WarmStart):
    """The earlier segmentation model that `model.init` names."""

    def _read_agreement(self) -> None:
        if "grid" not in self._agreed:
            raise InputError(f"model.init: {self._init} is no segmentation. Give one that is.")
        self._format = CaseFormat.from_agreement(self._agreed)

    def _describe_data(self) -> str:
        return self._format.grid.describe()

    def keep_format(self, agreed: Agreement, stated: Collection[str]) -> Agreement:
        """Return the earlier model's agreement, since its weights fit only that.

        `agreed` is this run's own agreement, and `stated` names the keys that `[task]` sets. Such
        a key must not contradict the earlier model.
        """
        earlier, own = self._format, CaseFormat.from_agreement(agreed)
        pairs = {
            "classes": (earlier.classes.values, own.classes.values),
            "ignore": (earlier.classes.ignored, own.classes.ignored),
            "spacing": (earlier.grid.spacing, own.grid.spacing),
            "image_size": (earlier.grid.size, own.grid.size),
            "patch_size": (earlier.grid.patch, own.grid.patch),
            "intensity": (earlier.intensity, own.intensity),
        }
        for key, (before, now) in pairs.items():
            if key in stated and before != now:
                raise InputError(
                    f"model.init: {self._init} was trained with another task.{key}, and its "
                    "weights fit only that. Remove the key."
                )
        return self._agreed | ({"classes": agreed["classes"]} if "classes" in stated else {})


class SegmentationNetwork:
    """The network that a recipe's `[model]` names, for one agreed format of images and classes."""

    def __init__(self, format: CaseFormat, settings: ModelSettings, root: Path) -> None:
        if settings.name != UNET and not is_reference(settings.name):
            raise InputError(
                f"model.name: {settings.name!r} does not segment. Set it to {UNET!r}, or name a "
                'network of your own as "file.py:Class".'
            )
        self._format = format
        self._settings = settings
        self._root = root
        self._saved: Path | None = None
        """The folder of a loaded model, whose copy of the network's source is used from then on."""

    def build(self) -> nn.Module:
        """Return a new network, with the weights of `model.init` if that is set."""
        network, settings = self._untrained(), self._settings
        if settings.init:
            warm_start = SegmentationWarmStart(settings.init, self._root)
            warm_start.check_digest(settings.init_sha256)
            warm_start.load_into(network)
        return network

    def load(self, folder: Path) -> nn.Module:
        """Read a saved model."""
        self._saved = folder
        network = self._untrained()
        load_saved_weights(network, folder)
        return network

    def write_source(self, folder: Path, overlap: float) -> None:
        """Write the network's source, and a README that predicts by windows of this `overlap`."""
        spec, grid, classes = self._spec(), self._format.grid, self._format.classes
        for name, source in spec.sources.items():
            (folder / name).write_bytes(source)
        readme = _README.format(
            name=spec.name,
            call=spec.constructor_source,
            file=MODEL_FILE,
            shape=", ".join(map(str, [grid.channels, *grid.patch])),
            patch=grid.patch,
            overlap=overlap,
            padding=PADDING,
            grid=grid.describe(),
            axes=_AXES[len(grid.patch)],
            intensity=self._format.intensity.describe(),
            classes="\n".join(
                f"- {name!r}: {format_value(values[0])}"
                for name, values in zip(classes.names, classes.values, strict=True)
            ),
        )
        (folder / "README.md").write_text(readme, encoding="utf-8")

    def _untrained(self) -> nn.Module:
        import_extra("monai", "imaging")
        network, grid, name = self._spec().build(), self._format.grid, self._settings.name
        if name != UNET:
            shape = (grid.channels, *grid.patch)
            check_pixel_outputs(network, name, shape, len(self._format.classes))
        return network

    def _spec(self) -> ModelSpec:
        grid = self._format.grid
        known: Mapping[str, Any] = {
            "dimensions": len(grid.patch),
            "channels": grid.channels,
            "outputs": len(self._format.classes),
        }
        if self._settings.name == UNET:
            hidden = self._settings.hidden
            strides = grid.strides(len(hidden) if hidden else None)
            hidden = hidden or [FIRST_WIDTH * 2**level for level in range(len(strides) + 1)]
            known = {**known, "hidden": hidden, "strides": strides}
        return load_spec(self._settings, self._root, known, self._saved)
