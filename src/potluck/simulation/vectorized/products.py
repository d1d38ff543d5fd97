"""The matrix products that take most of the time when many sites train a linear layer at once.

Autograd does not record them. Each falls back on PyTorch's usual operators wherever they are as
fast.
"""

from functools import cache

import torch
from torch import Tensor

from potluck.kernels import compiled_kernels

ONEDNN_MIN_MULTIPLICATIONS = 2_000_000
"""The smallest product that `matrix_product` gives to oneDNN, which is slower to start than MKL."""
KERNEL_MAX_ROWS = 32
"""The largest batch that the compiled extension is used for. Beyond it, MKL is about as fast."""


def matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices.

    PyTorch gives such a product to the library MKL, which uses AVX-512 only on Intel's processors.
    PyTorch also contains oneDNN, which does so on AMD's too, and is then twice as fast.
    """
    is_large = left.numel() * right.shape[1] >= ONEDNN_MIN_MULTIPLICATIONS
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not (is_large and has_onednn and _is_cpu_float32(left) and _has_avx512()):
        return left.mm(right)
    # This is the operator with which `torch.compile` runs a linear layer on a CPU.
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


def add_low_rank(
    product: Tensor, x: Tensor, near: Tensor, far: Tensor, factors: Tensor, seen: int
) -> None:
    """Add `(factors * (x @ near.T)) @ far` to `product`, for each of the sites in `x`.

    Every tensor is contiguous, and has the sites as its first axis. Of `near`, `far` and `factors`,
    only the first `len(x)` sites count, and only the first `seen` rows of each.
    """
    sites, rows, _ = x.shape
    is_small = rows <= KERNEL_MAX_ROWS and torch.get_num_threads() == 1  # the extension uses one
    if is_small and _is_cpu_float32(x) and (kernels := compiled_kernels()):
        arrays = [tensor.numpy() for tensor in (product, x, near, far, factors)]
        if kernels.add_low_rank(*arrays, seen):
            return
    overlaps = x.bmm(near[:sites, :seen].mT).mul_(factors[:sites, None, :seen])
    product.baddbmm_(overlaps, far[:sites, :seen])


def _is_cpu_float32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32


@cache
def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"
