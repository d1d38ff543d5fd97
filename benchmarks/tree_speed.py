"""Time 100 boosted trees at four simulated sites against XGBoost on the pooled rows.

Usage: benchmarks/isolated.sh python benchmarks/tree_speed.py [--repeats 3] [--rows N] [--trees N]

The script makes up a table and saves it as Parquet. Each side is a process of its own, which reads
that file, trains and saves its model. docs/benchmarks.md describes the method.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import measure, median_with_range, ratio_with_range

ROWS, TREES, DEPTH, BINS, RATE = 1_000_000, 100, 6, 256, 0.1


def write_table(path, rows):
    """Write a label and 30 columns of numbers, ten of them whole.

    No cell is missing, because XGBoost takes about twice as long for a tree if some are.
    """
    rng = np.random.default_rng(0)
    x = rng.standard_normal((30, rows), np.float32)
    x[20:] = np.round(x[20:] * 10)
    risk = rng.normal(size=20) @ x[:20] / 3 + np.sin(2 * x[0]) + x[1] * x[2] + (x[20] > 5)
    label = (risk + rng.logistic(size=rows) > 0).astype(int)
    columns = {f"x{number}": column for number, column in enumerate(x)}
    pq.write_table(pa.table(columns | {"label": label}), path)


def read_table(path):
    table = pq.read_table(path)
    inputs = np.stack([column.to_numpy() for column in table.drop_columns("label").columns])
    return np.ascontiguousarray(inputs.T), table["label"].to_numpy()


def train_xgboost(table, trees, out):
    """Train and save XGBoost's model, and print the seconds that its binning and training took."""
    import xgboost

    inputs, labels = read_table(table)
    threads = len(os.sched_getaffinity(0))
    began = time.perf_counter()
    binned = xgboost.QuantileDMatrix(inputs, labels, max_bin=BINS, nthread=threads)
    settings = {"objective": "binary:logistic", "tree_method": "hist", "nthread": threads}
    settings |= {"max_depth": DEPTH, "max_bin": BINS, "eta": RATE}
    model = xgboost.train(settings, binned, int(trees))
    print(time.perf_counter() - began)
    model.save_model(out)


def run_xgboost(table, trees, out):
    """Return the seconds of XGBoost's training and of its whole process."""
    script = "import sys, tree_speed; tree_speed.train_xgboost(*sys.argv[1:])"
    environment = {
        "PYTHONPATH": str(Path(__file__).resolve().parent),
        "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
    }
    done = measure([sys.executable, "-c", script, table, str(trees), out], environment)
    return float(done.output.split()[-1]), done.seconds


def run_potluck(table, trees, out):
    """Return the seconds of Potluck's rounds, the first of which finds the bins, and in all."""
    recipe = table.with_name("recipe.toml")
    recipe.write_text(f"""
        rounds = {trees}
        data = {{ path = "{table.name}", validation = 0, partition = {{ by = "iid", sites = 4 }} }}
        task = {{ kind = "classification", label = "label" }}
        model = {{ name = "trees", depth = {DEPTH}, bins = {BINS}, lr = {RATE} }}
    """)
    done = measure([sys.executable, "-m", "potluck", "run", recipe, "--out", out])
    return sum(json.loads((out / "summary.json").read_text())["round_seconds"]), done.seconds


def training_losses(table, run, xgboost_file):
    """Return both models' log loss on the first rows, which shows that they did the same work."""
    import xgboost
    from sklearn.metrics import log_loss

    import potluck

    pq.write_table(pq.read_table(table)[:50_000], sample := table.with_name("sample.parquet"))
    inputs, labels = read_table(sample)
    ours = potluck.predict(run, sample)["probability_1"].to_numpy()
    theirs = xgboost.Booster(model_file=xgboost_file).inplace_predict(inputs)
    return log_loss(labels, ours), log_loss(labels, theirs)


def compare(repeats, rows=ROWS, trees=TREES):
    """Run both sides in turn, and print a table of their times."""
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        table, model = Path(scratch, "table.parquet"), Path(scratch, "xgboost.json")
        write_table(table, rows)
        for repeat in range(repeats):
            ours.append(run_potluck(table, trees, run := Path(scratch, f"run-{repeat}")))
            theirs.append(run_xgboost(table, trees, model))
        losses = training_losses(table, run, model)
    print(f"\n| {trees} trees, {rows:,} rows | Potluck, s | XGBoost, s | Ratio to XGBoost |")
    print("| --- " * 4 + "|")
    for index, name in enumerate(["Binning and training", "The whole process"]):
        own, reference = ([times[index] for times in side] for side in (ours, theirs))
        cells = median_with_range(own), median_with_range(reference)
        print(f"| {name} | {' | '.join(cells)} | {ratio_with_range(own, reference)} |")
    print("\nLog loss on training rows: Potluck {:.4f}, XGBoost {:.4f}".format(*losses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--trees", type=int, default=TREES)
    compare(**vars(parser.parse_args()))
