"""Sites that never train, and are measured apart."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import lines
from support.clinics import patients, write_csv
from support.runs import model_bytes, records, summary
from torch import nn
from torch.utils.data import TensorDataset

import potluck
from potluck.core.errors import InputError
from potluck.engine.results.site_models import open_model


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "fedadam"])
def test_an_unseen_site_leaves_no_trace_and_is_measured_apart(strategy):
    settings = {"rounds": 4, "strategy": {"name": strategy, "sites_per_round": 1}}
    found = lines.train(evaluate={"unseen": "b"}, **settings)
    without = lines.train(sites=lines.datasets("ac"), **settings)
    np.testing.assert_array_equal(lines.slope(found), lines.slope(without))
    x, y = lines.arrays("b")
    loss = np.mean((x @ lines.slope(found) - y) ** 2)
    assert found.summary["unseen"]["metrics"]["loss"] == pytest.approx(loss)
    assert found.summary["sites"]["b"]["metrics"]["loss"] == pytest.approx(loss)


def test_a_share_is_drawn_once_and_stays_out_of_the_headline(cli, clinics):
    arguments = "run", clinics, "--out=run", "--set=evaluate.unseen=0.1", "--baselines"
    done, run = cli(*arguments), Path("run")
    found = summary(run)
    (unseen,) = found["unseen"]["sites"]
    assert "Unseen sites" in done.out and found["sites"][unseen]["unseen"]
    assert {record["split"] for record in records(run, site=unseen)} == {"unseen"}
    assert "baselines" not in found["sites"][unseen]
    seen = [entry for site, entry in found["sites"].items() if site != unseen]
    losses, rows = ([e["metrics"]["loss"] for e in seen], [e["validation_rows"] for e in seen])
    assert found["metrics"]["loss"] == pytest.approx(np.average(losses, weights=rows))
    assert cli(*arguments, "--set=rounds=7").status == 0
    assert summary(run)["unseen"]["sites"] == [unseen]


def test_an_unseen_site_fine_tunes_like_the_others(clinics):
    plain = potluck.run(clinics, evaluate={"unseen": "west"}).summary
    finetune = {"finetune": {"epochs": 3}}
    tuned = potluck.run(clinics, evaluate={"unseen": "west"}, personal=finetune).summary
    assert tuned["unseen"]["metrics"]["loss"] != plain["unseen"]["metrics"]["loss"]
    assert tuned["bytes_up"] == plain["bytes_up"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evaluate": {"unseen": ["north", "south", "west"]}}, "No site trains"),
        ({"evaluate": {"unseen": "west"}, "contributions": {"validator": "west"}}, "is unseen"),
        ({"evaluate": {"unseen": 1}}, "evaluate.unseen is 1"),
        ({"evaluate": {"unseen": 0.5}, "strategy": {"sites_per_round": 3}}, "only 2 sites train"),
        (
            {
                "evaluate": {"unseen": "west"},
                "personal": {"private": "head"},
                "data": {"validation": 0},
            },
            "holds out no rows",
        ),
    ],
)
def test_refusals(clinics, settings, message):
    with pytest.raises(InputError, match=message):
        potluck.run(clinics, **settings)


def agreed(run):
    return open_model(run).card["agreed"]


@pytest.mark.parametrize("task", [{}, {"kind": "regression", "label": "age"}])
def test_an_unseen_site_shapes_no_scaling_and_no_categories(clinics, tmp_path, task):
    write_csv(clinics.with_name("west.csv"), [row | {"smoker": "ex"} for row in patients("west")])
    potluck.run(clinics, task=task, evaluate={"unseen": "west"}, out=tmp_path / "with")
    clinics.write_text(clinics.read_text().replace(', west = "west.csv"', ""))
    potluck.run(clinics, task=task, out=tmp_path / "without")
    assert agreed(tmp_path / "with") == agreed(tmp_path / "without")
    assert model_bytes(tmp_path / "with") == model_bytes(tmp_path / "without")


def test_a_label_that_only_an_unseen_site_has_is_scored(clinics):
    write_csv(clinics.with_name("west.csv"), [row | {"ill": "maybe"} for row in patients("west")])
    found = potluck.run(clinics, evaluate={"unseen": "west"}).summary
    assert found["unseen"]["metrics"]["accuracy"] == 0


def test_a_crowds_scaling_counts_each_seen_site_once(tmp_path):
    rows = [{"site": f"s{n}", "x": n + k / 2, "label": k} for n in range(300) for k in (0, 1)]
    write_csv(tmp_path / "all.csv", rows)
    write_csv(tmp_path / "test.csv", rows[:3])
    data = {"root": tmp_path, "path": "all.csv", "partition": {"by": "column", "column": "site"}}
    recipe = {
        "rounds": 1,
        "data": data | {"validation": 0, "test": {"s1": "test.csv"}},
        "task": {"kind": "classification"},
        "strategy": {"sites_per_round": 2},
        "evaluate": {"unseen": 0.1, "rounds": []},
    }
    unseen = potluck.run(recipe, workers=1, out=tmp_path / "run").summary["unseen"]["sites"]
    assert len(unseen) == 30 and "s1" not in unseen
    (feature,) = agreed(tmp_path / "run")["inputs"]["features"]
    assert feature["mean"] == pytest.approx(
        np.mean([r["x"] for r in rows if r["site"] not in unseen])
    )


def test_private_parts_train_as_long_as_those_of_the_average_site(tmp_path):
    """Each step of a lone bias closes a fixed share of its distance from the best one."""
    model = nn.Linear(3, 1, dtype=torch.float64)
    nn.init.zeros_(model.bias)
    same = TensorDataset(torch.zeros(4, 3).double(), torch.ones(4).double())
    found = lines.train(
        model,
        lines.datasets("ac") | {"b": same},
        rounds=6,
        data={"validation": 0.25},
        local={"lr": 0.1},
        strategy={"sites_per_round": 1},
        personal={"private": "bias"},
        evaluate={"unseen": "b"},
        out=tmp_path,
    )
    assert found.site_model("b").bias.item() == pytest.approx(1 - 0.8**3)
