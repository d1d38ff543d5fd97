"""FedSSL, FedU and FedEMA: where a returning site starts from, with training stubbed out."""

import numpy as np
import pytest
import torch

from potluck.core.strategy import Fit
from potluck.core.weights import Weights
from potluck.strategies.fedssl import FedEMA, FedSSL, FedU


def model(encoder, predictor=0.0, statistics=0.0):
    tensors = {"encoder.w": [encoder], "predictor.w": [[predictor]], "encoder.mean": statistics}
    return Weights({k: torch.tensor(v).float() for k, v in tensors.items()}, ["encoder.mean"])


class Site:
    def __init__(self):
        self.state, self.round, self.private = {}, 0, Weights({})
        self.warnings = []
        self.warn = self.warnings.append

    def play(self, strategy, shared, trained=None, skip=0):
        """The encoder and the predictor that the site starts from."""
        self.round, self._trained = self.round + 1 + skip, trained or shared
        strategy.fit(self, shared)
        assert self._start["encoder.mean"] == shared["encoder.mean"]
        return pytest.approx(
            [*self._start["encoder.w"][0].tolist(), self._start["predictor.w"].item()]
        )

    def fit(self, weights, edit_gradients):
        self._start = weights
        return Fit(self._trained, 1, 1, 0.0)

    @property
    def target(self):
        return self.private["target.encoder.w"][0].tolist() if self.private else "kept"


@pytest.mark.parametrize(
    ("trained", "shared", "starts"),
    [
        ([(2, 1), (0, 1)], (0.5, 1), [[0.92, 1, 0.28], [0.36, 1, 0.28]]),
        ([(8, 1), (0, 1)], (2, 1), [[8, 1, 1], [0, 1, 1]]),
    ],
)
def test_fedema_matches_a_worked_example(trained, shared, starts):
    firsts, seconds = [(4, 0), (0, 3)], [[3.1, 0.675, 0.7], [0.3, 2.775, 0.7]]
    for at, scaler in enumerate([0.186667, 0.56]):
        site, fedema = Site(), FedEMA(tau=0.7)
        assert site.play(fedema, model((0, 0)), model(firsts[at], 1, 5)) == [0, 0, 0]
        assert site.play(fedema, model((1, 2.25)), model(trained[at], 1, 5)) == seconds[at]
        assert site.play(fedema, model(shared)) == starts[at]
        assert (site.state["scaler"], site.target) == (pytest.approx(scaler, rel=1e-5), "kept")


def pull_away(fedema, rounds=30):
    """Two sites pull apart by 1 in each round, so the global model stays at 0."""
    site, start = Site(), 0.0
    site.fit = lambda weights, edit_gradients: Fit(weights + model((1, 0)), 1, 1, 0.0)
    for site.round in range(1, rounds + 1):
        start = fedema.fit(site, model((0, 0))).weights["encoder.w"][0, 0].item() - 1
    return start, site.warnings


def test_the_papers_tau_runs_away_with_a_warning_and_the_default_does_not():
    start, warnings = pull_away(FedEMA(tau=0.7))
    assert start > 25
    assert "Lower FedEMA's tau" in warnings[0]
    start, warnings = pull_away(FedEMA())
    assert (0.5 < start < 1, warnings) == (True, [])  # d = d^2 / 4 + 1 at d = 2, of which half


def test_the_drift_does_not_feed_back():
    fixed_point = 0.7 / (1 - 0.7)
    assert pull_away(FedEMA(tau=0.7, distance="drift")) == (pytest.approx(fixed_point, 1e-3), [])


def test_a_given_scaler_turns_the_autoscaler_off():
    site, fedema = Site(), FedEMA(scaler=0.1)
    site.play(fedema, model((0, 0)), model((3, 4), 1))
    assert site.play(fedema, model((0, 0))) == [1.5, 2, 0.5]


def test_no_distance_leaves_the_scaler_for_later():
    site, fedema = Site(), FedEMA()
    site.play(fedema, model((1, 1)))
    assert site.play(fedema, model((1, 1)), model((2, 1))) == [1, 1, 0]
    assert site.play(fedema, model((1, 1))) == [1.25, 1, 0]


def test_a_round_in_which_one_site_answered_leaves_the_scaler_for_later():
    first, trained = (model(row) for row in np.random.default_rng(0).normal(size=(2, 99)).tolist())
    alone = first + (trained - first)
    assert not torch.equal(alone["encoder.w"], trained["encoder.w"])
    site, fedema = Site(), FedEMA()
    site.play(fedema, first, trained)
    site.play(fedema, alone, model([4] * 99))
    assert (site.play(fedema, model([0] * 99)), site.warnings) == ([1] * 99 + [0], [])


def test_a_site_that_missed_a_round_starts_wholly_from_the_global_model():
    site, fedema = Site(), FedEMA()
    site.play(fedema, model((0, 0)), model((4, 0), 1))
    assert site.play(fedema, model((1, 2), 3), skip=1) == [1, 2, 3]
    assert site.target == [1, 2]


@pytest.mark.parametrize(("moved", "predictor"), [(0.39, 7), (0.41, 1)])
def test_fedu_keeps_the_predictor_of_a_site_that_drifted(moved, predictor):
    site, fedu = Site(), FedU()
    site.play(fedu, model((0, 0)), model((moved, 0), 1))
    assert site.play(fedu, model((5, 5), 7)) == [5, 5, predictor]


def test_fedu_drift_is_the_mean_norm_of_the_kernels():
    shapes = {"encoder.a": (1, 1, 2, 2), "encoder.b": (1, 1, 3, 3), "projector.w": (9, 9)}
    ones, site = Weights({name: torch.ones(shape) for name, shape in shapes.items()}), Site()
    FedU()._record_fit(site, ones.zeros(), ones)
    assert site.state["drift"] == (2 + 3) / 2


@pytest.mark.parametrize(
    ("settings", "start", "target"),
    [
        ({}, [0, 4, 8], "kept"),
        ({"encoder": "target"}, [4, 0, 8], [0, 4]),
        ({"encoder": "both", "predictor": "local"}, [0, 4, 4], [0, 4]),
        ({"encoder": "none"}, [4, 0, 8], "kept"),
        ({"encoder": "ema", "predictor": "ema", "keep": 0.25}, [1, 3, 7], "kept"),
    ],
)
def test_each_fedssl_rule_starts_from_the_parts_that_it_names(settings, start, target):
    site, rule = Site(), FedSSL(**settings)
    assert site.play(rule, model((1, 1), 1), model((4, 0), 4)) == [1, 1, 1]
    assert (site.play(rule, model((0, 4), 8)), site.target) == (start, target)
