"""Make a randomly changed copy (a view) of each image in a batch, on the batch's own device.

This takes only a few operations, because each image's crop and flip are one affine map of its
coordinates, and its colour changes are one affine map of its channels. So, unlike in torchvision,
colours are clipped once, at the end, and hue turns about the grey axis of RGB. A crop that would be
too wide or too high is cut to the image.
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from potluck.core.settings import NonNegative, Positive, Settings
from potluck.data.examples import copy_to_device
from potluck.data.images import LUMA_WEIGHTS

Probability = Annotated[NonNegative, Field(le=1)]

DRAWS_PER_VIEW = 13
"""How many uniform random numbers decide one view."""
_MAX_ASPECT_RATIO = 4 / 3
_TO_GREY = torch.tensor(LUMA_WEIGHTS).expand(3, 3)
_QUARTER_TURN = torch.tensor([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


class Augmentation(Settings):
    """The random changes that make the two views of an image differ."""

    crop: Annotated[Positive, Field(le=1)] = 0.08
    """The smallest share of an image's area that a view's random crop shows."""
    flip: Probability = 0.5
    """The probability that a view is mirrored left to right."""
    jitter: Probability = 0.8
    """The probability that a view's brightness, contrast, saturation and hue are changed."""
    strength: Annotated[Positive, Field(le=1.25)] = 1.0
    """The size of the colour changes that `jitter` makes.

    At 1, brightness, contrast and saturation change by up to 80%, and hue by up to a fifth of a
    turn.
    """
    grey: Probability = 0.2
    """The probability that a view is turned grey."""
    blur: Probability = 0.0
    """The probability that a view gets a Gaussian blur."""

    def varies(self, channels: int) -> bool:
        """Internal. Return whether two views of an image with so many channels can differ."""
        greys = self.grey and channels == 3
        return bool(self.crop < 1 or self.flip or self.jitter or self.blur or greys)

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """Internal. Return a view of each image, whose pixels are in [0, 1].

        `draws` holds uniform random numbers as [images, DRAWS_PER_VIEW], on the CPU.
        """
        geometry, color, blur = draws.T.split([5, 6, 2])
        with torch.autocast(images.device.type, enabled=False):
            views = self._jitter_colors(self._crop_and_flip(images, *geometry), *color)
            return self._blur(views, *blur) if self.blur else views

    def _crop_and_flip(
        self, images: Tensor, area: Tensor, shape: Tensor, x: Tensor, y: Tensor, flip: Tensor
    ) -> Tensor:
        area, ratio = self.crop + (1 - self.crop) * area, _MAX_ASPECT_RATIO ** (2 * shape - 1)
        width = (area * ratio).sqrt().clamp(area, torch.ones(()))
        height = area / width
        maps = torch.zeros(len(images), 2, 3)
        maps[:, 0, 0], maps[:, 0, 2] = (
            width.where(flip >= self.flip, -width),
            _crop_offset(x, width),
        )
        maps[:, 1, 1], maps[:, 1, 2] = height, _crop_offset(y, height)
        grid = functional.affine_grid(
            _to_device_of(maps, images), list(images.shape), align_corners=False
        )
        edge = "reflection" if images.is_mps else "border"  # MPS lacks "border"; here both agree
        return functional.grid_sample(images, grid, padding_mode=edge, align_corners=False)

    def _jitter_colors(
        self, images: Tensor, jitter: Tensor, grey: Tensor, *amounts: Tensor
    ) -> Tensor:
        changes = (2 * torch.stack(amounts) - 1) * self.strength * (jitter < self.jitter)
        brightness, contrast, saturation = (1 + 0.8 * changes[:3])[..., None, None]
        channels = images.shape[1]
        mix, luma = torch.eye(channels), torch.full((channels, channels), 1 / channels)
        if channels == 3:
            mix = _hue_rotation(0.2 * math.tau * changes[3]) @ _TO_GREY.lerp(mix, saturation)
            mix, luma = torch.where(grey[:, None, None] < self.grey, _TO_GREY @ mix, mix), _TO_GREY
        # Contrast pulls each pixel to the image's mean grey, which `mix` leaves as it is.
        parts = torch.stack([brightness * contrast * mix, brightness * (1 - contrast) * luma])
        of_pixel, of_mean = _to_device_of(parts, images)
        pixels = images.flatten(2)
        offset = of_mean @ pixels.mean(2, keepdim=True)
        mixed: Tensor = of_pixel * pixels if channels == 1 else of_pixel @ pixels
        return mixed.add_(offset).clamp_(0, 1).view(images.shape)

    def _blur(self, images: Tensor, chosen: Tensor, amount: Tensor) -> Tensor:
        sigma = _to_device_of((0.1 + 1.9 * amount).where(chosen < self.blur, 1e-3), images)
        down, across = (_gaussian_kernel(sigma, side) for side in images.shape[2:])
        return down @ images @ across.mT


class SupervisedAugmentation(Augmentation):
    """The random changes that are made to a labelled training image each time that it is used.

    They are milder than those of self-supervision, because an image must still show its label.
    """

    crop: Annotated[Positive, Field(le=1)] = 0.5
    """The smallest share of an image's area that a random crop shows."""
    flip: Probability = 0.5
    """The probability that an image is mirrored left to right. Set 0 if the side matters."""
    strength: Annotated[Positive, Field(le=1.25)] = 0.25
    """The size of the colour changes that `jitter` makes.

    At 1, brightness, contrast and saturation change by up to 80%, and hue by up to a fifth of a
    turn.
    """
    grey: Probability = 0.0
    """The probability that an image is turned grey."""

    def attach_to(self, model: nn.Module) -> None:
        """Internal. Make a model change its inputs at random whenever it is in training mode.

        A hook does it, so that a strategy with a loss of its own trains on changed images too.
        """
        model.register_forward_pre_hook(self._change_inputs)

    def _change_inputs(self, model: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if not model.training:
            return None
        return self.apply(inputs[0], torch.rand(len(inputs[0]), DRAWS_PER_VIEW))


def _crop_offset(draw: Tensor, size: Tensor) -> Tensor:
    """Return a crop's centre, from -1 to 1, such that a crop of this size stays in the image."""
    return (2 * draw - 1) * (1 - size)


def _to_device_of(values: Tensor, images: Tensor) -> Tensor:
    return copy_to_device(values, images.device)


def _hue_rotation(angles: Tensor) -> Tensor:
    """Return the matrices that rotate colours about the grey axis, by Rodrigues' formula."""
    angles = angles[:, None, None]
    return angles.cos() * torch.eye(3) + angles.sin() * _QUARTER_TURN + (1 - angles.cos()) / 3


def _gaussian_kernel(sigma: Tensor, side: int) -> Tensor:
    """Return the matrices that blur a line of `side` pixels, as [images, 1, side, side].

    `sigma` holds the standard deviation of each image's blur.
    """
    positions = torch.arange(side, device=sigma.device)
    distances = (positions[:, None] - positions) / sigma[:, None, None, None]
    return (-distances.square() / 2).softmax(-1)
