"""What bad sites do to a run on Fashion-MNIST, and whether rules and scores find them out.

Usage: python benchmarks/bad_sites.py rules|scores FASHION_MNIST_FOLDER [--iid] [--exclude]

The folder holds the four IDX files (Debian: dataset-fashion-mnist). `rules` exits with 1 unless the
mean fails and each rule ends within 3 points of the clean run. `scores` does so unless noise and
zeros score below the honest sites' mean, and the replay alone is flagged as one.
"""

import argparse
import json
import logging
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch

import potluck
from potluck.strategies.fedavg import FedAvg

RECIPE = Path(__file__).with_name("recipes") / "ten_sites.toml"
RULES = ["median", "trimmed-mean", "krum", "norm-bound"]
MOST_POINTS_LOST = 3


class WithBadSites(FedAvg):
    bad: dict[str, str]

    @potluck.step(delta=potluck.Mean())
    def train(self, site, weights):
        delta = site.fit(weights).weights - weights
        match self.bad.get(site.name):
            case "flips":
                delta = -10 * delta
            case "zeros":
                delta = 0 * delta
            case "noise":  # each tensor as large as the true change
                delta = delta.map(lambda true: torch.randn_like(true) * true.square().mean().sqrt())
            case "replays":
                delta = weights - site.state.get("last", weights)
                site.state["last"] = weights
        return potluck.Reply(delta=delta, weight=site.size)


def train(options, bad, data=(), **settings):
    """The test accuracy in percent, and the findings."""
    data = {"root": options.data, **dict(data)} | (
        {"partition": {"by": "iid", "sites": 10}} if options.iid else {}
    )
    with tempfile.TemporaryDirectory() as folder:
        out, strategy = Path(folder, "run"), WithBadSites(bad=bad)
        result = potluck.run(
            RECIPE, out=out, workers=1, seed=options.seed, data=data, strategy=strategy, **settings
        )
        findings = {file.stem: json.loads(file.read_text()) for file in out.glob("findings/*")}
    return 100 * result.metrics["accuracy"], findings


def rules(options):
    bad = {"site-03": "flips", "site-07": "flips"}
    clean, _ = train(options, {})
    print(f"{'clean mean':<14}{clean:>6.1f}", flush=True)
    met = True
    for rule in ["mean", *RULES]:
        aggregation = {"rule": rule, "exclude_outliers": options.exclude and rule != "mean"}
        try:
            accuracy, findings = train(options, bad, aggregation=aggregation)
        except potluck.RunError as error:
            print(f"{rule:<14}{error}", flush=True)
            met &= rule == "mean"
            continue
        named = findings.get("outliers", {})
        rounds = {site: sum(map(len, reasons.values())) for site, reasons in named.items()}
        print(f"{rule:<14}{accuracy:>6.1f}{accuracy - clean:>+7.1f}  named: {rounds}", flush=True)
        met &= (clean - accuracy <= MOST_POINTS_LOST) == (rule != "mean")
    return met


def scores(options):
    bad = {"site-03": "noise", "site-05": "zeros", "site-07": "replays"}
    met = True
    balanced = {"held_out": "t10k-images-idx3-ubyte.gz"}  # no accuracy is taken from these runs
    for title, contributions, compression in [
        ("scored by the coordinator", balanced, None),
        ("the same, with int2", balanced, {"method": "int2"}),
        ("scored by a site that trains", {"validator": "site-01"}, None),
    ]:
        settings = {"contributions": contributions, "compression": compression}
        _, findings = train(options, bad, {"test": None}, rounds=20, **settings)
        shares, reason = findings["contributions"], "it copies the last global update"
        honest = [share for site, share in shares.items() if site not in bad]
        copies = {s: len(why[reason]) for s, why in findings["outliers"].items() if reason in why}
        print(title)
        print(f"  honest   {mean(honest):.3f} ({min(honest):.3f} to {max(honest):.3f})")
        print(*(f"  {kind:<9}{shares[site]:.3f}" for site, kind in bad.items()), sep="\n")
        print(f"  rounds flagged as a copy, of 19: {copies}", flush=True)
        met &= max(shares["site-03"], shares["site-05"]) < mean(honest) and set(copies) == {
            "site-07"
        }
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rules", "scores"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--iid", action="store_true", help="give all sites the same mix of classes")
    parser.add_argument("--exclude", action="store_true", help="set aggregation.exclude_outliers")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    sys.exit(not {"rules": rules, "scores": scores}[options.what](options))


if __name__ == "__main__":
    main()
