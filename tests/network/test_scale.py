"""One site's requests cost the same however many other sites there are."""

import errno
import logging
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.federation import PATIENCE_SECONDS, until
from support.raw_clients import http, order

from potluck.network.coordinator import auth, open_files
from potluck.network.coordinator.jobs import JobQueue, JobSlot
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.protocol import Invite, Offer, Permissions, Verdict
from potluck.network.site import agent as site_agent
from potluck.network.site.agent import SiteAgent

DATASET = {"name": "clinic", "parts": {"train": {"ill": "number"}}}


def add_sites(fed, count):
    """Enrol sites that offer the clinic's data, and that never connect."""
    names = [f"site-{number}" for number in range(count)]
    for number, name in enumerate(names):
        fed.store.members.enrol(
            fed.store.members.invite(Invite(name=name), OPERATOR), f"{number:043}"
        )
        fed.store.datasets.publish(
            Offer(**DATASET, site=name, permissions=Permissions(train=["*"]))
        )
    return names


def test_a_sites_requests_read_no_other_sites_rows(fed, monkeypatch):
    north = fed.owner("north", standing=False)
    run = fed.sam.send(order(fed, sites=["north", *add_sites(fed, 50)]))
    client, sizes = http(fed, "north"), []

    def counting(read, *query):
        found = read(*query)
        if threading.current_thread() is not fed.service.scheduler:
            sizes.append(len(found))
        return found

    for name in ("rows", "many_rows"):
        read = getattr(fed.store.database, name)
        monkeypatch.setattr(fed.store.database, name, partial(counting, read))
    client.get("/work").raise_for_status()
    client.get(f"/runs/{run}/order").raise_for_status()
    client.put(f"/runs/{run}/verdict", json={"state": "approved"}).raise_for_status()
    client.post("/datasets", json=DATASET).raise_for_status()
    assert [o["site"] for o in client.get("/datasets?site=north").json()] == ["north"]
    north.policy_sync.withdraw_strays()
    north.allow("sam", "clinic", ["train"], standing=False, key=None)
    assert max(sizes) == 1
    assert [len(client.get("/runs", params={"prefix": p}).json()) for p in (run[:3], "x")] == [1, 0]
    assert len(client.get("/datasets").json()) == 51


def test_status_makes_no_query_for_each_working_site_and_can_leave_sites_out(fed, monkeypatch):
    fed.owner("north")
    run = fed.sam.send(order(fed, sites=(names := add_sites(fed, 40))))
    for name in names:
        fed.service.scheduler.jobs.record_contact(name)
        fed.store.runs.decide(run, name, Verdict(state="approved"))
    until(lambda: all(site.doing.startswith("working") for site in fed.status(run).sites))
    queries, read = [], fed.store.database.rows

    def counting(*query):
        if "worker" in threading.current_thread().name:
            queries.append(query)
        return read(*query)

    monkeypatch.setattr(fed.store.database, "rows", counting)
    whole = fed.status(run)
    assert len(whole.sites) == 40 and 0 < len(queries) < 20
    (brief,) = http(fed, "sam").get("/runs?sites=false").json()
    assert brief == whole.model_dump(mode="json") | {"sites": []}


def test_full_collections_come_by_the_clock_and_still_free_old_cycles():
    script = """
import gc, time, weakref
from potluck.network.coordinator import garbage
class Cycle: pass
may_wake, sleep = garbage.threading.Event(), time.sleep
time.sleep = lambda _: may_wake.wait()
garbage.pace_full_collections()
old = Cycle()
old.itself, watched = old, weakref.ref(old)
gc.collect(1)
del old
crowd = [[] for _ in range(500_000)]
assert watched() is not None
may_wake.set()
while watched():
    sleep(0.01)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE_SECONDS)


def test_a_change_is_news_only_for_the_sites_that_it_concerns(fed):
    owners = {name: fed.owner(name, standing=False) for name in ("north", "south", "west")}
    scheduler = fed.service.scheduler

    def told_of(change):
        def cursors():
            until(lambda: scheduler._last_announced == fed.store.audit.last())
            return {name: scheduler.jobs.cursor(name) for name in owners}

        before = cursors()
        change()
        return {name for name, cursor in cursors().items() if cursor != before[name]}

    assert told_of(lambda: fed.sam) == set()
    assert told_of(lambda: fed.submit(federation={"sites": ["north", "south"]})) == {
        "north",
        "south",
    }
    (run,) = fed.store.runs.all()
    assert told_of(lambda: owners["north"].approve(run.id, None)) == {"north"}
    assert told_of(lambda: fed.sam.cancel(run.id)) == {"north", "south"}
    assert told_of(lambda: owners["west"].remove("clinic")) == {"west"}
    assert told_of(lambda: fed.store.audit.record(OPERATOR, "something new")) == set(owners)


@pytest.mark.parametrize(("sites", "most"), [(8, 8), (2000, 60)])
def test_a_run_is_woken_for_few_of_many_replies_but_always_for_the_last(sites, most, monkeypatch):
    jobs, woken_after, replied = JobQueue(), [], []
    monkeypatch.setattr(jobs.changed, "notify_all", lambda: woken_after.append(len(replied)))
    job = SimpleNamespace(id="job", run="run")
    for _ in range(2):  # the counts of one call do not reach the next
        slots = {str(number): JobSlot(job, {}, Path(), 0, None) for number in range(sites)}
        woken_after.clear()
        replied.clear()
        with jobs.offering(slots):
            for site, slot in slots.items():
                with jobs.recording_outcome(site, slot):
                    slot.reply = object()
                    replied.append(site)
        assert len(woken_after) <= most
        assert woken_after[-8:] == list(range(sites - 7, sites + 1))


def test_status_does_not_wait_behind_sites_requests(fed, monkeypatch):
    fed.owner("north", standing=False)
    run, client = fed.submit(), http(fed, "north")
    released, begun = threading.Event(), []
    monkeypatch.setattr(fed.store.runs, "decide", lambda *_: (begun.append(1), released.wait()))
    turns = fed.service._http.config.app.state.turns
    with ThreadPoolExecutor(45) as pool:  # more than the server has threads
        try:
            sent = [pool.submit(client.put, f"/runs/{run}/verdict", json={}) for _ in range(45)]
            until(lambda: len(begun) + len(turns._waiters or ()) == 45)
            assert len(begun) == auth.QUEUED_AT_ONCE
            assert fed.status(run).state == "waiting"
        finally:
            released.set()
    assert {answer.result().status_code for answer in sent} == {200}


def test_a_read_does_not_wait_for_a_write_and_sees_only_what_is_committed(tmp_path):
    store, text = CoordinatorStore(tmp_path, create=True), 'a\0"é\n'
    store.save_setting("motto", "old")
    with ThreadPoolExecutor() as pool, store.database.transaction():
        store.save_setting("motto", text)
        assert pool.submit(store.setting, "motto").result(PATIENCE_SECONDS) == "old"
        assert store.setting("motto") == text
    assert store.database.many_rows("value", "settings WHERE key = ?", "motto") == [[text]]


def test_a_large_federation_asks_for_fewer_heartbeats_and_waits_longer(fed, monkeypatch):
    monkeypatch.setattr("potluck.network.coordinator.jobs.OFFLINE_SECONDS", 15)
    agent, jobs = SiteAgent(fed.join("north"), "cpu"), fed.service.scheduler.jobs
    pauses, online = [], []
    monkeypatch.setattr(jobs, "seconds_since_contact", lambda _: 25)
    monkeypatch.setattr(site_agent, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(
        agent._heartbeat_due, "wait", lambda s: (pauses.append(s), agent._ended.set())
    )
    for others in (0, 999, 5000):
        for number in range(others):
            jobs.record_contact(str(number))
        agent._ended.clear()
        agent._send_heartbeats()
        online.append(jobs.is_online("north"))
    assert (pauses, online) == ([5, 10, 20], [False, False, True])


def test_the_limit_of_open_files_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (500, before[1]))
        raised = open_files.raise_file_limit()
        assert raised == resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 500
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_limit_that_cannot_be_raised_is_explained(federate, monkeypatch, caplog):
    monkeypatch.setattr(open_files, "raise_file_limit", lambda: 265)
    caplog.set_level(logging.WARNING)
    fed = federate()
    add_sites(fed, 4)
    until(lambda: "may open 265 files, which is enough for 3 sites. It has 4." in caplog.text)

    def fail(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    fed.join("north")
    monkeypatch.setattr(fed.store.datasets, "available", fail)
    answer = http(fed, "north").get("/datasets")
    assert (answer.status_code, "LimitNOFILE" in answer.text) == (503, True)
