"""A run that is cancelled, or that a site leaves, in the middle of a step."""

import threading

import pytest
from support.federation import until
from support.raw_clients import HandSite
from support.runs import model_bytes, summary

from potluck.engine.results.run_folder import RunFolder
from potluck.network.site import reporter
from potluck.network.site.policy import edit_policy
from potluck.network.site.reporter import JobReporter
from potluck.network.site.session import RunSession
from potluck.network.site.storage import read_sent


@pytest.fixture
def stuck(monkeypatch):
    """It is set once a site is between two batches of round 2, where it stays until it is told."""
    check, is_stuck = JobReporter.check, threading.Event()

    def between_batches(self):
        if (self._job.step, self._job.round) == ("strategy.train", 2):
            is_stuck.set()
            until(lambda: check(self))

    monkeypatch.setattr(JobReporter, "check", between_batches)
    monkeypatch.setattr(reporter, "JOB_CHECK_SECONDS", 0.05)
    return is_stuck


def trained(fed, run):
    """The rounds whose training north has sent."""
    sent = read_sent(fed.home("north"))
    return [e["round"] for e in sent if (e.get("run"), e.get("step")) == (run, "strategy.train")]


@pytest.mark.parametrize("secure", [False, True])
def test_cancelling_ends_the_step_and_leaves_the_model_of_the_round_before(fed, stuck, secure):
    fed.site("north"), fed.site("south")
    run = fed.submit(aggregation={"secure": secure})
    until(stuck.is_set)
    journal = fed.store.run_folder(run) / "journal"
    assert journal.exists() == secure
    assert fed.sam.cancel(run).rounds_done == 1
    fed.wait(short := fed.submit(rounds=1, aggregation={"secure": secure}))

    pulled = fed.pull(run)
    assert (summary(pulled)["status"], trained(fed, run)) == ("cancelled", [1])
    assert model_bytes(pulled) == model_bytes(fed.pull(short))
    assert not journal.exists()
    left = {path.name for path in (fed.home("north").path / "runs" / run).iterdir()}
    assert left.isdisjoint({"inbox", "outbox", "states", "secrets", "error.log"})


def test_a_run_that_is_cancelled_after_a_crash_still_leaves_its_model(fed):
    north = HandSite(fed, "north")
    north.work_to_the_end(short := fed.submit(rounds=1))
    run = fed.submit()
    while (job := north.work_until()).round < 2:
        north.send(job, north.answer(job))
    with pytest.MonkeyPatch.context() as killed:
        for last_act in ("write_summary", "write_models"):
            killed.setattr(RunFolder, last_act, lambda *arguments: None)
        fed.stop()
    fed.store.runs.note_rounds(run, 0)
    fed.store.runs.move(run, "cancelled", "sam", ("running",))
    fed.serve(keep_days=0)  # so its checkpoints go as soon as they may

    assert fed.wait(run, "cancelled").rounds_done == 1
    pulled = fed.pull(run)
    assert summary(pulled)["rounds_done"] == 1
    assert model_bytes(pulled) == model_bytes(fed.pull(short))


def test_revoking_ends_the_step_and_the_site(fed, stuck):
    fed.site("north")
    run = fed.submit()
    until(stuck.is_set)
    fed.revoke("north")
    assert str(until(lambda: fed.ends.get("north"))) == "north was revoked."
    assert not (fed.home("north").path / "runs" / run / "error.log").exists()


def test_a_finished_step_stays_at_a_site_whose_owner_has_withdrawn(fed, monkeypatch):
    """The coordinator has not heard of it, and would take the reply."""
    answer, rounds = RunSession.answer, []

    def withdraw_meanwhile(self, job, *arguments):
        if job.step == "strategy.train":
            rounds.append(job.round)
            with edit_policy(north.home) as policy:
                policy.decisions[job.run] = job.round != 2
        return answer(self, job, *arguments)

    monkeypatch.setattr(RunSession, "answer", withdraw_meanwhile)
    north = fed.site("north")
    run = fed.submit()
    until(lambda: "declined" in fed.doing(run, "north"))
    assert trained(fed, run) == [1]
    north.approve(run, None)
    fed.wait(run)
    assert trained(fed, run) == rounds == [1, 2, 3]


def test_a_step_of_endless_batches_can_be_cancelled(fed, monkeypatch):
    monkeypatch.setattr(reporter, "JOB_CHECK_SECONDS", 0.05)
    check, is_training = JobReporter.check, threading.Event()

    def note_training(self):
        if self._job.step == "strategy.train":
            is_training.set()
        check(self)

    monkeypatch.setattr(JobReporter, "check", note_training)
    fed.site("north")
    run = fed.submit(local={"steps": 10**9})
    until(is_training.is_set)
    fed.sam.cancel(run)
    fed.wait(fed.submit(rounds=1))
    assert trained(fed, run) == []
