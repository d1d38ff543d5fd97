"""What record-level privacy costs on Fashion-MNIST, and whether its ε and noise are as stated.

Usage: python benchmarks/privacy.py FASHION_MNIST_FOLDER [--repeats 3]

The folder holds the four IDX files (Debian's dataset-fashion-mnist package has them). The second
opinion on ε needs Google's accountant. It asks for an older attrs than constraints.txt has, but
works with that one, so install it without its requirements:

    pip install dm-tree && pip install --no-deps dp-accounting==0.6.0

The exit status is 1 unless ε = 8 reaches 80%, both Rényi accountants agree to 1%, and the noise is
right to 3%.
"""

import argparse
import sys
from pathlib import Path
from statistics import mean

import dp_accounting
import torch
from torch.utils.data import TensorDataset

import potluck

EPSILONS, DELTA = (1, 3, 8), 1e-5
SITES, ROUNDS, BATCH = 10, 20, 256
PRIVATE, PLAIN = {"lr": 4.0}, {"lr": 0.4, "momentum": 0.9}  # from trials on held-out training rows


def train(folder, epsilon, seed):
    recipe = {
        "seed": seed,
        "rounds": ROUNDS,
        "data": {
            "root": folder,
            "path": "train-images-idx3-ubyte.gz",
            "test": "t10k-images-idx3-ubyte.gz",
            "partition": {"by": "iid", "sites": SITES},
            "validation": 0,
        },
        "task": {"kind": "classification"},
        "model": {"name": "linear"},
        "local": {"batch_size": BATCH, "schedule": "linear"} | (PRIVATE if epsilon else PLAIN),
        "evaluate": {"rounds": []},
    }
    if epsilon:
        recipe["privacy"] = {"epsilon": epsilon, "delta": DELTA}
    return potluck.run(recipe, workers=1).summary


def second_opinions(spend):
    """ε by Rényi divergences, as in Potluck, and by the tighter privacy loss distribution."""
    step = dp_accounting.PoissonSampledDpEvent(
        spend["rate"], dp_accounting.GaussianDpEvent(spend["noise"])
    )
    accountants = dp_accounting.rdp.RdpAccountant(), dp_accounting.pld.PLDAccountant()
    return [one.compose(step, spend["steps"]).get_epsilon(DELTA) for one in accountants]


def measured_noise(epsilon, rows, spend):
    """The noise multiplier at a like site whose rows are zeros, so that only noise moves it."""
    model = torch.nn.Linear(200, 100, bias=False)
    result = potluck.run(
        model,
        [TensorDataset(torch.zeros(rows, 200), torch.zeros(rows, dtype=torch.int64))],
        rounds=ROUNDS,
        data={"validation": 0},
        local={"batch_size": BATCH, "lr": 1.0},
        privacy={"epsilon": epsilon, "delta": DELTA},
    )
    deviation = (result.model.weight - model.weight).std().item()
    return deviation * rows * spend["rate"] / spend["steps"] ** 0.5


def accuracy(summaries):
    found = [100 * summary["metrics"]["accuracy"] for summary in summaries]
    return mean(found), f"{mean(found):.1f}% ({min(found):.1f} to {max(found):.1f})"


def show(*cells):
    print(
        "|",
        " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    seeds, sound = range(options.repeats), True
    show("ε", "Accuracy", "ε stated", "Google's Rényi", "Google's PLD", "Noise stated", "Measured")
    show(*["---"] * 7)
    for epsilon in EPSILONS:
        summaries = [train(options.data, epsilon, seed) for seed in seeds]
        site, stated = next(iter(summaries[0]["privacy"]["sites"].items()))
        (spend,) = stated["spent"]
        renyi, tight = second_opinions(spend)
        noise = measured_noise(epsilon, summaries[0]["sites"][site]["train_rows"], spend)
        percent, text = accuracy(summaries)
        show(epsilon, text, stated["epsilon"], renyi, tight, spend["noise"], noise)
        sound &= abs(renyi / stated["epsilon"] - 1) < 0.01 and tight <= stated["epsilon"] <= epsilon
        sound &= abs(noise / spend["noise"] - 1) < 0.03 and (epsilon < 8 or percent >= 80)
    show("none", accuracy([train(options.data, None, seed) for seed in seeds])[1], *[""] * 5)
    sys.exit(not sound)


if __name__ == "__main__":
    main()
