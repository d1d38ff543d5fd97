"""Prepares a recipe to be sent to other machines, and checks a recipe that was received.

A recipe is sent without the paths of the submitter's machine. A received recipe is somebody else's
text, so it is not trusted. It can make this machine read only the run's folder and what the
machine's owner has registered, and it cannot run code without approval.
"""

import copy
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError, abbreviate
from potluck.core.usercode import is_reference, reference_path
from potluck.data.rows import normalize_name
from potluck.engine.recipes.hub_settings import SCHEME
from potluck.engine.recipes.parsing import parse_recipe
from potluck.engine.recipes.recipe import Recipe
from potluck.models.settings import is_base_model
from potluck.network.allowlist import ResourceAllowlist
from potluck.network.grouping import check_order_datasets
from potluck.network.orders import Bundle, SignedOrder
from potluck.network.protocol import RELEASE, Dataset
from potluck.protections.privacy.accounting import require_accountant
from potluck.tasks.preparation.preparation import Preparation

# The `[data]` keys that a submitter may set. Only a file's owner may say how the file is laid out,
# because `header_row`, for example, could turn a row of data into the header.
SHARED_DATA_KEYS = frozenset(
    {"dataset", "missing", "verbatim", "unusable", "limit", "sample", "sample_from"}
    | {"validation", "train_on_validation", "test_only", "group", "fold"}
)
_MACHINE_KEYS = ("device", "threads", "cohort_path")
_LEDGER_KEYS = ("ledger", "budget")  # a real site keeps its own privacy ledger and budget


def pack_recipe(recipe: Recipe) -> tuple[dict[str, Any], Bundle | None]:
    """Return a recipe's settings without this machine's paths, and the code that they name.

    The code is a bundle of Python files, or None if the recipe names no code.
    """
    tables = {key: value for key, value in recipe.tables().items() if key not in _MACHINE_KEYS}
    for part in _tables_with_data(tables).values():
        part["data"] = {k: v for k, v in part["data"].items() if k in SHARED_DATA_KEYS}
        if not isinstance(part["data"].get("validation"), float):
            del part["data"]["validation"]
    _refuse_hub_folders(recipe)
    for key in _LEDGER_KEYS:
        tables.get("privacy", {}).pop(key, None)
    files = []
    for table, key in _code_references(tables):
        files.append(reference_path(table[key], recipe.data.root))
        table[key] = f"{files[-1].name}:{table[key].rpartition(':')[2]}"
    if folder := base_model_folder(recipe):
        tables["model"]["name"] = _portable_name(folder)
    if folder := init_folder(recipe):
        tables["model"]["init"] = _portable_name(folder)
    files_outside = [
        wanted for wanted in recipe.task.task_traits().external_addresses if "://" not in wanted
    ]
    for table, key in _string_settings(
        {name: part.get("task") for name, part in _tables_with_data(tables).items()}
    ):
        if table[key] in files_outside:
            table[key] = Path(table[key]).name
    for table, key in _string_settings(tables.get("strategy", {})):
        if table[key] in recipe.strategy.strategy_traits().coordinator_files:
            table[key] = Path(table[key]).name
    if file := held_out_file(recipe):
        tables["contributions"]["held_out"] = file.name
    return tables, Bundle.collect(files) if files else None


def _refuse_hub_folders(recipe: Recipe) -> None:
    for key, address in (recipe.hub.addresses if recipe.hub else {}).items():
        if not address.startswith(SCHEME):
            raise InputError(
                f"{key} is a folder, which a run across organisations cannot name. Give an "
                f"{SCHEME} address. Without hub.repo, `potluck pull` fetches the checkpoints."
            )


def names_code(tables: Mapping[str, Any]) -> bool:
    """Return whether any of a recipe's settings refers to a Python file."""
    return any(True for _ in _code_references(tables))


def base_model_folder(recipe: Recipe) -> Path | None:
    """Return the folder of the recipe's base model, if that is a private one on this machine."""
    folder = recipe.data.root / Path(recipe.model.name).expanduser()
    return folder.resolve() if is_base_model(recipe.model.name) and folder.is_dir() else None


def init_folder(recipe: Recipe) -> Path | None:
    """Return the folder that `model.init` names, if it is set."""
    init = recipe.model.init
    return (recipe.data.root / Path(init).expanduser()).resolve() if init else None


def held_out_file(recipe: Recipe) -> Path | None:
    """Return the file that `contributions.held_out` names, if it is set."""
    source = recipe.contributions and recipe.contributions.held_out
    return recipe.data.root / Path(source).expanduser() if source else None


def _portable_name(folder: Path) -> str:
    """Return the name under which other machines register this folder's model."""
    return re.sub(r"^\W+|[^\w.-]+", "_", folder.name)


class ReceivedRecipe:
    """The recipe in a submitted run, checked as far as is possible without running its code."""

    def __init__(self, signed: SignedOrder) -> None:
        self._signed = signed
        self.tables = tables = copy.deepcopy(signed.order.recipe)
        forbidden = [key for key in _MACHINE_KEYS if key in tables]
        for prefix, part in _tables_with_data(tables).items():
            data = part["data"]
            forbidden += [f"{prefix}data.{key}" for key in data.keys() - SHARED_DATA_KEYS]
            if isinstance(data.get("validation"), str | dict):  # a path, and not a fraction
                forbidden.append(f"{prefix}data.validation")
        if isinstance(privacy := tables.get("privacy"), dict):
            forbidden += [f"privacy.{key}" for key in _LEDGER_KEYS if key in privacy]
        if forbidden:
            raise InputError(f"A recipe from the network cannot set {min(forbidden)}.")
        for table, key in _code_references(tables):
            if table[key].rpartition(":")[0] not in (signed.bundle.files if signed.bundle else ()):
                raise InputError(f"The recipe names {table[key]!r}, which the run does not carry.")
        if not isinstance(tables.get("rounds"), int):
            raise InputError("A recipe from the network must state its rounds.")
        self.own_task = _names_custom_code(tables, "task", "kind")
        self.own_strategy = _names_custom_code(tables, "strategy", "name")
        stand_ins: dict[str, Any] = {}
        if self.own_task:
            stand_ins["task"] = {"kind": "classification"}
        if self.own_strategy:
            own = tables["strategy"]  # an owner may demand a minimum number of sites in a round
            stand_ins["strategy"] = {key: own[key] for key in own.keys() & {"sites_per_round"}}
        self.preview = _parse_preview(tables | stand_ins, signed.order.release)
        """The recipe, parsed without running code.

        If the submitter wrote the task or the strategy, a built-in one takes its place.
        """
        has_strategy = "strategy" in tables or self.preview.grows_trees
        self.is_analysis = not has_strategy if self.own_task else self.preview.is_analysis
        """Whether the run is an analysis, in which the task runs the rounds and has no strategy.

        Every other recipe is sent with a `strategy` table, unless it grows trees.
        """
        _refuse_hub_folders(self.preview)
        if self.preview.evaluate.folds:
            raise InputError(
                "A recipe from the network has a run for each fold, not evaluate.folds."
            )
        check_order_datasets(self.preview, signed.order)
        quorum, sites = self.preview.federation.quorum or 0, len(signed.order.sites)
        if quorum > sites and not signed.order.open:
            raise InputError(f"federation.quorum is {quorum}, but the run asks {sites} sites.")

    @property
    def own_code(self) -> list[str]:
        """The parts of the recipe that are the submitter's code, as in `Recipe.own_code`."""
        replaced = {"strategy": self.own_strategy, "task": self.own_task}
        return [part for part, is_own in replaced.items() if is_own] + self.preview.own_code

    def check_schemas(self, datasets: Mapping[str, Dataset]) -> None:
        """Refuse the run if a site's dataset lacks a column, unless a quorum can do without it."""
        errors = []
        for site, dataset in datasets.items():
            try:
                self.check_schema(dataset, site)
            except InputError as error:
                errors.append(error)
        if errors and not self.preview.federation.tolerates_bad_data(len(datasets) - len(errors)):
            raise errors[0]

    def check_schema(self, dataset: Dataset, site: str) -> None:
        """Refuse a site's dataset if it lacks a column that the task needs."""
        own = self.preview.of(self.preview.group_of(site))
        traits, person = own.task.task_traits(), own.data.group
        preparation = Preparation.at(site, self.preview.prepare)
        for part, registered in dataset.parts.items():
            try:
                columns = preparation.apply_to_schema(registered)
            except InputError as error:
                raise InputError(
                    f"The {part} part of {dataset.name!r} at {site}: {error}"
                ) from None
            known = set(map(normalize_name, columns))
            needed = traits.required_columns if part == "train" else traits.held_out_columns
            needed = [] if self.own_task else needed
            for column in [*needed, person] if person and part == "train" else needed:
                if normalize_name(column) not in known:
                    raise InputError(
                        f"The {part} part of {dataset.name!r} at {site} has no column {column!r}. "
                        f"It has: {abbreviate(list(columns), 40)}."
                    )

    def check_machine(self, allowlist: ResourceAllowlist) -> None:
        """Refuse the recipe if it needs a missing package, or a resource that is not allowed."""
        if self._signed.bundle and (missing := self._signed.bundle.lacking()):
            raise InputError(f"The run's code needs what is not installed: {', '.join(missing)}.")
        if self.preview.privacy:
            require_accountant()
        allowlist.check(self.preview)

    def open(self, root: Path, allowlist: ResourceAllowlist, **machine: Any) -> Recipe:
        """Parse the full recipe, and link the models and files that it may read into `root`.

        This runs the recipe's code. `machine` holds this machine's own settings, such as its
        device.
        """
        root.mkdir(parents=True, exist_ok=True)
        if self._signed.bundle:
            self._signed.bundle.unpack(root)
        recipe = parse_recipe(self.tables | machine, root)
        if self.is_analysis and not recipe.is_analysis:  # owners were told that nothing is trained
            raise InputError("A recipe from the network that trains must state its strategy.")
        # Check again, because the submitter's own task may use more files and addresses than the
        # built-in task that replaced it in `preview`.
        for name, target in allowlist.check(recipe).items():
            if target is not None:
                (root / name).parent.mkdir(exist_ok=True)
                (root / name).unlink(missing_ok=True)
                _link(root / name, target)
        return recipe


def _link(path: Path, target: Path) -> None:
    """Make a file or folder readable at `path` too.

    A symbolic link needs a privilege on Windows. So there a folder gets a junction, which needs
    none, and a file is copied.
    """
    if sys.platform != "win32":
        path.symlink_to(target)
    elif target.is_dir():
        import _winapi

        _winapi.CreateJunction(str(target), str(path))
    else:
        shutil.copyfile(target, path)


def _parse_preview(tables: Mapping[str, Any], release: str) -> Recipe:
    """Parse a recipe without letting it read any file.

    `release` is the submitter's version of Potluck. If it differs from this machine's, an error
    message names it.
    """
    try:
        return parse_recipe(tables, Path(os.devnull))
    except InputError as error:
        if release == RELEASE:
            raise
        raise InputError(
            f"The run is from Potluck {release:.40}, and {RELEASE} cannot read it. {error}"
        ) from None


def _tables_with_data(tables: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the tables that contain a `data` table: the whole recipe, and each of its groups.

    Each is stored under the prefix of its settings' names, which is "" or "groups.NAME.".
    """
    groups = tables.get("groups")
    named = groups.items() if isinstance(groups, dict) else ()
    parts = {"": tables} | {f"groups.{name}.": group for name, group in named}
    for prefix, part in parts.items():
        if not isinstance(part, dict) or not isinstance(part.get("data"), dict):
            raise InputError(f"A recipe from the network needs {prefix:.80}data.dataset.")
    return parts


def _names_custom_code(tables: Mapping[str, Any], name: str, key: str) -> bool:
    """Return whether the setting `name.key` refers to the submitter's own code."""
    return any(
        table is tables.get(name) and found == key for table, found in _code_references(tables)
    )


def _code_references(tables: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the table and key of each setting that refers to code, such as "net.py:Net"."""
    return ((table, key) for table, key in _string_settings(tables) if is_reference(table[key]))


def _string_settings(tables: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield `(container, key)` for each string in a recipe, where `container[key]` is the string.

    A container is a table or a list, at any depth.
    """
    pending: list[Any] = [tables]
    while pending:
        table = pending.pop()
        for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if isinstance(value, dict | list):
                pending.append(value)
            elif isinstance(value, str):
                yield table, key
