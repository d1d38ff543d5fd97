"""Store a model's convolutions in the channels-last memory layout, in which they run faster."""

from collections.abc import Callable, Sequence
from functools import partial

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
    small = _in_narrow_sequentials(model)
    try:
        _set_memory_format([c for c in convolutions if c not in small], torch.channels_last)
        for convolution in small:
            vars(convolution)["_conv_forward"] = partial(_convolve_channels_last, convolution)
        with torch.no_grad():
            trial()
    except RuntimeError:  # `view` fails on channels-last; a real fault recurs in training
        _set_memory_format(convolutions, torch.contiguous_format)
        for convolution in small:
            del convolution._conv_forward


def fails_channels_last(weight: Tensor, stride: int | Sequence[int]) -> bool:
    """Say whether a convolution is unsafe in the channels-last layout.

    In that layout, oneDNN's gradient of a narrow, strided 1x1 convolution writes beyond its buffer.
    """
    channels, height, width = weight.shape[-3:]
    strided = (stride if isinstance(stride, int) else max(stride)) > 1
    return weight.is_cpu and strided and height == width == 1 and channels < VECTOR_WIDTH


def _in_narrow_sequentials(model: nn.Module) -> set[nn.Conv2d]:
    """Return the convolutions of networks like LeNet, which convert their weights at each call.

    That costs them little, and their parameters stay contiguous. Users' strategies rely on that
    when they call `view(-1)` or `parameters_to_vector`.
    """
    found: set[nn.Conv2d] = set()
    for module in model.modules():
        if isinstance(module, nn.Sequential) and nn.MaxPool2d in map(type, module):
            convolutions = [layer for layer in module if type(layer) is nn.Conv2d]
            if any(layer.out_channels % VECTOR_WIDTH for layer in convolutions):
                found.update(convolutions)
    return found


def _convolve_channels_last(
    layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if not torch._C._are_functorch_transforms_active():  # `vmap` knows only the ordinary layout
        weight = weight.to(memory_format=torch.channels_last)
    output: Tensor = nn.Conv2d._conv_forward(layer, images, weight, bias)
    return output


def _set_memory_format(convolutions: list[nn.Conv2d], layout: torch.memory_format) -> None:
    for convolution in convolutions:
        convolution.weight.data = convolution.weight.data.to(memory_format=layout)
