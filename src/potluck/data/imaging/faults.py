"""Find the images and masks of a source that are unreadable, missing, flat or of another shape."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from potluck.core.errors import abbreviate
from potluck.core.run_warnings import warn
from potluck.data.imaging import pictures
from potluck.data.imaging.cells import ImageColumn, UnreadableImage, is_picture
from potluck.data.imaging.intensity import Intensity
from potluck.data.imaging.scan import Pixels
from potluck.data.rows import RowMask, Rows


@dataclass
class ImageFaults:
    """The faults of a source's images. Each kind maps a row's position to the words for it."""

    unreadable: dict[int, str] = field(default_factory=dict)
    flat: dict[int, str] = field(default_factory=dict)
    """The images whose pixels are all alike."""
    with_pages: dict[int, str] = field(default_factory=dict)
    """The pictures with several pages or frames, of which only the first is read."""
    without_mask: dict[int, str] = field(default_factory=dict)
    bad_masks: dict[int, str] = field(default_factory=dict)


def find_faults(rows: Rows, image_column: str, mask_column: str | None = None) -> ImageFaults:
    """Decode every image, and every mask if there is a column of them, and return their faults."""
    images, faults = ImageColumn(rows, image_column), ImageFaults()
    masks = ImageColumn(rows, mask_column) if mask_column and rows.has(mask_column) else None
    if images.holds_arrays:
        is_empty = images.cells.is_null().to_numpy()
        for index in np.flatnonzero(is_empty).tolist():
            faults.unreadable[index] = f"{images.locate(index)}: it is empty"
        for index in np.flatnonzero(_are_flat(images.arrays) & ~is_empty).tolist():
            faults.flat[index] = images.locate(index)
    else:
        for index, verdict in enumerate(images.for_each(lambda at: _judge_image(images, at))):
            if verdict.fault:
                faults.unreadable[index] = verdict.fault
            if verdict.is_flat:
                faults.flat[index] = images.locate(index)
            if verdict.has_pages:
                faults.with_pages[index] = images.locate(index)
    if masks is not None:

        def judge_mask(index: int) -> str | None:
            if index in faults.unreadable or not masks.cells[index].is_valid:
                return None
            try:
                masks.read_mask(index, images.facts_of(index))
            except UnreadableImage as error:
                return error.fault
            return None

        for index, fault in enumerate(masks.for_each(judge_mask)):
            if fault:
                faults.bad_masks[index] = fault
            elif not masks.cells[index].is_valid:
                faults.without_mask[index] = images.locate(index)
    return faults


def warn_of_lost_contrast(images: ImageColumn, intensity: Intensity) -> None:
    """Warn of image files whose values the agreed rule does not suit."""
    if intensity.rule == "per-image" or not len(images) or images.path_of(0) is None:
        return
    ranges = {
        index: facts.value_range
        for index, facts in enumerate(images.facts())
        if facts.value_range and not (facts.is_8_bit and intensity.keeps_8_bit())
    }
    if intensity.rule == "8-bit":
        finding = "have more than 8 bits, but the model has no agreed scaling for such values"
    else:
        finding = f"lie outside the window from {intensity.low:g} to {intensity.high:g}"
        ranges = {
            index: (low, high)
            for index, (low, high) in ranges.items()
            if low < high and (high <= intensity.low or low >= intensity.high)
        }
    if ranges:
        advice = "They lose their contrast. Scale them as the others, or train with task.intensity."
        warn(
            f"{len(ranges)} of {len(images)} images {finding}: "
            f"{abbreviate(list(map(images.locate, ranges)), 4)}. {advice}",
            redacted=f"Some images {finding}. {advice}",
        )


def _are_flat(arrays: Pixels) -> RowMask:
    """Return whether the pixels are all alike in each image of [rows, channels, height, width]."""
    are_flat = np.ones(len(arrays), bool)
    # The middle line clears most images, at a small part of the cost.
    for part in (arrays[:, :, [arrays.shape[2] // 2]], arrays):
        left = part[are_flat]
        varies = np.fmin.reduce(left, axis=(2, 3)) < np.fmax.reduce(left, axis=(2, 3))
        are_flat[are_flat] = ~varies.any(axis=1)
    return are_flat


class _ImageVerdict(NamedTuple):
    fault: str = ""
    """The reason why the image cannot be read, if there is one."""
    is_flat: bool = False
    has_pages: bool = False


def _judge_image(images: ImageColumn, index: int) -> _ImageVerdict:
    try:
        with images.reading(index):
            has_pages = False
            if is_picture(file := images.file(index)):
                with pictures.open_picture(file) as image:
                    has_pages = image.format != "MPO" and getattr(image, "is_animated", False)
                    if not pictures.is_deep(image):
                        image.draft(None, (8, 8))  # a JPEG is read whole, but decoded small
                        is_flat = pictures.is_flat(image) and _is_flat_at_full_size(file)
                        return _ImageVerdict(is_flat=is_flat, has_pages=has_pages)
            low, high = images.facts_of(index).value_range or (0, 1)
            return _ImageVerdict(is_flat=low == high, has_pages=has_pages)
    except UnreadableImage as error:
        return _ImageVerdict(error.fault)


def _is_flat_at_full_size(file: pictures.PictureFile) -> bool:
    with pictures.open_picture(file) as image:
        return pictures.is_flat(image)
