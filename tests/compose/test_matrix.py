"""Any two settings work together, or are refused as docs/combinations.md says."""

import importlib
import os
from itertools import product
from pathlib import Path
from typing import get_args

import pytest
import tomlkit
from compose import matrix, over_https
from compose.cells import Cell
from compose.inputs import write_inputs
from compose.marks import Marks
from support.clusters import needs_ray, run_isolated

import potluck
from potluck.engine.recipes.reading import recipe_from
from potluck.protections.settings import AggregationSettings, CompressionMethod
from potluck.strategies import STRATEGIES
from potluck.tasks import TASKS
from potluck.tasks.analysis import Analysis

TESTS = Path(__file__).parents[1]
SLOW_IMPORTS = ("opacus", "peft", "rouge_score.rouge_scorer", "sacrebleu")
"""Made once here, and not again by each forked worker."""


def cells_on(*backends):
    return [levels for levels in matrix.covering() if levels["backend"] in backends]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    for library in SLOW_IMPORTS:
        importlib.import_module(library)
    return write_inputs(tmp_path_factory.mktemp("inputs"))


def local_cells():
    """All are slow, except for a few that hold every level between them."""
    cells = cells_on("in-process", "workers")
    quick = matrix.one_of_each_level(cells)
    return [c if c in quick else pytest.param(c, marks=pytest.mark.slow) for c in cells]


@pytest.mark.parametrize("levels", local_cells(), ids=matrix.name)
def test_on_this_machine(levels, root):
    cell = Cell(levels, root)
    cell.run()
    Marks(cell).check()


@pytest.mark.slow
def test_over_https(root, subtests):
    """One test, like the next, so that parallel test processes do not each start its parties."""
    with over_https.federation(root) as run:
        for levels in cells_on("https"):
            with subtests.test(matrix.name(levels)):
                run(Cell(levels, root))
    for levels in cells_on("https"):
        with subtests.test(matrix.name(levels)):
            Marks(Cell(levels, root)).check()


@pytest.mark.slow
@needs_ray
def test_on_ray(root, subtests):
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    run_isolated("-m", "compose.on_ray", root, PYTHONPATH=path)
    for levels in cells_on("ray"):
        with subtests.test(matrix.name(levels)):
            cell = Cell(levels, root)
            failure = cell.out / "failure.txt"
            assert not failure.exists(), failure.read_text()
            Marks(cell).check()


REFUSED = {"+".join(sorted(clash)): (clash, cell) for clash, cell in matrix.refused().items()}


@pytest.mark.parametrize("name", REFUSED)
def test_a_conflict_is_refused_by_name_as_the_recipe_is_read(name, root, tmp_path, cli):
    """So it is refused on every back end, and before a run is submitted."""
    clash, levels = REFUSED[name]
    tables = _given(Cell(levels, root).tables())
    with pytest.raises(potluck.InputError):
        recipe_from(tables, {})
    (tmp_path / "recipe.toml").write_text(tomlkit.dumps(tables))
    ended = cli("run", "recipe.toml", "--out", "run")
    assert (ended.status, ended.out, (tmp_path / "run").exists()) == (2, "", False), ended.err
    said = ended.err.lower()
    for level in clash.difference(matrix.AXES["task"]):  # a task may be known by its model
        assert level.split("-")[0] in said or matrix.AXIS_OF[level] in said, said


def _given(table):
    """TOML has no None."""
    return {k: _given(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None}


def test_every_two_levels_meet_unless_a_refusal_stands_between_them():
    met = set().union(*map(matrix.pairs, matrix.covering()))
    apart = {frozenset(p.values()) for p in matrix.every_pair() if not matrix.pairs(p) <= met}
    lora, intake = ("factors", "products"), ("fedssl", "fedu", "fedema")
    by_their_task = product(intake, (*lora, "record-privacy"))
    assert apart <= {*matrix.conflicts(), *matrix.LEFT_OUT, *map(frozenset, by_their_task)}


def test_nothing_that_is_built_in_is_left_out():
    rules = get_args(AggregationSettings.model_fields["rule"].annotation)
    # An analysis takes no model, strategy or update, so tests/analyses has its combinations.
    # So has tests/segmentation for that task, with fewer of them.
    trained = {kind for kind, task in TASKS.items() if not issubclass(task, Analysis)}
    trained.remove("segmentation")
    built_in = {*STRATEGIES, *trained, *rules, *get_args(CompressionMethod)} - {
        "classification",
        "mean",
    }
    assert built_in <= matrix.AXIS_OF.keys()
