"""The contract suite: every strategy gives the same bits on every back end.

To add a back end, add to `BACKENDS` a function that runs a recipe file into a run folder.
"""

import multiprocessing
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from support import hard_strategies, runs
from support.clinics import write_clinics
from support.strategies import FOR_TABLES

import potluck

PERSONAL, TWO_EXCHANGES = "hard_strategies.py:Personal", "hard_strategies.py:TwoExchanges"
EVERY_STRATEGY = [*FOR_TABLES, PERSONAL, TWO_EXCHANGES]


def simulated(recipe, out, *, workers, **settings):
    potluck.run(recipe, out=out, workers=workers, device="cpu", **settings)
    assert runs.summary(out)["machine"]["workers"] == workers


in_process = partial(simulated, workers=1)

# By name: the function, the threads that each site trains with, and the strategies to try.
BACKENDS = {
    "in-process": (in_process, 1, [PERSONAL, TWO_EXCHANGES]),
    "forked": (partial(simulated, workers=2), 1, EVERY_STRATEGY),
    # Spawning takes seconds, and only how the host gets there differs from forking.
    "spawned": (partial(simulated, workers=2), 2, [TWO_EXCHANGES]),
}
QUICK = [name for name in BACKENDS if name != "spawned"]

pytestmark = pytest.mark.skipif(os.name != "posix", reason="worker processes need POSIX")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = write_clinics(tmp_path_factory.mktemp("contract") / "clinics")
    shutil.copy(hard_strategies.__file__, path.parent)
    return path


@pytest.fixture(autouse=True)
def _threads_sleep(monkeypatch):
    """Spawned workers have more threads than a small machine has cores, so none may spin."""
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")


def open_mailboxes():
    links = filter(Path.is_symlink, list(Path("/proc/self/fd").glob("*")))
    return [link for link in links if "memfd:potluck" in str(link.readlink())]


def settings(strategy, threads=1, **more):
    """A sampled cohort and a batch position to carry, so that all that can differ is in play."""
    return {
        "threads": threads,
        "strategy": {"name": strategy, "sites_per_round": 2, **more},
        "local": {"steps": 4, "momentum": 0.5},
        "evaluate": {"every": 2},
    }


@pytest.mark.parametrize(
    ("backend", "strategy"),
    [(name, strategy) for name, (_, _, tried) in BACKENDS.items() for strategy in tried],
)
def test_a_run_continued_on_any_back_end_equals_one_in_process(recipe, tmp_path, backend, strategy):
    run, threads, _ = BACKENDS[backend]
    chosen = settings(strategy, threads)
    in_process(recipe, tmp_path / "reference", rounds=6, **chosen)
    first_part = run if backend in QUICK else in_process
    first_part(recipe, tmp_path / "run", rounds=2, **chosen)
    early = runs.model_bytes(tmp_path / "run")
    run(recipe, tmp_path / "run", rounds=6, **chosen)

    assert runs.result(tmp_path / "run") == runs.result(tmp_path / "reference")
    assert runs.model_bytes(tmp_path / "run") != early
    assert not open_mailboxes()


@pytest.mark.parametrize("backend", QUICK)
def test_sites_roll_back_when_a_round_fails(recipe, tmp_path, backend):
    run, tripwire = BACKENDS[backend][0], tmp_path / "tripwire"
    chosen = settings(TWO_EXCHANGES, tripwire=str(tripwire))
    in_process(recipe, tmp_path / "reference", **chosen)
    tripwire.touch()
    for _ in range(2):
        with pytest.raises(potluck.RunError, match="tripped"):
            run(recipe, tmp_path / "run", **chosen)
    assert runs.summary(tmp_path / "run")["rounds_done"] == 1
    tripwire.unlink()
    run(recipe, tmp_path / "run", **chosen)

    assert runs.result(tmp_path / "run") == runs.result(tmp_path / "reference")


@pytest.mark.parametrize("strategy", ["scaffold", PERSONAL])
def test_blocks_of_several_sites_sum_alike_with_any_number_of_workers(recipe, tmp_path, strategy):
    many = recipe.with_name("many.toml")
    sites = next(line for line in recipe.read_text().splitlines() if line.startswith("sites"))
    divided = 'path = "north.csv"\npartition = { by = "iid", sites = 45 }\nvalidation = 0'
    many.write_text(recipe.read_text().replace(sites, divided))
    for workers in (1, 3):
        simulated(many, tmp_path / str(workers), workers=workers, rounds=2, strategy=strategy)

    assert runs.result(tmp_path / "1") == runs.result(tmp_path / "3")


def test_another_seed_gives_another_model(recipe, tmp_path):
    for seed in (0, 1):
        in_process(recipe, tmp_path / str(seed), seed=seed)
    assert runs.model_bytes(tmp_path / "0") != runs.model_bytes(tmp_path / "1")


class Faulty(potluck.Strategy):
    dies: bool = False

    def round(self, state, fed):
        fed.call(self.work, fed.sample())
        return state

    @potluck.step()
    def work(self, site):
        if (site.name, site.round) == ("south", 2):
            if self.dies:
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("no such layer")
        return potluck.Reply()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_fault_at_a_site_names_the_site_and_round(recipe, tmp_path, workers):
    with pytest.raises(potluck.RunError, match=r"'south' failed in round 2: KeyError.*no such"):
        simulated(recipe, tmp_path / "run", workers=workers, strategy=Faulty())
    summary = runs.summary(tmp_path / "run")
    assert (summary["status"], summary["rounds_done"]) == ("failed", 1)
    assert not multiprocessing.active_children()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_worker_that_dies_fails_the_run_instead_of_hanging_it(recipe, tmp_path):
    with pytest.raises(potluck.RunError, match="worker ended with status -9"):
        simulated(recipe, tmp_path / "run", workers=2, strategy=Faulty(dies=True))
    assert (tmp_path / "run" / "model").is_dir()
    assert not multiprocessing.active_children()
