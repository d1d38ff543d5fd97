"""The checks across sites: a fault is named, its lines mend it, and honest data is quiet."""

import json
import re
import tomllib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from potluck import Analysis, CheckedColumns, TaskTraits
from potluck.core.errors import InputError
from potluck.core.run_warnings import listening
from potluck.data.rows import Rows
from potluck.engine.recipes.reading import recipe_from
from potluck.simulation.population import read_population
from potluck.simulation.run import prepare_simulation
from potluck.tasks.checks.profiles import ColumnProfile

SITES = ("north", "St. Mary's", "west")
ODD = SITES[1]


def hospital(seed, rows=120):
    """Hospitals differ honestly: in age, in how many are ill, and in the names of their wards."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": rng.normal(45 + 8 * seed, 9, rows).round(),
            "weight": rng.normal(75, 11, rows).round(1),
            "cost": rng.lognormal(6, 1.5, rows).round() * (rng.random(rows) < 0.4),
            "sex": rng.choice(["male", "female"], rows, p=[0.75, 0.25]),
            "smoker": rng.choice([0, 1], rows),
            "ward": rng.choice([f"{'abcd'[seed]}-wing", f"{'abcd'[seed]}-tower"], rows),
            "stage": rng.choice(
                ["early", "late"], rows, p=[0.85 - 0.05 * seed, 0.15 + 0.05 * seed]
            ),
        }
    )


def warnings_of(folder, change=lambda table: table, sites=SITES, at=ODD, **settings):
    for seed, site in enumerate([*sites, "test"]):
        table = hospital(seed)
        (change(table) if site == at else table).to_csv(folder / f"{site}.csv", index=False)
    data = {"sites": {site: f"{site}.csv" for site in sites}, "test": "test.csv", "root": folder}
    tables = {"data": data, "task": {"kind": "classification", "label": "stage"}}
    recipe, found = recipe_from(tables | settings, {}), []
    with listening(lambda warning: found.append(warning.text)):
        prepare_simulation(recipe, read_population(recipe), folder)
    return [text for text in found if text.startswith("Site ")]


def lines_in(text):
    return tomllib.loads("\n".join(re.findall(r"`([^`]* = [^`]*)`", text)))


def with_cells(column, value, count=1):
    return lambda t: t.assign(**{column: t[column].astype(object).mask(t.index < count, value)})


def recoded(column, new_values):
    return lambda table: table.assign(**{column: table[column].map(new_values)})


FAULTS = {
    "pounds": (lambda t: t.assign(weight=t.weight * 2.2046), {"scale": {"weight": 0.4536}}),
    "grams": (lambda t: t.assign(weight=t.weight * 1000), {"scale": {"weight": 0.001}}),
    "one code": (with_cells("age", 999999), {"missing": {"age": [999999]}}),
    "code among codes": (with_cells("smoker", 9, 3), {"missing": {"smoker": [9]}}),
    "negative code": (with_cells("age", -1, 8), {"missing": {"age": [-1]}}),
    "zeros": (with_cells("weight", 0, 30), {"missing": {"weight": [0]}}),
    "wild cell": (with_cells("weight", 71234), {"missing": {"weight": [{"above": 1000}]}}),
    "letters": (
        recoded("sex", {"male": "M", "female": "F"}),
        {"recode": {"sex": {"M": "male", "F": "female"}}},
    ),
    "numbers": (
        recoded("sex", {"male": 1, "female": 2}),
        {"recode": {"sex": {"1": "male", "2": "female"}}},
    ),
    "codes from 1": (recoded("smoker", {0: 1, 1: 2}), {"recode": {"smoker": {"1": 0, "2": 1}}}),
    "other classes": (
        recoded("stage", {"early": "I", "late": "IV"}),
        {"recode": {"stage": {"I": "early", "IV": "late"}}},
    ),
}


@pytest.mark.parametrize(("change", "mend"), FAULTS.values(), ids=FAULTS)
def test_a_fault_gets_one_warning_whose_lines_mend_it(tmp_path, change, mend):
    (warning,) = warnings_of(tmp_path, change)
    ((column, _),) = next(iter(mend.values())).items()
    assert warning.startswith(f"Site {ODD!r}: Column {column!r} ")
    assert "71234" not in warning
    assert lines_in(warning) == {"sites": {ODD: mend}}
    assert warnings_of(tmp_path, change, prepare=lines_in(warning)) == []


@pytest.mark.parametrize("fault", ["pounds", "letters", "numbers"])
def test_of_two_sites_that_disagree_only_one_is_warned(tmp_path, fault):
    change = FAULTS[fault][0]
    found = warnings_of(tmp_path, change, SITES[:2])
    (warning,) = [text for text in found if "(test)" not in text]
    mended = warnings_of(tmp_path, change, SITES[:2], prepare=lines_in(warning))
    assert all("(test)" in text for text in mended)


@pytest.mark.parametrize(
    ("change", "words"),
    [(with_cells("age", None, 110), "mostly empty"), (with_cells("age", 50, 120), "constant")],
)
def test_a_column_that_is_useless_at_one_site_can_be_dropped(tmp_path, change, words):
    (warning,) = warnings_of(tmp_path, change)
    assert words in warning
    assert warnings_of(tmp_path, change, prepare=lines_in(warning)) == []


def test_a_word_among_numbers_can_be_declared_missing(tmp_path):
    change = with_cells("weight", "refused", 20)
    task = {"kind": "classification", "label": "stage", "categorical": "weight"}
    (warning,) = warnings_of(tmp_path, change, task=task)
    assert lines_in(warning) == {"sites": {ODD: {"missing": {"weight": ["refused"]}}}}
    assert warnings_of(tmp_path, change, prepare=lines_in(warning)) == []


def test_honest_differences_and_spellings_of_yes_are_no_fault(tmp_path):
    assert warnings_of(tmp_path, recoded("smoker", {0: "No", 1: "Yes"})) == []
    assert warnings_of(tmp_path, lambda table: table.assign(stage="late")) == []
    assert warnings_of(tmp_path, lambda table: table.assign(cost=table.cost * 2.5)) == []


def test_an_input_that_gives_the_label_away_is_named(tmp_path):
    def change(table):
        return table.assign(smoker=(table.stage == "late") * 1)

    (warning,) = warnings_of(tmp_path, change, [ODD])
    assert "'smoker' is nearly equal to the label 'stage'" in warning
    assert warnings_of(tmp_path, change) == []  # at one site of three, it may be chance


@pytest.mark.parametrize(
    ("change", "at", "lines"),
    [
        (lambda t: t.rename(columns={"weight": "kg"}), "north", {"rename": {"kg": "weight"}}),
        (lambda t: t.assign(extra=1), ODD, {"drop": ["extra"]}),
        (
            lambda t: t.assign(stage=t.stage + "."),
            "test",
            {"recode": {"stage": {"early.": "early", "late.": "late"}}},
        ),
    ],
)
def test_a_run_that_must_go_wrong_is_refused_with_its_mend(tmp_path, change, at, lines):
    with pytest.raises(InputError) as refusal:
        warnings_of(tmp_path, change, at=at)
    assert lines_in(str(refusal.value)) == {"sites": {at: lines}}
    assert warnings_of(tmp_path, change, at=at, prepare={"sites": {at: lines}}) == []


def test_secure_sums_give_the_same_verdicts(tmp_path):
    change = FAULTS["pounds"][0]
    secure = warnings_of(tmp_path, change, aggregation={"secure": True})
    assert secure == warnings_of(tmp_path, change) != []


def test_a_private_run_keeps_a_verdict_on_one_cell_at_the_site(tmp_path, caplog):
    privacy = {"unit": "record", "epsilon": 3}
    assert warnings_of(tmp_path, FAULTS["wild cell"][0], privacy=privacy) == []
    assert "has wild cells" in caplog.text


def test_an_analysis_can_ask_for_the_checks(tmp_path):
    class Weighing(Analysis):
        def task_traits(self):
            return TaskTraits(checked_columns=CheckedColumns(inputs=["weight"]))

        def round(self, state, fed):
            return state

    (warning,) = warnings_of(tmp_path, FAULTS["grams"][0], task=Weighing())
    assert "other units" in warning
    assert warnings_of(tmp_path, FAULTS["one code"][0], task=Weighing()) == []


def test_check_prints_the_warnings_about_a_divided_source(tmp_path, cli):
    with_cells("age", 999999)(hospital(0, 400)).to_csv(tmp_path / "all.csv", index=False)
    (tmp_path / "recipe.toml").write_text(
        'data = { path = "all.csv", partition = { by = "iid", sites = 8 } }\n'
        'task = { kind = "classification", label = "stage" }\n'
    )
    done = cli("check", "recipe.toml", "--json")
    assert done.status == 0
    assert lines_in(json.loads(done.out)["warnings"][0]) == {"missing": {"age": [999999]}}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_measurements_sizes_are_numpys_quantiles_without_its_zeros(sign):
    rng = np.random.default_rng(0)
    for count in (30, 101, 2000):
        values = sign * np.append(rng.uniform(1, 9, count).round(1), [0, 0, -2.5, np.nan])
        table = pa.table({"dose": pa.array(values, from_pandas=True)})
        profile = ColumnProfile(Rows(table, "a.csv", np.arange(len(values))), "dose", fewest=5)
        expected = np.quantile(np.abs(values[np.abs(values) > 0]), [0.1, 0.5, 0.9])
        assert list(profile.sizes.values()) == expected.tolist()
