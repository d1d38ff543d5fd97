"""New layers on top of an encoder's features."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from torch import nn


class Headed(nn.Sequential):
    """An encoder, and then linear layers between these widths."""

    def __init__(self, encoder: nn.Module, widths: Sequence[int], freeze: bool) -> None:
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        super().__init__(encoder.requires_grad_(False) if freeze else encoder, *layers[:-1])
        self.frozen = freeze

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder also keeps its batch-norm statistics, and has no dropout."""
        super().train(mode)
        self[0].train(mode and not self.frozen)
        return self

    def call(self, encoder: str) -> str:
        """The Python expression for a plain module with these tensors, given the encoder's."""
        layers = [encoder, *(f"torch.nn.{layer!r}" for layer in list(self)[1:])]
        return "torch.nn.Sequential(\n" + "".join(f"    {layer},\n" for layer in layers) + ")"
