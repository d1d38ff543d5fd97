"""Choose the reader for a source's format, and read the source with it."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from potluck.core.errors import InputError
from potluck.data.imaging.dicom_series import is_dicom
from potluck.data.imaging.paths import IMAGE_SUFFIXES
from potluck.data.readers import (
    arrays,
    cifar,
    csv,
    excel,
    huggingface,
    idx,
    image_folder,
    json,
    mask_folders,
    opener,
    parquet,
    plain_text,
    statistical,
)
from potluck.data.readers.limits import read_first_bytes
from potluck.data.readers.repeated_names import find_repeats
from potluck.data.readers.settings import ReadSettings
from potluck.data.readers.source import ResolvedSource, resolve_source
from potluck.data.readers.standardize import standardize_names, standardize_rows
from potluck.data.rows import Rows


class FormatReader(Protocol):
    """The two functions that the module for each format provides."""

    def read(self, source: ResolvedSource) -> Rows:
        """Read all rows. The caller standardises their names, types and missing cells."""

    def read_column_names(self, source: ResolvedSource) -> list[str]:
        """Return the column names that `read` would give, reading as little as possible."""


_READER_BY_SUFFIX: dict[str, FormatReader] = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv", ".txt", ".data", ".dat", ".test"], csv),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json),
    **dict.fromkeys([".parquet", ".pq"], parquet),
    **dict.fromkeys([".xlsx", ".xlsm"], excel),
    **dict.fromkeys([".md", ".text"], plain_text),
    **dict.fromkeys([".npy", ".npz"], arrays),
    **dict.fromkeys(statistical.FUNCTION_BY_SUFFIX, statistical),
}
_READERS_WITH_PARTS: list[FormatReader] = [excel, json, arrays, huggingface, cifar, mask_folders]
"""The formats in which a source may name a sheet, split or key after `#`."""


def read_rows(source: str, root: Path, settings: ReadSettings) -> Rows:
    """Read a file, folder or Hub data set. A relative path starts at `root`."""
    with _explain_read_errors(source):
        resolved = resolve_source(source, root, settings)
        rows = standardize_rows(_choose_reader(resolved).read(resolved), settings)
    if resolved.on_hub:
        return replace(rows, folder=root.absolute() / (settings.image_folder or ""))
    own_folder = resolved.path if resolved.path.is_dir() else resolved.path.parent
    return replace(rows, folder=own_folder / (settings.image_folder or ""))


def read_columns(source: str, root: Path, settings: ReadSettings) -> list[str]:
    """Return the column names that `read_rows` gives, from as little of the file as possible."""
    with _explain_read_errors(source):
        resolved = resolve_source(source, root, settings)
        names = standardize_names(_choose_reader(resolved).read_column_names(resolved), source)
    # Only their cells show whether columns of one name are merged.
    return read_rows(source, root, settings).table.column_names if find_repeats(names) else names


def read_in_memory(table: object, settings: ReadSettings) -> Rows:
    """Read a DataFrame, or anything else that an opener may return, by the rules for files."""
    origin = f"the {type(table).__name__}"
    source = ResolvedSource(origin, Path(), None, on_hub=False, root=Path(), settings=settings)
    try:
        rows = standardize_rows(opener.to_rows(table, source), settings)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot read {origin}: {error}. Give a path, a DataFrame, a pyarrow Table, a dict of "
            "columns or a list of dicts."
        ) from error
    return (
        replace(rows, folder=Path(settings.image_folder).absolute())
        if settings.image_folder
        else rows
    )


def _choose_reader(source: ResolvedSource) -> FormatReader:
    reader: FormatReader
    if source.on_hub:
        reader = huggingface
    elif source.settings.opener:
        reader = opener
    elif cifar.is_cifar(source.path):
        reader = cifar
    elif source.path.is_dir() and huggingface.is_saved_dataset(source.path):
        reader = huggingface
    elif source.path.is_dir():
        reader = mask_folders if mask_folders.has_mask_layout(source) else image_folder
    else:
        reader = _choose_file_reader(source)
    if source.part and (reader not in _READERS_WITH_PARTS or source.path.suffix.lower() == ".npy"):
        raise InputError(f"{source.origin} has no sheets or splits. Remove '#{source.part}'.")
    return reader


def _choose_file_reader(source: ResolvedSource) -> FormatReader:
    """Choose by the file's first bytes where they tell its format, and else by its suffix."""
    if not source.path.is_file():
        raise InputError(f"{source.origin} is not an ordinary file. Save its data to one.")
    start = read_first_bytes(source.path, 64)
    suffix = Path(source.path.name.lower().removesuffix(".gz")).suffix
    if not start:
        raise InputError(f"{source.origin} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{source.origin} only points to its data. Fetch it with: git lfs pull")
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{source.origin} is an old or password-protected Office file. "
            "Save it as .xlsx with no password, or as CSV."
        )
    if source.path.name.lower().endswith(IMAGE_SUFFIXES) or is_dicom(source.path):
        return image_folder
    if idx.is_idx(start):
        return idx
    if start.startswith(b"PAR1") and suffix in ("", ".parq"):
        return parquet
    if suffix in ("", ".txt") and start.lstrip(b"[ \r\n").startswith(b"{"):
        return json
    if suffix == ".txt" and plain_text.is_prose(source):
        return plain_text
    if suffix in _READER_BY_SUFFIX:
        return _READER_BY_SUFFIX[suffix]
    if not suffix or source.settings.delimiter:
        return csv
    raise InputError(
        f"Cannot read {source.origin}: {suffix} is not a known format. Use CSV, TSV, Parquet, "
        "JSON, JSON Lines, xlsx, SPSS, Stata, SAS, NumPy, IDX, CIFAR, .txt, an image or a "
        "folder of images; set data.delimiter if it is delimited text; or read it with "
        "data.opener."
    )


@contextmanager
def _explain_read_errors(source: str) -> Iterator[None]:
    """Turn the errors that a damaged or unreadable file causes into one that names the source."""
    try:
        yield
    except MemoryError as error:
        raise InputError(f"{source} does not fit in memory.") from error
    except (
        OSError,
        EOFError,
        UnicodeError,
        zlib.error,
        zipfile.BadZipFile,
        RuntimeError,  # zipfile's error for an encrypted or unknown kind of archive.
        pa.ArrowException,
    ) as error:
        reason = getattr(error, "strerror", None) or (
            f"it is damaged, or not what its name says ({error})"
        )
        raise InputError(f"Cannot read {source}: {reason}.") from error
