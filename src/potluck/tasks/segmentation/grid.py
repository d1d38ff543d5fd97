"""The pixel grid on which a segmentation's network works, and how the sites agree on it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch.nn import functional

from potluck.core.errors import InputError
from potluck.core.run_warnings import warn
from potluck.core.setup import Agreement
from potluck.data.imaging.cells import ImageFacts
from potluck.tasks.vision.image_shape import counted_median

MAX_PATCH_PIXELS = {2: 256**2, 3: 96**3}
"""The most pixels in a patch that the sites choose, by the number of axes."""
MAX_HALVINGS = 4
"""The most times that the default U-Net halves a patch."""
_LEAST_SIDE = 8
"""The default U-Net halves no side of a patch to fewer pixels than this."""
_SAME_SPACING = 0.01
"""An axis is not resampled if its spacing is within this share of the agreed one."""


def count_geometries(images: Iterable[ImageFacts]) -> dict[str, Any]:
    """Count images by their channels and number of axes, and by their measures along each axis.

    The measures are pixels, spacing and length. The last two are in millimetres, rounded to three
    digits. Each is counted apart from the others, so the counts describe no single image.
    """
    counts: dict[str, Counter[str]] = {}
    for image in images:
        measures: dict[str, float] = {"channels": image.channels, "axes": len(image.size)}
        for axis, side in enumerate(image.size):
            measures[f"pixels {axis}"] = side
            if image.spacing:
                measures[f"spacing {axis}"] = float(f"{image.spacing[axis]:.3g}")
                measures[f"length {axis}"] = float(f"{side * image.spacing[axis]:.3g}")
        for name, value in measures.items():
            counts.setdefault(name, Counter())[str(value)] += 1
    return counts


@dataclass(frozen=True)
class WorkingGrid:
    """How images are resampled for the network, and the size of the patches that it sees."""

    channels: int
    patch: list[int]
    size: list[int] | None
    """The size that every image is resized to, if `task.image_size` gives one."""
    spacing: list[float] | None
    """The millimetres between pixels that every image is resampled to, if images have a spacing."""

    @classmethod
    def choose(
        cls,
        counts: Mapping[str, Mapping[str, float]],
        size: Sequence[int] | None,
        spacing: Sequence[float] | None,
        patch: Sequence[int] | None,
    ) -> Self:
        """Choose the grid from the sum of the sites' `count_geometries`, and the task's settings.

        The default spacing is the median of each axis. The default patch holds the median image, or
        as much of it as `MAX_PATCH_PIXELS` allows.
        """
        if len(counts["axes"]) > 1:
            raise InputError(
                f"The sites have {counts['axes']['2']:.0f} flat images and "
                f"{counts['axes']['3']:.0f} volumes. One model segments only one of the two."
            )
        axes = range(int(next(iter(counts["axes"]))))
        sides = _for_each_axis(size, "image_size", len(axes))
        steps = _for_each_axis(spacing, "spacing", len(axes))
        if sides is None and _all_have_spacing(counts, is_required=steps is not None):
            steps = steps or [counted_median(counts[f"spacing {axis}"]) for axis in axes]
        if steps:
            typical = [counted_median(counts[f"length {axis}"]) / steps[axis] for axis in axes]
        else:
            typical = sides or [counted_median(counts[f"pixels {axis}"]) for axis in axes]
        chosen = _for_each_axis(patch, "patch_size", len(axes)) or _choose_patch(typical, steps)
        return cls(max(map(int, counts["channels"])), chosen, sides, steps)

    @classmethod
    def from_agreement(cls, agreed: Agreement) -> Self:
        return cls(agreed["channels"], agreed["patch"], agreed["size"], agreed["spacing"])

    def size_for(self, size: Sequence[int], spacing: Sequence[float] | None) -> list[int]:
        """Return the size on this grid of an image that has this size and spacing of its own."""
        if self.size or not (self.spacing and spacing):
            return self.size or list(size)
        factors = (own / agreed for own, agreed in zip(spacing, self.spacing, strict=True))
        return [
            side if abs(factor - 1) <= _SAME_SPACING else max(1, round(side * factor))
            for side, factor in zip(size, factors, strict=True)
        ]

    def strides(self, levels: int | None = None) -> list[list[int]]:
        """Return the factor by which a U-Net shrinks each axis, from each level to the next.

        Without `levels`, the U-Net goes as deep as suits the patch.
        """
        count, least = (MAX_HALVINGS, _LEAST_SIDE) if levels is None else (levels - 1, 2)
        strides = _halvings(self.patch, self.spacing, count, least, only_even=True)
        return strides + [[1] * len(self.patch)] * ((count if levels else 1) - len(strides))

    def describe(self) -> str:
        """Say what kind of images the network takes, and how they are resampled."""
        kind = "volumes" if len(self.patch) == 3 else "flat images"
        channels = "1 channel" if self.channels == 1 else f"{self.channels} channels"
        if self.size:
            return f"{kind} with {channels}, resized to {format_sides(self.size)}"
        if self.spacing:
            return f"{kind} with {channels}, at a spacing of {format_sides(self.spacing)} mm"
        return f"{kind} with {channels}, each at its own size"


def format_sides(sides: Sequence[float]) -> str:
    """Return a size or a spacing as "36 x 52 x 36"."""
    return " x ".join(f"{side:g}" for side in sides)


def resample(pixels: Tensor, size: Sequence[int]) -> Tensor:
    """Return floats of [channels, *sides] at another size, by linear interpolation."""
    if list(pixels.shape[1:]) == list(size):
        return pixels
    batch: Tensor = pixels[None]
    if len(size) == 2:
        batch = functional.interpolate(batch, size, mode="bilinear", antialias=True)
        return batch[0]
    # Trilinear interpolation has no antialiasing, so an axis that shrinks a lot is averaged.
    pooled = [
        new if 2 * new <= old else old for old, new in zip(batch.shape[2:], size, strict=True)
    ]
    batch = functional.interpolate(batch, pooled, mode="area")
    batch = functional.interpolate(batch, size, mode="trilinear")
    return batch[0]


def resample_classes(classes: Tensor, size: Sequence[int]) -> Tensor:
    """Return a mask of class numbers at another size. Each pixel takes the nearest one's class."""
    resized: Tensor = functional.interpolate(classes[None, None], size, mode="nearest-exact")
    return resized[0, 0]


def _for_each_axis(given: Sequence[Any] | None, key: str, axes: int) -> list[Any] | None:
    """Return a setting that is one number, or a number for each axis, as the latter."""
    if given and len(given) not in (1, axes):
        raise InputError(
            f"task.{key} has {len(given)} numbers, but the images have {axes} axes. "
            f"Give one number, or {axes}."
        )
    return list(given) * (axes // len(given)) if given else None


def _all_have_spacing(counts: Mapping[str, Mapping[str, float]], is_required: bool) -> bool:
    images, spaced = sum(counts["axes"].values()), sum(counts.get("spacing 0", {}).values())
    problem = f"{images - spaced:.0f} of {images:.0f} training images do not record their spacing"
    if spaced < images and is_required:
        raise InputError(f"task.spacing is set, but {problem}. Use task.image_size instead.")
    if 0 < spaced < images:
        warn(f"{problem}, so no image is resampled. To give all one size, set task.image_size.")
    return spaced == images


def _choose_patch(typical: Sequence[float], spacing: Sequence[float] | None) -> list[int]:
    """Return a patch that holds as much of an image of the `typical` size as is affordable.

    The side that is longest in millimetres is cut first. Each side is then rounded up to a number
    that the U-Net can halve.
    """
    patch = [max(1, round(side)) for side in typical]
    steps = spacing or [1.0] * len(patch)
    while math.prod(patch) > MAX_PATCH_PIXELS[len(patch)]:
        longest = max(range(len(patch)), key=lambda axis: (patch[axis] - 1) * steps[axis])
        patch[longest] -= 1
    strides = _halvings(patch, spacing, MAX_HALVINGS, _LEAST_SIDE, only_even=False)
    multiples = [math.prod(level[axis] for level in strides) for axis in range(len(patch))]
    return [math.ceil(side / n) * n for side, n in zip(patch, multiples, strict=True)]


def _halvings(
    patch: Sequence[int], spacing: Sequence[float] | None, count: int, least: int, only_even: bool
) -> list[list[int]]:
    """Return the strides of up to `count` halvings of a patch, none to under `least` pixels.

    An axis with coarse spacing, as across thick slices, waits until the others catch up.
    """
    sides, steps = list(map(float, patch)), list(spacing or [1.0] * len(patch))
    strides: list[list[int]] = []
    while len(strides) < count:
        able = [side >= 2 * least and not (only_even and side % 2) for side in sides]
        if not any(able):
            break
        finest = min(step for step, can in zip(steps, able, strict=True) if can)
        level = [
            2 if can and step < 2 * finest else 1 for step, can in zip(steps, able, strict=True)
        ]
        sides = [side / stride for side, stride in zip(sides, level, strict=True)]
        steps = [step * stride for step, stride in zip(steps, level, strict=True)]
        strides.append(level)
    return strides
