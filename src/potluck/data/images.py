"""Turn a column of images into a network's inputs: tensors of one shape, made when needed."""

import math
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from potluck.core.errors import InputError
from potluck.data.imaging import pictures
from potluck.data.imaging.cells import ImageColumn, is_picture
from potluck.data.imaging.intensity import Intensity, scale_between
from potluck.data.imaging.lazy import LazyArrays
from potluck.data.imaging.scan import Pixels
from potluck.data.rows import Indices, Rows

if TYPE_CHECKING:
    from PIL.Image import Image

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""The shares of red, green and blue in a pixel's brightness."""
MEMORY_BYTES = 64 * 2**20
"""The most bytes of decoded images that a process keeps in memory. Others are decoded on demand."""
SMALL_IMAGE_BYTES = 4096
"""Images of up to this size, such as CIFAR's, always stay in memory, where they train faster."""

_in_memory = weakref.WeakValueDictionary[int, Tensor]()
"""The tensors that count against `MEMORY_BYTES`, by their ids."""


class ImageShape(NamedTuple):
    """The size of one image, in PyTorch's order of axes."""

    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class PixelFormat:
    """The form in which a network takes its images, which all sites have agreed on."""

    shape: ImageShape
    intensity: Intensity = field(default_factory=Intensity)
    slices: int | None = None
    """The number of slices that volumes are resized to. The slices then count as channels."""
    resize: Mapping[str, Any] | None = None
    """A pretrained network's own resizing, after which the middle is cropped to `shape`.

    Its "to" is a height and a width, or the length of the shorter side. Its "filter" is the name of
    one of Pillow's.
    """

    @classmethod
    def from_agreement(cls, inputs: Mapping[str, Any]) -> Self:
        shape = ImageShape(*(inputs[side] for side in ImageShape._fields))
        intensity = Intensity.from_agreement(inputs)
        return cls(shape, intensity, inputs.get("slices"), inputs.get("resize"))

    @property
    def dtype(self) -> torch.dtype:
        """The type of decoded files: uint8, or float32 if the sites agreed on an intensity."""
        return torch.uint8 if self.intensity.rule == "8-bit" else torch.float32


class LazyPixels:
    """Images that are decoded on demand. It has those methods of a tensor that batches need."""

    def __init__(
        self,
        parts: Sequence[LazyArrays | Tensor],
        dtype: torch.dtype,
        positions: Indices | None = None,
    ) -> None:
        """`positions` selects images from the parts, counting through one part after another."""
        self.dtype = dtype
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self._positions = np.arange(self._starts[-1]) if positions is None else positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.index_select(0, indices)

    def index_select(self, axis: int, indices: Tensor) -> Tensor:
        """Decode the images at these indices. `axis` must be 0."""
        images: dict[int, Tensor] = {}
        for part, places, own in self._by_part(indices):
            if isinstance(part, Tensor):
                loaded = list(part[own])
            else:
                loaded = [torch.from_numpy(pixels) for (pixels,) in part.load(own)]
            images.update(zip(places.tolist(), loaded, strict=True))
        return torch.stack([_as_type(images[place], self.dtype) for place in range(len(indices))])

    def split(self, size: int) -> Iterator[Tensor]:
        """Yield all the images in order, `size` at a time."""
        order = torch.arange(len(self)).split(size)
        self.prefetch_batches(order)
        return map(self.__getitem__, order)

    def prefetch_batches(self, order: Sequence[Tensor]) -> None:
        """Say which batches come next, so that each is decoded while the one before is used."""
        for part, _, own in self._by_part(torch.cat(list(order))) if order else ():
            if isinstance(part, LazyArrays):
                part.expect(own)

    def _by_part(self, indices: Tensor) -> Iterator[tuple[LazyArrays | Tensor, Indices, Indices]]:
        """Yield each part, the places in `indices` that it serves, and its own indices for them."""
        positions = self._positions[indices.numpy()]
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            yield self._parts[owner], places, positions[places] - self._starts[owner]


def take_pixels(pixels: Tensor | LazyPixels, indices: Tensor) -> Tensor | LazyPixels:
    """Return the images at these indices, without decoding any."""
    if isinstance(pixels, Tensor):
        return pixels.index_select(0, indices)
    return LazyPixels(pixels._parts, pixels.dtype, pixels._positions[indices.numpy()])


def join_pixels(sets: Sequence[Tensor | LazyPixels]) -> Tensor | LazyPixels:
    """Join sets of images without decoding any, or other tensors of inputs.

    The result has the type that holds them all. So if some images are floats, all become floats.
    """
    dtype = reduce(torch.promote_types, (own.dtype for own in sets))
    if len(tensors := [own for own in sets if isinstance(own, Tensor)]) == len(sets):
        return torch.cat([_as_type(own, dtype) for own in tensors])
    parts: list[LazyArrays | Tensor] = []
    positions = []
    for own in sets:
        lazy = own if isinstance(own, LazyPixels) else LazyPixels([own], own.dtype)
        positions.append(lazy._positions + sum(map(len, parts)))
        parts += lazy._parts
    return LazyPixels(parts, dtype, np.concatenate(positions))


def open_pixels(column: ImageColumn, form: PixelFormat) -> Tensor | LazyPixels:
    """Return a column's images as `read_pixels` does if they are small, and else lazily."""
    column.require_all()
    image_bytes = math.prod(form.shape) * form.dtype.itemsize
    if image_bytes <= SMALL_IMAGE_BYTES or (column.holds_arrays and not form.resize):
        return _read_all(column, form)
    held = sum(tensor.nbytes for tensor in list(_in_memory.values()))
    if held + len(column) * image_bytes > MEMORY_BYTES:
        return LazyPixels([LazyArrays(len(column), partial(_decode, column, form))], form.dtype)
    pixels = _read_all(column, form)
    _in_memory[id(pixels)] = pixels
    # Wrapped all the same, so that free memory never decides how a run computes.
    return LazyPixels([pixels], form.dtype)


def read_pixels(rows: Rows, name: str, form: PixelFormat | ImageShape) -> Tensor:
    """Return the images as [rows, channels, height, width], in uint8 or as float32 in [0, 1].

    The tensor may share the table's memory, so it must not be changed.
    """
    column = ImageColumn(rows, name)
    column.require_all()
    return _read_all(column, form if isinstance(form, PixelFormat) else PixelFormat(form))


def is_conventional(values: Pixels) -> bool:
    """Return whether arrays hold pixels in a usual range: from 0 to 255, or floats from 0 to 1."""
    if values.dtype in (np.uint8, bool):
        return True
    low, high = values.min(initial=0), values.max(initial=0)
    if values.dtype.kind == "f":
        return bool(low >= 0 and (0.25 <= high <= 1.1 or 64 <= high <= 255))
    return bool(values.dtype != np.uint16 and 0 <= low <= high <= 255)


def _read_all(column: ImageColumn, form: PixelFormat) -> Tensor:
    if column.holds_arrays and not form.resize and not form.slices:
        pixels = _convert_channels(_scale_arrays(column, form), form.shape.channels, column.rows)
        return _resize(pixels, form.shape[1:])
    pixels = torch.empty(len(column), *form.shape, dtype=form.dtype)
    images = pixels.numpy()
    for index, (image,) in enumerate(column.for_each(partial(_decode, column, form))):
        images[index] = image
    return pixels


def _scale_arrays(column: ImageColumn, form: PixelFormat) -> Tensor:
    """Return all the images of a column of arrays as uint8, or as float32 in [0, 1]."""
    values, intensity = column.arrays, form.intensity
    if intensity.rule == "8-bit":
        values = _scale_by_type(values, column.rows)
    elif intensity.rule == "per-image":
        values = np.stack([intensity.apply(column.read(index)) for index in range(len(column))])
    elif not (values.dtype == np.uint8 and intensity.keeps_8_bit()):
        values = scale_between(values, intensity.low, intensity.high)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the array is read-only
        return torch.from_numpy(values)


def _scale_by_type(values: Pixels, rows: Rows) -> Pixels:
    """Return arrays as uint8, or as float32 in [0, 1], for a model without an agreed intensity."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16:
        return values.astype(np.float32) / 65535
    low, high = values.min(axis=None, initial=0), values.max(axis=None, initial=0)
    if not 0 <= low <= high <= 255:
        inside = ((values >= 0) & (values <= 255)).reshape(len(rows), -1).all(axis=1)
        raise InputError(
            f"Pixels are missing or outside 0 to 255 in {rows.locate(np.flatnonzero(~inside))}, "
            "unlike those of the training images. Scale them alike, or train with task.intensity."
        )
    if values.dtype.kind in "iu":
        return values.astype(np.uint8)
    floats = values.astype(np.float32, copy=False)
    if high <= 1:
        return floats
    return floats / 255 if high >= 2 else floats.clip(max=1)  # resampling overshoots a little


def _decode(column: ImageColumn, form: PixelFormat, index: int) -> tuple[Pixels]:
    """Return one image in the agreed form."""
    if form.intensity.keeps_8_bit() and not (column.holds_arrays or form.slices):
        with column.reading(index):
            if is_picture(file := column.file(index)):
                with pictures.open_picture(file) as image:
                    if form.dtype is torch.uint8 or not pictures.is_deep(image):
                        return (_fit_picture(image, form, column.rows),)
    scan = column.read(index)
    if (len(scan.size) == 3) != bool(form.slices):
        found, taken = ("flat", "volumes") if form.slices else ("a volume", "flat images")
        raise InputError(
            f"The image {column.locate(index)} is {found}, but the model takes {taken}."
        )
    if column.holds_arrays and form.dtype is torch.uint8:
        own_row = column.rows.take(np.array([index]))
        pixels = _as_type(torch.tensor(_scale_by_type(scan.pixels[None], own_row)), torch.float32)
    else:
        pixels = torch.from_numpy(form.intensity.apply(scan))[None]
    if form.slices:
        pixels = _fit_volume(pixels[0], form, column.rows)
    elif form.resize:
        pixels = _fit_floats(pixels[0], form, column.rows)
    else:
        pixels = _convert_channels(pixels, form.shape.channels, column.rows)
        pixels = _resize(pixels, form.shape[1:])[0]
    return (_as_type(pixels, form.dtype).numpy(),)


def _fit_picture(image: "Image", form: PixelFormat, rows: Rows) -> Pixels:
    """Return a picture as 8-bit grey or colour, resized by Pillow."""
    channels = form.shape.channels
    pixels = np.atleast_3d(_resize_picture(pictures.to_8_bit(image, channels), form))
    pixels = pixels.transpose(2, 0, 1)
    if len(pixels) != channels:
        raise _other_channels(len(pixels), channels, rows)
    return pixels if form.dtype is torch.uint8 else scale_between(pixels, 0, 255)


def _fit_floats(pixels: Tensor, form: PixelFormat, rows: Rows) -> Tensor:
    """Resize floats of [channels, height, width] by Pillow, as a pretrained network asks."""
    from PIL import Image

    channels = [_resize_picture(Image.fromarray(channel.numpy()), form) for channel in pixels]
    resized = torch.from_numpy(np.stack(channels).clip(0, 1))
    return _convert_channels(resized[None], form.shape.channels, rows)[0]


def _fit_volume(pixels: Tensor, form: PixelFormat, rows: Rows) -> Tensor:
    """Resize a volume of [channels, depth, height, width], and make its slices channels."""
    assert form.slices is not None
    channels, height, width = form.shape
    by_slice = _convert_channels(pixels.transpose(0, 1), channels // form.slices, rows)
    lines = _resize(by_slice, (height, width)).transpose(0, 1).flatten(2)
    return _resize(lines[None], (form.slices, height * width)).reshape(form.shape)


def _resize_picture(image: "Image", form: PixelFormat) -> Pixels:
    from PIL.Image import Resampling

    _, height, width = form.shape
    if not form.resize:
        return np.asarray(image.resize((width, height), Resampling.BILINEAR))
    if isinstance(to := form.resize["to"], int):
        shorter = min(image.size)
        to = [int(to * side / shorter) for side in (image.height, image.width)]
    image = image.resize((to[1], to[0]), Resampling[form.resize["filter"].upper()])
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return np.asarray(image.crop((left, top, left + width, top + height)))


def _as_type(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert pixels between uint8 and floats in [0, 1]. Any other values are only cast."""
    if pixels.dtype is torch.uint8 and dtype.is_floating_point:
        return pixels.to(dtype) / 255
    if dtype is torch.uint8 and pixels.is_floating_point():
        return (pixels * 255).round().byte()
    return pixels.to(dtype)


def _convert_channels(pixels: Tensor, channels: int, rows: Rows) -> Tensor:
    """Convert between grey and colour, to give the images this many channels."""
    found = pixels.shape[1]
    if found == channels:
        return pixels
    if found == 1:
        return pixels.expand(-1, channels, -1, -1)
    if (found, channels) == (3, 1):
        gray = torch.einsum("nchw,c->nhw", pixels.float(), torch.tensor(LUMA_WEIGHTS)).unsqueeze(1)
        return gray if pixels.is_floating_point() else gray.round().byte()
    raise _other_channels(found, channels, rows)


def _other_channels(found: int, channels: int, rows: Rows) -> InputError:
    return InputError(
        f"The images in {rows.origin} have {found} channels, but the model takes {channels}. "
        "Save all images with the same channels."
    )


def _resize(pixels: Tensor, size: tuple[int, ...]) -> Tensor:
    if pixels.shape[2:] == size:
        return pixels
    resized: Tensor = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    return resized.contiguous()
