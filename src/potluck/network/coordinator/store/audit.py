"""An append-only log in which each entry's hash covers all entries before it."""

import hashlib
import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from potluck.core.errors import RunError
from potluck.network.coordinator.store.database import Database
from potluck.network.protocol import AuditEntry


class AuditLog:
    """The table of all changes to the store: who made each, and when."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, actor: str, action: str, **detail: Any) -> None:
        """Append an entry.

        Call it in the transaction that makes the change, so that both are stored or neither is.
        """
        last = self._database.row("SELECT number, hash FROM audit ORDER BY number DESC LIMIT 1")
        number, previous_hash = last or (0, "")
        time = datetime.now(UTC).isoformat(timespec="seconds")
        entry_hash = _entry_hash(previous_hash, number + 1, time, actor, action, detail)
        values = number + 1, time, actor, action, json.dumps(detail), entry_hash
        self._database.rows("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?)", *values)

    def last(self) -> int:
        """Return the last entry's number.

        Every change to the store is recorded, so a new number shows that something has changed.
        """
        return int(self._database.rows("SELECT coalesce(max(number), 0) FROM audit")[0][0])

    def entries(self, after: int | None = None) -> list[AuditEntry]:
        """Return all entries, oldest first, or only those that follow the entry number `after`."""
        entries = []
        query = "SELECT * FROM audit WHERE number > ? ORDER BY number"
        for row in self._database.rows(query, -math.inf if after is None else after):
            try:
                entries.append(AuditEntry(**dict(row) | {"detail": json.loads(row["detail"])}))
            except ValueError:
                raise RunError(f"The audit log was altered at entry {row['number']}.") from None
        return entries


def verify_audit_log(entries: Sequence[AuditEntry], known_hash: str | None = None) -> None:
    """Raise if an entry's hash does not match its content and the entries before it.

    `known_hash` is the hash of an entry that the caller noted earlier. If it is given, the log must
    still contain it, which shows that the log was not cut short or rewritten up to that entry.
    """
    previous_hash = ""
    for number, entry in enumerate(entries, 1):
        content = number, entry.time, entry.actor, entry.action, entry.detail
        if entry.hash != _entry_hash(previous_hash, *content):
            raise RunError(f"The audit log was altered at entry {number}.")
        previous_hash = entry.hash
    if known_hash is not None and all(entry.hash != known_hash for entry in entries):
        raise RunError(f"No entry has the hash {known_hash}: the log was cut short or rewritten.")


def _entry_hash(*content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
