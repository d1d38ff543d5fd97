"""The objectives on tables and images, whose network is built in, pretrained or the user's own."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from potluck.core import markers
from potluck.core.errors import InputError
from potluck.data.examples import Batch, Examples
from potluck.data.images import LazyPixels, join_pixels
from potluck.data.rows import Rows
from potluck.models.backbones.library import HeadLabels
from potluck.models.backbones.loader import BackboneLoader, merge_adapter
from potluck.models.networks import NETWORKS
from potluck.models.settings import DEFAULT_BACKBONE, ModelSettings
from potluck.models.spec import (
    NETWORK_FILE,
    EncoderWithHead,
    ModelSpec,
    check_output_shape,
    count_features,
    resolve_model,
)
from potluck.tasks import metrics
from potluck.tasks.base import Objective
from potluck.tasks.inputs import ModelInputs
from potluck.tasks.learner import MODEL_FILE, Observer, Tally
from potluck.tasks.targets import Target
from potluck.tasks.vision.augmentation import SupervisedAugmentation
from potluck.tasks.vision.backbones import are_photographs
from potluck.tasks.warm_start import WarmStart

PREDICT_ROWS = 256
BACKBONE_ROWS = 32
"""How many images go through a pretrained model at once, outside training."""

_MAX_PIXEL = torch.tensor(255.0)
_README = """\
# A model trained with Potluck

It needs only PyTorch and safetensors. In this folder:

```python
import torch
from safetensors.torch import load_file

from network import {name}

model = {call}
model.load_state_dict(load_file("{file}"))
model.eval()

inputs = torch.zeros(1, {shape})  # a batch of float32, prepared as below
outputs = model(inputs)
```

## Inputs

{inputs}

## Outputs

{outputs}
"""


class NetworkObjective(Objective):
    """The base of objectives that build, save and load the network that `[model]` names.

    If `target` is None, there are no labels to predict, and the network is an encoder, which
    returns features.
    """

    def __init__(
        self, inputs: ModelInputs, target: Target | None, model: ModelSettings, root: Path
    ) -> None:
        self.inputs = inputs
        self._target = target
        self._settings = model
        self._root = root
        self._spec: ModelSpec | None = None
        self._backbone: BackboneLoader | None = None
        if inputs.preprocessing:
            labels = HeadLabels(target.names, target.problem_type) if target else HeadLabels()
            self._backbone = BackboneLoader(model, root, labels, inputs.preprocessing)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spec": None}  # a class from a user's file does not pickle

    @property
    def gains_from_bf16(self) -> bool:
        return bool(self._backbone)

    def build(self) -> nn.Module:
        if self._backbone:
            return self._backbone.build()
        network, settings = self._model_spec().build(), self._settings
        if settings.init:
            warm_start = WarmStart(settings.init, self._root)
            warm_start.check_compatible(settings.init_sha256, self.inputs, self._network_target)
            warm_start.load_into(network)
        return self._add_head(network)

    def count_features(self, encoder: nn.Module) -> int:
        """Return how many features an encoder gives for one row of these inputs."""
        return count_features(encoder, self._settings.name, self.inputs.shape)

    def forward_rows(self, model: nn.Module, rows: Rows, device: torch.device) -> Tensor:
        """Return the model's outputs for all the rows, on the CPU."""
        model.to(device).eval()
        self.inputs.warn_of_unfamiliar(rows)
        at_once = BACKBONE_ROWS if self._backbone else PREDICT_ROWS
        parts = self.inputs.encode_lazily(rows).split(at_once)
        with torch.no_grad():
            return torch.cat(
                [forward(model, as_floats(part.contiguous()).to(device)).cpu() for part in parts]
            )

    def describe(self) -> dict[str, str]:
        return self.inputs.describe()

    @abstractmethod
    def explain_outputs(self) -> str:
        """Explain what the saved network returns, in Markdown."""

    def save(self, model: nn.Module, folder: Path) -> None:
        """Write the weights, the network's source and a README on how to use them."""
        if self._backbone:
            self._backbone.save(model, folder, self.inputs.instructions(), self.explain_outputs())
            return
        super().save(model, folder)
        spec = self._model_spec()
        for name, source in spec.sources.items():
            (folder / name).write_bytes(source)
        call = (
            model.constructor_source(spec.constructor_source)
            if isinstance(model, EncoderWithHead)
            else spec.constructor_source
        )
        readme = _README.format(
            name=spec.name,
            call=call,
            file=MODEL_FILE,
            shape=", ".join(map(str, self.inputs.shape)),
            inputs=self.inputs.instructions(),
            outputs=self.explain_outputs(),
        )
        (folder / "README.md").write_text(readme, encoding="utf-8")

    def load(self, folder: Path) -> nn.Module:
        """Read a saved model. From then on, this objective uses that folder's network source."""
        if self._backbone:
            return self._backbone.load(folder)
        self._spec = self._resolve_spec(saved=folder)
        model = self._add_head(self._spec.build())
        load_saved_weights(model, folder)
        return model

    def merge_adapter_weights(self, model: nn.Module) -> nn.Module:
        return merge_adapter(model) if self._backbone else model

    @property
    def _network_target(self) -> Target | None:
        """What the network's own last layer predicts, or None if `model.head` replaces it."""
        return self._target if self._settings.head is None else None

    def _add_head(self, network: nn.Module) -> nn.Module:
        """Add any head that `model.head` asks for, or else check the outputs of the network."""
        settings, target = self._settings, self._target
        if target and settings.head is not None:
            widths = [self.count_features(network), *settings.head, target.widths[0]]
            return EncoderWithHead(network, widths, bool(settings.freeze))
        if settings.freeze:
            raise InputError("model.freeze leaves nothing to train. Set model.head = [].")
        if target and settings.name not in NETWORKS:
            check_output_shape(network, settings.name, self.inputs.shape, target.widths)
        return network

    def _model_spec(self) -> ModelSpec:
        self._spec = self._spec or self._resolve_spec()
        return self._spec

    def _resolve_spec(self, saved: Path | None = None) -> ModelSpec:
        outputs = self._network_target.widths[0] if self._network_target else None
        return resolve_model(self._settings, self._root, self.inputs.shape, outputs, saved)


def load_saved_weights(model: nn.Module, folder: Path) -> None:
    """Give a network the weights in a model's folder, from whose source it was built."""
    try:
        model.load_state_dict(load_file(folder / MODEL_FILE))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"Cannot load {folder / MODEL_FILE} into the {NETWORK_FILE} beside it: {error}"
        ) from error


def as_floats(inputs: Tensor) -> Tensor:
    """Return inputs as floats, with uint8 pixels scaled to [0, 1]."""
    return inputs.float().div_(_MAX_PIXEL) if inputs.dtype is torch.uint8 else inputs


def forward(model: nn.Module, inputs: Tensor) -> Tensor:
    """Run the model, and return its outputs as float32 of [rows, width]."""
    outputs: Tensor = model(inputs)
    if outputs.ndim != 2:
        outputs = outputs.reshape(inputs.shape[0], -1)
    return outputs if outputs.dtype is torch.float32 else outputs.float()


@dataclass(frozen=True)
class TensorExamples:
    """Examples as one tensor of inputs and one of targets. Large images are decoded on demand."""

    inputs: Tensor | LazyPixels
    """The inputs: float32, or uint8 pixels that each batch scales to [0, 1]."""
    targets: Tensor

    def __len__(self) -> int:
        return self.targets.shape[0]

    def batch(self, indices: Tensor) -> Batch:
        inputs = as_floats(self.inputs.index_select(0, indices))
        return Batch(inputs, self.targets.index_select(0, indices), indices.shape[0])

    def prefetch_batches(self, order: Sequence[Tensor]) -> None:
        if isinstance(self.inputs, LazyPixels):
            self.inputs.prefetch_batches(order)


class SupervisedObjective(NetworkObjective):
    """The objective of classification and regression on tables and images."""

    def __init__(
        self,
        inputs: ModelInputs,
        target: Target,
        model: ModelSettings,
        root: Path,
        augment: SupervisedAugmentation | None = None,
    ) -> None:
        super().__init__(inputs, target, model, root)
        self.target = target
        self._augment = augment

    def build(self) -> nn.Module:
        model = super().build()
        if self._augment:
            self._augment.attach_to(model)
        return model

    @markers.encodes_row_by_row
    def encode(self, rows: Rows) -> TensorExamples:
        return TensorExamples(self.inputs.encode_lazily(rows), self.target.encode(rows))

    def concatenate_examples(self, parts: Sequence[Examples]) -> Examples:
        tensors = [part for part in parts if isinstance(part, TensorExamples)]
        if len(tensors) < len(parts) or len({part.inputs.dtype for part in tensors}) > 1:
            return super().concatenate_examples(parts)
        inputs = join_pixels([part.inputs for part in tensors])
        return TensorExamples(inputs, torch.cat([part.targets for part in tensors]))

    @markers.loss_of_outputs
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.target.loss(forward(model, batch.inputs), batch.targets)

    def tally(self, model: nn.Module, batches: Iterable[Batch], observe: Observer | None) -> Tally:
        return metrics.sum_tallies(self._tally(model, batch, observe) for batch in batches)

    def _tally(self, model: nn.Module, batch: Batch, observe: Observer | None) -> Tally:
        outputs, targets = forward(model, batch.inputs).detach().cpu(), batch.targets.cpu()
        return self.target.tally_batch(outputs, targets, observe)

    def metrics(self, tally: Tally) -> dict[str, float]:
        return metrics.compute_metrics(tally)

    def predict(self, model: nn.Module, rows: Rows, device: torch.device) -> pa.Table:
        return pa.table(self.target.predictions(self.forward_rows(model, rows, device)))

    def describe(self) -> dict[str, str]:
        return self.target.describe() | self.inputs.describe()

    def warnings(self) -> list[str]:
        found = self.target.warnings() + self.inputs.warnings()
        if self._settings.name in ("linear", "mlp") and are_photographs(self.inputs.shape):
            found.append(
                f"The model {self._settings.name!r} has weights for every pixel, and learns little "
                f'from images this large. Set model.name = "{DEFAULT_BACKBONE}" and '
                'model.freeze = true, or model.name = "cnn".'
            )
        return found

    def verbatim_input_columns(self) -> list[str]:
        return self.inputs.verbatim_columns()

    def explain_outputs(self) -> str:
        return self.target.instructions()
