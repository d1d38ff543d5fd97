"""The big exchange: a model of random values, with training replaced by adding a constant."""

import torch

import potluck


class Ballast(potluck.Task):
    tensors: int
    values: int

    def objective(self, agreed, model, root):
        return BallastObjective(self.tensors, self.values)


class BallastObjective(potluck.Objective):
    def __init__(self, tensors, values):
        self.sizes = [values] * tensors

    def build(self):
        return torch.nn.ParameterList(torch.rand(size) for size in self.sizes)

    def encode(self, rows):
        return Nothing(len(rows))

    def loss(self, model, batch):
        raise NotImplementedError("Nothing is trained or measured.")


class Nothing:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def batch(self, indices):
        return potluck.Batch(indices, indices, len(indices))


class AddConstant(potluck.Strategy):
    """FedAvg's round, message for message."""

    def round(self, state, fed):
        out = fed.call(self.train, fed.sample(), send={"weights": state.weights})
        return state.replace(weights=state.weights + out["delta"])

    @potluck.step(delta=potluck.Mean())
    def train(self, site, weights):
        constant = site.rng("constant").uniform()
        return potluck.Reply(delta=weights.map(lambda w: (w + constant).sub_(w)), weight=site.size)
