"""The extension's fused layer gives PyTorch's values and gradients, and checks its arrays."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from potluck.core.errors import InputError
from potluck.kernels import compiled_kernels
from potluck.training.pooled_convolution import pooled_convolution, vector_widths

pytestmark = pytest.mark.skipif(not vector_widths(), reason="needs the extension, and AVX2")


def plain(images, weight, bias, padding):
    return functional.max_pool2d(functional.conv2d(images, weight, bias, padding=padding).relu(), 2)


def draw_layer(seed, values):
    """Return images, weight, bias, the output's gradient, and the padding, all of random sizes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kernel = rng.choice([3, 5])
    padding = rng.randrange(kernel), rng.randrange(kernel)
    channels, filters = (rng.choice([1, 2, 3, 6, 8, 9, 15, 16, 17, 33]) for _ in range(2))
    sides = [max(1, kernel + 1 - 2 * pad) + rng.choice([0, 1, 2, 5, 8, 37]) for pad in padding]
    images = values(rng.randint(1, 3), channels, *sides).requires_grad_(rng.random() < 0.7)
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    weight = values(filters, channels, kernel, kernel).to(memory_format=layout).requires_grad_()
    bias = values(filters).requires_grad_() if rng.random() < 0.7 else None
    return images, weight, bias, values(*plain(images, weight, bias, padding).shape), padding


def results(layer, images, weight, bias, gradient, *arguments):
    output = layer(images, weight, bias, *arguments)
    wanted = [t for t in (images, weight, bias) if t is not None and t.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, wanted, gradient)]


def small_integers(*shape):
    """Their sums are exact in any order, and often tie with each other and with 0."""
    return torch.randint(-1, 2, shape).float()


def assert_equals_pytorch(case):
    expected = results(plain, *case)
    for lanes in vector_widths():
        found = results(pooled_convolution, *case, lanes)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_values_and_gradients_are_exactly_pytorchs_with_ties():
    for seed in range(80):
        assert_equals_pytorch(draw_layer(seed, small_integers))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", range(4), ids=["images", "weight", "bias", "gradient"])
def test_a_value_that_is_not_finite_spreads_as_in_pytorch(where, value):
    for seed in range(8):
        case = draw_layer(seed, small_integers)
        if (tensor := case[where]) is not None:
            # The last row or column of an odd side is in no window, but PyTorch multiplies it by 0.
            at = tuple(random.Random(seed).choice([0, side - 1]) for side in tensor.shape)
            tensor.detach()[at] = value
            assert_equals_pytorch(case)


def test_a_sum_that_overflows_is_left_to_pytorch():
    images, weight = torch.full((1, 1, 4, 4), 3e38), torch.ones(1, 1, 3, 3)
    found = compiled_kernels().pooled_convolution(8, (0, 0), *arrays(images, weight).values())
    assert found is False


def test_real_numbers_round_alike_at_every_vector_width():
    for seed in range(25):
        *tensors, padding = case = draw_layer(seed, torch.randn)
        doubles = [None if t is None else t.double() for t in tensors]
        first, *others = (results(pooled_convolution, *case, lanes) for lanes in vector_widths())
        for found, exact in zip(first, results(plain, *doubles, padding), strict=True):
            assert (found - exact).norm() <= 1e-5 * exact.norm()
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_weights_that_are_a_slice_or_are_broadcast():
    images, weight, *others = draw_layer(2, small_integers)
    sliced = weight.repeat_interleave(2, dim=3)[..., 1::2]
    for view in (sliced, weight[:1].expand_as(weight), weight.mT):
        assert_equals_pytorch((images, view, *others))


def test_a_gradient_can_be_differentiated_again():
    images, weight, bias, gradient, padding = draw_layer(1, small_integers)

    def penalty(layer, *lanes):
        output = layer(images.requires_grad_(), weight, bias, padding, *lanes)
        (slope,) = torch.autograd.grad(output, images, gradient, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    torch.testing.assert_close(penalty(pooled_convolution, 8), penalty(plain), rtol=0, atol=0)


def arrays(images, weight):
    """Return fitting arguments of the forward pass, without padding."""
    shape = plain(images, weight, None, 0).shape
    return {
        "images": images.numpy(),
        "weight": weight.numpy(),
        "bias": np.zeros(len(weight), np.float32),
        "winners": np.zeros(shape, np.uint8),
        "pooled": np.zeros(shape, np.float32),
    }


def misfits(name, array):
    yield array.astype(np.float64)
    yield array[None]
    if not name.endswith("weight"):  # only the weights may have strides
        yield np.repeat(array, 2, axis=-1)[..., ::2]
    for axis in range(array.ndim):
        yield np.ascontiguousarray(np.delete(array, [0, 1], axis))


def test_arrays_that_do_not_fit_are_refused():
    kernels, forward = compiled_kernels(), arrays(torch.ones(3, 4, 8, 10), torch.ones(6, 4, 3, 3))
    backward = {name: array for name, array in forward.items() if name != "bias"}
    backward |= {f"of_{name}": forward[name].copy() for name in ("images", "weight", "bias")}
    for function, good in (
        (kernels.pooled_convolution, forward),
        (kernels.pooled_convolution_backward, backward),
    ):
        assert function(8, (0, 0), *good.values())
        for name, array in good.items():
            is_optional = name in ("bias", "of_bias", "of_images")
            for misfit in [*misfits(name, array), *([] if is_optional else [None])]:
                with pytest.raises(ValueError, match=r"do not fit|contiguous"):
                    function(8, (0, 0), *(good | {name: misfit}).values())
        for lanes, padding in ((4, (0, 0)), (8, (-1, 0)), (8, (0, 1)), (8, (2**62, 0))):
            with pytest.raises(ValueError, match=r"do not fit|no kernel"):
                function(lanes, padding, *good.values())


def test_the_extension_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("POTLUCK_KERNELS", "off")
    assert (compiled_kernels(), vector_widths()) == (None, ())
    monkeypatch.setenv("POTLUCK_KERNELS", "0")
    with pytest.raises(InputError, match='should be "on" or "off"'):
        compiled_kernels()
