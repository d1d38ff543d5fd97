"""Build, save and load a backbone, whether it is frozen, has LoRA adapters or trains in full."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from potluck.core.errors import import_extra
from potluck.models.backbones.library import BackboneLibrary, HeadLabels
from potluck.models.backbones.preprocessing import Preprocessing
from potluck.models.backbones.timm_resnets import TimmResNet, is_timm_config
from potluck.models.backbones.transformers_models import TransformersModel
from potluck.models.huggingface import adapters, loading, weight_files
from potluck.models.settings import ModelSettings

_README = """\
# A model trained with Potluck

It needs only {packages}. In this folder:

```python
import torch
from PIL import Image, ImageOps
{imports}

{loading}
model.eval()

image = ImageOps.exif_transpose(Image.open("image.jpg"))

{running}
```

## Inputs

{inputs}

## Outputs

{outputs}
"""


class BackboneNetwork(nn.Module):
    """A backbone with its head. It takes pixels from 0 to 1, and normalises them itself."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: nn.Module,
        run: Callable[[nn.Module, Tensor], Tensor],
        preprocessing: Preprocessing,
    ) -> None:
        """`run` is a function that returns the outputs of `model` for normalised pixels."""
        super().__init__()
        self.model = model
        self._run = run
        self._always_evaluating: list[nn.Module] = []
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        # On a CPU only training uses 16 bits, so that scores are those of the exported model.
        is_exact = not self.training and torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False) if is_exact else nullcontext():
            return self._run(self.model, (pixels - self.mean) / self.std)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but leave the parts that are frozen in evaluation mode."""
        super().train(mode)
        for module in self._always_evaluating:
            module.eval()
        return self

    def freeze_all_but(self, head: str) -> None:
        """Train only the layer with this name. The rest then has no dropout either."""
        self.model.requires_grad_(False).get_submodule(head).requires_grad_()
        self.freeze_batch_norm()
        self._always_evaluating = [self.model]

    def freeze_batch_norm(self) -> None:
        """Keep the statistics of batch norm as they are.

        They become frozen parameters, because buffers would travel in every round.
        """
        for layer in self.model.modules():
            if isinstance(layer, _BatchNorm):
                self._always_evaluating.append(layer)
                for name, statistic in list(layer.named_buffers()):
                    setattr(layer, name, nn.Parameter(statistic, requires_grad=False))


def open_backbone(source: str, settings: ModelSettings, labels: HeadLabels) -> BackboneLibrary:
    """Return the reader that suits the files in a folder, or those of a model on the Hub."""
    import_extra("transformers", "vision")  # so that an error names this extra, and not "text"
    with loading.explain_load_errors(source):
        loading.refuse_adapter(source)
        file = weight_files.find_file(source, weight_files.CONFIG_FILE, settings.revision)
        if is_timm_config(config := json.loads(file.read_bytes())):
            return TimmResNet(source, settings, labels, config)
    return TransformersModel(source, settings, labels)


class BackboneLoader:
    """Reads the backbone that `model.name` gives as a folder or a Hub id, when it is needed."""

    def __init__(
        self, settings: ModelSettings, root: Path, labels: HeadLabels, preprocessing: Preprocessing
    ) -> None:
        self.settings = settings
        self.preprocessing = preprocessing
        self._source = loading.resolve_source(settings.name, root)
        self._labels = labels

    @cached_property
    def _library(self) -> BackboneLibrary:
        return open_backbone(self._source, self.settings, self._labels)

    def read_config_text(self) -> str:
        """Return the backbone's `config.json`, which describes its layers."""
        file = weight_files.find_file(
            self._source, weight_files.CONFIG_FILE, self.settings.revision
        )
        return file.read_text(encoding="utf-8")

    def head_name(self, network: BackboneNetwork) -> str:
        """Return the name of the head in a network that has no adapter."""
        return f"model.{self._library.head_name(network.model)}"

    def build(self) -> BackboneNetwork:
        """Return the network to train. A new head starts at zero, so it disturbs no features."""
        model, library, settings = self._read(), self._library, self.settings
        head = library.head_name(model)
        if settings.pretrained is not False and library.stored_labels() != self._labels.names:
            for parameter in model.get_submodule(head).parameters():
                nn.init.zeros_(parameter)
        if settings.lora:
            trained = [head] if self._labels.names else []
            revision = None if Path(self._source).is_dir() else settings.revision
            model = adapters.attach_image_lora(
                model, settings.lora, trained, self._source, revision
            )
        network = BackboneNetwork(model, library.run, self.preprocessing)
        if settings.lora:
            network.freeze_batch_norm()
        elif settings.freeze:
            network.freeze_all_but(head)
        return network

    def save(self, network: Any, folder: Path, inputs: str, outputs: str) -> None:
        """Write a network, or only its adapter if it has one, in its own library's format.

        `inputs` and `outputs` explain those in Markdown, for the README.
        """
        model, library, preprocessing = network.model, self._library, self.preprocessing
        if has_adapter := adapters.has_adapter(model):
            with loading.quiet_transformers():
                model.save_pretrained(folder, save_embedding_layers=False)
        else:
            library.write(model, folder, preprocessing)
        library.write_companions(folder, preprocessing)
        code = library.usage(preprocessing, base=has_adapter)
        *packages, last = code.packages + ["peft"] * has_adapter
        readme = _README.format(
            packages=f"{', '.join(packages)} and {last}",
            imports="from peft import PeftModel\n" * has_adapter + code.imports,
            loading=code.loading + '\nmodel = PeftModel.from_pretrained(model, ".")' * has_adapter,
            running=code.running,
            inputs=inputs,
            outputs=outputs,
        )
        (folder / "README.md").write_text(readme, encoding="utf-8")

    def load(self, folder: Path) -> BackboneNetwork:
        """Read the network that `save` wrote. From then on, this loader uses that folder."""
        changes: dict[str, Any] = {"pretrained": None, "gradient_checkpointing": None}
        if has_adapter := (adapter := folder / adapters.CONFIG_FILE).exists():
            saved = json.loads(adapter.read_bytes())
            self._source = saved["base_model_name_or_path"]
            changes["revision"] = saved.get("revision")
        else:  # the saved configuration includes model.args
            self._source = str(folder)
            changes |= {"args": {}, "base_sha256": None}
        self.settings = self.settings.model_copy(update=changes)
        vars(self).pop("_library", None)
        model = adapters.load_adapter(self._read(), folder) if has_adapter else self._read()
        return BackboneNetwork(model, self._library.run, self.preprocessing)

    def _read(self) -> nn.Module:
        library = self._library
        with loading.explain_load_errors(self._source):
            loading.check_digest(self._source, self.settings)
            return library.read()


def merge_adapter(network: Any) -> nn.Module:
    """Return a loaded `BackboneNetwork` with any adapter folded into its weights."""
    if adapters.has_adapter(network.model):
        network.model = network.model.merge_and_unload()
    merged: nn.Module = network
    return merged
