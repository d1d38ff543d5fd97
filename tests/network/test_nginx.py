"""A whole run behind a real nginx, with the configuration that the manual gives."""

import json

import pytest
from support.clinics import SIZES
from support.federation import until
from support.nginx import free_port, nginx
from support.runs import model_bytes, records

import potluck
from potluck.network.coordinator.store.certificates import CertificateAuthority


@pytest.mark.slow
def test_a_run_behind_nginx_ends_in_the_simulated_model(
    federate, clinics, cli, tmp_path, monkeypatch, caplog
):
    certificate, port = CertificateAuthority(tmp_path).issue("localhost"), free_port()
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
    serving = {"behind_proxy": True, "url": f"https://localhost:{port}"}
    fed = federate(**serving)
    settings = {"rounds": 4, "model": {"hidden": [600, 600]}, "local": {"lr": 0.01}}
    with nginx(tmp_path, certificate, port, fed.service.port):
        owners = [fed.site(site, standing=site != "west") for site in SIZES]
        checks = json.loads(cli("site", "doctor", "--json", "--home", fed.folder / "west").out)
        assert {check["result"] for check in checks} == {"ok"}
        run = fed.submit(**settings)
        fed.stop()
        until(lambda: "HTTP 502" in caplog.text)
        fed.serve(**serving)
        owners[-1].approve(run, None)
        fed.wait(run)
        pulled = fed.pull(run)
        fed.dismiss()
    assert len(model_bytes(pulled)) > 2**20  # nginx's own limit on a request's body
    potluck.run(clinics, out=tmp_path / "simulated", workers=1, threads=1, **settings)
    assert model_bytes(pulled) == model_bytes(tmp_path / "simulated")
    assert records(pulled) == records(tmp_path / "simulated")
