"""A regression small enough to work out in NumPy: three sites, each with a line of its own."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import potluck

SIZES = {"a": 5, "b": 9, "c": 14}
START = np.array([0.5, -0.25, 0.125])


def arrays(site):
    rng = np.random.default_rng(SIZES[site])
    x = rng.normal(size=(SIZES[site], 3))
    return x, x @ rng.normal(size=3) + rng.normal(scale=0.1, size=len(x))


def gradient(site, w):
    """Of the mean squared error over all of a site's rows."""
    x, y = arrays(site)
    return 2 * x.T @ (x @ w - y) / len(y)


def datasets(names=SIZES, dtype=torch.float64):
    return {
        site: TensorDataset(*(torch.tensor(side, dtype=dtype) for side in arrays(site)))
        for site in names
    }


def line(dtype=torch.float64):
    model = nn.Linear(3, 1, bias=False, dtype=dtype)
    model.weight.data[0] = torch.tensor(START)
    return model


def plain_loop(make_optimizer, stages, *, loss=nn.functional.mse_loss, clip=None):
    """Whole-batch training at site c. Each stage has an optimiser, and lists shares of its rate."""
    model, (x, y) = line(), datasets("c")["c"].tensors
    for shares in stages:
        optimizer = make_optimizer(model.parameters())
        peak = optimizer.param_groups[0]["lr"]
        for share in shares:
            optimizer.param_groups[0]["lr"] = peak * share
            optimizer.zero_grad()
            loss(model(x)[:, 0], y).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model.weight.detach().numpy()[0]


def slope(result):
    return result.model.weight.detach().double().numpy()[0]


def train(model=None, sites=None, **settings):
    """Run in this process with nothing held out. By default, the line on all three sites."""
    defaults = {"workers": 1, "device": "cpu", "data": {"validation": 0}}
    return potluck.run(model or line(), sites or datasets(), **defaults | settings)
