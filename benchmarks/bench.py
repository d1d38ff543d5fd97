"""Run Potluck and its peers in turn on the same work, and print how they compare.

`make bench` installs the peers and runs this. docs/benchmarks.md describes the method.
"""

import argparse
import socket
import sys
from pathlib import Path
from statistics import median

import network
import startup
import tables
import tree_speed
from chart import draw
from contestants import Contestants
from measure import median_with_range, ratio_with_range

SIMULATIONS = ["w1", "w2", "w4", "population"]
OTHERS = {"w3": network, "startup": startup, "tables": tables, "trees": tree_speed}
"""Workloads with a script of their own, whose `compare` prints a table."""
WORKLOADS = [*SIMULATIONS, *OTHERS]


def main():
    options = parse_arguments()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this through benchmarks/isolated.sh: the network must be loopback only.")
    if not (options.data / "train-images-idx3-ubyte.gz").exists():
        sys.exit(f"{options.data} lacks Fashion-MNIST's IDX files. Give their folder as --data.")
    contestants = Contestants(options.data.resolve(), options.peers.resolve())
    seconds = {}
    for workload in options.workloads:
        if workload in OTHERS:
            OTHERS[workload].compare(options.repeats)
            continue
        results = interleave(contestants.of(workload), options)
        show(workload, results)
        if workload == "population":
            show_drift(results)
        else:
            seconds[workload] = {name: round_seconds(runs) for name, runs in results.items()}
    if options.chart:
        options.chart.write_text(draw(seconds))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--peers", type=Path, required=True, help="holds the peers' environments")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--flower-repeats", type=int, help="fewer, since it takes longest")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    return parser.parse_args()


def interleave(runners, options):
    """A machine's speed drifts, so each takes its turn before any runs again."""
    results = {}
    for repeat in range(options.repeats):
        for name, run in runners.items():
            fewer = name == "Flower" and options.flower_repeats is not None
            if not fewer or repeat < options.flower_repeats:
                results.setdefault(name, []).append(result := run())
                print(f"{name}: {round_seconds([result]):.3f} s a round", file=sys.stderr)
    return results


def round_seconds(runs):
    """The first round pays for warming up, and only Potluck's last includes the evaluation."""
    return median(median(run.rounds[1:-1]) for run in runs)


def show(workload, results):
    first = next(iter(results.values()))
    header = "runs | s a round | ratio | whole s | ratio | peak MiB | accuracy"
    print(f"\n| {workload} | {header} |")
    print("| --- " * 8 + "|")
    for name, runs in results.items():
        references = first[: len(runs)]
        rounds, first_rounds = ([round_seconds([run]) for run in own] for own in (runs, references))
        wholes, first_wholes = ([run.whole for run in own] for own in (runs, references))
        cells = [
            median_with_range(rounds, digits=3),
            ratio_with_range(rounds, first_rounds),
            f"{median(wholes):.1f}",
            ratio_with_range(wholes, first_wholes),
            f"{median(max(run.memory) for run in runs):,.0f}",
            f"{median(run.accuracy or 0 for run in runs):.1%}",
        ]
        if runs[0].accuracy is None:  # no federation, so only the round compares
            cells[2:] = [""] * 4
        print("|", " | ".join([name, str(len(runs)), *cells]), "|", flush=True)


def show_drift(results):
    """Both halves of a long run should cost the same."""
    print()
    for name, runs in results.items():
        times = [
            median(median(run.rounds[part]) for run in runs)
            for part in (slice(100), slice(-100, None))
        ]
        memory = [
            median(run.memory[int(len(run.memory) * at)] for run in runs) for at in (0.5, 0.9)
        ]
        print(
            f"{name}: {times[0]:.3f} s a round in the first 100 rounds and {times[1]:.3f} in the "
            f"last; {memory[0]:.0f} MiB halfway and {memory[1]:.0f} near the end"
        )


if __name__ == "__main__":
    main()
