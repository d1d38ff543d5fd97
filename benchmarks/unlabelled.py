"""How good are the features that sites with skewed classes learn without labels?

Usage: python benchmarks/unlabelled.py compare|settings|causes|personal FASHION_MNIST_FOLDER
           [--seeds 0 1 2] [--out runs/unlabelled]

Sites train on the first 50,000 training images. The other 10,000 are the validation images, on
which settings are chosen. The same command resumes.

compare   FedBYOL and FedEMA with their defaults, on the test images. The exit status is 1 unless
          the example's FedEMA is 3 points above raw pixels, and not behind FedBYOL.
settings  One change to the defaults at a time, in short runs of the first seed, on the validation
          images. The changes include the length of a round, and averaging the sites' targets.
causes    Why FedEMA loses with the paper's tau, also in short runs on the validation images.
personal  Each site's own encoder against the global one, on the site's held-out images.
"""

import argparse
import copy
import json
import sys
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from seeds import format_gain

import potluck
from potluck.engine.results.models import TrainedModel
from potluck.strategies import FedEMA
from potluck.tasks.selfsupervised.knn import knn_predict

RECIPE = Path(__file__).parents[1] / "examples" / "self-supervised.toml"
TRAINING_IMAGES = 50_000
IMAGES_PER_NEIGHBOUR = 300
"""With this, 200 neighbours vote in a bank of all 60,000 training images."""
LEAST_ABOVE_PIXELS = 3

STRONG_VIEWS = {"crop": 0.4, "strength": 1.0}

CHANGES = {
    "The defaults": {},
    "2 rounds of 100 steps": {"rounds": 2, "local": {"steps": 100}},
    "40 rounds of 5 steps": {"rounds": 40, "local": {"steps": 5}},
    "The mean of the targets": {"strategy": {"name": "fedssl", "average": "target"}},
    "lr 0.0004": {"local": {"lr": 0.0004}},
    "lr 0.004": {"local": {"lr": 0.004}},
    "momentum 0.5": {"task": {"momentum": 0.5}},
    "No mirroring": {"task": {"augment": {"flip": 0}}},
    "A projector of one layer": {"task": {"projector": [512]}},
    "A projector of three layers": {"task": {"projector": [512, 512, 128]}},
    "40 rounds in batches of 128": {"rounds": 40, "local": {"batch_size": 128}},
}


class PrintsShares(FedEMA):
    def kept_shares(self, site, weights, local):
        shares = super().kept_shares(site, weights, local)
        if site.name.endswith("1"):
            print(f"  round {site.round}: {site.name} keeps {shares[0]:.2f} of its own model")
        return shares


CAUSES = {
    "FedBYOL": "fedavg",
    "FedEMA, tau 0.7": PrintsShares(tau=0.7),
    "FedEMA, tau 0.7, drift": PrintsShares(tau=0.7, distance="drift"),
    "FedEMA, tau 0.25": PrintsShares(tau=0.25),
}


class OwnEncoders(FedEMA):
    """FedEMA in which a site's own model is the one that it last trained, as under PGFed."""

    def fit(self, site, weights):
        fit = super().fit(site, weights)
        site.state["model"] = fit.weights
        return fit

    def own_model(self, site, weights):
        return site.state.get("model", weights)


def read_images(folder, split):
    table = potluck.read_table(folder / f"{split}-images-idx3-ubyte.gz")
    pixels = torch.tensor(table["image"].combine_chunks().to_numpy_ndarray())
    return pixels.view(-1, 1, 28, 28), torch.tensor(table["label"].to_numpy()).long()


def train(options, name, seed, data=(), **settings):
    """Train in one thread, so that the CPU time is that of one core. Return the run's folder."""
    source, out = options.out.resolve() / "train.npz", options.out / f"{name} {seed}"
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        pixels, labels = read_images(options.data, "train")
        np.savez(source, x=pixels[:TRAINING_IMAGES, 0], y=labels[:TRAINING_IMAGES])
    if not (out / "model").exists():
        start = time.process_time()
        data = {"root": options.data, "path": str(source), "test": None, **dict(data)}
        settings |= {"workers": 1, "threads": 1, "evaluate": {"rounds": []}}
        potluck.run(RECIPE, out=out, seed=seed, data=data, **settings)
        print(f"{out.name}: {time.process_time() - start:.0f} CPU seconds", flush=True)
    return out


def load_encoder(run):
    return TrainedModel.open(run).loaded.eval().to(memory_format=torch.channels_last)


@torch.no_grad()
def embed(encoder, pixels):
    return torch.cat([encoder(part / 255) for part in pixels.split(256)])


def knn_accuracy(encoder, bank, held_out):
    """The percentage of the held-out images that their neighbours in the bank classify rightly."""
    features, bank_features = embed(encoder, held_out[0]), embed(encoder, bank[0])
    votes = knn_predict(
        features, bank_features, bank[1], round(len(bank[1]) / IMAGES_PER_NEIGHBOUR)
    )
    return 100 * (votes == held_out[1]).float().mean().item()


def with_true_statistics(encoder, pixels):
    """A copy of the encoder whose batch-norm statistics are measured afresh on these images."""
    encoder = copy.deepcopy(encoder)
    torch.optim.swa_utils.update_bn((pixels / 255).split(256), encoder)
    return encoder


def compare(options):
    images = read_images(options.data, "train"), read_images(options.data, "t10k")
    strategies = {"FedEMA": "fedema", "FedBYOL": "fedavg"}
    runs = [
        {name: train(options, name, seed, strategy=rule) for name, rule in strategies.items()}
        for seed in options.seeds
    ]

    def score(name, encoder):
        file = options.out / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(knn_accuracy(encoder, *images)))
        return json.loads(file.read_text())

    pixels = [score("raw pixels", torch.nn.Flatten())] * len(runs)
    print(f"Raw pixels {pixels[0]:.1f}")
    scores = {}
    for name in strategies:
        scores[name] = own = [score(run[name].name, load_encoder(run[name])) for run in runs]
        by_seed = ", ".join(f"{score:.2f}" for score in own)
        print(f"{name} {fmean(own):.1f} ({by_seed}); on raw pixels {format_gain(own, pixels)}")
    print(f"FedEMA on FedBYOL: {format_gain(scores['FedEMA'], scores['FedBYOL'])}")
    return fmean(scores["FedEMA"]) >= max(pixels[0] + LEAST_ABOVE_PIXELS, fmean(scores["FedBYOL"]))


def read_validation(folder):
    """Return a bank of 20,000 training images, and the validation images, each with its labels."""
    pixels, labels = read_images(folder, "train")
    return (pixels[:20_000], labels[:20_000]), (pixels[TRAINING_IMAGES:], labels[TRAINING_IMAGES:])


def vary_settings(options):
    images = read_validation(options.data)
    for name, change in CHANGES.items():
        local = {"steps": 20, "batch_size": 64} | change.get("local", {})
        run = train(options, name, options.seeds[0], **{"rounds": 10, **change, "local": local})
        print(f"{name:<36}{knn_accuracy(load_encoder(run), *images):.1f}", flush=True)
    return True


def causes(options):
    bank, validation = read_validation(options.data)
    print(f"{'Raw pixels':<36}{knn_accuracy(torch.nn.Flatten(), bank, validation):.1f}")
    short = {"rounds": 20, "task": {"augment": STRONG_VIEWS}, "local": {"batch_size": 64}}
    runs = {name: short | {"strategy": strategy} for name, strategy in CAUSES.items()}
    runs["FedBYOL, default views"] = runs["FedBYOL"] | {"task": {}}
    for name, settings in runs.items():
        encoder = load_encoder(train(options, name, options.seeds[0], **settings))
        saved, afresh = (
            knn_accuracy(model, bank, validation)
            for model in (encoder, with_true_statistics(encoder, bank[0][:2048]))
        )
        print(f"{name:<36}{saved:.1f}, or {afresh:.1f} with true statistics", flush=True)
    return True


def personal(options):
    # PGFed passes over all of a site's images in every round, so the sites here are small.
    partition = {"by": "dirichlet", "sites": 5, "alpha": 0.5, "labels": None}
    data = {"partition": partition, "limit": 12_000, "validation": 0.5}
    settings = {"rounds": 10, "local": {"steps": 15, "batch_size": 64}, "task": {"neighbours": 20}}
    methods = {
        "PGFed": {"strategy": {"name": "pgfed", "intake": "fedema"}},
        "FedEMA alone": {"strategy": OwnEncoders()},
        "FedEMA, fine-tuned": {"strategy": OwnEncoders(), "personal": {"finetune": {"epochs": 5}}},
    }
    own, shared = {}, {}
    for name, method in methods.items():
        own[name], shared[name], site_gains = [], [], []
        for seed in options.seeds:
            run = train(options, name, seed, data, **method, **settings)
            sites = json.loads((run / "summary.json").read_text())["sites"].values()
            pairs = [[100 * s[key]["knn_accuracy"] for key in ("metrics", "global")] for s in sites]
            print(run.name, *(f"{mine:.1f}/{common:.1f}" for mine, common in pairs), flush=True)
            own[name].append(fmean(mine for mine, _ in pairs))
            shared[name].append(fmean(common for _, common in pairs))
            site_gains += [mine - common for mine, common in pairs]
        gain = format_gain(own[name], shared[name])
        print(f"{name}: own {fmean(own[name]):.1f}, global {fmean(shared[name]):.1f}, gain {gain}")
        print(f"  At single sites: {min(site_gains):+.1f} to {max(site_gains):+.1f}")
    for name in list(methods)[1:]:
        print(f"Own encoders, PGFed on {name}: {format_gain(own['PGFed'], own[name])}")
    return True


def main():
    experiments = {
        "compare": compare,
        "settings": vary_settings,
        "causes": causes,
        "personal": personal,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=experiments)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/unlabelled"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    torch.set_num_threads(1)
    sys.exit(not experiments[options.what](options))


if __name__ == "__main__":
    main()
