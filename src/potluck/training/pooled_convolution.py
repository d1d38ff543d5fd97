"""A convolution, 2x2 max-pooling and ReLU as one differentiable operation of the extension."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from potluck.kernels import compiled_kernels


def vector_widths() -> tuple[int, ...]:
    """Return the numbers of floats in this processor's vectors that the extension can use.

    The widest comes first. There is none without the extension, or without AVX2.
    """
    kernels = compiled_kernels()
    return kernels.vector_widths() if kernels else ()


def pooled_convolution(
    images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int], lanes: int
) -> Tensor:
    """Return `relu(max_pool2d(conv2d(images, weight, bias, padding=padding), 2))`.

    The tensors are float32 on the CPU, and the kernel is 3x3 or 5x5. `lanes` is one of
    `vector_widths()`. If a value is not finite, PyTorch's own operations give the result.
    """
    try:
        pooled = _PooledConvolution.apply(images, weight, bias, padding, lanes)  # type: ignore[no-untyped-call]
    except _NotFinite:
        return _in_three_steps(images, weight, bias, padding)
    return cast(Tensor, pooled)


class _NotFinite(Exception):
    """The extension met an infinity or a NaN, and gave no result."""


def _in_three_steps(
    images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]
) -> Tensor:
    return functional.max_pool2d(functional.conv2d(images, weight, bias, padding=padding), 2).relu()


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        padding: tuple[int, int],
        lanes: int,
    ) -> Tensor:
        (count, _, height, width), (filters, _, kernel, _) = images.shape, weight.shape
        down, across = height + 2 * padding[0] - kernel + 1, width + 2 * padding[1] - kernel + 1
        shape = count, filters, down // 2, across // 2
        pooled, winners = images.new_empty(shape), np.empty(shape, np.uint8)
        ctx.kernels, ctx.lanes = compiled_kernels(), lanes
        ctx.padding, ctx.winners = padding, winners
        inputs = _array(images), weight.numpy(), _array(bias)
        if not ctx.kernels.pooled_convolution(lanes, padding, *inputs, winners, pooled.numpy()):
            raise _NotFinite
        ctx.save_for_backward(images, weight, bias)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, bias = ctx.saved_tensors
        # Gradients are on if this pass will itself be differentiated.
        if not (torch.is_grad_enabled() or _is_batched(gradient)):
            of_images = images.new_empty(images.shape) if ctx.needs_input_grad[0] else None
            of_weight = torch.empty_like(weight)
            of_bias = None if bias is None else bias.new_empty(bias.shape)
            inputs = _array(images), weight.numpy(), ctx.winners, _array(gradient)
            outputs = _array(of_images), of_weight.numpy(), _array(of_bias)
            lanes = ctx.lanes if images.shape[1] > 8 else 8  # a vector holds a pixel's channels
            if ctx.kernels.pooled_convolution_backward(lanes, ctx.padding, *inputs, *outputs):
                return of_images, of_weight, of_bias, None, None
        wanted = [index for index, is_wanted in enumerate(ctx.needs_input_grad) if is_wanted]
        with torch.enable_grad():
            # Views, or the gradient of a layer that is called twice would include its first call's.
            saved: list[Any] = [t if t is None else t.view_as(t) for t in (images, weight, bias)]
            pooled = _in_three_steps(saved[0], saved[1], saved[2], ctx.padding)
        found = torch.autograd.grad(
            pooled, [saved[i] for i in wanted], gradient, create_graph=torch.is_grad_enabled()
        )
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(5)))


def _is_batched(gradient: Tensor) -> bool:
    """Return whether this stands for many gradients, as in a vectorised Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)


def _array(tensor: Tensor | None) -> np.ndarray | None:
    """Return a tensor's values as a contiguous array, which shares its memory if it can."""
    return None if tensor is None else tensor.contiguous().numpy()
