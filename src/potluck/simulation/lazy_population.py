"""The data of very many simulated sites, kept as one table of rows and each site's indices in it.

A site's data is made only when it is needed. So the sites that are not in a round add nothing to
its cost.
"""

import mmap
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Self, cast

import numpy as np
import torch
from torch import Tensor

from potluck.core.markers import encodes_row_by_row
from potluck.data.examples import Examples
from potluck.data.images import take_pixels
from potluck.data.rows import Indices, Rows
from potluck.data.sites import SPLITS, LazySites, RowCounts, SiteData, SitePreparer
from potluck.tasks.network import TensorExamples
from potluck.training.learner import SiteEncoder

MAX_EAGER_SITES = 256
"""A partition into more sites than this becomes a `LazyPopulation`."""
MAX_IN_MEMORY_BYTES = 64 * 2**20
"""A population's encoded inputs are moved to a temporary file if they take more than this."""
ALL_SITES = "(all sites)"


@dataclass(frozen=True)
class SiteRowIndex:
    """An index of the rows that each site has in each split: train, validation and test."""

    positions: dict[str, int]
    """Each site's position in the order of `rows`."""
    rows: Tensor
    """All row indices, ordered by site, and within a site by split."""
    ends: Indices
    """Where each split of each site ends in `rows`, after a leading 0."""

    @classmethod
    def of(cls, sites: Iterator[tuple[str, Mapping[str, Indices]]]) -> Self:
        """Build the index from each site's name and its row indices by split."""
        positions: dict[str, int] = {}
        ends = array("q", [0])
        with tempfile.TemporaryFile() as file:
            for site, splits in sites:
                positions[site] = len(positions)
                for split in SPLITS:
                    rows = np.asarray(splits.get(split, ()), np.int32)
                    ends.append(ends[-1] + file.write(rows.tobytes()) // rows.itemsize)
            return cls(positions, _memory_map(file, torch.int32), np.asarray(ends))

    def splits(self, site: str) -> dict[str, Tensor]:
        """Return a site's row indices in each split that has any."""
        first = self.positions[site] * len(SPLITS)
        ends = self.ends[first : first + len(SPLITS) + 1].tolist()
        ranges = zip(SPLITS, ends, ends[1:], strict=False)
        return {split: self.rows[start:end] for split, start, end in ranges if start < end}

    def sizes(self) -> Indices:
        """Return the numbers of rows, with the shape [sites, splits]."""
        return np.diff(self.ends).reshape(-1, len(SPLITS))

    def union(self, sites: Iterable[str]) -> dict[str, Indices]:
        """Return the rows that any of these sites has in each split."""
        sizes = self.sizes()
        unused = len(SPLITS)  # an extra split, which takes the rows of all other sites
        kinds = np.full(sizes.shape, unused, np.int8)
        kinds[[self.positions[site] for site in sites]] = np.arange(len(SPLITS))
        used = np.zeros((unused + 1, int(self.rows.max()) + 1), bool)
        used[np.repeat(kinds.ravel(), sizes.ravel()), self.rows.numpy()] = True
        return {
            split: np.flatnonzero(own)
            for split, own in zip(SPLITS, used, strict=False)
            if own.any()
        }


@dataclass(frozen=True)
class LazyPopulation(LazySites):
    """A mapping from site names to their data, which is cut from one source on demand."""

    source: Rows | TensorExamples
    index: SiteRowIndex
    dropped: Mapping[str, int]
    """The number of rows without a label, for the sites that had any."""
    train_on_validation: bool
    others: dict[str, SiteData] = field(default_factory=dict)
    """Sites that have rows from another source."""
    prepare: SitePreparer | None = None
    kept_rows: Rows | None = None
    """The raw rows, kept after `source` is encoded as tensors if a step may read them."""

    def __getitem__(self, site: str) -> SiteData:
        if site in self.others:
            return self.others[site]
        indices = self.index.splits(site)
        splits = {split: self._take(rows) for split, rows in indices.items()}
        data = SiteData(splits, self.dropped.get(site, 0), self.train_on_validation)
        if (kept := self.kept_rows) is not None:
            data = replace(data, kept_rows={s: kept.take(r.numpy()) for s, r in indices.items()})
        return self.prepare(data) if self.prepare else data

    def __setitem__(self, site: str, data: SiteData) -> None:
        self.others[site] = data

    def __contains__(self, site: object) -> bool:
        return site in self.others or site in self.index.positions

    def __iter__(self) -> Iterator[str]:
        yield from self.index.positions
        yield from (site for site in self.others if site not in self.index.positions)

    def __len__(self) -> int:
        return len(self.index.positions) + sum(
            site not in self.index.positions for site in self.others
        )

    def prepared_by(self, prepare: SitePreparer) -> "LazyPopulation":
        """Return a population that applies `prepare` to each site's data.

        Tables and images are encoded as tensors now, for all sites at once.
        """
        others = {site: prepare(data) for site, data in self.others.items()}
        prepared = replace(self, others=others, prepare=prepare)
        if not (isinstance(prepare, SiteEncoder) and isinstance(self.source, Rows)):
            return prepared
        if prepare.records_of or not encodes_row_by_row.is_on(prepare.objective.encode):
            return prepared
        examples = cast(TensorExamples, prepare.objective.encode(self.source))
        inputs = examples.inputs
        inputs = _move_to_disk(inputs) if isinstance(inputs, Tensor) else inputs
        source = TensorExamples(inputs, _move_to_disk(examples.targets))
        return replace(
            prepared, source=source, kept_rows=self.source if prepare.keeps_rows else None
        )

    def representatives(self, unseen: Collection[str] = ()) -> dict[str, SiteData]:
        """Merge the sites into a few large ones, which can agree on labels and scaling for all.

        The site `ALL_SITES` gets the rows of all the sites that train. `unseen` names the sites
        that are left out of training, and the first of them gets the rows of them all. Sites with a
        source of their own stay as they are.
        """
        unseen_sites = set(unseen)
        members_of: dict[str, list[str]] = {}
        first = next((site for site in unseen if site not in self.others), ALL_SITES)
        for site in self.index.positions:
            if site not in self.others:
                members_of.setdefault(first if site in unseen_sites else ALL_SITES, []).append(site)
        return {name: self._joined(sites) for name, sites in members_of.items()} | self.others

    def _joined(self, sites: list[str]) -> SiteData:
        union = self.index.union(sites)
        splits = {split: self._take(torch.from_numpy(rows)) for split, rows in union.items()}
        return SiteData(splits, 0, self.train_on_validation)

    def counts(self) -> dict[str, RowCounts]:
        """Return each site's row counts, as it would report them. Equal counts share an object."""
        by_sizes: dict[tuple[int, ...], RowCounts] = {}
        counts, sizes = {}, self.index.sizes()
        for site in self:
            if site in self.others:
                counts[site] = self.others[site].counts
                continue
            key = (*sizes[self.index.positions[site]].tolist(), self.dropped.get(site, 0))
            if key not in by_sizes:
                by_sizes[key] = self[site].counts
            counts[site] = by_sizes[key]
        return counts

    def _take(self, rows: Tensor) -> Rows | Examples:
        if isinstance(self.source, Rows):
            indices = rows.numpy()
            whole = len(indices) == len(self.source)  # they are sorted, and none is there twice
            return self.source if whole else self.source.take(indices)
        inputs, targets = self.source.inputs, self.source.targets
        return TensorExamples(take_pixels(inputs, rows), targets.index_select(0, rows))


def _move_to_disk(tensor: Tensor) -> Tensor:
    """Return a large tensor backed by an unnamed file, so that memory keeps only what is in use."""
    if tensor.nbytes <= MAX_IN_MEMORY_BYTES:
        return tensor.contiguous()
    with tempfile.TemporaryFile() as file:
        file.write(tensor.contiguous().numpy().data)
        return _memory_map(file, tensor.dtype).view(tensor.shape)


def _memory_map(file: IO[bytes], dtype: torch.dtype) -> Tensor:
    file.flush()
    return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=dtype)
