"""What a finished run must hold, and the mark that each setting must have left on it."""

import json
import math
from fnmatch import fnmatchcase

import torch
from compose.cells import EPSILON
from compose.matrix import RULES
from safetensors.torch import load
from support import runs

import potluck
from potluck.core import messages

KEPT = {
    "fedadam": "first",
    "scaffold": "control",
    "pgfed": "gradients",
    "diloco": "momentum",
    "atc": "models",
    "atc-mixing": "models",
}
"""What a strategy builds up at the coordinator."""
SHARES = {"int8": 0.4, "sparse": 0.15}
"""The most that a compressed update may have of its plain size."""


class Marks:
    def __init__(self, cell):
        self.cell, self.out, self.summary = cell, cell.out, runs.summary(cell.out)
        self.rounds = cell.tables()["rounds"]
        last = self.out / "checkpoints" / f"round-{self.rounds}.safetensors"
        self.state = messages.load(last)["state"]

    def check(self):
        """Each axis has a method, which is given its level, and checks its absence too."""
        assert (self.summary["status"], self.summary["rounds_done"]) == ("done", self.rounds)
        assert "</html>" in (self.out / "report.html").read_text("utf-8")
        for axis, level in self.cell.levels.items():
            getattr(self, axis)(level)

    def task(self, _):
        assert _finite(self.summary["metrics"])
        assert (models := _models(self.out))
        for weights in (self.state["weights"], *map(load, models.values())):
            assert all(tensor.isfinite().all() for tensor in weights.values())

    def strategy(self, level):
        if level in KEPT:
            kept = [t for t in messages.leaves(self.state[KEPT[level]]) if torch.is_tensor(t)]
            assert any(map(torch.any, kept))

    def lora(self, level):
        assert any("lora_" in name for name in self.state["weights"]) == bool(level)

    def backend(self, level):
        if level == "network":
            assert "run" in self.summary
            return
        machine = self.summary["machine"]
        assert machine["workers"] == (2 if level == "workers" else 1)
        assert machine["path"] == ("cohort" if level == "cohort" else "ordinary"), machine

    def privacy(self, level):
        assert ("privacy" in self.summary) == bool(level)
        if level:
            privacy = self.summary["privacy"]
            assert f"{privacy['unit']}-privacy" == level
            for site in self.cell.training:
                assert 0.9 * EPSILON < privacy["sites"][site]["epsilon"] <= EPSILON
            assert not self._sites_with(split="train", metric="loss")

    def aggregation(self, level):
        screened = level in RULES or "contributions" in self.cell
        assert self._sites_with(metric="distance") == set(self.cell.training * screened)
        assert bool(self._sites_with(metric="loss")) == (level != "secure")

    def compression(self, level):
        size = messages.size(self.state["weights"])
        sent = self.summary["bytes_up"] / (size * self.rounds * len(self.cell.training))
        sent -= "pgfed" in self.cell  # its gradient travels whole
        updates = 1 + ("scaffold" in self.cell)
        print("SENT", round(sent, 2))
        assert sent < updates * SHARES[level] if level else sent > 0.99 * updates

    def contributions(self, level):
        file = self.out / "findings" / "contributions.json"
        assert file.exists() == bool(level)
        if level:
            assert sorted(json.loads(file.read_text())) == self.cell.training
            assert runs.records(self.out, metric="gain", round=self.rounds)

    def personal(self, level):
        part = f"{self.cell.private}.*"
        assert any(fnmatchcase(name, part) for name in self.state["weights"]) == (level != "private")
        own = [file.read_bytes() for file in self.out.glob("sites/*/*model.safetensors")]
        if level or {"pgfed", "ditto", "groups"} & set(self.cell.levels.values()):
            assert len(set(own)) >= len(self.cell.training)
            assert len(own) == len(self.cell.sources)

    def unseen(self, level):
        assert ("unseen" in self.summary) == bool(level)
        if level:
            assert self.summary["unseen"]["sites"] == self.cell.unseen
            assert _finite(self.summary["unseen"]["metrics"])
            assert self._sites_with(split="train") <= set(self.cell.training)

    def hub(self, level):
        assert (self.out / "hub").exists() == bool(level)
        if level:
            assert potluck.Hub(self.out / "hub").tags() == [(r + 1, 0) for r in range(self.rounds)]

    def baselines(self, level):
        found = self.summary.get("baselines", {})
        assert sorted(found) == ["alone", "pooled"] * bool(level)
        assert all(map(_finite, found.values()))

    def resumed(self, level):
        """Unless its noise is secret, it ends like one process that nothing has stopped."""
        if level and not self.cell.levels["privacy"]:
            straight = self.cell.folder / "straight"
            potluck.run(self.cell.tables(), out=straight, workers=1)
            assert _models(self.out) == _models(straight)
            assert runs.records(self.out) == runs.records(straight)

    def _sites_with(self, **wanted):
        return {record["site"] for record in runs.records(self.out, **wanted)} - {None}


def _models(run):
    files = [*run.glob("model/*.safetensors"), *run.glob("sites/*/*.safetensors")]
    return {file.relative_to(run): file.read_bytes() for file in files}


def _finite(metrics):
    return metrics and all(map(math.isfinite, metrics.values()))
