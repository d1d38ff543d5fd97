"""What a site works out for its rows, held to plain models that take one row at a time."""

import numpy as np
import pytest
import torch

from potluck.tasks.targets import agreed_target
from potluck.tasks.trees.bins import Bins
from potluck.tasks.trees.forest import LEAF, Forest
from potluck.tasks.trees.inputs import LARGEST
from potluck.tasks.trees.losses import TreeLoss, row_weights

NUMBERS = np.array([-LARGEST, -1, -0.0, 0, 1e-45, 1, 2, LARGEST, np.nan], np.float32)


def random_trees(rng, outputs):
    trees = Forest.of_leaves(rng.normal(size=outputs), np.ones(outputs))
    for _ in range(rng.integers(12)):
        node = rng.choice(np.flatnonzero(trees.left == LEAF))
        trees = trees.with_nodes(Forest.of_leaves(rng.normal(size=2), np.ones(2)))
        trees.left[node], trees.column[node] = len(trees.left) - 2, rng.integers(3)
        trees.threshold[node] = rng.choice(NUMBERS[:-1])
        trees.is_category[node], trees.missing_left[node] = rng.random(2) < 0.5
    return trees


def walk(forest, node, row):
    while forest.left[node] != LEAF:
        value, threshold = row[forest.column[node]], forest.threshold[node]
        if np.isnan(value):
            goes_left = forest.missing_left[node]
        else:
            goes_left = value != threshold if forest.is_category[node] else value < threshold
        node = forest.left[node] + (not goes_left)
    return float(forest.value[node])


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_forest_adds_up_the_leaves_that_each_row_walks_to(outputs):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        forest, values = random_trees(rng, outputs), rng.choice(NUMBERS, (30, 3))
        for _ in range(3):
            forest = forest.followed_by(random_trees(rng, outputs))
        expected = [
            [sum(walk(forest, root, row) for root in roots) for roots in forest.roots.T]
            for row in values
        ]
        np.testing.assert_allclose(forest.outputs(values), expected, rtol=1e-14)


def test_rows_go_on_from_their_leaves_only_in_trees_with_the_same_splits():
    trees = random_trees(np.random.default_rng(0), 2)
    stumps, split = Forest.of_leaves(np.zeros(2), np.ones(2)), np.argmax(trees.left)
    assert (trees.has_splits_of(stumps), stumps.has_splits_of(trees)) == (True, False)
    for name in ("left", "column", "threshold", "is_category", "missing_left"):
        other = trees.copy()
        getattr(other, name)[split] = not getattr(other, name)[split]
        assert not other.has_splits_of(trees)


@pytest.mark.parametrize("edges", [0, 1, 2, 3, 6, 7, 255, 4095])
def test_a_value_is_in_the_bin_above_the_edges_that_it_reaches(edges):
    rng = np.random.default_rng(edges)
    limits = np.sort(np.r_[0, rng.normal(size=edges)][:edges].astype(np.float32))
    values = np.r_[NUMBERS, limits, rng.normal(size=20_000)].astype(np.float32)
    expected = np.where(np.isnan(values), 0, 1 + np.searchsorted(limits, values, side="right"))
    np.testing.assert_array_equal(Bins([limits]).of_values(values[:, None])[:, 0], expected)


@pytest.mark.parametrize(
    "agreed",
    [
        {"kind": "classes", "labels": [0, 1], "class_weights": [0.5, 3.0]},
        {"kind": "classes", "labels": [0, 1, 2], "class_weights": [0.5, 3.0, 1.0]},
        {"kind": "multi-label", "labels": ["a", "b"]},
        {
            "kind": "values",
            "values_from": [],
            "columns": [{"name": "a", "mean": 0, "scale": 1}] * 2,
        },
    ],
    ids=["binary", "classes", "labels", "values"],
)
def test_the_training_loss_is_the_loss_by_which_the_trees_are_evaluated(agreed):
    target, rng = agreed_target(agreed | {"column": "label"}), np.random.default_rng(0)
    loss = TreeLoss.of(target)
    outputs = rng.normal(size=(50, loss.outputs)) * rng.choice([1, 1000], (50, 1))
    targets = torch.from_numpy(rng.integers(2, size=(50, 2)).astype(float))
    if agreed["kind"] == "classes":
        targets = torch.from_numpy(rng.integers(len(agreed["labels"]), size=50))
    found = loss.values(outputs, loss.ideal_predictions(targets)) * row_weights(target, targets)
    expected = target.loss(torch.from_numpy(outputs), targets).item()
    assert found.mean() == pytest.approx(expected, rel=1e-13)
