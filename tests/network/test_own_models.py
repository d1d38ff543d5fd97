"""In a real federation, a site's own model is at that site and nowhere else."""

import json

import pytest
from support import runs
from support.federation import until

import potluck
from potluck.core import messages

PERSONAL = {"private": "head", "finetune": {"epochs": 2}}


def has_ended(owner, run):
    return (owner.home.path / "runs" / run / "ended").exists()


def test_an_owner_exports_the_simulations_model_once_the_run_has_ended(fed, cli, clinics, tmp_path):
    owners = {name: fed.site(name) for name in ("north", "south", "west")}
    settings = {"personal": PERSONAL, "strategy": {"name": "pgfed", "momentum": 0.5}}
    fed.wait(run := fed.submit(**settings))
    until(lambda: has_ended(owners["west"], run))
    potluck.run(clinics, out=tmp_path / "simulated", workers=1, device="cpu", **settings)

    done = cli("site", "export", run[:6], "ours", "--home", owners["west"].home.path)
    assert (done.status, "after round 3" in done.err) == (0, True)
    assert runs.model_bytes(tmp_path, "ours") == runs.model_bytes(
        tmp_path / "simulated", "sites/west"
    )
    file = clinics.with_name("west.csv")
    assert cli("predict", "ours", file).out == cli("predict", "simulated", file, "--site=west").out

    pulled = fed.pull(run)
    alpha = json.loads((pulled / "findings" / "alpha.json").read_text())
    assert list(alpha["rows"]) == list(owners)
    assert runs.summary(pulled)["metrics"] == runs.summary(tmp_path / "simulated")["metrics"]
    state = messages.load(pulled / "checkpoints" / "round-3.safetensors")["state"]
    assert set(state["weights"]) == set(state["gradients"]["west"]) == {"1.weight", "1.bias"}
    assert "potluck site export" in cli("predict", pulled, file, "--site=west").err


def test_a_cancelled_run_leaves_the_model_that_was_last_measured(fed, tmp_path):
    owner = fed.site("north", rights=("train", "download"))
    run = fed.submit(rounds=10**6, strategy={"name": "ditto"}, evaluate={"every": 1})
    until(lambda: fed.status(run).rounds_done >= 2)
    fed.sam.cancel(run)
    until(lambda: has_ended(owner, run))
    assert owner.export(run, tmp_path / "ours") >= 2
    assert len(potluck.predict(tmp_path / "ours", fed.folder / "north.csv")) == 60


def test_withheld_metrics_include_the_global_models_and_alpha(fed, tmp_path):
    fed.site("north"), fed.site("south", rights=("train", "download"))
    fed.wait(run := fed.submit(strategy={"name": "pgfed"}))
    pulled = fed.pull(run)
    assert "global" not in runs.summary(pulled)
    assert "global" in runs.summary(pulled)["sites"]["north"]
    assert not (pulled / "findings").exists()


def test_a_plain_run_leaves_no_own_model(fed, tmp_path):
    owner = fed.site("north")
    fed.wait(run := fed.submit(rounds=1))
    with pytest.raises(potluck.InputError, match="left no model of this site's own"):
        owner.export(run, tmp_path / "ours")
