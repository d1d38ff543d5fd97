"""The coordinator's store: a folder with its database, certificate authority and runs' files."""

import os
from pathlib import Path

from potluck.core.errors import InputError
from potluck.network.coordinator.store.audit import AuditLog
from potluck.network.coordinator.store.certificates import CertificateAuthority
from potluck.network.coordinator.store.database import Database, damaged_store_error
from potluck.network.coordinator.store.datasets import DatasetTable
from potluck.network.coordinator.store.former_holders import FormerHolders
from potluck.network.coordinator.store.members import MemberTable
from potluck.network.coordinator.store.runs import RunTable
from potluck.network.coordinator.store.sessions import BrowserSessions
from potluck.network.identity import CoordinatorAddress, Invitation, make_private_folder
from potluck.network.protocol import Invite, Link

DEFAULT_STORE = "~/.potluck/coordinator"
DATABASE_FILE = "store.sqlite"


def store_path(given: Path | None) -> Path:
    """Return the store's folder: the one given, POTLUCK_STORE, or the default."""
    return (given or Path(os.environ.get("POTLUCK_STORE", DEFAULT_STORE))).expanduser().absolute()


class CoordinatorStore:
    """An open store, with an attribute for each of its tables."""

    def __init__(self, path: Path, create: bool = False) -> None:
        if not (path / DATABASE_FILE).exists():
            if not create:
                raise InputError(
                    f"No coordinator is in {path}. Run `potluck serve`, or give --store."
                )
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise InputError(f"{path} exists and holds no coordinator. Give another --store.")
        elif (path / "ca.key").exists() and not (path / DATABASE_FILE).stat().st_size:
            raise damaged_store_error(path / DATABASE_FILE)  # SQLite would take it for a new one
        self.path = path
        try:
            make_private_folder(path)
            self.database = Database(path / DATABASE_FILE)
            if self.setting("url") and not (path / "ca.key").exists():
                raise InputError(f"{path / 'ca.key'} is missing. Restore it from a backup.")
            # The lock keeps two commands that open a new store from each making an authority.
            with self.database.transaction():
                self.authority = CertificateAuthority(path)
        except OSError as error:
            raise InputError(f"Cannot use {path}: {error.strerror}.") from error
        self.audit = AuditLog(self.database)
        self.sessions = BrowserSessions(self.database)
        self.datasets = DatasetTable(self.database, self.audit)
        self.runs = RunTable(self.database, self.audit)
        self.former_holders = FormerHolders(self.database, self.datasets, self.runs)
        self.members = MemberTable(self.database, self.audit, self.former_holders.detach)

    @property
    def address(self) -> CoordinatorAddress:
        """The coordinator's public URL and identity."""
        if (url := self.setting("url")) is None:
            raise InputError("The coordinator has no address yet. Start `potluck serve` first.")
        return CoordinatorAddress(url, self.authority.certificate)

    def invite(self, invite: Invite, actor: str) -> str:
        """Make an invitation, and return the text to send to the new member."""
        return Invitation(self.address, self.members.invite(invite, actor)).text()

    def link(self, key: str) -> Link:
        """Make a dashboard sign-in link for the member with this key."""
        certificate = self.setting("certificate") or None
        return Link(secret=self.sessions.issue_link(key), certificate=certificate)

    def run_folder(self, run: str) -> Path:
        return self.path / "runs" / run

    def setting(self, key: str) -> str | None:
        """Return a stored setting, such as "url", or None if it is not set."""
        row = self.database.row("SELECT value FROM settings WHERE key = ?", key)
        return row[0] if row else None

    def save_setting(self, key: str, value: str) -> None:
        if self.setting(key) != value:
            self.database.rows("INSERT OR REPLACE INTO settings VALUES (?, ?)", key, value)
