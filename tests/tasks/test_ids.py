"""Which columns count as ids, and what `data.group` changes in a simulation."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.clinics import write_csv
from support.runs import summary
from support.visits import visits

from potluck.core.errors import InputError
from potluck.data.id_columns import mark_id_columns, person_column
from potluck.data.rows import Rows
from potluck.engine.recipes.reading import recipe_from
from potluck.simulation.population import read_population
from potluck.simulation.run import prepare_simulation

WORDS = [a + b + c for a in "bdgkmpst" for b in ("ar", "el", "on") for c in ("a", "is", "ew")]


def judged(columns):
    table = pa.Table.from_pylist(columns) if isinstance(columns, list) else pa.table(columns)
    return mark_id_columns(Rows(table, "a.csv", np.arange(len(table)) + 2))


@pytest.mark.parametrize(
    "name", ["MRN", "PatientID", "pat_nr", "Patient #", "USUBJID", "NHS number", "last_name", "id"]
)
def test_a_name_alone_marks_ids_however_few_they_are(name):
    assert person_column(judged({name: ["ann", "bob"] * 9})) == name


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: f"K{n:03}",
        lambda n: WORDS[n],
        lambda n: f"{WORDS[n]}@example.org",
        lambda n: n + 1,
        lambda n: 7_000_003 + 977 * n,
        lambda n: 7_000_003.0 + 977 * n,
    ],
)
def test_ids_under_any_name_are_known_by_what_is_constant(spell):
    rows, numbers = visits("north", "x"), {}
    for row in rows:
        row["x"] = spell(numbers.setdefault(row["x"], len(numbers)))
    assert list(judged(rows).id_columns) == ["x"]
    assert person_column(judged(rows)) == "x"


@pytest.mark.parametrize(("changed", "is_id"), [(0, True), (0.03, True), (0.2, False), (1, False)])
def test_a_long_table_is_judged_by_how_constant_its_columns_are(changed, is_id):
    rng = np.random.default_rng(0)
    person = rng.integers(len(WORDS), size=40_000)
    born = np.where(rng.random(len(person)) < changed, rng.permutation(person), person) + 1900.5
    columns = {"x": np.array(WORDS)[person], "born": born, "dose": rng.normal(size=len(person))}
    assert (person_column(judged(columns)) == "x") == is_id


def test_honest_columns_are_not_ids():
    rng = np.random.default_rng(0)
    school = np.minimum(rng.geometric(0.3, 2000), 16)
    month, person = rng.integers(12, size=2000), rng.integers(300, size=2000)
    columns = {
        "school": [WORDS[n] for n in school],
        "school_years": school,
        "month": [WORDS[n] for n in month],
        "season": month // 3,
        "country": [WORDS[n] for n in rng.integers(40, size=2000)],
        "admission_type_id": rng.integers(1, 12, 2000),
        "phone": rng.choice(["yes", "no"], 2000),
        "patient": rng.choice(["in", "out"], 2000),
        "year": rng.choice([f"FY{year}" for year in range(2005, 2025)], 2000),
        "age": rng.integers(1, 90, 300)[person],
        "height": rng.integers(150, 200, 300)[person],
        "income": rng.integers(200, 900, 300)[person] * 100,
        "cost": [f"${n:,.2f}" for n in rng.uniform(0, 9000, 2000)],
        "seen": [
            f"{m + 1}/{d}/2021" for m, d in zip(month, rng.integers(1, 28, 2000), strict=True)
        ],
    }
    assert judged(columns).id_columns == {}


def test_a_verdict_follows_its_column_through_a_rename():
    rows = judged(visits("north")).renamed({"MRN": "colour"})
    assert rows.has("colour")
    assert person_column(rows) == "colour"


def recipe(folder, rows=None, **changes):
    write_csv(folder / "all.csv", rows or visits("north", people=60))
    tables = {
        "data": {"path": "all.csv", "root": folder, "group": "mrn"},
        "task": {"kind": "classification", "label": "ill"},
    }
    return recipe_from(tables, changes)


@pytest.mark.parametrize(
    "data",
    [
        {},
        {"limit": 200},
        {"sample": 0.5},
        {"partition": {"sites": 4}},
        {"partition": {"by": "dirichlet", "sites": 3}, "limit": 300, "sample": 0.8},
    ],
)
def test_every_split_has_all_of_a_persons_rows_or_none(tmp_path, data):
    ids = np.array([row["mrn"] for row in visits("north", people=60)])
    sites = read_population(recipe(tmp_path, data=data)).sites
    parts = [rows for site in sites.values() for rows in site.rows.values()]
    assert len(parts) >= 2
    for rows in parts:
        assert not rows.has("mrn")
        assert len(rows) == np.isin(ids, ids[rows.numbers - 2]).sum()


def test_a_group_column_that_is_missing_or_used_by_the_task_is_refused(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'mrn'"):
        read_population(recipe(tmp_path, data={"group": "mrnn"}))
    with pytest.raises(InputError, match="no task can read"):
        recipe(tmp_path, task={"features": ["MRN", "age"]})


def test_a_site_column_keeps_its_rows_when_sites_use_the_same_ids(tmp_path):
    rows = [row | {"site": site} for site in "ab" for row in visits("north")]
    partition = {"by": "column", "column": "site"}
    sites = read_population(recipe(tmp_path, rows, data={"partition": partition})).sites
    assert [sum(map(len, site.rows.values())) for site in sites.values()] == [len(rows) // 2] * 2


def test_a_person_is_one_record_for_privacy(tmp_path):
    private = recipe(tmp_path, privacy={"epsilon": 3, "unit": "record"})
    _, runtime = prepare_simulation(private, read_population(private), Path())
    assert len(runtime.sites["site-1"].records) == 48


def test_rows_without_an_id_and_people_in_the_test_file_are_reported(tmp_path):
    rows = visits("north")
    write_csv(tmp_path / "test.csv", rows[:50])
    rows[3]["mrn"] = ""
    population = read_population(recipe(tmp_path, rows, data={"test": "test.csv"}))
    dropped, shared = (warning.text for warning in population.warnings)
    assert "have no 'mrn': row 5" in dropped
    assert "both the training rows and the test rows" in shared


@pytest.mark.parametrize("as_text", [True, False])
def test_init_proposes_the_group_and_a_run_without_it_warns(cli, as_text):
    for site in ("north", "south"):
        write_csv(Path(f"{site}.csv"), visits(site, "patient_id", as_text))
    assert cli("init", "north.csv", "south.csv", "--out=r.toml").status == 0
    text = Path("r.toml").read_text()
    assert tomllib.loads(text)["data"]["group"] == "patient_id"
    assert json.loads(cli("check", "r.toml", "--json").out)["warnings"] == []

    Path("r.toml").write_text(text.replace("group =", "# group ="))
    result = cli("run", "r.toml", "--set=rounds=1", "--out=run")
    assert result.status == 0
    assert " ".join(result.err.split()).count("which person a row belongs to") == 1
    warnings = " ".join(summary(Path("run"))["warnings"])
    assert 'group = "patient_id"' in warnings
    assert "'patient_id' is left out" in warnings


def test_a_column_that_is_left_out_is_not_called_a_category_too(tmp_path):
    rows = [
        {"ticket": f"PC {n}" if n % 4 else str(n), "fare": n % 7, "ill": n % 2} for n in range(200)
    ]
    for allowed in (None, "ticket"):
        tickets = recipe(tmp_path, rows, data={"group": None, "not_ids": allowed})
        plan, _ = prepare_simulation(tickets, read_population(tickets), Path())
        (warning,) = plan.learner.warnings()
        assert "'ticket' is left out" in warning


def test_one_patients_id_does_not_leave_as_a_mean(tmp_path):
    rows = [row | {"mrn": 4711} for row in visits("north")]
    listed = recipe(tmp_path, rows, data={"group": None}, task={"features": ["mrn", "age"]})
    plan, _ = prepare_simulation(listed, read_population(listed), Path())
    assert list(plan.agreed["inputs"]["left_out"]) == ["mrn"]
