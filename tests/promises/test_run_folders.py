"""Run folders that the first release wrote can be used and resumed.

If one of these fails, the code must learn to read the old folder. Never make the folder again.
"""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch
from support import runs

import potluck

WRITTEN = Path(__file__).with_name("format1")
PREDICTED = json.loads((WRITTEN / "predictions.json").read_text())


@pytest.fixture(autouse=True)
def _copy(tmp_path, monkeypatch):
    shutil.copytree(WRITTEN, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_predicts_as_it_did(model):
    now = potluck.predict(model, "west.csv").to_pydict()
    assert now["prediction"] == PREDICTED["prediction"]
    assert now["probability_yes"] == pytest.approx(PREDICTED["probability_yes"], abs=1e-4)


def test_a_finished_run_and_its_export_predict_as_they_did(cli):
    assert_predicts_as_it_did("finished")
    assert cli("export", "finished", "exported").status == 0
    assert_predicts_as_it_did("exported")
    assert cli("predict", "finished", "west.csv", "--best").status == 0


def test_both_runs_are_reported_on(cli):
    assert cli("report", "finished").status == cli("report", "stopped").status == 0
    accuracy = runs.summary(WRITTEN / "finished")["metrics"]["accuracy"]
    assert f"{accuracy:.1%}" in Path("finished/report.html").read_text("utf-8")
    assert "scaffold" in Path("stopped/report.html").read_text("utf-8")
    assert f"{accuracy:.1%}" in cli("report", "finished", "stopped").out


@pytest.mark.parametrize("recipe", ["recipe.toml", "stopped/recipe.toml"])
def test_a_killed_run_resumes_to_the_model_of_the_finished_one(cli, recipe):
    assert cli("run", recipe, "--out", "stopped").status == 0

    summary = runs.summary(Path("stopped"))
    assert (summary["status"], summary["rounds_done"]) == ("done", 4)
    assert summary["round_seconds"][:2] == [0.0248, 0.0223]  # the first release's: none ran again
    expected = runs.tensors(WRITTEN / "finished")
    torch.testing.assert_close(runs.tensors(Path("stopped")), expected, atol=1e-4, rtol=0)
    assert_predicts_as_it_did("stopped")


def test_a_finished_run_is_known_as_done_and_goes_on_when_asked(cli):
    assert "already done" in cli("run", "recipe.toml", "--out", "finished").err
    assert_predicts_as_it_did("finished")
    longer = potluck.run("recipe.toml", out="finished", rounds=5).summary
    assert longer["round_seconds"][:4] == runs.summary(WRITTEN / "finished")["round_seconds"]
    assert longer["rounds_done"] == 5


def test_a_users_own_code_still_predicts_and_its_run_goes_on():
    """Each round goes half of the remaining way to the mean age."""
    tables = [potluck.read_table(f"{site}.csv") for site in ("north", "south")]
    mean = fmean(age for table in tables for age in table["age"].to_pylist())
    assert potluck.predict("own/run", "west.csv")["age"][0].as_py() == pytest.approx(mean * 3 / 4)
    longer = potluck.run("own/recipe.toml", out="own/run", rounds=3)
    assert longer.model.weight.item() == pytest.approx(mean * 7 / 8)
    assert longer.summary["round_seconds"][:2] == runs.summary(WRITTEN / "own/run")["round_seconds"]


def test_a_new_run_starts_from_its_model():
    recipe = {"data": {"path": "west.csv"}, "task": {"kind": "classification", "label": "ill"}}
    started = potluck.run(recipe, model={"init": "finished"}, rounds=1, local={"lr": 1e-9}).model
    torch.testing.assert_close(dict(started.state_dict()), runs.tensors(WRITTEN / "finished"))


def test_a_summary_still_has_every_key_that_it_had():
    def keys(table, path=()):
        for name, value in table.items():
            yield (*path, name)
            if isinstance(value, dict):
                yield from keys(value, (*path, name))

    now = potluck.run("recipe.toml", out="new", baselines=True).summary
    assert set(keys(runs.summary(WRITTEN / "finished"))) - set(keys(now)) == set()
    assert runs.records(WRITTEN / "finished")[0].keys() <= runs.records(Path("new"))[0].keys()


@pytest.mark.parametrize(
    "command",
    [
        "run recipe.toml --out finished",
        "predict finished west.csv",
        "export finished exported",
        "report finished",
        "scores finished",
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(cli, tmp_path, command):
    summary = runs.summary(Path("finished")) | {"format": 1000}
    Path("finished/summary.json").write_text(json.dumps(summary))
    before = runs.files(tmp_path)
    done = cli(*command.split())
    assert (done.status, runs.files(tmp_path)) == (2, before)
    assert "newer format" in done.err
    assert "Upgrade Potluck" in done.err
