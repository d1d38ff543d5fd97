"""The Python in the manual runs, and its tables of settings are complete."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import lines

import potluck
from potluck.aggregation.settings import (
    AggregationSettings,
    CompressionSettings,
    ContributionSettings,
)
from potluck.data.partitions import Partition
from potluck.data.settings import DataSettings
from potluck.engine.evaluation.settings import EvaluateSettings
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.training.settings import LocalSettings
from potluck.strategies import STRATEGIES
from potluck.strategies.atc.settings import AssignSettings, ContrastSettings

ROOT = Path(__file__).parents[2]


def python_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def defined_by(code):
    exec(code, names := {"__name__": __name__})
    return names


def test_the_recipe_example(clinics, monkeypatch):
    monkeypatch.chdir(clinics.parent)
    Path("new.csv").write_text("age,dose,smoker\n70,0.5,yes\n")
    predictions = defined_by(python_in("python.md")[0])["predictions"]
    assert predictions["prediction"].to_pylist() == ["yes"]


def test_the_module_example_is_the_one_that_is_tested():
    assert (ROOT / "examples" / "own_module.py").read_text().endswith(python_in("python.md")[1])


def test_the_strategy_example_is_fedavg():
    average = defined_by(python_in("strategies.md")[0])["Average"]
    theirs, ours = lines.train(rounds=2, strategy=average()), lines.train(rounds=2)
    np.testing.assert_array_equal(lines.slope(theirs), lines.slope(ours))


def test_the_metric_example(clinics):
    brier = defined_by(python_in("evaluation.md")[0])["brier"]
    assert 0 < potluck.run(clinics, evaluate={"metrics": [brier]}).metrics["brier"] < 0.25


@pytest.mark.parametrize(
    "kind",
    [
        Recipe,
        DataSettings,
        Partition,
        LocalSettings,
        EvaluateSettings,
        AggregationSettings,
        CompressionSettings,
        ContributionSettings,
        AssignSettings,
        ContrastSettings,
        *STRATEGIES.values(),
    ],
)
def test_every_setting_is_in_the_manual(kind):
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    named = r"(?m)(^|`\[?|`\w+\.){}\b"
    assert [key for key in kind.model_fields if not re.search(named.format(key), manual)] == []
