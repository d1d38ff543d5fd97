"""The promises of the recipe format, and its page of the reference."""

import ast
import inspect
import json
import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import JsonValue
from pydantic.fields import FieldInfo

from potluck import Strategy, Task
from potluck.core.errors import InputError
from potluck.core.settings import OneOrMore, Settings
from potluck.data.settings import DataSettings
from potluck.engine.recipes.parsing import parse_recipe
from potluck.engine.recipes.recipe import Recipe
from potluck.strategies import STRATEGIES
from potluck.tasks import TASKS
from promises.markdown import page, paragraphs, table

CHOICES = {"task": ("kind", Task, TASKS), "strategy": ("name", Strategy, STRATEGIES)}
"""The tables in which one key chooses the other keys: that key, the base class, and the choices."""
_KINDS = {bool: "true or false", int: "whole number", float: "number", str: "text", Path: "path"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_LISTED = OneOrMore.__metadata__[0]


@dataclass(frozen=True)
class RecipeKey:
    """One key of a recipe, by its dotted path."""

    path: str
    field: FieldInfo
    table: type[Settings] | None
    """The class of the table that the key holds, if its keys are known."""
    about: str
    """The docstring under the key's field."""

    @property
    def needed(self):
        """Whether a recipe must give the key.

        The parser supplies the `task` and `strategy` tables, but asks for `task.kind`.
        """
        return self.path == "task.kind" or (self.field.is_required() and self.path not in CHOICES)

    @property
    def default(self):
        """The default value, written in TOML, or None if there is none to show."""
        if self.path == "strategy.name":
            return json.dumps(parse_recipe({"task": {"kind": "regression"}}, Path()).strategy.name)
        if self.field.is_required() or self.table:
            return None
        value = self.field.get_default(call_default_factory=True)
        return None if value in (None, [], {}, "", Path()) else json.dumps(value)

    def forms(self, bounded):
        """Return the kinds of value that the key takes, in words. `bounded` adds numeric limits."""
        return list(dict.fromkeys(_forms(self.field.annotation, self.field.metadata, bounded)))


def keys(kind, prefix=""):
    """Yield the keys of a settings class. A key that holds a table is followed by that table's."""
    for name, field in kind.model_fields.items():
        if field.exclude:
            continue
        key = RecipeKey(prefix + name, field, _table_in(field.annotation), _about(kind, name))
        yield key
        is_listed_at_top = (
            prefix and key.table and issubclass(key.table, DataSettings | Task | Strategy)
        )
        if key.table and not is_listed_at_top:
            named = dict in map(get_origin, [field.annotation, *get_args(field.annotation)])
            yield from keys(key.table, key.path + (".NAME." if named else "."))


def _about(kind, name):
    owner = next(cls for cls in kind.__mro__ if name in inspect.get_annotations(cls))
    return _field_docstrings(owner).get(name, "")


@cache
def _field_docstrings(cls):
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    return {
        field.target.id: inspect.cleandoc(below.value.value)
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def chosen_keys(name, choice):
    """Return the keys that one task or strategy has beyond those of its base class."""
    selector, base, choices = CHOICES[name]
    common = {(key.path, key.about, key.default) for key in keys(base, f"{name}.")}
    return [
        key
        for key in keys(choices[choice], f"{name}.")
        if key.path != f"{name}.{selector}" and (key.path, key.about, key.default) not in common
    ]


def other_defaults(name, choice):
    """Return the defaults that a task or strategy gives to keys of other tables."""
    chosen = CHOICES[name][2][choice].model_construct()
    if name == "task":
        return dict(_flat(chosen.defaults({})))
    try:
        return dict(_flat(chosen.adapt(defaultdict(dict, task={"kind": "classification"}))))
    except InputError:  # it is for other tasks, whose defaults stand
        return {}


def promises():
    """Yield the lines of the snapshot."""
    for key in keys(Recipe):
        yield from _promises(key, key.path)
    for name, (_, _, choices) in CHOICES.items():
        for choice, kind in choices.items():
            needed = [key for key, field in kind.model_fields.items() if field.is_required()]
            yield f"{name} {choice} needs: {', '.join(sorted(needed)) or 'no key'}"
            for key in chosen_keys(name, choice):
                yield from _promises(key, f"{key.path} of {choice}")
            for path, value in other_defaults(name, choice).items():
                yield f"{path} is by default {value} under {choice}"


def reference():
    """Return the recipe reference, as Markdown."""
    every = list(keys(Recipe))
    tables = [key for key in every if key.table and "." not in key.path]
    blocks = [
        "This page lists every key of a recipe. You must name the data and the task, and all else "
        "has a default. Some defaults depend on the task and the model, so the `recipe.toml` in a "
        "run's folder shows the values that were used.",
        table(["Table", "Purpose"], [[f"[`[{t.path}]`](#{t.path})", t.about] for t in tables]),
        "## Top level",
        _table([key for key in every if not key.table and "." not in key.path], ""),
    ]
    for top in tables:
        prefix = f"{top.path}."
        blocks += [f"## `[{top.path}]`", *paragraphs(top.about)]
        blocks.append(_table([key for key in every if key.path.startswith(prefix)], prefix))
        for choice, kind in CHOICES[top.path][2].items() if top.path in CHOICES else ():
            blocks += [f"### {top.path.title()} `{choice}`", paragraphs(kind.__doc__)[0]]
            blocks.append(_table(chosen_keys(top.path, choice), prefix))
            if others := other_defaults(top.path, choice):
                listed = ", ".join(f"`{path} = {value}`" for path, value in others.items())
                blocks.append(f"Choosing it changes these defaults: {listed}.")
    return page("Recipe reference", *blocks)


def _promises(key, name):
    first, *others = key.forms(bounded=False)
    yield f"{name} takes {first} (needed)" if key.needed else f"{name} takes {first}"
    yield from (f"{name} takes {form}" for form in others)
    if not (key.table or key.needed):
        yield f"{name} is by default {key.default or 'unset'}"


def _table(listed, prefix):
    rows = [
        [
            f"`{key.path.removeprefix(prefix)}`",
            ", ".join(f"`{f}`" if f.startswith('"') else f for f in key.forms(bounded=True)),
            "required" if key.needed else f"`{key.default}`" if key.default else "",
            key.about,
        ]
        for key in listed
    ]
    return table(["Key", "Type", "Default", "Meaning"], rows)


def _flat(tables, prefix=""):
    for name, value in tables.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value)


def _table_in(annotation):
    """Return the settings class that occurs in a type annotation, or None."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(_table_in, get_args(annotation))), None)


def _forms(annotation, rules, bounded):
    """Yield, in words, the values that a type allows. `rules` are its `Annotated` metadata."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in (Any, JsonValue):
        yield "any value"
    elif origin is Annotated:
        inner = [rule for extra in arguments[1:] for rule in getattr(extra, "metadata", [extra])]
        yield from _forms(arguments[0], [*inner, *rules], bounded)
    elif origin in (Union, UnionType):
        for option in arguments:
            yield from _forms(option, rules, bounded)
    elif origin is Literal:
        yield from map(json.dumps, arguments)
    elif origin in (list, tuple, dict):
        yield from _collections(origin, arguments, rules, bounded)
    elif _table_in(annotation) is annotation:
        yield "table"
    elif annotation in _KINDS:
        yield _KINDS[annotation] + (_bounds(rules) if bounded else "")
    elif (
        annotation is not NoneType and origin is not Callable
    ):  # a function cannot be written in TOML
        raise NotImplementedError(f"Say in words what {annotation} takes.")


def _collections(origin, arguments, rules, bounded):
    item = arguments[1] if origin is dict else arguments[0]
    word = "table by name" if origin is dict else "one or more" if _LISTED in rules else "list"
    forms = list(_forms(item, [], bounded))
    for form in [" or ".join(forms)] if bounded else forms:
        yield f"{word} ({form})"


def _bounds(rules):
    limits = {}
    for rule in rules:  # a later rule is tighter than an earlier one
        for name, sign in _BOUNDS.items():
            if (limit := getattr(rule, name, None)) is not None and limit < 2**63:
                limits[name[0]] = f"{sign} {limit}"
    return f" {' and '.join(limits[side] for side in sorted(limits))}" if limits else ""
