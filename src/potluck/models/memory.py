"""Refuse a model or a batch that cannot fit, before the system kills the process for it."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from potluck.core.errors import InputError
from potluck.models.settings import ModelSettings

BYTES_PER_TRAINED_VALUE = 20
"""Besides the value itself: its gradient, Adam's two moments, and the weights in and out."""
ACTIVATIONS_PER_LAYER = 20
"""Values kept for the backward pass, for each token and unit of width."""
BYTES_PER_LOGIT = 10


def capacity(device: torch.device) -> float:
    """The bytes that a device has in all, or infinity where that is not known."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    total = math.inf
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(ValueError, OSError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def check_weights(outline: nn.Module, settings: ModelSettings) -> None:
    values = sum(parameter.numel() for parameter in outline.parameters())
    needed, present = values * (2 if settings.lora else 4), capacity(torch.device("cpu"))
    if needed > present:
        lora = "" if settings.lora else ", or set model.lora = { rank = 8 }"
        raise InputError(
            f"The {values:,} weights of {settings.name} take {needed / 1e9:.3g} GB, and this "
            f"machine has {present / 1e9:.3g} GB. Choose a smaller model{lora}."
        )


def check_training(model: Any, settings: ModelSettings, tokens: float, logits: float) -> float:
    """Roughly the bytes that a step takes, given a batch's tokens and predicted positions."""
    config, parameters = model.config.get_text_config(), list(model.parameters())
    weights = sum(
        p.nbytes + p.requires_grad * p.numel() * BYTES_PER_TRAINED_VALUE for p in parameters
    )
    layers = getattr(config, "num_hidden_layers", 1)
    kept = layers * ACTIVATIONS_PER_LAYER
    if settings.gradient_checkpointing:
        kept = layers + ACTIVATIONS_PER_LAYER
    embedding = model.get_input_embeddings().weight
    batch = tokens * kept * embedding[0].nbytes + logits * len(embedding) * BYTES_PER_LOGIT
    present = capacity(embedding.device)
    if weights + batch > present:
        fixes = {
            "lower local.batch_size, and raise local.accumulate to match": weights < present,
            "lower task.max_length": weights < present,
            "set model.gradient_checkpointing = true": not settings.gradient_checkpointing,
            "set model.lora = { rank = 8 }": not settings.lora,
            "choose a smaller model": True,
        }
        raise InputError(
            f"Training would take about {(weights + batch) / 1e9:.3g} GB ({batch / 1e9:.3g} of "
            f"them for a batch), and this machine has {present / 1e9:.3g} GB. To fit: "
            f"{'; or '.join(fix for fix, helps in fixes.items() if helps)}."
        )
    return float(weights + batch)
