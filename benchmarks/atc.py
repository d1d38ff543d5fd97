"""examples/atc.toml four ways, each with the same number of steps at every site.

    python benchmarks/atc.py FOLDER OUT [--seeds 0 1 2] [--jobs N] [--set KEY=VALUE]...

FOLDER holds the data that the recipe names. A site's score is its own model's accuracy, F1 or
ROUGE-L on its validation rows, after the last round. The same command again resumes.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean, stdev

RECIPE = Path(__file__).parent.parent / "examples" / "atc.toml"
SCORES = {"banking": "accuracy", "spam": "accuracy", "answers": "f1", "papers": "rouge_l"}
# Unlike that of --baselines, this lone site keeps its optimiser between rounds, as the others do.
WAYS = {
    "alone": ["assign=false", "contrast.neighbours=1", "contrast.loss=false"],
    "vanilla": ["assign=false", "contrast=false"],
    "ATC without Assign": ["assign=false"],
    "ATC": [],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side")
    parser.add_argument("--set", action="append", default=[], dest="changes")
    options = parser.parse_args()

    def folder(way: str, seed: int) -> Path:
        return options.out / f"{way.lower().replace(' ', '-')}-{seed}"

    def train(way: str, seed: int) -> None:
        changes = [f"data.root={options.folder.resolve()}", f"seed={seed}", *options.changes]
        changes += [f"strategy.{change}" for change in WAYS[way]]
        command = [sys.executable, "-m", "potluck", "run", RECIPE, "--out", folder(way, seed)]
        command += [f"--set={change}" for change in changes] + ["--workers=1"] * (options.jobs > 1)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    with ThreadPoolExecutor(options.jobs) as threads:
        list(threads.map(train, *zip(*product(reversed(WAYS), options.seeds), strict=True)))

    print(
        f"| | {' | '.join(SCORES)} | mean over sites | by seed |\n|{' --- |' * (len(SCORES) + 3)}"
    )
    for way in WAYS:
        print_scores(way, [sites_of(folder(way, seed)) for seed in options.seeds])
    for way in ("ATC without Assign", "ATC"):
        print_kinship(way, [folder(way, seed) for seed in options.seeds])


def sites_of(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())["sites"]


def print_scores(way: str, runs: list[dict]) -> None:
    def score(sites: dict, groups: list[str]) -> float:
        chosen = [site for site in sites.values() if site["group"] in groups]
        return 100 * mean(site["metrics"][SCORES[site["group"]]] for site in chosen)

    cells = [f"{mean(score(sites, [group]) for sites in runs):.1f}" for group in SCORES]
    overall = [score(sites, list(SCORES)) for sites in runs]
    cells.append(f"{mean(overall):.1f}" + (f" ± {stdev(overall):.1f}" if len(runs) > 1 else ""))
    print(f"| {way} | {' | '.join(cells)} | {', '.join(f'{value:.1f}' for value in overall)} |")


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
    print(
        f"\n{way}: the nearest site shares the data set in {sum(nearest)} of {len(nearest)} cases."
    )
    if clustered:
        print(f"Its clusters are the data sets in {sum(clustered)} of {len(clustered)} rounds.")


if __name__ == "__main__":
    main()
