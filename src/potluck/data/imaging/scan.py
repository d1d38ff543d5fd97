"""`Scan`: one image's values, with its geometry and a way to save a mask that matches it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import import_extra

Pixels: TypeAlias = NDArray[Any]
MaskWriter: TypeAlias = Callable[[Pixels, Path], Path]

MAX_VOXELS = 2**31
"""The most values that a volume may have to be decoded."""
_STANDARD_AXES = ("S", "P", "L")


@dataclass(frozen=True, slots=True)
class Geometry:
    """The size of an image, and where its pixels lie in the patient if its file says so."""

    size: tuple[int, ...]
    """The height and width of a flat image, or the depth, height and width of a volume."""
    spacing: tuple[float, ...] | None = None
    """The millimetres from one pixel to the next, along each axis of `size`."""
    affine: Pixels | None = field(default=None, compare=False)
    """The matrix that maps a voxel's standard indices to millimetres, as NIfTI's RAS+ does."""
    reordering: Pixels | None = field(default=None, compare=False)
    """How the file's three axes were swapped and flipped, as an orientation array of nibabel."""
    stored_size: tuple[int, ...] = ()
    """The lengths of the file's three axes, in the file's order."""
    directions: Pixels | None = field(default=None, compare=False)
    """The unit vectors down a flat image's columns and along its rows, as [2, 3] in RAS+."""

    @classmethod
    def of_volume(cls, stored_size: tuple[int, ...], affine: Pixels) -> Self:
        """Return the geometry of a volume once it is in the standard orientation.

        In that orientation the axes point to the patient's head, back and left, so that a slice
        looks as an axial CT does. A volume of one slice becomes a flat image.
        """
        orientations = import_extra("nibabel", "imaging").orientations
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise ValueError("its header gives no valid orientation and spacing")
        reordering = orientations.ornt_transform(
            orientations.io_orientation(affine), orientations.axcodes2ornt(_STANDARD_AXES)
        )
        standard = affine @ orientations.inv_ornt_aff(reordering, stored_size)
        size = [stored_size[axis] for axis in np.argsort(reordering[:, 0])]
        spacing = np.linalg.norm(standard[:3, :3], axis=0).round(6).tolist()
        directions = None
        if 1 in size:
            directions = np.delete((standard[:3, :3] / spacing).T, size.index(1), axis=0)
            del spacing[size.index(1)], size[size.index(1)]
        return cls(tuple(size), tuple(spacing), standard, reordering, stored_size, directions)

    def to_standard(self, stored: Pixels) -> Pixels:
        """Turn an array of [*stored_size, channels] into one of [channels, *size]."""
        turned = import_extra("nibabel", "imaging").apply_orientation(stored, self.reordering)
        return np.ascontiguousarray(np.moveaxis(turned, -1, 0)).reshape(-1, *self.size)

    def to_stored(self, mask: Pixels) -> Pixels:
        """Turn an array of `size` back into the order and direction of the file's axes."""
        assert self.reordering is not None
        axes, directions = self.reordering.T.astype(int)
        volume = mask.reshape([self.stored_size[axis] for axis in np.argsort(axes)])
        return np.flip(volume.transpose(axes), tuple(np.flatnonzero(directions < 0).tolist()))

    def offset_from(self, other: "Geometry") -> float:
        """Return the most voxels by which a corner lies apart in two volumes of one size."""
        if self.affine is None or other.affine is None or len(self.size) < 3:
            return 0.0
        corners = np.indices((2, 2, 2)).reshape(3, -1) * (np.array(self.size)[:, None] - 1)
        points = np.vstack([corners, np.ones(8)])
        return float(np.abs(np.linalg.solve(other.affine, self.affine @ points) - points).max())


class HasGeometry:
    """The base of objects that describe one image."""

    __slots__ = ()
    geometry: Geometry

    @property
    def size(self) -> tuple[int, ...]:
        """The height and width of a flat image, or the depth, height and width of a volume."""
        return self.geometry.size

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The millimetres between pixels along each axis, or None if the file does not say."""
        return self.geometry.spacing


@dataclass(frozen=True)
class Scan(HasGeometry):
    """One picture or volume, upright and in the values that its file means."""

    pixels: Pixels
    """The values as [channels, *size], of any numeric type. Floats may be NaN or infinite."""
    geometry: Geometry
    is_8_bit: bool
    """Whether the values are grey levels or colours from 0 to 255, and not measurements."""
    write_mask: MaskWriter

    def save_mask(self, mask: Pixels, stem: Path) -> Path:
        """Save a mask of this scan's size in the scan's format and geometry, and return its path.

        The path is `stem` with the format's suffix. For a DICOM series it is a folder.
        """
        if mask.shape != self.size:
            raise ValueError(f"The mask has shape {mask.shape}, but its image has {self.size}.")
        return self.write_mask(mask, stem)


def check_voxel_count(shape: tuple[int, ...]) -> None:
    """Raise an error if a volume of this shape is too large to decode."""
    if np.prod(shape, dtype=float) > MAX_VOXELS:
        raise ValueError(f"it is over the limit of {MAX_VOXELS:,} values")


def with_suffix_added(stem: Path, suffix: str) -> Path:
    """Return a path with a suffix appended, which keeps any dots in its name."""
    return stem.with_name(stem.name + suffix)
