"""A disk cache of tokenised rows, in the user's cache folder and never beside the data."""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyarrow as pa

from potluck.core.disk import cache_folder

log = logging.getLogger(__name__)

KEEP_SECONDS = 30 * 24 * 3600
"""A file that has not been used for this long is deleted."""


def cached_tokens(key: str, tokenize: Callable[[], pa.RecordBatch]) -> pa.RecordBatch:
    """Return the result of `tokenize`, memory-mapped from the cache on disk.

    `tokenize` is called only if the cache has nothing under `key`, so `key` must cover everything
    that the result depends on.
    """
    path = token_cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.arrow"
    with suppress(OSError, pa.ArrowException):  # absent or damaged, so make it again
        return _read(path)
    samples = tokenize()
    try:
        _write(samples, path)
        return _read(path)
    except OSError as error:
        _warn_once(f"Cannot cache tokens in {path.parent}: {error.strerror}. Set POTLUCK_CACHE.")
        return samples


def token_cache_folder() -> Path:
    """Return the folder `tokens` in $POTLUCK_CACHE, or else in the user's cache for Potluck."""
    return cache_folder() / "tokens"


def _read(path: Path) -> pa.RecordBatch:
    os.utime(path)
    with pa.memory_map(str(path)) as file:
        samples = pa.ipc.open_file(file).get_batch(0)
    samples.validate(full=True)
    return samples


def _write(samples: pa.RecordBatch, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens reveal the rows' text
    _delete_unused(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with pa.ipc.new_file(str(draft), samples.schema) as file:
            file.write_batch(samples)
        draft.replace(path)


@cache
def _delete_unused(folder: Path) -> None:
    """Delete the files that have not been used for a long time. This runs once in a process."""
    for path in folder.glob("*.arrow"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > KEEP_SECONDS:
                path.unlink()


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
