"""Examples: rows that are encoded for a network, and the batches that are drawn from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from potluck.core import messages
from potluck.core.errors import InputError


@dataclass(frozen=True, slots=True)
class Batch:
    """A batch of examples, as `Objective.loss` gets it."""

    inputs: Any
    """The inputs: a tensor, or a list or dict of tensors. They are moved to the model's device."""
    targets: Any
    """The targets, in the same forms as the inputs, or None."""
    weight: float
    """The number of things (rows, tokens) that the batch's loss is a mean over."""

    def to(self, device: torch.device) -> Self:
        """Internal. Return the batch with its tensors moved to a device."""
        if device.type == "cpu":
            return self
        inputs, targets = messages.map_tensors(
            [self.inputs, self.targets], lambda tensor: copy_to_device(tensor, device)
        )
        return replace(self, inputs=inputs, targets=targets)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a CPU tensor on a device. The copy is not waited for where that is safe.

    CUDA has read the tensor when the call returns. MPS reads it later, when it may have been freed
    (pytorch/pytorch#139550).
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


class Examples(Protocol):
    """Rows that have been encoded into the form that a network takes."""

    def __len__(self) -> int: ...

    def batch(self, indices: Tensor) -> Batch:
        """Return the examples at these indices, which are a tensor of integers on the CPU."""


def prefetch(examples: Examples, order: Sequence[Tensor]) -> None:
    """Tell examples which batches come next, if they have a method `prefetch_batches`."""
    if method := getattr(examples, "prefetch_batches", None):
        method(order)


class ConcatenatedExamples:
    """Several sets of examples, joined into one set.

    Their batches must have the same structure, and may differ only in their number of rows.
    """

    def __init__(self, parts: Sequence[Examples]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def prefetch_batches(self, order: Sequence[Tensor]) -> None:
        for part, start in zip(self._parts, self._starts.tolist(), strict=False):
            if hasattr(part, "prefetch_batches"):
                shifted = (indices - start for indices in order)
                prefetch(part, [own[(own >= 0) & (own < len(part))] for own in shifted])

    def batch(self, indices: Tensor) -> Batch:
        owners = np.searchsorted(self._starts, indices.numpy(), side="right") - 1
        batches = [
            self._parts[owner].batch(indices[owners == owner] - self._starts[owner])
            for owner in np.unique(owners)
        ]
        outlines, tensors = zip(
            *(messages.pack([b.inputs, b.targets]) for b in batches), strict=True
        )
        shapes = [[tensor.shape[1:] for tensor in own] for own in tensors]
        if outlines.count(outlines[0]) < len(outlines) or shapes.count(shapes[0]) < len(shapes):
            raise InputError(
                "Baselines and data.train_on_validation join batches, but these differ in more "
                "than their number of rows. Have every batch hold only tensors, with the rows "
                "first and the other sizes fixed."
            )
        joined = [torch.cat(pieces) for pieces in zip(*tensors, strict=True)]
        inputs, targets = messages.unpack(outlines[0], joined)
        return Batch(inputs, targets, sum(batch.weight for batch in batches))
