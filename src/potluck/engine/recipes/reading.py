"""Read a recipe's TOML, and apply `--set` to it."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from potluck.core.errors import InputError
from potluck.core.validation import validate
from potluck.data.readers import ReadSettings, read_rows
from potluck.data.readers.decoding import decode
from potluck.data.rows import Rows

if TYPE_CHECKING:  # PyTorch is loaded only when a run's recipe is read
    from potluck.engine.recipes.recipe import Recipe

MAX_RECIPE_BYTES = 16 * 2**20

_EXCLUSIVE_KEYS = [("local", "epochs", "steps"), ("evaluate", "every", "rounds")]
"""Tables with two keys that exclude each other, so that setting one removes the other."""


def load_recipe(path: Path, changes: Mapping[str, Any] | None = None) -> "Recipe":
    """Read a recipe from a TOML file. The settings in `changes` replace the file's."""
    tables = _read_toml(path)
    try:
        return _parse(overlay(tables, changes or {}), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def recipe_from(
    given: str | os.PathLike[str] | Mapping[str, Any], changes: Mapping[str, Any]
) -> "Recipe":
    """Make a recipe from a file's path, or from the same settings as a dict."""
    if isinstance(given, Mapping):
        return _parse(overlay(given, changes), Path())
    return load_recipe(Path(given), changes)


def _parse(tables: Mapping[str, Any], folder: Path) -> "Recipe":
    """Parse a user's own recipe, taking `[model]` defaults from the model that `model.init` names.

    A recipe that arrives over the network has those defaults already, and skips this function.
    """
    from potluck.engine.recipes.parsing import parse_recipe

    recipe = parse_recipe(tables, folder)
    if not recipe.model.init:
        return recipe
    from potluck.tasks.segmentation.network import SegmentationWarmStart
    from potluck.tasks.segmentation.task import Segmentation
    from potluck.tasks.selfsupervised.task import SelfSupervised
    from potluck.tasks.supervised import SupervisedTask
    from potluck.tasks.warm_start import WarmStart

    if not isinstance(recipe.task, SupervisedTask | SelfSupervised | Segmentation):
        return recipe
    kind = SegmentationWarmStart if isinstance(recipe.task, Segmentation) else WarmStart
    warm_start = kind(recipe.model.init, recipe.data.root)
    model = warm_start.complete(tables["model"], predicts=isinstance(recipe.task, SupervisedTask))
    return parse_recipe({**tables, "model": model}, folder)


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Turn `KEY=VALUE` texts, with dotted keys and TOML values or bare text, into tables."""
    tables: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        usage = f"--set takes KEY=VALUE, as in local.lr=0.1, not {assignment!r}."
        if not equals:
            raise InputError(usage)
        try:
            table = tomllib.loads(f"{key} = 0")  # TOML itself splits the dotted key
        except (tomllib.TOMLDecodeError, RecursionError):
            raise InputError(usage) from None
        tables = overlay(tables, _with_leaf(table, _parse_value(text.strip())))
    return tables


def parse_reading(assignments: Sequence[str]) -> dict[str, Any]:
    """Return the `[data]` keys among `--set` assignments, for a command that only reads a file."""
    changes = parse_assignments(assignments)
    reading = changes.pop("data", {})
    if changes or not isinstance(reading, dict):
        raise InputError("Here --set takes only keys on reading, such as data.delimiter.")
    return reading


def read_without_recipe(source: str, reading: Mapping[str, Any]) -> Rows:
    """Read a source for a command that has no recipe.

    An error that points to a recipe key also says how to give it on the command line.
    """
    try:
        return read_rows(source, Path(), validate(ReadSettings, reading, "data"))
    except InputError as error:
        if " data." not in str(error):
            raise
        raise InputError(
            f"{error} Here, give such a key as --set KEY=VALUE, or column names as --columns A,B,C."
        ) from error


def overlay(tables: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge changes into a recipe. A changed `data.root` is relative to the working directory."""
    merged = _merge(tables, changes)
    for name, one, other in _EXCLUSIVE_KEYS:
        changed = changes.get(name)
        if isinstance(changed, Mapping) and (one in changed) != (other in changed):
            merged[name].pop(other if one in changed else one, None)
    match changes:
        case {"data": {"root": str() | Path() as root}}:
            merged["data"]["root"] = Path(root).expanduser().resolve()
    return merged


def _merge(tables: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(tables)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            old: Any = merged.get(key)
            # Another kind of partition takes other keys, so it starts afresh.
            fresh = not isinstance(old, Mapping) or ("by" in value and len(value) > 1)
            value = _merge({} if fresh else old, value)
        merged[key] = value
    return merged


def _with_leaf(table: Any, value: object) -> Any:
    if not isinstance(table, dict):
        return value
    return {key: _with_leaf(inner, value) for key, inner in table.items()}


def _parse_value(text: str) -> object:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if text.lstrip().startswith(("[", "{")):
            raise InputError(
                f'--set cannot read {text!r:.80} as TOML. Quote its texts, as in ["a", "b"].'
            ) from error
        return text
    return value if isinstance(value, str | int | float | list | dict) else text


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    if len(raw) > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over {MAX_RECIPE_BYTES // 2**20} MB, too large for a recipe.")
    text = re.sub(r"\r\n?", "\n", decode(raw, str(path), advice="Save it as UTF-8.")) + "\n"
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} nests too deeply to be a recipe.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}.{_syntax_hint(text, error)}"
        ) from error


def _syntax_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1].strip(" \t") if place else ""
    if "\\" in line:
        return " Write a path with / or in 'single quotes'."
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return " Use straight quotes, not curly ones."
    if hidden := re.search("[\u00a0\u2000-\u200f\u202f\u3000\ufeff]", line):
        return f" It has the invisible character U+{ord(hidden[0]):04X}. Type its spaces again."
    if line.startswith("```"):
        return " Remove the lines of ``` that came with the copy."
    return f" The line is: {line:.120}" if line else ""
