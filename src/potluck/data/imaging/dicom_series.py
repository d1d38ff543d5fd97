"""Recognise DICOM files, and sort a folder's files into series."""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from potluck.core.errors import import_extra

SUFFIXES = (".dcm", ".dicom", ".ima")
SERIES_MARK = "#"
"""The character between a folder and the UID of one of its series, in the path of that series."""

_PREAMBLE_BYTES = 128
_TAGS = [
    "SOPClassUID",
    "SeriesInstanceUID",
    "PatientID",
    "ImagePositionPatient",
    "NumberOfFrames",
    "Rows",
]

# pydicom warns of each header field that breaks the standard, as many real ones do. Threads decode,
# so `catch_warnings` cannot be used.
warnings.filterwarnings("ignore", module=r"pydicom\.")


@dataclass(frozen=True)
class DicomImage:
    """One image in a folder of DICOM files: a single file, or the slices of a series."""

    files: tuple[Path, ...]
    series_uid: str
    patient_id: str


def is_dicom(path: Path) -> bool:
    """Return whether a file is DICOM, by its suffix or else by its first bytes.

    Scanners and archives often give their files no suffix, or a UID as their name.
    """
    if path.name.upper().startswith("DICOMDIR"):
        return False
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return has_dicom_mark(file.read(_PREAMBLE_BYTES + 4))


def has_dicom_mark(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is marked as DICOM."""
    return start[_PREAMBLE_BYTES : _PREAMBLE_BYTES + 4] == b"DICM"


def list_images(files: list[Path], joins_series: bool = True) -> list[DicomImage]:
    """Sort DICOM files into images. Slices of one series make one image if `joins_series`.

    Files that hold no picture, such as reports, are left out. A damaged file is an image of its
    own, so that it is named when it is decoded.
    """
    pydicom = import_extra("pydicom", "imaging")
    images: dict[str | Path, list[tuple[Path, str, str]]] = {}
    for path in files:
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=_TAGS)
            if _is_document(header):
                continue
            uid, patient = (
                str(header.get("SeriesInstanceUID", "")),
                str(header.get("PatientID", "")),
            )
            is_slice = (
                header.get("ImagePositionPatient") and (header.get("NumberOfFrames") or 1) == 1
            )
        except Exception:  # pydicom's parser raises many kinds
            uid, patient, is_slice = "", "", False
        key = uid if joins_series and is_slice else path
        images.setdefault(key, []).append((path, uid, patient))
    return [DicomImage(tuple(path for path, _, _ in own), *own[0][1:]) for own in images.values()]


def _is_document(header: Any) -> bool:
    """Return whether a header is a report's, a plan's or the like, and not a damaged image's."""
    return (
        "Rows" not in header and "SOPClassUID" in header and "Image" not in header.SOPClassUID.name
    )


@lru_cache(maxsize=64)
def _images_in(folder: Path, modified: int) -> list[DicomImage]:
    """Return the images directly in a folder. `modified` tells the cache when it has changed."""
    visible = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    return list_images(list(filter(is_dicom, visible)))


def series_folder(path: Path) -> Path | None:
    """Return the folder of the series that a path names, or None if it names no series."""
    if path.is_dir():
        return path
    if path.name.startswith(SERIES_MARK) and not path.exists() and path.parent.is_dir():
        return path.parent
    return None


def series_path(image: DicomImage, is_alone: bool) -> Path:
    """Return the path that names an image. `is_alone` says that its folder holds no other."""
    if len(image.files) == 1:
        return image.files[0]
    folder = image.files[0].parent
    return folder if is_alone else folder / f"{SERIES_MARK}{_as_file_name(image.series_uid)}"


def series_files(path: Path) -> tuple[Path, ...]:
    """Return the files of the series that a path names: a folder, or one of its series."""
    folder = series_folder(path)
    assert folder is not None
    images = _images_in(folder, folder.stat().st_mtime_ns)
    if folder != path:
        images = [image for image in images if series_path(image, is_alone=False) == path]
    if not images:
        raise ValueError("it is a folder that holds no DICOM series")
    if len(images) > 1:
        raise ValueError(
            f"it holds {len(images)} DICOM series or damaged files, and not one series"
        )
    return images[0].files


def _as_file_name(uid: str) -> str:
    return "".join(character if character.isalnum() else "." for character in uid)
