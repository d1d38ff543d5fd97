"""An administrator's commands, run on the coordinator's own machine or over the network."""

from pathlib import Path
from typing import TypeAlias
from urllib.parse import quote

from potluck.core.errors import InputError
from potluck.network.client import RunClient, match_run_id
from potluck.network.coordinator.deletion import delete_run
from potluck.network.coordinator.store import DATABASE_FILE, CoordinatorStore, store_path
from potluck.network.coordinator.store.members import OPERATOR
from potluck.network.home import MemberHome
from potluck.network.orders import SignedOrder
from potluck.network.protocol import AuditEntry, Invite, Invited, validate_input


class LocalAdmin:
    """Runs an administrator's commands directly on the coordinator's store.

    It asks for no credential: whoever can write to the store has every power anyway.
    """

    def __init__(self, store: CoordinatorStore) -> None:
        self._store = store

    def invite(self, invite: Invite) -> str:
        return self._store.invite(invite, OPERATOR)

    def revoke(self, name: str) -> None:
        self._store.members.revoke(name, OPERATOR)

    def order(self, prefix: str) -> SignedOrder:
        """Return the signed order of the run whose id starts with `prefix`."""
        runs = {run.id: run.signed for run in self._store.runs.all()}
        return runs[match_run_id(prefix, list(runs))]

    def approve_code(self, run: str, digest: str) -> None:
        self._store.runs.approve_code(self.order(run), digest, OPERATOR)

    def audit(self) -> list[AuditEntry]:
        return self._store.audit.entries()

    def delete(self, run: str) -> list[str]:
        """Delete a run and the runs of its folds, and return the ids of all of them."""
        return delete_run(self._store, run, OPERATOR)


class RemoteAdmin:
    """Runs an administrator's commands through the API, as a member with that role."""

    def __init__(self, home: MemberHome) -> None:
        self._runs = RunClient(home)
        self._connection = self._runs.connection

    def invite(self, invite: Invite) -> str:
        return self._connection.ask("POST", "/invitations", Invited, invite).invitation

    def revoke(self, name: str) -> None:
        self._connection.tell("DELETE", f"/members/{quote(validate_input(Invite, name=name).name)}")

    def order(self, prefix: str) -> SignedOrder:
        """Return the signed order of the run whose id starts with `prefix`."""
        return self._connection.ask("GET", f"/runs/{self._runs.find(prefix)}/order", SignedOrder)

    def approve_code(self, run: str, digest: str) -> None:
        self._connection.tell("PUT", f"/runs/{run}/code/{quote(digest, safe='')}")

    def audit(self) -> list[AuditEntry]:
        return self._connection.ask("GET", "/audit", list[AuditEntry])

    def delete(self, run: str) -> list[str]:
        """Delete a run and the runs of its folds, and return the ids of all of them."""
        return self._connection.ask("DELETE", f"/runs/{run}", list[str])


Admin: TypeAlias = LocalAdmin | RemoteAdmin


def open_admin(store: Path | None, home: Path | None) -> Admin:
    """Return the object that runs an administrator's commands, for --store or for --home.

    If neither is given, it uses the default coordinator store if this machine has one, and
    otherwise the default member's home folder.
    """
    if store and home:
        raise InputError("Give --store on the coordinator's machine, or --home elsewhere.")
    no_store = not store and not (store_path(None) / DATABASE_FILE).exists()
    if home or (no_store and MemberHome().joined):
        return RemoteAdmin(MemberHome(home))
    return LocalAdmin(CoordinatorStore(store_path(store)))
