"""What secure aggregation adds to a round of 10 sites and a million parameters.

Usage: python benchmarks/secure.py [--real] [--sites N] [--rounds N]

The same run is made plainly and securely, and their median rounds are compared. A simulation does
the work of every site and of the coordinator in turn, on one core. With --real each is a process of
its own, on loopback with TLS. The rows are made up, and few, so that training costs little.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

import potluck

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.clinics import patients, write_csv
from support.deployment import Deployment, wait_until
from support.runs import summary, tensors


def recipe(data, rounds, secure):
    return {
        "rounds": rounds,
        "cohort_path": False,
        "threads": 1,
        "device": "cpu",
        "data": data | {"validation": 0},
        "task": {"kind": "classification", "label": "ill"},
        "model": {"name": "mlp", "hidden": [1000, 1000]},
        "local": {"steps": 1},
        "aggregation": {"secure": secure},
    }


def write_sites(folder, sites):
    rows = [row | {"age": row["age"] + n} for n in range(sites) for row in patients("west")]
    return {f"site-{n}": write_csv(folder / f"{n}.csv", rows[n::sites]) for n in range(sites)}


def simulated(folder, sites, rounds):
    data = {"sites": {site: str(file) for site, file in write_sites(folder, sites).items()}}
    for secure in (False, True):
        out = folder / f"secure-{secure}"
        potluck.run(recipe(data, 1, secure), out=out, workers=1)  # all that happens only once
        started = time.process_time()
        potluck.run(recipe(data, rounds, secure), out=out, workers=1)
        yield out, (time.process_time() - started) / (rounds - 1)


def real(folder, sites, rounds):
    with Deployment(folder) as deployment:
        client = deployment.submitter()
        for site, file in write_sites(folder, sites).items():
            deployment.add_site(site, file)
        processes = [psutil.Process(process.pid) for process in deployment.processes.values()]

        def cpu_after(run, round):
            wait_until(lambda: deployment.rounds_done(run) >= round, 0.05)
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        for secure in (False, True):
            settings = recipe({"dataset": "data"}, rounds, secure)
            del settings["device"], settings["threads"]
            run = client.submit(settings)
            first, last = cpu_after(run, 1), cpu_after(run, rounds)
            client.wait(run)
            yield deployment.store.run_folder(run) / "out", (last - first) / (rounds - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    figures, models = [], []
    with tempfile.TemporaryDirectory() as folder:
        runs = (real if options.real else simulated)(Path(folder), options.sites, options.rounds)
        for out, cpu in runs:
            facts = summary(out)
            sent = facts["bytes_up"] / options.rounds / options.sites / 1e6
            figures.append((median(facts["round_seconds"][1:]), cpu, sent))
            models.append(tensors(out))
    figures.append([after - before for before, after in zip(*figures, strict=True)])
    plain, secure = models
    print(f"{options.sites} sites, {sum(t.numel() for t in plain.values()):,} parameters. A round:")
    for name, (seconds, cpu, sent) in zip(("plain", "secure", "overhead"), figures, strict=True):
        print(f"{name:9}{seconds:6.2f} s{cpu:7.2f} s of CPU in all{sent:7.3f} MB from each site")
    apart = max((plain[name] - secure[name]).abs().max() for name in plain)
    print(f"The two models differ by at most {apart:.1e}.")


if __name__ == "__main__":
    main()
