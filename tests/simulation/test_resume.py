"""After `kill -9` at any moment, the same command gives the same bits."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support import runs
from support.clinics import write_clinics
from support.stripes import write_sites

import potluck

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")

SETTINGS = {
    "rounds": 3,
    "device": "cpu",
    "strategy": {"name": "scaffold", "sites_per_round": 2},
    "local": {"steps": 3},
    "evaluate": {"every": 1},
}
CHANGES_TO_DISK = {"open", "os.rename", "os.remove", "os.mkdir", "os.truncate", "shutil.rmtree"}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_clinics(tmp_path_factory.mktemp("resume") / "clinics")


@pytest.fixture(scope="module")
def unbroken(recipe):
    potluck.run(recipe, out=recipe.parent.with_name("unbroken"), workers=1, **SETTINGS)
    return recipe.parent.with_name("unbroken")


def killed(recipe, out, when, **options):
    """Run in a real process, which is killed just before the first operation on a file in `out`
    for which `when(event, path)` holds. Say whether that happened."""

    def run():
        victim = os.getpid()

        def watch(event, arguments):
            path = str(arguments[0]) if event in CHANGES_TO_DISK else ""
            if path.startswith(str(out)) and when(event, path):
                os.kill(victim, signal.SIGKILL)

        sys.addaudithook(watch)
        potluck.run(recipe, out=out, **SETTINGS | options)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def at_operation(number):
    countdown = iter(range(number, -(10**6), -1))
    return lambda event, path: next(countdown) == 0


@pytest.mark.parametrize(("seed", "workers"), [(0, 1), (2, 2)])
def test_a_run_killed_again_and_again_ends_the_same(recipe, unbroken, tmp_path, seed, workers):
    moments, kills = random.Random(seed), 0
    while killed(
        recipe, tmp_path, at_operation(moments.randrange(8) + 12 * kills), workers=workers
    ):
        kills += 1
    assert kills >= 4
    assert runs.result(tmp_path) == runs.result(unbroken)
    assert runs.model_bytes(tmp_path, "best") == runs.model_bytes(unbroken, "best")


@pytest.mark.parametrize(
    ("event", "name"),
    [
        ("os.rename", ".run.json.draft"),
        ("open", "2-1.safetensors"),  # a site's state
        ("os.rename", ".round-2.safetensors.draft"),
        ("os.remove", "round-1.safetensors"),
        ("os.rename", ".model.draft"),
    ],
)
def test_a_kill_in_the_middle_of_a_checkpoint_with_torn_writes(
    recipe, unbroken, tmp_path, event, name
):
    assert killed(recipe, tmp_path, lambda e, path: e == event and path.endswith(name), workers=1)
    for draft in filter(os.path.isfile, tmp_path.rglob("*.draft")):
        os.truncate(draft, draft.stat().st_size // 2)
    for log in tmp_path.rglob("*.jsonl"):
        log.write_bytes(log.read_bytes() + b'{"record": {"rou')
    potluck.run(recipe, out=tmp_path, workers=1, **SETTINGS)

    assert runs.result(tmp_path) == runs.result(unbroken)
    assert not list(tmp_path.rglob("*.draft"))


@pytest.mark.parametrize("strategy", [{"name": "pgfed", "momentum": 0.5}, {"name": "ditto"}])
def test_sites_own_models_survive_kills(recipe, tmp_path, strategy):
    options = {
        "workers": 1,
        "strategy": strategy | {"sites_per_round": 2},
        "personal": {"private": "3.bias", "finetune": {"steps": 2}},
    }
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    potluck.run(recipe, out=whole, **SETTINGS | options)
    # Before a round's commit, among the sites' fine-tuned states, and among their folders.
    for place in (".round-2", ".round-3", "3-1000001", ".sites.draft/south"):
        assert killed(recipe, broken, lambda event, path, place=place: place in path, **options)
    potluck.run(recipe, out=broken, **SETTINGS | options)
    assert runs.result(broken) == runs.result(whole)
    assert len(list(broken.glob("sites/*"))) == 3


@pytest.mark.parametrize("method", ["byol", "moco-v2"])
def test_targets_queues_and_scalers_outlive_kills(tmp_path, method):
    recipe = write_sites(tmp_path / "data")(task={"method": method})
    options = {"strategy": {"name": "pgfed", "intake": "fedema", "momentum": 0.5}, "workers": 1}
    potluck.run(recipe, out=tmp_path / "unbroken", **SETTINGS | options)
    for name in (".round-2.safetensors.draft", "3-1.safetensors"):
        assert killed(recipe, tmp_path / "run", lambda _, p, name=name: p.endswith(name), **options)
    potluck.run(recipe, out=tmp_path / "run", **SETTINGS | options)
    assert runs.result(tmp_path / "run") == runs.result(tmp_path / "unbroken")


def test_baselines_resume_too(recipe, tmp_path):
    options = {"workers": 1, "baselines": True}
    whole = potluck.run(recipe, **SETTINGS, **options)
    for place in ("alone/.round-2", "pooled/.round-2"):
        assert killed(recipe, tmp_path, lambda event, path, place=place: place in path, **options)
    resumed = potluck.run(recipe, out=tmp_path, **SETTINGS, **options)
    assert resumed.summary["baselines"] == whole.summary["baselines"]


def test_a_finished_run_is_not_trained_again(recipe, unbroken):
    before = runs.summary(unbroken)
    assert potluck.run(recipe, out=unbroken, workers=1, **SETTINGS).summary == before


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGKILL, "running"), (signal.SIGINT, "stopped")]
)
def test_the_command_takes_its_workers_with_it_and_resumes(recipe, tmp_path, cli, sent, status):
    options = ["run", recipe, "--set", "strategy.name=scaffold", "--set", "device=cpu"]
    options += ["--set", "evaluate.every=1000000", "--set", "rounds=1000000"]
    command = [sys.executable, "-m", "potluck", *options, "--out", "run", "--workers", "2"]
    journal = tmp_path / "run" / "checkpoints" / "rounds.jsonl"
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            while not (journal.exists() and journal.read_bytes().count(b"\n") > 3):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            workers = psutil.Process(process.pid).children()
            process.send_signal(sent)
            said = process.communicate(timeout=120)[1]  # until the workers close the pipe too
        finally:
            process.kill()
    assert workers
    assert b"Traceback" not in said
    assert runs.summary(tmp_path / "run")["status"] == status
    while not all(map(has_ended, workers)):
        time.sleep(0.01)

    more = f"rounds={len(journal.read_bytes().splitlines()) + 2}"
    for out in ("run", "unbroken"):
        assert cli(*options, "--set", more, "--out", out, "--workers", 1).status == 0
    assert runs.result(tmp_path / "run") == runs.result(tmp_path / "unbroken")
