"""DICOM series at real sites: the simulation's model, and no header field or file name sent."""

import httpx
import numpy as np
import pytest
import torch
from support import runs
from support.federation import SUBMITTER, USUAL
from support.scans import save_picture, save_series, spots

import potluck
from potluck.engine.recipes.reading import recipe_from
from potluck.network.site.owner import SiteOwner, read_datasets

SITES = ("north", "south")
SECRETS = ("Zebedee", "MRN7731", "Ward9Scan", "StMungo")


def write_hospital(folder, seed):
    """Ten patients with two series each, in a table. The first series lacks a slice."""
    lines = ["series,mrn,label"]
    for number, (image, label) in enumerate(zip(*spots(20, seed, side=8), strict=True)):
        patient, name = f"MRN7731{seed}{number // 2}", f"Ward9Scan{number}"
        header = {"PatientID": patient, "PatientName": "Zebedee^Q", "InstitutionName": "StMungo"}
        stored = np.stack([(1000 * (seed + 1) * image).astype(np.uint16)] * 4)
        save_series(folder / name, stored, skip=[] if number else [1], **header)
        lines.append(f"{name},{patient},{label}")
    (folder / "scans.csv").write_text("\n".join(lines))
    return folder / "scans.csv"


@pytest.mark.parametrize("secure", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_series_train_at_real_sites_as_in_a_simulation(fed, tmp_path, monkeypatch, secure):
    sent, send = [], httpx.Client.send

    def recording_send(client, request, **options):
        sent.append(str(request.url).encode() + request.read())
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", recording_send)
    sites = (*SITES, "west") if secure else SITES
    files = {site: str(write_hospital(tmp_path / site, seed)) for seed, site in enumerate(sites)}
    for site, file in files.items():
        owner = SiteOwner(fed.join(site))
        owner.add(read_datasets(owner.home, {"train": [f"ct={file}"]}, {}, None), {}, {})
        owner.allow(SUBMITTER, None, USUAL, True, None)
        fed.start(site)
    tables = {
        "rounds": 2,
        "task": {"kind": "classification", "image": "series"},
        "model": {"name": "linear"},
        "aggregation": {"secure": secure},
    }
    run = fed.sam.submit(recipe_from(tables | {"data": {"dataset": "ct", "group": "mrn"}}, {}))
    fed.wait(run)
    pulled = fed.pull(run)
    potluck.run(tables | {"data": {"sites": files, "group": "mrn"}}, out=tmp_path / "simulated")

    torch.testing.assert_close(runs.tensors(pulled), runs.tensors(tmp_path / "simulated"))
    assert "Some images cannot be read" in str(runs.summary(pulled)["warnings"])
    assert "Ward9Scan0" in str(runs.summary(tmp_path / "simulated")["warnings"])
    everything = b"".join(sent)
    assert b"series" in everything
    assert [secret for secret in SECRETS if secret.encode() in everything] == []


def test_a_path_outside_the_registered_folder_is_refused(fed, tmp_path, caplog):
    for name in ("site/a.png", "site/b.png", "elsewhere.png"):
        save_picture(tmp_path / name, np.eye(4, dtype=np.uint8))
    (tmp_path / "site" / "a.csv").write_text("scan,label\na.png,0\nb.png,1\n../elsewhere.png,1")
    owner = SiteOwner(fed.join("north"))
    owner.add(read_datasets(owner.home, {"train": [f"ct={tmp_path}/site/a.csv"]}, {}, None), {}, {})
    assert f"'scan' leads outside {tmp_path}/site in row 4" in caplog.text
    owner.allow(SUBMITTER, None, USUAL, True, None)
    fed.start("north")
    tables = {
        "data": {"dataset": "ct", "image_folder": "/"},  # which is not the submitter's to set
        "task": {"kind": "classification", "image": "scan"},
    }
    status = str(fed.wait(fed.sam.submit(recipe_from(tables, {})), "failed"))
    assert "lead outside the registered folder" in status
    assert "elsewhere" not in status
