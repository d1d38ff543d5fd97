"""Find the images and masks of a source that are unreadable, missing, flat or of another shape."""

from dataclasses import dataclass, field

import numpy as np

from potluck.data.imaging import pictures
from potluck.data.imaging.cells import ImageColumn, UnreadableImage
from potluck.data.rows import Rows


@dataclass
class ImageFaults:
    """The faults of a source's images. Each kind maps a row's position to the words for it."""

    unreadable: dict[int, str] = field(default_factory=dict)
    flat: dict[int, str] = field(default_factory=dict)
    """The images whose pixels are all alike."""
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
        arrays, axes = images.arrays, (2, 3)
        varies = (np.fmin.reduce(arrays, axes) < np.fmax.reduce(arrays, axes)).any(axis=1)
        for index in np.flatnonzero(~varies & ~is_empty).tolist():
            faults.flat[index] = images.locate(index)
    else:
        for index, verdict in enumerate(images.for_each(lambda at: _judge_image(images, at))):
            if isinstance(verdict, str):
                faults.unreadable[index] = verdict
            elif verdict:
                faults.flat[index] = images.locate(index)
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


def _judge_image(images: ImageColumn, index: int) -> str | bool:
    """Return why an image file cannot be read, or else whether it is flat."""
    try:
        if (value_range := images.facts_of(index).value_range) is not None:
            return value_range[0] == value_range[1]
        with images.reading(index):
            file = images.file(index)
            return _is_flat_picture(file, is_draft=True) and _is_flat_picture(file, is_draft=False)
    except UnreadableImage as error:
        return error.fault


def _is_flat_picture(file: pictures.PictureFile, is_draft: bool) -> bool:
    with pictures.open_picture(file) as image:
        if is_draft:
            image.draft(None, (8, 8))  # a JPEG is read whole, but decoded small
        decoded = pictures.to_8_bit(image, pictures.count_channels(image))
        return all(low == high for low, high in np.reshape(decoded.getextrema(), (-1, 2)))
