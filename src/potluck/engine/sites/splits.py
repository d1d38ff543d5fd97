"""Turn a site's source into its splits: drop unusable rows, apply the limit, and hold rows out."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from potluck.core.errors import CellError, InputError, abbreviate, suggest
from potluck.core.run_warnings import warn
from potluck.core.seeds import generator
from potluck.core.setup import Agreement
from potluck.data.groups import RowGroups
from potluck.data.id_columns import mark_id_columns, person_column
from potluck.data.imaging.faults import find_faults
from potluck.data.imaging.paths import with_image_paths
from potluck.data.people import join_by_person, separate_people
from potluck.data.readers import read_rows
from potluck.data.rows import NOBODY, Indices, RowMask, Rows
from potluck.data.settings import DataSettings
from potluck.data.sites import SiteData
from potluck.tasks.base import Task, TaskTraits
from potluck.tasks.inputs import agreed_inputs
from potluck.tasks.preparation.preparation import Preparation
from potluck.tasks.supervised import SupervisedTask


def read_source(
    source: str,
    data: DataSettings,
    traits: TaskTraits,
    offered: Callable[[Rows], Rows] = lambda rows: rows,
    preparation: Preparation | None = None,
) -> Rows:
    """Read one source. The `traits` name the columns that stay text, and those that hold images.

    The column in `data.group` becomes the rows' `people`. Held-out sources may lack that column, so
    it is `require_people` that insists on it. `offered` removes the columns that a real site's
    owner does not offer, before anything else can use them.
    """
    preparation = preparation or Preparation()
    verbatim = preparation.verbatim_columns([*data.verbatim, *traits.verbatim_columns])
    settings = data.model_copy(update={"verbatim": verbatim})
    rows = offered(read_rows(source, data.root, settings))
    # Before `[prepare]`, so that no recipe can rewrite a path.
    rows = with_image_paths(rows, preparation.names_of(traits.image_columns))
    for name in data.verbatim:
        if not any(map(rows.has, preparation.names_of([name]))):  # another source may have it
            hint = suggest(name, rows.table.column_names)
            warn(
                f"data.verbatim lists {name!r}, which {rows.origin} lacks. {hint}",
                redacted=f"data.verbatim lists {name!r}, which its data lacks.",
            )
    if data.group and (column := next(filter(rows.has, preparation.names_of([data.group])), None)):
        rows = separate_people(rows, column)
    return preparation.apply(mark_id_columns(rows, data.not_ids or ()), data.group)


def require_people(rows: Rows, data: DataSettings) -> None:
    """Refuse a training source that lacks the column in `data.group`."""
    if data.group and rows.people is None:
        hint = suggest(data.group, rows.table.column_names)
        raise InputError(f"data.group names {data.group!r}, which {rows.origin} lacks. {hint}")


def warn_of_repeated_people(rows: Rows, task: Task) -> None:
    """Warn if people seem to have several rows each, and nothing keeps those rows together."""
    if rows.people is None and not task.task_traits().groups_rows and (name := person_column(rows)):
        warn(
            f"Column {name!r} seems to say which person a row belongs to, and people have several "
            "rows. One person can then be both trained and scored on, so the scores will be too "
            "good, and minimum counts and record privacy protect rows, not people. Add "
            f"group = {json.dumps(name, ensure_ascii=False)} under [data]."
        )


def warn_of_shared_people(held_out: Rows, split: str, training: Iterable[Rows]) -> None:
    """Warn if a validation or test source has people who are in the training rows too."""
    if held_out.people is None:
        return
    own = held_out.people[held_out.people != NOBODY]
    if any(rows.people is not None and np.isin(own, rows.people).any() for rows in training):
        warn(
            f"Some ids in data.group are in both the training rows and the {split} rows. If they "
            f"are the same people, the {split} scores will be too good."
        )


def warn_of_unfamiliar_rows(site: SiteData, task: Task, agreed: Agreement) -> None:
    """Warn if a site's rows are unlike those on which a finished model's sites `agreed`."""
    if isinstance(task, SupervisedTask) and "inputs" in agreed:
        for rows in site.rows.values():
            agreed_inputs(agreed["inputs"]).warn_of_unfamiliar(rows)


def row_groups(rows: Rows, task: Task) -> RowGroups:
    """Return the groups of rows that must stay together, by the task and by `data.group`."""
    return RowGroups.of(join_by_person(task.leaders(rows), rows))


def drop_unlabelled(rows: Rows, task: Task, data: DataSettings) -> tuple[Rows, Rows]:
    """Return the rows that have labels, a person and no unreadable image, and then the others."""
    labelled = np.asarray(task.usable(rows) if len(rows) else [], bool)
    if not labelled.any():
        problem = f"no row with {task.task_traits().row_requirement}" if len(rows) else "no rows"
        raise InputError(f"{rows.origin} has {problem}. Fill it, or take it out of the recipe.")
    if len(unlabelled := np.flatnonzero(~labelled)):
        needed = task.task_traits().row_requirement.partition(" ")[2]
        where = rows.locate(unlabelled)
        problem = f"{len(unlabelled)} of {len(rows)} rows have no {needed}: {where}."
        _report_dropped(problem, f"Some rows have no {needed}.", "Fill them in", data)
    if rows.people is not None and len(nameless := np.flatnonzero(rows.people == NOBODY)):
        where = rows.locate(nameless)
        problem = f"{len(nameless)} of {len(rows)} rows have no {data.group!r}: {where}."
        labelled = labelled & (rows.people != NOBODY)
        if not labelled.any():
            raise InputError(f"{problem} Fill them in, or remove data.group.")
        _report_dropped(problem, f"Some rows have no {data.group!r}.", "Fill them in", data)
    if column := task.find_image_column(rows):
        labelled = _with_sound_images(rows, labelled, column, task.task_traits().mask_column, data)
    kept = rows if labelled.all() else rows.take(np.flatnonzero(labelled))
    return kept, rows.take(np.flatnonzero(~labelled))


def _with_sound_images(
    rows: Rows, usable: RowMask, column: str, mask_column: str | None, data: DataSettings
) -> RowMask:
    """Name the faulty images and masks, and return which of the `usable` rows have none."""
    faults = find_faults(rows, column, mask_column)
    for found, finding, fix in (
        (faults.unreadable, "images cannot be read", "Replace them"),
        (faults.without_mask, "images have no mask", "Add their masks"),
        (faults.bad_masks, "masks cannot be used", "Replace them"),
    ):
        if found:
            named = abbreviate(list(found.values()))
            problem = f"{len(found)} of {len(rows)} {finding}: {named}."
            usable = usable & ~np.isin(np.arange(len(rows)), list(found))
            if not usable.any():
                raise CellError(f"{problem} That leaves {rows.origin} no rows.", f"Its {finding}.")
            _report_dropped(problem, f"Some {finding}.", fix, data)
    if flat := [where for index, where in faults.flat.items() if usable[index]]:
        warn(
            f"{len(flat)} of {len(rows)} images are flat, with all pixels alike: "
            f"{abbreviate(flat)}. They are used, but show nothing.",
            redacted="Some images are flat, with all pixels alike.",
        )
    if faults.with_pages:
        warn(
            f"{len(faults.with_pages)} of {len(rows)} images have several pages, and only the "
            f"first is read: {abbreviate(list(faults.with_pages.values()))}. Save a volume "
            "as NIfTI.",
            redacted="Some images have several pages, and only the first is read.",
        )
    return usable


def _report_dropped(problem: str, redacted: str, fix: str, data: DataSettings) -> None:
    if data.unusable == "error":
        raise InputError(f'{problem} {fix}, or set data.unusable = "drop".')
    warn(f"{problem} They are dropped.", redacted=f"{redacted} They are dropped.")


def limit_rows(rows: Rows, task: Task, data: DataSettings, seed: int, purpose: str) -> Rows:
    """Draw at most `data.limit` rows, keeping together rows that belong together.

    The rows of one conversation are such a group. If the first group that is drawn is larger than
    the limit, that group alone is returned.
    """
    if data.limit is None or len(rows) <= data.limit:
        return rows
    groups = row_groups(rows, task)
    rng = generator(seed, purpose, "limit")
    drawn = rng.choice(len(groups), min(data.limit, len(groups)), replace=False)
    within_limit = int((groups.sizes[drawn].cumsum() <= data.limit).sum())
    return rows.take(groups.rows(drawn[: max(1, within_limit)]))


def make_site(
    rows: Rows,
    task: Task,
    data: DataSettings,
    seed: int,
    site: str,
    *,
    validation: Rows | None = None,
    test: Rows | None = None,
) -> SiteData:
    """Split a site's rows. `validation` and `test` are rows from sources of their own."""
    require_people(rows, data)
    warn_of_repeated_people(rows, task)
    rows, dropped = drop_unlabelled(rows, task, data)
    splits = split_rows(limit_rows(rows, task, data, seed, site), task, data, seed, site)
    steps = {"train": list(rows.prepared)}
    site_data = SiteData(splits, len(dropped), data.train_on_validation, preparation_steps=steps)
    for split, separate_rows in (("validation", validation), ("test", test)):
        if separate_rows is not None:
            site_data = add_split(site_data, split, separate_rows, task, data, seed, site)
    return site_data


def add_split(
    site_data: SiteData,
    split: str,
    rows: Rows,
    task: Task,
    data: DataSettings,
    seed: int,
    site: str,
) -> SiteData:
    """Give a site validation or test rows from a source of their own."""
    if site in data.test_only:
        raise InputError(f"{site} is in both data.{split} and data.test_only. Keep one.")
    rows, dropped = drop_unlabelled(rows, task, data)
    warn_of_shared_people(rows, split, [own for s, own in site_data.rows.items() if s == "train"])
    if split == "validation":
        groups = row_groups(rows, task)
        shuffled = generator(seed, site, "validation").permutation(len(groups))
        rows = rows.take(groups.rows(_sample(shuffled, split, data)))
    splits = {**site_data.splits, split: rows}
    steps = {**site_data.preparation_steps, split: list(rows.prepared)}
    return replace(
        site_data, splits=splits, dropped=site_data.dropped + len(dropped), preparation_steps=steps
    )


def split_rows(rows: Rows, task: Task, data: DataSettings, seed: int, site: str) -> dict[str, Rows]:
    """Divide a site's labelled rows into splits, and sample them as `data.sample` says.

    Rows that belong together, such as those of one conversation, stay together.
    """
    groups = row_groups(rows, task)
    indices_by_split = split_indices(len(groups), data, seed, site)
    if data.held_out and "train" in indices_by_split and len(groups) == 1 < len(rows):
        warn(
            f"All {len(rows)} rows of site {site!r} belong together, as one person's or "
            "conversation's do, so they cannot be split and the site has no validation rows."
        )
    return {split: rows.take(groups.rows(indices)) for split, indices in indices_by_split.items()}


def split_indices(count: int, data: DataSettings, seed: int, site: str) -> dict[str, Indices]:
    """Choose which of a site's rows or groups train, and which validate.

    `count` is the number of rows, or of groups of rows. If any are to be held out, each split gets
    at least one. If there is only one, training gets it. With `data.fold`, that fold's rows are
    first set aside as test rows.
    """
    if site in data.test_only:
        return {"test": np.arange(count)}
    shuffled, fold = generator(seed, site, "split").permutation(count), {}
    if isinstance(data.fold, list):
        number, folds = data.fold
        # Sites begin dealing at different folds, or very small sites would all fill the first.
        first = generator(seed, site, "folds").integers(folds)
        is_in_fold = (np.arange(count) + first) % folds == number - 1
        fold = {"test": np.sort(shuffled[is_in_fold])} if is_in_fold.any() else {}
        shuffled = shuffled[~is_in_fold]
    held = max(round(data.held_out * len(shuffled)), 1) if data.held_out else 0
    held = min(held, len(shuffled) - 1)
    indices_by_split = {"train": shuffled[held:], "validation": shuffled[:held]}
    return {
        split: _sample(indices, split, data)
        for split, indices in indices_by_split.items()
        if len(indices)
    } | fold


def _sample(shuffled: Indices, split: str, data: DataSettings) -> Indices:
    fraction = data.sample if data.sample_from in (split, "both") else 1
    return np.sort(shuffled[: max(1, round(fraction * len(shuffled)))])
