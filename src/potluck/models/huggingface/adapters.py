"""LoRA adapters, through PEFT.

Only plain LoRA is offered. Variants that change the base (PiSSA, OLoRA, LoftQ), the rank (AdaLoRA)
or the form of the update (DoRA) would not average or merge as B·A does.
"""

import logging
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from potluck.core.errors import InputError, import_extra, suggest
from potluck.models.settings import LoraSettings

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_TASK_TYPES = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "QuestionAnswering": "QUESTION_ANS",
}
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""The architectures in which PEFT refuses an adapter on a Mamba block's output."""


def attach_lora(
    model: Any, settings: LoraSettings, head: str, untrained: list[str], revision: str | None = None
) -> Any:
    """Freeze a model and add LoRA adapters to its linear layers.

    `head` is the kind of model, such as "CausalLM". `untrained` names the parameters for which the
    model's files had no weights. Some layers get no adapter and are not frozen: a head for
    classification or question answering, and the layers that hold `untrained` parameters.
    `revision` is saved with the adapter, as the version of the model on the Hub that it fits.
    """
    peft = _import_peft()
    fully_trained = {name.rpartition(".")[0] for name in untrained}
    if not head.endswith("LM"):
        body = (model.base_model_prefix, "shared", "encoder", "decoder")  # T5's may lie at the top
        heads = (item for item in model.named_children() if item[0] not in body)
        fully_trained = {
            name for name in fully_trained if name.startswith(f"{model.base_model_prefix}.")
        }
        fully_trained |= {name for name, module in heads if list(module.parameters())}
    layers = {
        name: layer
        for name, layer in adaptable_layers(model).items()
        if not any(f"{name}.".startswith(f"{outer}.") for outer in fully_trained)
    }
    config = peft.LoraConfig(
        task_type=_TASK_TYPES[head],
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=select_targets(list(layers), settings.targets),
        modules_to_save=sorted(fully_trained) or None,
        fan_in_fan_out=any(map(is_transposed_linear, layers.values())),
    )
    adapted = peft.get_peft_model(model, config, revision=revision)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapted


def attach_image_lora(
    model: nn.Module, settings: LoraSettings, heads: list[str], source: str, revision: str | None
) -> Any:
    """Freeze a network for images and add LoRA adapters, but train the layers `heads` in full.

    By default the linear layers get adapters. If there are none, as in a ResNet, the convolutions
    do. `source` and `revision` are saved with the adapter, to say which base model it fits.
    """
    inner = {name: layer for name, layer in model.named_modules() if name not in heads}
    linear = [name for name, layer in inner.items() if isinstance(layer, nn.Linear)]
    convolutions = [
        name
        for name, layer in inner.items()
        if isinstance(layer, nn.Conv2d) and layer.groups == 1  # a grouped one would not merge
    ]
    layers = linear + convolutions if settings.targets else linear or convolutions
    peft = _import_peft()
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        # As a pattern, because PEFT would take "conv1" in a list for every name that ends so.
        target_modules="|".join(map(re.escape, select_targets(layers, settings.targets))),
        modules_to_save=heads or None,
    )
    adapted = peft.get_peft_model(model, config, revision=revision)
    adapted.active_peft_config.base_model_name_or_path = source
    return adapted


def load_adapter(model: Any, folder: Path) -> Any:
    """Return the base model with the adapter that is saved in this folder."""
    if not (folder / WEIGHTS_FILE).is_file():  # PEFT would look for a pickle next
        raise InputError(f"{folder} has no {WEIGHTS_FILE}.")
    return _import_peft().PeftModel.from_pretrained(model, str(folder))


def _import_peft() -> Any:
    if find_spec("bitsandbytes"):  # PEFT would import it
        import_bitsandbytes()
    return import_extra("peft", "text")


@cache
def import_bitsandbytes() -> Any:
    """Import bitsandbytes without letting it download code.

    On some CPUs its import asks the Hub for a compiled kernel, through the `kernels` package. So
    that package is hidden meanwhile. The kernel is for a layout of weights that is not used here.
    """
    # It would report the missing kernel, and that 8-bit layers compute in fp16.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_extra("bitsandbytes", "quantize")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def is_lora_factor(name: str) -> bool:
    """Return whether a tensor's name is that of an adapter's matrix A or B."""
    return ".lora_A." in name or ".lora_B." in name


def cast_frozen_weights(model: nn.Module, half: torch.dtype | None) -> None:
    """Cast frozen weights to the type that they compute in, so that no step has to cast them.

    That type is `half`, the 16-bit type of mixed precision, or float32 if `half` is None.
    """
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.to(half or torch.float32)
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):  # a 4-bit layer
            vars(module)["compute_dtype"] = half or torch.float32
        if half and hasattr(module, "cast_input_dtype_enabled"):
            vars(module)["cast_input_dtype_enabled"] = False  # autocast would only cast it back


def inner_linear_layers(model: Any) -> dict[str, Any]:
    """Return a model's linear layers by name, without the layer that gives a word's logits."""
    output = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or is_transposed_linear(module)) and module is not output
    }


def adaptable_layers(model: Any) -> dict[str, Any]:
    """Return the linear layers that can have an adapter, by name."""
    is_mamba = model.config.model_type in _MAMBA_TYPES
    return {
        name: layer
        for name, layer in inner_linear_layers(model).items()
        if not (is_mamba and is_read_directly(model, name))
    }


def is_read_directly(model: nn.Module, name: str) -> bool:
    """Return whether a Mamba block uses this layer's weights without calling the layer."""
    block, _, layer = name.removesuffix(".base_layer").rpartition(".")
    return layer in ("dt_proj", "out_proj") and hasattr(model.get_submodule(block), "A_log")


def is_transposed_linear(module: nn.Module) -> bool:
    """Return whether a module is GPT-2's linear layer, whose weight has a row for each input."""
    return type(module).__name__ == "Conv1D"


def select_targets(layers: list[str], wanted: list[str] | None) -> list[str]:
    """Return the layers whose names end in one of `wanted`, or all of them if that is None."""
    if wanted is None:
        return layers
    for name in wanted:
        if not any(f".{layer}".endswith(f".{name}") for layer in layers):
            known = dict.fromkeys(layer.rpartition(".")[2] for layer in layers)
            raise InputError(
                f"model.lora.targets: {name!r} is no inner linear layer, and only those merge "
                f"safely. {suggest(name, known)}"
            )
    return [layer for layer in layers if any(f".{layer}".endswith(f".{n}") for n in wanted)]
