"""`ImageColumn`: read the cells of a column of images, whatever holds them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from potluck.core.errors import CellError, InputError
from potluck.data.arrow_types import is_image_type
from potluck.data.imaging import dicom_series, nifti, pictures
from potluck.data.imaging.dicom import read_dicom
from potluck.data.imaging.intensity import value_range
from potluck.data.imaging.lazy import decoding_threads
from potluck.data.imaging.paths import PICTURE_SUFFIXES, image_stem, resolve_paths
from potluck.data.imaging.scan import Geometry, HasGeometry, Pixels, Scan
from potluck.data.rows import Rows

Result = TypeVar("Result")
_ROWS_AT_ONCE = 256
_PICTURE_DIRECTIONS = np.array([[0, -1, 0], [-1, 0, 0]])
"""The `Geometry.directions` that ITK-SNAP and 3D Slicer give an image that states none."""


class UnreadableImage(CellError):
    """An image or a mask cannot be used. `fault` says which one, and why."""

    def __init__(self, fault: str, noun: str = "image") -> None:
        super().__init__(
            f"Cannot read the {noun} {fault}. Replace or remove it.",
            f"One of its {noun}s cannot be read. Its owner has the log.",
        )
        self.fault = fault
        self.noun = noun

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.fault, self.noun)


@dataclass(frozen=True, slots=True)
class ImageFacts(HasGeometry):
    """The few numbers about an image that sites need in order to agree, without its pixels."""

    channels: int
    geometry: Geometry
    is_8_bit: bool
    value_range: tuple[float, float] | None = None
    """The image's `intensity.value_range`, or None for an 8-bit picture, which is not decoded."""

    @classmethod
    def of(cls, scan: Scan) -> Self:
        return cls(len(scan.pixels), scan.geometry, scan.is_8_bit, value_range(scan.pixels))


class ImageColumn:
    """A column of images or masks: arrays, the bytes of files, or paths of files and series."""

    def __init__(self, rows: Rows, name: str) -> None:
        self.rows = rows.only([name])
        self.cells = rows.column(name)
        if self.cells.type == pa.string():
            self.cells = pa.chunked_array([resolve_paths(rows, name)])
        kind = self.cells.type
        if not (is_image_type(kind) or pa.types.is_null(kind)):
            raise InputError(f"Column {name!r} of {rows.origin} holds {kind}, not images.")
        if self.holds_arrays and not _is_numeric_type(kind.value_type):
            raise InputError(
                f"The arrays in column {name!r} of {rows.origin} hold {kind.value_type}, not "
                "pixels."
            )

    def __getstate__(self) -> dict[str, object]:
        return {"rows": self.rows, "cells": self.cells}

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def holds_arrays(self) -> bool:
        """Whether the column holds its images as arrays of pixels, not as files."""
        return isinstance(self.cells.type, pa.FixedShapeTensorType)

    @cached_property
    def arrays(self) -> Pixels:
        """A column of arrays as [rows, channels, height, width], in the table's own memory."""
        column, shape = self.cells, self.cells.type.shape
        chunk = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        values: Pixels = chunk.storage.values.slice(
            chunk.offset * np.prod(shape), len(chunk) * np.prod(shape)
        ).to_numpy(zero_copy_only=False)
        if len(shape) == 3 and (shape[2] in (1, 3) or shape[2] < min(shape[:2])):
            return values.reshape(len(self), *shape).transpose(0, 3, 1, 2)
        return values.reshape(len(self), *[1, *shape][-3:])

    def require_all(self) -> None:
        """Raise an error if a row has no image."""
        if self.cells.null_count:
            where = self.rows.locate(np.flatnonzero(self.cells.is_null().to_numpy()))
            raise InputError(f"There is no image in {where}. Add it, or remove the row.")

    def path_of(self, index: int) -> Path | None:
        """Return the path that a cell gives, if it gives one."""
        cell = self.cells[index]
        path = cell.get("path") if cell.is_valid and isinstance(cell, pa.StructScalar) else None
        return Path(path.as_py()) if path and path.as_py() else None

    def name_of(self, index: int) -> str:
        """Return the name of an image's file without its suffix, or else its row number."""
        path = self.path_of(index)
        return image_stem(path).lstrip("#") if path else str(self.rows.numbers[index])

    def locate(self, index: int) -> str:
        """Name an image's file and row for a message. The text must not leave the site."""
        path, where = self.path_of(index), self.rows.locate(np.array([index]))
        return f"{path} ({where})" if path else f"in {where}"

    @contextmanager
    def reading(self, index: int, noun: str = "image") -> Iterator[None]:
        """Turn any failure within the context into an error that names this row's file."""
        try:
            if not self.cells[index].is_valid:
                raise ValueError("it is empty")
            yield
        except InputError:  # such as a missing extra, which is no fault of this file
            raise
        except Exception as error:  # the decoders raise many kinds
            reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            raise UnreadableImage(f"{self.locate(index)}: {reason}", noun) from error

    def file(self, index: int) -> Path | bytes:
        """Return the bytes of a cell's file, or else the path of its file or series."""
        cell = self.cells[index].as_py()
        data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        if data:
            return bytes(data)
        if not (path and (Path(path).is_file() or dicom_series.series_folder(Path(path)))):
            raise ValueError("there is no such file" if path and data is None else "it is empty")
        return Path(path)

    def read(self, index: int) -> Scan:
        """Decode one image at its own size, in its real values."""
        with self.reading(index):
            if self.holds_arrays:
                pixels = self.arrays[index]
                return pictures.picture_scan(
                    pixels * np.uint8(255) if pixels.dtype == bool else pixels
                )
            return read_file(self.file(index))

    def read_mask(self, index: int, like: HasGeometry) -> NDArray[np.int32]:
        """Decode one mask, which must match the image `like`, and return its stored values."""
        with self.reading(index, "mask"):
            if self.holds_arrays:
                values = _aligned_picture(self.arrays[index], like.geometry)
            elif is_picture(file := self.file(index)):
                with pictures.open_picture(file) as image:
                    values = _aligned_picture(pictures.read_mask_values(image)[None], like.geometry)
            else:
                values = _aligned(read_file(file, as_mask=True), like.geometry)
            if len(values) > 1:
                raise ValueError(f"it has {len(values)} channels, but a mask has one")
            _check_same_size(values.shape[1:], like.size)
            return _whole_numbers(values[0])

    def facts_of(self, index: int) -> ImageFacts:
        """Return the facts about one image. A process decodes a file for them at most once."""
        if self.holds_arrays:
            return ImageFacts.of(self.read(index))
        with self.reading(index):
            if is_picture(file := self.file(index)):
                with pictures.open_picture(file) as image:
                    if not pictures.is_deep(image):
                        geometry = Geometry(pictures.upright_size(image))
                        return ImageFacts(pictures.count_channels(image), geometry, True)
            if isinstance(file, bytes):
                return ImageFacts.of(read_file(file))
            return _facts_of_file(file, file_stamp(file))

    def facts(self) -> list[ImageFacts]:
        """Return the facts about every image."""
        self.require_all()
        return list(self.for_each(self.facts_of))

    def for_each(self, work: Callable[[int], Result]) -> Iterator[Result]:
        """Yield the result of `work` for each row's index, computed in threads."""
        for start in range(0, len(self), _ROWS_AT_ONCE):
            indices = range(start, min(start + _ROWS_AT_ONCE, len(self)))
            # Images that are already in memory are mostly small, so threads would only slow them.
            is_on_disk = self.path_of(start) is not None
            yield from (decoding_threads().map if is_on_disk else map)(work, indices)


def is_picture(file: Path | bytes) -> bool:
    """Return whether a file is for Pillow to decode, and is not NIfTI or DICOM."""
    if isinstance(file, bytes):
        return not dicom_series.has_dicom_mark(file)
    if file.suffix.lower() in PICTURE_SUFFIXES:
        return True
    return file.is_file() and not (nifti.is_nifti(file) or dicom_series.is_dicom(file))


def read_file(file: Path | bytes, as_mask: bool = False) -> Scan:
    """Decode a picture, a NIfTI file, a DICOM file or a DICOM series."""
    if is_picture(file):
        return pictures.read_picture(file)
    if isinstance(file, bytes):
        return read_dicom([file])
    if nifti.is_nifti(file):
        return nifti.read_nifti(file, as_mask)
    return read_dicom(files_of(file))


def files_of(path: Path) -> list[Path]:
    """Return the files of the image at a path: its slices, its channels, or that one file."""
    if dicom_series.series_folder(path):
        return list(dicom_series.series_files(path))
    return nifti.channel_files(path)


def file_stamp(path: Path) -> int:
    """Return a number that changes when one of an image's files does, within one process."""
    return hash(tuple((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files_of(path))))


@lru_cache(maxsize=2**16)
def _facts_of_file(path: Path, stamp: int) -> ImageFacts:
    return ImageFacts.of(read_file(path))


def _aligned(mask: Scan, image: Geometry) -> Pixels:
    """Return the values of a NIfTI or DICOM mask, or raise an error if it lies beside its image."""
    own = mask.geometry
    if own.size == image.size and own.offset_from(image) <= 0.5 and len(own.size) == 3:
        return mask.pixels
    if own.stored_size == image.stored_size and len(mask.pixels) == 1 and _is_unplaced(own):
        return image.to_standard(own.to_stored(mask.pixels[0])[..., None])
    if len(own.size) == len(image.size) == 2:
        return _aligned_flat(mask, image)
    _check_same_size(own.size, image.size)
    if (offset := own.offset_from(image)) > 0.5:
        raise ValueError(f"its header places it up to {offset:.1f} voxels away from its image")
    return mask.pixels


def _aligned_flat(mask: Scan, image: Geometry) -> Pixels:
    """Return the values of a flat NIfTI or DICOM mask, turned to lie on its flat image.

    A NIfTI file is turned to the standard orientation as it is read, but a picture or a single
    DICOM file is not.
    """
    own = mask.geometry
    if image.affine is None and len(mask.pixels) == 1 and _is_unplaced(own):
        return own.to_stored(mask.pixels[0]).reshape(1, *_flat_stored_size(own))
    if own.directions is None or (own.affine is None and image.directions is None):
        return _aligned_picture(mask.pixels, image)
    wanted = _PICTURE_DIRECTIONS if image.directions is None else image.directions
    cosines = wanted @ own.directions.T
    if np.abs(cosines).max(axis=1).min() < 0.99:
        raise ValueError("its header places it in another plane than its image")
    axes = np.abs(cosines).argmax(axis=1)
    flipped = np.flatnonzero(cosines[[0, 1], axes] < 0) + 1
    return np.flip(mask.pixels.transpose(0, *(axes + 1)), tuple(flipped.tolist()))


def _aligned_picture(values: Pixels, image: Geometry) -> Pixels:
    """Return the values of a mask that states no orientation, as they lie on its image."""
    if image.affine is None or len(image.size) == 3 or len(values) > 1:
        return values
    if not _is_unplaced(image):
        raise ValueError("it states no orientation, so it cannot be placed on its NIfTI image")
    _check_same_size(values.shape[1:], _flat_stored_size(image))
    return image.to_standard(values.reshape(*image.stored_size, 1))


def _flat_stored_size(geometry: Geometry) -> tuple[int, ...]:
    """Return the lengths of a flat NIfTI image's two axes, in the file's order."""
    sides = list(geometry.stored_size)
    sides.remove(1)
    return tuple(sides)


def _is_unplaced(geometry: Geometry) -> bool:
    """Return whether a volume was saved from a bare array, with the identity as its affine."""
    if geometry.affine is None:
        return False
    bare = Geometry.of_volume(geometry.stored_size, np.eye(4))
    return bool(
        np.all(geometry.affine == bare.affine) & np.all(geometry.reordering == bare.reordering)
    )


def _check_same_size(mask: tuple[int, ...], image: tuple[int, ...]) -> None:
    if mask != image:
        own, other = (" x ".join(map(str, size)) for size in (mask, image))
        raise ValueError(f"it has the shape {own}, but its image has {other}")


def _whole_numbers(values: Pixels) -> NDArray[np.int32]:
    if values.dtype.kind == "f":
        rounded = values.round()
        if not (np.abs(values - rounded) <= 0.01).all():
            raise ValueError(
                "its values are not whole numbers, as after resizing by any other rule than the "
                "nearest neighbour's"
            )
        values = rounded
    return values.astype(np.int32)


def _is_numeric_type(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    )
