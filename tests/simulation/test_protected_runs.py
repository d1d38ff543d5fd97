"""Compression, a rule and scores give the same bits with workers, and after any kill."""

import itertools
import multiprocessing
import os
import signal
import sys

import pytest
from support import runs
from support.saboteurs import PROTECTED

import potluck

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")

SETTINGS = PROTECTED | {
    "rounds": 4,
    "device": "cpu",
    "strategy": {"name": "fedavgm", "sites_per_round": 2},
    "local": {"steps": 3},
}


def result(run):
    return runs.result(run), [file.read_text() for file in sorted((run / "findings").iterdir())]


def run_until(operations, recipe, out):
    """Die just before so many renames of a state or checkpoint."""
    count, victim = itertools.count(), os.getpid()

    def watch(event, arguments):
        saves = event == "os.rename" and "checkpoints" in str(arguments[0])
        if saves and next(count) == operations:
            os.kill(victim, signal.SIGKILL)

    sys.addaudithook(watch)
    potluck.run(recipe, out=out, workers=1, **SETTINGS)


def test_a_run_that_is_killed_and_continued_with_workers_ends_the_same(clinics, tmp_path):
    potluck.run(clinics, out=tmp_path / "unbroken", workers=1, **SETTINGS)
    for operations in (3, 4, 5):
        arguments = operations, clinics, tmp_path / "run"
        process = multiprocessing.get_context("fork").Process(target=run_until, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    potluck.run(clinics, out=tmp_path / "run", workers=2, **SETTINGS)

    assert result(tmp_path / "run") == result(tmp_path / "unbroken")
    assert "too low" in (tmp_path / "run/findings/outliers.json").read_text()


@pytest.mark.parametrize("strategy", ["fedprox", "fedadam", "scaffold", "pgfed", "diloco"])
def test_int8_saves_bytes_and_changes_little_under_any_strategy(clinics, tmp_path, strategy):
    settings = {"strategy": strategy, "workers": 1, "local": {"steps": 4, "lr": 0.02}}
    for name, compression in (("plain", None), ("int8", {"method": "int8"})):
        potluck.run(clinics, out=tmp_path / name, compression=compression, **settings)
    plain, int8 = runs.summary(tmp_path / "plain"), runs.summary(tmp_path / "int8")
    assert int8["metrics"]["loss"] == pytest.approx(plain["metrics"]["loss"], abs=2e-3)
    assert int8["bytes_up"] < 0.8 * plain["bytes_up"]
    assert int8["bytes_down"] < plain["bytes_down"]


def test_many_sites_leave_the_cohort_path_and_baselines_are_unprotected(clinics, tmp_path):
    sites = next(line for line in clinics.read_text().splitlines() if line.startswith("sites"))
    divided = 'path = "north.csv"\npartition = { by = "iid", sites = 10 }'
    clinics.write_text(clinics.read_text().replace(sites, divided))
    guarded = {"compression": {"method": "int2"}, "aggregation": {"rule": "krum"}}
    for name, settings in (("plain", {}), ("guarded", guarded)):
        potluck.run(clinics, out=tmp_path / name, workers=1, baselines=True, **settings)
    plain, guarded = runs.summary(tmp_path / "plain"), runs.summary(tmp_path / "guarded")
    assert (plain["machine"]["path"], guarded["machine"]["path"]) == ("cohort", "ordinary")
    assert guarded["baselines"] == plain["baselines"]
