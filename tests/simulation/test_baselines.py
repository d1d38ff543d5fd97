"""Each site alone and all data pooled, with the federation's budget."""

from collections import Counter

import numpy as np
import pytest
import torch
from support import lines, runs
from torch import nn
from torch.utils.data import TensorDataset

import potluck


def descend(gradient, steps):
    w = lines.START
    for _ in range(steps):
        w = w - 0.05 * gradient(w)
    return w


def mse(w, sites):
    return np.mean(np.concatenate([x @ w - y for x, y in map(lines.arrays, sites)]) ** 2)


def test_baselines_match_numpy_and_are_scored_on_the_headline_rows():
    settings = {"data": {"validation": 0, "test_only": "c"}, "local": {"epochs": 2}}
    summary = lines.train(rounds=3, baselines=True, strategy="fedadam", **settings).summary

    alone = [descend(lambda w, site=site: lines.gradient(site, w), 6) for site in "ab"]
    pooled = descend(lambda w: (5 * lines.gradient("a", w) + 9 * lines.gradient("b", w)) / 14, 6)
    baselines = summary["baselines"]
    assert baselines["alone"]["mse"] == pytest.approx(np.mean([mse(w, "c") for w in alone]))
    assert baselines["pooled"]["mse"] == pytest.approx(mse(pooled, "c"))


def test_one_whole_batch_a_round_federates_exactly_as_pooling_does():
    summary = lines.train(rounds=4, baselines=True, data={"validation": 0.3}).summary
    assert summary["baselines"]["pooled"] == pytest.approx(summary["metrics"])
    assert summary["baselines"]["alone"] != pytest.approx(summary["metrics"])
    for site in summary["sites"].values():
        assert site["baselines"]["pooled"] == pytest.approx(site["metrics"])
        assert site["baselines"].keys() == {"alone", "pooled"}


@pytest.mark.parametrize("cohort", [4, 2])
@pytest.mark.parametrize("work", [{"epochs": 2}, {"steps": 3}])
def test_each_baseline_trains_on_as_many_batches_as_the_federation(tmp_path, work, cohort):
    batches = Counter()

    class Counting(nn.Linear):
        def forward(self, x):
            if self.training:
                begun = [name for name in ("alone", "pooled") if any(tmp_path.glob(f"*/{name}"))]
                batches[begun[-1] if begun else "federated"] += 1
            return super().forward(x)

    site = TensorDataset(torch.ones(8, 1), torch.ones(8))
    lines.train(
        Counting(1, 1),
        [site] * 4,
        test=site,
        rounds=4,
        local={"batch_size": 4, **work},
        strategy={"sites_per_round": cohort},
        baselines=True,
        out=tmp_path,
    )
    budget = 4 * cohort * work.get("steps", 2 * 2)
    assert batches == {"federated": budget, "alone": budget, "pooled": budget}


def test_baselines_can_be_added_later_and_leave_the_federated_model_as_it_was(clinics, tmp_path):
    run = tmp_path / "run"
    potluck.run(clinics, out=run)
    model = runs.model_bytes(run)
    added = potluck.run(clinics, out=run, baselines=True).summary["baselines"]
    assert runs.model_bytes(run) == model
    assert potluck.run(clinics, out=run).summary["baselines"] == added
    assert "baselines" not in potluck.run(clinics, out=run, rounds=4).summary

    raised = potluck.run(clinics, out=run, baselines=True, rounds=5)
    direct = potluck.run(clinics, baselines=True, rounds=5)
    assert raised.summary["baselines"] == direct.summary["baselines"]


def test_baselines_without_rows_to_measure_them_on_are_refused(tmp_path):
    with pytest.raises(potluck.InputError, match=r"data\.validation"):
        lines.train(baselines=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
