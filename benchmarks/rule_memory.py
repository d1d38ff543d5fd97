"""The peak memory of one round under a robust rule, as the number of sites grows.

Usage: python benchmarks/rule_memory.py SITES [--rule krum]

The model has 2.5 million parameters, so each update takes 10 MB. The rows are random numbers.
"""

import argparse
import resource

import torch
from torch.utils.data import TensorDataset

import potluck

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sites", type=int)
parser.add_argument("--rule", default="krum")
options = parser.parse_args()
sites = {
    f"site-{number}": TensorDataset(torch.randn(8, 2500), torch.randint(1000, (8,)))
    for number in range(options.sites)
}
settings = {"data": {"validation": 0}, "aggregation": {"rule": options.rule}}
potluck.run(torch.nn.Linear(2500, 1000), sites, rounds=1, workers=1, device="cpu", **settings)
print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB at the peak")
