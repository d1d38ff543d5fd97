"""Real DiLoCo peers on loopback: one is four times slower, one joins late, and one is killed.

Usage: python benchmarks/diloco_throughput.py [--stretch 4]

Peers sleep in the model's forward pass, as if they waited for a GPU, so two cores can carry four.
The samples that reached the model are compared with what the peers would have trained on alone,
each at its own measured speed, for as long as it was connected. Its wait for the next epoch counts
as lost. A second figure also counts the time that Python takes to start a late or killed peer.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import potluck

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from support.deployment import Deployment, wait_until  # noqa: E402

PACES = {"steady": 0.05, "killed": 0.05, "slow": 0.2, "late": 0.05}
EPOCHS, BATCH, SAMPLES = 8, 16, 9600
RECIPE = {
    "device": "cpu",
    "task": {"kind": "classification"},
    "model": {"name": "paced.py:Paced"},
    "local": {"batch_size": BATCH},
}


def own_speed(source, pace):
    """Samples a second, training alone in this process."""
    os.environ["PACE"], steps = str(pace), max(10, round(2 / pace))
    data = {"root": HERE / "recipes", "path": source, "validation": 0}
    local = {"optimizer": "adamw", "steps": steps}
    seconds = potluck.run(RECIPE, rounds=2, data=data, local=local).summary["round_seconds"][-1]
    del os.environ["PACE"]
    return steps * BATCH / seconds


def disturbed_run(deployment, source, paces):
    """The run's id, the seconds of it since each peer's launch, and those spent starting up."""

    def launch(peer):
        return deployment.add_site(peer, source, ("env", f"PACE={paces[peer]}", sys.executable))

    def wait_for(epoch, share):
        def is_there():
            progress = client.status(run)["progress"]
            return progress and (progress["epoch"], progress["samples"]) > (epoch, share * SAMPLES)

        wait_until(is_there, 0.5)

    def wait_for_connection(peer, number):
        log = deployment.folder / f"{peer}.log"
        wait_until(lambda: log.read_text().count("is connected") >= number, 0.05)
        return time.monotonic()

    client = deployment.submitter()
    owners = [launch(peer) for peer in ("steady", "killed", "slow")]
    run = client.submit(
        RECIPE,
        share_code=["*"],
        rounds=EPOCHS,
        data={"root": HERE / "recipes", "dataset": "data", "validation": 0},
        strategy={"name": "diloco", "samples": SAMPLES, "checkpoint_seconds": 1},
        federation={"quorum": 2},
    )
    deployment.approve_code(run, owners)
    wait_until(lambda: client.status(run)["progress"], 0.1)
    started = time.monotonic()
    wait_for(1, 0.5)
    joined = time.monotonic()
    deployment.approve_code(run, [launch("late")])
    starting = Counter(late=wait_for_connection("late", 1) - joined)
    wait_for(deployment.rounds_done(run) + 1, 0.2)
    killed = time.monotonic()
    deployment.kill("killed")
    deployment.start("killed")
    starting["killed"] = wait_for_connection("killed", 2) - killed
    wait_until(lambda: deployment.rounds_done(run) == EPOCHS, 0.05)
    ended = time.monotonic()
    client.wait(run)
    return run, dict.fromkeys(PACES, ended - started) | {"late": ended - joined}, starting


def samples_used(out):
    samples = Counter()
    for record in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()):
        if record["metric"] == "weight" and record["site"]:
            samples[record["site"]] += record["value"]
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stretch", type=float, default=1, help="slow all peers, on a busy machine"
    )
    stretch = parser.parse_args().stretch
    paces = {peer: stretch * pace for peer, pace in PACES.items()}
    with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder)) as deployment:
        digits, source = load_digits(), f"{folder}/digits.npz"
        np.savez(source, x=digits.images.astype("float32") / 16, y=digits.target)
        deployment.enrol("onlooker", "submitter")  # by now the coordinator is at rest
        speeds = {pace: own_speed(source, pace) for pace in set(paces.values())}
        run, seconds, starting = disturbed_run(deployment, source, paces)
        used = samples_used(deployment.store.run_folder(run) / "out")
        resumed = re.findall("Round .* goes on from .*", Path(folder, "killed.log").read_text())
    alone = {peer: speeds[pace] * (seconds[peer] - starting[peer]) for peer, pace in paces.items()}
    for peer, pace in paces.items():
        own = f"{speeds[pace]:.0f} samples a second alone, {seconds[peer]:.0f} s since its launch"
        print(f"{peer}: {own}; {used[peer]:,.0f} samples used, {used[peer] / alone[peer]:.0%}")
    print("After its restart:", *resumed or ["the killed peer started the next round."])
    print(f"Throughput: {used.total() / sum(alone.values()):.1%} of the sum of the peers' own.")
    possible = sum(speeds[pace] * seconds[peer] for peer, pace in paces.items())
    print(f"With {starting.total():.0f} s of starting up counted: {used.total() / possible:.1%}.")


if __name__ == "__main__":
    main()
