"""Real processes, killed at seeded moments. For the long version: POTLUCK_KILLS=30 pytest ..."""

import os
import random
import time

import pytest
from support.clinics import SIZES
from support.deployment import Cable, Forked, wait_until
from support.runs import model_bytes, records, summary

import potluck
from potluck.engine.rounds.journal import JOURNAL, read_journal

KILLS = int(os.environ.get("POTLUCK_KILLS", 4))


@pytest.fixture
def federation(clinics, tmp_path):
    with Cable() as cable, Forked(tmp_path, cable.url) as deployment:
        cable.target = deployment.port
        for site in SIZES:
            deployment.add_site(site, clinics.with_name(f"{site}.csv"))
        yield deployment, cable, deployment.submitter()


@pytest.mark.slow
def test_kills_and_cut_uploads_change_no_bit(federation, clinics, tmp_path):
    deployment, cable, client = federation
    rng = random.Random(7)
    settings = {
        "rounds": 5 * KILLS + 10,
        "data": {"dataset": "data"},
        "model": {"hidden": [200, 200]},
        "local": {"steps": 6, "lr": 0.02},
        "strategy": {"name": "scaffold"},
        "evaluate": {"every": 2},
    }
    run = client.submit(clinics, **settings)
    for number in range(KILLS):
        cable.cut_an_upload_after(rng.randrange(40_000, 250_000))
        done = deployment.rounds_done(run)
        wait_until(lambda done=done: deployment.rounds_done(run) > done)
        time.sleep(rng.uniform(0, 0.08))
        victim = rng.choice(list(SIZES)) if number % 2 else "coordinator"
        assert all(process.poll() is None for process in deployment.processes.values())
        deployment.kill(victim)
        assert deployment.rounds_done(run) < settings["rounds"]
        deployment.start(victim)
    client.wait(run, timeout=600)
    assert cable.cuts == KILLS

    disturbed = client.pull(run, tmp_path / "disturbed")
    calm_run = client.submit(clinics, **settings)
    client.wait(calm_run, timeout=600)
    calm = client.pull(calm_run, tmp_path / "calm")
    potluck.run(clinics, out=tmp_path / "simulated", workers=1, **settings)
    for other in (calm, tmp_path / "simulated"):
        assert model_bytes(disturbed) == model_bytes(other)
        assert model_bytes(disturbed, "best") == model_bytes(other, "best")
        assert records(disturbed) == records(other)


@pytest.mark.slow
def test_a_quorum_goes_on_without_a_dead_site_which_rejoins_as_itself(
    federation, clinics, tmp_path
):
    deployment, _, client = federation
    wait_until(lambda: all("connected" in (tmp_path / f"{s}.log").read_text() for s in SIZES))
    settings = {"data": {"dataset": "data"}, "strategy": {"name": "scaffold"}}
    run = client.submit(clinics, rounds=10**6, federation={"quorum": 2, "deadline": 1}, **settings)

    def rounds_with_west():
        lines, _ = read_journal(deployment.store.run_folder(run) / "out" / "checkpoints" / JOURNAL)
        return [line["record"]["round"] for line in lines if "west" in line["record"]["cohort"]]

    def west():
        return next(site for site in client.status(run)["sites"] if site["name"] == "west")

    wait_until(lambda: len(rounds_with_west()) >= 3, 0.05)
    deployment.kill("west")
    died, missed = deployment.rounds_done(run), west()["rounds_missed"]
    wait_until(lambda: west()["rounds_missed"] >= missed + 3, 0.05)
    assert west()["late"]

    short = client.submit(clinics, rounds=2, federation={"quorum": 2, "deadline": 1}, **settings)
    client.wait(short, timeout=600)
    assert list(summary(client.pull(short, tmp_path / "short"))["sites"]) == ["north", "south"]

    deployment.start("west")
    back = deployment.rounds_done(run)
    wait_until(lambda: rounds_with_west()[-1] > back and not west()["late"], 0.05)
    client.cancel(run)
    folder = client.pull(run, tmp_path / "long")
    trained = {record["round"] for record in records(folder, site="west", split="train")}
    assert min(trained) <= died
    assert not trained & {died + 2, died + 3}
    assert max(trained) > back
    enrolled = [e.actor for e in deployment.store.audit.entries() if e.action == "enrol"]
    assert enrolled.count("west") == 1
