"""All that a coordinator keeps, in one folder."""

import os
from pathlib import Path

from potluck.core.errors import InputError
from potluck.network.coordinator.audit import Audit
from potluck.network.coordinator.certificates import Authority
from potluck.network.coordinator.database import Database, damaged
from potluck.network.coordinator.datasets import Datasets
from potluck.network.coordinator.members import Members
from potluck.network.coordinator.passes import Passes
from potluck.network.coordinator.runs import StoredRuns
from potluck.network.identity import Address, Invitation, make_private
from potluck.network.protocol import Invite, Link

DEFAULT_STORE = "~/.potluck/coordinator"
DATABASE = "store.sqlite"


def store_path(given: Path | None) -> Path:
    return (given or Path(os.environ.get("POTLUCK_STORE", DEFAULT_STORE))).expanduser().absolute()


class Store:
    def __init__(self, path: Path, create: bool = False) -> None:
        if not (path / DATABASE).exists():
            if not create:
                raise InputError(
                    f"No coordinator is in {path}. Run `potluck serve`, or give --store."
                )
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise InputError(f"{path} exists and holds no coordinator. Give another --store.")
        elif (path / "ca.key").exists() and not (path / DATABASE).stat().st_size:
            raise damaged(path / DATABASE)  # SQLite would take it for a new one
        self.path = path
        try:
            make_private(path)
            self.database = Database(path / DATABASE)
            if self.setting("url") and not (path / "ca.key").exists():
                raise InputError(f"{path / 'ca.key'} is missing. Restore it from a backup.")
            with self.database.transaction():  # so that two first commands make one CA
                self.authority = Authority(path)
        except OSError as error:
            raise InputError(f"Cannot use {path}: {error.strerror}.") from error
        self.audit = Audit(self.database)
        self.members = Members(self.database, self.audit)
        self.passes = Passes(self.database)
        self.datasets = Datasets(self.database, self.audit)
        self.runs = StoredRuns(self.database, self.audit)

    @property
    def address(self) -> Address:
        if (url := self.setting("url")) is None:
            raise InputError("The coordinator has no address yet. Start `potluck serve` first.")
        return Address(url, self.authority.certificate)

    def invite(self, invite: Invite, actor: str) -> str:
        return Invitation(self.address, self.members.invite(invite, actor)).text()

    def link(self, key: str) -> Link:
        certificate = self.setting("certificate") or None
        return Link(secret=self.passes.issue_link(key), certificate=certificate)

    def run_folder(self, run: str) -> Path:
        return self.path / "runs" / run

    def setting(self, key: str) -> str | None:
        row = self.database.row("SELECT value FROM settings WHERE key = ?", key)
        return row[0] if row else None

    def remember(self, key: str, value: str) -> None:
        if self.setting(key) != value:
            self.database.rows("INSERT OR REPLACE INTO settings VALUES (?, ?)", key, value)
