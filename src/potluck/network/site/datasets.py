"""Describes a site's data when it is registered, and reads it for a run."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from potluck.core.errors import CellError, InputError, RunError, abbreviate, suggest
from potluck.core.run_warnings import warn
from potluck.core.validation import validate as validate_settings
from potluck.data.arrow_types import is_image_type
from potluck.data.fingerprints import rows_fingerprint, table_fingerprint
from potluck.data.imaging.paths import image_path_columns, with_image_paths
from potluck.data.readers import ReadSettings, source_path
from potluck.data.rows import Rows, normalize_name
from potluck.data.settings import DataSettings
from potluck.data.sites import SiteData
from potluck.engine.recipes.reading import read_without_recipe
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.sites.splits import add_split, make_site, read_source
from potluck.network.protocol import Dataset, DatasetPart, validate_input
from potluck.network.site.dataset_functions import are_functions, describe_functions, read_functions
from potluck.network.site.policy import OwnerColumns, RegisteredDataset
from potluck.tasks.preparation.preparation import Preparation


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


def data_settings(registered: RegisteredDataset, recipe: Recipe) -> DataSettings:
    """Return the recipe's data settings, with the owner's settings for reading the files."""
    own = validate_settings(ReadSettings, registered.reading, "data")
    combined = {
        key: [*getattr(own, key), *getattr(recipe.data, key)] for key in ("missing", "verbatim")
    }
    if own.day_first is None:
        own = own.model_copy(update={"day_first": recipe.data.day_first})
    not_ids = {"not_ids": registered.columns.not_ids or None}
    return recipe.data.model_copy(update=dict(own) | combined | not_ids)


def read_dataset(registered: RegisteredDataset, recipe: Recipe, site: str) -> tuple[SiteData, str]:
    """Return a site's train, validation and test rows, and a digest of all that was read."""
    group = recipe.group_of(site)
    data, task = data_settings(registered, recipe.of(group)), recipe.of(group).task
    if "validation" in registered.sources or registered.demands.largest_epsilon:
        data = data.model_copy(update={"validation": 0.0})
    sources = _sources_for(registered, recipe, site)
    if are_functions(sources):
        site_data, digest = read_functions(sources, task, data, recipe.seed, site)
        return _drop_small_splits(site_data, registered.demands.min_count), digest
    preparation = Preparation.at(site, recipe.prepare, fewest_in_filter(registered, recipe))
    rows = {
        part: read_source(
            source,
            data,
            task.task_traits(),
            registered.columns.offered,
            preparation,
        )
        for part, source in sources.items()
    }
    fingerprints = sorted((part, rows_fingerprint(read)) for part, read in rows.items())
    # Drop all other columns, so that the coordinator cannot ask about them.
    if approved := task.task_traits().readable_columns:
        approved = [*approved, *(recipe.evaluate.by or ())]
        rows = {part: read.only(approved) for part, read in rows.items()}
    site_data = SiteData({})
    if "train" in rows:
        site_data = make_site(rows.pop("train"), task, data, recipe.seed, site)
    for part, read in rows.items():
        site_data = add_split(site_data, part, read, task, data, recipe.seed, site)
    rules = replace(registered.demands.disclosure_rules, are_enforced=not registered.is_rehearsal)
    site_data = replace(site_data, disclosure_rules=rules)
    if rules.are_enforced and task.task_traits().applies_disclosure_rules:
        site_data = _drop_small_held_out(site_data, rules.min_subset)
        # The checks across sites name categories too, and they obey the minimum count.
        site_data = replace(site_data, min_count=rules.min_subset)
    site_data = _drop_small_splits(replace(site_data, group=group), registered.demands.min_count)
    return site_data, hashlib.sha256(repr(fingerprints).encode()).hexdigest()


def _sources_for(
    registered: RegisteredDataset, recipe: Recipe, site: str
) -> dict[DatasetPart, str]:
    """Return the parts of a dataset that a run reads, under the split that each is used as."""
    sources = registered.sources
    if recipe.federation.evaluates:
        preferred: tuple[DatasetPart, ...] = ("test", "train", "validation")
        return {"test": next(sources[part] for part in preferred if part in sources)}
    if recipe.data.fold and "train" not in sources:
        raise RunError("It has no training rows for a fold. Leave it out of federation.sites.")
    if recipe.data.fold == site:
        return {"train": sources["train"]}
    if recipe.data.fold:  # a fold of the training rows is the only test rows
        return {part: source for part, source in sources.items() if part != "test"}
    return sources


def fewest_in_filter(registered: RegisteredDataset, recipe: Recipe) -> int:
    """Return the fewest people that the recipe's `prepare.where` may keep or remove at this site.

    Analyses and trees send exact sums, so the owner's rule on subsets applies to them as well. A
    rehearsal does not enforce that rule, so that it gives the result of a simulation.
    """
    demands = registered.demands
    is_enforced = (recipe.is_analysis or recipe.grows_trees) and not registered.is_rehearsal
    return max(demands.min_count, demands.disclosure_rules.min_subset if is_enforced else 1)


def _drop_small_held_out(data: SiteData, least: int) -> SiteData:
    """Drop the validation or test rows if they belong to fewer than `least` people."""
    small = [k for k, rows in data.splits.items() if k != "train" and rows.count_people() < least]
    for split in small:
        warn(f"There are under {least} {split} rows, so they are not measured.")
    return replace(data, splits={k: rows for k, rows in data.splits.items() if k not in small})


def _drop_small_splits(data: SiteData, min_count: int) -> SiteData:
    """Drop the validation or test rows if there are fewer than `min_count` of them.

    Raise `RunError` if there are too few training rows, or if no rows are left.
    """
    data = _drop_small_held_out(data, min_count)
    if not data.splits or any(rows.count_people() < min_count for rows in data.splits.values()):
        raise RunError(f"The run would use fewer rows than its minimum count of {min_count}.")
    return replace(data, min_count=max(min_count, data.min_count))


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
