"""Does a model for each site beat one for all, and each site alone?

Usage: python benchmarks/personalisation.py FASHION_MNIST_FOLDER [--seeds 3] [--out DIR]

The folder holds the IDX files that examples/fashion-mnist-personal.toml names. Each figure is the
last round's accuracy on a site's own held-out rows, as a plain mean over the 25 sites. With --out,
the runs are kept and the same command resumes. The exit status is 1 unless PGFed is at least 3
points above FedAvg's global model, and above sites alone.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

import potluck

RECIPE = Path(__file__).parents[1] / "examples" / "fashion-mnist-personal.toml"
FINETUNE = {"epochs": 5, "lr": 0.002}
DITTO = {"name": "ditto", "mu": 0.5}
LEAST_ABOVE_GLOBAL = 3


def accuracies(folder, seed, out):
    """By method, in percent."""

    def run(name, **settings):
        where = {"data": {"root": folder}, "out": out / f"{name}-{seed}"}
        result = potluck.run(RECIPE, seed=seed, evaluate={"rounds": []}, **where, **settings)
        return result.summary["sites"].values()

    def percent(metrics):
        return 100 * mean(site["accuracy"] for site in metrics)

    fedavg = run("fedavg", strategy="fedavg", personal={"finetune": FINETUNE})
    pgfed = run("pgfed", baselines=True)
    return {
        "FedAvg": percent(site["global"] for site in fedavg),
        "alone": percent(site["baselines"]["alone"] for site in pgfed),
        "PGFed": percent(site["metrics"] for site in pgfed),
        "Ditto": percent(site["metrics"] for site in run("ditto", strategy=DITTO)),
        "fine-tuned": percent(site["metrics"] for site in fedavg),
    }


def show(label, cells, form=".2f"):
    print(f"{label:<6}", *(f"{cell:>11{form}}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        rows = [accuracies(options.data, seed, out) for seed in range(options.seeds)]

    columns = {method: [row[method] for row in rows] for method in rows[0]}
    means = {method: mean(column) for method, column in columns.items()}
    show("seed", columns, "")
    for seed, row in enumerate(rows):
        show(seed, row.values())
    show("mean", means.values())
    if len(rows) > 1:
        show("sd", map(stdev, columns.values()))
    on_global, on_alone = (means["PGFed"] - means[rival] for rival in ("FedAvg", "alone"))
    print(f"PGFed: {on_global:+.2f} on FedAvg's global model, {on_alone:+.2f} on sites alone.")
    sys.exit(on_global < LEAST_ABOVE_GLOBAL or on_alone <= 0)


if __name__ == "__main__":
    main()
