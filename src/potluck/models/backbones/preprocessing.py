"""How a backbone's images are resized, cropped and normalised."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from potluck.core.settings import Count, Positive, Settings
from potluck.core.validation import validate

NORMALIZATION_KEY = "normalization"
"""The key of the mean and the standard deviation in the agreed inputs. Only a backbone has it."""

Side = Annotated[Count, Field(le=4096)]


class Preprocessing(Settings):
    """The steps that turn an RGB image into a backbone's input."""

    height: Side
    width: Side
    resize_to: Side | tuple[Side, Side]
    """The height and width that an image is resized to, or else the length of its shorter side.

    Its centre is then cropped to `height` and `width`.
    """
    filter: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
    """The filter that Pillow resizes with."""
    mean: tuple[float, float, float]
    """The value that is subtracted from each channel, once its pixels lie from 0 to 1."""
    std: tuple[Positive, Positive, Positive]
    """The value that each channel is then divided by."""

    @classmethod
    def from_agreement(cls, inputs: Mapping[str, Any]) -> Self:
        """Read the steps from the inputs that the sites agreed on."""
        size = {side: inputs[side] for side in ("height", "width")}
        resize = {"resize_to": inputs["resize"]["to"], "filter": inputs["resize"]["filter"]}
        return validate(cls, size | resize | inputs[NORMALIZATION_KEY], "inputs")

    def as_agreement(self) -> dict[str, Any]:
        """Return the entries that these steps set in the inputs that the sites agree on."""
        steps = self.model_dump(mode="json")
        return {
            "channels": 3,
            "height": self.height,
            "width": self.width,
            "resize": {"to": steps["resize_to"], "filter": self.filter},
            NORMALIZATION_KEY: {"mean": steps["mean"], "std": steps["std"]},
        }

    @property
    def crops(self) -> bool:
        """Whether the edges of an image can be cut off."""
        return self.resize_to != (self.height, self.width)

    def with_size(self, size: Sequence[int]) -> Self:
        """Return steps that resize the whole image to one side or to [height, width]."""
        height, width = size[0], size[-1]
        changes = {"height": height, "width": width, "resize_to": (height, width)}
        return self.model_copy(update=changes)

    def describe_resizing(self) -> str:
        """Say how an image is resized, in words that follow "Each image is"."""
        size = f"{self.height} high by {self.width} wide"
        if isinstance(self.resize_to, int):
            resized = f"a shorter side of {self.resize_to}"
        else:
            resized = "{} high by {} wide".format(*self.resize_to)
        cropped = f", and its centre is cropped to {size}" if self.crops else ""
        return f"resized ({self.filter}) to {resized}{cropped}"

    def resizing_source(self) -> str:
        """Return the code of a function `resize`, which resizes and crops a Pillow image."""
        if isinstance(self.resize_to, int):
            size = f"[{self.resize_to} * side // min(image.size) for side in image.size]"
        else:
            size = str(self.resize_to[::-1])
        filter = f"Image.Resampling.{self.filter.upper()}"
        return (
            "def resize(image):\n"
            f"    size = {size}\n"
            f'    image = image.convert("RGB").resize(size, {filter})\n'
            f"    left, top = (size[0] - {self.width}) // 2, (size[1] - {self.height}) // 2\n"
            f"    return image.crop((left, top, left + {self.width}, top + {self.height}))"
        )
