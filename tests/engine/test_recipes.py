"""Recipes as people write them, and `--set`."""

import codecs
from pathlib import Path

import pytest
from support.stripes import write_sites

import potluck
from potluck import InputError
from potluck.engine.recipes.reading import MAX_RECIPE_BYTES, load_recipe, parse_assignments

EXAMPLES = Path(__file__).parents[2] / "examples"
LEAST = '[task]\nkind = "classification"\nlabel = "état"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments):
        path = tmp_path / "recipe.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(path, parse_assignments(assignments))

    return load


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("round=3", "Unknown key 'round'. Did you mean 'rounds'?"),
        ("local.batchsize=3", "Unknown key 'local.batchsize'. Did you mean 'batch_size'?"),
        ("lr=0.1", "Did you mean 'local.lr'?"),
        ("local.seed=3", "Put 'seed' at the top"),
        ("task.lable=x", "Unknown key 'task.lable'. Did you mean 'label'?"),
        ("strategy.mu=0.1", "Unknown key 'strategy.mu'. Choose from: name, sites_per_round"),
        ("strategy.name=fedprx", "Did you mean 'fedprox'?"),
        ("strategy=fedavg", "strategy should be a table"),
        ("task.kind=Regression", "Did you mean 'regression'?"),
        ("rounds=0", "rounds is 0, but should be greater than or equal to 1"),
        ("rounds=2.5", "rounds is 2.5, but should be a valid integer"),
        ("rounds=true", "rounds: should be a number"),
        ("local.lr=fast", "local.lr is 'fast', but should be a valid number"),
        ("local.lr=nan", "local.lr is nan"),
        ("local.optimizer=lion", "'sgd', 'adam' or 'adamw'"),
        ("local={epochs=1, steps=2}", "epochs or steps, not both"),
        ("data.validation=1", "data.validation"),
        ("data.partition={by='iid', sites=2}", "partition divides path"),
        ("evaluate.rounds=[31]", "evaluate.rounds has 31, but there are 30 rounds"),
        ("evaluate.report=group_avg", "groups"),
        ("device=gpu", '"cuda"'),
        ("strategy.name=mine.py", '"mine.py:Name"'),
        ("data.partition={by='dirichlet', sites=2, alpha=1e308}", "alpha is 1e+308"),
        ("rounds", "--set takes KEY=VALUE"),
        ("=3", "--set takes KEY=VALUE"),
        ("task.features=[a, b]", "Quote its texts"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(load, assignment, message):
    with pytest.raises(InputError) as error:
        load(LEAST, assignment)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "The recipe needs task.kind"),
        ("[task]\nKind = 'regression'", "keys are lower case"),
        ("[Task]\nkind = 'regression'", "Did you mean 'task'?"),
        ("rounds = 1\nrounds = 2", "The line is: rounds = 2"),
        ('[data]\npath = "C:\\Users\\me.csv"', "'single quotes'"),
        ("[task]\nkind = \u201cregression\u201d", "straight quotes"),
        ("seed =\u00a01", "invisible character U+00A0"),
        ("\u00a0seed = 1", "invisible character U+00A0"),
        ("```toml\nseed = 1\n```", "Remove the lines of ```"),
        ("a = " + "[" * 100_000, "nests too deeply"),
        (b"#" * (MAX_RECIPE_BYTES + 1), "too large"),
        ("age,dose\n1,2\n", "not valid TOML"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_wrong_file_is_named_with_its_fix(load, text, message):
    with pytest.raises(InputError, match=r"recipe\.toml") as error:
        load(text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + LEAST.encode(),
        LEAST.encode("utf-16"),
        LEAST.encode("cp1252"),
        LEAST.replace("\n", "\r\n"),
        LEAST.replace("\n", "\r"),
    ],
)
def test_how_an_editor_saved_it_makes_no_difference(load, saved):
    assert load(saved) == load(LEAST)


def test_set_takes_toml_values_or_bare_text_and_the_last_one_wins():
    assignments = ["a.b=1", "a.b=1e-3", "a.c = [1, 2]", "d=x=y.csv", "e=2024-01-05", "f=007"]
    assert parse_assignments([*assignments, 'g."St. Mary"=true', "h = bare"]) == {
        "a": {"b": 0.001, "c": [1, 2]},
        "d": "x=y.csv",
        "e": "2024-01-05",
        "f": "007",
        "g": {"St. Mary": True},
        "h": "bare",
    }


def test_set_changes_one_key_and_displaces_its_alternative(load):
    text = LEAST + "[local]\nlr = 0.3\nepochs = 2\n[evaluate]\nevery = 2"
    recipe = load(text, "local.steps=7", "evaluate.rounds=[1]")
    assert (recipe.local.lr, recipe.local.epochs, recipe.local.steps) == (0.3, None, 7)
    assert (recipe.evaluate.every, recipe.evaluate.rounds) == (None, [1])


def test_set_can_change_a_partition_or_replace_it(load):
    text = LEAST + "[data]\npath = 'a.csv'\npartition = {by = 'dirichlet', sites = 4, alpha = 0.1}"
    changed = load(text, "data.partition.sites=9").data.partition
    replaced = load(text, "data.partition={by='iid', sites=2}").data.partition
    assert (changed.sites, changed.alpha, replaced.sites, replaced.alpha) == (9, 0.1, 2, None)


def test_root_is_relative_to_the_recipe_but_under_set_to_the_working_directory(load, tmp_path):
    assert load(LEAST).data.root == tmp_path.resolve()
    assert load(LEAST + "[data]\nroot = 'in'").data.root == tmp_path.resolve() / "in"
    assert load(LEAST, "data.root=in").data.root == Path("in").resolve()


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.toml")), ids=lambda path: path.name)
def test_an_example_with_its_defaults_filled_in_is_the_same_recipe(load, path, tmp_path):
    changes = {}
    if "\ninit = " in path.read_text("utf-8"):
        potluck.run(write_sites(tmp_path / "data")(rounds=1), out=tmp_path / "encoder")
        changes = {"model": {"init": tmp_path / "encoder"}}
    recipe = load_recipe(path, changes)
    assert load(recipe.toml()).tables() == recipe.tables()
