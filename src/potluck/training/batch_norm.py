"""Let a network with batch norm train on a batch of one row."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


@contextmanager
def running_statistics_for_one_row(model: nn.Module) -> Iterator[None]:
    """Within the context, batch norm uses its running statistics where a channel has one value.

    One value has no variance, so PyTorch would refuse it. Layers that get more values, as those
    over an image's pixels do, work as they always do.
    """

    def choose_statistics(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        layer.training = not inputs or inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                stack.callback(layer.train)
                stack.enter_context(layer.register_forward_pre_hook(choose_statistics))
        yield
