"""From a cell of the matrix to its data, its recipe and its run. The text is model-written."""

import json
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import atc
from support.federation import SUBMITTER, USUAL, Federation
from support.groups import COLOURS, squad
from support.stripes import stripes

import potluck
from potluck.engine.recipes.reading import overlay, recipe_from
from potluck.engine.results.checkpoints import Checkpoints
from potluck.network.coordinator import exchange
from potluck.network.coordinator.roster import turn
from potluck.network.site.owner import Owner, read_datasets
from potluck.network.site.participation import Participation

EPSILON = 8.0
ROUNDS = 2
ROWS = 12

SHORT = {"max_new_tokens": 2}
TASKS = {
    "table": ("mlp", {"kind": "classification", "label": "colour", "features": ["x", "y"]}),
    "regression": ("mlp", {"kind": "regression", "label": "y", "features": ["x"]}),
    "images": ("mlp", {"kind": "classification"}),
    "self-supervised": ("mlp", {"kind": "self-supervised", "projector": [32, 8], "neighbours": 3}),
    "text": ("bert", {"kind": "classification", "text": "thing", "label": "colour"}),
    "chat": ("llama", {"kind": "chat", "prompt": "thing", "answer": "colour"}),
    "completion": ("llama", {"kind": "completion", "text": "context"}),
    "preference": ("llama", {"kind": "preference", "prompt": "thing", "chosen": "colour"}),
    "seq2seq": ("t5", {"kind": "seq2seq", "prompt": "thing", "answer": "colour"} | SHORT),
    "extractive-qa": ("bert", {"kind": "extractive-qa"}),
    "groups": ("bert", None),
}
GROUPS = ("text", "extractive-qa")
MLP = {"name": "mlp", "hidden": [16, 32]}
PRIVATE = {"mlp": "1", "llama": "*.0.self_attn", "bert": "*.0.attention", "t5": "*.SelfAttention"}
STRATEGIES = {
    "atc": atc.settings(assign={"rounds": 1})["strategy"],
    "atc-mixing": atc.settings("atc-mixing", assign=False, contrast={"public": None})["strategy"],
    "atc-vanilla": atc.settings(assign=False, contrast=False)["strategy"],
}


@contextmanager
def _interrupted_in(round):
    """When the sites have done its work, which is then lost."""

    def commit(checkpoints, *arguments, commit=Checkpoints.commit):
        if len(checkpoints.records) == round:
            raise KeyboardInterrupt
        commit(checkpoints, *arguments)

    with mock.patch.object(Checkpoints, "commit", commit), pytest.raises(KeyboardInterrupt):
        yield


class Cell:
    def __init__(self, levels, folder, tiny):
        self.levels, self.folder, self.out = levels, folder, folder / "run"
        self.architecture, self._task = TASKS[levels["task"]]
        self._base = None if self.architecture == "mlp" else Path(tiny(self.architecture))
        count = 8 if "cohort" in self else 5 if "krum" in self else 3 if self._task else 4
        self.training = [f"site{number}" for number in range(count)]
        self.unseen = ["new0", "new2"][: ("unseen" in self) * (1 + ("secure" in self))]
        self.sources = {
            site: self._write(site, seed) for seed, site in enumerate(self.training + self.unseen)
        }

    def __contains__(self, level):
        return level in self.levels.values()

    @property
    def private(self):
        return "*.1" if "self-supervised" in self else PRIVATE[self.architecture]

    def run(self):
        """Leave the run's folder in `out`, with the sites' own models, or raise the refusal."""
        if "network" in self:
            return self._federate()
        options = {"workers": 1 + ("workers" in self), "baselines": "baselines" in self}
        if "resumed" in self:
            with _interrupted_in(self.tables()["rounds"]):
                potluck.run(self.tables(), out=self.out, **options)
        potluck.run(self.tables(), out=self.out, **options)

    def tables(self):
        levels = self.levels
        tables = {
            "rounds": ROUNDS + (levels["strategy"] == "atc"),
            "device": "cpu",
            "data": {"root": self.folder, "validation": 0.34},
            "model": {"name": str(self._base)} if self._base else MLP,
            "local": {"batch_size": 4, "steps": 2},
            "strategy": STRATEGIES.get(levels["strategy"], {"name": levels["strategy"]}),
            "evaluate": {"rounds": []},
        }
        if self._task:
            tables = overlay(tables, {"task": self._task, "data": self._data(self.sources)})
        else:
            tables["groups"] = {task: self._group(task) for task in GROUPS}
        for axis, level in levels.items():
            tables = overlay(tables, self._changes(axis, level) if level else {})
        return tables

    def _changes(self, axis, level):
        match axis, level:
            case "lora", _:
                return {"model": {"lora": {"rank": 2, "average": level}}}
            case "privacy", _:
                return {"privacy": {"unit": level.removesuffix("-privacy"), "epsilon": EPSILON}}
            case "aggregation", "secure":
                return {"aggregation": {"secure": True}}
            case "aggregation", _:
                return {"aggregation": {"rule": level}}
            case "compression", _:
                return {"compression": {"method": level}}
            case "contributions", _:
                return {"contributions": {"validator": self.training[0]}}
            case "personal", "private":
                return {"personal": {"private": self.private}}
            case "personal", "finetune":
                return {"personal": {"finetune": {"steps": 1}}}
            case "unseen", _:
                return {"evaluate": {"unseen": self.unseen}}
            case "hub", _:
                return {"hub": {}}
        return {}

    def _data(self, sites):
        if "network" in self:
            return {"dataset": "rows"}
        return {"sites": {site: self.sources[site].name for site in sites}}

    def _group(self, task):
        sites = [site for site in self.sources if GROUPS[int(site[-1]) % 2] == task]
        group = {"task": TASKS[task][1], "data": self._data(sites)}
        return group | ({"sites": sites} if "network" in self else {})

    def _write(self, site, seed):
        if self.levels["task"] in ("images", "self-supervised"):
            pixels, labels = stripes(ROWS, seed)
            np.savez(path := self.folder / f"{site}.npz", x=pixels, y=labels)
            return path
        rng = np.random.default_rng(seed)
        rows = [
            asked
            | {"thing": f"{thing} {at}", "colour": colour, "rejected": "odd"}
            | {"x": rng.normal(len(colour)), "y": rng.normal()}
            for at in range(ROWS // len(COLOURS))
            for asked, (thing, colour) in zip(squad([seed + at]), COLOURS.items(), strict=True)
        ]
        (path := self.folder / f"{site}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return path

    def _federate(self):
        def in_turn(*arguments, answer=Participation.answer):
            with turn:  # these sites are threads, which share torch's random generator
                return answer(*arguments)

        recipe = recipe_from(self.tables(), {"federation": {"sites": list(self.sources)}})
        models = {self._base.name: self._base} if self._base else {}
        with (
            mock.patch.object(Participation, "answer", in_turn),
            mock.patch.object(exchange, "OFFLINE_SECONDS", 10**6),
        ):
            fed = Federation(self.folder / "federation", models=models)
            try:
                fed.join(SUBMITTER, "submitter")
                owners = [self._enrol(fed, site, models) for site in self.sources]
                run = fed.sam.submit(recipe)
                for site, owner in zip(self.sources, owners, strict=True):
                    owner.approve(run, None)
                    fed.start(site)
                *_, status = fed.sam.watch(run)
                assert status.state == "done", status.detail
                fed.sam.pull(run, self.out)
                for site, owner in zip(self.sources, owners, strict=True):
                    with suppress(potluck.InputError):  # a plain run leaves it none
                        owner.export(run, self.out / "sites" / site)
            finally:
                fed.dismiss()
                fed.stop()

    def _enrol(self, fed, site, models):
        owner = Owner(fed.join(site))
        datasets = read_datasets(owner.home, {"train": [f"rows={self.sources[site]}"]}, {}, None)
        owner.add(datasets, models, {})
        owner.allow(SUBMITTER, None, USUAL, False, None)
        return owner
