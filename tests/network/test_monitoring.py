"""The coordinator's probes, metrics and proxy settings."""

import shutil
import time
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.federation import until
from support.raw_clients import HandSite, http

from potluck.network.coordinator import auth

TOKEN = "0123456789abcdef0123"


def get(fed, path, name=None, **options):
    return http(fed, name).get(fed.store.address.url + path, **options)


def samples(text):
    return {
        (sample.name.removeprefix("potluck_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_the_probes_tell_a_full_disk_from_a_dead_scheduler(fed, monkeypatch):
    monkeypatch.setattr(auth.Authenticator, "throttle", None)  # no probe may be rate-limited

    def probes():
        return get(fed, "/healthz").status_code, get(fed, "/readyz").status_code

    assert probes() == (200, 200)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096))
        assert probes() == (200, 503)
    assert probes() == (200, 200)
    fed.service.scheduler.note_failed_write()
    assert "Is its disk full?" in get(fed, "/readyz").json()["detail"]
    fed.service.scheduler.stop()
    assert probes() == (503, 503)


def test_metrics_are_for_administrators_and_the_operators_token(federate, tmp_path):
    (file := tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n", encoding="utf-8")
    fed = federate(metrics_token_file=file)
    for name, role in (("ada", "administrator"), ("sam", "submitter"), ("north", "owner")):
        fed.join(name, role)
    callers = (None, "sam", "north", "ada")
    assert [get(fed, "/metrics", name).status_code for name in callers] == [401, 403, 403, 200]

    def with_token(path, token):
        return get(fed, path, headers={"Authorization": f"Bearer {token}".strip()}).status_code

    assert [with_token("/metrics", token) for token in (TOKEN, TOKEN[:-1], "")] == [200, 401, 401]
    assert with_token("/v1/members", TOKEN) == 401
    fed.restart()
    assert [with_token("/metrics", token) for token in (TOKEN, "None", "")] == [401, 401, 401]


def test_the_metrics_follow_a_run_and_name_no_member(fed):
    north = HandSite(fed, "north")
    fed.owner("south")
    fed.join("ada", "administrator")
    run = fed.submit(rounds=3, federation={"sites": ["north"]})
    north.send(job := north.work_until(), north.answer(job))
    until(lambda: fed.status(run).rounds_done == 1)
    get(fed, "/north")
    text = get(fed, "/metrics", "ada").text
    found = samples(text)
    assert found["members", "owner"] == 2
    assert found["sites_online",] == found["ready",] == found["runs", "running"] == 1
    assert (found["run_rounds_done", run], found["run_absent_sites", run]) == (1, 0)
    assert found["http_request_duration_seconds_count", "submit", "200"] == 1
    assert found["http_request_duration_seconds_count", "unknown", "404"] == 1
    days_left = (found["certificate_expiry_timestamp_seconds",] - time.time()) / 86400
    assert days_left == pytest.approx(824, abs=0.1)
    assert "north" not in text
    fed.fall_silent("north")
    until(lambda: samples(get(fed, "/metrics", "ada").text)["run_absent_sites", run] == 1)


@pytest.mark.parametrize(
    ("trusted", "peer", "statuses"),
    [
        ([], "127.0.0.1", [200, 200]),
        ([], "127.0.0.2", [200, 429]),
        (["127.0.0.2/31"], "127.0.0.2", [200, 200]),
        (["127.0.0.2/31"], "127.0.0.1", [200, 429]),
    ],
)
def test_only_a_trusted_proxy_may_name_the_caller(federate, monkeypatch, trusted, peer, statuses):
    monkeypatch.setattr(auth, "ANONYMOUS_RATE", (0.001, 1.5))
    monkeypatch.delenv("FORWARDED_ALLOW_IPS", raising=False)
    fed = federate(behind_proxy=True, url="https://localhost", trusted_proxies=trusted)
    assert fed.service._http.config.timeout_keep_alive > 600
    with httpx.Client(transport=httpx.HTTPTransport(local_address=peer)) as proxy:
        url = f"http://127.0.0.1:{fed.service.port}/v1/hello"
        answers = [proxy.get(url, headers={"X-Forwarded-For": f"192.0.2.{n}"}) for n in (1, 2)]
    assert [answer.status_code for answer in answers] == statuses
