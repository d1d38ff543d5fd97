"""How sites agree on one shape for their images, from counts of heights and widths."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from potluck.core.errors import InputError
from potluck.core.settings import Count, OneOrMore
from potluck.core.setup import Agreement
from potluck.data.arrow_types import is_image_type
from potluck.data.images import is_conventional
from potluck.data.imaging.cells import ImageColumn
from potluck.data.rows import Rows

MAX_DEFAULT_SIDE = 224
"""The most pixels a side that image files keep, unless `task.image_size` says otherwise."""
MAX_SLICES = 32
"""The most slices that a volume keeps when a network for flat images takes them as channels."""

ImageSize = Annotated[
    OneOrMore[Annotated[Count, Field(le=4096)]], Field(min_length=1, max_length=2)
]


def image_column(rows: Rows, columns: Sequence[str]) -> str | None:
    """Return the one of these columns that holds images, or None. Several are refused."""
    others = (column for column in columns if column not in rows.standard_numbers)
    image_columns = [column for column in others if is_image_type(rows.column(column).type)]
    if len(image_columns) > 1:
        raise InputError(
            f"{rows.origin} has several columns of images: {', '.join(image_columns)}. "
            "Choose one with task.image."
        )
    return image_columns[0] if image_columns else None


def count_sizes(rows: Rows, column: str) -> dict[str, Any]:
    """Count a site's images by their number of channels, their height and their width.

    "files" counts the images that are stored as files and not as arrays, "slices" counts volumes by
    their slices, and "depths" counts the images that need an agreed intensity ("deep") or none.
    """
    images = ImageColumn(rows, column)
    images.require_all()
    if images.holds_arrays:
        _, channels, *size = images.arrays.shape
        kinds = Counter({(channels, tuple(size), is_conventional(images.arrays)): len(rows)})
    else:
        kinds = Counter((own.channels, own.size, own.is_8_bit) for own in images.facts())
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (channels, sides, is_plain), count in kinds.items():
        for side, length in zip(("width", "height", "slices"), reversed(sides), strict=False):
            counts[side][str(length)] += count
        counts["channels"][str(channels)] += count
        counts["depths"]["plain" if is_plain else "deep"] += count
    return {**counts, "files": 0 if images.holds_arrays else len(rows)}


def choose_shape(column: str, total: Mapping[str, Any], size: Sequence[int] | None) -> Agreement:
    """Choose the shape of all sites' images, given the sum of their `count_sizes` as `total`.

    All images are read in colour if any image is in colour. They get the median height and width,
    unless `size` is given. Volumes get the median number of slices, which become their channels.
    """
    if size:
        height, width = size[0], size[-1]
    else:
        height, width = (int(counted_median(total[side])) for side in ("height", "width"))
        if total["files"] and (excess := max(height, width) / MAX_DEFAULT_SIDE) > 1:
            height, width = (max(round(side / excess), 1) for side in (height, width))
    channels = max(map(int, total["channels"]))
    shape = {"channels": channels, "height": height, "width": width}
    if volumes := round(sum(total.get("slices", {}).values())):
        if flat := round(sum(total["channels"].values())) - volumes:
            raise InputError(
                f"The sites have {volumes} volumes and {flat} flat images, but a model takes only "
                "one kind. To read each DICOM file as a flat image, set data.dicom_series = false."
            )
        slices = min(int(counted_median(total["slices"])), MAX_SLICES)
        shape |= {"channels": channels * slices, "slices": slices}
    return {"kind": "image", "column": column, **shape}


def counted_median(counts: Mapping[str, float]) -> float:
    """Return the median of some numbers, given how often each of them occurs."""
    remaining = sum(counts.values()) / 2
    numbers = iter(sorted(counts, key=float))
    while remaining > 0:
        remaining -= counts[number := next(numbers)]
    return float(number)
