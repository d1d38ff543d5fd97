"""The cohort path's fast matrix products give what NumPy gives in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.kernels import compiled_kernels
from potluck.simulation.vectorized.products import add_low_rank, matrix_product


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("sizes", [(3, 5, 7), (131, 250, 67), (1, 2100, 1001), (2100, 1001, 1)])
@pytest.mark.parametrize("transposed", [(), ("left",), ("right",)])
def test_a_product_of_any_size_and_layout(sizes, transposed):
    rows, inner, columns = sizes
    left = normal(inner, rows).T if "left" in transposed else normal(rows, inner)
    right = normal(columns, inner).T if "right" in transposed else normal(inner, columns)
    expected = left.double().numpy() @ right.double().numpy()
    np.testing.assert_allclose(matrix_product(left, right), expected, rtol=1e-5, atol=1e-3)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    sites=st.integers(1, 3),
    finished_sites=st.integers(0, 1),
    rows=st.integers(1, 34),
    seen=st.integers(1, 9),
    unseen=st.integers(0, 2),
    inputs=st.integers(1, 50),
    outputs=st.integers(1, 70),
)
def test_a_correction_reads_only_the_history_so_far(
    sites, finished_sites, rows, seen, unseen, inputs, outputs
):
    product, x = normal(sites, rows, outputs), normal(sites, rows, inputs) + 1
    stored = sites + finished_sites, seen + unseen
    history = normal(*stored, inputs), normal(*stored, outputs) - 1, normal(*stored)
    for tensor in history:
        tensor[sites:] = tensor[:, seen:] = torch.nan
    near, far, factors = (tensor[:sites, :seen].double().numpy() for tensor in history)
    correction = np.einsum("sri,shi,sh,sho->sro", x.double().numpy(), near, factors, far)
    expected = product.double().numpy() + correction

    add_low_rank(product, x, *history, seen)
    np.testing.assert_allclose(product, expected, rtol=1e-5, atol=1e-3)


@pytest.mark.skipif(not compiled_kernels(), reason="the extension is not built")
@pytest.mark.parametrize(
    "wrong",
    [
        {"product": np.zeros((2, 3, 6), "f4")},
        {"x": np.zeros((2, 3, 4), "f8")},
        {"x": np.zeros((3, 3, 4), "f4"), "product": np.zeros((3, 3, 5), "f4")},
        {"near": np.zeros((2, 5, 4), "f4")},
        {"far": None},
        {"factors": np.zeros((2, 5), "f4")},
        {"seen": 7},
        {"seen": -1},
    ],
)
def test_the_extension_refuses_arrays_that_do_not_fit(wrong):
    shapes = {"product": (2, 3, 5), "x": (2, 3, 4), "near": (2, 6, 4), "far": (2, 6, 5)}
    right = {name: np.zeros(shape, "f4") for name, shape in (shapes | {"factors": (2, 6)}).items()}
    compiled_kernels().add_low_rank(*right.values(), 6)
    with pytest.raises(ValueError, match="do not fit"):
        compiled_kernels().add_low_rank(*(right | {"seen": 6} | wrong).values())
