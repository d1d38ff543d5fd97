"""From plain tables to a recipe: choose the task and the strategy, and take their defaults."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError, suggest
from potluck.core.settings import Settings
from potluck.core.strategy import Strategy
from potluck.core.usercode import is_reference, load_reference
from potluck.core.validation import S, check_keys, validate
from potluck.engine.recipes.compatibility import check_recipe
from potluck.engine.recipes.groups import parse_groups
from potluck.engine.recipes.protections import resolve_lora_average
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.settings import NETWORK_TABLES, TRAINING_TABLES
from potluck.models.settings import TREES, ModelSettings
from potluck.strategies import STRATEGIES
from potluck.tasks import TASKS
from potluck.tasks.analysis import Analysis, AnalysisStrategy
from potluck.tasks.base import Task
from potluck.tasks.grouped import GroupedTask
from potluck.tasks.supervised import SupervisedTask
from potluck.tasks.trees.boosting import TreeBoosting


def parse_recipe(given: Mapping[str, Any], folder: Path) -> Recipe:
    """Check a recipe's settings. `folder` is what `data.root` is relative to."""
    root = _root(given, folder)
    written = {**given, "data": _table(given, "data") | {"root": root}}
    tables = dict(written)
    check_keys(Recipe, tables, "", Recipe)
    _add_task(tables, root)
    _add_strategy(tables, root)
    recipe = validate(Recipe, tables)
    recipe._written = written
    recipe = resolve_lora_average(recipe)
    check_recipe(recipe)
    return recipe


def with_defaults(recipe: Recipe, defaults: Mapping[tuple[str, ...], Any]) -> Recipe:
    """Return the recipe as it would be if the keys at these paths had other defaults."""
    tables = recipe.written
    for key, value in defaults.items():
        tables = _with_value(tables, key, value)
    changed = parse_recipe(tables, Path())
    changed._written = recipe.written
    return changed


def _with_value(table: Any, key: tuple[str, ...], value: Any) -> Any:
    name, inner = key[0], key[1:]
    if isinstance(table, Settings):
        owners = (cls for cls in type(table).__mro__ if name in inspect.get_annotations(cls))
        if not next(owners, object).__module__.startswith("potluck."):
            return table  # another default for a key of a user's class makes another run
        given = {field: getattr(table, field) for field in table.model_fields_set}
        return type(table)(**_with_value(given, key, value))
    if isinstance(table, str):  # a name that stands for a table, such as strategy.intake
        table = {"name": table}
    table = table if isinstance(table, Mapping) else {}
    return {**table, name: _with_value(table.get(name), inner, value) if inner else value}


def _root(tables: Mapping[str, Any], folder: Path) -> Path:
    root = _table(tables, "data").get("root", "")
    if not isinstance(root, str | Path):
        raise InputError(f"data.root should be a folder's path, not {root!r}.")
    return (folder / Path(root).expanduser()).resolve()


def _add_task(tables: dict[str, Any], root: Path) -> None:
    """Put the task into the tables, with the defaults that it gives other settings."""
    if "groups" in tables:
        tables["groups"] = parse_groups(tables, parse_task)
        tables["task"] = GroupedTask(tasks={name: g.task for name, g in tables["groups"].items()})
    else:
        tables["task"] = parse_task(tables.get("task", {}), root)
    model = _table(tables, "model")
    defaults = tables["task"].defaults(model)
    if model.get("freeze") and not model.get("init") and (local := defaults.get("local")):
        # A frozen backbone's default rate suits only its default optimiser.
        optimizer = local.get("optimizer")
        if _table(tables, "local").get("optimizer", optimizer) != optimizer:
            local.pop("lr", None)
    for name, default in defaults.items():
        is_table = isinstance(default, dict)
        if name == "local" and "epochs" in _table(tables, name):  # which take the place of steps
            default = {key: value for key, value in default.items() if key != "steps"}
        tables[name] = default | _table(tables, name) if is_table else tables.get(name, default)


def _add_strategy(tables: dict[str, Any], root: Path) -> None:
    """Put the strategy into the tables, with the defaults that it gives other settings.

    With groups, the task is also told which layers the strategy adds to each group's model.
    """
    if isinstance(analysis := tables["task"], Analysis):
        if written_table := next((name for name in NETWORK_TABLES if tables.get(name)), None):
            raise InputError(
                f"An analysis runs its own rounds, so [{written_table}] would have no effect. "
                "Remove it."
            )
        tables["strategy"] = AnalysisStrategy(analysis=analysis)
        return
    if _table(tables, "model").get("name") == TREES and isinstance(tables["task"], SupervisedTask):
        if written_table := next((name for name in TRAINING_TABLES if tables.get(name)), None):
            raise InputError(
                f"Trees have rounds of their own, so [{written_table}] would have no effect. "
                "Remove it. Their learning rate is model.lr."
            )
        model = validate(ModelSettings, tables["model"], "model", Recipe)
        tables["strategy"] = TreeBoosting(trees=model.tree_settings)
        return
    strategy = _choose(tables, "strategy", "name", Strategy, STRATEGIES, root, "fedavg")
    tables["strategy"] = strategy
    if isinstance(task := tables["task"], GroupedTask):
        equip = strategy.strategy_traits().extend_group_model
        tables["task"] = task.model_copy(update={"equip": equip})
    written = {name: _table(tables, name) for name in ("data", "local")}
    for name, defaults in strategy.adapt(written | {"task": dict(task)}).items():
        tables[name] = defaults | written[name]


def parse_task(table: object, root: Path, name: str = "task") -> Task:
    """Return the task that a `[task]` table describes."""
    return _choose({name: table}, name, "kind", Task, TASKS, root, None)


def _table(tables: Mapping[str, Any], name: str) -> dict[str, Any]:
    table = tables.get(name, {})
    if not isinstance(table, Mapping):
        raise InputError(f"{name} should be a table, with its keys under [{name}], not {table!r}.")
    return dict(table)


def _choose(
    tables: Mapping[str, Any],
    name: str,
    key: str,
    base: Any,
    built_in: Mapping[str, type[S]],
    root: Path,
    default: str | None,
) -> S:
    """Return the table as an instance of the class that its `key` names."""
    if isinstance(tables.get(name), base):
        ready: S = tables[name]
        if built_in.get(getattr(ready, key)) is type(ready) or is_reference(getattr(ready, key)):
            return ready
        return ready.model_copy(update={key: type(ready).__name__})
    table = _table(tables, name)
    choice = table.get(key, default)
    if not isinstance(choice, str):
        wrong = next((typo for typo in table if typo.casefold() == key), None)
        hint = f"It has {wrong!r}, but keys are lower case." if wrong else suggest("", built_in)
        raise InputError(f"The recipe needs {name}.{key}. {hint}")
    if is_reference(choice):
        kind = load_reference(choice, root)
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise InputError(f"{name}.{key}: {choice} is no subclass of potluck.{base.__name__}.")
        if lacking := vars(kind)["__abstractmethods__"]:
            raise InputError(f"{choice} needs a {min(lacking)} method.")
    elif choice.endswith(".py"):
        raise InputError(f'{name}.{key} needs the name of a class too: "{choice}:Name".')
    elif (kind := built_in.get(choice)) is None:
        raise InputError(f"{name}.{key} cannot be {choice!r}. {suggest(choice, built_in)}")
    chosen: S = validate(kind, table | {key: choice}, name, Recipe)
    return chosen
