"""Learning without labels at real sites, and starting from its encoder."""

import threading

import pytest
import torch
from support import runs
from support.federation import SUBMITTER, USUAL, until
from support.stripes import write_folder, write_sites

import potluck
from potluck.core import messages
from potluck.engine.recipefile import recipe_from
from potluck.network.coordinator.inspection import Expectation
from potluck.network.site.owner import Owner, read_datasets
from potluck.network.site.participation import Participation

SITES = ("north", "south")


@pytest.fixture(autouse=True)
def _in_turn(monkeypatch):
    """These sites are threads, which share the random generator that views are drawn from."""
    turn, answer = threading.Lock(), Participation.answer

    def locked(*arguments, **more):
        with turn:
            return answer(*arguments, **more)

    monkeypatch.setattr(Participation, "answer", locked)


@pytest.fixture
def tables(tmp_path):
    for seed, site in enumerate(SITES):
        write_folder(tmp_path / site, 20, seed)
    tables = write_sites(tmp_path)(model={"name": "mlp", "hidden": [6]})
    return tables | {"data": {"root": tmp_path, "sites": {site: site for site in SITES}}}


def open_site(fed, name, folder, models):
    owner = Owner(fed.join(name))
    owner.add(read_datasets(owner.home, {"train": [f"scans={folder}"]}, {}, None), models, {})
    owner.allow(SUBMITTER, None, USUAL, True, None)
    fed.start(name)


def submit(fed, tables):
    return fed.sam.submit(recipe_from(tables, {"data": {"dataset": "scans"}}))


def test_real_sites_match_the_simulation_and_send_no_features(fed, tables, tmp_path, monkeypatch):
    measured, inspect = [], Expectation.inspect

    def watch(expectation, path):
        if not expectation.step.startswith("strategy."):
            measured.extend(messages.leaves(messages.load(path)["fields"]))
        return inspect(expectation, path)

    monkeypatch.setattr(Expectation, "inspect", watch)
    for site in SITES:
        open_site(fed, site, tmp_path / site, {})
    tables["strategy"] = {"name": "pgfed", "intake": "fedema"}
    fed.wait(run := submit(fed, tables))
    pulled = fed.pull(run)
    simulated = potluck.run(tables, out=tmp_path / "simulated")

    torch.testing.assert_close(runs.tensors(pulled), runs.tensors(tmp_path / "simulated"))
    assert runs.summary(pulled)["metrics"] == pytest.approx(simulated.metrics)
    assert "knn_accuracy" in simulated.metrics
    assert set(map(type, measured)) == {int, float}


def test_a_probe_needs_the_same_encoder_registered_everywhere(federate, tables, tmp_path):
    for seed, name in enumerate(["encoder", "other"]):
        potluck.run(tables, out=tmp_path / name, seed=seed)
    fed = federate(models={"encoder": tmp_path / "encoder"})
    for site, models in {
        "north": {"encoder": "encoder"},
        "south": {"encoder": "other"},
        "west": {},
    }.items():
        open_site(fed, site, tmp_path / "north", {k: tmp_path / v for k, v in models.items()})
    tables |= {"task": {"kind": "classification"}, "model": {"init": "encoder", "freeze": True}}

    def at(site):
        return submit(fed, tables | {"federation": {"sites": [site]}})

    fed.wait(run := at("north"))
    simulated = potluck.run(tables | {"data": tables["data"] | {"sites": {"north": "north"}}})
    torch.testing.assert_close(runs.tensors(fed.pull(run)), simulated.model.state_dict())
    fed.wait(at("south"), "failed")
    run = at("west")
    until(lambda: "--model encoder=FOLDER" in fed.doing(run, "west"))
