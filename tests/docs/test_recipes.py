"""Every TOML block is a recipe or a part of one, and the keys in sentences are real."""

import re
import tomllib
import typing
from pathlib import Path

import pytest
from docs.pages import PAGES, ROOT, blocks, spans
from pydantic import BaseModel

from potluck.engine.recipes.parsing import parse_recipe
from potluck.engine.recipes.recipe import Recipe
from potluck.strategies import STRATEGIES
from potluck.tasks import TASKS

DATA = {"data": {"sites": {"north": "north.csv", "south": "south.csv"}}}
TABLE = DATA | {"task": {"kind": "classification"}}
WHOLES = {
    "docs/guide/text.md": DATA | {"task": {"kind": "chat", "prompt": "ask", "answer": "reply"}},
    "docs/methods/self-supervised.md": DATA | {"task": {"kind": "self-supervised"}},
    "docs/methods/atc.md": tomllib.loads((ROOT / "examples" / "atc.toml").read_text("utf-8")),
    "docs/methods/groups.md": tomllib.loads(blocks("docs/methods/groups.md", "toml")[0].text),
}
"""The recipe that a page's blocks are parts of, where that is not one for a table."""
FILES = (".json", ".jsonl", ".safetensors", ".toml", ".py", ".csv")


def completed(part, whole):
    """A table that names its kind, or its source, stands alone. Others add to the whole's."""
    recipe = whole | part
    if "task" in part and "kind" not in part["task"]:
        recipe["task"] = whole["task"] | part["task"]
    for name, group in part.get("groups", {}).items():
        recipe["groups"] = recipe["groups"] | {name: whole["groups"][name] | group}
    return recipe


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_toml_blocks_are_valid(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "python"):
        if block.file:
            block.execute()
    for block in blocks(page, "toml"):
        parse_recipe(completed(tomllib.loads(block.text), WHOLES.get(page, TABLE)), Path())


def keys_of(annotation, prefix):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from keys_of(field.annotation, f"{prefix}{name}.")
    for inner in typing.get_args(annotation):
        yield from keys_of(inner, prefix)


KEYS = {
    *keys_of(Recipe, ""),
    *(key for kind in TASKS.values() for key in keys_of(kind, "task.")),
    *(key for kind in STRATEGIES.values() for key in keys_of(kind, "strategy.")),
}


@pytest.mark.parametrize("page", PAGES)
def test_dotted_keys_exist(page):
    text = [*spans(page), *(line for block in blocks(page) for line in block.lines())]
    named = {
        key
        for piece in text
        for key in re.findall(r"(?:^\[?|--set '?)([a-z]+(?:\.[a-z_0-9]+)+)(?=$|[ =\]])", piece)
        if key.split(".")[0] in Recipe.model_fields and not key.endswith(FILES)
    }
    assert named - KEYS == set()
