"""Bytes and accuracy of each compression method, under FedAvg on Fashion-MNIST.

Usage: python benchmarks/compression.py FASHION_MNIST_FOLDER [--seed 0]

The folder holds the four IDX files (Debian: dataset-fashion-mnist).
"""

import argparse
from pathlib import Path

import potluck

RECIPE = Path(__file__).with_name("recipes") / "ten_sites.toml"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    settings = {"workers": 1, "seed": options.seed, "data": {"root": options.data}}
    print(f"{'method':<8}{'MB up':>8}{'MB down':>9}{'saving':>8}{'accuracy':>10}")
    plain = None
    for method in (None, "bf16", "int8", "int4", "int2", "sparse"):
        summary = potluck.run(RECIPE, compression=method and {"method": method}, **settings).summary
        up, down = summary["bytes_up"] / 1e6, summary["bytes_down"] / 1e6
        plain = plain or up + down
        cells = f"{up:>8.1f}{down:>9.1f}{plain / (up + down):>7.1f}x"
        print(f"{method or 'none':<8}{cells}{summary['metrics']['accuracy']:>10.1%}", flush=True)


if __name__ == "__main__":
    main()
