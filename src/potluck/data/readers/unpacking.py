"""A file's bytes, out of gzip or zip if need be, within the limits."""

import gzip
import zipfile
from pathlib import Path

from potluck.data.readers import limits

_BLOCK_BYTES = 2**24


def read_start(path: Path, size: int) -> bytes:
    with gzip.open(path) if _is_gzip(path) else path.open("rb") as file:
        return file.read(size)


def read_all(path: Path, origin: str) -> bytes:
    size = path.stat().st_size
    limits.refuse_past(limits.MAX_BYTES, size, "bytes", origin)
    if not _is_gzip(path):
        return path.read_bytes()
    blocks, unpacked = [], 0
    with gzip.open(path) as file:
        while block := file.read(_BLOCK_BYTES):
            blocks.append(block)
            unpacked += len(block)
            limits.refuse_past(limits.unpacked_limit(size), unpacked, "unpacked bytes", origin)
    return b"".join(blocks)


def check_zip(path: Path, origin: str) -> None:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    limit = limits.unpacked_limit(path.stat().st_size)
    limits.refuse_past(limit, unpacked, "unpacked bytes", origin)


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"
