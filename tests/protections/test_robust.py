import json
from contextlib import closing

import numpy as np
import pytest
import torch
from scipy import stats
from support import lines
from support.saboteurs import Saboteurs

import potluck
from potluck.core.weights import Weights
from potluck.protections.robust import rules, update_matrix
from potluck.protections.robust.protection import RobustAggregation
from potluck.protections.settings import AggregationSettings

LOCAL = {"lr": 0.05, "batch_size": 16, "momentum": 0}
RULES = ["median", "trimmed-mean", "krum", "norm-bound"]


def multi_krum(rows):
    squares = ((rows[:, None] - rows) ** 2).sum(2)
    scores = [sum(sorted(np.delete(row, i))[: len(rows) - 4]) for i, row in enumerate(squares)]
    return rows[np.argsort(scores)[:-2]].mean(0)


def clipped(rows, bound=None):
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows * np.minimum(1, (bound or np.median(norms)) / norms)


def mixed(rows, faulty, averaged=None):
    def mix_around(row):
        distances = np.linalg.norm(rows - row, axis=1)
        radius = sorted(distances)[-faulty - 1]
        weights = np.interp(distances, [radius, 2 * radius], [1, 0])
        return np.average(rows if averaged is None else averaged, 0, weights)

    return np.array([mix_around(row) for row in rows])


def trimmed(rows):
    return stats.trim_mean(rows, 2.01 / len(rows))


@pytest.mark.parametrize("count", [7, 10])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rule": "median", "mix": False}, lambda rows: np.median(rows, 0)),
        ({"rule": "trimmed-mean", "faulty": 2, "mix": False}, trimmed),
        ({"rule": "krum", "faulty": 2, "mix": False}, multi_krum),
        ({"rule": "norm-bound", "mix": False}, lambda rows: clipped(rows).mean(0)),
        ({"rule": "norm-bound", "bound": 4, "mix": False}, lambda rows: clipped(rows, 4).mean(0)),
        ({"rule": "median"}, lambda rows: np.median(mixed(rows, len(rows) // 5), 0)),
        ({"rule": "median", "faulty": 3}, lambda rows: np.median(mixed(rows, 3), 0)),
        ({"rule": "trimmed-mean", "faulty": 2}, lambda rows: trimmed(mixed(rows, 2))),
        ({"rule": "krum", "faulty": 2}, lambda rows: multi_krum(mixed(rows, 2))),
        ({"rule": "norm-bound"}, lambda r: mixed(r, len(r) // 5, clipped(r)).mean(0)),
        (
            {"rule": "norm-bound", "bound": 4},
            lambda r: mixed(r, len(r) // 5, clipped(r, 4)).mean(0),
        ),
    ],
)
def test_rules_agree_with_numpy_in_stripes_from_disk(monkeypatch, count, settings, expected):
    monkeypatch.setattr(update_matrix, "MAX_MEMORY_BYTES", 100)
    monkeypatch.setattr(update_matrix, "CHUNK_VALUES", 50)
    rows = np.random.default_rng(count).normal(size=(count, 26)).astype(np.float32)
    rows[1] *= 1e30
    updates = [
        Weights({"w": row[3:23].view(4, 5), "b": row[:3], "a": row[23:]}, ["a"])
        for row in torch.tensor(rows)
    ]
    parameters, sites = rows[:, :23].astype(float), list(map(str, range(count)))
    with closing(update_matrix.UpdateMatrix(updates[0])) as held:
        for site, update in zip(sites, updates, strict=True):
            held.put(site, update)
        spread = rules.MedianDistances.of(held, sites)
        got = held.as_weights(rules.apply_rule(AggregationSettings(**settings), held, spread))
    found = torch.cat([got["b"], got["w"].flatten()])
    np.testing.assert_allclose(found, expected(parameters), atol=1e-5)
    np.testing.assert_allclose(got["a"], np.median(rows[:, 23:], 0), atol=1e-6)


def test_a_run_follows_the_median():
    weights = lines.START
    for _ in range(3):
        weights = weights - 0.05 * np.median([lines.gradient(s, weights) for s in lines.SIZES], 0)
    result = lines.train(rounds=3, local=LOCAL, aggregation={"rule": "median", "mix": False})
    np.testing.assert_allclose(lines.slope(result), weights)


def median_step(weights, mix):
    changes = -0.05 * np.array([lines.gradient(site, weights) for site in lines.SIZES])
    return weights + np.median(mixed(changes, 1) if mix else changes, 0)


@pytest.mark.parametrize("began_before_mixing", [False, True])
def test_a_resumed_run_mixes_unless_it_began_without(tmp_path, monkeypatch, began_before_mixing):
    settings = {"local": LOCAL, "aggregation": {"rule": "median"}, "out": tmp_path}
    with monkeypatch.context() as patch:
        if began_before_mixing:
            unmixed = AggregationSettings(rule="median", mix=False)
            patch.setattr(RobustAggregation, "_settings_of_run", lambda *_: unmixed)
        lines.train(rounds=1, **settings)
    weights = lines.START
    for _ in range(3):
        weights = median_step(weights, mix=not began_before_mixing)
    np.testing.assert_allclose(lines.slope(lines.train(rounds=3, **settings)), weights)


def combine(rows, **settings):
    updates, sites = [Weights({"w": row}) for row in rows], list(map(str, range(len(rows))))
    with closing(update_matrix.UpdateMatrix(updates[0])) as held:
        for site, update in zip(sites, updates, strict=True):
            held.put(site, update)
        spread = rules.MedianDistances.of(held, sites)
        return rules.apply_rule(AggregationSettings(**settings), held, spread)


@pytest.mark.parametrize("rule", ["median", "trimmed-mean"])
def test_mixing_keeps_what_only_one_honest_site_knows(rule):
    rows = torch.cat([torch.eye(8), torch.full((2, 8), -10.0)])
    assert combine(rows, rule=rule, mix=False).max() == 0
    torch.testing.assert_close(combine(rows, rule=rule), torch.full((8,), 1 / 8))


@pytest.mark.parametrize("rule", RULES)
def test_bad_sites_that_hide_do_not_push_unusual_honest_sites_out(rule):
    honest = torch.eye(8) * torch.tensor([1, 1, 1, 1, 1, 1, 1.5, 1.5])
    hidden = honest.mean(0) - honest.std(0) / 2
    rows = torch.cat([honest, hidden.expand(2, 8)])
    # The last two values are known only to the two honest sites that are furthest from the rest.
    assert (combine(rows, rule=rule)[6:] > rows.mean(0)[6:] / 3).all()


def test_bad_sites_at_any_distance_pull_a_mix_no_further_than_the_bound():
    generator = torch.Generator().manual_seed(0)
    pulls = []
    for distance in torch.linspace(0, 12, 200):
        honest = torch.nn.functional.pad(torch.randn(8, 3, generator=generator), (0, 1))
        rows = torch.cat([honest, torch.tensor([[0, 0, 0, distance]] * 2)]).double()
        distances = torch.cdist(rows, rows)
        mixes = rules._mixing_matrix(distances.square(), 8) @ rows
        pulls.append((mixes[:8, 3] / distances[:8, :8].amax(1)).max())
    assert 1 / 8 < max(pulls) <= 2 / 8
    assert pulls[-1] == 0


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_equal_updates_mix_to_themselves(rule, count):
    torch.testing.assert_close(combine(torch.ones(count, 3), rule=rule), torch.ones(3))


@pytest.mark.parametrize("honest", [1, 2])
def test_an_update_whose_square_overflows_does_not_spoil_the_mix(honest):
    rows = torch.tensor([[1.0, 0.0]] * honest + [[1e200, 1e200]], dtype=torch.float64)
    assert 0.5 <= combine(rows, rule="norm-bound", bound=1).norm() <= 1


@pytest.mark.parametrize("rule", ["median", "norm-bound"])
def test_mixing_lets_no_minority_drag_the_median_or_the_norm_bound_away(rule):
    rows = torch.cat([torch.eye(6), torch.full((4, 6), 1e6)])
    assert combine(rows, rule=rule).norm() <= 1 + 1e-6


@pytest.mark.parametrize("compression", [None, {"method": "int8"}])
@pytest.mark.parametrize(
    ("fault", "reason", "rounds"),
    [
        ("flip", "it is far from the others", [1, 2, 3]),
        ("nan", "it is not finite", [1, 2, 3]),
        ("huge", "it is implausibly large", [1, 2, 3]),
    ],
)
def test_a_bad_site_is_named(tmp_path, caplog, compression, fault, reason, rounds):
    bad, rule = Saboteurs(bad={"c": fault}), {"rule": "median"}
    lines.train(
        rounds=3, local=LOCAL, strategy=bad, aggregation=rule, compression=compression, out=tmp_path
    )
    assert json.loads((tmp_path / "findings/outliers.json").read_text()) == {"c": {reason: rounds}}
    assert "'c'" in caplog.text
    assert reason in caplog.text


def test_an_outlier_can_be_left_out_before_the_rule():
    rule = {"rule": "median", "exclude_outliers": True}
    result = lines.train(
        rounds=1, local=LOCAL, strategy=Saboteurs(bad={"c": "flip"}), aggregation=rule
    )
    honest = np.mean([lines.gradient(site, lines.START) for site in "ab"], 0)
    np.testing.assert_allclose(lines.slope(result), lines.START - 0.05 * honest)


def test_a_stale_update_has_no_effect_even_after_a_resume(tmp_path):
    settings = {"strategy": Saboteurs(bad={"c": "stale"}), "aggregation": {"rule": "median"}}
    first = lines.slope(lines.train(rounds=1, local=LOCAL, out=tmp_path, **settings))
    second = lines.slope(lines.train(rounds=2, local=LOCAL, out=tmp_path, **settings))
    honest = np.mean([lines.gradient(site, first) for site in "ab"], 0)
    np.testing.assert_allclose(second, first - 0.05 * honest)
    assert "stale" in (tmp_path / "findings/outliers.json").read_text()


def test_a_round_with_no_sound_update_fails():
    bad = Saboteurs(bad=dict.fromkeys(lines.SIZES, "nan"))
    with pytest.raises(potluck.RunError, match=r"Round 1 has no update to use.*not finite"):
        lines.train(strategy=bad, aggregation={"rule": "median"})


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"aggregation": {"rule": "krum"}}, 'needs 5 sites.*use "median"'),
        ({"strategy": {"sites_per_round": 2}}, "needs 3 sites.*norm-bound"),
        ({"federation": {"quorum": 2}}, "may have 2"),
        ({"strategy": "pgfed"}, 'gradients.*use "ditto"'),
        ({"strategy": "scaffold"}, 'control_delta.*use "fedprox"'),
        ({"aggregation": {"rule": "median", "faulty": 1, "mix": False}}, "faulty is only for"),
        ({"aggregation": {"faulty": 1}}, "faulty is only for"),
        ({"aggregation": {"rule": "median", "faulty": 2}}, "needs 5 sites.*lower aggregation.f"),
        ({"aggregation": {"mix": True}}, "mix is only for"),
        ({"aggregation": {"exclude_outliers": True}}, "needs a robust rule"),
        ({"aggregation": {"bound": 1}}, "bound is only for"),
        ({"compression": {"method": "sparse"}}, 'mostly zeros.*"krum"'),
    ],
)
def test_what_cannot_work_is_refused(settings, advice):
    with pytest.raises(potluck.InputError, match=advice):
        lines.train(**{"aggregation": {"rule": "median"}} | settings)
