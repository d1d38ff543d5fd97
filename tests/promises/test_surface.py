"""The public surface is what was promised, and the reference describes all of it."""

import pytest

import potluck
from potluck.engine.recipes.recipe import Recipe
from promises import commands, generated, names, recipes


@pytest.mark.parametrize("path", generated.SNAPSHOTS, ids=lambda path: path.stem)
def test_every_promise_is_kept_and_recorded(path):
    made = set(generated.SNAPSHOTS[path]())
    if message := generated.broken(path, made):
        pytest.fail(message, pytrace=False)
    new = sorted(made - set(generated.recorded(path)))
    assert not new, "Additions are fine, and become promises. Record them with `make docs`."


@pytest.mark.parametrize("path", generated.PAGES, ids=lambda path: path.stem)
def test_the_reference_is_current(path):
    assert path.read_text("utf-8") == generated.PAGES[path](), "Write it again with `make docs`."


def test_writing_the_snapshots_adds_promises_but_drops_none(tmp_path, monkeypatch):
    grown, shrunk = tmp_path / "grown.txt", tmp_path / "shrunk.txt"
    grown.write_text("old\n")
    shrunk.write_text("old\nkept\n")
    monkeypatch.setattr(generated, "PAGES", {})
    made = {grown: lambda: ["new", "old"], shrunk: lambda: ["kept", "new"]}
    monkeypatch.setattr(generated, "SNAPSHOTS", made)

    (message,) = generated.write()
    assert "shrunk.txt:\n    old\nAdditions are fine" in message
    assert (grown.read_text(), shrunk.read_text()) == ("new\nold\n", "old\nkept\n")


def test_the_reference_has_every_public_name_and_no_other_exists():
    assert sorted(name for listed in names.SECTIONS.values() for name in listed) == dir(potluck)
    assert not hasattr(potluck, "Host")


def test_every_recipe_key_task_and_strategy_is_described():
    keys, bare = list(recipes.keys(Recipe)), []
    for name, (_, _, choices) in recipes.CHOICES.items():
        keys += [key for choice in choices for key in recipes.chosen_keys(name, choice)]
        bare += [choice for choice, kind in choices.items() if not kind.__doc__]
    assert bare + [key.path for key in keys if not key.about] == [], "Each needs a docstring."


def test_every_command_argument_and_option_is_described():
    bare = []
    for name, command in commands.commands():
        given = commands.parameters(command, "argument") + commands.parameters(command, "option")
        named = [p for p in given if p.help and (p.metavar or getattr(p, "is_flag", False))]
        bare += [name] * (not command.help) + [f"{name} {p.name}" for p in given if p not in named]
    assert bare == [], "Each needs help, and a metavar if it takes a value."
