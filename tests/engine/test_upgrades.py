"""A run's folder outlasts a move and an upgrade, and a newer format is refused."""

import json
import shutil
from contextlib import contextmanager

import pytest
from support import lines, runs
from support.clinics import write_clinics

import potluck
from potluck.engine.recipes.reading import load_recipe
from potluck.engine.results.folder import RunFolder
from potluck.tasks.classification import Classification

NET = "import sizes, torch\ndef Net(inputs, outputs): return torch.nn.Linear(inputs, outputs)"


@contextmanager
def editing(path):
    stored = json.loads(path.read_text())
    yield stored
    path.write_text(json.dumps(stored))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    recipe = write_clinics(tmp_path_factory.mktemp("upgrades") / "project")
    potluck.run(recipe, out=recipe.with_name("run"), personal={"finetune": {}})
    return recipe.parent


@pytest.fixture
def project(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "project")


def go_on(project, out="run", **changes):
    potluck.run(project / "recipe.toml", out=project / out, **{"rounds": 5} | changes)
    return runs.model_bytes(project / out)


def test_a_run_that_began_before_some_keys_existed_goes_on(project):
    with editing(project / "run/checkpoints/run.json") as stored:
        settings = stored["identity"]["settings"]
        del settings["local"]["warmup"], settings["aggregation"], settings["precision"]
    with pytest.raises(potluck.InputError, match=r"local\.warmup was unset and is now 0\.5"):
        go_on(project, local={"warmup": 0.5})
    assert go_on(project) == go_on(project, "unbroken")


@pytest.mark.parametrize("command", [False, True])
def test_a_run_keeps_the_defaults_that_it_began_with(project, monkeypatch, cli, command):
    unbroken = go_on(project, "unbroken")
    later = {"seed": 7, "data": {"validation": 0.5}, "local": {"steps": 2, "momentum": 0.9}}
    monkeypatch.setattr(Classification, "defaults", lambda *_: later)
    assert go_on(project, "new") != unbroken
    for rounds in (4, 5):
        if command:
            options = "--out", project / "run", "--set", f"rounds={rounds}"
            assert cli("run", project / "recipe.toml", *options).status == 0
        else:
            go_on(project, rounds=rounds)
    assert runs.model_bytes(project / "run") == unbroken


def test_a_key_that_is_taken_out_is_no_changed_default(project):
    path = project / "recipe.toml"
    path.write_text(path.read_text().replace("lr = 0.2", ""))
    recipe = load_recipe(path)
    assert RunFolder(project / "run").keep_defaults(recipe) is recipe
    with pytest.raises(potluck.InputError, match=r"local\.lr was 0\.2 and is now 0\.05"):
        go_on(project)


@pytest.mark.parametrize("table", [{"compression": {}}, {"local": {"optimizer": "adam"}}])
def test_defaults_that_follow_from_a_written_key_are_not_kept(project, table):
    with pytest.raises(potluck.InputError, match=r"run: (compression|local\.optimizer) was"):
        go_on(project, **table)


def test_a_run_keeps_what_its_sites_agreed(project, monkeypatch):
    unbroken = go_on(project, "unbroken")
    monkeypatch.setattr(Classification, "agree", lambda *_: {"another": "layout"})
    assert go_on(project) == unbroken


def test_an_object_from_python_is_known_by_its_name_after_an_upgrade(tmp_path):
    lines.train(rounds=1, out=tmp_path)
    grown = lines.line()
    grown.attribute_of_a_later_torch = 1
    with pytest.raises(potluck.InputError, match=r"model\.name was"):
        lines.train(grown, rounds=2, out=tmp_path)
    with editing(tmp_path / "checkpoints/run.json") as stored:
        stored["identity"]["interpreter"] = "python 3.11.0, torch 2.0.0"
    assert lines.train(grown, rounds=2, out=tmp_path).summary["rounds_done"] == 2


def test_a_project_moves_with_its_code_and_its_earlier_run(tmp_path):
    here = write_clinics(tmp_path / "here").parent
    (here / "net.py").write_text(NET)
    (here / "sizes.py").write_text("WIDTH = 3")

    def train(folder, rounds):
        recipe = {
            "data": {"path": folder / "north.csv", "validation": folder / "west.csv"},
            "task": {"kind": "classification", "label": "ill"},
            "rounds": rounds,
        }
        if not (folder / "first").exists():
            potluck.run(recipe, model={"name": f"{folder}/net.py:Net"}, out=folder / "first")
        return potluck.run(recipe, model={"init": folder / "first"}, out=folder / "second")

    train(here, 1)
    assert str(here) not in (here / "second/checkpoints/run.json").read_text()
    there = here.rename(tmp_path / "there")
    assert train(there, 2).summary["rounds_done"] == 2
    (there / "first/model/sizes.py").write_text("WIDTH = 4")
    with pytest.raises(potluck.InputError, match=r"code in sizes\.py has changed"):
        train(there, 3)
    shutil.rmtree(there / "first")
    assert len(potluck.predict(there / "second", there / "west.csv")) == 25


READERS = {
    "resume": ["run", "project/recipe.toml", "--out", "project/run", "--set", "rounds=4"],
    "predict": ["predict", "project/run", "project/west.csv"],
    "site": ["predict", "project/run", "project/west.csv", "--site", "west"],
    "chat": ["chat", "project/run"],
    "export": ["export", "project/run", "copy"],
    "report": ["report", "project/run"],
    "init": ["run", "project/recipe.toml", "--out", "next", "--set", "model.init=run"],
}


@pytest.mark.parametrize(
    ("file", "readers"),
    [
        ("summary.json", READERS),
        ("checkpoints/run.json", ["resume"]),
        ("model/potluck.json", ["predict", "chat", "export", "init"]),
        ("sites/west/potluck.json", ["site"]),
    ],
)
def test_every_reader_refuses_a_newer_format(project, cli, tmp_path, file, readers):
    (project / "run" / file).write_text('{"format": 2}')
    before = runs.files(tmp_path)
    for reader in readers:
        ended = cli(*READERS[reader])
        assert (ended.status, "Upgrade Potluck" in ended.err) == (2, True), reader
    assert runs.files(tmp_path) == before
