"""Cut random training patches out of whole images. PyTorch's global generator decides them."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from potluck.tasks.segmentation.classes import IGNORED

Flip: TypeAlias = Literal["none", "left-right", "all"]

ON_OBJECT = 1 / 3
"""The share of patches that are centred on an object, so that small objects are seen often."""
PADDING = 0.5
"""The grey that surrounds an image that is smaller than a patch. It is the middle of all values."""
_LANDMARKS = 256
_BRIGHTNESS = 0.1
"""The largest share by which a patch is made darker or brighter."""


def find_landmarks(mask: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return pixels on which a patch may be centred, as [pixels, axes].

    Every class in the mask gets equally many, however small it is. The background gets none.
    """
    inside = np.flatnonzero((mask != 0) & (mask != IGNORED))
    classes, chosen = mask.ravel()[inside], [inside[:0]]
    for number in np.unique(classes):
        own = inside[classes == number]
        chosen.append(own[np.linspace(0, len(own) - 1, _LANDMARKS).astype(np.int64)])
    return np.stack(np.unravel_index(np.concatenate(chosen), mask.shape), axis=1)


def cut_patch(
    image: Tensor, mask: Tensor, landmarks: Tensor, size: Sequence[int], flip: Flip
) -> tuple[Tensor, Tensor]:
    """Return a random patch of an image, with a random brightness, and the same patch of its mask.

    Where the image is smaller than the patch, it lies at a random place in the `PADDING`.
    """
    center = None
    if len(landmarks) and torch.rand(()) < ON_OBJECT:
        center = landmarks[int(torch.randint(len(landmarks), ()))].tolist()
    source, target = [], []
    for axis, (whole, side) in enumerate(zip(mask.shape, size, strict=True)):
        start = int(torch.randint(abs(whole - side) + 1, ()))
        if center and whole > side:
            start = min(max(center[axis] - side // 2, 0), whole - side)
        part = slice(start, start + min(whole, side))
        source.append(part if whole > side else slice(None))
        target.append(slice(None) if whole > side else part)
    pixels, classes = image.new_full((len(image), *size), PADDING), mask.new_zeros(*size)
    pixels[:, *target] = image[:, *source] * float(1 + _BRIGHTNESS * (2 * torch.rand(()) - 1))
    classes[*target] = mask[*source]
    flippable = {"none": [], "left-right": [-1], "all": range(-len(size), 0)}[flip]
    axes = [axis for axis in flippable if torch.rand(()) < 0.5]
    return pixels.flip(axes), classes.flip(axes)
