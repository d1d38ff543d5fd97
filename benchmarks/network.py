"""A real federation on loopback, with TLS: big exchanges, small rounds, and many sites.

Usage: benchmarks/isolated.sh python benchmarks/network.py PART... [--peers FOLDER]

The parts are flower, big4, big8, small and many. `make bench` installs Flower into the folder.
"""

import argparse
import asyncio
import re
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from measure import measure
from network_clients import VALUES, LightSites

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from support.clinics import patients, write_csv  # noqa: E402
from support.deployment import Deployment, wait_until  # noqa: E402
from support.runs import summary  # noqa: E402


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


def big(deployment, sites, rounds):
    client, owners = deployment.submitter(), real_sites(deployment, sites)
    run = client.submit(ballast(tensors=100, values=1_000_000, rounds=rounds))
    deployment.approve_code(run, owners)
    seconds = round_seconds(deployment, client, run)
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
    parser.add_argument("parts", nargs="+", choices=["flower", *PARTS])
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers")
    options = parser.parse_args()
    for part in options.parts:
        if part == "flower":
            print("Flower,", flower(options.peers), flush=True)
            continue
        with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder)) as deployment:
            print("Potluck,", PARTS[part](deployment), flush=True)


if __name__ == "__main__":
    main()
