"""Tell image files by their names, and turn a table's column of paths into a column of images."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from potluck.core.errors import CellError
from potluck.data.arrow_types import IMAGE_FILE, KEEPS_NAME
from potluck.data.imaging import dicom_series, nifti
from potluck.data.rows import Rows, normalize_name

PICTURE_SUFFIXES = (
    *(".bmp", ".gif", ".jpeg", ".jpg", ".pgm"),
    *(".png", ".ppm", ".tif", ".tiff", ".webp"),
)
IMAGE_SUFFIXES = (*PICTURE_SUFFIXES, *nifti.SUFFIXES, *dicom_series.SUFFIXES)
_SAMPLED_CELLS = 20
_TEXT_TYPES = (pa.string(), pa.large_string())


def image_stem(path: Path) -> str:
    """Return the name of an image's file or folder, without any suffix of an image format."""
    suffix = next(filter(path.name.lower().endswith, IMAGE_SUFFIXES), "")
    return path.name[: len(path.name) - len(suffix)]


def image_cells(paths: Iterable[Path | str | None]) -> pa.Array:
    """Return paths as a column of image files."""
    return pa.array([None if path is None else {"path": str(path)} for path in paths], IMAGE_FILE)


def holds_image_paths(rows: Rows, name: str) -> bool:
    """Return whether a column is text, and most of its first cells are paths of existing images."""
    column = rows.column(name)
    if column.type not in _TEXT_TYPES:
        return False
    cells = column.drop_null()[:_SAMPLED_CELLS].to_pylist()
    return 2 * sum(_is_image(_joined(rows, cell)) for cell in cells) > len(cells)


def image_path_columns(rows: Rows) -> list[str]:
    """Name the columns of text that hold the paths of images."""
    return [name for name in rows.table.column_names if holds_image_paths(rows, name)]


def with_image_paths(rows: Rows, named: Iterable[str]) -> Rows:
    """Return the rows with the text in the `named` columns read as the paths of images."""
    wanted, table = set(map(normalize_name, named)), rows.table
    for at, name in enumerate(table.column_names):
        if normalize_name(name) in wanted and table[at].type in _TEXT_TYPES:
            table = table.set_column(
                at, pa.field(name, IMAGE_FILE, metadata=KEEPS_NAME), resolve_paths(rows, name)
            )
    return rows if table is rows.table else replace(rows, table=table)


def resolve_paths(rows: Rows, name: str) -> pa.Array:
    """Return a column of paths as image files. A path that leaves the rows' folder is refused."""
    paths = [
        None if cell is None else _joined(rows, cell) for cell in rows.column(name).to_pylist()
    ]
    if rows.folder is not None:
        folder = rows.folder.resolve()
        is_outside = [path is not None and not _lies_in(path, folder) for path in paths]
        if len(outside := np.flatnonzero(is_outside)):
            raise CellError(
                f"Column {name!r} leads outside {rows.folder} in {rows.locate(outside)}, as with "
                f"{rows.column(name)[outside[0]].as_py()!r}. Move the images into that folder, or "
                "set data.image_folder to the folder that holds them.",
                f"Column {name!r} has paths that lead outside the registered folder.",
            )
    return image_cells(paths)


def _joined(rows: Rows, cell: str) -> Path:
    """Return the path in a cell, which may have been written on Windows."""
    return (rows.folder or Path.cwd()) / cell.strip().replace("\\", "/").replace("\0", "")


def _lies_in(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder)


def _is_image(path: Path) -> bool:
    """Return whether a path is that of an image file, or of a folder of DICOM files."""
    try:
        if path.is_dir():
            return any(map(dicom_series.is_dicom, path.iterdir()))
        is_named = path.name.lower().endswith(IMAGE_SUFFIXES)
        return path.is_file() and (is_named or dicom_series.is_dicom(path))
    except OSError:  # any text may be here, such as one too long for a file's name
        return False
