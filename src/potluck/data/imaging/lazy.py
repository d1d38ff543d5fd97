"""Make arrays only when they are needed, ahead of time in threads, and keep them in a disk cache.

The cache is one file without a name in the user's cache folder. So no copy of an image lies beside
the data, and the system frees the space however the process ends.
"""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import IO, Any, TypeAlias

import numpy as np

from potluck.core.disk import cache_folder
from potluck.core.errors import InputError
from potluck.data.imaging.scan import Pixels

log = logging.getLogger(__name__)

Arrays: TypeAlias = tuple[Pixels, ...]
_CacheEntry: TypeAlias = tuple[int, list[tuple[tuple[int, ...], np.dtype[Any]]]]
"""The offset of some arrays in the cache file, and the shape and type of each."""

LIMIT_VARIABLE = "POTLUCK_IMAGE_CACHE_GB"
DEFAULT_LIMIT_GB = 10
THREADS = min(4, os.cpu_count() or 1)


@cache
def decoding_threads() -> ThreadPoolExecutor:
    """Return this process's threads for decoding. The decoders release Python's lock."""
    return ThreadPoolExecutor(THREADS, "potluck-images")


class _CacheFile:
    """A file that keeps arrays until it is full.

    It never evicts any. Training reads its images in shuffled passes, so an old image is as likely
    to be needed next as a new one.
    """

    def __init__(self) -> None:
        self.process = os.getpid()
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._used, self._limit = 0, _limit_in_bytes()

    def write(self, arrays: Arrays) -> _CacheEntry | None:
        """Store arrays and return where they are, or return None if there is no room."""
        size = sum(array.nbytes for array in arrays)
        with self._lock:
            offset = self._used
            try:
                if self._file is None and size <= self._limit:
                    self._open()
                if self._file is None or offset + size > self._limit:
                    return None
                self._file.seek(offset)
                for array in arrays:
                    array.tofile(self._file)
            except OSError as error:
                self._limit = 0
                log.warning(
                    "Cannot cache images in %s: %s. Set POTLUCK_CACHE.", cache_folder(), error
                )
                return None
            self._used += size
        return offset, [(array.shape, array.dtype) for array in arrays]

    def read(self, entry: _CacheEntry) -> Arrays:
        offset, layouts = entry
        arrays = tuple(np.empty(shape, kind) for shape, kind in layouts)
        with self._lock:
            assert self._file is not None
            self._file.seek(offset)
            for array in arrays:
                self._file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return arrays

    def _open(self) -> None:
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        self._limit = min(self._limit, shutil.disk_usage(folder).free // 2)
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)


def _limit_in_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    try:
        return int(float(text) * 10**9)
    except (ValueError, OverflowError):
        raise InputError(f"{LIMIT_VARIABLE} is {text!r}. Give a number of gigabytes.") from None


_cache_by_process = weakref.WeakValueDictionary[int, _CacheFile]()
"""The cache that a process's `LazyArrays` share. It is closed when the last of them is gone."""

if hasattr(os, "register_at_fork"):  # a forked process inherits no threads
    os.register_at_fork(after_in_child=decoding_threads.cache_clear)


class LazyArrays:
    """A sequence of items, each a tuple of arrays that `make` computes from its index.

    `make` must give the same arrays whenever it is called, from any thread. Then neither the cache
    nor the order of decoding can change a result.
    """

    def __init__(self, count: int, make: Callable[[int], Sequence[Pixels]]) -> None:
        self._count = count
        self._make = make
        self._cache: _CacheFile | None = None
        self._entries: dict[int, _CacheEntry] = {}
        self._expected: deque[int] = deque()
        self._started: dict[int, Future[Arrays]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._count, self._make)

    def __len__(self) -> int:
        return self._count

    def expect(self, indices: Iterable[int]) -> None:
        """Say which items the next calls of `load` will ask for, in order.

        Each such call then starts on the items of the next one, while its caller computes.
        """
        self._expected = deque(map(int, indices))

    def load(self, indices: Iterable[int]) -> list[Arrays]:
        """Return the items at these indices. The caller may change the arrays."""
        wanted = list(map(int, indices))
        cache_file = self._own_cache()

        def start(index: int) -> Future[Arrays]:
            started = self._started.pop(index, None)
            return started or decoding_threads().submit(self._fetch, index, cache_file)

        futures = list(map(start, wanted))
        if list(islice(self._expected, len(wanted))) == wanted:
            for _ in wanted:
                self._expected.popleft()
        upcoming = dict.fromkeys(islice(self._expected, len(wanted)))
        self._started = {index: start(index) for index in upcoming}
        return [future.result() for future in futures]

    def _own_cache(self) -> _CacheFile:
        """Return this process's cache. After a fork, the parent's must not be shared."""
        if self._cache is None or self._cache.process != os.getpid():
            self._cache = _cache_by_process.setdefault(os.getpid(), _CacheFile())
            self._entries, self._started = {}, {}
        return self._cache

    def _fetch(self, index: int, cache_file: _CacheFile) -> Arrays:
        if entry := self._entries.get(index):
            return cache_file.read(entry)
        arrays = tuple(np.array(array, order="C") for array in self._make(index))
        if entry := cache_file.write(arrays):
            self._entries[index] = entry
        return arrays
