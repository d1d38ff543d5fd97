"""Backups of a running coordinator, and what becomes of runs and decisions after a restore."""

import itertools
import random
import shutil
import sqlite3
import threading
import time
import zipfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest
from support.clinics import SIZES
from support.federation import PATIENCE_SECONDS, until
from support.runs import model_bytes, summary

import potluck
from potluck.core.errors import InputError
from potluck.core.strategy import State
from potluck.core.weights import Weights
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.journal import JOURNAL, read_journal
from potluck.network.coordinator import jobs
from potluck.network.coordinator.backup import write_backup
from potluck.network.coordinator.restore import restore_store
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.webhook import PROGRESS_SETTING
from potluck.network.identity import Invitation, key_fingerprint
from potluck.network.key_replacement import replace_key
from potluck.network.protocol import ENDED_STATES
from potluck.network.site.privacy_budget import open_ledger
from potluck.network.site.session import RunSession
from potluck.network.site.storage import read_sent
from potluck.protections.privacy import site_level
from potluck.protections.secure_aggregation import encoding
from potluck.protections.secure_aggregation.journal import message_digest
from potluck.protections.secure_aggregation.summation import SecureSummation

ROUNDS = 4
SECURE = {"aggregation": {"secure": True}}
RECIPES = {
    "fedavg": {},
    "scaffold": {"strategy": {"name": "scaffold"}},
    "secure": SECURE,
    "record privacy": {"privacy": {"epsilon": 8}},
    "site privacy": {"privacy": {"epsilon": 8, "unit": "site"}},
    "secure site privacy": {"privacy": {"epsilon": 8, "unit": "site"}} | SECURE,
}
RELEASED = Path(__file__).with_name("fixtures") / "format-1" / "store"


class Gate:
    """Holds the sites back before the first job for which `closes(job)` is true, until opened."""

    def __init__(self, monkeypatch, closes):
        self.reached, self.opened = threading.Event(), threading.Event()
        answer = RunSession.answer

        def held(session, job, *arguments):
            if not self.opened.is_set() and (self.reached.is_set() or closes(job)):
                self.reached.set()
                self.opened.wait(PATIENCE_SECONDS)
            return answer(session, job, *arguments)

        monkeypatch.setattr(RunSession, "answer", held)

    def wait(self):
        assert self.reached.wait(PATIENCE_SECONDS)


def back_up(fed):
    write_backup(fed.store.path, file := fed.folder / "backup.zip")
    return file


def restore(fed, backup, disk_is_lost=True, gates=()):
    fed.stop()
    fed.store.database.close()
    for gate in gates:
        gate.opened.set()
    if disk_is_lost:
        shutil.rmtree(fed.store.path)
    outcome = restore_store(backup, fed.store.path, replace=not disk_is_lost)
    fed.serve()
    return outcome


def has_ended_at(fed, site, run):
    return (fed.home(site).path / "runs" / run / "ended").exists()


def ending(fed, run):
    until(lambda: fed.store.runs.get(run).ended)
    return until(lambda: (status := fed.status(run)).state in ENDED_STATES and status)


def charged_rounds(fed, site, run, unit):
    """How many rounds the site's ledger has, where a round has one step for each batch of 8."""
    steps = sum(s.steps for s in open_ledger(fed.home(site), "clinic", unit).of_run("clinic", run))
    return steps if unit == "site" else steps / -(-SIZES[site] * 4 // 5 // 8)


CASES = [
    pytest.param(name, seed, marks=[] if (name, seed) == ("fedavg", 0) else pytest.mark.slow)
    for name in RECIPES
    for seed in {"secure": [0], "secure site privacy": [1]}.get(name, [0, 1])  # they take longest
]


@pytest.mark.parametrize(("name", "seed"), CASES)
def test_a_backup_at_a_random_moment(fed, clinics, monkeypatch, tmp_path, name, seed):
    """The run goes on while it is backed up. Under an even seed, it finishes before the restore."""
    rng, settings = random.Random(f"{name} {seed}"), RECIPES[name] | {"rounds": ROUNDS}
    first = rng.randrange(ROUNDS + 1)
    jobs_into_round, last = rng.randrange(3), rng.randint(first, ROUNDS)
    finishes, jobs, is_due = seed % 2 == 0, itertools.count(), threading.Event()

    def closes(job):
        if job.round >= first and next(jobs) >= jobs_into_round:
            is_due.set()
        return not finishes and is_due.is_set() and job.round >= last

    gate, sums = Gate(monkeypatch, closes), _record_training_sums(monkeypatch)
    for site in SIZES:
        fed.site(site)
    run = fed.submit(**settings)
    assert is_due.wait(PATIENCE_SECONDS)
    backup = back_up(fed)
    until(lambda: all(has_ended_at(fed, s, run) for s in SIZES) or gate.reached.is_set())
    restore(fed, backup, disk_is_lost=rng.random() < 0.5, gates=[gate])
    status = ending(fed, run)

    if name in ("fedavg", "secure"):
        assert status.state == "done", status.detail
    if status.state != "done":
        assert "backup" in status.detail
        assert "submit the recipe again" in status.detail
        assert "Error" not in status.detail
    elif "privacy" not in name:
        potluck.run(clinics, out=tmp_path / "undisturbed", workers=1, device="cpu", **settings)
        assert model_bytes(fed.pull(run)) == model_bytes(tmp_path / "undisturbed")
    if "privacy" in name:
        unit = settings["privacy"].get("unit", "record")
        for site in SIZES:
            assert open_ledger(fed.home(site), "clinic", unit).total("clinic") <= 8
            sent = [e for e in read_sent(fed.home(site)) if e.get("step") == "strategy.train"]
            releases = len({entry["digest"] for entry in sent})
            assert charged_rounds(fed, site, run, unit) >= min(releases, ROUNDS)
    assert all(len(totals) == 1 for totals in sums.values())


def _record_training_sums(monkeypatch):
    """The different totals that the coordinator has unmasked, by round."""
    sums, run = defaultdict(set), SecureSummation.run

    def recording(summation):
        total = run(summation)
        if summation._trains:
            sums[summation._call.round].add(message_digest(total.fields))
        return total

    monkeypatch.setattr(SecureSummation, "run", recording)
    return sums


def go_back(fed, monkeypatch, backed_up_at, lost_at, **settings):
    """Back a run up before one job, and restore it before a later one. Each is (round, number)."""
    gates = [
        Gate(monkeypatch, lambda job, at=at: (job.round, job.number) >= at)
        for at in (backed_up_at, lost_at)
    ]
    for site in ("north", "south"):
        fed.site(site)
    run = fed.submit(rounds=ROUNDS, **settings)
    gates[0].wait()
    backup = back_up(fed)
    gates[0].opened.set()
    gates[1].wait()
    return run, backup, gates


@pytest.mark.slow
def test_a_site_that_has_lost_its_state_says_so(fed, monkeypatch):
    run, backup, gates = go_back(fed, monkeypatch, (2, 1), (4, 1), **RECIPES["scaffold"])
    restore(fed, backup, gates=gates)
    detail = fed.wait(run, "failed").detail
    assert "no longer has the state that it saved in round 1" in detail
    assert "restored from a backup" in detail
    assert summary(fed.pull(run))["rounds_done"] == 1


@pytest.mark.slow
def test_a_secure_sum_is_not_repeated_with_another_update(fed, monkeypatch):
    run, backup, gates = go_back(fed, monkeypatch, (2, 1), (3, 2), **SECURE)
    flatten = encoding.flatten_message

    def as_on_another_machine(message):
        parts = flatten(message)
        return parts | {"tensors": {name: t * 1.001 for name, t in parts["tensors"].items()}}

    fed.stop()
    monkeypatch.setattr(encoding, "flatten_message", as_on_another_machine)
    before = len(read_sent(fed.home("north")))
    restore(fed, backup, gates=gates)
    assert "could give its update away" in fed.wait(run, "failed").detail
    steps = {(e.get("round"), e.get("step")) for e in read_sent(fed.home("north"))[before:]}
    assert (2, "secure.values") not in steps


@pytest.mark.slow
def test_each_noisy_sum_of_the_coordinators_is_charged_at_the_sites(fed, monkeypatch):
    """The sites still hold their replies to round 2, whose sum has been released once."""
    releases, with_noise = [], site_level._with_noise
    monkeypatch.setattr(site_level, "_with_noise", lambda *a: releases.append(1) or with_noise(*a))
    third = Gate(monkeypatch, lambda job: job.round == 3)
    settings = RECIPES["site privacy"] | {"evaluate": {"every": 1}}
    run, backup, gates = go_back(fed, monkeypatch, (2, 1), (2, 2), **settings)
    restore(fed, backup, gates=gates)
    third.wait()
    counts = charged_rounds(fed, "north", run, "site"), len(releases)
    third.opened.set()
    assert counts == (3, 3)
    assert any("spends ε again" in warning for warning in fed.wait(run).warnings)
    assert charged_rounds(fed, "north", run, "site") == ROUNDS


@pytest.mark.slow
def test_a_finished_run_is_repeated_only_if_its_owner_approves_again(fed):
    north = fed.site("north", standing=False)
    run, cancelled = fed.submit(rounds=1), fed.submit(rounds=2)
    backup = back_up(fed)
    north.approve(run, None)
    fed.sam.cancel(cancelled)
    until(lambda: has_ended_at(fed, "north", run) and has_ended_at(fed, "north", cancelled))
    first = model_bytes(fed.pull(run))
    restore(fed, backup)
    assert "already seen it end" in fed.wait(cancelled, "cancelled").detail
    until(lambda: "after a restore from a backup" in fed.doing(run, "north"))
    north.approve(run, None)
    fed.wait(run)
    assert model_bytes(fed.pull(run)) == first


def test_a_run_ends_if_a_site_of_the_first_release_has_seen_it_finish(fed):
    north = fed.owner("north")
    run = fed.submit()
    (north.policy_sync.request(run).folder / "ended").touch()
    north.policy_sync.sync()
    assert "submit the recipe again" in fed.wait(run, "cancelled").detail


def test_a_backup_is_whole_while_rounds_are_committed(fed, tmp_path):
    fed.owner("north")
    out = fed.store.run_folder(run := fed.submit()) / "out"
    checkpoints, stop = Checkpoints(out / "checkpoints", out / "metrics.jsonl"), threading.Event()

    def commit_rounds():
        blank = dict.fromkeys(["seconds", "cohort", "loss", "bytes_up", "bytes_down", "best"])
        for round in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            state = State(Weights({}))
            checkpoints.commit(blank | {"round": round, "stamps": {}}, state, {}, [{"n": round}])

    (writer := threading.Thread(target=commit_rounds)).start()
    try:
        until(lambda: checkpoints.records)
        for number in range(15):
            write_backup(fed.store.path, tmp_path / f"{number}.zip")
    finally:
        stop.set()
        writer.join()
    rounds = set()
    for number in range(15):
        with zipfile.ZipFile(tmp_path / f"{number}.zip") as archive:
            archive.extractall(folder := tmp_path / str(number))
        copy = folder / "runs" / run / "out"
        last = read_journal(copy / "checkpoints" / JOURNAL)[0][-1]
        assert (copy / "checkpoints" / f"round-{last['record']['round']}.safetensors").exists()
        assert (copy / "metrics.jsonl").stat().st_size >= last["metrics_bytes"]
        rounds.add(last["record"]["round"])
    assert len(rounds) > 1


def test_a_restore_keeps_what_the_replaced_store_knows_of_later_decisions(fed, cli):
    north, store = fed.site("north"), ("--store", fed.store.path)
    fed.wait(deleted := fed.submit(rounds=1))
    fed.join("eve", "submitter"), fed.join("ada", "administrator")
    used = Invitation.parse(fed.invite("west"))
    assert cli("backup", "night.zip", *store).status == 0
    assert Path("night.zip").stat().st_mode & 0o777 == 0o600

    fed.home("west").join(used, None)
    fed.revoke("eve")
    old_ada = fed.runs("ada")
    replace_key(fed.home("ada"))
    fed.wait(later := fed.submit(rounds=1))
    assert cli("delete", deleted, *store).status == 0
    north.allow("sam", None, ["train"], False, None)
    noted = fed.store.audit.entries()[-1].hash
    assert "Stop it first" in cli("restore", "night.zip", "--replace", *store).err
    fed.stop()
    fed.store.database.close()
    assert "add --replace" in cli("restore", "night.zip", *store).err
    restored = cli("restore", "night.zip", "--replace", *store)
    assert f"not in the backup: {later}" in restored.err
    fed.serve()

    assert fed.store.members.revoked() == {"eve"}
    assert fed.runs("west").offers()[0].permissions.download == []
    assert fed.runs("ada").statuses() == []
    with pytest.raises(InputError, match="belongs to no member"):
        old_ada.statuses()
    assert not fed.store.run_folder(deleted).exists()
    assert list(fed.store.path.glob(f"replaced-*/runs/{later}/out/model"))
    assert "restore made=" in cli("audit", "--expect", noted, *store).out


@pytest.mark.parametrize("change", ["key", "sam", "north"])
def test_a_restored_run_ends_if_a_key_or_a_holder_changed_after_it_was_done(fed, change):
    fed.owner("north", standing=False)
    run = fed.submit()
    backup = back_up(fed)
    fed.store.runs.move(run, "done", "a test", ("waiting",))
    if change == "key":
        replace_key(fed.home("sam"))
    else:
        fed.revoke(change)
        fed.home("newcomer").join(Invitation.parse(fed.invite(change)), None)
    assert restore(fed, backup, disk_is_lost=False).unfinished == []
    stored = fed.store.runs.get(run)
    assert stored.state == "cancelled"
    assert ("new holder" if change == "north" else "key that signed it") in stored.detail


def test_a_restore_keeps_what_the_webhook_has_announced(fed):
    fed.join("ada", "administrator")
    backup = back_up(fed)
    fed.store.save_setting(PROGRESS_SETTING, progress := '{"last_entry": 7}')
    fed.stop()
    fed.store.database.close()
    restore_store(backup, fed.store.path, replace=True)
    assert CoordinatorStore(fed.store.path).setting(PROGRESS_SETTING) == progress
    fed.serve()


def test_a_site_whose_job_outlasts_a_restore_publishes_its_permissions_again(fed, monkeypatch):
    monkeypatch.setattr(jobs, "HEARTBEAT_SECONDS", 1)
    fed.join("sam", "submitter")
    north = fed.owner("north")
    backup = back_up(fed)
    north.allow("sam", None, ["train"], True, None)
    north.pin("sam", key_fingerprint(fed.home("sam").key.public))
    fed.start("north")
    gate = Gate(monkeypatch, lambda job: True)
    fed.submit()
    gate.wait()
    until(lambda: fed.service.scheduler.jobs.activity("north") == "measuring")
    fed.stop()
    fed.store.database.close()
    shutil.rmtree(fed.store.path)
    restore_store(backup, fed.store.path, replace=False)
    time.sleep(2)  # in which a heartbeat fails
    fed.serve()
    until(lambda: fed.service.scheduler.jobs.has_made_contact("north"))  # it has signed in again
    assert fed.sam.offers()[0].permissions.download == ["sam"]
    gate.opened.set()
    until(lambda: fed.sam.offers()[0].permissions.download == [])


def test_members_recover_when_the_store_was_lost(fed, cli):
    fed.join("ada", "administrator")
    used = Invitation.parse(fed.invite("west"))
    backup = back_up(fed)
    fed.home("west").join(used, None)
    for _ in range(2):
        replace_key(fed.home("ada"))
    key = fed.home("ada").key.public
    assert not restore(fed, backup).kept_later_changes

    with pytest.raises(InputError, match="withdrawn or replaced"):
        fed.home("thief").join(used, None)
    fed.home("west").join(Invitation.parse(fed.invite("west")), None)
    assert "knows it again" in cli("replace-key", "--home", fed.home("ada").path).out
    assert fed.home("ada").key.public == key
    assert fed.runs("ada").statuses() == []


def test_a_released_store_is_backed_up_as_it_is_and_migrated_when_restored(cli, tmp_path):
    def contents(store):
        with closing(sqlite3.connect(store / "store.sqlite")) as database:
            runs = database.execute("SELECT id, signed, state FROM runs ORDER BY id").fetchall()
            return database.execute("PRAGMA user_version").fetchone()[0], runs

    old = shutil.copytree(RELEASED, tmp_path / "old")
    _, runs = contents(old)
    assert cli("backup", "old.zip", "--store", old).status == 0
    assert contents(old) == (1, runs)
    for backup in ("old.zip", "old"):
        assert cli("restore", backup, "--store", new := tmp_path / f"from {backup}").status == 0
        assert contents(new) == (2, runs)
        for model in old.glob("runs/*/out/**/*.safetensors"):
            assert (new / model.relative_to(old)).read_bytes() == model.read_bytes()


def test_bad_input_changes_nothing(cli, tmp_path):
    store = shutil.copytree(RELEASED, tmp_path / "old")
    cli("backup", "good.zip", "--store", store)
    whole, before = Path("good.zip").read_bytes(), (store / "store.sqlite").read_bytes()
    middle = whole.index(b"SQLite format 3") + 5000
    Path("cut.zip").write_bytes(whole[:-100])
    Path("flipped.zip").write_bytes(whole[:middle] + b"\xff\xfe" + whole[middle + 2 :])
    zipfile.ZipFile("other.zip", "w").close()
    Path("notes").mkdir(), Path("notes/mine.txt").touch()
    for command, reason in [
        ("backup good.zip --store old", "exists"),
        ("backup old/inside.zip --store old", "would be lost with it"),
        ("backup new.zip --store notes", "No coordinator is in"),
        ("backup absent/new.zip --store old", "absent does not exist"),
        ("restore absent.zip --store old --replace", "does not exist"),
        *(
            (f"restore {n}.zip --store old --replace", "damaged")
            for n in ("cut", "flipped", "other")
        ),
        ("restore notes --store old --replace", "has no store.sqlite"),
        ("restore old --store old --replace", "in the backup itself"),
        ("restore good.zip --store notes --replace", "holds no coordinator"),
    ]:
        refused = cli(*command.split())
        assert refused.status > 0, command
        assert reason in refused.err, command
        assert "Traceback" not in refused.err
    assert (store / "store.sqlite").read_bytes() == before
    assert Path("good.zip").read_bytes() == whole

    (store / "store.sqlite").write_bytes(b"damaged")
    assert "is forgotten" in cli("restore", "good.zip", "--store", store, "--replace").err
    assert cli("audit", "--store", store).status == 0
