"""Checkpoints, which save each round either completely or not at all.

A round's state and metrics are written first. One line appended to a journal then commits them.
Anything that no complete line of the journal covers is dropped when the folder is next opened.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from potluck.core import disk, messages
from potluck.core.strategy import State
from potluck.engine.rounds.journal import JOURNAL, BestRound, RoundRecord, damaged, read_journal
from potluck.engine.sites.evaluation import Scores
from potluck.engine.sites.states import SiteStates

BEHIND_BYTES = 256 * 2**20
"""The largest state that is copied, so that it can be written while the next round runs."""


class Checkpoints:
    """A run's committed rounds: their records, and the states of the last and the best."""

    def __init__(self, folder: Path, metrics: Path) -> None:
        self.folder = folder
        self.records: list[RoundRecord] = []
        self.state_versions: dict[str, str] = {}
        """The version of each site's committed state."""
        self._journal = folder / JOURNAL
        self._metrics = metrics
        self._writer: ThreadPoolExecutor | None = None
        self._writing: Future[None] | None = None
        self._states: SiteStates | None = None
        folder.mkdir(parents=True, exist_ok=True)
        self.recover()

    @property
    def rounds_done(self) -> int:
        return self.records[-1]["round"] if self.records else 0

    @property
    def has_converged(self) -> bool:
        return bool(self.records) and self.records[-1].get("converged", False)

    @property
    def has_stopped_early(self) -> bool:
        return bool(self.records) and self.records[-1].get("stopped_early", False)

    @property
    def best(self) -> BestRound | None:
        return self.records[-1]["best"] if self.records else None

    def recover(self) -> None:
        """Reload the committed rounds, and cut any later lines from the journal and metrics."""
        lines, journal_bytes = read_journal(self._journal)
        self.records, self.state_versions = [], {}
        for line in lines:
            self._remember(line["record"])
        for path, length in (
            (self._journal, journal_bytes),
            (self._metrics, lines[-1]["metrics_bytes"] if lines else 0),
        ):
            path.touch()
            if path.stat().st_size > length:
                os.truncate(path, length)

    @contextmanager
    def writing_behind(self, states: SiteStates) -> Iterator[None]:
        """Let a simulation write its commits in the background, so a crash may lose the last one.

        A commit in which sites saved new states is still written at once, because those sites will
        then delete their older states.
        """
        self._states = states
        try:
            with self.syncing_behind():
                yield
        finally:
            self._states = None

    @contextmanager
    def syncing_behind(self) -> Iterator[None]:
        """Let `commit` return once it has written the state, and wait for the disk in a thread.

        The caller must `wait` before it tells any site that the round is committed.
        """
        with ThreadPoolExecutor(1) as self._writer:
            try:
                yield
            finally:
                writing, self._writer, self._writing = self._writing, None, None
                if writing:
                    writing.result()

    def commit(
        self,
        record: RoundRecord,
        state: State,
        scores: Mapping[str, Scores],
        metrics: Iterable[Mapping[str, Any]],
    ) -> None:
        """Save a round's state, scores and metrics, and then append its record."""
        self.wait()
        values = vars(state)
        if self._states and record["stamps"]:
            self._states.sync(record["stamps"])
            self._seal(self._draft(record, values, scores), record, metrics)
        elif self._states and messages.size(values) <= BEHIND_BYTES:
            copy = messages.copy(values)
            self.after_commit(
                lambda: self._seal(self._draft(record, copy, scores), record, metrics)
            )
        else:  # the draft is written now, because the next round may change the state in place
            draft = self._draft(record, values, scores)
            self.after_commit(lambda: self._seal(draft, record, metrics))
        self._remember(record)

    def after_commit(self, action: Callable[[], None]) -> None:
        """Call `action` once the last commit is on disk. That may be later, in another thread."""
        earlier = self._writing

        def act() -> None:
            if earlier:
                earlier.result()
            action()

        if self._writer:
            self._writing = self._writer.submit(act)
        else:
            act()

    def wait(self) -> None:
        """Wait until the last commit is on disk, or raise the error that has stopped it."""
        if self._writing:
            self._writing.result()

    def _draft(
        self, record: RoundRecord, values: Mapping[str, Any], scores: Mapping[str, Scores]
    ) -> ExitStack:
        """Write a round's file under another name. Closing the result syncs and renames it."""
        with ExitStack() as stack:
            draft = stack.enter_context(disk.replacing(self._path(record["round"])))
            messages.save({"state": values, "scores": scores}, draft)
            disk.match_folder_mode(draft)
            return stack.pop_all()

    def _seal(
        self, draft: ExitStack, record: RoundRecord, metrics: Iterable[Mapping[str, Any]]
    ) -> None:
        """Put a round's file in place, commit the round, and delete the files that it outdates."""
        draft.close()
        metrics_bytes = disk.append(self._metrics, _json_lines(metrics))
        disk.append(
            self._journal, _json_lines([{"record": record, "metrics_bytes": metrics_bytes}])
        )
        needed = {self._path(kept["round"]) for kept in (record, record["best"]) if kept}
        for path in set(self.folder.glob("round-*.safetensors")) - needed:
            path.unlink()

    def load(self, round: int) -> tuple[State, dict[str, Scores]]:
        """Return the last or the best round's state, and its scores if it was evaluated."""
        self.wait()
        try:
            saved = messages.load(self._path(round))
            return State(**saved["state"]), saved["scores"]
        except (OSError, messages.DamagedMessage, LookupError, TypeError) as error:
            raise damaged(self._path(round)) from error

    def _remember(self, record: RoundRecord) -> None:
        self.records.append(record)
        self.state_versions |= record["stamps"]

    def _path(self, round: int) -> Path:
        return self.folder / f"round-{round}.safetensors"


def _json_lines(records: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()
