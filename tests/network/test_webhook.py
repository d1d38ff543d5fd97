"""The webhook, against a real receiver on loopback."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.clinics import patients
from support.federation import until
from support.raw_clients import HandSite, order

from potluck.network.coordinator import webhook
from potluck.network.identity import Invitation
from potluck.network.orders import Bundle


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status
        self.server.attempts.append(self.path)
        if status == 200:
            self.server.received.append(body)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)
    monkeypatch.delenv("HTTP_PROXY", raising=False)
    for name in ("CHECK_SECONDS", "LONGEST_PAUSE_SECONDS"):
        monkeypatch.setattr(webhook, name, 0.02)
    monkeypatch.setattr(webhook, "GRACE_SECONDS", 10**6)
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.status, server.received, server.attempts = 200, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/s3cret"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def heard(chat, count):
    until(lambda: len(chat.received) >= count)
    return [(body["event"], body["run"], body["members"]) for body in chat.received]


def test_each_wait_and_end_is_announced_once_even_across_a_restart(federate, chat, monkeypatch):
    fed = federate(webhook=chat.url)
    north, south = (
        HandSite(fed, "north"),
        fed.owner("<!here>", standing=False, rows=patients("south")),
    )
    run = fed.submit()
    until(lambda: len(fed.service.webhook._began) == 2)
    north.job()  # which approves within the grace
    until(lambda: len(fed.service.webhook._began) == 1)
    assert chat.received == []
    monkeypatch.setattr(webhook, "GRACE_SECONDS", 0)
    assert heard(chat, 1) == [("awaits_approval", run, ["<!here>"])]
    assert "by &lt;!here&gt;. " in chat.received[0]["text"]
    assert chat.received[0]["url"] == f"{fed.store.address.url}/runs/{run}"
    until(lambda: run in fed.store.setting("webhook"))
    fed.restart(webhook=chat.url)
    south.approve(run, None)
    fed.wait(run, "running")
    fed.fall_silent("<!here>")
    heard(chat, 2)
    fed.sam.cancel(run)
    assert heard(chat, 3)[1:] == [
        ("awaits_sites", run, ["<!here>"]),
        ("cancelled", run, ["sam", "<!here>", "north"]),
    ]


def test_administrators_are_told_of_code(federate, chat, monkeypatch):
    monkeypatch.setattr(webhook, "GRACE_SECONDS", 0)
    fed = federate(webhook=chat.url)
    fed.owner("north")
    fed.join("ada", "administrator")
    bundle = Bundle(files={"net.py": "Net = None"}, requirements=[])
    edit = {"model": {"name": "net.py:Net", "hidden": None}}
    run = fed.sam.send(order(fed, bundle=bundle, edit=edit))
    assert ("awaits_code_approval", run, ["ada"]) in heard(chat, 2)


def test_a_names_new_holder_is_not_told_of_the_former_holders_runs(federate, chat):
    chat.status = 503
    fed = federate(webhook=chat.url)
    fed.owner("north")
    fed.sam.cancel(run := fed.submit())
    fed.revoke("north")
    fed.home("anew").join(Invitation.parse(fed.invite("north")), None)
    attempts = len(chat.attempts)
    until(lambda: len(chat.attempts) > attempts + 1)
    chat.status = 200
    assert heard(chat, 1) == [("cancelled", run, ["sam"])]


def test_an_outage_loses_nothing_and_a_refusal_blocks_nothing(federate, chat, caplog):
    caplog.set_level(logging.INFO, "potluck")
    fed = federate()
    fed.owner("north")
    fed.sam.cancel(fed.submit())  # before there was a webhook
    chat.status = 503
    fed.restart(webhook=chat.url)
    fed.sam.cancel(delayed := fed.submit())
    until(lambda: len(chat.attempts) > 2 and fed.service.webhook.is_failing)
    fed.stop()
    fed.service.webhook.join()
    chat.status = 200
    fed.serve(webhook=chat.url)
    heard(chat, 1)
    chat.status = 307
    fed.sam.cancel(refused := fed.submit())
    until(lambda: f"refused 'cancelled' of run {refused} with HTTP 307" in caplog.text)
    chat.status = 200
    fed.sam.cancel(last := fed.submit())
    assert [run for _, run, _ in heard(chat, 2)] == [delayed, last]
    assert set(chat.attempts) == {"/hooks/s3cret"}
    assert caplog.text.count("The webhook is unavailable") == 1
    assert "s3cret" not in caplog.text
