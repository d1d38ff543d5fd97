"""Store a model's convolutions in the channels-last memory layout, in which they run faster."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

VECTOR_WIDTH = 16


def use_channels_last(model: nn.Module, trial: Callable[[], object]) -> None:
    """Store a model's convolution weights with their channels last, if the model allows that.

    `trial` runs a forward pass of the model. If it fails in the new layout, every convolution goes
    back to the ordinary layout.
    """
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not convolutions:
        return
    if any(fails_channels_last(conv.weight, conv.stride) for conv in convolutions):
        return  # a layer passes its memory layout on to the next, so none may be channels-last
    try:
        _set_memory_format(convolutions, torch.channels_last)
        with torch.no_grad():
            trial()
    except RuntimeError:  # `view` fails on channels-last; a real fault recurs in training
        _set_memory_format(convolutions, torch.contiguous_format)


def fails_channels_last(weight: Tensor, stride: int | Sequence[int]) -> bool:
    """Say whether a convolution is unsafe in the channels-last layout.

    In that layout, oneDNN's gradient of a narrow, strided 1x1 convolution writes beyond its buffer.
    """
    channels, height, width = weight.shape[-3:]
    strided = (stride if isinstance(stride, int) else max(stride)) > 1
    return weight.is_cpu and strided and height == width == 1 and channels < VECTOR_WIDTH


def _set_memory_format(convolutions: list[nn.Conv2d], layout: torch.memory_format) -> None:
    for convolution in convolutions:
        convolution.weight.data = convolution.weight.data.to(memory_format=layout)
