"""Join the batches of the sites that train at once into one batch for each SGD step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import numpy as np
import torch
from torch import Tensor

from potluck.data.examples import Batch, ConcatenatedExamples, Examples
from potluck.data.images import join_pixels
from potluck.data.torch_examples import DatasetExamples
from potluck.tasks.network import TensorExamples


@dataclass(frozen=True)
class SiteBatches:
    """The batches that one site trains on in a round."""

    rows: TensorExamples
    """The rows of all its batches, one batch after another."""
    lengths: list[int]
    """The number of rows in each batch."""
    weight: float
    """The site's weight in the mean of the changes."""
    seed: int
    """The seed of the site's random generator, from which dropout draws."""

    @classmethod
    def of(cls, examples: Examples, order: list[Tensor], weight: float, seed: int) -> Self:
        """Gather the rows of each batch, given as indices in `order`."""
        return cls(_gather_rows(examples, order), [batch.shape[0] for batch in order], weight, seed)


def _gather_rows(examples: Examples, order: list[Tensor]) -> TensorExamples:
    """Return the rows of all batches in `order`, one batch after another.

    `TensorExamples` and `DatasetExamples` are read in one call. Their subclasses are read batch by
    batch.
    """
    # Pixels stay as bytes, a quarter the size of floats, until their SGD step.
    if type(examples) is TensorExamples:
        indices = torch.cat(order)
        inputs, targets = examples.inputs, examples.targets
        return TensorExamples(inputs.index_select(0, indices), targets.index_select(0, indices))
    if type(examples) is DatasetExamples:  # one large batch holds the same rows in the same order
        order = [torch.cat(order)]
    batches = [examples.batch(indices) for indices in order]
    inputs = torch.cat([batch.inputs for batch in batches])
    if inputs.dtype is torch.uint8:
        raise TypeError("The inputs are bytes, which would be taken for pixels.")
    return TensorExamples(inputs, torch.cat([batch.targets for batch in batches]))


def stacked_batches(sites: Sequence[SiteBatches]) -> Iterator[tuple[Batch, list[int]]]:
    """For each SGD step, yield the sites' batches joined into one, and each site's number of rows.

    The sites must be ordered by their number of steps, most first. A site that has finished is left
    out. A short batch repeats its own rows as padding, because made-up rows might not give finite
    numbers.
    """
    rows = _concatenate([site.rows for site in sites])
    # `lengths` and `starts` are [steps, sites], and a site that has finished has a length of 0.
    lengths = np.array(list(zip_longest(*(site.lengths for site in sites), fillvalue=0)))
    starts = lengths.T.cumsum().reshape(lengths.T.shape).T - lengths
    offsets = np.arange(lengths.max())
    for start, length in zip(starts, lengths, strict=True):
        length = length[length > 0]
        indices = start[: len(length), None] + offsets % length[:, None]
        yield rows.batch(torch.from_numpy(indices.ravel())), length.tolist()


def _concatenate(parts: list[TensorExamples]) -> Examples:
    if len({part.inputs.dtype for part in parts}) > 1:
        return ConcatenatedExamples(parts)
    inputs = join_pixels([part.inputs for part in parts])
    return TensorExamples(inputs, torch.cat([part.targets for part in parts]))
