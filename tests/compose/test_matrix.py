"""Any two settings work together, or are refused as docs/combinations.md says.

`pytest tests/compose --matrix` runs every cell, which takes minutes.
"""

from itertools import chain

import pytest
from compose import matrix
from compose.cells import Cell
from compose.marks import Marks
from support import runs

import potluck
from potluck.aggregation.settings import AggregationSettings
from potluck.strategies import STRATEGIES
from potluck.tasks import TASKS

SLICE = [
    "table+scaffold+network+record-privacy+int8+private+hub",
    "regression+fedprox+cohort+finetune+unseen+hub+baselines",
    "images+ditto+workers+site-privacy+secure+unseen",
    "self-supervised+fedema+krum+sparse+contributions+finetune+baselines",
    "chat+diloco+products+int8+contributions+private+unseen+hub",
    "groups+fedadam+factors+median+finetune",
]


def pytest_generate_tests(metafunc):
    whole = metafunc.config.getoption("matrix", False)
    if "allowed" in metafunc.fixturenames:
        cells = matrix.covering() if whole else map(matrix.named, SLICE)
        metafunc.parametrize("allowed", list(cells), ids=matrix.name)
    if "unbatched" in metafunc.fixturenames:
        cells = list(matrix.isolated(matrix.UNBATCHED).values())
        metafunc.parametrize("unbatched", cells if whole else cells[-1:], ids=matrix.name)


def test_settings_work_together_and_each_leaves_its_mark(allowed, tmp_path, tiny):
    cell = Cell(allowed, tmp_path, tiny)
    cell.run()
    Marks(cell).check()


def test_a_run_that_leaves_the_cohort_path_says_why(unbatched, tmp_path, tiny):
    cell = Cell(unbatched, tmp_path, tiny)
    cell.run()
    machine = runs.summary(cell.out)["machine"]
    assert machine["path"] == "ordinary" and machine["path_reason"]


@pytest.mark.parametrize("clash", matrix.conflicts(), ids=lambda clash: "+".join(sorted(clash)))
def test_a_conflict_is_refused_by_name_before_anything_is_written(clash, tmp_path, tiny):
    cell = Cell(matrix.isolated([clash])[clash], tmp_path, tiny)
    words = chain.from_iterable((level.split("-")[0], matrix.AXIS_OF[level]) for level in clash)
    with pytest.raises(potluck.InputError, match="|".join(words)):
        cell.run()
    assert not cell.out.exists()


def test_nothing_that_is_built_in_is_left_out():
    like_another = {"fedavgm", "fedyogi", "classification", "mean"}
    rules = AggregationSettings.model_fields["rule"].annotation.__args__
    assert {*STRATEGIES, *TASKS, *rules} - like_another <= matrix.AXIS_OF.keys()
