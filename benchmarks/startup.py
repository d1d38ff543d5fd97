"""The time that commands spend on starting, beside the import of PyTorch alone.

Usage: benchmarks/isolated.sh python benchmarks/startup.py

The table run is `potluck run` on a generated CSV file, to its end, with its report. Its imports
are timed by `python -X importtime`. A module counts as PyTorch's if `import torch` alone loads it.
"""

import argparse
import csv
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from measure import median_with_range, ratio_with_range

RECIPE = """
rounds = 5

[data]
path = "patients.csv"
partition = { by = "column", column = "site" }

[task]
kind = "classification"
label = "outcome"

[model]
name = "mlp"
hidden = [16]
"""
PYTORCH_ALONE = 'python -c "import torch"'


def write_run(folder):
    rng = random.Random(0)
    with (folder / "patients.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["site", "age", "bmi", "smoker", "region", "outcome"])
        for number in range(600):
            age, bmi = rng.randint(20, 80), round(rng.gauss(26, 4), 1)
            outcome = "ill" if age + bmi + rng.gauss(0, 10) > 76 else "well"
            smoker, region = rng.choice(["yes", "no"]), rng.choice("NSEW")
            rows.writerow(["abc"[number % 3], age, bmi, smoker, region, outcome])
    (folder / "recipe.toml").write_text(RECIPE)


def python(folder, *arguments):
    """Run Python, and return its seconds from start to exit, and its standard error."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{arguments} ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    return time.perf_counter() - began, done.stderr


def import_seconds(folder, *arguments):
    """Run Python, and return the seconds that importing each module took, without its imports."""
    lines = python(folder, "-X", "importtime", *arguments)[1]
    seconds = Counter()
    for microseconds, name in re.findall(r"^import time: +(\d+) \| +\d+ \| +(\S+)$", lines, re.M):
        seconds[name] += int(microseconds) / 1e6
    return seconds


def compare(repeats):
    whole, pytorch, others = defaultdict(list), [], []
    run = "-m", "potluck", "run", "recipe.toml", "--out"
    with tempfile.TemporaryDirectory() as scratch:
        write_run(folder := Path(scratch))
        python(folder, *run, "warm-up")  # which compiles the bytecode, and fills the disk's cache
        of_pytorch = import_seconds(folder, "-c", "import torch")
        for repeat in range(repeats):
            seconds = import_seconds(folder, *run, f"timed-{repeat}")
            pytorch.append(sum(seconds[name] for name in of_pytorch))
            others.append(seconds.total() - pytorch[-1])
            commands = {
                PYTORCH_ALONE: ["-c", "import torch"],
                "potluck --help": ["-m", "potluck", "--help"],
                "potluck run": [*run, f"run-{repeat}"],
                "potluck report": ["-m", "potluck", "report", f"run-{repeat}"],
            }
            for name, arguments in commands.items():
                whole[name].append(python(folder, *arguments)[0])
    print("\n| Start-up | Seconds | Relative to PyTorch |\n| --- | --- | --- |")
    show("A table run's imports: PyTorch's modules", pytorch, pytorch)
    show("A table run's imports: all other modules", others, pytorch)
    for name, seconds in whole.items():
        show(f"`{name}`, from start to exit", seconds, whole[PYTORCH_ALONE])


def show(name, seconds, reference):
    ratio = "1" if seconds is reference else ratio_with_range(seconds, reference)
    print(f"| {name} | {median_with_range(seconds)} | {ratio} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    compare(parser.parse_args().repeats)
