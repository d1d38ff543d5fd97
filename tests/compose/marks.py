"""What a finished run must hold, and the mark that each setting must have left on it."""

import json
import math
from fnmatch import fnmatchcase

import torch
from compose.cells import EPSILON
from compose.matrix import AXES, RULES
from safetensors.torch import load, save
from support import runs

import potluck
from potluck.core import messages
from potluck.engine.rounds.journal import JOURNAL, read_journal

KEPT = {
    "fedavgm": "velocity",
    "fedadam": "first",
    "fedyogi": "first",
    "scaffold": "control",
    "pgfed": "gradients",
    "diloco": "momentum",
    **dict.fromkeys(("atc", "atc-mixing", "atc-neighbours"), "models"),
}
"""What a strategy builds up at the coordinator."""
LIKE_FEDAVG = ("fedprox", "fedssl", "fedu", "fedema")
"""They differ from it in nothing but the model that they give."""
BITS = {None: 32, "bf16": 16, "int8": 8, "int4": 4, "int2": 2, "sparse": 14 / 32}
"""For each parameter of an update."""


class Marks:
    def __init__(self, cell):
        self.cell, self.out, self.summary = cell, cell.out, runs.summary(cell.out)
        self.state = self._state(self.out)

    def check(self):
        """Each axis has a method, which is given its level, and checks its absence too."""
        assert (self.summary["status"], self.summary["rounds_done"]) == ("done", self.cell.rounds)
        assert "</html>" in (self.out / "report.html").read_text("utf-8")
        for axis in AXES:
            getattr(self, axis)(self.cell.levels[axis])

    def task(self, _):
        assert _finite(self.summary["metrics"])
        (shared,) = self.out.glob("model/*.safetensors")
        for weights in map(load, [shared.read_bytes(), *_own_models(self.out).values()]):
            assert all(tensor.isfinite().all() for tensor in weights.values())

    def strategy(self, level):
        if level in KEPT:
            kept = [t for t in messages.leaves(self.state[KEPT[level]]) if torch.is_tensor(t)]
            assert any(map(torch.any, kept))
        if level == "atc-vanilla":
            assert self.state["models"] == {}
        if level in LIKE_FEDAVG:
            self._differs_from("fedavg", strategy="fedavg")

    def backend(self, level):
        if level == "https":
            assert "run" in self.summary
        else:
            assert self.summary["machine"]["ray"] == (level == "ray")
            assert self.summary["machine"]["workers"] == 1 + (level == "workers")
        if level != "in-process" or "resumed" in self.cell:
            straight = self._twin("straight")
            assert self._models(self.out) == self._models(straight)
            assert runs.records(self.out) == runs.records(straight)

    def resumed(self, _):
        """`backend` holds it to a run that nothing has stopped."""

    def lora(self, level):
        assert any("lora_" in name for name in self.state["weights"]) == bool(level)
        if level == "products":
            self._differs_from("factors", lora="factors")

    def privacy(self, level):
        assert ("privacy" in self.summary) == bool(level)
        if level:
            privacy = self.summary["privacy"]
            assert f"{privacy['unit']}-privacy" == level
            for site in self.cell.training:
                assert 0.9 * EPSILON < privacy["sites"][site]["epsilon"] <= EPSILON
            assert not runs.records(self.out, split="train", metric="loss")
            self._differs_from("other noise", seed=1)

    def aggregation(self, level):
        screened = level in RULES or "contributions" in self.cell
        assert self._sites_with(metric="distance") == set(self.cell.training * screened)
        assert bool(self._sites_with(metric="loss")) == (level != "secure")

    def compression(self, level):
        """In the last round, since atc-mixing sends more in its first."""
        weights, cell = self.state["weights"], self.cell
        values = sum(tensor.numel() for tensor in weights.parameters.values())
        journal, _ = read_journal(self.out / "checkpoints" / JOURNAL)
        sent = journal[-1]["record"]["bytes_up"] / len(cell.training)
        if synthetic := self.state.get("synthetic"):
            sent -= synthetic["hidden"][:, 0].nbytes  # a summary of each record
        bits = 8 * (sent - messages.size(weights.buffers)) / values
        bits -= 32 * ("pgfed" in cell)  # its gradient travels whole
        bits /= 1 + ("scaffold" in cell)
        assert BITS[level] <= bits < (math.inf if "secure" in cell else BITS[level] + 1), bits

    def contributions(self, level):
        file = self.out / "findings" / "contributions.json"
        assert file.exists() == bool(level)
        if level:
            assert sorted(json.loads(file.read_text())) == self.cell.training
            assert runs.records(self.out, metric="gain", round=self.cell.rounds)

    def personal(self, level):
        shared = any(fnmatchcase(name, f"{self.cell.private}.*") for name in self.state["weights"])
        assert shared == (level != "private")
        last = {"round": self.cell.rounds, "site": None, "split": "validation", "metric": "loss"}
        (untuned,) = runs.records(self.out, **last)
        assert (self.summary["metrics"]["loss"] != untuned["value"]) == (level == "finetune")
        own = _own_models(self.out).values()
        if level or {"pgfed", "ditto", "groups"} & set(self.cell.levels.values()):
            assert len(set(own)) >= len(self.cell.training)
            assert len(own) == len(self.cell.sites)

    def unseen(self, level):
        assert ("unseen" in self.summary) == bool(level)
        if level:
            assert self.summary["unseen"]["sites"] == self.cell.unseen
            assert _finite(self.summary["unseen"]["metrics"])
            assert self._sites_with(split="train") <= set(self.cell.training)

    def hub(self, level):
        assert (self.out / "hub").exists() == bool(level)
        if level:
            tags = potluck.Hub(self.out / "hub").tags()
            assert tags == [(round + 1, 0) for round in range(self.cell.rounds)]

    def baselines(self, level):
        found = self.summary.get("baselines", {})
        assert sorted(found) == ["alone", "pooled"] * bool(level)
        assert all(map(_finite, found.values()))

    def _sites_with(self, **wanted):
        return {record["site"] for record in runs.records(self.out, **wanted)} - {None}

    def _twin(self, name, seed=0, **levels):
        """The folder of the same run in one process, without what has no say in its model."""
        plain = {"backend": "in-process", "hub": None, "baselines": None, "resumed": None}
        self.cell.but(**plain, **levels).train(out := self.out / name, seed)
        return out

    def _differs_from(self, name, **changes):
        assert self._models(self.out) != self._models(self._twin(name, **changes)), name

    def _state(self, run):
        return messages.load(run / "checkpoints" / f"round-{self.cell.rounds}.safetensors")["state"]

    def _models(self, run):
        return save(dict(self._state(run)["weights"])), _own_models(run)


def _own_models(run):
    return {file.parent.name: file.read_bytes() for file in run.glob("sites/*/*model.safetensors")}


def _finite(metrics):
    return metrics and all(map(math.isfinite, metrics.values()))
