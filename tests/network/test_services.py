"""A coordinator and a site as services: set up by the environment, and stopped by SIGTERM."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.clinics import patients, write_csv
from support.deployment import wait_until
from support.nginx import free_port
from support.runs import summary

import potluck
from potluck.network.coordinator import app
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.home import MemberHome
from potluck.network.identity import Invitation
from potluck.network.protocol import Invite
from potluck.network.site.agent import SiteAgent
from potluck.network.site.owner import SiteOwner
from potluck.network.site.policy import read_policy


def set_variables(monkeypatch, prefix, **values):
    for name, value in values.items():
        monkeypatch.setenv(f"POTLUCK_{prefix}_{name}", str(value))


def test_the_environment_sets_options_and_the_command_line_wins(cli, monkeypatch):
    served = []
    monkeypatch.setattr(app, "serve", lambda _, settings: served.append(settings))
    set_variables(monkeypatch, "SERVE", PORT=9000, BEHIND_PROXY="true", MAX_RUNS=2, URL="")
    set_variables(monkeypatch, "SERVE", TRUSTED_PROXY="10.0.0.0/8 ::1", WEBHOK="s3cret")
    done = cli("serve")
    assert "POTLUCK_SERVE_WEBHOK is no setting" in done.err
    assert "Did you mean 'POTLUCK_SERVE_WEBHOOK'?" in done.err
    assert "s3cret" not in done.err
    cli("serve", "--port", 9001, "--trusted-proxy=10.1.1.1")
    assert [(s.port, s.trusted_proxies, s.behind_proxy, s.max_runs, s.url) for s in served] == [
        (9000, ["10.0.0.0/8", "::1"], True, 2, None),
        (9001, ["10.1.1.1"], True, 2, None),
    ]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PORT", "tcp://10.0.0.1:80", "POTLUCK_SERVE_PORT"),
        ("LOG_FORMAT", "xml", "POTLUCK_SERVE_LOG_FORMAT"),
        ("MODEL", "'open", "Cannot split POTLUCK_SERVE_MODEL"),
        ("TRUSTED_PROXY", "proxy.example.org", "takes an IP address"),
        ("TRUSTED_PROXY", "10.0.0.1/8", "takes an IP address"),
        ("WEBHOOK", "chat.example.org/s3cret", "should be like https://"),
        ("METRICS_TOKEN_FILE", "absent", "Cannot read the metrics token"),
        ("METRICS_TOKEN_FILE", os.devnull, "at least 16"),
    ],
)
def test_a_wrong_setting_is_refused_before_a_store_is_made(cli, monkeypatch, name, value, message):
    set_variables(monkeypatch, "SERVE", **{name: value})
    done = cli("serve", "--store", "store")
    assert (done.status, message in done.err, "s3cret" in done.err) == (2, True, False)
    assert not os.path.lexists("store")


def test_join_once_does_not_undo_the_owners_later_decisions(cli, fed, monkeypatch):
    started = []
    monkeypatch.setattr(SiteAgent, "run", lambda agent: started.append(agent._machine["threads"]))
    rows, home = write_csv(fed.folder / "my rows.csv", patients("north")), fed.home("north")
    monkeypatch.setenv("POTLUCK_HOME", str(home.path))
    set_variables(monkeypatch, "SITE", INVITATION=fed.invite("north"), THREADS=3, ONCE=1)
    set_variables(monkeypatch, "SITE", DATA=f"'clinic={rows}'", ALLOW="sam 'St Mary'")
    set_variables(monkeypatch, "SITE", URL=f"https://127.0.0.1:{fed.service.port}")
    assert cli("join").status == 0
    assert set(fed.sam.offers()[0].permissions.train) == {"sam", "St Mary"}
    SiteOwner(home).remove("clinic")
    fed.stop()  # a site must start while its coordinator is away
    assert "has already joined" in cli("join").err
    assert cli("site", "start").err == ""
    assert (started, read_policy(home).datasets) == ([3, 3, 3], {})


def test_a_service_that_is_slow_to_stop_is_ended_and_crashes_are_json_too():
    program = """
import os, signal, threading, time, warnings
from potluck.cli import service
service.STOP_SECONDS = 0.1
service.log_as_json()
warnings.warn("two\\nlines")
(thread := threading.Thread(target=lambda: 1 / 0)).start()
thread.join()
with service.stopping_on_sigterm():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    warning, crash, end = map(json.loads, done.stderr.splitlines())
    assert "two\nlines" in warning["message"]
    assert (crash["level"], "ZeroDivisionError" in crash["traceback"]) == ("critical", True)
    assert end["message"].startswith("Stopped without waiting")


@pytest.mark.slow
def test_services_that_are_stopped_mid_run_exit_cleanly_and_go_on(tmp_path, monkeypatch, request):
    store, port = CoordinatorStore(tmp_path / "store", create=True), free_port()
    rows, log = write_csv(tmp_path / "rows.csv", patients("north")), tmp_path / "log"
    monkeypatch.setenv("POTLUCK_STORE", str(store.path))
    monkeypatch.setenv("POTLUCK_HOME", str(tmp_path / "north"))
    set_variables(monkeypatch, "SERVE", URL=f"https://127.0.0.1:{port}", LOG_FORMAT="json")
    set_variables(monkeypatch, "SITE", DATA=f"data={rows}", LOG_FORMAT="json", THREADS=1)

    def start(*command):
        with log.open("ab") as file:
            arguments = [sys.executable, "-m", "potluck", *command]
            process = subprocess.Popen(arguments, stdout=file, stderr=file)
        request.addfinalizer(process.kill)
        return process

    def stop(process):
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0, log.read_text()

    coordinator = start("serve")
    wait_until(lambda: "Serving" in log.read_text(), 0.1)
    set_variables(monkeypatch, "SITE", INVITATION=store.invite(Invite(name="north"), OPERATOR))
    site = start("join", "--once")
    invitation = store.invite(Invite(name="ada", role="submitter"), OPERATOR)
    MemberHome(tmp_path / "ada").join(Invitation.parse(invitation), None)
    wait_until(lambda: "north is connected" in log.read_text(), 0.1)
    SiteOwner(MemberHome()).allow("ada", "data", ["train", "metrics"], standing=True, key=None)
    task = {"kind": "classification", "label": "ill"}
    client = potluck.Client(tmp_path / "ada")
    run = client.submit({"rounds": 10**6, "data": {"dataset": "data"}, "task": task})
    wait_until(lambda: "trained round 3." in log.read_text(), 0.1)
    stop(coordinator)
    stop(site)
    reached = summary(store.run_folder(run) / "out")["rounds_done"]
    assert (store.runs.get(run).state, reached >= 2) == ("running", True)

    coordinator, site = start("serve"), start("join", "--once")
    wait_until(lambda: f"trained round {reached + 3}." in log.read_text(), 0.1)
    stop(site)
    stop(coordinator)
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert {entry["level"] for entry in entries} <= {"info", "warning"}
    assert sum(entry["message"].startswith("Stopped") for entry in entries) == 4
    assert sum(entry["message"].endswith("trained round 1.") for entry in entries) == 1
    assert {entry.get("run") for entry in entries} == {None, run}
