"""Trees' histograms, with and without the compiled extension, against sums made row by row."""

import numpy as np
import pytest
import torch
from support.clinics import write_csv

import potluck
from potluck import kernels
from potluck.tasks.trees import histograms

needs_extension = pytest.mark.skipif(not kernels.compiled_kernels(), reason="it is not built")


def leaf(seed):
    """The arguments of `leaf_histogram`, for a leaf that has anything from no rows to all."""
    rng = np.random.default_rng(seed)
    rows, widths = rng.integers(1, 60), rng.choice([2, 5, 257, 4097], rng.integers(1, 6))
    return {
        "bins": rng.integers(widths, size=(rows, len(widths))).astype(np.uint16),
        "starts": (widths.cumsum() - widths).astype(np.int32),
        "terms": rng.integers(-(2**30), 2**30, (rows, 3)) / 2**24,
        "rows": np.flatnonzero(rng.random(rows) < seed % 4 / 3).astype(np.int32),
        "histogram": np.full((widths.sum(), 3), np.nan),
    }


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_extension)])
def test_a_histogram_has_the_bits_of_a_sum_made_row_by_row(compiled):
    for seed in range(60):
        arrays = leaf(seed)
        bins, starts, terms, rows, found = arrays.values()
        expected = np.zeros_like(found)
        for row in rows[::-1]:
            expected[starts + bins[row]] += terms[row]
        (kernels.compiled_kernels() if compiled else histograms).leaf_histogram(*arrays.values())
        assert found.tobytes() == expected.tobytes()


@needs_extension
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("bins", lambda a: a[:-1]),
        ("bins", lambda a: a.ravel()),
        ("bins", lambda a: a.astype(np.uint8)),
        ("bins", lambda a: np.full_like(a, 65535)),
        ("starts", lambda a: a[:-1]),
        ("starts", lambda a: a - 5000),
        ("terms", lambda a: a[:-1]),
        ("terms", lambda a: a[::-1]),
        ("terms", lambda a: None),
        ("rows", lambda a: a + 1),
        ("rows", lambda a: a - 1),
        ("rows", lambda a: a.astype(np.int64)),
        ("histogram", lambda a: a[:1]),
        ("histogram", lambda a: a.astype(np.float32)),
    ],
)
def test_the_extension_refuses_arrays_that_would_take_it_out_of_bounds(name, spoil):
    arrays = leaf(3)
    arrays[name] = spoil(arrays[name])
    with pytest.raises(ValueError, match=r"do not fit|out of range|contiguous"):
        kernels.compiled_kernels().leaf_histogram(*arrays.values())


@needs_extension
@pytest.mark.parametrize("seed", range(3))
def test_the_trees_are_the_same_without_the_extension(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    x, ward = rng.normal(size=(400, 2)), rng.integers(4, size=400)
    risk = x[:, 0] * x[:, 1] + (ward == 2) + rng.normal(size=400) / 3
    labels = [risk, risk > 0, np.digitize(risk, [0, 1])][seed]
    records = [
        {"a": a, "b": b if rng.random() < 0.8 else "", "ward": "wxyz"[w], "label": label}
        for (a, b), w, label in zip(x, ward, labels, strict=True)
    ]
    path = str(write_csv(tmp_path / "all.csv", records))
    recipe = {
        "rounds": 2,
        "data": {"path": path, "partition": {"by": "iid", "sites": 2}},
        "task": {"kind": "classification" if seed else "regression"},
        "model": {"name": "trees", "depth": 4, "min_rows": 5},
    }
    with monkeypatch.context() as patch:
        patch.delattr(histograms, "leaf_histogram")  # so only the extension can make them
        compiled = potluck.run(recipe).model
    monkeypatch.setenv("POTLUCK_KERNELS", "off")
    assert len(compiled["left"]) > 30
    torch.testing.assert_close(dict(potluck.run(recipe).model), dict(compiled), rtol=0, atol=0)
