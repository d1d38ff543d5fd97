"""Time Potluck on a long table and on a wide one, beside `pandas.read_csv` of the same file.

    benchmarks/isolated.sh python benchmarks/tables.py

It writes its own seeded files. docs/benchmarks.md describes them, and the method.
"""

import argparse
import resource
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv
from measure import measure, median_with_range, ratio_with_range

RECIPE = """\
rounds = 1
device = "cpu"

[data]
path = "table.csv"
partition = { by = "iid", sites = 4 }

[task]
kind = "classification"
"""
MISSING_SHARE = 0.05


def mixed_table(rows):
    """Return 12 columns of decimals, 6 of whole numbers, 7 of categories, 4 of yes/no and a label.

    Every third column lacks some cells.
    """
    rng = np.random.default_rng(0)
    columns = {f"measure_{n}": rng.normal(10 * n, 1 + n, rows).round(4) for n in range(12)}
    columns |= {f"count_{n}": rng.integers(0, 5 * 4**n, rows) for n in range(6)}
    for n, size in enumerate([3, 4, 6, 10, 12, 20, 30]):
        names = pa.array([f"{'abcdefg'[n]}_kind_{at}" for at in range(size)])
        columns[f"category_{n}"] = names.take(rng.integers(0, size, rows))
    for n in range(4):
        columns[f"flag_{n}"] = pa.array(["no", "yes"]).take(rng.integers(0, 2, rows))
    label = columns["measure_0"] + rng.normal(size=rows) > 0
    for name in list(columns)[::3]:
        present = pa.array(np.arange(rows), mask=rng.random(rows) < MISSING_SHARE)
        columns[name] = pa.array(columns[name]).take(present)
    return pa.table(columns | {"label": label.astype(int)})


def wide_table(columns):
    """Return 200 rows of decimals and a label, as a study of gene expression has."""
    rng = np.random.default_rng(0)
    values = rng.normal(rng.uniform(2, 12, (columns, 1)), 1, (columns, 200)).round(4)
    genes = {f"gene_{n}": own for n, own in enumerate(values[1:], 1)}
    return pa.table(genes | {"label": (values[1] > np.median(values[1])).astype(int)})


WORKLOADS = {
    "`check`, 1,000,000 rows of 30 columns": ("check", mixed_table, 1_000_000, 200),
    "one round, 200 rows of 20,000 columns": ("run", wide_table, 20_000, 10),
}
"""For each workload: the command, the function that makes its table, its size and a tiny size."""


def write_study(folder, table):
    folder.mkdir(parents=True)
    options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
    pyarrow.csv.write_csv(table, folder / "table.csv", options)
    (folder / "recipe.toml").write_text(RECIPE)
    return folder


def time_process(tool, command, folder):
    """Return the seconds on the clock and the CPU seconds of one whole process."""
    if tool == "pandas":
        arguments = ["-c", "import pandas, sys; pandas.read_csv(sys.argv[1])", folder / "table.csv"]
    else:
        arguments = ["-m", "potluck", command, folder / "recipe.toml"]
        arguments += ["--out", folder / "run"] if command == "run" else []
        shutil.rmtree(folder / "run", ignore_errors=True)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds = measure([sys.executable, *arguments]).seconds
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def time_workload(command, folder, tiny_folder, repeats):
    """Return, for each way to count seconds, the runs of Potluck and those of pandas."""
    runs = {tool: [] for tool in ("Potluck", "pandas")}
    for _ in range(repeats):
        for tool, own in runs.items():
            own.append([time_process(tool, command, place) for place in (folder, tiny_folder)])
    ways = {way: [] for way in ("clock", "CPU", "clock, net of start-up", "CPU, net of start-up")}
    for own in runs.values():
        whole, tiny = np.array(own).transpose(1, 2, 0)
        net = [seconds - median(start_up) for seconds, start_up in zip(whole, tiny, strict=True)]
        for way, seconds in zip(ways, [*whole, *net], strict=True):
            ways[way].append(seconds.tolist())
    return ways


def compare(repeats):
    """Print a table of Potluck's and pandas's seconds for each workload."""
    print("\n| Workload | Seconds | Potluck | `pandas.read_csv` | Ratio |")
    print("| --- | --- | --- | --- | --- |")
    for title, (command, make_table, size, tiny_size) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_study(Path(scratch, "whole"), make_table(size))
            tiny_folder = write_study(Path(scratch, "tiny"), make_table(tiny_size))
            ways = time_workload(command, folder, tiny_folder, repeats)
        for line, (way, (potluck, pandas)) in enumerate(ways.items()):
            times = f"{median_with_range(potluck)} | {median_with_range(pandas)}"
            ratio = ratio_with_range(potluck, pandas)
            print(f"| {'' if line else title} | {way} | {times} | {ratio} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    compare(parser.parse_args().repeats)
