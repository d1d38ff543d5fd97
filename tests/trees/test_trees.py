"""Boosted trees in simulation, against XGBoost and against their own pooled run."""

import json
import tomllib

import numpy as np
import pytest
import torch
import xgboost
from support import runs
from support.clinics import write_csv
from support.runs import without_report  # noqa: F401

import potluck
from potluck import InputError
from potluck.tasks.trees import boosting
from potluck.tasks.trees.bins import choose_bins, count_below
from potluck.tasks.trees.forest import LEAF, Forest

WARDS = ["a<b", "icu", "zöe"]
TASKS = {
    "binary": ({"kind": "classification", "label": "ill"}, "binary:logistic"),
    "classes": ({"kind": "classification", "label": "grade"}, "multi:softprob"),
    "values": ({"kind": "regression", "label": "cost"}, "reg:squarederror"),
}


def table(rows=600, seed=0):
    """Made-up patients. A missing dose says more about the labels than any dose does."""
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 40, rows).astype(float), rng.integers(-5, 5, rows) / 4
    ward = rng.integers(3, size=rows)
    dose[rng.random(rows) < 0.2] = np.nan
    risk = (age - 30) / 5 + np.nan_to_num(dose, nan=2.5) - (ward == 1) + rng.normal(size=rows)
    inputs = np.column_stack([age, dose, ward[:, None] == np.arange(3)])
    labels = {
        "ill": (risk > 0).astype(int),
        "grade": np.digitize(risk, [-1, 0, 1.5]),
        "cost": (1000 + 300 * risk).round(2),
    }
    records = [
        {"age": age[n], "dose": "" if np.isnan(dose[n]) else dose[n], "ward": WARDS[ward[n]]}
        | {name: values[n] for name, values in labels.items()}
        | {"person": n // 30}
        for n in range(rows)
    ]
    return records, inputs, labels


def recipe(folder, task="binary", sites=1, records=None, data=None, **model):
    """A recipe whose sites are as skewed as can be: each has a range of the label."""
    records = sorted(records or table()[0], key=lambda row: row["cost"])
    parts = np.array_split(records, sites)
    files = {f"s{n}": str(write_csv(folder / f"s{n}.csv", list(p))) for n, p in enumerate(parts)}
    task = TASKS[task][0] if isinstance(task, str) else task
    return {
        "rounds": 4,
        "data": {"sites": files, "validation": 0} | (data or {}),
        "task": {"features": ["age", "dose", "ward"]} | task,
        "model": {"name": "trees", "depth": 3} | model,
    }


def predictions(run, records):
    found = potluck.predict(run, write_csv(run.parent / "new.csv", records))
    names = [n for n in found.column_names if n.startswith("probability")] or found.column_names
    values = np.column_stack([found[name].to_numpy() for name in names])
    return (
        values[:, -1] if names in (["prediction"], ["probability_0", "probability_1"]) else values
    )


@pytest.mark.parametrize("task", TASKS)
def test_skewed_sites_grow_the_trees_that_xgboost_grows_on_the_pooled_rows(tmp_path, task):
    records, inputs, labels = table()
    label, objective = labels[TASKS[task][0]["label"]], TASKS[task][1]
    potluck.run(recipe(tmp_path, task, sites=3, min_rows=1), out=tmp_path / "run")
    settings = {"objective": objective, "max_depth": 3, "eta": 0.1, "min_child_weight": 0}
    start = np.full(len(label), label.mean())
    if task != "values":
        logits = np.tile(np.log(np.bincount(label) + 0.5), (len(label), 1))
        start = logits[:, 1] - logits[:, 0] if task == "binary" else logits
        settings |= {"num_class": 4} if task == "classes" else {}
    pooled = xgboost.DMatrix(inputs, label, base_margin=start, nthread=1)
    theirs = xgboost.train(settings | {"nthread": 1}, pooled, 4).predict(pooled)
    np.testing.assert_allclose(predictions(tmp_path / "run", records), theirs, rtol=1e-5)


@pytest.mark.parametrize("task", ["binary", "classes"])
def test_the_model_is_the_same_however_the_sums_are_made(tmp_path, task, monkeypatch):
    one = potluck.run(recipe(tmp_path, task)).model
    many = recipe(tmp_path, task, sites=4)
    others = [potluck.run(many, workers=2), potluck.run(many, aggregation={"secure": True})]
    potluck.run(many | {"rounds": 2}, out=tmp_path / "run")
    monkeypatch.setattr(boosting, "MAX_REPLY_BYTES", 1)  # a call for each node
    others.append(potluck.run(many, out=tmp_path / "run"))
    for other in others:
        torch.testing.assert_close(dict(other.model), dict(one), rtol=0, atol=0)


@pytest.mark.parametrize(
    "task",
    [
        *TASKS,
        {"kind": "regression", "label": ["cost", "grade"]},
        {"kind": "classification", "label": ["ill", "old"]},
    ],
    ids=str,
)
def test_xgboost_loads_the_export_and_predicts_the_same(cli, tmp_path, task):
    records = [row | {"old": int(row["age"] > 30)} for row in table()[0]]
    for row in records[::7]:
        row |= {"ward": "", "ill": 1, "grade": 3, "cost": 2500}
    potluck.run(recipe(tmp_path, task, 2, records), out=tmp_path / "run")
    assert cli("export", "run", "out", "--format", "xgboost").status == 0
    new, inputs, _ = table(200, seed=1)
    for n, row in enumerate(new[:40]):
        row |= {"ward": ("", "unheard of")[n % 2], "age": ""}
    inputs[:40, [0, 2, 3, 4]] = np.nan
    loaded = xgboost.Booster({"nthread": 1}, model_file=tmp_path / "out" / "model.json")
    assert loaded.feature_names == ["age", "dose", "ward=a\u2039b", "ward=icu", "ward=zöe"]
    ours = predictions(tmp_path / "run", new)
    np.testing.assert_allclose(loaded.inplace_predict(inputs), ours, rtol=1e-5)
    gains = loaded.get_score(importance_type="total_gain")
    if task in ("binary", "classes", "values"):
        shares = json.loads((tmp_path / "run" / "findings" / "importance.json").read_text())
        assert shares["dose"] == pytest.approx(gains["dose"] / sum(gains.values()), rel=1e-4)


def test_a_network_has_no_xgboost_export(cli, clinics, tmp_path):
    potluck.run(clinics, out=tmp_path / "run")
    done = cli("export", "run", "out", "--format", "xgboost")
    assert (done.status, 'is for model.name = "trees"' in done.err) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_bins_hold_about_equally_many_rows_at_any_scale_despite_outliers(scale):
    rng = np.random.default_rng(0)
    spread = np.r_[rng.lognormal(0, 2, 3997), -1e15, 1e15, np.nan]
    mostly_zero = np.where(rng.random(4000) < 0.8, 0, rng.normal(size=4000))
    values = (np.column_stack([spread, mostly_zero, np.arange(4000) % 5]) * scale).astype("f4")
    ordered = np.sort(values, axis=0)
    bins = choose_bins([0, 0, 0], 16, 4000, lambda limits: count_below(ordered, limits))
    counts = [np.unique(cells, return_counts=True)[1] for cells in bins.of_values(values).T]
    assert (counts[0][0], len(counts[0])) == (1, 17)  # the first cell has the missing value
    assert 0.7 < counts[0][1:].min() / 250 < counts[0].max() / 250 < 1.3
    assert len(counts[1]) > 12
    assert counts[2].tolist() == [800] * 5
    assert not np.isin(values[-3:, 0], bins.edges[0]).any()


@pytest.mark.parametrize("group", [None, "person"])
def test_no_leaf_has_fewer_people_than_min_rows(tmp_path, group):
    records, inputs, _ = table()
    for row in records:
        row["person"] = f"{row['age']} {row['ward']}"  # so that a split can part people
    tables = recipe(
        tmp_path, records=records, data={"group": group} if group else {}, min_rows=5, depth=8
    )
    tree = Forest.from_weights(potluck.run(tables).model).round(1)
    values = np.column_stack([inputs[:, :2], inputs[:, 2:].argmax(axis=1)]).astype("f4")
    people = np.array([row["person"] for row in records]) if group else np.arange(len(inputs))
    leaves = tree.move_to_leaves(values, *tree.rows_at_roots(len(values)))
    sizes = [len(set(people[rows])) for rows in leaves.values()]
    assert (len(sizes) > 2, min(sizes) >= 5, set(tree.left[list(leaves)])) == (True, True, {LEAF})


def test_the_baselines_are_each_site_alone_and_the_same_trees_on_the_pooled_rows(tmp_path):
    tables = recipe(tmp_path, "classes", sites=3, data={"validation": 0.2})
    summary = potluck.run(tables, baselines=True).summary
    assert summary["baselines"]["pooled"] == pytest.approx(summary["metrics"])
    assert summary["baselines"]["alone"]["loss"] > 2 * summary["metrics"]["loss"]
    assert "no split" not in str(summary.get("warnings"))


@pytest.mark.parametrize("model", ["trees", "linear"])
def test_balanced_classes_get_even_odds_where_the_inputs_say_nothing(tmp_path, model):
    records = [
        {"age": n % 2, "dose": 1, "ward": "icu", "ill": int(n >= 180), "cost": n}
        for n in range(200)
    ]
    tables = recipe(tmp_path, sites=10, records=records) | {"model": {"name": model}}
    if model == "linear":
        tables |= {"rounds": 40, "local": {"lr": 0.5}}
    chances = {}
    for name, weights in {"plain": {}, "balanced": {"class_weight": "balanced"}}.items():
        sent = potluck.run(tables, task=weights, out=tmp_path / name).summary["sent"]
        assert any("have each class, unless" in line for line in sent) == bool(weights)
        chances[name] = predictions(tmp_path / name, records).mean()
    assert chances == pytest.approx({"plain": 0.1, "balanced": 0.5}, abs=0.02)


@pytest.mark.parametrize("model", ["trees", "mlp"])
def test_patience_ends_a_run_that_no_longer_improves(tmp_path, model):
    tables = recipe(tmp_path, records=table(150)[0], data={"validation": 0.4}, lr=1, min_rows=5)
    if model == "mlp":
        tables |= {"model": {"name": "mlp"}, "local": {"optimizer": "adam", "lr": 0.03}}
    tables |= {"rounds": 200, "evaluate": {"patience": 3}}
    summary = potluck.run(tables, out=tmp_path / "run", baselines=True).summary
    lines = runs.records(tmp_path / "run", site=None, split="validation", metric="loss")
    best = min(lines, key=lambda line: line["value"])["round"]
    assert (summary["rounds_done"], summary["best"]["round"]) == (best + 3, best)
    assert (summary["stopped_early"], "converged" in summary) == (True, False)
    again = potluck.run(tables, out=tmp_path / "run").summary
    assert (again["rounds_done"], again["baselines"]) == (best + 3, summary["baselines"])
    if model == "trees":  # with one site, the baselines are that run again
        assert summary["baselines"]["alone"] == pytest.approx(summary["metrics"])


def test_a_simulation_warns_of_what_real_sites_would_refuse_and_of_trees_with_no_split(tmp_path):
    tables = recipe(tmp_path, min_rows=2)
    tables["data"]["sites"]["tiny"] = str(write_csv(tmp_path / "tiny.csv", table(4, 1)[0]))
    warnings = " ".join(potluck.run(tables).summary["warnings"])
    assert "refuses leaves with under 5 people" in warnings
    assert "Site 'tiny': It has under 5 people" in warnings
    assert "have no split" not in warnings
    stump = potluck.run(recipe(tmp_path, min_rows=301)).summary["warnings"]
    assert "have no split" in " ".join(stump)


def test_no_threshold_comes_from_a_column_of_ids_even_if_the_recipe_lists_it(tmp_path):
    records = [
        row | {"patient_id": 700_000_000 + 1000 * int(row["cost"]) + n}
        for n, row in enumerate(table()[0])
    ]
    result = potluck.run(
        recipe(tmp_path, records=records), task={"features": ["patient_id", "age"]}
    )
    assert set(result.model["column"].tolist()) == {LEAF, 1}
    assert "'patient_id' may be ids" in " ".join(result.summary["warnings"])


def test_dates_money_and_spellings_of_yes_are_read_as_for_a_network(tmp_path):
    plain, saved = [], []
    for n, row in enumerate(table()[0]):
        day, is_icu = 19_000 + int(row["age"]), row["ward"] == "icu"
        plain.append(row | {"age": day, "ward": "yes" if is_icu else "no"})
        money = row["dose"] != "" and f"${row['dose'] + 5:.2f}"
        spelling = (("no", "yes"), ("N", "Y"))[n % 2][is_icu]
        saved.append(row | {"age": np.datetime64(day, "D"), "dose": money or "", "ward": spelling})
    found = []
    for name, records in {"plain": plain, "saved": saved}.items():
        potluck.run(recipe(tmp_path, records=records), out=tmp_path / name)
        found.append(predictions(tmp_path / name, records))
    np.testing.assert_allclose(*found)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local": {"lr": 0.1}}, r"\[local\] would have no effect"),
        ({"strategy": "fedprox"}, r"\[strategy\] would have no effect"),
        ({"privacy": {"epsilon": 1}}, "Trees have no differential privacy"),
        ({"privacy": {"epsilon": 1, "unit": "site"}}, "Trees have no differential privacy"),
        ({"compression": {"method": "int4"}}, r"\[compression\] is for networks"),
        ({"aggregation": {"rule": "median"}}, "aggregation.rule is for networks"),
        ({"personal": {"private": "head"}}, "personal.private is for networks"),
        ({"model": {"head": [4]}}, "model.head is for networks"),
        ({"model": {"name": "mlp"}}, 'model.depth is only for "trees"'),
        ({"model": {"depth": 0}}, "model.depth"),
        (
            {"aggregation": {"secure": True}, "federation": {"quorum": 2}},
            "Remove federation.quorum",
        ),
        ({"evaluate": {"patience": 2}}, "needs validation rows"),
        ({"task": {"features": None, "text": "ward"}}, "without task.text"),
    ],
)
def test_what_cannot_apply_to_trees_is_refused_before_any_round(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        potluck.run(recipe(tmp_path, sites=2), out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("rows", "settings", "model"),
    [
        (2000, [], "trees"),
        (100, [], "mlp"),
        (100, ["--set=model.depth=2"], "trees"),
        (2000, ["--set=model.name=mlp"], "mlp"),
        (2000, ["--set=strategy.name=fedprox"], "mlp"),
    ],
)
def test_init_chooses_trees_for_a_large_table_unless_a_setting_needs_a_network(
    cli, tmp_path, rows, settings, model
):
    write_csv(tmp_path / "all.csv", [{k: r[k] for k in ("age", "ill")} for r in table(rows)[0]])
    done = cli("init", "all.csv", "--label=ill", *settings)
    assert (done.status, "potluck run recipe.toml --baselines" in done.err) == (0, True)
    assert tomllib.loads((tmp_path / "recipe.toml").read_text())["model"]["name"] == model
    assert ("Model: boosted trees" in cli("check", "recipe.toml").out) == (model == "trees")


def test_trees_are_published_as_they_grow_and_scored_at_an_unseen_site(tmp_path):
    tables = recipe(tmp_path, sites=3, data={"validation": 0.2})
    hub = {"repo": str(tmp_path / "hub")}
    result = potluck.run(tables, hub=hub, evaluate={"unseen": ["s1"]}, out=tmp_path / "run")
    assert list(result.summary["unseen"]["sites"]) == ["s1"]
    assert list((tmp_path / "hub").rglob("*.safetensors"))
