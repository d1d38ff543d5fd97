"""Makes a coordinator's store from a backup, without undoing decisions that are still known."""

import secrets
import shutil
import sqlite3
import tempfile
import zipfile
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from potluck.core import disk
from potluck.core.errors import InputError, RunError
from potluck.core.formats import NewerFormat, read_stored
from potluck.core.run_warnings import RunWarning, WarningLog, read_warnings
from potluck.network.coordinator.backup import MANIFEST, WORKING_FOLDERS
from potluck.network.coordinator.store import DATABASE_FILE, CoordinatorStore
from potluck.network.coordinator.store.audit import verify_audit_log
from potluck.network.coordinator.store.database import Database
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.coordinator.store.runs import CANCELLABLE_STATES
from potluck.network.identity import make_private_folder

_DATABASE_FILES = DATABASE_FILE, f"{DATABASE_FILE}-wal", f"{DATABASE_FILE}-shm"
_CONTENTS = *_DATABASE_FILES, "ca.key", "runs"
"""The entries of a store that a restore replaces. `potluck serve` writes the others afresh."""
_STAGING = ".restoring"
_LOCK = "serve.lock"
_REPEATS_SPEND = (
    "The coordinator was restored from a backup. Any round that is repeated spends ε again. A site "
    "that has spent the run's ε stops using its rows, so the last rounds may learn nothing."
)


@dataclass
class RestoreOutcome:
    """The facts about a restore that the operator needs to know."""

    made: str
    """When the backup was made, or for a copied folder, when its audit log ends."""
    url: str | None
    unfinished: list[str] = field(default_factory=list)
    """The runs that go on from the backup's round, or that can be resumed from it."""
    lost: list[str] = field(default_factory=list)
    """The runs that the replaced store had, and the backup lacks."""
    kept_later_changes: bool = False
    """Whether the replaced store could say what was decided after the backup."""
    set_aside: Path | None = None
    """The folder that now holds the replaced store."""


def restore_store(backup: Path, path: Path, replace: bool) -> RestoreOutcome:
    """Make the store at `path` from a backup's file, or from a copy of a store's folder.

    Nothing at `path` changes until the whole backup has been read and checked.
    """
    _check_target(backup, path, replace)
    try:
        make_private_folder(path)
        with FileLock(path / _LOCK, timeout=3):
            disk.remove(staging := path / _STAGING)
            try:
                made = _unpack(backup, staging)
                outcome = _prepare(staging, backup, made, path)
                outcome.set_aside = _swap_in(staging, path)
            finally:
                disk.remove(staging)
    except Timeout:
        raise InputError(f"A coordinator is serving {path}. Stop it first.") from None
    except OSError as error:
        raise RunError(f"Cannot restore {backup} to {path}: {error}") from error
    return outcome


def _check_target(backup: Path, path: Path, replace: bool) -> None:
    if not backup.exists():
        raise InputError(f"{backup} does not exist.")
    if backup.resolve() in (path.resolve(), *path.resolve().parents):
        raise InputError(f"{path} is in the backup itself. Give another --store.")
    names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
    if names & {DATABASE_FILE, "ca.key", _LOCK} and names & set(_CONTENTS):
        if not replace:
            raise InputError(f"{path} holds a coordinator. To put the backup there, add --replace.")
    elif path.is_file() or (_LOCK not in names and names - {"lost+found"}):
        raise InputError(f"{path} exists and holds no coordinator. Give another --store.")


def _unpack(backup: Path, staging: Path) -> str | None:
    """Put a backup's contents in a new folder, and return when it was made, if it says so."""
    staging.mkdir(mode=0o700)
    made = None
    if backup.is_dir():
        for source in (backup / name for name in _CONTENTS):
            if source.is_dir():
                shutil.copytree(source, staging / source.name, symlinks=True)
            elif source.exists():
                shutil.copyfile(source, staging / source.name)
    else:
        try:
            with zipfile.ZipFile(backup) as archive:
                archive.extractall(staging)  # which checks each file's checksum
            made = read_stored(staging / MANIFEST, "made")["made"]
        except NewerFormat:
            raise
        except (zipfile.BadZipFile, EOFError, NotImplementedError, InputError) as error:
            raise InputError(f"{backup} is damaged, cut short, or no backup.") from error
    for name in (DATABASE_FILE, "ca.key"):
        if not (staging / name).exists():
            raise InputError(f"{backup} is no backup of a coordinator: it has no {name}.")
        (staging / name).chmod(0o600)
    return made


def _prepare(staging: Path, backup: Path, made: str | None, replaced: Path) -> RestoreOutcome:
    """Check the unpacked store, and make it safe to serve although time has moved on."""
    try:
        store = CoordinatorStore(staging)
    except InputError as error:
        raise InputError(str(error).replace(str(staging), str(backup))) from error
    with closing(store.database) as database, database.transaction():
        verify_audit_log(entries := store.audit.entries())
        last_change = entries[-1].time if entries else "an unknown time"
        outcome = RestoreOutcome(made or last_change, store.setting("url"))
        if entries and (later := _later_database(replaced, entries[-1].hash)):
            with closing(later):
                outcome.lost = _keep_later_changes(store, later)
            _cancel_stranded_runs(store)
            outcome.url, outcome.kept_later_changes = store.setting("url"), True
        # An invitation or a sign-in link may have been used or withdrawn since.
        database.rows("DELETE FROM invitations")
        database.rows("DELETE FROM passes")
        for run in store.runs.all():
            folder = store.run_folder(run.id)
            for name in WORKING_FOLDERS:
                disk.remove(folder / name)
            if run.state in CANCELLABLE_STATES:
                outcome.unfinished.append(run.id)
                query = "UPDATE runs SET restored = ? WHERE id = ?"
                database.rows(query, secrets.token_hex(8), run.id)
                if "privacy" in run.order.recipe:
                    _leave_warning(folder, _REPEATS_SPEND)
        for deleted in store.runs.deleted():
            disk.remove(store.run_folder(deleted))
        store.audit.record(
            OPERATOR,
            "restore",
            made=outcome.made,
            kept_later_changes=outcome.kept_later_changes,
            lost_runs=outcome.lost,
        )
    return outcome


def _leave_warning(folder: Path, text: str) -> None:
    """Add to the warnings in a run's folder, which its members see, without printing any."""
    folder.mkdir(parents=True, exist_ok=True)
    WarningLog([*read_warnings(folder), RunWarning(text)]).keep_in(folder)


def _later_database(path: Path, last_hash: str) -> sqlite3.Connection | None:
    """Return a copy of the database at `path`, if it is whole and its history includes the backup.

    `last_hash` is that of the backup's last audit entry. The original is left as it is.
    """
    with tempfile.TemporaryDirectory(dir=path / _STAGING) as scratch:
        for name in _DATABASE_FILES:
            if (path / name).exists():
                shutil.copyfile(path / name, Path(scratch, name))
        try:
            Database(Path(scratch, DATABASE_FILE)).close()  # which checks it, and migrates it
        except NewerFormat:
            raise
        except InputError:
            return None
        with closing(sqlite3.connect(Path(scratch, DATABASE_FILE))) as migrated:
            if not migrated.execute("SELECT 1 FROM audit WHERE hash = ?", (last_hash,)).fetchall():
                return None
            migrated.backup(copy := sqlite3.connect(":memory:"))
    return copy


def _keep_later_changes(store: CoordinatorStore, later: sqlite3.Connection) -> list[str]:
    """Take over all that was decided after the backup, and return the runs that the backup lacks.

    The runs' progress is not taken over, because it has to match the backup's files.
    """
    database = store.database

    def insert(table: str, query: str, *values: object) -> None:
        for row in later.execute(query, values):
            marks = ", ".join("?" * len(row))
            database.rows(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", *row)

    for table in ("members", "key_changes", "datasets", "former_holders"):
        database.rows(f"DELETE FROM {table}")
        insert(table, f"SELECT * FROM {table} ORDER BY rowid")
    insert("audit", "SELECT * FROM audit WHERE number > ?", store.audit.last())
    # These hold the retention period, the address, and what the webhook has already announced.
    insert("settings", "SELECT * FROM settings")
    for row in later.execute("SELECT state, reason, run, site FROM stands"):
        database.rows("UPDATE stands SET state = ?, reason = ? WHERE run = ? AND site = ?", *row)
    lost = []
    query = "SELECT id, state, detail, code_approved, deleted FROM runs ORDER BY submitted"
    for run, state, detail, code_approved, deleted in later.execute(query):
        if store.runs.get(run) is None:
            lost += [] if deleted else [run]
        elif deleted:
            store.runs.delete(run, OPERATOR)
        elif state == "cancelled":
            store.runs.move(run, "cancelled", OPERATOR, CANCELLABLE_STATES, detail)
        else:
            database.rows("UPDATE runs SET code_approved = ? WHERE id = ?", code_approved, run)
    return lost


def _cancel_stranded_runs(store: CoordinatorStore) -> None:
    """Cancel the runs that cannot train again, because a key or a name's holder has changed.

    Such a change cancels only the runs that can still train. So it has passed over a run that was
    done by then, and that is unfinished again now. That run would wait for its sites for ever.
    """
    keys = {member.name: member.key for member in store.members.all()}
    why = "Its submitter no longer has the key that signed it. Submit the recipe again."
    for run in store.runs.all():
        if run.signed.key != keys[run.order.submitter]:
            store.runs.move(run.id, "cancelled", OPERATOR, CANCELLABLE_STATES, why)
        for name in store.former_holders.of_run(run.id):
            if store.runs.asks(run.id, name):
                store.runs.remove_site(run.id, name)


def _swap_in(staging: Path, path: Path) -> Path | None:
    """Move the prepared store into place, and return the folder that now holds the old one.

    The database leaves first and arrives last, so that a half-moved store is never served.
    """
    for written in staging.rglob("*"):
        disk.sync(written)
    set_aside = None
    if old := [path / name for name in _CONTENTS if (path / name).exists()]:
        prefix = f"replaced-{datetime.now(UTC).date()}-"
        set_aside = Path(tempfile.mkdtemp(prefix=prefix, dir=path))
        for entry in old:
            entry.rename(set_aside / entry.name)
    for name in reversed(_CONTENTS):
        if (staging / name).exists():
            (staging / name).rename(path / name)
    disk.sync(path)
    return set_aside
