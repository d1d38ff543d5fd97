"""The public surface is what was promised, and the reference describes all of it."""

import inspect
import subprocess
import sys
from typing import Annotated, TypeVar, get_args, get_origin, get_type_hints

import pytest

import potluck
from potluck.engine.recipes.recipe import Recipe
from potluck.strategies import STRATEGIES
from potluck.tasks import TASKS
from promises import commands, generated, names, recipes
from promises.signatures import find_definition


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


def classes_in(hint):
    """Yield every class that occurs in a type."""
    if inspect.isclass(hint):
        yield hint
    elif isinstance(hint, TypeVar):
        yield from classes_in(hint.__bound__)
    elif isinstance(hint, list):  # the parameters of a Callable
        for item in hint:
            yield from classes_in(item)
    elif get_origin(hint) is Annotated:
        yield from classes_in(get_args(hint)[0])
    elif get_origin(hint):
        yield from classes_in([get_origin(hint), *get_args(hint)])


def member_types(cls, members):
    """Yield the types of these members, with those of their parameters."""
    attributes = get_type_hints(cls)
    for member in members:
        value = inspect.getattr_static(cls, member.name, None)
        function = getattr(value, "fget", None) or getattr(value, "func", value)
        if inspect.isfunction(function):
            yield from get_type_hints(function).values()
        else:
            yield attributes.get(member.name)


def public_types(value):
    """Yield every type that a user meets in a public function, class, alias or package."""
    if inspect.isfunction(value):
        yield from get_type_hints(value).values()
    elif inspect.ismodule(value):
        for cls in names.built_ins(value).values():
            yield from member_types(cls, names.added_members(cls))
            yield from (
                field.annotation for field in cls.model_fields.values() if not field.exclude
            )
    elif inspect.isclass(value) and value.__module__.startswith("potluck."):
        yield from value.__mro__
        yield from member_types(value, names.members(value))
        if value.__name__ not in names.MADE_BY_POTLUCK and inspect.isfunction(value.__init__):
            yield from get_type_hints(value.__init__).values()
    else:
        yield value


def test_every_type_in_a_public_signature_can_be_imported_from_potluck():
    used = {
        cls: name
        for name in potluck.__all__
        for cls in classes_in(list(public_types(getattr(potluck, name))))
        if cls.__module__.startswith("potluck.")
    }
    assert {potluck.Fit, potluck.Iteration, potluck.LoraSettings} <= used.keys()
    packages = potluck, potluck.strategies, potluck.tasks
    exported = [getattr(package, name) for package in packages for name in package.__all__]
    hidden = {cls.__name__: name for cls, name in used.items() if cls not in exported}
    assert hidden == {}, "Each of these types is used by a public name. Export it, or hide its use."


def test_every_built_in_strategy_and_task_is_exported():
    assert set(names.built_ins(potluck.strategies).values()) >= set(STRATEGIES.values())
    assert set(names.built_ins(potluck.tasks).values()) >= set(TASKS.values())


def test_public_names_load_on_first_use():
    code = (
        "import sys, potluck; potluck.PotluckError; assert 'torch' not in sys.modules; "
        "potluck.strategies.FedAvg; potluck.tasks.Classification"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_and_member_is_described():
    bare = []
    for name in potluck.__all__:
        value = getattr(potluck, name)
        if not inspect.ismodule(value) and not find_definition("potluck", name).docstring:
            bare.append(name)
        if inspect.isclass(value):
            undescribed = (member.name for member in names.members(value) if not member.docstring)
            bare += [f"{name}.{member}" for member in undescribed if not member.startswith("__")]
    assert bare == [], "Each needs a docstring."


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


def test_the_base_classes_still_import_from_beside_their_subclasses():
    from potluck.strategies import Strategy
    from potluck.tasks import Task

    assert (Strategy, Task) == (potluck.Strategy, potluck.Task)
