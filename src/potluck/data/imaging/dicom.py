"""Read DICOM files and series in their real values, and write masks that overlay them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from potluck.core.errors import import_extra
from potluck.data.imaging.scan import Geometry, Pixels, Scan, check_voxel_count, with_suffix_added

DicomFile = Path | bytes

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SAME_POSITION = 0.01
"""Slices that are fewer millimetres apart than this lie at the same position."""
_STEP_TOLERANCE = 0.25
"""The share by which the steps between slices may differ, since headers round positions."""
_ABOUT_VALUES = (
    *("ModalityLUTSequence", "VOILUTSequence", "WindowCenter", "WindowWidth", "RescaleType"),
    *("PixelPaddingValue", "PixelPaddingRangeLimit", "PresentationLUTShape", "IconImageSequence"),
    *("SmallestImagePixelValue", "LargestImagePixelValue", "PixelValueTransformationSequence"),
    *("FrameVOILUTSequence", "FloatPixelData", "DoubleFloatPixelData", "PixelData"),
)
"""The header fields that describe an image's values, and would be wrong for its mask."""


@dataclass(frozen=True)
class _Frame:
    """One slice of a DICOM file, which may hold several."""

    values: Pixels
    """The real values, as [rows, columns, channels]."""
    position: Pixels | None
    directions: Pixels | None
    """The unit vectors along a row and down a column, as [2, 3]."""
    spacing: tuple[float, float] | None
    """The millimetres between rows, and between columns."""


def read_dicom(files: Sequence[DicomFile]) -> Scan:
    """Read one DICOM file, or the files of a series in any order.

    Values are rescaled, as to Hounsfield units, and higher ones are brighter. Slices are ordered by
    their positions, and must be evenly spaced.
    """
    frames: list[_Frame] = []
    for file in files:
        dataset = _read_dataset(file)
        if "Rows" not in dataset:
            raise ValueError("it holds no image")
        check_voxel_count((len(files), _count_frames(dataset), dataset.Rows, dataset.Columns))
        frames += _read_frames(dataset)
    if len({frame.values.shape for frame in frames}) > 1:
        raise ValueError("its slices differ in size")
    order = np.arange(len(frames))
    if len(frames) == 1:
        pixels = np.moveaxis(frames[0].values, -1, 0)
        stated = frames[0].directions
        directions = None if stated is None else stated[::-1] @ _LPS_TO_RAS[:3, :3]
        geometry = Geometry(pixels.shape[1:], frames[0].spacing, directions=directions)
    elif len(files) == 1 and any(frame.position is None for frame in frames):  # a film, say
        pixels = np.moveaxis(np.stack([frame.values for frame in frames]), -1, 0)
        geometry = Geometry(pixels.shape[1:])
    else:
        order, affine = _order_slices(frames)
        stored = np.stack([frames[at].values for at in order])
        geometry = Geometry.of_volume(stored.shape[:3], _LPS_TO_RAS @ affine)
        pixels = geometry.to_standard(stored)
    writer = partial(_write_mask, files, geometry, order)
    return Scan(np.ascontiguousarray(pixels), geometry, pixels.dtype == np.uint8, writer)


def _read_dataset(file: DicomFile) -> Any:
    pydicom = import_extra("pydicom", "imaging")
    dataset = pydicom.dcmread(io.BytesIO(file) if isinstance(file, bytes) else file, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):  # old files have no meta header
        is_implicit, is_little_endian = dataset.original_encoding
        uid = pydicom.uid
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else explicit
        )
    return dataset


def _count_frames(dataset: Any) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _read_frames(dataset: Any) -> list[_Frame]:
    """Decode each frame of a file, and find where it lies."""
    stored = dataset.pixel_array
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    stored = stored.reshape(-1, dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel", 1))
    frames = []
    for number, values in enumerate(stored):
        group = partial(_functional_group, dataset, number)
        measures = group("PixelMeasuresSequence")
        spacing = _numbers(measures.get("PixelSpacing") or dataset.get("ImagerPixelSpacing"), 2)
        position = _numbers(group("PlanePositionSequence").get("ImagePositionPatient"), 3)
        directions = _numbers(group("PlaneOrientationSequence").get("ImageOrientationPatient"), 6)
        has_own_position = len(stored) == 1 or group("PlanePositionSequence") is not dataset
        frames.append(
            _Frame(
                _real_values(values, dataset, group("PixelValueTransformationSequence")),
                position if has_own_position else None,
                None if directions is None else directions.reshape(2, 3),
                None if spacing is None or spacing.min() <= 0 else tuple(spacing.tolist()),
            )
        )
    return frames


def _functional_group(dataset: Any, frame: int, name: str) -> Any:
    """Return the part of a header that holds some of one frame's fields.

    Enhanced files keep them in a sequence of this `name`, and classic files at the top level.
    """
    own = dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for groups in (*own, *dataset.get("SharedFunctionalGroupsSequence", [])):
        if groups.get(name):
            return groups.get(name)[0]
    return dataset


def _numbers(field: Any, count: int) -> Pixels | None:
    values = np.array(field or [], float)
    return values if values.shape == (count,) and np.isfinite(values).all() else None


def _real_values(stored: Pixels, dataset: Any, rescaling: Any) -> Pixels:
    """Return a frame's stored values as colours, or as measurements in which more is brighter."""
    pixels = import_extra("pydicom.pixels", "imaging")
    colours = dataset.get("PhotometricInterpretation")
    if colours == "PALETTE COLOR":
        rgb: Pixels = pixels.apply_color_lut(stored[..., 0], dataset)[..., :3]
        return (rgb >> 8).astype(np.uint8) if rgb.dtype == np.uint16 else rgb
    if stored.shape[-1] > 1:
        return stored

    def rescale(values: Pixels) -> Pixels:
        if rescaling.get("ModalityLUTSequence"):
            return np.asarray(pixels.apply_modality_lut(values, rescaling))
        slope = float(rescaling.get("RescaleSlope") or 1)
        intercept = float(rescaling.get("RescaleIntercept") or 0)
        if (slope, intercept) == (1, 0):
            return values
        return (values * slope + intercept).astype(np.float32)

    values = rescale(stored)
    if colours != "MONOCHROME1":
        return values
    # The lowest value is white, so mirror the values within the range that the file could hold.
    levels = 2 ** int(dataset.BitsStored)
    lowest = -levels // 2 if dataset.PixelRepresentation else 0
    ends = rescale(np.array([lowest, lowest + levels - 1], stored.dtype))
    return np.asarray(ends.sum(dtype=np.float64) - values).astype(values.dtype)


def _order_slices(frames: Sequence[_Frame]) -> tuple[Pixels, Pixels]:
    """Return the slices' order in space, and the map from slice, row and column to millimetres."""
    first = frames[0]
    if any(f.position is None or f.directions is None or f.spacing is None for f in frames):
        raise ValueError("its slices lack a position, an orientation or a pixel spacing")
    assert first.directions is not None and first.spacing is not None
    if np.ptp(np.array([frame.directions for frame in frames]), axis=0).max() > 0.01:
        raise ValueError("its slices are not parallel, as those of a localiser are not")
    positions = np.array([frame.position for frame in frames])
    heights = positions @ np.cross(*first.directions)
    order = np.argsort(heights)
    _check_steps(heights[order])
    affine = np.eye(4)
    affine[:3, 0] = (positions[order[-1]] - positions[order[0]]) / (len(frames) - 1)
    affine[:3, 1] = first.directions[1] * first.spacing[0]
    affine[:3, 2] = first.directions[0] * first.spacing[1]
    affine[:3, 3] = positions[order[0]]
    return order, affine


def _check_steps(heights: Pixels) -> None:
    """Raise an error unless slices at these sorted positions are evenly spaced."""
    steps = np.diff(heights)
    if steps.min() < _SAME_POSITION:
        raise ValueError(
            f"it has several slices at {heights[steps.argmin()]:.1f} mm, so it holds a file twice, "
            "or several echoes or times"
        )
    usual = np.quantile(steps, 0.5, method="lower")
    if abs(steps[at := np.abs(steps - usual).argmax()] - usual) > _STEP_TOLERANCE * usual:
        fault = "a slice is missing" if steps[at] > usual else "its slices are unevenly spaced"
        raise ValueError(
            f"{fault}: the slices at {heights[at]:.1f} and {heights[at + 1]:.1f} mm are "
            f"{steps[at]:.3g} mm apart, but the others are {usual:.3g} mm apart (to read each file "
            "as an image of its own, set data.dicom_series = false)"
        )


def _write_mask(
    files: Sequence[DicomFile], geometry: Geometry, order: Pixels, mask: Pixels, stem: Path
) -> Path:
    """Save a mask as a new series of the same study, with one file for each of the image's."""
    uid = import_extra("pydicom.uid", "imaging")
    if not 0 <= mask.min() <= mask.max() <= 65535:
        raise ValueError("DICOM holds only masks with values from 0 to 65,535.")
    stored = mask if geometry.reordering is None else geometry.to_stored(mask)
    frames = stored.reshape(-1, *stored.shape[-2:])[np.argsort(order)].astype(np.uint16)
    if len(files) == 1:
        paths = [with_suffix_added(stem, ".dcm")]
    else:
        stem.mkdir(exist_ok=True)
        paths = [stem / f"{number + 1:04}.dcm" for number in np.argsort(order)]
    series, start = uid.generate_uid(), 0
    for file, path in zip(files, paths, strict=True):
        dataset = _read_dataset(file)
        own = frames[start : (start := start + _count_frames(dataset))]
        derived = _header_for_mask(dataset)
        derived.SeriesInstanceUID = series
        derived.set_pixel_data(own if len(own) > 1 else own[0], "MONOCHROME2", 16)
        derived.save_as(path, enforce_file_format=True)
    return paths[0] if len(files) == 1 else stem


def _header_for_mask(image: Any) -> Any:
    """Return a copy of an image's header without the fields about its values."""
    pydicom = import_extra("pydicom", "imaging")

    def remove_if_about_values(parent: Any, element: Any) -> None:
        if element.keyword in _ABOUT_VALUES or "Palette" in element.keyword:
            del parent[element.tag]

    image.remove_private_tags()
    image.walk(remove_if_about_values)
    derived = pydicom.Dataset()
    derived.update(image)
    derived.setdefault("SOPClassUID", pydicom.uid.SecondaryCaptureImageStorage)
    derived.ImageType, derived.SeriesDescription = ["DERIVED", "SECONDARY"], "Predicted mask"
    if "RescaleSlope" in derived:
        derived.RescaleSlope, derived.RescaleIntercept = 1, 0
    return derived
