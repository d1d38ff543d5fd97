"""Read NIfTI files, and write masks that overlay them."""

import re
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from potluck.core.errors import import_extra
from potluck.data.imaging.scan import Geometry, Pixels, Scan, check_voxel_count, with_suffix_added

SUFFIXES = (".nii", ".nii.gz")
_NUMBERED_CHANNEL = re.compile(r"(.+)_000(\d)(\.nii(?:\.gz)?)", re.IGNORECASE)
_MILLIMETRES_PER_UNIT = {1: 1000.0, 3: 0.001}
"""The lengths of a metre and a micrometre, by their codes in a header's `xyzt_units`."""


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def channel_files(path: Path) -> list[Path]:
    """Return the files of one case, starting from its first.

    nnU-Net keeps each channel in a file of its own: case_0000.nii.gz, case_0001.nii.gz and so on.
    That holds only in its folders, imagesTr and imagesTs, as other numbered files are cases.
    """
    match = _NUMBERED_CHANNEL.fullmatch(path.name)
    if not (match and match[2] == "0" and path.parent.name.lower() in ("imagestr", "imagests")):
        return [path]
    numbered = (path.with_name(f"{match[1]}_{number:04}{match[3]}") for number in count())
    return list(takewhile(Path.exists, numbered))


def read_nifti(path: Path, as_mask: bool = False) -> Scan:
    """Read a NIfTI file with its scaling applied. Any axes after the third become channels."""
    first, *others = map(_read_file, [path] if as_mask else channel_files(path))
    if not others:
        return first
    if any(o.size != first.size or o.geometry.offset_from(first.geometry) > 0.5 for o in others):
        raise ValueError("the files of its channels differ in size or position")
    pixels = np.concatenate([scan.pixels for scan in (first, *others)])
    return Scan(pixels, first.geometry, False, first.write_mask)


def _read_file(path: Path) -> Scan:
    nibabel = import_extra("nibabel", "imaging")
    image = nibabel.load(path, mmap=False)
    if not isinstance(image, nibabel.Nifti1Image):
        raise ValueError("it holds no volume")
    check_voxel_count(image.shape)
    stored = np.asanyarray(image.dataobj)
    if is_colour := stored.dtype.names is not None:
        from numpy.lib.recfunctions import structured_to_unstructured  # a slow import

        stored = structured_to_unstructured(stored)[..., :3]
    if stored.dtype.kind not in "iuf":
        raise ValueError(f"its values are {stored.dtype}, and not real numbers")
    stored_size = (*image.shape, 1, 1)[:3]
    unit = _MILLIMETRES_PER_UNIT.get(int(image.header["xyzt_units"]) % 8, 1.0)
    geometry = Geometry.of_volume(stored_size, np.diag([unit, unit, unit, 1]) @ image.affine)
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    pixels = geometry.to_standard(stored.reshape(*stored_size, -1))
    return Scan(pixels, geometry, is_colour, partial(_write_mask, path, geometry))


def _write_mask(source: Path, geometry: Geometry, mask: Pixels, stem: Path) -> Path:
    """Save a mask with the header of the NIfTI file `source`, so that viewers overlay the two."""
    image: Any = import_extra("nibabel", "imaging").load(source)
    values = geometry.to_stored(mask).reshape(image.shape[:3])
    values = values.astype(np.uint8 if 0 <= mask.min() <= mask.max() <= 255 else np.int32)
    saved = type(image)(values, None, image.header)
    saved.set_data_dtype(values.dtype)
    saved.header["cal_min"] = saved.header["cal_max"] = 0
    path = with_suffix_added(stem, ".nii.gz" if source.suffix.lower() == ".gz" else ".nii")
    saved.to_filename(path)
    return path
