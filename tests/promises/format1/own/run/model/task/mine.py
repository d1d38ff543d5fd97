"""A user's opener, task and strategy, as written against the first release."""

import csv

import pyarrow as pa
import torch
from ages import Ages

from potluck import Mean, Objective, Reply, State, Strategy, Task, step


def load(path):
    return [{"age": float(row["age"])} for row in csv.DictReader(path.read_text().splitlines())]


class Constant(Objective):
    def build(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    def encode(self, rows):
        return Ages(rows)

    def loss(self, model, batch):
        return (model(batch.inputs) - batch.targets).square().mean()

    def predict(self, model, rows, device):
        return pa.table({"age": [model.weight.item()] * len(rows)})


class MeanAge(Task):
    def objective(self, agreed, model, root):
        return Constant()


class Halfway(Strategy):
    def start(self, weights):
        return State(weights, share=0.5)

    def round(self, state, fed):
        out = fed.call(self.train, fed.sample(), send={"weights": state.weights})
        return state.replace(weights=state.weights + state.share * out["delta"])

    @step(delta=Mean())
    def train(self, site, weights):
        return Reply(delta=site.fit(weights).weights - weights, weight=site.size)
