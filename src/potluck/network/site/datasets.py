"""Reads a site's registered data for a run."""

import hashlib
from dataclasses import replace

from potluck.core.errors import RunError
from potluck.core.run_warnings import warn
from potluck.core.validation import validate as validate_settings
from potluck.data.fingerprints import rows_fingerprint
from potluck.data.readers import ReadSettings
from potluck.data.settings import DataSettings
from potluck.data.sites import SiteData
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.sites.splits import add_split, make_site, read_source
from potluck.network.protocol import DatasetPart
from potluck.network.site.dataset_functions import read_functions
from potluck.network.site.policy import RegisteredDataset
from potluck.network.site.registration import are_functions
from potluck.tasks.preparation.preparation import Preparation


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
