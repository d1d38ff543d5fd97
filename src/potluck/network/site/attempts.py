"""Counts a site's unfinished attempts at a run's jobs, even across crashes of its process."""

from pathlib import Path

MAX_UNFINISHED_ATTEMPTS = 3
"""The number of unfinished attempts in a row after which a site says that it is stuck."""


class UnfinishedAttempts:
    """The attempts that a site has begun since it last finished one of a run's jobs.

    The count is the length of a file in the run's folder, so a crash cannot leave it half written.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "attempts"

    def begin(self) -> bool:
        """Count one more attempt, and return whether too many before it were left unfinished."""
        with self._path.open("ab") as file:
            is_stuck = file.tell() >= MAX_UNFINISHED_ATTEMPTS
            if not is_stuck:
                file.write(b".")
        return is_stuck

    def clear(self) -> None:
        """Forget all attempts, because a job is finished or is no longer wanted."""
        self._path.unlink(missing_ok=True)
