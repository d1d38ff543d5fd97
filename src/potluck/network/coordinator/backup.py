"""Writes a coordinator's store to one ZIP file, while the coordinator may be running.

A run recovers from a power cut at any moment. So a backup is consistent if it holds each run's
files and its rows in the database as they all were at one moment.
"""

import json
import os
import sqlite3
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from potluck.core import disk
from potluck.core.errors import InputError, RunError
from potluck.core.formats import FORMAT
from potluck.network.coordinator.store import DATABASE_FILE
from potluck.network.coordinator.store.database import damaged_store_error
from potluck.network.transfer import CHUNK_BYTES

MANIFEST = "backup.json"
WORKING_FOLDERS = ("transfers", "journal", "root")
"""The folders of a run that a backup leaves out.

The journal of secure sums is of no use once the sites have gone on, because they delete the secrets
that it refers to. The run makes the other two again.
"""
SNAPSHOT_SECONDS = 60
"""How long to keep trying to catch a moment at which a run's files do not change."""


class _FileState(NamedTuple):
    """The facts about a file that change whenever it is replaced or written to."""

    inode: int
    size: int
    modified: int


def write_backup(store: Path, target: Path) -> int:
    """Back up the store to a new file that only its owner can read. Return the number of runs.

    The store is not opened as a `CoordinatorStore`, because that would migrate it. A backup that is
    made before an upgrade therefore stays in the old format.
    """
    if not (store / DATABASE_FILE).exists():
        raise InputError(f"No coordinator is in {store}. Give its folder with --store.")
    if os.path.lexists(target):
        raise InputError(f"{target} exists. Give the backup a new name.")
    if not target.parent.is_dir():
        raise InputError(f"The folder {target.parent} does not exist.")
    if store.resolve() in target.resolve().parents:
        raise InputError(f"{target} is inside the store, and would be lost with it.")
    try:
        with disk.replacing(target) as draft:
            draft.touch(mode=0o600)
            with zipfile.ZipFile(draft, "w") as archive:
                return _write_store(store, archive)
    except OSError as error:
        raise RunError(f"Cannot back up {store} to {target}: {error}") from error
    except sqlite3.OperationalError as error:
        raise RunError(f"Cannot read {store / DATABASE_FILE}: {error}.") from None
    except sqlite3.DatabaseError as error:
        raise damaged_store_error(store / DATABASE_FILE) from error


def _write_store(store: Path, archive: zipfile.ZipFile) -> int:
    made = datetime.now(UTC).isoformat(timespec="seconds")
    with (
        closing(sqlite3.connect(store / DATABASE_FILE, 30, isolation_level=None)) as live,
        closing(sqlite3.connect(":memory:", isolation_level=None)) as copy,
    ):
        live.backup(copy)
        if copy.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise damaged_store_error(store / DATABASE_FILE)
        copy.execute("PRAGMA secure_delete = ON")
        runs = [run for (run,) in copy.execute("SELECT id FROM runs WHERE signed != ''")]
        for run in runs:
            _write_run(store / "runs" / run, archive, live, copy)
        archive.writestr(DATABASE_FILE, copy.serialize())
    archive.writestr("ca.key", (store / "ca.key").read_bytes())
    archive.writestr(MANIFEST, json.dumps({"format": FORMAT, "made": made}))
    return len(runs)


def _write_run(
    folder: Path, archive: zipfile.ZipFile, live: sqlite3.Connection, copy: sqlite3.Connection
) -> None:
    """Add a run's files to the archive, and give `copy` the run's rows from the same moment.

    Files are only ever replaced whole or appended to. So a hard link and a length preserve a file
    as it is, in an instant. If no file has changed meanwhile, they are all from one moment.
    """
    deadline = time.monotonic() + SNAPSHOT_SECONDS
    while time.monotonic() < deadline:
        # A file may vanish at any point here, and the next attempt then does without it.
        with suppress(FileNotFoundError):
            files = _list_files(folder)
            # The links are inside the run's folder, so that deleting the run deletes them too.
            parent = folder if files else None
            with tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=parent) as scratch:
                links = {path: Path(scratch, str(number)) for number, path in enumerate(files)}
                for path, link in links.items():
                    link.hardlink_to(path)
                _copy_rows(folder.name, live, copy)
                if _list_files(folder) == files:
                    for path, link in links.items():
                        name = f"runs/{path.relative_to(folder.parent).as_posix()}"
                        _write_file(archive, name, link, files[path].size)
                    return
        time.sleep(0.01)
    raise RunError(f"The files of run {folder.name} kept changing. Try again.")


def _list_files(folder: Path) -> dict[Path, _FileState]:
    if not folder.exists():
        return {}
    entries = (entry for entry in folder.iterdir() if entry.name not in WORKING_FOLDERS)
    stats = {path: path.stat() for entry in entries for path in _files_at(entry)}
    return {path: _FileState(s.st_ino, s.st_size, s.st_mtime_ns) for path, s in stats.items()}


def _files_at(path: Path) -> Iterator[Path]:
    """Yield a file, or all files below a folder, without drafts, locks and symbolic links."""
    if path.suffix in (".draft", ".lock") or path.is_symlink():
        return
    if path.is_dir():
        for entry in path.iterdir():
            yield from _files_at(entry)
    else:
        yield path


def _copy_rows(run: str, live: sqlite3.Connection, copy: sqlite3.Connection) -> None:
    """Replace a run's state and its sites' decisions in `copy` by the present ones."""
    for table, column in (("runs", "id"), ("stands", "run")):
        copy.execute(f"DELETE FROM {table} WHERE {column} = ?", (run,))
        query = f"SELECT * FROM {table} WHERE {column} = ? ORDER BY rowid"
        for row in live.execute(query, (run,)).fetchall():
            copy.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def _write_file(archive: zipfile.ZipFile, name: str, path: Path, size: int) -> None:
    """Add the first `size` bytes of a file to the archive."""
    with path.open("rb") as source, archive.open(name, "w", force_zip64=True) as entry:
        while chunk := source.read(min(size, CHUNK_BYTES)):
            entry.write(chunk)
            size -= len(chunk)
