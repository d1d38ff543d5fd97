"""Read the formats that Pillow decodes, such as PNG, JPEG and TIFF, as images and as masks."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from potluck.data.imaging.scan import Geometry, Pixels, Scan, with_suffix_added

if TYPE_CHECKING:
    from PIL.Image import Image

PictureFile = Path | bytes

MAX_PIXELS = 80_000_000
"""The most pixels that an image file may have to be decoded."""
COLOUR_FLAG = 1 << 24
"""The bit that tells a mask's colour from a grey level, so that blue is not taken for 255."""

_GREY_MODES = ("1", "L", "LA", "La")
_EXIF_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0
_MAX_JPEG_NOISE = 48
"""How far from black or white JPEG's compression usually moves a pixel of a mask."""

# Pillow warns of harmless flaws in metadata. Threads decode, so `catch_warnings` cannot be used.
warnings.filterwarnings("ignore", module=r"PIL\.")


@contextmanager
def open_picture(file: PictureFile) -> Iterator["Image"]:
    """Open a picture from its path or its bytes, without decoding it yet."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError as error:
        raise ValueError("it is in no known format") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels") from error


def is_deep(image: "Image") -> bool:
    """Return whether a picture holds 16-bit, 32-bit or float values."""
    return image.mode.startswith(("I", "F")) or _low_byte_mode(image) is not None


def _low_byte_mode(image: "Image") -> str | None:
    """Return the raw mode that decodes the low bytes of a 16-bit colour picture, if it is one.

    Pillow decodes only the high bytes of such a picture, which leaves 12-bit colours 16 levels.
    """
    tiles = getattr(image, "tile", None)
    if image.format not in ("PNG", "TIFF") or not tiles:
        return None
    raw_mode = tiles[0].args if isinstance(tiles[0].args, str) else tiles[0].args[0]
    if not (match := re.fullmatch(r"(RGB[AX]?;16)([BLN])", raw_mode)):
        return None
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    return match[1] + ("L" if is_big_endian else "B")


def is_flat(image: "Image") -> bool:
    """Decode an 8-bit picture, and return whether all its pixels are alike."""
    extremes = to_8_bit(image, count_channels(image)).getextrema()
    return all(low == high for low, high in np.reshape(extremes, (-1, 2)))


def count_channels(image: "Image") -> int:
    """Return 1 for a grey picture, and 3 for one in colour."""
    return 1 if image.mode.startswith(("I", "F")) or image.mode in _GREY_MODES else 3


def upright_size(image: "Image") -> tuple[int, int]:
    """Return a picture's height and width once it is turned as its EXIF data says."""
    is_turned = "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION) in _QUARTER_TURNS
    return (image.width, image.height) if is_turned else (image.height, image.width)


def to_8_bit(image: "Image", channels: int) -> "Image":
    """Return a picture upright, in grey or RGB, with its transparent parts white.

    Deep pictures are scaled by their type alone, as models without an agreed intensity expect.
    """
    from PIL import Image, ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    elif image.mode == "F" and (floats := np.asarray(image)).max() <= 1:
        image = Image.fromarray((floats.clip(min=0) * 255).round().astype(np.uint8))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def read_picture(file: PictureFile) -> Scan:
    """Decode a picture at its own size and depth."""
    from PIL import ImageOps

    with open_picture(file) as image:
        if not is_deep(image):
            return picture_scan(_channels_first(to_8_bit(image, count_channels(image))))
        is_inverted = getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
        low_byte_mode = _low_byte_mode(image)
        ImageOps.exif_transpose(image, in_place=True)
        values = _channels_first(image)[:3]
    if low_byte_mode:
        values = values.astype(np.uint16) << 8 | _decode_as(file, low_byte_mode)[:3]
    # Pillow inverts only 8-bit TIFFs.
    return picture_scan(65535 - values if is_inverted and values.dtype == np.uint16 else values)


def _decode_as(file: PictureFile, raw_mode: str) -> Pixels:
    """Decode a picture's bytes in another raw mode than its header gives."""
    from PIL import ImageOps

    image: Any
    with open_picture(file) as image:
        image.tile = [
            tile._replace(
                args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:])
            )
            for tile in image.tile
        ]
        ImageOps.exif_transpose(image, in_place=True)
        return _channels_first(image)


def picture_scan(pixels: Pixels) -> Scan:
    """Return an array of [channels, height, width] as a scan, whose masks are saved as PNG."""
    return Scan(pixels, Geometry(pixels.shape[1:]), pixels.dtype == np.uint8, _write_png)


def read_mask_values(image: "Image") -> Pixels:
    """Return the values that a picture holds as a mask, as [height, width].

    Those of an image with a palette of colours are its indices. A grey is its level, any other
    colour is 0xRRGGBB plus `COLOUR_FLAG`, and transparent parts are 0. A mask in black and white
    whose edges are blurred, by JPEG or by smoothing, is rounded to 0 and 255.
    """
    from PIL import ImageOps

    is_jpeg = image.format in ("JPEG", "MPO")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("1", "I", "F")) or (image.mode == "P" and not _shows_greys(image)):
        return np.asarray(image)
    if is_jpeg:
        values = np.asarray(image.convert("RGB")).max(axis=2)
        if not _is_black_and_white(values, _MAX_JPEG_NOISE):
            raise ValueError(
                "it is a JPEG that is not black and white, and JPEG blurs classes into each other, "
                "so it must be saved as PNG"
            )
        return np.where(values >= 128, 255, 0)
    values = np.asarray(image) if image.mode == "L" else _colour_values(image)
    is_smoothed = (
        values.max() == 255 and len(np.unique(values)) > 8 and _is_black_and_white(values, 0)
    )
    return np.where(values >= 128, 255, 0) if is_smoothed else values


def _shows_greys(image: "Image") -> bool:
    """Return whether a palette has only greys, and another one for each index that is used.

    Programs that shrink a grey PNG order its palette anew in each file, so white may be index 0.
    """
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    used = np.unique(np.asarray(image))
    if used[-1] >= len(palette) or np.ptp(palette, axis=1).any():
        return False
    return len(np.unique(palette[used, 0])) == len(used)


def _colour_values(image: "Image") -> Pixels:
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")).astype(np.int32), 2, 0)
    is_visible = 2 * alpha > alpha.max()  # a mask that is meant as an overlay is see-through
    is_grey = (red == green) & (green == blue)
    values = np.where(is_grey, red, COLOUR_FLAG | red << 16 | green << 8 | blue)
    if not is_visible.all() and not values[is_visible].any():  # drawn in black on transparency
        return np.where(is_visible, 255, 0)
    return np.where(is_visible, values, 0)


def _is_black_and_white(values: Pixels, noise: int) -> bool:
    """Return whether a mask's greys only blur edges. A grey class has even patches as well.

    Values within `noise` of black or white count as those.
    """
    if 0 < values.max() <= noise:  # class numbers, such as 0 and 1
        return False
    levels = values.astype(np.int32)
    middle = levels[1:-1, 1:-1]
    is_even_grey = (middle > noise) & (middle < 255 - noise)
    for neighbours in (np.s_[2:, 1:-1], np.s_[:-2, 1:-1], np.s_[1:-1, 2:], np.s_[1:-1, :-2]):
        is_even_grey &= np.abs(levels[neighbours] - middle) <= noise // 4
    return bool(is_even_grey.sum() <= (0.02 * (levels > noise).sum() if noise else 0))


def _channels_first(image: "Image") -> Pixels:
    values = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return values.astype(values.dtype.newbyteorder("="), order="C")


def _write_png(mask: Pixels, stem: Path) -> Path:
    from PIL import Image

    path = with_suffix_added(stem, ".png")
    if (highest := mask.max()) >= COLOUR_FLAG:
        colours = np.where(mask >= COLOUR_FLAG, mask, mask * 0x010101)
        values = np.stack([colours >> 16, colours >> 8, colours], axis=2).astype(np.uint8)
    else:
        values = mask.astype(np.uint8 if highest <= 255 else np.uint16)
    Image.fromarray(values).save(path)
    return path
