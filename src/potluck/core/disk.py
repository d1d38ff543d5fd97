"""Write files, folders and logs so that a crash cannot leave them half done."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_BACKUP_SUFFIX = ".replaced"


def cache_folder() -> Path:
    """Return $POTLUCK_CACHE, or else Potluck's folder in the user's cache."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "potluck")
    return Path(os.environ.get("POTLUCK_CACHE") or base)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder to, which takes the place of `path` once it is whole.

    A file is replaced in one step. A folder takes two renames: the old one moves aside to a hidden
    backup, and the new one moves in. An exception between the two puts the old one back. If the
    process is killed there, `find_folder` finds the old one, and the next write puts it back.
    """
    draft, backup = path.with_name(f".{path.name}.draft"), _backup_path(path)
    _clean_up(path, draft, backup)
    try:
        yield draft
        if draft.is_dir():
            for written in draft.rglob("*"):
                sync(written)
        sync(draft)
        if draft.is_dir() and os.path.lexists(path):
            path.replace(backup)
        draft.replace(path)
        sync(path.parent)
    finally:
        _clean_up(path, draft, backup)


def find_folder(path: Path) -> Path:
    """Return where a folder that `replacing` writes can be read.

    That is `path`, unless the writer was killed between its two renames and left only the backup.
    Nothing is moved, since the writer may still be alive.
    """
    backup = _backup_path(path)
    return backup if backup.exists() and not path.exists() else path


def list_folders(parent: Path) -> list[str]:
    """Return the names of the folders in `parent`. A backup is listed under its original's name."""
    names = set()
    for name in (entry.name for entry in parent.iterdir() if entry.is_dir()):
        is_backup = name.startswith(".") and name.endswith(_BACKUP_SUFFIX)
        names.add(name[1:].removesuffix(_BACKUP_SUFFIX) if is_backup else name)
    return sorted(names)


def write_text(path: Path, text: str) -> None:
    """Replace a file with this text, in UTF-8 and in one step."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def append(path: Path, data: bytes) -> int:
    """Add to a file, wait until that is on disk, and return the file's new length."""
    with path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def whole_lines(data: bytes) -> bytes:
    """Return a log's bytes without an unfinished last line, which a crash or a writer left."""
    return data[: data.rfind(b"\n") + 1]


def append_entry(path: Path, entry: object) -> None:
    """Add a JSON value to a log that is never truncated, and wait until it is on disk.

    The line break comes before the entry, so it also ends a line that a crash cut short.
    """
    append(path, f"\n{json.dumps(entry)}".encode())


def read_entries(path: Path) -> Iterator[Any]:
    """Yield the values that `append_entry` wrote, with None for each that a crash cut short."""
    for line in filter(None, path.read_bytes().splitlines() if path.exists() else []):
        try:
            yield json.loads(line)
        except ValueError:
            yield None


def match_folder_mode(*files: Path) -> None:
    """Let whoever may read or write each file's folder do the same to the file.

    safetensors makes its files private to their owner, unlike the files beside them.
    """
    for file in files:
        with suppress(PermissionError):  # some mounted file systems have no modes
            file.chmod(file.parent.stat().st_mode & 0o666)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or folder if it exists, and any backup that `find_folder` would find."""
    _delete(_backup_path(path))
    _delete(path)


def _backup_path(path: Path) -> Path:
    return path.parent / f".{path.name}{_BACKUP_SUFFIX}"


def _clean_up(path: Path, draft: Path, backup: Path) -> None:
    """Leave only `path`, restoring it from the backup if nothing has taken its place."""
    _delete(draft)
    if os.path.lexists(backup):
        # It is deleted under the draft's name, so that a half-deleted backup is never found.
        backup.replace(draft if os.path.lexists(path) else path)
        _delete(draft)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
