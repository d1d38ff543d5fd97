"""Choose the device and the precision, and tune the process's threads, memory and seeds."""

import ctypes
import logging
import mmap
import os
import platform
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import AfterValidator

from potluck.core.errors import InputError

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
LARGE_MODEL_VALUES = 1_000_000
"""A model with fewer values than this does not gain from several threads."""


def _check_device_name(name: str) -> str:
    kind, _, index = name.partition(":")
    if name not in ("auto", "cpu", "cuda", "mps") and not (kind == "cuda" and index.isdecimal()):
        raise ValueError(f'{name!r} should be "auto", "cpu", "cuda", "cuda:N" or "mps".')
    return name


DeviceName = Annotated[str, AfterValidator(_check_device_name)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class Compute:
    """The device and the precision in which a model runs."""

    device: torch.device
    half: torch.dtype | None
    """The 16-bit type of mixed precision, or None if all arithmetic is in fp32."""

    @classmethod
    def choose(cls, name: str, precision: Precision, cpu_bf16: bool = False) -> Self:
        """Resolve the recipe's `device` and `precision` on this machine.

        `cpu_bf16` says that the model gains from bf16 on a CPU that supports it.
        """
        device = find_device(name)
        if precision == "auto":
            precision = _best_precision(device, cpu_bf16)
        return cls(device, {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision))

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context in which operations use mixed precision, if it is on."""
        return torch.autocast(self.device.type, self.half) if self.half else nullcontext()

    def loss_scaler(self, scale: float) -> torch.amp.GradScaler | None:
        """Return a gradient scaler if the precision is fp16, or else None.

        Without scaling, small fp16 gradients would round to 0.
        """
        if self.half != torch.float16:
            return None
        return torch.amp.GradScaler(self.device.type, init_scale=scale)


def find_device(name: str) -> torch.device:
    """Return the device with this name, or raise `InputError` if it cannot compute.

    "auto" gives a GPU that can compute, or else the CPU.
    """
    try:
        _check_device_name(name)
    except ValueError as error:
        raise InputError(f"device: {error}") from None
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available()), "cpu": 1}
    if name == "auto":
        return _working_or_cpu(next(kind for kind, count in counts.items() if count))
    device = torch.device(name)
    if (device.index or 0) >= counts[device.type]:
        raise InputError(f'device is "{name}", which PyTorch does not find here. Try "auto".')
    if fault := device_fault(name):
        raise InputError(f'device is "{name}", which cannot compute here: {fault} Try "cpu".')
    return device


@cache  # so that a process warns only once
def _working_or_cpu(name: str) -> torch.device:
    if fault := device_fault(name):
        log.warning('The device "%s" cannot compute, so the CPU is used: %s', name, fault)
        return CPU
    return torch.device(name)


def device_fault(name: str) -> str | None:
    """Try a small computation on a device, and return the reason if it fails.

    PyTorch also counts a GPU whose driver is too old, that another program has to itself, or that
    this build of PyTorch has no kernels for.
    """
    if name == "cpu":
        return None
    try:
        ones = torch.ones(2, 2, device=name)
        (ones @ ones).sum().item()
    except (RuntimeError, AssertionError) as error:  # PyTorch asserts that it was built with CUDA
        return str(error).strip().partition("\n")[0].rstrip(".") + "."
    return None


def _best_precision(device: torch.device, cpu_bf16: bool) -> Precision:
    if device.type == "cpu" and cpu_bf16 and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0):
        return "bf16"
    return "fp32"


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(model_values: int, cohort: int) -> int:
    """Return the number of threads for each worker.

    `model_values` is the size of the model, and `cohort` is the number of sites or ranks that share
    the cores. The thread count affects the last bits of results, so it must not depend on the
    number of workers.
    """
    return max(1, cores() // cohort) if model_values >= LARGE_MODEL_VALUES else 1


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that the next step's activations cause no page faults."""
    _tune_allocator(mmap_threshold=32 * 2**20, trim_threshold=256 * 2**20)  # 32 MiB is the limit


def keep_memory_between_rounds() -> None:
    """Make glibc keep all freed memory until `release_freed_memory`.

    Each round makes tensors as large as the last one's. Filling fresh pages with them takes
    several times as long as filling the old ones.
    """
    _tune_allocator(mmap_threshold=32 * 2**20, trim_threshold=-1)


def share_one_heap() -> None:
    """Make glibc give no further thread a heap of its own, so that freed memory serves them all."""
    if libc := _glibc():
        libc.mallopt(-8, 1)  # M_ARENA_MAX


def release_freed_memory() -> None:
    """Make glibc return the freed memory that it has kept to the system."""
    if libc := _glibc():
        libc.malloc_trim(ctypes.c_size_t(0))


def _glibc() -> ctypes.CDLL | None:
    """Return this process's C library, or None if that is not glibc."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _tune_allocator(mmap_threshold: int, trim_threshold: int) -> None:
    if libc := _glibc():
        libc.mallopt(-3, mmap_threshold)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, trim_threshold)  # M_TRIM_THRESHOLD


def use_huge_pages() -> None:
    """Ask for 2 MiB pages in the heap's next 128 MiB, as large matrix products often miss the TLB.

    Call it after `keep_freed_memory`. Otherwise glibc would hand that memory straight back.
    """
    if libc := _glibc():
        size = ctypes.c_size_t(16 * 2**20)
        libc.valloc.restype = ctypes.c_void_p
        for block in [ctypes.c_void_p(libc.valloc(size)) for _ in range(8)]:
            libc.madvise(block, size, mmap.MADV_HUGEPAGE)
            libc.free(block)


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the generators that dropout and the user's own code draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # a hundred times as fast as the call below
    else:
        torch.manual_seed(seed)


@contextmanager
def restoring_global_state() -> Iterator[None]:
    """On leaving this context, restore PyTorch's thread count and the global random generators."""
    threads, python, numpy = torch.get_num_threads(), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(python)
        np.random.set_state(numpy)
