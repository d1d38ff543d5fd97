"""`potluck site doctor`, and the names of a wrong clock, a busy coordinator and a dead link."""

import errno
import json
import socket
import ssl
import tempfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from unittest import mock

import httpx
import pytest
import uvicorn.server
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.clinics import patients, write_csv
from support.deployment import Cable
from support.proxies import Proxy

from potluck.network import connection
from potluck.network.connection import CoordinatorUnreachable
from potluck.network.coordinator.routes import work
from potluck.network.coordinator.store import certificates
from potluck.network.identity import Invitation, private_pem
from potluck.network.site.session import RunSession

CHECKS = ["name", "port", "proxy", "certificate", "sign-in", "clock", "disk", "data"]


@pytest.fixture
def faults(fed, cli):
    """A function that examines north, and returns the checks that warn or fail."""
    fed.owner("north")

    def examine():
        done = cli("site", "doctor", "--json", "--home", fed.folder / "north")
        results = json.loads(done.out)
        assert sorted(own["check"] for own in results) == sorted(CHECKS)
        assert done.status == any(own["result"] == "failed" for own in results)
        bad = (own for own in results if own["result"] in ("warning", "failed"))
        return {own["check"]: f"{own['result']}: {own['detail']}" for own in bad}

    return examine


def only(faults, check):
    assert list(faults) == [check]
    return faults[check]


def point_at(home, url):
    address = replace(home.membership.address, url=url)
    home.save(home.membership.model_copy(update={"address": address}))


def test_a_healthy_site_passes_every_check(fed, faults, cli):
    shown = cli("site", "doctor", "--home", fed.folder / "north")
    assert [line.split()[:2] for line in shown.out.splitlines()] == [["ok", c] for c in CHECKS]
    assert shown.status == 0


def test_each_fault_on_the_way_fails_its_own_check(fed, faults, monkeypatch):
    home, url = fed.home("north"), fed.store.address.url
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", mock.Mock(side_effect=socket.gaierror(-2, "Unknown")))
        assert "DNS cannot find localhost" in only(faults(), "name")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(home, f"https://127.0.0.1:{closed.getsockname()[1]}")
        assert "`potluck serve` running" in only(faults(), "port")
    point_at(home, url)
    with Proxy() as proxy, monkeypatch.context() as patch:
        patch.setenv("HTTPS_PROXY", f"http://ada:secret@127.0.0.1:{proxy.port}")
        message = only(faults(), "proxy")
        assert ("502" in message, "secret" in message) == (True, False)
        proxy.target = fed.service.port
        assert faults() == {}
        patch.setenv("HTTPS_PROXY", "ftp://127.0.0.1:9")
        assert "HTTPS_PROXY" in only(faults(), "proxy")
    (fed.folder / "other").mkdir()
    with Proxy(certificates.CertificateAuthority(fed.folder / "other").issue("localhost")) as proxy:
        point_at(home, f"https://localhost:{proxy.port}")
        assert "--ca FILE" in only(faults(), "certificate")
    point_at(home, url)
    fed.revoke("north")
    assert "north was revoked" in only(faults(), "sign-in")


def test_changed_data_and_a_full_disk_are_found(fed, faults, monkeypatch):
    file, rows = fed.folder / "north.csv", patients("north")
    with monkeypatch.context() as patch:
        full = OSError(errno.ENOSPC, "No space left on device")
        patch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=full))
        assert "No space left" in only(faults(), "disk")
    write_csv(file, rows[1:])
    assert only(faults(), "data").startswith("warning: The rows of 'clinic' have changed.")
    write_csv(file, [row | {"ward": 1} for row in rows])
    assert only(faults(), "data").startswith("failed: The columns of 'clinic' have changed.")
    file.unlink()
    assert "north.csv" in only(faults(), "data")


@pytest.mark.parametrize(
    ("issued", "clock", "words"),
    [
        (5, 5, "this machine's is 5 days behind the coordinator's"),
        (-1100, -1100, "this machine's is 3 years ahead of the coordinator's"),
        (-1100, 0, "both machines agree that the certificate of localhost has expired"),
    ],
)
def test_a_wrong_clock_is_told_from_an_old_certificate(
    fed, faults, monkeypatch, issued, clock, words
):
    """By this machine's clock, the coordinator lives `clock` days in the future."""
    now = datetime.now(UTC) + timedelta(days=issued)
    monkeypatch.setattr(certificates, "datetime", mock.Mock(now=lambda zone: now))
    monkeypatch.setattr(
        uvicorn.server, "formatdate", lambda time, usegmt: formatdate(time + clock * 86400, usegmt)
    )
    fed.restart()
    with pytest.raises(CoordinatorUnreachable, match=words):
        fed.runs("north").offers()
    assert list(faults()) == ["certificate", "clock"][: 1 + bool(clock)]


def test_a_busy_coordinator_is_not_blamed_on_a_firewall(fed, monkeypatch):
    monkeypatch.setattr(connection, "PATIENT_TIMEOUT", httpx.Timeout(60, connect=0.2))
    invitation = Invitation.parse(fed.invite("north"))
    with socket.create_server(("127.0.0.1", 0)) as busy:  # it never accepts
        address = replace(invitation.address, url=f"https://127.0.0.1:{busy.getsockname()[1]}")
        with pytest.raises(CoordinatorUnreachable, match="is busy or has hung"):
            fed.home("north").join(replace(invitation, address=address), None)


@pytest.mark.slow
def test_a_site_gives_up_a_connection_that_has_died_silently(federate, monkeypatch, caplog):
    assert connection.PROMPT_TIMEOUT.read < 30
    monkeypatch.setattr(connection, "PROMPT_TIMEOUT", httpx.Timeout(2, connect=60))
    monkeypatch.setattr(connection, "PATIENT_TIMEOUT", httpx.Timeout(None))
    monkeypatch.setattr(work, "POLL_SECONDS", 0.5)
    answer = RunSession.answer

    def then_silence(self, job, *arguments):
        reply = answer(self, job, *arguments)
        if (job.step, job.round) == ("strategy.train", 2):
            cable.silence()
        return reply

    monkeypatch.setattr(RunSession, "answer", then_silence)
    with Cable() as cable:
        fed = federate()
        cable.target = fed.service.port
        point_at(fed.owner("north").home, cable.url)
        fed.start("north")
        fed.wait(fed.submit())
        assert "has gone silent" in caplog.text
        fed.dismiss()


def test_a_company_ca_that_only_strict_checking_refuses_is_trusted(fed, tmp_path, monkeypatch):
    """Its certificates lack the key usage and the key identifiers that RFC 5280 asks for."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string

    def certify(subject, extension):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            name("CN=Company"), name(subject), key.public_key(), x509.random_serial_number(),
            now - timedelta(1), now + timedelta(1),
        )  # fmt: skip
        signed = builder.add_extension(extension, False).sign(key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    ca, server = tmp_path / "ca.pem", tmp_path / "server.pem"
    ca.write_bytes(certify("CN=Company", x509.BasicConstraints(True, None)))
    hosts = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    server.write_bytes(private_pem(key) + certify("CN=localhost", hosts))
    invitation = Invitation.parse(fed.invite("north"))
    fed.restart(cert=server)
    create = ssl.create_default_context

    def as_in_python_3_13(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        httpx.get(fed.store.address.url, verify=ssl.create_default_context(cafile=ca))
    with pytest.raises(CoordinatorUnreachable, match="does not vouch for it") as caught:
        fed.home("north").join(invitation, fed.store.path / "ca.crt")
    assert "--ca" not in str(caught.value)
    fed.home("north").join(invitation, ca)
