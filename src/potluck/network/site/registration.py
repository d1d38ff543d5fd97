"""Describes a site's data when its owner registers it: its columns and a digest of its rows."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from potluck.core.errors import CellError, InputError, abbreviate, suggest
from potluck.core.run_warnings import warn
from potluck.core.usercode import is_reference
from potluck.core.validation import validate as validate_settings
from potluck.data.arrow_types import is_image_type
from potluck.data.fingerprints import table_fingerprint
from potluck.data.imaging.paths import image_path_columns, with_image_paths
from potluck.data.readers import ReadSettings, source_path
from potluck.data.rows import Rows, normalize_name
from potluck.engine.recipes.reading import read_without_recipe
from potluck.network.protocol import Dataset, DatasetPart, validate_input
from potluck.network.site.policy import OwnerColumns, RegisteredDataset


def describe_dataset(
    name: str,
    sources: Mapping[DatasetPart, str],
    reading: Mapping[str, Any],
    description: str | None,
    before: RegisteredDataset | None,
    column_changes: Mapping[str, list[str]] | None = None,
) -> RegisteredDataset:
    """Read a dataset's files to learn their columns, and return the dataset to register.

    `reading` holds the settings for reading the files. `before` is the dataset's earlier
    registration, if any, and supplies whatever is not given again. The result has no permissions or
    demands, because the owner may change those while the data is read. `column_changes` holds the
    lists that the owner has just given for the fields of `OwnerColumns`.
    """
    reading = {**(before.reading if before else {}), **reading}
    settings = validate_settings(ReadSettings, reading, "data")
    if settings.opener:
        reading["opener"] = str(Path(settings.opener).expanduser().absolute())
    sources = {
        **(before.sources if before else {}),
        **{p: _absolute(s) for p, s in sources.items()},
    }
    if description is None:
        description = before.public.description if before else ""
    if are_functions(sources):
        from potluck.network.site.dataset_functions import describe_functions  # loads PyTorch

        earlier = before.columns if before else OwnerColumns()
        chooses_columns = bool(column_changes) or earlier != OwnerColumns()
        return describe_functions(name, sources, description, reading, chooses_columns)
    rows = {part: read_without_recipe(source, reading) for part, source in sources.items()}
    known = [column for read in rows.values() for column in read.table.column_names]
    earlier = before.columns if before else OwnerColumns()
    columns = _changed_columns(earlier, column_changes or {}, list(dict.fromkeys(known)))
    tables = {part: _with_images(columns.offered(read)).table for part, read in rows.items()}
    if not all(table.num_columns for table in tables.values()):
        raise InputError(f"--keep and --drop leave a part of {name!r} without columns.")
    fingerprints = {part: table_fingerprint(table) for part, table in tables.items()}
    if len(set(fingerprints.values())) < len(tables):
        raise InputError(f"Two parts of {name!r} hold the same rows. Test on other rows.")
    public = validate_input(
        Dataset,
        name=name,
        description=description,
        parts={
            part: {f.name: _column_type(f.type) for f in t.schema} for part, t in tables.items()
        },
        opener=settings.opener is not None,
    )
    digest = hashlib.sha256(repr(sorted(fingerprints.items())).encode()).hexdigest()
    return RegisteredDataset(
        public=public, sources=sources, reading=reading, columns=columns, digest=digest
    )


def _with_images(rows: Rows) -> Rows:
    """Return the rows with their paths as images, and warn of paths that a run would refuse."""
    for name in image_path_columns(rows):
        try:
            rows = with_image_paths(rows, [name])
        except CellError as error:
            warn(f"{error} Until then, your site refuses every run that reads these images.")
    return rows


def _changed_columns(
    before: OwnerColumns, changes: Mapping[str, list[str]], known: list[str]
) -> OwnerColumns:
    """Apply an owner's new `keep`, `drop` and `not_ids`, for files that have the `known` columns.

    A dropped column stays dropped until `keep` names it, so that no later command offers it by
    accident. `keep = ["*"]` offers all columns again.
    """
    present = set(map(normalize_name, known))
    keep, drop = changes.get("keep", before.keep), before.drop
    if keep == ["*"]:
        keep, drop = None, []
    elif "keep" in changes:
        kept = set(map(normalize_name, changes["keep"]))
        drop = [name for name in drop if normalize_name(name) not in kept]
    for option, names in changes.items():
        absent = [name for name in names if normalize_name(name) not in present]
        if absent and (option, names) != ("keep", ["*"]):
            raise InputError(
                f"--{option.replace('_', '-')} names {absent[0]!r}, which the data lacks. "
                f"{suggest(absent[0], known)}"
            )
    if gone := [name for name in drop if normalize_name(name) not in present]:
        warn(
            f"The data no longer has {abbreviate(gone)}, which you dropped. If the column has a "
            "new name, it is offered until you give that name to --drop."
        )
    drop = list(dict.fromkeys([*drop, *changes.get("drop", [])]))
    return OwnerColumns(keep=keep, drop=drop, not_ids=changes.get("not_ids", before.not_ids))


def are_functions(sources: Mapping[DatasetPart, str]) -> bool:
    """Return whether a dataset's parts are functions, as "file.py:function", and not files."""
    if len(kinds := set(map(is_reference, sources.values()))) > 1:
        raise InputError("Give all parts of a dataset as files, or all as file.py:function.")
    return True in kinds


def _absolute(source: str) -> str:
    """Return a local source as an absolute path, and any other as it is."""
    if source_path(source, Path()) is None:
        return source
    return str(Path(source).expanduser().absolute())


def _column_type(kind: pa.DataType) -> str:
    """Return the word for a column's type that the dataset's public schema shows."""
    if is_image_type(kind):
        return "image"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "number"
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return "text"
    return "nested" if pa.types.is_nested(kind) else str(kind)
