"""How sites agree on labels, and the metrics and predictions that follow from them."""

import numpy as np
import pytest
import torch
from scipy.special import stdtrit
from sklearn import metrics as reference
from tasks.harness import CPU, agree, everything, objective, rows

from potluck.core.errors import InputError
from potluck.core.reducers import Sum
from potluck.tasks import TASKS, metrics
from potluck.tasks.assessment.intervals import quantile
from potluck.tasks.classification import Classification
from potluck.tasks.regression import Regression

TASK = Classification(label="y")


def site(y, **others):
    return rows(x=np.random.default_rng(len(y)).normal(size=len(y)), y=y, **others)


def measured(task, *sites):
    """Pooled metrics of a random model, with the targets and predictions that it observed."""
    agreed = objective(task, "mlp", **{f"s{number}": s for number, s in enumerate(sites)})
    torch.manual_seed(0)
    model, seen, total = agreed.build(), [], None
    for data in sites:
        examples = agreed.encode(data)
        batches = map(examples.batch, torch.arange(len(examples)).split(64))
        tally = agreed.tally(model, batches, lambda *pair: seen.append(pair))
        total = Sum().add(total, tally, "site", 1)
    return agreed.metrics(total), *map(np.concatenate, zip(*seen, strict=True))


def test_built_in_tasks_are_registered_by_their_kind():
    assert all(task.model_fields["kind"].default == kind for kind, task in TASKS.items())
    assert Regression().defaults({}) == {"local": {"clip": 1.0}}


def test_labels_come_from_all_splits_in_their_usual_spelling():
    a = {"train": site(["cat", "Dog", " dog", "Dog"]), "validation": site(["NA"])}
    agreed = agree(TASK, a=a, b={"test": site(["CAT", "cat", "Emu"])})
    assert agreed["target"]["labels"] == ["cat", "Dog", "Emu", "NA"]
    numeric = agree(TASK, a=site([10, 2]), b=site([2.0, -1.0]), c=site(["10.0", "2"]))
    assert numeric["target"]["labels"] == [-1, 2, 10]
    assert agree(TASK, a=site(["01", "1"]))["target"]["labels"] == ["1", "01"]


def test_rows_with_missing_labels_are_unusable():
    assert TASK.usable(site(["NA", "?", " ", None, "a"])).tolist() == [1, 0, 0, 0, 1]
    assert TASK.usable(site([0.0, np.nan, None])).tolist() == [1, 0, 0]
    assert TASK.usable(site([True, None, False])).tolist() == [1, 0, 1]
    assert TASK.usable(site([[], None, ["a"]])).tolist() == [1, 0, 1]
    assert Regression(label="y").usable(site(["1.5", "NA", "?"])).tolist() == [1, 0, 0]
    with pytest.raises(InputError, match=r"a.csv has no column 'label'"):
        Classification().usable(site([1]))


def test_positive_makes_the_label_binary():
    task = Classification(label="y", positive=[1, "HIGH", 7])
    data = site(["1.0", "high", "0", "low"])
    agreed = objective(task, a=data, b=site([1, 0]))
    assert everything(agreed.encode(data)).targets.tolist() == [1, 1, 0, 0]
    assert task.classes_of(data).tolist() == [1, 1, 0, 0]
    assert "No site has 7" in agreed.warnings()[0]
    predicted = agreed.predict(agreed.build(), data, CPU)
    assert predicted.column_names == ["prediction", "probability_0", "probability_1"]


@pytest.mark.parametrize(
    ("task", "y", "message"),
    [
        (TASK, ["a", "A"], "only one class"),
        (TASK, [0.5, 1.0], "fractional.*regression"),
        (TASK, list(range(100)), "100 different values.*regression"),
        (Classification(label="y", positive="ill"), ["y", "n"], "matches no row.*n, y"),
        (Classification(label="y", positive=[1, 2]), [1, 2], "matches every row"),
        (TASK, [[{"name": "a"}], [{"name": "b"}]], "must be numbers or text"),
        (TASK, [[["a"]], [["b"]]], "must be numbers or text"),
        (TASK, [[0, 1, 1], [1, 0], [1, 0, 0]], "have 3 items.*not in row 3"),
        (Regression(label="y"), ["1", "tall"], "'tall' in row 3.*classification"),
    ],
)
def test_unusable_labels_are_refused(task, y, message):
    with pytest.raises(InputError, match=message):
        agree(task, a=site(y))


def test_classes_for_partitions():
    assert TASK.classes_of(site(["b", " B", "a", "10", "9"])).tolist() == [3, 3, 2, 1, 0]
    assert TASK.classes_of(site([["a", "b"], ["B", "a"], []])).tolist() == [1, 1, 0]
    flags = site(["yes", "No", "1"], z=[True, True, True])
    assert Classification(label=["y", "z"]).classes_of(flags).tolist() == [1, 0, 1]
    bins = Regression(label="y").classes_of(site(np.arange(100.0) ** 3))
    assert bins.tolist() == np.repeat(np.arange(10), 10).tolist()


@pytest.mark.parametrize("classes", [2, 5])
def test_class_metrics_equal_those_of_the_pooled_rows(classes):
    draw = np.random.default_rng(0)
    sites = site(draw.integers(classes, size=300)), site(np.zeros(90, int))
    found, y, p = measured(TASK, *sites)
    binary = classes == 2
    assert found.pop("auc") == pytest.approx(
        reference.roc_auc_score(y, p[:, 1] if binary else p, multi_class="ovr"), abs=5e-3
    )
    assert found == pytest.approx(
        {
            "loss": reference.log_loss(y, p),
            "accuracy": reference.accuracy_score(y, p.argmax(1)),
            "f1": reference.f1_score(y, p.argmax(1), average="binary" if binary else "macro"),
        }
    )


@pytest.mark.parametrize(("classes", "spread"), [(2, 0.05), (2, 1), (2, 30), (10, 3), (100, 3)])
def test_auc_is_close_for_timid_and_confident_models(classes, spread):
    draw = np.random.default_rng(0)
    y = draw.permutation(3000) % classes
    logits = (draw.normal(size=(3000, classes)) + np.eye(classes)[y]) * spread
    p = torch.tensor(logits).softmax(1).numpy()
    scores = logits[:, 1] - logits[:, 0] if classes == 2 else p
    tally = metrics.tally_classes(logits, y) | {"loss": 0, "weight": 1}
    expected = reference.roc_auc_score(y, scores, multi_class="ovr")
    assert metrics.compute_metrics(tally)["auc"] == pytest.approx(expected, abs=2e-4)


def test_undefined_metrics_are_left_out():
    tally = metrics.tally_classes(np.array([[1.0, 0], [np.nan, 0]]), np.array([0, 0]))
    assert metrics.compute_metrics(tally | {"loss": 1, "weight": 2}) == {"loss": 0.5, "accuracy": 1}


def test_multi_label_columns_and_lists_are_the_same_task():
    truth = np.random.default_rng(0).random((200, 2)) < 0.4
    columns = site(np.where(truth[:, 0], "Yes", "no"), z=truth[:, 1])
    found, y, p = measured(Classification(label=["y", "z"]), columns)
    assert (y == truth).all()
    assert found["accuracy"] == pytest.approx(1 - reference.hamming_loss(y, p > 0.5))
    assert found["f1"] == pytest.approx(reference.f1_score(y, p > 0.5, average="macro"))
    assert found["auc"] == pytest.approx(reference.roc_auc_score(y, p), abs=5e-3)
    assert measured(TASK, site([np.array(["a", "b"])[row].tolist() for row in truth]))[0] == found
    with pytest.raises(InputError, match=r"'2' in row 3.*regression"):
        measured(Classification(label=["y", "z"]), site([1, 2], z=[0, 1]))


@pytest.mark.parametrize("label", [["y"], ["y", "z"]])
def test_regression_reports_in_the_users_units(label):
    values = np.random.default_rng(0).normal([5e4, 3], [900, 1], (150, 2))
    sites = [site(part[:, 0], z=part[:, 1]) for part in (values[:100], values[100:])]
    found, y, predicted = measured(Regression(label=label), *sites)
    np.testing.assert_allclose(y, values[:, : len(label)].squeeze(), rtol=1e-6)
    assert found["mse"] == pytest.approx(reference.mean_squared_error(y, predicted))
    assert found["mae"] == pytest.approx(reference.mean_absolute_error(y, predicted))
    assert 0.5 < found["loss"] < 2


def test_predictions_need_no_label():
    data = rows(x=[-1.0, 1.0] * 5, y=["Low", "High"] * 5)
    agreed = objective(TASK, a=data)
    model = agreed.build()
    model.weight.data = torch.tensor([[1.0], [0.0]])
    predicted = agreed.predict(model, rows(extra=["a", "b"], X=[2, -2]), CPU).to_pydict()
    assert predicted["prediction"] == ["High", "Low"]
    assert predicted["probability_High"] == pytest.approx(1 / (1 + np.exp([-2, 2])))

    agreed = objective(Regression(label="y"), a=site([10.0, 30.0]))
    assert agreed.predict(agreed.build(), rows(x=[0]), CPU).to_pydict() == {"prediction": [20]}


def test_pooled_examples_are_all_the_rows():
    a, b = site([0, 1, 1]), site([1, 0])
    agreed = objective(TASK, a=a, b=b)
    pooled = agreed.concatenate_examples([agreed.encode(a), agreed.encode(b)])
    assert everything(pooled).targets.tolist() == [0, 1, 1, 1, 0]


def test_a_matrix_of_labels_has_a_target_in_each_column():
    matrix = [[0, 1, 1], [1, 0, 0], [1, 0, 1], [0, 1, 1]]
    for task in (TASK, Regression(label="y")):
        _, y, _ = measured(task, site(matrix))
        np.testing.assert_allclose(y, matrix, atol=1e-6)
    assert TASK.classes_of(site(matrix)).tolist() == [0, 1, 2, 0]
    assert Regression(label="y").usable(site([[1, 2], None, [1, None]])).tolist() == [1, 0, 0]
    with pytest.raises(InputError, match="one length"):
        Regression(label="y").usable(site([[1, 2], [3]]))


def test_a_gap_in_a_matrix_of_labels_costs_only_its_row():
    assert TASK.usable(site([[0, 1, 1], [1, None, 0], None])).tolist() == [1, 0, 0]
    names = site([["a", None], ["a", "b"], []])
    assert TASK.usable(names).all()
    assert agree(TASK, a=site([[0], [0, 1], [0, 1], []]))["target"]["labels"] == ["0", "1"]


@pytest.mark.parametrize("task", [TASK, Regression(label="y")])
def test_longer_lists_do_not_lose_their_last_targets(task):
    agreed = objective(task, a=site([[0, 1], [1, 1]]))
    with pytest.raises(InputError, match=r"targets y_0, y_1, y_2, but the model has y_0, y_1\."):
        agreed.encode(site([[0, 1, 1]]))


def test_an_editors_quotes_and_unseen_padding_make_no_new_class():
    typed = ["Crohn's", "Crohn\u2019s", "Crohn's\0", "type-2", "type\u20132", "\u200btype-2"]
    assert TASK.classes_of(site(typed)).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 7, 30, 119, 1000, 1001, 5000, 10**9])
def test_an_interval_reaches_as_far_as_students_t_says(degrees):
    assert quantile(degrees, degrees) == pytest.approx(stdtrit(degrees, 0.975), rel=1e-9)
