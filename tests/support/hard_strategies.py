"""Strategies that lean on the parts of the engine that the built-in ones do not.

Recipes name them as "hard_strategies.py:Class", so this file imports only Potluck's public names.
"""

from pathlib import Path

import torch

from potluck import Gather, Mean, Reply, RunError, State, Strategy, Sum, step


class Personal(Strategy):
    """Shaped like PGFed and ATC: a model for each site, and replies of several kinds."""

    def start(self, weights):
        return State(weights, models={}, visits={})

    def round(self, state, fed):
        out = fed.call(
            self.train,
            fed.sample(),
            send={"common": state.weights},
            each=lambda site: {"own": state.models.get(site, state.weights), "address": site},
        )
        visits = {site: state.visits.get(site, 0) + n for site, n in out["visits"].items()}
        return state.replace(
            weights=state.weights + out["delta"],
            models=state.models | dict(out["model"]),
            visits=state.visits | visits,
        )

    @step(delta=Mean(), model=Gather(), visits=Sum())
    def train(self, site, common, own, address):
        assert address == site.name
        fit = site.fit((common + own) / 2)
        return Reply(
            delta=fit.weights - common, model=fit.weights, visits={site.name: 1}, weight=site.size
        )


class TwoExchanges(Strategy):
    """Sites train and keep their change, learn the mean size of all changes, and then send."""

    tripwire: str = ""
    """A file. While it exists, round 2 fails after both exchanges."""

    def round(self, state, fed):
        cohort = fed.sample()
        sizes = fed.call(self.prepare, cohort, send={"weights": state.weights})
        out = fed.call(self.finish, cohort, send={"size": sizes["size"]})
        if fed.round == 2 and self.tripwire and Path(self.tripwire).exists():
            raise RunError("tripped")
        return state.replace(weights=state.weights + out["delta"])

    @step(size=Mean())
    def prepare(self, site, weights):
        site.state["change"] = change = site.fit(weights).weights - weights
        site.state["exchanges"] = site.state.get("exchanges", 0) + 1
        return Reply(size=_norm(change))

    @step(delta=Mean())
    def finish(self, site, size):
        change = site.state.pop("change")
        site.state["exchanges"] += 1
        noise = 1 + 0.01 * site.rng("noise").normal() + 0.01 * torch.randn(()).item()
        scale = size / _norm(change) * noise * 2 / site.state["exchanges"]
        return Reply(delta=change * scale, weight=site.size)


def _norm(weights):
    return sum(tensor.square().sum().item() for tensor in weights.values()) ** 0.5
