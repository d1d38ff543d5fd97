"""The order in which a site sees its rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import overload

import torch
from torch import Tensor

from potluck.core.seeds import generator
from potluck.data.rows import Indices

BATCHES_PER_CHUNK = 4096
"""The fewest batches that a `BatchSequence` makes at a time, unless it is shorter."""


@dataclass(frozen=True)
class BatchOrder:
    """An endless series of batches: one shuffled pass over the rows after another.

    Any batch can be made again from its number in the series, so a site saves only that number.
    """

    rows: int
    batch_size: int
    drop_last: bool
    seed: int

    @property
    def batches_per_pass(self) -> int:
        """The number of batches in one pass over the rows."""
        full_batches, leftover_rows = divmod(self.rows, self.batch_size)
        if leftover_rows and not self.drop_last:
            return full_batches + 1
        return max(1, full_batches)

    def batches(self, start: int, count: int) -> Iterator[Tensor]:
        """Yield the row indices of `count` batches, from batch number `start`."""
        for rows in self.spans(start, count):
            yield from torch.from_numpy(rows).split(self.batch_size)

    def spans(self, start: int, count: int) -> Iterator[Indices]:
        """Yield the row indices of `count` batches, from batch number `start`, in spans.

        A span is an array of consecutive batches, of which only the last may be short.
        """
        pass_number, skip = divmod(start, self.batches_per_pass)
        while count > 0:
            taken = min(count, self.batches_per_pass - skip)
            shuffled = generator(self.seed, pass_number).permutation(self.rows)
            yield shuffled[skip * self.batch_size : (skip + taken) * self.batch_size]
            count -= taken
            pass_number, skip = pass_number + 1, 0

    def sequence(self, start: int, count: int) -> Sequence[Tensor]:
        """Return the same batches as `batches`, as a sequence that makes them when they are read.

        So a fit of very many steps starts at once, and can be cancelled.
        """
        size = max(BATCHES_PER_CHUNK, self.batches_per_pass)
        if count <= size:
            return list(self.batches(start, count))

        @lru_cache(maxsize=3)  # an optimiser step, and a look ahead, may reach into other chunks
        def chunk(number: int) -> list[Tensor]:
            return list(self.batches(start + number * size, size))

        return BatchSequence(lambda index: chunk(index // size)[index % size], range(count))


@dataclass(frozen=True)
class BatchSequence(Sequence[Tensor]):
    """The row indices of a fit's batches, each of which is made only when it is read."""

    make: Callable[[int], Tensor]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...

    @overload
    def __getitem__(self, index: slice) -> "BatchSequence": ...

    def __getitem__(self, index: int | slice) -> "Tensor | BatchSequence":
        if isinstance(index, slice):
            return BatchSequence(self.make, self.numbers[index])
        return self.make(self.numbers[index])


@dataclass(frozen=True)
class ShardOrder(BatchOrder):
    """The batches of one site's shard, when all sites hold the same rows and divide them up.

    Every site shuffles the rows alike. From position `offset` on, the rows are dealt in turn to
    `count` shards, and this shard is number `index`. A shard that runs out repeats its own rows.
    """

    offset: int
    index: int
    count: int

    @property
    def batches_per_pass(self) -> int:
        """The number of full batches in one pass over the shard, and at least 1."""
        return max(1, self.rows // self.count // self.batch_size)

    def spans(self, start: int, count: int) -> Iterator[Indices]:
        """Yield the row indices of `count` of the shard's batches from `start` on, one by one."""
        shuffled = torch.from_numpy(generator(self.seed).permutation(self.rows))
        own = shuffled.roll(-(self.offset % self.rows))[self.index :: self.count]
        size = min(self.batch_size, len(own))
        positions = torch.arange(start * size, (start + count) * size) % len(own)
        yield from own[positions].view(count, size).numpy()
