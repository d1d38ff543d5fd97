"""The store's record of who belongs to the federation: invitations, members and their keys."""

import hashlib
import re
import secrets
import sqlite3
import time
from collections.abc import Callable

from potluck.core.errors import InputError, suggest
from potluck.network.coordinator.store.audit import AuditLog
from potluck.network.coordinator.store.database import Database
from potluck.network.identity import key_fingerprint
from potluck.network.key_changes import KeyChange
from potluck.network.protocol import Invite, Member

OPERATOR = "(operator)"
"""The actor, in the audit log, of a command run on the coordinator's own machine."""
COORDINATOR = "(coordinator)"
"""The actor, in the audit log, of what the coordinator does by itself."""


class MemberTable:
    """The federation's members, and the invitations to join it."""

    def __init__(
        self, database: Database, audit: AuditLog, on_new_holder: Callable[[str], None]
    ) -> None:
        """`on_new_holder` is called with a revoked member's name when somebody joins under it."""
        self._on_new_holder = on_new_holder
        self._database = database
        self._audit = audit

    def all(self) -> list[Member]:
        return [Member(**row) for row in self._database.rows("SELECT * FROM members ORDER BY name")]

    def revoked(self) -> set[str]:
        """Return the names of the revoked members."""
        return {row[0] for row in self._database.rows("SELECT name FROM members WHERE revoked")}

    def count_owners(self) -> int:
        """Return the number of owners who are not revoked, which is the number of sites."""
        query = "SELECT count(*) FROM members WHERE role = 'owner' AND NOT revoked"
        return int(self._database.rows(query)[0][0])

    def named(self, name: str) -> list[Member]:
        """Return a list of the member with this name, which is empty if there is none."""
        rows = self._database.rows("SELECT * FROM members WHERE name = ?", name)
        return [Member(**row) for row in rows]

    def with_key(self, key: str) -> Member | None:
        row = self._database.row("SELECT * FROM members WHERE key = ?", key)
        return Member(**row) if row else None

    def invite(self, invite: Invite, actor: str) -> str:
        """Make an invitation, and return its secret.

        Only the secret's hash is kept. The invitation replaces any unused one for that name.
        """
        if invite.name in (OPERATOR, COORDINATOR):
            raise InputError(f"{invite.name} cannot be a member's name.")
        secret = secrets.token_urlsafe(24)
        with self._database.transaction():
            if self._database.row(
                "SELECT 1 FROM members WHERE name = ? AND NOT revoked", invite.name
            ):
                raise InputError(
                    f"{invite.name} is a member. It can replace its own key with `potluck "
                    "replace-key`. If the key is lost, revoke it first."
                )
            self._database.rows("DELETE FROM invitations WHERE name = ?", invite.name)
            values = (
                hash_secret(secret),
                invite.name,
                invite.role,
                time.time() + 3600 * invite.hours,
            )
            self._database.rows("INSERT INTO invitations VALUES (?, ?, ?, ?, NULL)", *values)
            self._audit.record(actor, "invite", **invite.model_dump())
        return secret

    def invitation(self, secret: str) -> sqlite3.Row:
        """Return the invitation with this secret, unless it was withdrawn or has expired unused."""
        row = self._database.row("SELECT * FROM invitations WHERE hash = ?", hash_secret(secret))
        if row is None:
            raise InputError("The invitation was withdrawn or replaced. Ask for a new one.")
        if row["used_by"] is None and row["expires"] < time.time():
            raise InputError("The invitation has expired. Ask for a new one.")
        return row

    def enrol(self, secret: str, key: str) -> Member:
        """Enrol the holder of the public `key` under the name and role in an invitation.

        `secret` identifies the invitation. Repeating the call with the same key returns the same
        member, because the first answer may have been lost.
        """
        if not re.fullmatch(r"[A-Za-z0-9_-]{43}", key):
            raise InputError("A key is an Ed25519 public key in URL-safe base64.")
        with self._database.transaction():
            invitation = self.invitation(secret)
            member = Member(name=invitation["name"], role=invitation["role"], key=key)
            if invitation["used_by"] == key:
                return member
            if invitation["used_by"] is not None:
                raise InputError("The invitation has already been used. Ask for a new one.")
            if holder := self.with_key(key):
                raise InputError(
                    f"This folder's key is or was {holder.name}'s. Give another --home."
                )
            self._database.rows(
                "UPDATE invitations SET used_by = ? WHERE hash = ?", key, invitation["hash"]
            )
            was_held = self._database.row("SELECT 1 FROM members WHERE name = ?", member.name)
            self._database.rows(
                "INSERT OR REPLACE INTO members VALUES (?, ?, ?, 0)", member.name, member.role, key
            )
            self._audit.record(member.name, "enrol", role=member.role, key=key_fingerprint(key))
            if was_held:
                self._on_new_holder(member.name)
        return member

    def replace_key(self, change: KeyChange) -> None:
        """Give a member the new key in a change whose signatures the caller has checked.

        Repeating a change does nothing, because the first answer may have been lost.
        """
        with self._database.transaction():
            if any(made.new == change.new for made in self.key_changes(change.name)):
                return
            member = self.with_key(change.old)
            if member is None or member.name != change.name:
                raise InputError(f"This key is not {change.name}'s. Ask for an invitation.")
            if member.revoked:
                raise InputError(f"{member.name} was revoked.")
            was_replaced = self._database.row("SELECT 1 FROM key_changes WHERE old = ?", change.new)
            if was_replaced or self.with_key(change.new):
                raise InputError("The new key is or was a member's. Make another.")
            self._database.rows("UPDATE members SET key = ? WHERE key = ?", change.new, change.old)
            values = change.old, change.name, change.model_dump_json()
            self._database.rows("INSERT OR REPLACE INTO key_changes VALUES (?, ?, ?)", *values)
            old, new = key_fingerprint(change.old), key_fingerprint(change.new)
            self._audit.record(member.name, "replace key", old=old, new=new)

    def key_changes(self, name: str) -> list[KeyChange]:
        """Return the replacements of keys that were made under a name, oldest first."""
        query = "SELECT change FROM key_changes WHERE name = ? ORDER BY rowid"
        return [KeyChange.model_validate_json(row[0]) for row in self._database.rows(query, name)]

    def revoke(self, name: str, actor: str) -> None:
        """End a member's access, and withdraw any invitation for that name."""
        with self._database.transaction():
            query = "SELECT name FROM members UNION SELECT name FROM invitations"
            known = [row[0] for row in self._database.rows(query)]
            if name not in known:
                raise InputError(f"Nobody is called {name!r}. {suggest(name, known)}")
            self._database.rows("DELETE FROM invitations WHERE name = ?", name)
            self._database.rows("UPDATE members SET revoked = 1 WHERE name = ?", name)
            self._audit.record(actor, "revoke", name=name)


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
