"""Kill runs with SIGKILL at random moments, and check that they end with the same bits.

Usage: python benchmarks/kills.py [--kills 100] [--real]

For Linux. Each attempt is the command `potluck run`, forked from this process so that the kills
land in the run and not in Python's imports. With --real, the victims are the coordinator and the
three sites of a real federation on loopback. The exit status is 1 if any result differs.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import potluck.api.run
import potluck.cli.main

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.clinics import SIZES, write_clinics
from support.deployment import Forked, wait_until

RECIPE = """\
rounds = 20
device = "cpu"
data = { path = "digits.npz", partition = { by = "dirichlet", sites = 12 } }
task = { kind = "classification" }
model = { name = "mlp", hidden = [32] }
local = { steps = 5, batch_size = 16, momentum = 0.5 }
strategy = { sites_per_round = 6 }
evaluate = { every = 4 }
"""
RESULTS = ("model/model.safetensors", "best/model.safetensors", "metrics.jsonl")


def attempt(recipe, out, strategy, workers, seconds=None):
    """Run the command for at most so long, and say whether it finished."""

    def command():
        sys.argv[1:] = ["run", str(recipe), "--out", str(out), "--workers", str(workers)]
        sys.argv += ["--set", f"strategy.name={strategy}"]
        sys.stdout = sys.stderr = recipe.with_name("log").open("w", buffering=1)
        potluck.cli.main.main()

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode > 0:
        sys.exit(recipe.with_name("log").read_text())
    return process.exitcode == 0


def result(out):
    summary = json.loads((out / "summary.json").read_text())
    return summary["metrics"], *((out / name).read_bytes() for name in RESULTS)


def survives(recipe, strategy, workers, wanted, rng):
    """Kill one run after another until there have been enough kills, and compare each."""
    reference = Path(tempfile.mkdtemp(dir=recipe.parent))
    started = time.perf_counter()
    attempt(recipe, reference, strategy, workers=1)
    whole_run = time.perf_counter() - started
    kills = mid_write = runs = identical = 0
    while kills < wanted:
        out, longest = Path(tempfile.mkdtemp(dir=recipe.parent)), whole_run / 2
        while not attempt(recipe, out, strategy, workers, rng.uniform(0, longest)):
            kills += 1
            longest *= 1.05  # so that every run ends, however slow its start
            mid_write += any(
                name.endswith(".draft") for _, _, names in os.walk(out) for name in names
            )
        runs += 1
        identical += result(out) == result(reference)
    print(
        f"{strategy}, {workers} worker(s): {kills} kills, {mid_write} left a file half written; "
        f"{identical} of {runs} runs identical",
        flush=True,
    )
    return identical == runs


def kill_during_run(federation, run, most, rng):
    """Kill and restart random parties until the run has ended, and return the victims."""
    victims = []

    def has_ended():
        return federation.store.runs.get(run).ended

    while len(victims) < most and not has_ended():
        done = federation.rounds_done(run)
        if rng.random() < 0.75:  # the other kills hit set-up, and parties that are still starting
            wait_until(lambda done=done: federation.rounds_done(run) > done or has_ended(), 0.02)
        time.sleep(rng.uniform(0, 0.2))
        if not has_ended():
            victims.append(rng.choice(["coordinator", rng.choice(list(SIZES))]))
            if any(process.poll() is not None for process in federation.processes.values()):
                sys.exit("A party has ended by itself.")
            federation.kill(victims[-1])
            federation.start(victims[-1])
    return victims


def survives_in_federation(folder, wanted, rng):
    """Disturb one real SCAFFOLD run after another until there have been enough kills."""
    recipe = write_clinics(folder / "clinics")
    settings = {"rounds": 20, "data": {"dataset": "data"}, "strategy": {"name": "scaffold"}}
    settings |= {"local": {"steps": 6, "lr": 0.02}, "evaluate": {"every": 4}}

    def finish(run):
        wait_until(lambda: federation.store.runs.get(run).ended, 0.05)
        wait_until(is_serving, 0.1)
        client.wait(run)
        return result(client.pull(run, folder / run))

    def is_serving():
        with suppress(potluck.RunError):
            return client.status(first)

    with Forked(folder) as federation:
        client = federation.submitter()
        for site in SIZES:
            federation.add_site(site, recipe.with_name(f"{site}.csv"))
        reference = finish(first := client.submit(recipe, **settings))
        victims, outcomes = [], []
        while len(victims) < wanted:
            run = client.submit(recipe, **settings)
            victims += kill_during_run(federation, run, wanted - len(victims), rng)
            outcomes.append(finish(run) == reference)
    print(
        f"{len(victims)} kills, {victims.count('coordinator')} of them of the coordinator; "
        f"{sum(outcomes)} of {len(outcomes)} runs identical"
    )
    return all(outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="for each of the four cases")
    parser.add_argument("--real", action="store_true", help="one case: a real federation")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, digits = random.Random(options.seed), load_digits()
    with tempfile.TemporaryDirectory() as folder:
        if options.real:
            sys.exit(not survives_in_federation(Path(folder), options.kills, rng))
        np.savez(Path(folder, "digits"), x=digits.images.astype("float32") / 16, y=digits.target)
        (recipe := Path(folder, "recipe.toml")).write_text(RECIPE)
        cases = product(("fedavg", "scaffold"), (1, 2))
        outcomes = [survives(recipe, *case, options.kills, rng) for case in cases]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
