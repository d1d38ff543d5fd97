"""The work of `potluck init`: guess a recipe from data files, and write it with comments."""

import logging
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import tomlkit

from potluck.cli.init_images import (
    guess_image_network,
    guess_path_columns,
    guess_segmentation,
    has_images,
)
from potluck.cli.init_text import guess_text_task, is_free_text, text_input_columns
from potluck.core.errors import InputError, abbreviate
from potluck.data.id_columns import mark_id_columns, person_column
from potluck.data.imaging.paths import with_image_paths
from potluck.data.readers import ReadSettings, source_path
from potluck.data.readers.image_files import PATIENT_COLUMN
from potluck.data.readers.quantities import DATE
from potluck.data.rows import Rows, normalize_name
from potluck.engine.recipes.parsing import parse_recipe
from potluck.engine.recipes.reading import overlay, read_without_recipe
from potluck.engine.recipes.recipe import Recipe
from potluck.models.settings import TREES, TreeSettings
from potluck.simulation.population import read_population
from potluck.simulation.run import prepare_simulation
from potluck.tasks import TASKS
from potluck.tasks.tabular import cells
from potluck.tracking.terminal import print_notice, print_result

log = logging.getLogger(__name__)

MAX_NUMERIC_CLASSES = 20
"""The most different values that a label of whole numbers can have and still be read as classes.

With more, `init` guesses regression.
"""
MIN_ROWS_FOR_TREES = 2000
"""The fewest rows for which `init` chooses trees. See `benchmarks/trees.py` for the comparison."""
_QUICK_MODELS = ("linear", "mlp", TREES)
_LABEL_NAMES = ("label", "target", "class", "outcome", "diagnosis", "y")
_SITE_NAMES = ("site", "hospital", "clinic", "centre", "center", "bank", "lab", "client")
_TEST_NAME = re.compile(r"(^|[^a-z])(test|t10k)([^a-z]|$)", re.IGNORECASE)

_ALWAYS_WRITTEN: dict[str, list[str]] = {
    "seed": [],
    "rounds": [],
    "data": ["validation"],
    "task": [],
    "model": ["name"],
    "local": ["optimizer", "lr", "batch_size", "epochs", "steps"],
    "strategy": ["name"],
    "evaluate": ["every"],
}
"""The settings that a new recipe shows even at their defaults, as the keys of each table."""
_COMMENTS = {
    "seed": "every random choice follows from this number",
    "rounds": "raise it later to continue a finished run",
    "data.sites": "each site's data, relative to this file",
    "data.partition": "by: iid, dirichlet, labels, quantity or column",
    "data.group": "one person's rows stay together; this column is no input, and never leaves",
    "data.test": "the final metrics are measured on these rows",
    "data.validation": "the share of each site's rows that is held out for validation",
    "task.kind": ", ".join(TASKS),
    "task.label": "the inputs are all other columns, unless features or text names them",
    "model.lora": "train small adapters; without this line, the whole model trains",
    "model.name": 'trees, linear, mlp, lenet, resnet18, "net.py:Net", or a Hugging Face id',
    "model.freeze": "train only a new last layer; without this line, the whole model trains",
    "local.optimizer": "sgd, adam or adamw",
    "local.epochs": "passes over a site's rows in each round; or use steps = 100",
    "strategy.name": "fedavg, fedprox, fedavgm, fedadam, fedyogi or scaffold",
    "evaluate.every": "rounds between evaluations; the last round is always evaluated",
}


def write_recipe(files: Sequence[str], given: Mapping[str, Any], out: Path) -> None:
    """Write a recipe for these files. `given` holds the user's settings; the rest is guessed."""
    contents = _read_files(files, given)
    path_columns = guess_path_columns(contents[0], given.get("task", {}))
    contents = [with_image_paths(rows, path_columns.values()) for rows in contents]
    tables = _guess_recipe(files, contents, given, out.parent)
    if "mask" in path_columns and tables["task"]["kind"] != "segmentation":
        del path_columns["mask"]
    tables = overlay(overlay(tables, {"task": path_columns}), given)
    if "group" not in tables["data"] and (person := _guess_person_column(contents, tables["task"])):
        tables["data"]["group"] = person
    if _prefers_trees(tables, contents, given, out.parent):
        tables["model"]["name"] = TREES
        print_notice('The model is boosted trees. For a network, set model.name = "mlp".')
    recipe = parse_recipe(tables, out.parent)
    text = _render_toml(_with_shown_defaults(tables, recipe.tables()))
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    print_result(out)
    name = shlex.quote(str(out))
    if problem := _why_it_cannot_run(recipe, contents):
        log.warning("%s is written, but cannot run as it stands. %s", name, problem)
        print_notice(f"Next: mend that, then potluck check {name}")
    else:
        flag = " --baselines" if recipe.model.name in _QUICK_MODELS else ""
        print_notice(f"Wrote it. Next: potluck check {name}, then potluck run {name}{flag}")


def _prefers_trees(
    tables: Mapping[str, Any], contents: Sequence[Rows], given: Mapping[str, Any], folder: Path
) -> bool:
    """Return whether to write trees in place of the network that was guessed for a table."""
    model = tables.get("model")
    if (
        not isinstance(model, dict)
        or model.get("name") != "mlp"
        or "name" in given.get("model", {})
    ):
        return False
    has_tree_settings = bool(model.keys() & TreeSettings._fields)
    if not has_tree_settings and sum(map(len, contents)) < MIN_ROWS_FOR_TREES:
        return False
    try:
        return parse_recipe(overlay(tables, {"model": {"name": TREES}}), folder).grows_trees
    except InputError:  # the user's settings need a network, as privacy does
        return has_tree_settings


def _read_files(files: Sequence[str], given: Mapping[str, Any]) -> list[Rows]:
    if not all(isinstance(given.get(name, {}), dict) for name in ("data", "task")):
        raise InputError("data and task are tables. Set their keys, as in --set task.kind=...")
    reading = {k: v for k, v in given.get("data", {}).items() if k in ReadSettings.model_fields}
    return [read_without_recipe(file, reading) for file in files]


def _why_it_cannot_run(recipe: Recipe, contents: Sequence[Rows]) -> str | None:
    """Try to set the recipe up, and return the error if that fails.

    Only plain tables are tried, because images and language models take too long.
    """
    if has_images(contents[0]) or recipe.model.name not in _QUICK_MODELS:
        return None
    try:
        prepare_simulation(recipe, read_population(recipe), states=Path())
    except InputError as error:
        shared = [
            name for name in contents[0].table.column_names if all(r.has(name) for r in contents)
        ]
        if any(rows.table.num_columns > len(shared) for rows in contents):
            return f"{error} All files have: {abbreviate(shared, 40)}."
        return str(error)
    return None


def _guess_recipe(
    files: Sequence[str], contents: Sequence[Rows], given: Mapping[str, Any], folder: Path
) -> dict[str, Any]:
    """Guess the recipe's `data`, `task`, `model` and `local` tables from the files' contents."""
    chosen = given.get("task", {})
    if task := guess_text_task(contents[0], chosen):
        if "kind" not in chosen:
            print_notice(
                f"The task is taken to be {task['kind']}. Change it with --set task.kind=..."
            )
        data = _guess_sources(files, contents[0], None, folder, images=False)
        model = given.get("model")
        from_scratch = isinstance(model, dict) and model.get("pretrained") is False
        uses_lora = task["kind"] != "extractive-qa" and not from_scratch
        return {"data": data, "task": task, "model": {"lora": {"rank": 8}} if uses_lora else {}}

    if task := guess_segmentation(contents[0], chosen):
        return {"data": _guess_sources(files, contents[0], None, folder, False), "task": task}

    images = has_images(contents[0])
    has_labels = len(set(contents[0].table.column_names) - {PATIENT_COLUMN}) > 1
    default_kind = "self-supervised" if images and not has_labels else None
    if chosen.get("kind", default_kind) == "self-supervised":
        data = _guess_sources(files, contents[0], None, folder, images)
        return {"data": data, "task": {"kind": "self-supervised"}}

    label = chosen.get("label") or _guess_label(contents[0])
    column = label[0] if isinstance(label, list) else str(label)
    for rows in contents:
        rows.column(column)  # raises if it is missing
    classes = images or "positive" in chosen or not _is_quantity(contents, column)
    kind = "classification" if classes else "regression"
    data = _guess_sources(files, contents[0], label, folder, images)
    text = chosen.get("text") or text_input_columns(contents[0], label)
    if text and "features" not in chosen:
        one = text[0] if isinstance(text, list) and len(text) == 1 else text
        return {"data": data, "task": {"kind": kind, "label": label, "text": one}}
    tables = {"data": data, "task": {"kind": kind, "label": label}}
    if images:
        return tables | guess_image_network(contents[0], given.get("model"))
    return tables | {"model": {"name": "mlp"}, "local": {}}


def _guess_label(rows: Rows) -> str:
    """Guess the label's column: one named like "label" or "target", or else the last one.

    Columns of free text are skipped when the last one is chosen.
    """
    names = rows.table.column_names
    by_normal_name = {normalize_name(name): name for name in names}
    if len(names) < 2:
        raise InputError(f"{rows.origin} has one column only, so there is no label to learn.")
    last = next((name for name in reversed(names) if not is_free_text(rows, name)), names[-1])
    label: str = next(
        (by_normal_name[name] for name in _LABEL_NAMES if name in by_normal_name), last
    )
    print_notice(f"The label is taken to be {label!r}. Choose another with --label.")
    return label


def _guess_person_column(contents: Sequence[Rows], task: Mapping[str, Any]) -> str | None:
    """Guess `data.group`: a column of repeating ids that all files have and the task leaves."""
    if task.get("kind") == "chat":  # its ids link messages, and it keeps conversations together
        return None
    used = [name for key in task.values() for name in (key if isinstance(key, list) else [key])]
    name = next(filter(None, (person_column(mark_id_columns(rows)) for rows in contents)), None)
    if not name or normalize_name(name) in {normalize_name(str(other)) for other in used}:
        return None
    if not all(rows.has(name) for rows in contents):
        return None
    print_notice(f"{name!r} is taken to say which person a row belongs to. That is data.group.")
    return name


def _is_quantity(contents: Sequence[Rows], label: str) -> bool:
    """Return whether a label is a quantity to regress on, as opposed to a class.

    All files are judged together, because a small file may have only a few of the values.
    """
    columns = [rows.column(label) for rows in contents]
    texts = (rows for rows in contents if rows.column(label).type == pa.string())
    if any(cells.count_units(rows, label).keys() - {DATE} for rows in texts):
        return True  # money or percentages
    if not all(pa.types.is_integer(c.type) or pa.types.is_floating(c.type) for c in columns):
        return False
    values = {value for column in columns for value in pc.unique(column.drop_null()).to_pylist()}
    return len(values) > MAX_NUMERIC_CLASSES or any(value % 1 for value in values)


def _guess_sources(
    files: Sequence[str], first: Rows, label: object, folder: Path, images: bool
) -> dict[str, Any]:
    """Guess a recipe's `data` table: which file is the test set, and how the rest make up sites.

    `first` holds the rows of the first file, and `folder` is where the recipe will be written.
    """
    tests = [file for file in files if _TEST_NAME.search(Path(file).name)]
    if len(tests) != 1 or len(files) == 1:
        tests = []
    training = [file for file in files if file not in tests]
    data: dict[str, Any] = {}
    if len(training) > 1:
        sources = [_relative_to(file, folder) for file in training]
        data["sites"] = dict(zip(_site_names(training), sources, strict=True))
    else:
        data["path"] = _relative_to(training[0], folder)
        named = (
            name for name in _SITE_NAMES if first.has(name) and name != normalize_name(str(label))
        )
        if column := next(named, None):
            data["partition"] = {"by": "column", "column": column}
        else:
            data["partition"] = {
                "by": "iid",
                "sites": max(1, min(10 if images else 4, len(first) // 10)),
            }
    if tests:
        print_notice(f"{tests[0]} is taken to be the test data.")
        data["test"] = _relative_to(tests[0], folder)
    return data


def _relative_to(source: str, folder: Path) -> str:
    """Return a relative path as seen from the recipe's folder. Any other source is unchanged."""
    if source_path(source, Path()) is None or Path(source).expanduser().is_absolute():
        return source
    return Path(os.path.relpath(Path.cwd().resolve() / source, folder.resolve())).as_posix()


def _site_names(files: Sequence[str]) -> list[str]:
    """Name the sites by the words that set their files apart.

    For example, a.north.csv and a.south.csv give north and south.
    """
    # Drop each file's extensions, which stand at its end or before a "#" selector.
    paths = [re.sub(r"(\.[A-Za-z]\w*)?(\.gz)?(?=#|$)", "", file) for file in files]
    words = [re.findall(r"[^\W_]+", path) for path in paths]
    common = set.intersection(*map(set, words))
    names = ["-".join(word for word in own if word not in common) for own in words]
    if all(names) and len(set(names)) == len(names):
        return [f"site-{name}" if name.isdecimal() else name for name in names]
    return [f"site-{number}" for number in range(1, len(files) + 1)]


def _with_shown_defaults(chosen: Mapping[str, Any], filled: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `chosen` settings, together with the defaults that `_ALWAYS_WRITTEN` lists.

    `filled` holds the whole recipe, with every default filled in.
    """
    tables = {}
    for name in {**_ALWAYS_WRITTEN, **chosen}:
        if name not in filled:  # trees have no [local] and no [strategy]
            continue
        if isinstance(filled[name], dict):
            shown = _ALWAYS_WRITTEN.get(name, [])
            defaults = {key: filled[name][key] for key in shown if key in filled[name]}
            first = {"name": defaults["name"]} if "name" in defaults else {}
            tables[name] = first | chosen.get(name, {}) | defaults
        else:
            tables[name] = filled[name]
    return tables


def _render_toml(tables: Mapping[str, Any]) -> str:
    document = tomlkit.document()
    document.add(tomlkit.comment("A Potluck recipe. Settings that are left out have defaults."))
    for name, value in sorted(tables.items(), key=lambda item: isinstance(item[1], dict)):
        if isinstance(value, dict):
            document[name] = table = tomlkit.table()
            for key, inner in value.items():
                table[key] = _commented_item(f"{name}.{key}", inner)
        else:
            document[name] = _commented_item(name, value)
    return tomlkit.dumps(document)


def _commented_item(key: str, value: Any) -> Any:
    if isinstance(value, dict) and key != "data.sites":
        item: Any = tomlkit.inline_table()
        item.update(value)
    else:
        item = tomlkit.item(os.fspath(value) if isinstance(value, Path) else value)
    if key in _COMMENTS:
        item.comment(_COMMENTS[key])
    return item
