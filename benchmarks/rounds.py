"""Seconds a round, against a plain PyTorch loop, in interleaved runs.

Usage: python benchmarks/rounds.py FASHION_MNIST_FOLDER [--repeats 5]

The folder holds Fashion-MNIST's four IDX files, as Debian's dataset-fashion-mnist installs them.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent


def plain(data, workload):
    command = [sys.executable, HERE / "peers" / "plain.py", data, workload]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stamps = map(float, re.findall(r"MARK round ([\d.]+)", output))
    accuracy = float(re.search(r"MARK accuracy [\d.]+ ([\d.]+)", output)[1])
    return [end - start for start, end in pairwise(stamps)], accuracy


def potluck(data, workload):
    with tempfile.TemporaryDirectory(dir=".") as out:  # on a real disk: checkpoints count
        recipe = HERE / "recipes" / f"{workload}.toml"
        arguments = ["run", recipe, "--out", out, "--set", f"data.root={data}"]
        subprocess.run(
            [sys.executable, "-m", "potluck", *arguments], capture_output=True, check=True
        )
        summary = json.loads(Path(out, "summary.json").read_text())
    return summary["round_seconds"], summary["metrics"]["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", default=["w1", "w2"])
    options = parser.parse_args()
    for workload in options.workloads:
        seconds = {plain: [], potluck: []}
        for _ in range(options.repeats):
            for runner, times in seconds.items():
                rounds, accuracy = runner(options.data, workload)
                times.append(median(rounds[1:]))  # the first round pays for warming up
                print(f"{workload} {runner.__name__:8} {times[-1]:.3f} s, accuracy {accuracy:.3f}")
        theirs, ours = map(median, seconds.values())
        print(
            f"{workload}: {theirs:.3f} s against {ours:.3f} s, {theirs / ours:.2f} times as fast\n"
        )


if __name__ == "__main__":
    main()
