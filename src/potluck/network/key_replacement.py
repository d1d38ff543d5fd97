"""Replaces a member's key, in its home folder and at the coordinator."""

from contextlib import closing
from http import HTTPStatus

from filelock import Timeout

from potluck.core import disk
from potluck.core.errors import InputError, abbreviate
from potluck.network.client import RunClient
from potluck.network.connection import RequestRefused
from potluck.network.home import MemberHome
from potluck.network.identity import SigningKey
from potluck.network.key_changes import KeyChange
from potluck.network.protocol import RunStatus

_NEXT_KEY = "member.key.next"
_HISTORY = "key-changes.jsonl"


def replace_key(home: MemberHome) -> bool:
    """Replace the member's key by a new one, and return True.

    If the call is interrupted, the next one finishes the same replacement. If the coordinator was
    restored from a backup and has forgotten the present key, the call only tells it that key again,
    and returns False.
    """
    client = RunClient(home)
    try:
        with closing(client.connection), home.site_lock().acquire(blocking=False):
            if not (home.path / _NEXT_KEY).exists():
                try:
                    statuses = client.statuses()
                except RequestRefused as error:
                    if error.status != HTTPStatus.FORBIDDEN or not _repeat_history(home, client):
                        raise
                    return False
                _require_no_dependent_runs(home, statuses)
            _change_to_next_key(home, client)
    except Timeout:
        raise InputError(f"A site is running from {home.path}. Stop it first.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {home.path}: {error.strerror}.") from error
    return True


def _change_to_next_key(home: MemberHome, client: RunClient) -> None:
    new = SigningKey.create(home.path / _NEXT_KEY)
    change = KeyChange.sign(home.membership.address.identity, home.name, home.key, new)
    try:
        _send(client, change)
    except RequestRefused:
        (home.path / _NEXT_KEY).unlink()
        raise
    disk.append_entry(home.path / _HISTORY, change.model_dump())
    home.adopt_key(home.path / _NEXT_KEY)


def _repeat_history(home: MemberHome, client: RunClient) -> bool:
    """Send the member's earlier key changes again, and return whether there are any."""
    changes = [KeyChange(**entry) for entry in disk.read_entries(home.path / _HISTORY) if entry]
    for change in changes:
        _send(client, change)
    if changes:
        client.statuses()  # which raises if the key was refused for another reason
    return bool(changes)


def _send(client: RunClient, change: KeyChange) -> None:
    try:
        client.connection.ask("POST", "/key-changes", object, change, credential="")
    except RequestRefused as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        reason = "The coordinator's release cannot replace keys. Upgrade it."
        raise RequestRefused(reason, error.status) from None


def _require_no_dependent_runs(home: MemberHome, statuses: list[RunStatus]) -> None:
    """Refuse while the old key has signed a run that can still train, or a secure sum in one."""
    dependent = [
        status.id
        for status in statuses
        if status.state not in ("done", "cancelled")
        and (status.submitter == home.name or (home.path / "runs" / status.id / "secrets").exists())
    ]
    if dependent:
        raise InputError(
            f"These runs depend on your present key: {abbreviate(dependent)}. Wait until they are "
            "done, or have them cancelled with `potluck cancel RUN`."
        )
