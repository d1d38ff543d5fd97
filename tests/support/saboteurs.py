"""FedAvg in which some sites send something other than their work, and what guards against it."""

import math

import torch

from potluck import Mean, Reply, step
from potluck.strategies.fedavg import FedAvg

PROTECTED = {
    "compression": {"method": "int4", "down": "sparse", "density": 0.25},
    "aggregation": {"rule": "norm-bound", "bound": 0.3},
    "contributions": {"validator": "north", "exclude_below": 0.8},
}
"""All that sees each update, at once, for the clinics."""


class Saboteurs(FedAvg):
    bad: dict[str, str] = {}  # noqa: RUF012

    @step(delta=Mean())
    def train(self, site, weights):
        delta = site.fit(weights).weights - weights
        first = site.state.setdefault("first", delta)
        last, site.state["last"] = site.state.get("last"), weights
        size = torch.cat([t.flatten() for t in delta.values()]).square().mean().sqrt()
        sent = {
            None: lambda: delta,
            "flip": lambda: -20 * delta,
            "huge": lambda: 1e9 * delta,
            "nan": lambda: math.nan * delta,
            "zeros": lambda: 0 * delta,
            "noise": lambda: delta.map(lambda tensor: torch.randn_like(tensor) * size),
            "stale": lambda: first,
            "double once": lambda: delta if last else delta.map(torch.Tensor.double),
            "tiny": lambda: 1e-100 * delta.map(torch.Tensor.double),
            "replay": lambda: weights - last if last else delta,
        }[self.bad.get(site.name)]()
        return Reply(delta=sent, weight=site.size)
