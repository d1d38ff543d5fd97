"""Evaluate an encoder by a weighted vote of each image's nearest labelled neighbours.

The neighbours come from a bank, which is a sample of the labelled training images. The held-out
examples hold it as `ImageExamples.bank`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from potluck.data.examples import Batch
from potluck.data.images import LazyPixels, join_pixels, take_pixels
from potluck.tasks.learner import Observer, Tally
from potluck.tasks.network import as_floats


@dataclass(frozen=True)
class ImageExamples:
    """Images as examples, with their labels where they have any."""

    pixels: Tensor | LazyPixels
    labels: NDArray[np.str_]
    """Each image's label, or "" where it has none."""
    bank: "ImageExamples | None" = None
    """The labelled training images that held-out images are compared with."""

    @classmethod
    def join(cls, parts: Sequence["ImageExamples"]) -> Self:
        pixels = join_pixels([part.pixels for part in parts])
        return cls(pixels, np.concatenate([part.labels for part in parts]))

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Tensor) -> "ImageBatch":
        return ImageBatch(self.pixels.index_select(0, indices), indices, len(indices), self)

    def prefetch_batches(self, order: Sequence[Tensor]) -> None:
        if isinstance(self.pixels, LazyPixels):
            self.pixels.prefetch_batches(order)

    @property
    def labeled_indices(self) -> NDArray[np.int64]:
        """The indices of the images that have a label."""
        return np.flatnonzero(self.labels != "")

    def take(self, indices: NDArray[np.int64]) -> "ImageExamples":
        return ImageExamples(
            take_pixels(self.pixels, torch.from_numpy(indices)), self.labels[indices]
        )


@dataclass(frozen=True, slots=True)
class ImageBatch(Batch):
    """A batch whose inputs are stored pixels, and whose targets are their indices in `source`."""

    source: ImageExamples


def sample_bank(parts: Iterable[ImageExamples], max_images: int) -> ImageExamples | None:
    """Return up to `max_images` labelled images, drawn at random with a fixed seed."""
    rng, bank, priorities = np.random.default_rng(0), None, np.empty(0)
    for part in parts:
        if len(indices := part.labeled_indices):
            bank = ImageExamples.join([*filter(None, [bank]), part.take(indices)])
            priorities = np.concatenate([priorities, rng.random(len(indices))])
            if len(priorities) > max_images:
                kept = np.sort(priorities.argsort()[:max_images])
                bank, priorities = bank.take(kept), priorities[kept]
    return bank


TEMPERATURE = 0.1
SIMILARITIES_AT_ONCE = 2**23
BANK_BATCH_SIZE = 128


def knn_predict(
    features: Tensor,
    bank: Tensor,
    classes: Tensor,
    neighbors: int,
    own_indices: Tensor | None = None,
) -> Tensor:
    """Predict a class for each row of `features`, by a vote of its nearest neighbours.

    `bank` holds the features of labelled images, and `classes` their classes. Each neighbour votes
    for its class with the weight exp(cosine / 0.1). If the rows are in the bank too, `own_indices`
    gives their positions in it, so that no row votes for itself.
    """
    features, bank = functional.normalize(features), functional.normalize(bank)
    neighbors = min(neighbors, len(bank) - (own_indices is not None))
    class_count, winners = int(classes.max()) + 1, []
    for rows in torch.arange(len(features)).split(max(1, SIMILARITIES_AT_ONCE // len(bank))):
        with torch.autocast(bank.device.type, enabled=False):
            cosines = features[rows] @ bank.T
        if own_indices is not None:
            cosines[torch.arange(len(rows)), own_indices[rows]] = -torch.inf
        nearest, indices = (part.cpu() for part in cosines.topk(neighbors, sorted=False))
        scores = torch.zeros(len(rows), class_count)
        scores.scatter_add_(1, classes[indices], (nearest / TEMPERATURE).exp())
        winners.append(scores.argmax(1))
    return torch.cat(winners)


def tally_knn(
    encoder: Callable[[Tensor], Tensor],
    features: Tensor,
    images: ImageExamples,
    rows: NDArray[np.int64],
    neighbors: int,
    observe: Observer | None,
) -> Tally:
    """Count the labelled images among `rows`, and those that their neighbours classify correctly.

    `rows` are positions in `images`, and `features` holds the encoder's output for each of them.
    The neighbours come from `images.bank`. If that is None, because no training image has a label,
    the held-out images vote on each other.
    """
    queries = np.flatnonzero(images.labels[rows] != "")
    if not len(queries) or not (images.bank or len(images.labeled_indices) > 1):
        return {"correct": 0, "voted": 0}
    bank, own_indices = images.bank, None
    if bank is None:
        bank = images.take(images.labeled_indices)
        own_indices = torch.from_numpy(images.labeled_indices.searchsorted(rows[queries]))
    parts = (as_floats(part.to(features.device)) for part in bank.pixels.split(BANK_BATCH_SIZE))
    bank_features = torch.cat([encoder(part).float() for part in parts])
    names, classes = np.unique(bank.labels, return_inverse=True)
    votes = knn_predict(
        features[queries], bank_features, torch.tensor(classes), neighbors, own_indices
    )
    truth, predicted = images.labels[rows[queries]], names[votes.numpy()]
    if observe:
        observe(truth.tolist(), predicted.tolist())
    return {"correct": int((truth == predicted).sum()), "voted": len(queries)}
