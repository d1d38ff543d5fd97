"""The neighbours that ATC finds when a recipe states no number, and the defaults around them."""

import json

import numpy as np
import pytest
from support import runs
from support.clinics import write_csv

import potluck
from potluck.strategies import ATC, ATCMixing, ContrastSettings
from potluck.strategies.atc import strategy as strategy_module
from potluck.strategies.atc.clustering import CosineDistances
from potluck.strategies.atc.neighbors import alike_sites, mean_distances

KINDS = {"a": 1, "b": 1, "c": 1, "d": 1, "y": -1, "z": -1}
"""Each site's sign. Sites with different signs give the same row opposite labels."""


def distances(sites, cosines):
    return CosineDistances(list(sites), 1 - np.array(cosines, dtype=float))


def test_a_pair_is_averaged_over_its_own_rounds_and_a_negative_cosine_counts_as_zero():
    first = distances("abc", [[1, 0.8, 0.3], [0.8, 1, -0.5], [0.3, -0.5, 1]])
    _, history = mean_distances(first, {})
    before = json.dumps(history)
    _, later = mean_distances(distances("ab", [[1, -0.6], [-0.6, 1]]), history)
    last = distances("abc", [[1, 0.1, 0.5], [0.1, 1, 0.2], [0.5, 0.2, 1]])
    means, _ = mean_distances(last, later)

    assert means.ranking("a") == pytest.approx({"a": 0, "c": 1 - 0.8 / 2, "b": 1 - 0.9 / 3})
    assert means.ranking("c")["b"] == pytest.approx(1 - 0.2 / 2)
    assert json.dumps(history) == before  # a round that fails is tried again from it


@pytest.mark.parametrize(
    ("cosines", "alike"),
    [([0.6, 0.31, 0.29], "sab"), ([0.04, 0.03, 0.03], "sabc"), ([0, 0, -0.1], "s"), ([], "s")],
)
def test_a_site_is_alike_with_half_the_cosine_of_the_nearest(cosines, alike):
    ranking = {"s": 0} | {site: 1 - cosine for site, cosine in zip("abc", cosines, strict=False)}
    assert alike_sites(ranking) == list(alike)


@pytest.fixture
def opposed(tmp_path):
    rng = np.random.default_rng(0)
    for site, sign in KINDS.items():
        rows = [
            {"u": u, "v": v, "w": w, "ill": "yes" if sign * (u + v - w) > 0 else "no"}
            for u, v, w in rng.normal(size=(80, 3)).round(2)
        ]
        write_csv(tmp_path / f"{site}.csv", rows)
    return {
        "rounds": 8,
        "data": {"root": tmp_path, "sites": {site: f"{site}.csv" for site in KINDS}},
        "task": {"kind": "classification", "label": "ill"},
        "model": {"name": "linear"},
        "local": {"lr": 0.5, "batch_size": 16},
        "evaluate": {"rounds": []},
    }


def last_neighbours(out):
    found = json.loads((out / "findings" / "neighbours.json").read_text())[-1]["neighbours"]
    return {site: {site, *peers} for site, peers in found.items()}


def test_sites_with_opposite_labels_are_kept_apart_without_being_counted(opposed, tmp_path):
    out = tmp_path / "atc"
    potluck.run(opposed, out=out, workers=1, strategy="atc")

    for site, neighbours in last_neighbours(out).items():
        assert neighbours == {peer for peer in KINDS if KINDS[peer] == KINDS[site]}
        assert runs.summary(out)["sites"][site]["metrics"]["accuracy"] > 0.8


@pytest.mark.parametrize("given", [{}, {"outsiders": 0.3}])
@pytest.mark.parametrize("form", [dict, ATC])
def test_a_run_from_the_first_release_goes_on_with_the_nearest_half(
    opposed, tmp_path, monkeypatch, form, given
):
    def run(name, rounds):
        chosen = form(name="atc", assign=False, contrast={"loss": False}, **given)
        potluck.run(opposed, out=tmp_path / name, workers=1, rounds=rounds, strategy=chosen)
        return runs.tensors(tmp_path / name, "sites/z")

    with monkeypatch.context() as released:
        released.setattr(strategy_module, "DEFAULT_OUTSIDERS", 0.0)
        released.setattr(strategy_module, "extended", lambda state, **values: state)
        run("resumed", 1)
        unbroken = run("unbroken", 3)
    resumed = run("resumed", 3)

    assert {len(own) for own in last_neighbours(tmp_path / "resumed").values()} == {3}
    assert all(resumed[name].equal(tensor) for name, tensor in unbroken.items())


@pytest.mark.parametrize(
    ("strategy", "has_loss", "outsiders"),
    [
        (lambda: ATC(), False, 0.2),
        (lambda: ATC(contrast={"decoder_warmup": 0}), False, 0.2),
        (lambda: ATC(outsiders=0), False, 0),
        (lambda: ATC(contrast={"neighbours": 3}), False, 0),
        (lambda: ATC(contrast=ContrastSettings(public="public.txt")), True, 0.2),
        (lambda: ATC(contrast={"temperature": 0.5}), True, 0.2),
        (lambda: ATCMixing(), True, 0.2),
    ],
)
def test_defaults_follow_from_the_keys_that_are_given(strategy, has_loss, outsiders):
    made = strategy()
    assert (made.contrast.loss, made.outsiders) == (has_loss, outsiders)
    assert type(made)(**made.model_dump(exclude_none=True)).model_dump() == made.model_dump()


def test_assign_is_on_by_default_only_as_the_one_stage_left():
    assert (ATC().assign, ATC(contrast=False).assign.rounds) == (False, 2)
    assert ATC(assign=False, contrast=False).assign is False
