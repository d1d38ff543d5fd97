"""Scale an image's values to lie from 0 to 1, by the rule that the sites agreed on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from potluck.data.imaging.scan import Pixels, Scan

OUTLYING_SHARE = 0.001
"""The share of an image's values at each end that its range leaves out, such as hot pixels."""


def value_range(pixels: Pixels) -> tuple[float, float]:
    """Return the lowest and highest of an image's usual values. They are equal if it is flat."""
    values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
    if not values.size:
        return 0.0, 0.0
    outlying = int(OUTLYING_SHARE * values.size)
    ends = [outlying, values.size - 1 - outlying]
    low, high = np.partition(values, ends)[ends]
    # In a nearly empty image, the outlying values are the content.
    return (float(low), float(high)) if low < high else (float(values.min()), float(values.max()))


@dataclass(frozen=True)
class Intensity:
    """The rule by which an image's values become numbers from 0 to 1."""

    rule: Literal["8-bit", "shared", "window", "per-image"] = "8-bit"
    """Which images get which range.

    Under "window", all images get the range from `low` to `high`. Under "shared", only those that
    are not 8-bit get it. Under "per-image", each image gets its own range. "8-bit" means that the
    sites agreed on nothing, as they had only 8-bit images.
    """
    low: float = 0.0
    high: float = 255.0

    @classmethod
    def from_agreement(cls, inputs: Mapping[str, Any]) -> Self:
        """Return the rule in the sites' agreement on their images."""
        return cls(**inputs.get("intensity", {}))

    def keeps_8_bit(self) -> bool:
        """Return whether 8-bit images are only divided by 255."""
        return self.rule in ("8-bit", "shared")

    def apply(self, scan: Scan) -> NDArray[np.float32]:
        """Return a scan's values from 0 to 1. Those beyond the range are clipped, and NaN is 0."""
        if scan.is_8_bit and self.keeps_8_bit():
            return scale_between(scan.pixels, 0, 255)
        if self.rule in ("shared", "window"):
            return scale_between(scan.pixels, self.low, self.high)
        if scan.is_8_bit:  # one range for red, green and blue, so that colours stay
            return scale_between(scan.pixels, *value_range(scan.pixels))
        return np.stack([scale_between(channel, *value_range(channel)) for channel in scan.pixels])

    def describe(self) -> str:
        """Say how values are scaled, as a phrase."""
        window = f"from {self.low:g} (black) to {self.high:g} (white)"
        return {
            "8-bit": "divided by 255",
            "shared": f"scaled {window}, but 8-bit pictures from 0 to 255",
            "window": f"scaled {window}",
            "per-image": (
                f"scaled for each image, from its percentile {100 * OUTLYING_SHARE:g} (black) to "
                f"its percentile {100 - 100 * OUTLYING_SHARE:g} (white)"
            ),
        }[self.rule]


def scale_between(values: Pixels, low: float, high: float) -> NDArray[np.float32]:
    """Map values from `low` to `high` onto 0 to 1. The others are clipped, and NaN becomes 0."""
    wide: Pixels = values.astype(np.float64 if values.dtype.itemsize > 4 else np.float32)
    wide -= low
    wide /= high - low or 1
    return np.nan_to_num(wide.clip(0, 1, out=wide), copy=False).astype(np.float32, copy=False)
