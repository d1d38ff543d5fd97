"""The files that a site keeps: a folder for each run, and the log of all that it has sent."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from potluck.core import disk
from potluck.network.home import MemberHome

ENDED_FILE = "ended"
"""The file in a run's folder that shows that the run has ended. It holds "done" or "cancelled".

The first release left it empty.
"""
REOPENED_FILE = "reopened"
"""The file in a run's folder that shows that the run was done, and is being repeated."""


def run_folder(home: MemberHome, run: str) -> Path:
    """Return the folder in which a site keeps all that belongs to one run."""
    return home.path / "runs" / run


def record_sent(home: MemberHome, what: str, **detail: Any) -> None:
    """Append an entry to `sent.jsonl`.

    Call it before sending, so that nothing leaves the site unrecorded.
    """
    time = datetime.now(UTC).isoformat(timespec="seconds")
    disk.append_entry(home.path / "sent.jsonl", {"time": time, "what": what, **detail})


def read_sent(home: MemberHome) -> list[dict[str, Any]]:
    """Return the entries of `sent.jsonl`, oldest first."""
    cut_short = {"time": "", "what": "an entry cut short, before anything was sent"}
    return [entry or cut_short for entry in disk.read_entries(home.path / "sent.jsonl")]
