"""Find the images in a folder, at any depth, and make columns of what their names say."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from potluck.core.errors import InputError, abbreviate
from potluck.core.run_warnings import warn
from potluck.data.imaging import dicom_series, nifti
from potluck.data.imaging.paths import IMAGE_SUFFIXES, PICTURE_SUFFIXES
from potluck.data.readers import limits
from potluck.data.readers.source import ResolvedSource
from potluck.data.readers.type_inference import columns_to_rows

PATIENT_COLUMN = "patient_id"
_UNSUPPORTED_SUFFIXES = (
    *(".avif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jxl", ".pbm", ".tga"),
    *(".mha", ".mhd", ".mgz", ".nrrd", ".svs"),
)
"""Image formats that are not read. Such files are left out with a warning."""
_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["test", "testing", "testset", "holdout"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "valset", "dev", "eval"], "validation"),
}


@dataclass(frozen=True, slots=True)
class FoundImage:
    """An image in a folder: a file, or a DICOM series."""

    path: Path
    patient_id: str | None = None
    """The PatientID in a DICOM image's header."""


def find_images(folder: Path, source: ResolvedSource) -> list[FoundImage]:
    """Return the images at any depth of a folder in order of name, and warn of unread formats."""
    found, unsupported = list[FoundImage](), list[Path]()
    for image in _walk(folder, source, ()):
        if image.path.name.lower().endswith(_UNSUPPORTED_SUFFIXES):
            unsupported.append(image.path)
        else:
            found.append(image)
    if unsupported:
        warn(
            f"Left out {len(unsupported)} of the images in {source.origin}, such as "
            f"{unsupported[0].name}. Save them as PNG, JPEG, TIFF or NIfTI.",
            redacted="Some images are left out, because their format is not read.",
        )
    return found


def holds_images(folder: Path, source: ResolvedSource) -> bool:
    """Return whether a folder has an image at any depth."""
    return next(_walk(folder, source, ()), None) is not None


def require_images(folder: Path, source: ResolvedSource) -> list[FoundImage]:
    """Return the result of `find_images`, or raise an error if it is empty."""
    if found := find_images(folder, source):
        return found
    name = source.origin if folder == source.path else Path(source.origin, folder.name)
    raise InputError(
        f"{name} is a folder with no images ({', '.join(sorted(IMAGE_SUFFIXES))}). "
        "To read a table, name its file."
    )


def describing_columns(
    images: Sequence[FoundImage], folder: Path, source: ResolvedSource
) -> dict[str, pa.Array]:
    """Return the columns from DICOM's PatientID, and from the groups of `data.name_pattern`."""
    columns = {}
    if any(image.patient_id is not None for image in images):
        columns[PATIENT_COLUMN] = pa.array([image.patient_id for image in images], pa.string())
    if not (pattern := source.settings.name_pattern):
        return columns
    names = [image.path.relative_to(folder).as_posix() for image in images]
    matches = [re.search(pattern, name) for name in names]
    if unmatched := [name for name, match in zip(names, matches, strict=True) if not match]:
        raise InputError(
            f"data.name_pattern does not match {len(unmatched)} of the {len(names)} images in "
            f"{source.origin}: {abbreviate(unmatched, 4)}."
        )
    groups = [match.groupdict() for match in matches if match]
    texts = {name: [own[name] for own in groups] for name in groups[0]}
    table = columns_to_rows(texts, np.arange(1, len(names) + 1), source).table
    return columns | dict(zip(table.column_names, table.columns, strict=True))


def are_split_names(names: Sequence[str]) -> bool:
    """Return whether folders are named as splits, such as "seg_train" and "seg_test"."""
    words = [re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name) for name in names]
    splits = {_SPLIT_BY_WORD.get(word.lower()) for own in words for word in own} - {None}
    return len(splits) > 1 or (bool(names) and all(n.lower() in _SPLIT_BY_WORD for n in names))


def visible_entries(folder: Path) -> list[Path]:
    """Return a folder's files and folders in order of name, without the hidden ones."""
    paths = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return sorted(paths, key=lambda path: path.name)


def _walk(
    folder: Path, source: ResolvedSource, ancestors: tuple[Path, ...]
) -> Iterator[FoundImage]:
    """Yield the images at any depth. A link back to one of the `ancestors` is not followed."""
    limits.check_limit(limits.MAX_DEPTH, len(ancestors), "levels of folders", source.origin)
    real, dicom_files, channels = folder.resolve(), [], set[Path]()
    for path in [] if real in ancestors else visible_entries(folder):
        if path.is_dir():
            yield from _walk(path, source, (*ancestors, real))
        elif path.name.lower().endswith(PICTURE_SUFFIXES + _UNSUPPORTED_SUFFIXES):
            yield FoundImage(path)
        elif nifti.is_nifti(path):
            if path not in channels:
                channels.update(nifti.channel_files(path))
                yield FoundImage(path)
        elif dicom_series.is_dicom(path):
            dicom_files.append(path)
    if dicom_files:
        images = dicom_series.list_images(dicom_files, source.settings.dicom_series is not False)
        for image in images:
            path = dicom_series.series_path(image, is_alone=len(images) == 1)
            yield FoundImage(path, image.patient_id)
