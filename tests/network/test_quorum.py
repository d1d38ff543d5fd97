"""A quorum does without one bad site, whatever its fault, and the result says who and why."""

import errno

import pytest
from support.clinics import patients
from support.federation import until
from support.raw_clients import HandSite
from support.runs import model_bytes, records, summary

from potluck.core.errors import InputError, RunError
from potluck.core.sampling import draw_cohort
from potluck.network import transfer
from potluck.network.connection import CoordinatorUnreachable
from potluck.network.site import agent
from potluck.network.site.attempts import UnfinishedAttempts
from potluck.network.site.outbox import ReplyOutbox
from potluck.network.site.session import RunSession

QUORUM = {"quorum": 2}


def without(column):
    return [{key: cell for key, cell in row.items() if key != column} for row in patients("north")]


def changed(**cells):
    rows = patients("north")
    return [row | cells for row in rows[:3]] + rows[3:]


def start(fed, north=None):
    fed.site("north", rows=north), fed.site("south"), fed.site("west")


def result(fed, run):
    fed.wait(run)
    return summary(fed.pull(run))


def alter_north(monkeypatch, step, alter, rounds=None):
    """Have `alter` change north's replies to a step, in these rounds or in all."""
    answer = RunSession.answer

    def altered(self, job, *arguments):
        reply = answer(self, job, *arguments)
        if (self._site, job.step) == ("north", step) and job.round in (rounds or [job.round]):
            alter(reply["fields"])
        return reply

    monkeypatch.setattr(RunSession, "answer", altered)


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("rows", "secure", "reason"),
    [
        slow(without("dose"), False, "has no column 'dose'", id="column"),
        pytest.param(changed(dose=1e90), False, "'columns.dose.sum' is absurd", id="absurd"),
        slow(without("dose"), True, "has no column 'dose'", id="column, secure"),
        slow(without("ill"), False, "has no column 'ill'", id="label"),
        slow(changed(dose=1e200), False, "cannot use its data", id="failure"),
    ],
)
def test_a_site_with_bad_data_is_left_out_as_if_it_had_not_been_asked(fed, rows, secure, reason):
    start(fed, rows)
    settings = {"rounds": 2, "aggregation": {"secure": secure}}
    run = fed.submit(federation=QUORUM, **settings)
    found = result(fed, run)
    assert list(found["sites"]) == ["south", "west"]  # nor has it joined late
    assert reason in found["left_out"]["north"]
    assert any(text.startswith("Site 'north' was left out") for text in found["warnings"])
    assert not any(text.startswith(("Site 'south'", "Site 'west'")) for text in found["warnings"])
    assert fed.doing(run, "north").startswith("took no part. ")
    assert reason in fed.doing(run, "north")

    fed.wait(two := fed.submit(federation=QUORUM | {"sites": ["south", "west"]}, **settings))
    assert model_bytes(fed.pull(run)) == model_bytes(fed.pull(two))


def test_submit_refuses_bad_columns_unless_the_quorum_can_spare_them(fed, caplog):
    fed.owner("north", rows=without("dose")), fed.owner("south"), fed.owner("west")
    for federation in ({}, {"quorum": 3}, QUORUM | {"checks_only": True}):
        with pytest.raises(InputError, match="'north' has no column 'dose'"):
            fed.submit(federation=federation)
    with pytest.raises(InputError, match="no column 'il'"):
        fed.submit(federation=QUORUM, task={"label": "il"})
    fed.submit(federation=QUORUM)
    assert "will do without site 'north'" in caplog.text


@pytest.mark.parametrize(
    ("step", "alter", "reason"),
    [
        slow("checks.compare", lambda f: f.update(refusals=["No."]), "'north': No", id="check"),
        slow("task.count_labels", lambda f: f.update(forms={"lists": 1}), "lists", id="unnamed"),
    ],
)
def test_a_fault_that_only_set_up_shows_is_traced_to_its_site(
    fed, monkeypatch, step, alter, reason
):
    alter_north(monkeypatch, step, alter)
    start(fed)
    assert reason in result(fed, fed.submit(rounds=2, federation=QUORUM))["left_out"]["north"]
    assert reason in fed.wait(fed.submit(federation={"quorum": 3}), "failed").detail


@pytest.mark.slow
def test_no_site_is_blamed_for_a_fault_of_the_recipe(fed):
    start(fed)
    status = fed.wait(fed.submit(federation={"quorum": 1}, task={"positive": "maybe"}), "failed")
    assert ("maybe" in status.detail, "left out" in str(status.warnings)) == (True, False)


@pytest.mark.slow
def test_a_sound_site_is_not_blamed_when_too_many_others_fail(fed):
    bad = changed(dose=1e200)
    fed.site("north", rows=bad), fed.site("south", rows=bad), fed.site("west")
    status = fed.wait(fed.submit(federation=QUORUM), "failed")
    assert ("cannot use its data" in status.detail, "'west'" in str(status.warnings)) == (
        True,
        False,
    )


@pytest.mark.slow
def test_without_a_quorum_the_site_with_an_absurd_statistic_is_named(fed):
    start(fed, changed(dose=1e90))
    warnings = fed.wait(fed.submit(rounds=1)).warnings
    assert any(text.startswith("Site 'north'") and "is absurd" in text for text in warnings)


@pytest.mark.slow
def test_an_absurd_update_is_left_out_of_its_round_and_that_outlasts_a_restart(fed, monkeypatch):
    def inflate(fields):
        fields["delta"] = fields["delta"].map(lambda tensor: tensor * 1e20)

    alter_north(monkeypatch, "strategy.train", inflate, rounds=[2])
    fed.site("north"), fed.site("south")
    west = HandSite(fed, "west")
    run = fed.submit(federation=QUORUM)
    while (job := west.work_until()).round < 3:
        west.send(job, west.answer(job))
    fed.restart()
    fed.start("west")
    found = result(fed, run)
    north = found["sites"]["north"]
    assert north["rounds_trained"] == 2
    assert (north["missed"]["rounds"], north["missed"]["last_round"]) == (1, 2)
    assert "'delta' is absurd" in north["missed"]["reason"]
    assert "missed" not in found["sites"]["south"]
    assert found["metrics"]["loss"] < 1
    assert fed.doing(run, "north").startswith("trained in 2 of 3 rounds. Its reply was refused")


def test_a_round_does_not_wait_for_a_full_disk_and_the_site_returns(fed, monkeypatch):
    keep, is_full = ReplyOutbox.keep, [True]

    def no_room(self, job, reply):
        if "north" in self._folder.parts and job.round and is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        return keep(self, job, reply)

    monkeypatch.setattr(ReplyOutbox, "keep", no_room)
    monkeypatch.setattr(agent, "LONGEST_PAUSE_SECONDS", 0.2)
    start(fed)
    north = result(fed, fed.submit(rounds=2, federation=QUORUM))["sites"]["north"]
    assert north["not_trained"] == "it cannot write: No space left on device"

    run = fed.submit(rounds=1)
    until(lambda: fed.status(run).held_up_by == ["north"] and "No space" in fed.doing(run, "north"))
    is_full.clear()
    assert result(fed, run)["sites"]["north"]["rounds_trained"] == 1


@pytest.mark.slow
def test_a_round_does_not_wait_for_a_site_whose_uploads_never_arrive(fed, monkeypatch):
    upload = transfer.upload

    def blocked(connection, route, blob, path, new):
        if "north" in path.parts and blob.size > 10_000:
            raise CoordinatorUnreachable("A proxy refuses large requests.")
        upload(connection, route, blob, path, new)

    monkeypatch.setattr(transfer, "upload", blocked)
    start(fed)
    run = fed.submit(rounds=1, federation=QUORUM, model={"hidden": [1000]})
    assert "its transfers fail" in result(fed, run)["sites"]["north"]["not_trained"]


def test_attempts_are_counted_across_processes(tmp_path):
    assert [UnfinishedAttempts(tmp_path).begin() for _ in range(5)] == [False] * 3 + [True] * 2
    UnfinishedAttempts(tmp_path).clear()
    assert not UnfinishedAttempts(tmp_path).begin()


@pytest.mark.slow
def test_a_drawn_site_that_fails_is_replaced_by_another(fed, monkeypatch):
    def fail(fields):
        raise RunError("Its GPU fell off the bus.")

    alter_north(monkeypatch, "strategy.train", fail)
    start(fed)
    run = fed.submit(rounds=4, federation=QUORUM, strategy={"sites_per_round": 2})
    north = result(fed, run)["sites"]["north"]
    drawn = sum(0 in draw_cohort(0, round, 3, 2) for round in range(1, 5))
    assert north["missed"]["rounds"] == drawn > 0
    assert north["not_trained"] == "its GPU fell off the bus"
    trained = [line["site"] for line in records(fed.pull(run), split="train") if line["site"]]
    assert sorted(trained) == ["south"] * 4 + ["west"] * 4


def test_status_names_a_site_that_is_busy_with_another_run(fed):
    north = HandSite(fed, "north")
    first = fed.submit()
    north.work_until()
    second = fed.submit()
    north.owner.policy_sync.sync()
    until(lambda: fed.doing(second, "north").startswith("busy with another run"))
    assert fed.doing(first, "north").startswith("working on round 1")
    fed.sam.cancel(first)
    until(lambda: fed.doing(second, "north").startswith("working on round 0"))
