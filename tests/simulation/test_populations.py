"""Large populations: sites are made when they are needed, and are the same sites for it."""

import json
import multiprocessing
import signal
import sys
import time

import numpy as np
import pytest
from support import runs

import potluck
from potluck.data.partitions import Partition
from potluck.data.rows import Rows
from potluck.simulation import lazy_population, population
from potluck.tasks.classification import Classification


@pytest.fixture
def recipe(tmp_path):
    rng = np.random.default_rng(0)
    for name, rows in (("train", 900), ("test", 50)):
        labels = rng.integers(3, size=rows)
        images = (rng.integers(100, size=(rows, 4, 4)) + 50 * labels[:, None, None]).astype("uint8")
        np.savez(tmp_path / f"{name}.npz", x=images, y=labels)
    (tmp_path / "recipe.toml").write_text("""
        rounds = 2
        device = "cpu"
        data = { path = "train.npz", test = "test.npz", partition = { sites = 300, rows = 10 } }
        task = { kind = "classification" }
        model = { hidden = [8] }
        local = { batch_size = 4 }
        strategy = { sites_per_round = 10 }
        evaluate = { rounds = [] }
    """)
    return tmp_path / "recipe.toml"


class Unusual(potluck.Objective):
    """An objective whose rows cannot be encoded ahead."""

    def __init__(self, usual):
        self.usual = usual

    def build(self):
        return self.usual.build()

    def encode(self, rows):
        return self.usual.encode(rows)

    def loss(self, model, batch):
        return self.usual.loss(model, batch)


class UnusualTask(Classification):
    def objective(self, *arguments):
        return Unusual(super().objective(*arguments))


@pytest.mark.parametrize(
    "more",
    [
        {"strategy": {"name": "scaffold"}},
        {"task": UnusualTask()},
        {"data": {"train_on_validation": True, "sample": 0.8, "test_only": ["site-03"]}},
        {"data": {"test": {"site-05": "test.npz"}}, "baselines": True},
    ],
)
def test_a_crowd_trains_like_the_same_sites_kept_apart(recipe, tmp_path, monkeypatch, more):
    recipe.write_text(recipe.read_text().replace("sites = 300, rows = 10", "sites = 12"))
    potluck.run(recipe, out=tmp_path / "apart", workers=1, **more)
    monkeypatch.setattr(population, "MAX_EAGER_SITES", 5)
    monkeypatch.setattr(lazy_population, "MAX_IN_MEMORY_BYTES", 10_000)  # less than the images
    potluck.run(recipe, out=tmp_path / "crowd", workers=2, **more)
    assert runs.result(tmp_path / "crowd") == runs.result(tmp_path / "apart")


def test_only_the_cohort_is_ever_made(recipe, monkeypatch):
    made, splits = [], lazy_population.SiteRowIndex.splits
    monkeypatch.setattr(
        lazy_population.SiteRowIndex, "splits", lambda *a: made.append(a[1]) or splits(*a)
    )
    data = {"partition": {"sites": 3000, "rows": 10}, "validation": 0}
    sites = potluck.run(recipe, data=data, workers=1).summary["sites"]
    assert [site["train_rows"] for site in sites.values()] == [10] * 3000
    assert 10 < len(set(made)) <= 22  # two cohorts, the first site and the test rows


def test_sites_that_draw_their_rows_share_the_source():
    rows = Rows(None, "all.csv", np.arange(50))
    parts = Partition(sites=400, rows=10).divide(rows, None, np.random.default_rng(0))
    assert {len(set(part)) for part in parts.values()} == {10}
    counts = np.bincount(np.concatenate(list(parts.values())), minlength=50)
    assert 50 < counts.min() <= counts.max() < 110  # 80 each on average, give or take 8
    with pytest.raises(potluck.InputError, match=r"50 usable rows.*Lower data.partition.rows"):
        Partition(sites=2, rows=51).divide(rows, None, np.random.default_rng(0))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_run_killed_while_it_writes_behind_resumes_to_the_same_bits(recipe, tmp_path):
    out, journal = tmp_path / "killed", tmp_path / "killed" / "checkpoints" / "rounds.jsonl"
    options = {"out": out, "workers": 2, "rounds": 100000}
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=potluck.run, args=[recipe], kwargs=options)
    process.start()
    while process.is_alive() and not (journal.exists() and journal.stat().st_size > 3000):
        time.sleep(0.005)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    rounds = json.loads(journal.read_text().split("\n")[-2])["record"]["round"] + 2
    for folder in (out, tmp_path / "whole"):
        assert potluck.run(recipe, out=folder, rounds=rounds).summary["machine"]["path"] == "cohort"
    assert runs.result(out) == runs.result(tmp_path / "whole")
