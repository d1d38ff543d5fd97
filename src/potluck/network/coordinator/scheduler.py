"""Starts runs once they are approved, and cleans up after those that have ended."""

import logging
import shutil
import sqlite3
import threading
import time
from collections.abc import Collection, Container

from potluck.core.errors import InputError, abbreviate
from potluck.network.allowlist import ResourceAllowlist
from potluck.network.coordinator import open_files
from potluck.network.coordinator.deletion import apply_retention
from potluck.network.coordinator.jobs import JobQueue
from potluck.network.coordinator.runner import CANNOT_WRITE_LAST_MODEL, RunThread, lacks_last_model
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.members import COORDINATOR
from potluck.network.coordinator.store.runs import StoredRun
from potluck.network.protocol import ENDED_STATES, UNFINISHED_STATES, AuditEntry
from potluck.network.recipes import ReceivedRecipe

log = logging.getLogger(__name__)

STORE_POLL_SECONDS = 0.25
"""How soon a change made by a command on this machine is noticed."""
REST_FACTOR = 50
"""After each look at the store, the scheduler rests this many times as long as the look computed.

A look takes longer the more sites there are, and every site's approval asks for one. The rest lets
one look cover many approvals. It lasts at most `STORE_POLL_SECONDS`.
"""
CLEANUP_SECONDS = 3600
WRITE_FAILURE_SECONDS = 10
"""How long runs are shown as paused after a write to the store has failed.

A site retries its upload sooner than this, so runs stay shown as paused while writes keep failing.
"""


class RunScheduler(threading.Thread):
    """The thread that moves runs through their states.

    It also holds what the API's routes share, such as the store and the job queue.
    """

    def __init__(
        self, store: CoordinatorStore, allowlist: ResourceAllowlist, max_runs: int, keep_days: float
    ) -> None:
        super().__init__(daemon=True, name="scheduler")
        self.store = store
        self.allowlist = allowlist
        self.jobs = JobQueue()
        self.runners: dict[str, RunThread] = {}
        """The thread of each run that is in progress, by id."""
        self.obstacles: dict[str, str] = {}
        """For each run that the coordinator itself keeps waiting, the reason, by the run's id."""
        self.file_limit: int | None = None
        """The process's limit of open files, until a warning has said that it is too low."""
        self._max_runs = max_runs
        self._last_announced = store.audit.last()
        """The number of the last audit entry of which the sites have been told."""
        self._failing_until = 0.0
        self._keep_seconds = keep_days * 86400
        self._wake_event = threading.Event()
        self._received: dict[str, ReceivedRecipe] = {}
        self._finalized: set[str] = set()
        """The cancelled runs that this process has checked for a missing last model."""

    def wake(self) -> None:
        """Make the scheduler look at the store now."""
        self._wake_event.set()

    def note_failed_write(self) -> None:
        """Record that something a member sent could not be written to the store."""
        self._failing_until = time.monotonic() + WRITE_FAILURE_SECONDS

    @property
    def has_recent_write_failure(self) -> bool:
        """Whether something a member sent could not be written to the store a moment ago."""
        return time.monotonic() < self._failing_until

    def is_writing(self, run: StoredRun) -> bool:
        """Return whether the run's folder is still going to change."""
        if self._awaits_finalizing(run) and lacks_last_model(self.store.run_folder(run.id)):
            return True
        return run.id in self.runners

    def stop(self) -> None:
        """Stop every run in a state from which it can resume, and wait for that."""
        self.jobs.closed = True
        self.wake()
        self.join()
        self.jobs.announce_change()
        for runner in self.runners.values():
            runner.join()

    def run(self) -> None:
        last_cleanup = 0.0
        self._check_file_limit()
        while not self.jobs.closed:
            self._wake_event.clear()
            began = time.thread_time()
            try:
                self._announce_changes()
                alive = {run: runner for run, runner in self.runners.items() if runner.is_alive()}
                has_ended = len(alive) < len(self.runners)
                alive |= self._finalize_cancelled(alive)
                if has_ended or time.time() - last_cleanup > CLEANUP_SECONDS:
                    last_cleanup = time.time()
                    # Clean up before the runs show as ended, so that nobody downloads a file that
                    # is about to be deleted.
                    self._clean_up(alive)
                self.runners = alive
                self._advance()
            except (OSError, sqlite3.OperationalError) as error:
                log.warning("The store cannot be written: %s", error)
                self.note_failed_write()
                time.sleep(5)
            rest = min(REST_FACTOR * (time.thread_time() - began), STORE_POLL_SECONDS)
            time.sleep(rest)
            self._wake_event.wait(STORE_POLL_SECONDS - rest)

    def _announce_changes(self) -> None:
        """Tell the running runs of any new audit entries, and wake the sites that those concern."""
        if not (entries := self.store.audit.entries(after=self._last_announced)):
            return
        concerned = [self._sites_concerned(entry) for entry in entries]
        known = [sites for sites in concerned if sites is not None]
        self.jobs.announce_change(set().union(*known) if len(known) == len(entries) else None)
        self._last_announced = entries[-1].number
        if any(entry.action == "enrol" for entry in entries):
            self._check_file_limit()

    def _check_file_limit(self) -> None:
        """Warn once if the federation has more sites than the limit of open files allows."""
        if self.file_limit is None:
            return
        sites, most = self.store.members.count_owners(), open_files.most_sites(self.file_limit)
        if sites > most:
            log.warning(
                "The coordinator may open %d files, which is enough for %d sites. It has %d. %s",
                *(self.file_limit, most, sites, open_files.HOW_TO_RAISE),
            )
            self.file_limit = None

    def _sites_concerned(self, entry: AuditEntry) -> Collection[str] | None:
        """Return the sites that must learn of an audit entry's change, or None if all must."""
        match entry.action:
            case "invite" | "download" | "approve code" | "sign in to dashboard":
                return []
            case "enrol" | "verdict" | "publish dataset" | "withdraw dataset":
                return [entry.actor]
            case "revoke":
                return [entry.detail["name"]]
            case "submit" | "ask sites":
                return list(entry.detail["sites"])
            case action if action.removeprefix("run ") in (*UNFINISHED_STATES, *ENDED_STATES):
                return self.store.runs.stands(entry.detail["run"])
        return None

    def _advance(self) -> None:
        """Move each unfinished run to its next state, if it is ready.

        An error in one run fails only that run, and does not delay the others.
        """
        runs, revoked = self.store.runs, self.store.members.revoked()
        unfinished = runs.unfinished()
        self._received = {r.id: self._received[r.id] for r in unfinished if r.id in self._received}
        for run in unfinished:
            try:
                self._advance_one(run, revoked)
            except sqlite3.OperationalError:
                raise
            except Exception as error:
                runs.move(run.id, "failed", COORDINATOR, UNFINISHED_STATES, str(error))

    def _advance_one(self, run: StoredRun, revoked: set[str]) -> None:
        runs = self.store.runs
        if run.order.submitter in revoked:
            runs.move(
                run.id, "cancelled", COORDINATOR, UNFINISHED_STATES, "Its submitter was revoked."
            )
        elif run.id in self.runners:
            pass
        elif run.state == "waiting":
            if self._is_ready(run, revoked):
                runs.move(run.id, "queued", COORDINATOR, ("waiting",))
                self.wake()
        elif run.state == "queued" and not self._is_ready(run, revoked):
            runs.move(run.id, "waiting", COORDINATOR, ("queued",))
        elif len(self.runners) < self._max_runs:
            # A run is stored as "running" already if the coordinator stopped while it trained.
            was_running = run.state == "running"
            if was_running or runs.move(run.id, "running", COORDINATOR, ("queued",)):
                self._start(run)
                log.info("Run %s is running.", run.id)
                self.wake()

    def _start(self, run: StoredRun) -> RunThread:
        runner = RunThread(self.store, self.jobs, run, self.allowlist)
        self.runners = self.runners | {run.id: runner}
        runner.start()
        return runner

    def _finalize_cancelled(self, running: Collection[str]) -> dict[str, RunThread]:
        """Start a thread to write the last model of each cancelled run that lacks it.

        A crash can leave that model unwritten. A cancelled run is never resumed, so nothing else
        would write it.
        """
        started = {}
        for name in set(self.store.runs.cancelled()).difference(self._finalized, running):
            if lacks_last_model(self.store.run_folder(name)) and (run := self.store.runs.get(name)):
                try:
                    started[name] = self._start(run)
                except InputError as error:
                    log.warning(CANNOT_WRITE_LAST_MODEL, name, error)
            self._finalized.add(name)
        return started

    def _awaits_finalizing(self, run: StoredRun) -> bool:
        return run.state == "cancelled" and run.id not in self._finalized

    def _is_ready(self, run: StoredRun, revoked: set[str]) -> bool:
        """Return whether a run has the approvals that it needs, and no other reason to wait."""
        if run.id not in self._received:
            self._received[run.id] = ReceivedRecipe(run.signed)
            self.obstacles.pop(run.id, None)
            try:
                self._received[run.id].check_machine(self.allowlist)
            except InputError as error:
                self.obstacles[run.id] = f"At the coordinator: {error}"
        settings = self._received[run.id].preview.federation
        approvals = self.store.runs.stands(run.id)
        verdicts = {site: s.verdict.state for site, s in approvals.items() if site not in revoked}
        needed = settings.quorum or len(approvals)
        if len(verdicts) < needed and not run.order.open:
            gone = abbreviate([site for site in approvals if site in revoked])
            raise InputError(f"Too few of its sites are left. Revoked: {gone}.")
        if run.awaits_code_approval or run.id in self.obstacles:
            return False
        undecided = [s for s, v in verdicts.items() if v == "pending" and self.jobs.is_available(s)]
        enough = list(verdicts.values()).count("approved") >= needed
        return enough and settings.is_over(len(undecided), time.time() - run.submitted)

    def _clean_up(self, running: Container[str]) -> None:
        """Delete the working files of ended runs, and their checkpoints once those are old.

        A failed run keeps the files that are needed to resume it. Models and metrics are
        deleted only when a retention period has been set, and has passed.
        """
        apply_retention(self.store, running)
        for run in self.store.runs.all():
            if run.ended is None or run.id in running or self._awaits_finalizing(run):
                continue
            folder = self.store.run_folder(run.id)
            shutil.rmtree(folder / "transfers", ignore_errors=True)
            if run.state == "failed":
                continue
            shutil.rmtree(folder / "journal", ignore_errors=True)
            if time.time() - run.ended >= self._keep_seconds:
                shutil.rmtree(folder / "out" / "checkpoints", ignore_errors=True)
