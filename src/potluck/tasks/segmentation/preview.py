"""Draw a few cases with their masks into one picture, for a look before training."""

import colorsys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from potluck.data.examples import Examples
from potluck.tasks.segmentation.cases import CaseFormat
from potluck.tasks.segmentation.classes import IGNORED

CASES_PER_SITE = 3
MAX_SITES = 8
_TILE, _CAPTION = 256, 20
_GOLDEN_TURN = 0.618
"""The turn of the hue from one class to the next, which keeps any number of classes apart."""


def draw_cases(sites: Mapping[str, Examples], format: CaseFormat, path: Path) -> None:
    """Save a picture with a row of cases for each site, as the network gets them.

    Each case is shown twice: plain, and with its classes in colour. Of a volume, the picture shows
    the slice that has the most pixels of objects.
    """
    shown = list(sites.items())
    row_height = _CAPTION + _TILE
    sheet = Image.new("RGB", (2 * CASES_PER_SITE * _TILE, len(shown) * row_height + _CAPTION))
    pen, palette = ImageDraw.Draw(sheet), _palette()
    for row, (site, examples) in enumerate(shown):
        pen.text((4, row * row_height + 4), site, "white")
        chosen = torch.linspace(0, len(examples) - 1, min(len(examples), CASES_PER_SITE))
        for column, index in enumerate(chosen.round().long()):
            case = examples.batch(index[None])
            tiles = _tiles(case.inputs[0], case.targets[0]["mask"], format, palette)
            for side, tile in enumerate(tiles):
                sheet.paste(tile, ((2 * column + side) * _TILE, row * row_height + _CAPTION))
    legend = list(enumerate(format.classes.names))[1:]
    left = 4.0
    for number, name in [*legend, (IGNORED, "(ignored)")] if format.classes.ignored else legend:
        pen.text((left, sheet.height - _CAPTION + 4), name, tuple(palette[number].tolist()))
        left += pen.textlength(name) + 16
    sheet.save(path, "PNG")


def _palette() -> torch.Tensor:
    """Return the colour of each class number, as uint8 of [256, 3]. `IGNORED` is grey."""
    colors = [colorsys.hsv_to_rgb((0.3 + n * _GOLDEN_TURN) % 1, 0.9, 1) for n in range(-1, 254)]
    return (torch.tensor([*colors, (0.6, 0.6, 0.6)]) * 255).byte()


def _tiles(
    image: torch.Tensor, mask: torch.Tensor, format: CaseFormat, palette: torch.Tensor
) -> list[Image.Image]:
    """Return one slice of a case at its true proportions, without and with its mask."""
    if mask.ndim == 3:
        objects = ((mask != 0) & (mask != IGNORED)).sum(dim=(1, 2))
        level = int(objects.argmax()) if objects.any() else len(mask) // 2
        image, mask = image[:, level], mask[level]
    plain = 255 * (image if len(image) == 3 else image[:1].expand(3, -1, -1)).permute(1, 2, 0)
    tinted = torch.where((mask != 0)[..., None], (plain + palette[mask.long()]) / 2, plain)
    height, width = np.array(mask.shape) * (format.grid.spacing or [1, 1])[-2:]
    scale = (_TILE - 4) / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    smoothing = Image.Resampling.BOX if size[0] < mask.shape[1] else Image.Resampling.NEAREST
    return [Image.fromarray(own.byte().numpy()).resize(size, smoothing) for own in (plain, tinted)]
