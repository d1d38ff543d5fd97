"""DataFrames and Arrow tables as the data sources of a recipe that is run from Python."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from potluck.core.errors import InputError
from potluck.data.imaging.paths import with_image_paths
from potluck.data.rows import Rows
from potluck.engine.results.site_models import site_folder


def with_tables_as_files(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return settings in which each table under `[data]` is the path of a Parquet copy in `folder`.

    The tables are thus read and checked exactly as files are. A run folder recognises data by its
    values, so a run still resumes when the copies are made again elsewhere.
    """
    if not isinstance(data := settings.get("data"), Mapping):
        return dict(settings)
    data, task = dict(data), settings.get("task")
    named = _image_columns(task) if isinstance(task, Mapping) else []
    images = Path(str(data.get("root", "")), str(data.get("image_folder") or "")).absolute()
    as_file = partial(_as_file, image_folder=images, image_columns=named)
    for key in data.keys() & {"sites", "path", "validation", "test"}:
        if isinstance(given := data[key], Mapping):
            data[key] = {site: as_file(given[site], folder / key, str(site)) for site in given}
        else:
            data[key] = as_file(given, folder / key, "table")
    return {**settings, "data": data}


def _image_columns(task: Mapping[str, Any]) -> list[str]:
    """Name the columns that a `[task]` table reads as images, before the recipe is parsed."""
    needs_images = task.get("kind") in ("segmentation", "self-supervised")
    return [str(task.get(key, key)) for key in ("image", "mask") if needs_images or key in task]


def _as_file(
    source: Any, folder: Path, name: str, image_folder: Path, image_columns: list[str]
) -> Any:
    """Write a table to a file that is named after `name`. Return any other source as it is.

    Paths of images are made absolute first, since the file does not lie beside the images.
    """
    is_pandas = hasattr(source, "iloc") and hasattr(source, "columns")
    if not (is_pandas or hasattr(source, "__arrow_c_stream__")):
        return source
    path = site_folder(folder, name).with_suffix(".parquet")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The index is left out, because it would be taken for a column to learn from.
        table = (
            pa.Table.from_pandas(source, preserve_index=False) if is_pandas else pa.table(source)
        )
        rows = Rows(table, f"data.{folder.name}", np.arange(len(table)) + 1, folder=image_folder)
        pq.write_table(with_image_paths(rows, image_columns).table, path)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(
            f"Cannot use the table for data.{folder.name} ({name}): {error}. Give each column one "
            "type and a name of its own."
        ) from error
    return str(path)
