"""A network between agreed inputs and an agreed target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from potluck.core.errors import InputError
from potluck.data.rows import Rows
from potluck.models.blueprint import NETWORK_FILE, NETWORKS, Blueprint, draw
from potluck.models.probe import probe
from potluck.models.settings import ModelSettings
from potluck.tasks import metrics
from potluck.tasks.contract import MODEL_FILE, Batch, Examples, Objective, Observer, Tally
from potluck.tasks.inputs import Inputs
from potluck.tasks.targets import Target

PREDICT_ROWS = 256

_WHITE = torch.tensor(255.0)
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


@dataclass(frozen=True)
class TensorExamples:
    inputs: Tensor
    """float32, or uint8 pixels that each batch scales to [0, 1]."""
    targets: Tensor

    def __len__(self) -> int:
        return self.targets.shape[0]

    def batch(self, indices: Tensor) -> Batch:
        inputs = _as_floats(self.inputs.index_select(0, indices))
        return Batch(inputs, self.targets.index_select(0, indices), indices.shape[0])


class SupervisedObjective(Objective):
    def __init__(self, inputs: Inputs, target: Target, model: ModelSettings, root: Path) -> None:
        self.inputs = inputs
        self.target = target
        self._settings = model
        self._root = root
        self._blueprint: Blueprint | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blueprint": None}  # a class from a user's file does not pickle

    def build(self) -> nn.Module:
        model = self._drawn().build()
        if self._settings.name not in NETWORKS:
            probe(model, self._settings.name, self.inputs.shape, self.target.widths)
        return model

    def encode(self, rows: Rows) -> TensorExamples:
        return TensorExamples(self.inputs.encode(rows), self.target.encode(rows))

    def pool(self, parts: Sequence[Examples]) -> Examples:
        tensors = [part for part in parts if isinstance(part, TensorExamples)]
        if len(tensors) < len(parts) or len({part.inputs.dtype for part in tensors}) > 1:
            return super().pool(parts)
        inputs = torch.cat([part.inputs for part in tensors])
        return TensorExamples(inputs, torch.cat([part.targets for part in tensors]))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.target.loss(_forward(model, batch.inputs), batch.targets)

    def tally(self, model: nn.Module, batches: Iterable[Batch], observe: Observer | None) -> Tally:
        return metrics.add(self._tally(model, batch, observe) for batch in batches)

    def _tally(self, model: nn.Module, batch: Batch, observe: Observer | None) -> Tally:
        outputs, targets = _forward(model, batch.inputs).detach().cpu(), batch.targets.cpu()
        return self.target.measure(outputs, targets, observe)

    def metrics(self, tally: Tally) -> dict[str, float]:
        return metrics.summarise(tally)

    def predict(self, model: nn.Module, rows: Rows, device: torch.device) -> pa.Table:
        model.to(device).eval()
        with torch.no_grad():
            outputs = [
                _forward(model, _as_floats(part.contiguous()).to(device)).cpu()
                for part in self.inputs.encode(rows).split(PREDICT_ROWS)
            ]
        return pa.table(self.target.predictions(torch.cat(outputs)))

    def describe(self) -> dict[str, str]:
        return self.target.describe() | self.inputs.describe()

    def warnings(self) -> list[str]:
        return self.target.warnings() + self.inputs.warnings()

    def verbatim_columns(self) -> list[str]:
        return self.inputs.verbatim_columns()

    def save(self, model: nn.Module, folder: Path) -> None:
        super().save(model, folder)
        blueprint = self._drawn()
        for name, source in blueprint.sources.items():
            (folder / name).write_bytes(source)
        readme = _README.format(
            name=blueprint.name,
            call=blueprint.call,
            file=MODEL_FILE,
            shape=", ".join(map(str, self.inputs.shape)),
            inputs=self.inputs.instructions(),
            outputs=self.target.instructions(),
        )
        (folder / "README.md").write_text(readme, encoding="utf-8")

    def load(self, folder: Path) -> nn.Module:
        """From now on, this objective builds and saves the folder's copy of the network."""
        self._blueprint = self._draw(saved=folder)
        model = self.build()
        try:
            model.load_state_dict(load_file(folder / MODEL_FILE))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(
                f"Cannot load {folder / MODEL_FILE} into the {NETWORK_FILE} beside it: {error}"
            ) from error
        return model

    def _drawn(self) -> Blueprint:
        self._blueprint = self._blueprint or self._draw()
        return self._blueprint

    def _draw(self, saved: Path | None = None) -> Blueprint:
        return draw(self._settings, self._root, self.inputs.shape, self.target.widths[0], saved)


def _as_floats(inputs: Tensor) -> Tensor:
    return inputs.float().div_(_WHITE) if inputs.dtype is torch.uint8 else inputs


def _forward(model: nn.Module, inputs: Tensor) -> Tensor:
    """The outputs as float32 of [rows, width]."""
    outputs: Tensor = model(inputs)
    if outputs.ndim != 2:
        outputs = outputs.reshape(inputs.shape[0], -1)
    return outputs if outputs.dtype is torch.float32 else outputs.float()
