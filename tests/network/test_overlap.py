"""The coordinator adds replies while others arrive, and syncs a round while it saves the next."""

import errno
import threading
from functools import partial

import pytest
from support.clinics import SIZES, patients
from support.deployment import wait_until
from support.dying import POINTS, SITE_POINTS, Dying
from support.federation import until
from support.raw_clients import HandSite
from support.runs import model_bytes, records

import potluck
from potluck.core import disk
from potluck.network import transfer
from potluck.network.coordinator import runner
from potluck.network.coordinator.validation import ValidatedReply
from potluck.network.site.storage import read_sent, run_folder


@pytest.fixture
def added(monkeypatch):
    """The sites whose updates have been read to be added, in that order."""
    read, sites = ValidatedReply.read, []

    def noting(reply, site):
        part = read(reply, site)
        if "delta" in part.fields:
            sites.append(site)
        return part

    monkeypatch.setattr(ValidatedReply, "read", noting)
    return sites


def updates_by_hand(sites):
    """Answer truly up to the first training job. Return a function that sends each one's update."""
    for site in sites.values():
        site.owner.policy_sync.sync()
    while True:
        jobs = {name: until(site.job) for name, site in sites.items()}
        send = {n: partial(s.send, jobs[n], s.answer(jobs[n])) for n, s in sites.items()}
        if jobs["north"].step == "strategy.train":
            return send
        for one in send.values():
            one().raise_for_status()


def finish(fed, run, sites):
    def turn():
        for site in sites:
            if job := site.job():
                site.send(job, site.answer(job))
        return fed.store.runs.get(run).ended

    until(turn)
    fed.wait(run)
    return fed.pull(run)


def last_round_sent(home, run):
    return max(entry.get("round", 0) for entry in read_sent(home) if entry.get("run") == run)


def test_replies_are_added_early_and_in_the_order_of_the_sites(fed, added, clinics, tmp_path):
    sites = {name: HandSite(fed, name) for name in SIZES}
    run = fed.submit(rounds=1)
    send = updates_by_hand(sites)
    send["west"](), send["north"]()
    until(lambda: added)
    assert added == ["north"]
    send["south"]()
    pulled = finish(fed, run, sites.values())
    assert added == ["north", "south", "west"]
    potluck.run(clinics, out=tmp_path / "simulated", workers=1, rounds=1)
    assert model_bytes(pulled) == model_bytes(tmp_path / "simulated")


@pytest.mark.parametrize("rule", ["mean", "median"])
def test_a_site_that_is_revoked_after_its_update_was_added_leaves_no_trace(fed, added, rule):
    rows = {name: patients(name) for name in SIZES} | {"yonder": patients("north")[:30]}
    sites = {name: HandSite(fed, name, rows=own) for name, own in rows.items()}
    north, *others = sites
    settings = {"rounds": 1, "federation": {"quorum": 3}, "aggregation": {"rule": rule}}

    without = fed.submit(**settings)
    send, job = updates_by_hand(sites), sites[north].job()
    sites[north].http.put(f"/jobs/{job.id}/failure", json={"reason": "No."}).raise_for_status()
    for name in others:
        send[name]()
    expected = model_bytes(finish(fed, without, sites.values()))

    added.clear()
    run = fed.submit(**settings)
    send = updates_by_hand(sites)
    send[north]()
    until(lambda: added == [north])
    fed.revoke(north)
    for name in others:
        send[name]()
    assert model_bytes(finish(fed, run, [sites[name] for name in others])) == expected


def test_an_absent_site_that_comes_back_takes_its_place_in_the_sum(fed, added, clinics, tmp_path):
    sites = {name: HandSite(fed, name) for name in SIZES}
    run = fed.submit(rounds=1, federation={"quorum": 2})
    send = updates_by_hand(sites)
    fed.fall_silent("north")
    send["south"]()
    until(lambda: added == ["south"])
    send["north"](), send["west"]()
    pulled = finish(fed, run, sites.values())
    assert added[-3:] == ["north", "south", "west"]
    potluck.run(clinics, out=tmp_path / "simulated", workers=1, rounds=1)
    assert model_bytes(pulled) == model_bytes(tmp_path / "simulated")


def test_a_round_that_cannot_be_synced_is_shown_to_nobody_and_is_run_again(fed, monkeypatch):
    sync, is_full = disk.sync, threading.Event()

    def unless_full(path):
        if is_full.is_set() and "round-2" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    monkeypatch.setattr(disk, "sync", unless_full)
    monkeypatch.setattr(runner, "PAUSE_SECONDS", 0.05)
    fed.site("north")
    settings = {"evaluate": {"rounds": [3]}}
    fed.wait(calm := fed.submit(**settings))
    is_full.set()
    run = fed.submit(**settings)
    until(lambda: getattr(fed.service.scheduler.runners.get(run), "paused", False))
    assert fed.status(run).rounds_done == 1
    assert last_round_sent(fed.home("north"), run) == 2
    is_full.clear()
    fed.wait(run)
    assert model_bytes(fed.pull(run)) == model_bytes(fed.pull(calm))


def test_a_site_fetches_weights_once_and_deletes_them_after_training(fed, monkeypatch):
    download, upload, fetched, large_files = transfer.download, transfer.upload, [], {}

    def noting_download(connection, route, blob, path):
        fetched.append(blob.size)
        download(connection, route, blob, path)

    def noting_upload(*arguments):
        last = read_sent(fed.home("north"))[-1]
        inbox = run_folder(fed.home("north"), last["run"]) / "inbox"
        kept = [path.stat().st_size for path in inbox.iterdir()]
        large_files[last["round"], last["step"]] = [
            sum(size > 4 * 600 * 600 for size in sizes) for sizes in (fetched, kept)
        ]
        upload(*arguments)

    monkeypatch.setattr(transfer, "download", noting_download)
    monkeypatch.setattr(transfer, "upload", noting_upload)
    fed.site("north")
    fed.wait(fed.submit(rounds=2, evaluate={"every": 1}, model={"hidden": [600, 600]}))
    assert large_files[1, "evaluation.measure"] == [2, 1]  # fetched so far, and kept
    assert large_files[2, "strategy.train"] == [2, 0]
    assert large_files[2, "evaluation.measure"] == [3, 1]


@pytest.mark.slow
def test_kills_between_the_overlapped_steps_change_no_bit(clinics, tmp_path):
    settings = {"rounds": 6, "data": {"dataset": "data"}, "strategy": {"name": "scaffold"}}
    with Dying(tmp_path) as deployment:
        owners = [deployment.add_site(site, clinics.with_name(f"{site}.csv")) for site in SIZES]
        client = deployment.submitter()
        run = client.submit(clinics, **settings)
        for round, (point, committed) in enumerate(zip(POINTS, (0, 1, 2, 4), strict=True), 1):
            wait_until(lambda: deployment.processes["coordinator"].poll() is not None)
            assert (tmp_path / point).exists()
            assert deployment.rounds_done(run) == committed
            assert max(last_round_sent(owner.home, run) for owner in owners) == round
            deployment.start("coordinator")
        for point in SITE_POINTS:
            wait_until(lambda: deployment.processes["south"].poll() is not None)
            assert (tmp_path / point).exists()
            deployment.start("south")
        client.wait(run, timeout=600)
        pulled = client.pull(run, tmp_path / "pulled")
    potluck.run(clinics, out=tmp_path / "simulated", workers=1, **settings)
    assert model_bytes(pulled) == model_bytes(tmp_path / "simulated")
    assert records(pulled) == records(tmp_path / "simulated")
