"""Every strategy between a real coordinator and real sites, against its simulation."""

import pytest
import torch
from support.federation import Federation
from support.runs import records, summary, tensors
from support.strategies import FOR_TABLES

import potluck

SITES = ("north", "south")


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    fed = Federation(tmp_path_factory.mktemp("federation"))
    yield fed, {site: fed.site(site) for site in SITES}
    fed.dismiss()
    fed.stop()


@pytest.mark.parametrize("strategy", FOR_TABLES)
def test_it_gives_the_simulations_models(federation, clinics, tmp_path, strategy):
    (fed, owners), simulated = federation, tmp_path / "simulated"
    settings = {"rounds": 3, "strategy": {"name": strategy}, "evaluate": {"rounds": [3]}}
    fed.wait(run := fed.submit(**settings))
    real = fed.store.run_folder(run) / "out"
    clinics.write_text(clinics.read_text().replace(', west = "west.csv"', ""))
    potluck.run(clinics, out=simulated, workers=1, device="cpu", **settings)

    torch.testing.assert_close(tensors(real), tensors(simulated), atol=1e-5, rtol=0)
    for site in (folder.name for folder in simulated.glob("sites/*")):
        owners[site].export(run, tmp_path / site)
        torch.testing.assert_close(tensors(tmp_path, site), tensors(simulated, f"sites/{site}"))
    assert summary(real)["metrics"] == pytest.approx(summary(simulated)["metrics"])
    assert summary(real)["bytes_up"] == summary(simulated)["bytes_up"]
    assert len(records(real)) == len(records(simulated))
    findings = [{path.name for path in run.glob("findings/*")} for run in (real, simulated)]
    assert findings[0] == findings[1] - {"labels.json"}  # real sites keep theirs
