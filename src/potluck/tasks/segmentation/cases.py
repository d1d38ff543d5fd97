"""Read images with their masks onto the network's grid. One such pair is called a case."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from potluck.core.errors import CellError
from potluck.core.run_warnings import warn
from potluck.core.setup import Agreement
from potluck.data.examples import Batch
from potluck.data.images import LUMA_WEIGHTS
from potluck.data.imaging.cells import ImageColumn, ImageFacts
from potluck.data.imaging.intensity import Intensity
from potluck.data.imaging.lazy import Arrays, LazyArrays
from potluck.data.imaging.scan import MAX_VOXELS, Scan
from potluck.tasks.segmentation.classes import MaskClasses
from potluck.tasks.segmentation.grid import WorkingGrid, format_sides, resample, resample_classes
from potluck.tasks.segmentation.patches import find_landmarks


@dataclass(frozen=True)
class CaseFormat:
    """All that the sites of a segmentation agree on: how images and masks are to be read."""

    grid: WorkingGrid
    intensity: Intensity
    classes: MaskClasses

    @classmethod
    def from_agreement(cls, agreed: Agreement) -> Self:
        return cls(
            WorkingGrid.from_agreement(agreed["grid"]),
            Intensity.from_agreement(agreed),
            MaskClasses.from_agreement(agreed["classes"]),
        )

    def check_images(self, images: ImageColumn) -> None:
        """Refuse an image that the network cannot take, and warn of images without a spacing."""
        facts = images.facts()
        for index, own in enumerate(facts):
            if problem := self._misfit(own):
                raise CellError(
                    f"The image {images.locate(index)} {problem}",
                    redacted=f"An image does not suit a model of {self.grid.describe()}.",
                )
        if self.grid.spacing and (count := sum(own.spacing is None for own in facts)):
            rest = (
                "do not record their spacing. They are taken to have that of the model, which is "
                f"{format_sides(self.grid.spacing)} mm."
            )
            warn(f"{count} images of {images.rows.origin} {rest}", redacted=f"Some images {rest}")

    def _misfit(self, image: ImageFacts) -> str | None:
        """Say why the network cannot take an image, if it cannot."""
        grid = self.grid
        if len(image.size) != len(grid.patch):
            kind = "a volume" if len(image.size) == 3 else "flat"
            return f"is {kind}, but the model takes {grid.describe()}."
        if image.channels not in (1, grid.channels) and (image.channels, grid.channels) != (3, 1):
            return f"has {image.channels} channels, but the model takes {grid.channels}."
        if np.prod(size := grid.size_for(image.size, image.spacing), dtype=float) > MAX_VOXELS:
            return (
                f"would have {format_sides(size)} pixels at the model's spacing. Check the spacing "
                "in its header, or raise task.spacing."
            )
        return None

    def pixels_of(self, scan: Scan) -> Tensor:
        """Return an image as the network takes it: floats from 0 to 1, as [channels, *sides]."""
        pixels = torch.from_numpy(self.intensity.apply(scan))
        if (len(pixels), self.grid.channels) == (3, 1):
            pixels = torch.tensordot(torch.tensor(LUMA_WEIGHTS), pixels, 1)[None]
        pixels = resample(pixels, self.grid.size_for(scan.size, scan.spacing))
        return pixels.expand(self.grid.channels, *pixels.shape[1:])


@dataclass(frozen=True)
class CaseReader:
    """Reads the cases of some rows, from their column of images and their column of masks."""

    images: ImageColumn
    masks: ImageColumn
    format: CaseFormat

    def read_classes(self, index: int) -> NDArray[np.uint8]:
        """Return a case's mask as class numbers, at its own size."""
        values = self.masks.read_mask(index, self.images.facts_of(index))
        return self.format.classes.numbered(values, self.masks.locate(index))

    def __call__(self, index: int) -> Arrays:
        """Return a case's image and mask on the network's grid, its landmarks, and its own mask."""
        pixels, own = self.format.pixels_of(self.images.read(index)), self.read_classes(index)
        mask = resample_classes(torch.from_numpy(own), pixels.shape[1:]).numpy()
        return pixels.numpy(), mask, find_landmarks(mask), own


@dataclass(frozen=True)
class CaseExamples:
    """Whole cases, which are read when they are needed.

    Cases differ in size, so a batch has lists: of images as its inputs, and of dicts as its
    targets. Each dict has the "mask" on the image's grid, its "landmarks", and the "original" mask.
    """

    places: Sequence[tuple[LazyArrays, int]]
    """The source of each case, and its index there. A pooled baseline has several sources."""

    @classmethod
    def of(cls, reader: CaseReader) -> Self:
        """Return the reader's cases. They are all checked now, so that a run fails early."""
        reader.format.check_images(reader.images)
        for _ in reader.masks.for_each(lambda index: reader.read_classes(index).shape):
            pass
        source = LazyArrays(len(reader.images), reader)
        return cls([(source, index) for index in range(len(source))])

    def __len__(self) -> int:
        return len(self.places)

    def batch(self, indices: Tensor) -> Batch:
        images, targets = [], []
        for source, index in (self.places[number] for number in indices.tolist()):
            image, mask, landmarks, original = map(torch.from_numpy, source.load([index])[0])
            images.append(image)
            targets.append({"mask": mask, "landmarks": landmarks, "original": original})
        return Batch(images, targets, len(images))

    def prefetch_batches(self, order: Sequence[Tensor]) -> None:
        """Say which batches will be asked for next, so that they can be read ahead."""
        expected: dict[LazyArrays, list[int]] = {}
        for source, index in (self.places[n] for batch in order for n in batch.tolist()):
            expected.setdefault(source, []).append(index)
        for source, indices in expected.items():
            source.expect(indices)
