"""Uploads and downloads files of any size.

A file is streamed and checked against its digest. A broken transfer resumes where it stopped.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from potluck.network.connection import PROMPT_TIMEOUT, Connection, CoordinatorUnreachable
from potluck.network.protocol import Blob, Received

CHUNK_BYTES = 2**20
INLINE_BYTES = 2**15
"""The size up to which simply sending a file is cheaper than an extra request about it."""


def hash_file(path: Path) -> "hashlib._Hash":
    """Return a SHA-256 hash object that has read the file, and can be fed more bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256")


def describe_file(path: Path) -> Blob:
    """Return a file's digest and size."""
    return Blob(digest=hash_file(path).hexdigest(), size=path.stat().st_size)


def download(connection: Connection, route: str, blob: Blob, path: Path) -> None:
    """Download a blob to `path`.

    If the connection breaks, calling it again resumes after the bytes that have arrived.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    digest, offset = hash_file(path), path.stat().st_size
    if offset < blob.size:
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        with connection.stream("GET", route, headers=headers, timeout=PROMPT_TIMEOUT) as response:
            if offset and response.status_code != 206:  # a proxy may ignore the range
                path.unlink()
                digest, offset = hashlib.sha256(), 0
            # The mode "wb" would truncate the file. The ext4 file system writes a truncated file to
            # disk as soon as it is closed, which is slow.
            with path.open("ab", buffering=CHUNK_BYTES) as file:
                for chunk in response.iter_raw():
                    digest.update(chunk)
                    if (offset := offset + file.write(chunk)) > blob.size:
                        break
    if digest.hexdigest() != blob.digest:
        path.unlink()
        raise CoordinatorUnreachable(
            "A download arrived damaged: its checksum is wrong. Try again."
        )


def upload(connection: Connection, route: str, blob: Blob, path: Path, new: bool = False) -> None:
    """Upload the part of a file that the coordinator does not have yet.

    The function first asks the coordinator how much it has. `new` means that no upload of this file
    has begun, so that question is skipped for a small file. For a large file it is still asked,
    because the coordinator may refuse the file.
    """
    params, received = blob.model_dump(), Received(offset=0, complete=False)
    if not new or blob.size > INLINE_BYTES:
        received = connection.ask("GET", route, Received, params=params)
    if not received.complete:
        connection.ask(
            "PUT",
            route,
            Received,
            params=params | {"offset": received.offset},
            headers={"Content-Length": str(blob.size - received.offset)},
            content=_chunks(path, received.offset),
        )


def _chunks(path: Path, offset: int) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
