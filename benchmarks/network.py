"""A real federation on loopback, with TLS: big exchanges, small rounds, and many sites.

Usage: benchmarks/isolated.sh python benchmarks/network.py PART... [--peers FOLDER] [--repeats N]

The parts are bare, flower, big4, big8, small and many. The part "bare" times Potluck's big exchange
and a loop without any framework in turn, `--repeats` times. `make bench` installs Flower into the
folder.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from measure import measure, median_with_range, ratio_with_range
from network_clients import VALUES, LightSites

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from support.clinics import patients, write_csv  # noqa: E402
from support.deployment import Deployment, Forked, wait_until  # noqa: E402
from support.runs import summary  # noqa: E402

W3_SITES, W3_TENSORS, W3_TENSOR_VALUES = 4, 100, 1_000_000


def ballast(tensors, values, rounds):
    return {
        "rounds": rounds,
        "data": {"root": HERE / "recipes", "dataset": "data", "validation": 0},
        "task": {"kind": "w3.py:Ballast", "tensors": tensors, "values": values},
        "strategy": {"name": "w3.py:AddConstant"},
    }


def real_sites(deployment, count):
    rows = write_csv(deployment.folder / "rows.csv", patients("north"))
    return [deployment.add_site(f"site-{number}", rows) for number in range(count)]


def round_seconds(deployment, client, run):
    client.wait(run)
    return summary(deployment.store.run_folder(run) / "out")["round_seconds"]


def flower(peers):
    output = measure([HERE / "peers" / "flower_deploy.sh", peers / "flower"]).output
    stamps = sorted(set(map(float, re.findall(r"MARK round ([\d.]+)", output))))
    seconds = [round(end - start, 1) for start, end in pairwise(stamps)]
    return f"w3, no TLS: {median(seconds)} s a round {seconds}"


def big_round_seconds(deployment, sites, rounds):
    client, owners = deployment.submitter(), real_sites(deployment, sites)
    run = client.submit(ballast(W3_TENSORS, W3_TENSOR_VALUES, rounds))
    deployment.approve_code(run, owners)
    return round_seconds(deployment, client, run)


def bare_round_seconds(certificate, rounds):
    with tempfile.TemporaryDirectory() as folder:
        sizes = W3_SITES, W3_TENSORS * W3_TENSOR_VALUES, rounds
        command = sys.executable, HERE / "bare_exchange.py", folder, certificate, *map(str, sizes)
        return json.loads(subprocess.check_output(command))


def compare(repeats):
    """Print how long a round of w3 takes in Potluck and in the bare loop, which run in turn.

    Each runs two rounds. The second is timed, because the first pays for setting up.
    """
    ours, bare = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder, Forked(Path(folder)) as deployment:
            ours.append(big_round_seconds(deployment, W3_SITES, rounds=2)[-1])
            key_and_certificate = deployment.store.authority.issue("127.0.0.1").read_bytes()
        with tempfile.NamedTemporaryFile(buffering=0) as certificate:
            certificate.write(key_and_certificate)
            bare.append(bare_round_seconds(certificate.name, rounds=2)[-1])
        print(f"w3: Potluck {ours[-1]:.1f} s, bare loop {bare[-1]:.1f} s", flush=True)
    print("\n| w3 | Runs | Seconds a round (range) | Ratio (range) |")
    print("| --- " * 4 + "|")
    print(f"| bare loop | {repeats} | {median_with_range(bare, 1)} | 1.00 |")
    ratio = ratio_with_range(ours, bare)
    print(f"| Potluck | {repeats} | {median_with_range(ours, 1)} | {ratio} |", flush=True)


def big(deployment, sites, rounds):
    seconds = big_round_seconds(deployment, sites, rounds)
    status = Path(f"/proc/{deployment.processes['coordinator'].pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e9
    return f"w3, {sites} sites: {median(seconds):.1f} s a round {seconds}, peak {peak:.2f} GB"


def small(deployment):
    client = deployment.submitter()
    real_sites(deployment, 4)
    task = {"kind": "classification", "label": "ill"}
    run = client.submit({"rounds": 100, "data": {"dataset": "data"}, "task": task})
    seconds = round_seconds(deployment, client, run)
    return f"an MLP on 4 sites: {median(seconds):.3f} s a round, slowest {max(seconds[1:]):.3f} s"


def many(deployment, sites=200, rounds=200):
    client = deployment.submitter()
    light = LightSites(deployment, sites)
    threading.Thread(target=asyncio.run, args=[light.work()], daemon=True).start()
    wait_until(lambda: light.events["enrolled"] == sites)
    run = client.submit(ballast(tensors=1, values=VALUES, rounds=rounds))
    deployment.approve_code(run)
    coordinator, memory = psutil.Process(deployment.processes["coordinator"].pid), {}
    for milestone in (rounds // 10, rounds // 4, rounds // 2, rounds * 3 // 4, rounds - 1):
        while deployment.rounds_done(run) < milestone:
            time.sleep(0.2)
        memory[milestone] = round(coordinator.memory_info().rss / 1e6)
    seconds = round_seconds(deployment, client, run)
    return f"{sites} sites: {median(seconds):.2f} s a round, MB after each round: {memory}"


PARTS = {
    "big4": lambda deployment: big(deployment, sites=4, rounds=3),
    "big8": lambda deployment: big(deployment, sites=8, rounds=2),
    "small": small,
    "many": many,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["bare", "flower", *PARTS])
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for part in options.parts:
        if part == "bare":
            compare(options.repeats)
        elif part == "flower":
            print("Flower,", flower(options.peers), flush=True)
        else:
            with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder)) as deployment:
                print("Potluck,", PARTS[part](deployment), flush=True)


if __name__ == "__main__":
    main()
