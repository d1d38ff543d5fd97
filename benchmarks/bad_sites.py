"""What bad sites do to a run on Fashion-MNIST, and whether rules and scores find them out.

Usage: python benchmarks/bad_sites.py rules|scores FASHION_MNIST_FOLDER [--seeds 0 1 2]
           [--attacks loud shift edge none] [--rules RULE ...] [--deviations 2 3] [--unmixed]
           [--validation] [--out FOLDER]

The folder holds the four IDX files (Debian: dataset-fashion-mnist). `rules` exits with 1 unless
each rule ends within 3 points of the clean mean under each attack. `scores` does so unless noise
and zeros score below the honest sites' mean, and the replay alone is flagged as one. The same
command resumes.
"""

import argparse
import json
import logging
import sys
from collections import Counter
from itertools import product
from pathlib import Path
from statistics import mean

import torch
from seeds import format_gain

import potluck
from potluck.core.flattening import flatten, unflatten
from potluck.strategies.fedavg import FedAvg

RECIPE = Path(__file__).with_name("recipes") / "ten_sites.toml"
RULES = ["mean", "median", "trimmed-mean", "krum", "norm-bound"]
MOST_POINTS_LOST = 3
BAD_SITES = ["site-03", "site-07"]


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


class WithShift(FedAvg):
    """The bad sites know all honest updates, and agree on one that hides among them.

    Each of its values is some standard deviations below the honest mean. This is the attack
    "a little is enough" of Baruch et al. 2019 (arXiv:1902.06156).
    """

    deviations: float | None = None
    """The size of the shift. If unset, each round takes the largest that mixing counts in full."""

    def round(self, state, fed):
        cohort = fed.sample()
        send, honest = {"weights": state.weights}, [s for s in cohort if s not in BAD_SITES]
        changes = dict(fed.call(self.leak, honest, send=send)["change"])
        rows = torch.stack([flatten(change) for change in changes.values()])
        center = rows.mean(0)
        offsets = rows - center
        deviation = (offsets.square().sum(0) / (len(rows) - 1)).sqrt()
        size = self.deviations or 0.99 * largest_full_weight_shift(offsets, deviation)
        shifted = unflatten(center - size * deviation, changes[honest[0]])
        changes |= dict.fromkeys(BAD_SITES, shifted)
        out = fed.call(self.train, cohort, send=send, each=lambda s: {"change": changes[s]})
        return self.update(state, out["delta"])

    @potluck.step(change=potluck.Gather(role="statistic"))
    def leak(self, site, weights):
        return potluck.Reply(change=site.fit(weights).weights - weights)

    @potluck.step(delta=potluck.Mean())
    def train(self, site, weights, change):
        return potluck.Reply(delta=change, weight=site.size)


def largest_full_weight_shift(offsets, deviation):
    """Return the most deviations by which a shift stays within every honest update's radius.

    `offsets` has the honest updates less their mean. The radius of one reaches the furthest other.
    This solves |offset + size * deviation| = radius for each, and takes the smallest size.
    """
    radii = torch.cdist(offsets, offsets).amax(1)
    a, b, c = deviation @ deviation, offsets @ deviation, offsets.square().sum(1) - radii.square()
    return (((b * b - a * c).sqrt() - b) / a).min().item()


ATTACKS = {
    "loud": WithBadSites(bad=dict.fromkeys(BAD_SITES, "flips")),
    "shift": WithShift(deviations=1),
    "edge": WithShift(),
    "none": WithBadSites(bad={}),
}


def train(options, name, strategy, seed, **settings):
    """The accuracy in percent, on the test rows unless they are left out, and the findings."""
    data = {"root": options.data} | ({"test": None} if options.validation else {})
    out = options.out / ("validation" if options.validation else "test") / f"{name} {seed}"
    if not (out / "model").exists():
        potluck.run(RECIPE, out=out, workers=1, seed=seed, data=data, strategy=strategy, **settings)
    findings = {file.stem: json.loads(file.read_text()) for file in out.glob("findings/*")}
    return 100 * json.loads((out / "summary.json").read_text())["metrics"]["accuracy"], findings


def rules(options):
    clean = [train(options, "clean", ATTACKS["none"], seed)[0] for seed in options.seeds]
    print(f"The clean mean: {mean(clean):.1f}", flush=True)
    met, mix = True, {"mix": False} if options.unmixed else {}
    attacks = {name: ATTACKS[name] for name in options.attacks}
    attacks |= {f"shift of {size:g}": WithShift(deviations=size) for size in options.deviations}
    for (attack, strategy), rule in product(attacks.items(), options.rules):
        name = " ".join([attack, rule, *(["unmixed"] if mix else [])])
        table = {"rule": rule} | (mix if rule != "mean" else {})
        try:
            runs = [train(options, name, strategy, s, aggregation=table) for s in options.seeds]
        except potluck.RunError as error:
            print(f"{name:<28}{error}", flush=True)
            met &= rule == "mean"
            continue
        accuracies, named = [accuracy for accuracy, _ in runs], Counter()
        for _, findings in runs:
            for site, reasons in findings.get("outliers", {}).items():
                named[site] += sum(map(len, reasons.values()))
        gain = format_gain(accuracies, clean)
        print(f"{name:<28}{mean(accuracies):.1f}  {gain}  rounds named: {dict(named)}", flush=True)
        met &= rule == "mean" or mean(clean) - mean(accuracies) <= MOST_POINTS_LOST
    return met


def scores(options):
    bad = {"site-03": "noise", "site-05": "zeros", "site-07": "replays"}
    met, options.validation = True, True
    balanced = {"held_out": "t10k-images-idx3-ubyte.gz"}  # no accuracy is taken from these runs
    for title, contributions, compression in [
        ("scored by the coordinator", balanced, None),
        ("the same, with int2", balanced, {"method": "int2"}),
        ("scored by a site that trains", {"validator": "site-01"}, None),
    ]:
        settings = {"contributions": contributions, "compression": compression}
        strategy = WithBadSites(bad=bad)
        _, findings = train(options, title, strategy, options.seeds[0], rounds=20, **settings)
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
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="scores takes one")
    parser.add_argument("--attacks", nargs="*", choices=ATTACKS, default=["loud", "shift", "edge"])
    parser.add_argument("--deviations", type=float, nargs="+", default=[], help="further shifts")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--out", type=Path, default=Path("runs/bad-sites"))
    parser.add_argument("--unmixed", action="store_true", help="set aggregation.mix = false")
    parser.add_argument("--validation", action="store_true", help="score the validation rows")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    sys.exit(not {"rules": rules, "scores": scores}[options.what](options))


if __name__ == "__main__":
    main()
