"""Join the batches of the sites that train at once into one batch for each SGD step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Self

import numpy as np
import torch
from torch import Tensor

from potluck.data.examples import Batch, ConcatenatedExamples, Examples
from potluck.data.images import join_pixels
from potluck.data.rows import Indices
from potluck.data.torch_examples import DatasetExamples
from potluck.tasks.network import TensorExamples


@dataclass(frozen=True)
class SiteBatches:
    """The batches that one site trains on in a round."""

    examples: TensorExamples
    """Examples that hold the rows of all its batches."""
    order: Indices
    """The position in `examples` of each row that it trains on, one batch after another."""
    lengths: list[int]
    """The number of rows in each batch."""
    weight: float
    """The site's weight in the mean of the changes."""
    seed: int
    """The seed of the site's random generator, from which dropout draws."""

    @classmethod
    def of(
        cls, examples: Examples, spans: list[Indices], batch_size: int, weight: float, seed: int
    ) -> Self:
        """Cut each of `spans`, which are arrays of positions in `examples`, into batches."""
        order = np.concatenate(spans)
        lengths = [
            min(batch_size, left) for rows in spans for left in range(len(rows), 0, -batch_size)
        ]
        # `stacked_batches` copies all of a site's examples, which is wasteful if few are used.
        if type(examples) is not TensorExamples or len(order) < len(examples):
            examples = _read_rows(examples, torch.from_numpy(order), lengths)
            order = np.arange(len(order))
        return cls(examples, order, lengths, weight, seed)


def _read_rows(examples: Examples, order: Tensor, lengths: list[int]) -> TensorExamples:
    """Return the rows at the positions in `order`, which form batches of these `lengths`.

    `TensorExamples` and `DatasetExamples` are read in one call. Their subclasses are read batch by
    batch.
    """
    # Pixels stay as bytes, a quarter the size of floats, until their SGD step.
    if type(examples) is TensorExamples:
        inputs, targets = examples.inputs, examples.targets
        return TensorExamples(inputs.index_select(0, order), targets.index_select(0, order))
    if type(examples) is DatasetExamples:  # one large batch holds the same rows in the same order
        lengths = [len(order)]
    batches = [examples.batch(indices) for indices in order.split(lengths)]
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
    examples = _concatenate([site.examples for site in sites])
    firsts = accumulate((len(site.examples) for site in sites), initial=0)
    order = np.concatenate([site.order + first for site, first in zip(sites, firsts, strict=False)])
    # `lengths` and `starts` are [steps, sites], and a site that has finished has a length of 0.
    lengths = np.array(list(zip_longest(*(site.lengths for site in sites), fillvalue=0)))
    starts = lengths.T.cumsum().reshape(lengths.T.shape).T - lengths
    offsets = np.arange(lengths.max())
    for start, length in zip(starts, lengths, strict=True):
        length = length[length > 0]
        indices = start[: len(length), None] + offsets % length[:, None]
        yield examples.batch(torch.from_numpy(order[indices.ravel()])), length.tolist()


def _concatenate(parts: list[TensorExamples]) -> Examples:
    if len({part.inputs.dtype for part in parts}) > 1:
        return ConcatenatedExamples(parts)
    inputs = join_pixels([part.inputs for part in parts])
    return TensorExamples(inputs, torch.cat([part.targets for part in parts]))
