"""The coordinator's cost for each site, as light sites enrol, approve a run and train.

Usage: benchmarks/isolated.sh python benchmarks/many_sites.py 200 2000

The sites enrol ten at a time, without a pause. They all approve, and answer each round, at once.
Meanwhile another process makes the requests of `potluck status RUN`, on a new connection each time,
and pauses for a second in between.
"""

import argparse
import gc
import json
import multiprocessing
import resource
import sys
import tempfile
import threading
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
import uvloop
from network import ballast
from network_clients import VALUES, LightSites

from potluck.network.client import RunClient
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.home import MemberHome

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.deployment import Forked, wait_until
from support.runs import summary


def time_status(home, stopped, results):
    # Unlike `potluck status`, this process has loaded PyTorch. Its objects must not be searched
    # for garbage in the middle of a timed call.
    gc.freeze()
    seconds = {}  # by the time at which each call began
    while not stopped.wait(1):
        client = RunClient(MemberHome(home))
        with closing(client.connection):
            began = time.monotonic()
            client.status(client.find(None))
            seconds[began] = time.monotonic() - began
    results.put(seconds)


def warm_up(deployment, client):
    """Finish a run at one site, so that the coordinator's loading of code is in no figure."""
    sites = LightSites(deployment, 1, "first")
    threading.Thread(target=uvloop.run, args=[sites.work()], daemon=True).start()
    wait_until(lambda: sites.events["enrolled"])
    deployment.approve_code(run := client.submit(ballast(tensors=1, values=VALUES, rounds=1)))
    client.wait(run)
    deployment.store.members.revoke("first-0", OPERATOR)


def measure(deployment, count, rounds, has_heartbeats):
    client = deployment.submitter()
    warm_up(deployment, client)
    sites = LightSites(deployment, count, has_heartbeats=has_heartbeats)
    coordinator = psutil.Process(deployment.processes["coordinator"].pid)
    context = multiprocessing.get_context("forkserver")
    stopped, results = context.Event(), context.Queue()
    context.Process(target=time_status, args=(deployment.folder / "ada", stopped, results)).start()
    working = threading.Thread(target=uvloop.run, args=[sites.work()], daemon=True)
    marks = [(sum(coordinator.cpu_times()[:2]), time.monotonic())]

    def finish_stage(is_over):
        wait_until(lambda: is_over() or not working.is_alive(), 0.05)
        assert is_over(), (deployment.folder / "coordinator.log").read_text()
        marks.append((sum(coordinator.cpu_times()[:2]), time.monotonic()))

    try:
        working.start()
        finish_stage(lambda: sites.events["enrolled"] == count)
        run = client.submit(ballast(tensors=1, values=VALUES, rounds=rounds))
        finish_stage(lambda: sites.events["approved"] == count)
        deployment.approve_code(run)
        finish_stage(lambda: deployment.store.runs.get(run).state == "done")
    finally:
        stopped.set()
    seconds = results.get()
    working.join()
    result = summary(deployment.store.run_folder(run) / "out")
    assert [site["rounds_trained"] for site in result["sites"].values()] == [rounds] * count
    stages = dict(zip(("enrol", "approve", "train"), pairwise(marks), strict=True))
    stages["all"] = marks[0], marks[-1]
    return {
        "sites": count,
        "CPU ms a site": {k: round((b[0] - a[0]) / count * 1e3, 1) for k, (a, b) in stages.items()},
        "wall seconds": {k: round(b[1] - a[1], 1) for k, (a, b) in stages.items()},
        "heartbeats a site": round(sites.events["heartbeats"] / count, 1),
        "status": {
            "calls": len(seconds),
            "median seconds": round(median(seconds.values()), 3),
            "slowest seconds": {
                k: round(max((s for t, s in seconds.items() if a[1] <= t < b[1]), default=0), 3)
                for k, (a, b) in stages.items()
            },
        },
        "resident MB": round(coordinator.memory_info().rss / 1e6),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", nargs="+", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--no-heartbeats",
        action="store_true",
        help="Leave out the heartbeats, whose number grows with the time that the run takes.",
    )
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for count in options.sites:
        with tempfile.TemporaryDirectory() as folder, Forked(Path(folder)) as deployment:
            result = measure(deployment, count, options.rounds, not options.no_heartbeats)
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
