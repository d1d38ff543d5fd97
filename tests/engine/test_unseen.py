"""Sites that never train, and are measured apart."""

from pathlib import Path

import numpy as np
import pytest
from support import lines
from support.runs import records, summary

import potluck
from potluck.core.errors import InputError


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
