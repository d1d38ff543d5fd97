"""The base of tasks that read images: their shared keys, and how sites agree on an intensity."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Discriminator, Field, FiniteFloat, Tag, field_validator

from potluck.core.errors import InputError
from potluck.core.reducers import Sum
from potluck.core.setup import Agreement
from potluck.core.steps import Federation, Reply, step
from potluck.data.imaging.cells import ImageColumn
from potluck.tasks.base import DataSite, Task

IntensitySetting = Annotated[
    Annotated[Literal["shared", "per-image"], Tag("str")]
    | Annotated[list[FiniteFloat], Field(min_length=2, max_length=2), Tag("list")],
    Discriminator(lambda given: "str" if isinstance(given, str) else "list"),
]

OUTLYING_IMAGES = 0.02
"""The share of the images at each end whose ranges the shared window need not cover."""
MAX_SHARED_RATIO = 8
"""How many times wider some images' ranges may be than others', for one window to suit them all."""
_USUAL_MAXIMA = (1, 255, 65535)
_MAX_MEASURED_ARRAYS = 4096


class ImageInputTask(Task):
    """The base of the tasks whose input may be a column of images."""

    image: Annotated[str, Field(min_length=1)] | None = None
    """The column of images, or of their paths, which start at the table's folder.

    The default is the only column of images. A column of paths counts only if this key names it.
    """
    intensity: IntensitySetting | None = None
    """How pixel values are scaled to 0 to 1: a window as [black, white], "shared" or "per-image".

    "shared" is one window that the sites agree on. "per-image" gives each image its own, as MRI
    needs. The default divides 8-bit images by 255. For others it is "shared", or "per-image" if
    their ranges differ widely.
    """

    @field_validator("intensity")
    @classmethod
    def _check_intensity_window(cls, given: Any) -> Any:
        if isinstance(given, list) and given[0] >= given[1]:
            raise ValueError("a window is [lowest, highest], such as [-160, 240] for soft tissue.")
        return given

    @step(ranges=Sum())
    def measure_intensity(self, site: DataSite) -> Reply:
        """How many of the site's training images have each lowest value, each highest value and
        each width of range, all rounded. This is only for images of over 8 bits, such as scans.
        """
        counts: dict[str, Counter[str]] = {"low": Counter(), "high": Counter(), "width": Counter()}
        train = site.rows.get("train")
        if train and (column := self.find_image_column(train)):
            for low, high in _value_ranges(ImageColumn(train, column)):
                unit = 10.0 ** (math.floor(math.log10(high - low)) - 1)
                counts["low"][f"{math.floor(low / unit) * unit:.12g}"] += 1
                counts["high"][f"{math.ceil(high / unit) * unit:.12g}"] += 1
                counts["width"][str(round(math.log2(high - low)))] += 1
        return Reply(ranges={name: own for name, own in counts.items() if own})

    def _agree_on_intensity(self, fed: Federation) -> Agreement:
        """Return the keys of the agreed inputs that `Intensity.from_agreement` reads."""
        if isinstance(self.intensity, list):
            low, high = self.intensity
            return {"intensity": {"rule": "window", "low": low, "high": high}}
        if self.intensity == "per-image":
            return {"intensity": {"rule": "per-image"}}
        ranges = fed.call(self.measure_intensity, fed.sites)["ranges"]
        if not ranges:
            return {}
        narrow, wide = (_quantile(ranges["width"], share) for share in (0.05, 0.95))
        if self.intensity is None and 2 ** (wide - narrow) > MAX_SHARED_RATIO:
            return {"intensity": {"rule": "per-image"}}
        low = _quantile(ranges["low"], OUTLYING_IMAGES)
        high = _quantile(ranges["high"], 1 - OUTLYING_IMAGES)
        if not low < high:
            raise InputError("The sites' images have no window in common. Set task.intensity.")
        for usual in _USUAL_MAXIMA:  # rounding and resampling overshoot a little
            if low >= -0.1 * usual and high <= 1.1 * usual and high - low >= usual / 2:
                low, high = 0, usual
        return {"intensity": {"rule": "shared", "low": low, "high": high}}

    def _agree_on_intensity_if_needed(self, fed: Federation, sizes: Mapping[str, Any]) -> Agreement:
        """Agree on an intensity only if the sum of the sites' `count_sizes` shows the need."""
        depths = sizes.get("depths", {})
        if not (self.intensity or depths.get("deep")):
            return {}
        if sum(depths.values()) < sum(sizes["channels"].values()) - 0.5:
            fed.warn(
                "Some sites run an older Potluck, so images with more than 8 bits are scaled by "
                "their type alone, which can lose their contrast. Have those sites upgrade."
            )
            return {}
        return self._agree_on_intensity(fed)


def _value_ranges(images: ImageColumn) -> Iterator[tuple[float, float]]:
    """Yield the range of values of each image that is neither 8-bit nor flat."""
    if images.holds_arrays:
        spread = np.linspace(0, len(images) - 1, min(len(images), _MAX_MEASURED_ARRAYS))
        facts = [images.facts_of(round(index)) for index in spread]
    else:
        facts = images.facts()
    for own in facts:
        if not own.is_8_bit and own.value_range and own.value_range[0] < own.value_range[1]:
            yield own.value_range


def _quantile(counts: Mapping[str, float], share: float) -> float:
    """Return a quantile of some numbers, given how often each occurs."""
    values, weights = np.array(sorted((float(value), n) for value, n in counts.items())).T
    return float(values[np.searchsorted(weights.cumsum(), share * weights.sum())])
