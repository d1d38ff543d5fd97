"""The order in which a site sees its rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from potluck.core.seeds import generator


@dataclass(frozen=True)
class BatchOrder:
    """An endless series of batches: one shuffled pass over the rows after another.

    Any stretch of it can be made again from its position, so that number is all a site saves.
    """

    rows: int
    batch_size: int
    drop_last: bool
    seed: int

    @property
    def batches_per_pass(self) -> int:
        whole, rest = divmod(self.rows, self.batch_size)
        return max(1, whole + bool(rest and not self.drop_last))

    def stretch(self, start: int, count: int) -> Iterator[Tensor]:
        """The row indices of `count` batches, from batch number `start`."""
        passes, skip = divmod(start, self.batches_per_pass)
        while count > 0:
            shuffled = torch.from_numpy(generator(self.seed, passes).permutation(self.rows))
            batches = shuffled.split(self.batch_size)[skip : self.batches_per_pass][:count]
            yield from batches
            passes, skip, count = passes + 1, 0, count - len(batches)
