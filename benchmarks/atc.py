"""examples/atc.toml five ways, each with the same number of steps at every site.

    python benchmarks/atc.py FOLDER OUT [--seeds 0 1 2] [--jobs N] [--set KEY=VALUE]...

FOLDER holds the data that the recipe names. A site's score is its own model's accuracy, F1 or
ROUGE-L on its validation rows, after the last round. The same command again resumes.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

import potluck
from potluck.engine.recipes.reading import load_recipe, parse_assignments

RECIPE = Path(__file__).parent.parent / "examples" / "atc.toml"
SCORES = {"banking": "accuracy", "spam": "accuracy", "answers": "f1", "papers": "rouge_l"}
NO_ASSIGN = "strategy.assign=false"
VANILLA = [NO_ASSIGN, "strategy.contrast=false"]
WAYS = {
    # Unlike that of --baselines, this lone site keeps its optimiser, as the others do.
    "alone": [NO_ASSIGN, "strategy.contrast.neighbours=1", "strategy.contrast.loss=false"],
    "vanilla": VANILLA,
    "vanilla fine-tuned": [*VANILLA, "personal.finetune={}"],
    "ATC without Assign": [NO_ASSIGN],
    "ATC": [],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side, on a core each")
    parser.add_argument("--set", action="append", default=[], dest="changes")
    options = parser.parse_args()

    runs: dict[str, list[Path]] = {way: [] for way in WAYS}
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as processes:
        jobs = []
        for seed, way in product(options.seeds, reversed(WAYS)):
            changes = [f"data.root={options.folder.resolve()}", f"seed={seed}", *options.changes]
            runs[way].append(options.out / f"{way.lower().replace(' ', '-')}-{seed}")
            jobs.append(processes.submit(train, changes + WAYS[way], runs[way][-1]))
        for job in jobs:
            job.result()

    print_row("", *SCORES, "mean over sites", "by seed")
    print_row(*["---"] * (len(SCORES) + 3))
    for way in WAYS:
        sites = list(map(sites_of, runs[way]))
        by_group = [f"{mean(score(own, [group]) for own in sites):.1f}" for group in SCORES]
        overall = [score(own, list(SCORES)) for own in sites]
        print_row(way, *by_group, f"{mean(overall):.1f}", ", ".join(f"{x:.1f}" for x in overall))
    for way in ("ATC without Assign", "ATC"):
        print_kinship(way, runs[way])


def train(changes: list[str], out: Path) -> None:
    started = time.process_time()
    settings = parse_assignments(changes)
    if (recipe := load_recipe(RECIPE, settings)).personal.finetune is not None:
        settings["rounds"] = recipe.rounds - 1  # fine-tuning takes one round's steps
    potluck.run(RECIPE, out=out, workers=1, threads=1, **settings)
    print(f"{out.name}: {time.process_time() - started:.0f} s of CPU", file=sys.stderr)


def sites_of(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())["sites"]


def score(sites: dict, groups: list[str]) -> float:
    chosen = [site for site in sites.values() if site["group"] in groups]
    return 100 * mean(site["metrics"][SCORES[site["group"]]] for site in chosen)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def print_kinship(way: str, runs: list[Path]) -> None:
    nearest, clustered = [], []
    for run in runs:
        group = {name: site["group"] for name, site in sites_of(run).items()}
        for entry in json.loads((run / "findings" / "neighbours.json").read_text()):
            nearest += [group[s] == group[next(iter(n))] for s, n in entry["neighbours"].items()]
        if (path := run / "findings" / "clusters.json").exists():
            by_data = {frozenset(s for s in group if group[s] == name) for name in SCORES}
            found = (set(map(frozenset, e["clusters"])) for e in json.loads(path.read_text()))
            clustered += [clusters == by_data for clusters in found]
    print(f"\n{way}: {sum(nearest)} of {len(nearest)} nearest neighbours share their data set.")
    if clustered:
        print(f"Its clusters are the data sets in {sum(clustered)} of {len(clustered)} rounds.")


if __name__ == "__main__":
    main()
