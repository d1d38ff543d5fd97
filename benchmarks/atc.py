"""Compare ATC's default form with sites alone, with plain averaging, and with its other forms.

    python benchmarks/atc.py FOLDER OUT [--seeds 0 1 2] [--ways NAME...] [--split validation]
        [--set KEY=VALUE]...

FOLDER holds banking77/train.csv and banking77/test.csv (PolyAI-LDN/task-specific-datasets), and
dolly/dolly.jsonl (databricks-dolly-15k). atc_data.py describes the tasks that are made from them.
A seed draws the training rows, the heads and the batches. The same command again resumes.

The learning rates and the default form were chosen on the validation rows, with seeds 100 and 101.
The warm-up and the rates that go with it were chosen with seed 100 alone.
"""

import argparse
import json
import sys
import time
from itertools import product
from pathlib import Path
from statistics import fmean

from atc_data import SITES, write_tasks
from seeds import format_gain

import potluck
from potluck.engine.recipes.reading import parse_assignments

RECIPE = Path(__file__).parent / "recipes" / "atc.toml"
SCORES = {"north": "accuracy", "south": "accuracy", "requests": "accuracy", "names": "exact_match"}
VANILLA = ["strategy.assign=false", "strategy.contrast=false"]
NO_WARMUP = "strategy.contrast.decoder_warmup=0"
WAYS = {
    "default": [],
    "vanilla": VANILLA,
    "vanilla-finetuned": [*VANILLA, "rounds=9", "personal.finetune={lr=0.001}"],
    "vanilla-warmup": ["strategy.outsiders=1"],
    # Unlike that of --baselines, this lone site keeps its optimiser, as the others do.
    "alone": ["strategy.contrast.neighbours=1", NO_WARMUP, "local.lr=0.001"],
    "alone-warmup": ["strategy.contrast.neighbours=1", "local.lr=0.002"],
    "no-warmup": [NO_WARMUP, "local.lr=0.002"],
    "nearest-three": ["strategy.contrast.neighbours=3"],
    "nearest-half": ["strategy.contrast.neighbours=6"],
    "loss": ["strategy.contrast={public='public.csv', records=64, max_length=16}"],
    "assign-extra": ["strategy.assign={rounds=4, clusters=4}", "rounds=14", "local.lr=0.002"],
    "assign-within": ["strategy.assign={rounds=2, clusters=4}", "local.lr=0.002"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--set", action="append", default=[], dest="changes")
    options = parser.parse_args()

    data = (options.out / "data").resolve()
    if not (data / "model" / "tokenizer.json").exists():
        write_tasks(options.folder, data)
    common = [f"data.root={data}", *held_out(options.split)]
    ways = options.ways
    runs: dict[str, list[Path]] = {way: [] for way in ways}
    for way, seed in product(ways, options.seeds):
        runs[way].append(out := options.out / options.split / f"{way}-{seed}")
        if not (out / "report.html").exists():
            train([*common, f"seed={seed}", *WAYS[way], *options.changes], out)

    print_row("", *SCORES, "mean", f"minus {ways[0]}")
    print_row(*["---"] * (len(SCORES) + 3))
    means = {way: [score(run, *SCORES) for run in runs[way]] for way in ways}
    for way in ways:
        by_task = (f"{fmean(score(run, task) for run in runs[way]):.1f}" for task in SCORES)
        gain = "" if way == ways[0] else format_gain(means[way], means[ways[0]])
        print_row(way, *by_task, f"{fmean(means[way]):.1f}", gain)
    for way, task in product(ways[1:], SCORES):
        own, first = ([score(run, task) for run in runs[name]] for name in (way, ways[0]))
        print(f"{way} minus {ways[0]}, on {task}: {format_gain(own, first)}")
    for way in ways:
        print_neighbours(way, runs[way])


def held_out(split: str) -> list[str]:
    """Return the settings that give each site its own rows of this split, and none of the other."""
    sources = [
        f"groups.{task}.data.{split}.{task}-{site}={task}/{split}-{site}.csv"
        for task, site in product(SCORES, range(1, SITES + 1))
    ]
    return sources if split == "validation" else [*sources, "data.validation=0"]


def train(changes: list[str], out: Path) -> None:
    started = time.process_time()
    potluck.run(RECIPE, out=out, workers=1, threads=1, **parse_assignments(changes))
    seconds, mean = time.process_time() - started, score(out, *SCORES)
    print(f"{out.name}: {mean:.1f}, in {seconds:.0f} s of CPU", file=sys.stderr)


def sites_of(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())["sites"]


def score(run: Path, *tasks: str) -> float:
    """Return the mean score of the sites that have these tasks, as a percentage."""
    chosen = [site for site in sites_of(run).values() if site["group"] in tasks]
    return 100 * fmean(site["metrics"][SCORES[site["group"]]] for site in chosen)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def print_neighbours(way: str, runs: list[Path]) -> None:
    """Print how often a site's neighbour had the site's own task."""
    same = []
    for run in (run for run in runs if (run / "findings" / "neighbours.json").exists()):
        task = {name: site["group"] for name, site in sites_of(run).items()}
        for entry in json.loads((run / "findings" / "neighbours.json").read_text()):
            same += [task[s] == task[p] for s, peers in entry["neighbours"].items() for p in peers]
    if same:
        print(f"{way}: {fmean(same):.0%} of {len(same)} neighbours had the site's own task.")


if __name__ == "__main__":
    main()
