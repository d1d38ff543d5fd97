"""Stores a site's replies in a run's current round, so that a repeated job needs no training."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from potluck.core import disk, messages
from potluck.core.messages import Message
from potluck.network import transfer
from potluck.network.protocol import Blob, Job


@dataclass(frozen=True)
class StoredReply:
    """A reply's file, with its digest and size."""

    path: Path
    blob: Blob


class ReplyOutbox:
    """A folder of replies by job id. Beside each is a JSON file, its label, that describes it.

    A job may also save the site's state. Its reply is kept only for as long as that state is.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def find(self, job: Job) -> StoredReply | None:
        """Return the stored reply to a job, if there is one and it is intact."""
        try:
            blob = Blob.model_validate(self._label(job.id)["blob"])
        except (FileNotFoundError, ValueError):
            return None
        # Replies are not synced to disk, so after a power cut one may differ from its label.
        path = self._folder / job.id
        if path.exists() and transfer.describe_file(path) == blob:
            return StoredReply(path, blob)
        return None

    def drop_other_rounds(self, job: Job) -> None:
        """Delete the replies of all rounds but a new job's, which makes room for its download."""
        self._keep_only(lambda label: label["round"] == job.round)

    def make_way(self, job: Job) -> None:
        """Delete the stored replies that a new job makes out of date. Call it before the job runs.

        Only replies from earlier in the same round are kept. If such a reply's job saved the site's
        state, it is kept only if the new job starts from that state.
        """

        def is_valid(label: Any) -> bool:
            earlier = label["round"] == job.round and label["number"] < job.number
            is_job_base = f"{job.round}-{label['number']}" == job.base
            return bool(earlier and (not label["saved"] or is_job_base))

        self._keep_only(is_valid)

    def keep(self, job: Job, reply: Message) -> StoredReply:
        """Store the reply to a job."""
        path = self._folder / job.id
        messages.save(reply, path)
        blob = transfer.describe_file(path)
        label = {"round": job.round, "number": job.number, "saved": reply["note"]["saved"]}
        path.with_suffix(".json").write_text(json.dumps(label | {"blob": blob.model_dump()}))
        return StoredReply(path, blob)

    def _keep_only(self, is_wanted: Callable[[Any], bool]) -> None:
        """Delete every reply whose label is damaged or does not pass `is_wanted`."""
        keep = set()
        for path in self._folder.glob("*.json"):
            with suppress(ValueError):
                if is_wanted(self._label(path.stem)):
                    keep.add(path.stem)
        for path in self._folder.iterdir():
            if path.stem not in keep:
                disk.remove(path)

    def _label(self, job: str) -> Any:
        return json.loads((self._folder / f"{job}.json").read_text())
