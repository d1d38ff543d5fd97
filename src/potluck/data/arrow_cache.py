"""Disk caches of tokens and image features, in the user's cache folder and not beside the data."""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pyarrow as pa

from potluck.core.disk import cache_folder

log = logging.getLogger(__name__)

KEEP_SECONDS = 30 * 24 * 3600
"""A file that has not been used for this long is deleted."""


@dataclass(frozen=True)
class ArrowCache:
    """A folder of record batches. A batch's key must cover everything that it depends on."""

    name: str
    """The folder's name, which says what it holds, such as "tokens"."""

    def get(self, key: str, make: Callable[[], pa.RecordBatch]) -> pa.RecordBatch:
        """Return a batch, memory-mapped from the disk. If it is not there, call `make` first."""
        if (batch := self.read(key)) is not None:
            return batch
        self.write(key, made := make())
        return made if (batch := self.read(key)) is None else batch

    def read(self, key: str) -> pa.RecordBatch | None:
        """Return a memory-mapped batch, or None if it is absent or damaged."""
        with suppress(OSError, pa.ArrowException):
            return _read(self._path(key))
        return None

    def write(self, key: str, batch: pa.RecordBatch) -> None:
        """Store a batch, or warn if that fails."""
        path = self._path(key)
        try:
            _write(batch, path)
        except OSError as error:
            _warn_once(
                f"Cannot cache {self.name} in {path.parent}: {error.strerror}. Set POTLUCK_CACHE."
            )

    def _path(self, key: str) -> Path:
        return cache_folder() / self.name / f"{hashlib.sha256(key.encode()).hexdigest()}.arrow"


def _read(path: Path) -> pa.RecordBatch:
    os.utime(path)
    with pa.memory_map(str(path)) as file:
        batch = pa.ipc.open_file(file).get_batch(0)
    batch.validate(full=True)
    return batch


def _write(batch: pa.RecordBatch, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # its files reveal the rows
    _delete_unused(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with pa.ipc.new_file(str(draft), batch.schema) as file:
            file.write_batch(batch)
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
