"""The journal in which the coordinator records a masked sum before it unmasks it.

After a crash the round runs again, perhaps with other sites. Two sums over different sets of sites
would give away their difference. So the call is not repeated, and the sum that the journal recorded
is unmasked again.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from potluck.core import disk, messages
from potluck.core.errors import RunError
from potluck.core.transport import Backend, Call


class SecureSumJournal:
    """A folder with one entry for each secure call of the current round."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, call: Call) -> dict[str, Any]:
        """Return the call's entry, or {} if it has none or was made with other arguments."""
        entry = _load(path) if (path := self._path(call)).exists() else {}
        return entry if entry and entry["sent"] == message_digest(call.send) else {}

    def write(self, call: Call, entry: dict[str, Any]) -> None:
        """Save the call's entry, and delete those of other rounds."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if "sent" not in entry:
            entry["sent"] = message_digest(call.send)
        with disk.replacing(self._path(call)) as draft:
            messages.save(entry, draft)
        for old in self._folder.glob("[0-9]*"):
            if not old.name.startswith(f"{call.round}-"):
                old.unlink()

    def agreeing_sites(self) -> list[str]:
        """Return the run's sites if their set-up statistics have been unmasked, or else [].

        Once they have, the set-up may not run again with another set of sites.
        """
        paths = [*self._folder.glob("0-*-task.*"), *self._folder.glob("0-*-checks.*")]
        path = min(paths, default=None)
        return list(_load(path)["sites"]) if path else []

    def _path(self, call: Call) -> Path:
        return self._folder / f"{call.state_version}-{call.step}.safetensors"


@runtime_checkable
class _JournaledBackend(Protocol):
    """A back end that keeps a journal, because its sites may come and go between restarts.

    A simulation needs none, because its sites never change.
    """

    journal: SecureSumJournal


def journal_of(backend: Backend) -> SecureSumJournal | None:
    """Return the journal of a back end that keeps one."""
    return backend.journal if isinstance(backend, _JournaledBackend) else None


def _load(path: Path) -> dict[str, Any]:
    try:
        return dict(messages.copy(messages.load(path)))
    except messages.DamagedMessage as error:
        raise RunError(
            f"{path} is damaged. Remove it and resume: its round then needs the same sites."
        ) from error


def message_digest(message: messages.Message) -> str:
    """Return the SHA-256 of a message's structure and tensors."""
    outline, tensors = messages.pack(message)
    digest = hashlib.sha256(json.dumps(outline).encode())
    for tensor in tensors:
        digest.update(messages.tensor_bytes(tensor))
    return digest.hexdigest()
