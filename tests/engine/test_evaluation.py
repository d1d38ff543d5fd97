"""When a model is measured, on which rows, and how sites' results are pooled."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from support import lines, runs
from support.clinics import SIZES, patients, write_csv
from torch.utils.data import TensorDataset

import potluck


def evaluated_rounds(run):
    return sorted({line["round"] for line in runs.records(run, split="validation")})


@pytest.mark.parametrize(
    ("evaluate", "expected"),
    [
        ({"every": 2}, [0, 2, 4, 5]),
        ({"every": 1000}, [0, 5]),
        ({"rounds": [3, 1]}, [1, 3, 5]),
        ({"rounds": 0}, [0, 5]),
    ],
)
def test_the_schedule_always_has_the_last_round(tmp_path, evaluate, expected):
    lines.train(rounds=5, data={"validation": 0.3}, evaluate=evaluate, out=tmp_path)
    assert evaluated_rounds(tmp_path) == expected


def test_evaluating_more_often_does_not_change_the_model(clinics, tmp_path):
    for every in (1, 100):
        potluck.run(clinics, evaluate={"every": every}, out=tmp_path / str(every))
    assert runs.model_bytes(tmp_path / "1") == runs.model_bytes(tmp_path / "100")


def by_scikit_learn(run, *files):
    truth = [row == "yes" for f in files for row in potluck.read_table(f)["ill"].to_pylist()]
    chance = np.concatenate([potluck.predict(run, file)["probability_yes"] for file in files])
    return {
        "loss": sk.log_loss(truth, chance),
        "accuracy": sk.accuracy_score(truth, chance > 0.5),
        "auc": sk.roc_auc_score(truth, chance),
        "f1": sk.f1_score(truth, chance > 0.5),
    }


def test_sites_that_only_test_pool_to_the_metrics_of_all_their_rows(clinics, tmp_path):
    run, testers = tmp_path / "run", ["south", "west"]
    result = potluck.run(clinics, data={"test_only": testers}, evaluate={"batch_size": 7}, out=run)

    files = [clinics.with_name(f"{site}.csv") for site in testers]
    assert result.summary["split"] == "test"
    assert result.metrics == pytest.approx(by_scikit_learn(run, *files), abs=1e-3)
    sites = result.summary["sites"]
    for site, file in zip(testers, files, strict=True):
        assert sites[site]["metrics"] == pytest.approx(by_scikit_learn(run, file), abs=1e-3)
        assert (sites[site]["train_rows"], sites[site]["test_rows"]) == (0, SIZES[site])
    mean_auc = np.average([sites[site]["metrics"]["auc"] for site in testers], weights=[40, 25])
    assert abs(mean_auc - result.metrics["auc"]) > 2e-3
    assert {line["site"] for line in runs.records(run, split="train")} == {None, "north"}


def test_test_rows_have_no_say_in_the_model(clinics, tmp_path):
    outliers = [row | {"age": 1000, "smoker": "pipe"} for row in patients("west")]
    write_csv(clinics.with_name("test.csv"), outliers)
    potluck.run(clinics, out=tmp_path / "plain")
    tested = potluck.run(clinics, data={"test": "test.csv"}, out=tmp_path / "tested")

    assert runs.model_bytes(tmp_path / "plain") == runs.model_bytes(tmp_path / "tested")
    assert tested.summary["sites"].keys() == SIZES.keys()
    assert tested.summary["split"] == "test"


def test_testing_on_a_training_file_is_refused(clinics):
    with pytest.raises(potluck.InputError, match=r"same rows as data\.sites\.west"):
        potluck.run(clinics, data={"test": "west.csv"})


def test_your_own_metric_pools_exactly_by_row_and_is_marked_otherwise():
    def error(targets, predictions):
        return np.abs(targets - predictions)

    def worst(targets, predictions):
        return error(targets, predictions).max()

    def error_if_positive(targets, predictions):
        return np.where(targets > 0, error(targets, predictions), np.nan)

    own = [error, worst, error_if_positive]
    result = lines.train(rounds=1, data={"test_only": ["b", "c"]}, evaluate={"metrics": own})

    pairs = [(y, x @ lines.slope(result)) for x, y in map(lines.arrays, "bc")]
    together = np.concatenate(pairs, axis=1)
    assert result.metrics["error"] == pytest.approx(error(*together).mean())
    assert result.metrics["error_if_positive"] == pytest.approx(
        np.nanmean(error_if_positive(*together))
    )
    assert result.metrics["worst"] == pytest.approx(
        np.average([worst(*pair) for pair in pairs], weights=[9, 14])
    )
    assert result.summary["site_means"] == ["worst"]


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        ({"metrics": {"mae": lambda y, p: 0}}, "'mae' is built in"),
        ({"metrics": {"odd": lambda y, p: [[1, 2]]}}, "one number, or one for each"),
        ({"best": "los"}, "Did you mean 'loss'"),
        ({"report": "group_avg", "groups": {"g": ["A"]}}, "no site 'A'. Did you mean 'a'"),
    ],
)
def test_wrong_evaluation_settings_are_explained(evaluate, message):
    with pytest.raises(potluck.InputError, match=message):
        lines.train(rounds=1, data={"validation": 0.3}, evaluate=evaluate)


class Walk(potluck.Strategy):
    """The slope is (round, 0, 0)."""

    def round(self, state, fed):
        slope = torch.tensor([[fed.round, 0, 0]], dtype=torch.float64)
        return state.replace(weights=potluck.Weights({"weight": slope}))


def sloping(slope):
    x = torch.ones(10, 3, dtype=torch.float64)
    return TensorDataset(x, slope * x[:, 0])


def test_the_best_round_is_chosen_by_validation_never_by_test(tmp_path):
    settings = {"data": {"validation": 0.5}, "evaluate": {"every": 1}, "strategy": Walk()}
    for rounds in (3, 5):
        result = lines.train(
            sites=[sloping(2)], test=sloping(4), rounds=rounds, out=tmp_path, **settings
        )
    assert result.summary["best"] == {"round": 2, "metric": "loss", "value": 0}
    assert runs.tensors(tmp_path, "best")["weight"].tolist() == [[2, 0, 0]]
    assert runs.tensors(tmp_path)["weight"].tolist() == [[5, 0, 0]]
    assert result.metrics["mse"] == 1


def test_the_last_round_may_be_the_best(tmp_path):
    settings = {"data": {"validation": 0.5}, "evaluate": {"every": 1}, "strategy": Walk()}
    for rounds in (1, 2):
        lines.train(sites=[sloping(2)], rounds=rounds, out=tmp_path, **settings)
        assert runs.tensors(tmp_path, "best")["weight"].tolist() == [[rounds, 0, 0]]


def test_your_own_metric_is_best_when_highest():
    evaluate = {"every": 1, "best": "near", "metrics": {"near": lambda y, p: -abs(p - 3)}}
    settings = {"data": {"validation": 0.5}, "evaluate": evaluate, "strategy": Walk()}
    assert lines.train(sites=[sloping(2)], rounds=5, **settings).summary["best"]["round"] == 3


def test_without_validation_rows_there_is_no_best(tmp_path):
    result = lines.train(rounds=1, test=sloping(4), out=tmp_path)
    assert result.summary["best"] is None
    assert not (tmp_path / "best").exists()
