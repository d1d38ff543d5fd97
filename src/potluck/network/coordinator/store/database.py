"""The coordinator's SQLite file. The server and the administrator's commands share it."""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError
from potluck.core.formats import check_format

MIGRATIONS = [
    (
        "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
        """CREATE TABLE invitations (
            hash TEXT PRIMARY KEY, name TEXT NOT NULL, role TEXT NOT NULL,
            expires REAL NOT NULL, used_by TEXT)""",
        """CREATE TABLE members (
            name TEXT PRIMARY KEY, role TEXT NOT NULL, key TEXT NOT NULL UNIQUE,
            revoked INTEGER NOT NULL DEFAULT 0)""",
        """CREATE TABLE datasets (
            site TEXT NOT NULL, name TEXT NOT NULL, offer TEXT NOT NULL,
            PRIMARY KEY (site, name))""",
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY, signed TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'waiting',
            detail TEXT NOT NULL DEFAULT '', code_approved INTEGER NOT NULL DEFAULT 0,
            rounds_done INTEGER NOT NULL DEFAULT 0, submitted REAL NOT NULL, ended REAL)""",
        """CREATE TABLE stands (
            run TEXT NOT NULL, site TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'pending',
            reason TEXT NOT NULL DEFAULT '', took_part INTEGER NOT NULL DEFAULT 0,
            log TEXT NOT NULL DEFAULT '', PRIMARY KEY (run, site))""",
        "CREATE INDEX stands_by_site ON stands (site)",
        """CREATE TABLE audit (
            number INTEGER PRIMARY KEY, time TEXT NOT NULL, actor TEXT NOT NULL,
            action TEXT NOT NULL, detail TEXT NOT NULL, hash TEXT NOT NULL)""",
        """CREATE TRIGGER audit_is_not_changed BEFORE UPDATE ON audit
            BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END""",
        """CREATE TRIGGER audit_is_not_cut BEFORE DELETE ON audit
            BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END""",
        """CREATE TABLE passes (
            hash TEXT PRIMARY KEY, kind TEXT NOT NULL, key TEXT NOT NULL, expires REAL NOT NULL)""",
    ),
    (
        "ALTER TABLE runs ADD COLUMN deleted REAL",
        "ALTER TABLE runs ADD COLUMN restored TEXT",
        "ALTER TABLE datasets ADD COLUMN suspended TEXT NOT NULL DEFAULT '[]'",
        """CREATE TABLE former_holders (
            run TEXT NOT NULL, name TEXT NOT NULL, offer TEXT, PRIMARY KEY (run, name))""",
        """CREATE TABLE key_changes (
            old TEXT PRIMARY KEY, name TEXT NOT NULL, change TEXT NOT NULL)""",
    ),
]
"""The SQL statements that upgrade the store, with one tuple for each version of its format."""


def damaged_store_error(path: Path) -> InputError:
    return InputError(f"{path} is damaged. Restore its folder from a backup.")


class Database:
    """A connection that threads can share. Opening it checks the file, and migrates it."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.RLock()
        self._reader_lock = threading.Lock()
        path.touch(mode=0o600)
        try:
            self._db = sqlite3.connect(path, 30, isolation_level=None, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            check_format(self._format(), path, len(MIGRATIONS))  # before anything is changed
            if self.rows("PRAGMA quick_check(1)")[0][0] != "ok":
                raise damaged_store_error(path)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            self._db.execute("PRAGMA secure_delete = ON")  # a deleted run leaves no recipe or log
            self._migrate()
            self._reader = sqlite3.connect(path, 30, isolation_level=None, check_same_thread=False)
            self._reader.row_factory = sqlite3.Row
        except sqlite3.OperationalError as error:
            raise InputError(f"Cannot open {path}: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise damaged_store_error(path) from error

    def rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        """Execute a statement, and return all of its rows.

        A SELECT does not wait for another thread's transaction, which may be waiting for the disk.
        It then reads what was last committed, through a second connection.
        """
        if not self._lock.acquire(blocking=not query.startswith("SELECT")):
            with self._reader_lock:
                return self._reader.execute(query, values).fetchall()
        try:
            return self._db.execute(query, values).fetchall()
        finally:
            self._lock.release()

    def many_rows(self, columns: str, source: str, *values: object) -> list[list[Any]]:
        """Return the rows of `SELECT columns FROM source` as lists, in no particular order.

        It is for a query with a row for each site. SQLite hands them over as one JSON text, because
        Python would otherwise wait for its interpreter lock once for every row.
        """
        query = f"SELECT json_group_array(json_array({columns})) FROM {source}"
        rows: list[list[Any]] = json.loads(self.rows(query, *values)[0][0])
        return rows

    def row(self, query: str, *values: object) -> sqlite3.Row | None:
        """Execute a statement, and return its first row if it has any."""
        return next(iter(self.rows(query, *values)), None)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all statements of the block together, or none if it raises.

        A transaction that is begun inside another becomes part of the outer one.
        """
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._db.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")

    def close(self) -> None:
        self._reader.close()
        self._db.close()

    def _format(self) -> int:
        return int(self.rows("PRAGMA user_version")[0][0])

    def _migrate(self) -> None:
        with self.transaction():
            found = self._format()
            for reached, statements in enumerate(MIGRATIONS[found:], found + 1):
                for statement in statements:
                    self._db.execute(statement)
                self._db.execute(f"PRAGMA user_version = {reached}")
