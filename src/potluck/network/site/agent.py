"""The site's process: it asks the coordinator for work, and does what its own policy allows."""

import errno
import logging
import shlex
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from potluck.core import disk
from potluck.core.errors import CellError, InputError, PotluckError, RunError
from potluck.core.retry import is_full_disk
from potluck.network import transfer
from potluck.network.connection import CoordinatorUnreachable, RequestRefused
from potluck.network.home import DEFAULT_HOME, MemberHome
from potluck.network.protocol import (
    HEARTBEAT_SECONDS,
    STUCK_PREFIX,
    Assignment,
    Failure,
    Heartbeat,
    HeartbeatPace,
    Job,
    Work,
)
from potluck.network.site import personal_model
from potluck.network.site.approval import AWAITS_OWNER, RunRequest
from potluck.network.site.attempts import UnfinishedAttempts
from potluck.network.site.outbox import ReplyOutbox, StoredReply
from potluck.network.site.policy import SitePolicy, read_policy
from potluck.network.site.policy_sync import PolicySync
from potluck.network.site.reporter import PROVISIONAL_CHECKPOINT, JobReporter
from potluck.network.site.session import RunSession
from potluck.network.site.storage import ENDED_FILE, record_sent, run_folder
from potluck.network.site.versions import WITHDRAWN
from potluck.training.callbacks import StepCancelled
from potluck.training.devices import find_device, keep_memory_between_rounds, release_freed_memory

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5.0
HEARTBEAT_TIMEOUT_SECONDS = 8
"""A heartbeat on a dead connection is given up this soon, so that the next is still in time."""
CANNOT_FINISH = f"{STUCK_PREFIX}finish its job: its process keeps ending, or its transfers fail"

_TOO_LATE, _TRY_AGAIN, _REJECTED = (404, 410), (401, 409), (413, 422)


class SiteAgent:
    """Polls the coordinator for jobs, and runs those that the site's owner has approved."""

    def __init__(self, home: MemberHome, device: str = "auto", threads: int | None = None) -> None:
        home.require_owner()
        find_device(device)
        self._home = home
        self._machine: dict[str, Any] = {"device": device, "threads": threads}
        self._connection = home.connect()
        self._connection.expect_prompt_answers()
        self._policy_sync = PolicySync(home, self._connection)
        self._sessions: dict[str, RunSession] = {}
        self._downloaded: set[Path] = set()
        """The files of the last job. They have been checked, so the next job need not hash them."""
        self._last_logged: dict[str, str] = {}
        self._activity = "idle"
        self._obstacle = ""
        """Why the site cannot get its work done, if it cannot. Heartbeats then say this instead."""
        self._heartbeat_due = threading.Event()
        self._cursor = ""
        self._policy: SitePolicy | None = None
        self._was_disconnected = False
        self._ended = threading.Event()

    def run(self) -> None:
        """Work until interrupted or revoked. Temporary failures are retried."""
        lock = self._home.site_lock()
        try:
            lock.acquire(timeout=3)
        except Timeout:
            raise InputError(f"A site is already running from {self._home.path}.") from None
        keep_memory_between_rounds()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        try:
            self._work()
        finally:
            self._ended.set()
            self._heartbeat_due.set()
            lock.release()

    def _work(self) -> None:
        pause = FIRST_PAUSE_SECONDS
        while True:
            try:
                self._poll()
                self._report_obstacle("")
                pause = FIRST_PAUSE_SECONDS
                continue
            except RequestRefused as error:
                if error.status not in (*_TOO_LATE, *_TRY_AGAIN):
                    raise
                if error.status in _TOO_LATE:
                    self._report_obstacle("")
            except CoordinatorUnreachable as error:
                self._log_once("link", f"{error} Trying again.", logging.WARNING)
                self._cursor = ""  # so that the next request is answered at once
                self._was_disconnected = True
            except OSError as error:
                reason = error.strerror or "is its disk full?"
                self._report_obstacle(f"{STUCK_PREFIX}write: {reason}")
                self._log_once("disk", f"Cannot write: {error}. Trying again.", logging.WARNING)
            time.sleep(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE_SECONDS)

    def _poll(self) -> None:
        """Publish any change of policy, ask the coordinator for work once, and do it."""
        if (policy := read_policy(self._home)) != self._policy:
            self._policy_sync.publish(policy)
            if self._policy is None or self._policy.datasets.keys() - policy.datasets.keys():
                self._policy_sync.withdraw_strays()
            self._policy, self._cursor = policy, ""
        work = self._connection.ask("GET", "/work", Work, params={"cursor": self._cursor})
        self._log_once("link", f"{self._home.name} is connected to {self._connection.address.url}.")
        if self._was_disconnected:
            self._policy_sync.forget()
            self._policy_sync.publish(read_policy(self._home))
            self._policy_sync.withdraw_strays()
            self._was_disconnected = False
        if work.runs is not None:
            self._review_runs(work.runs)
        self._cursor = work.cursor
        if work.job:
            self._run_job(work.job)
            self._activity = "idle"

    def _review_runs(self, assignments: list[Assignment]) -> None:
        """Decide on the runs that ask this site to take part, and clean up after ended runs."""
        for run, verdict in self._policy_sync.review(assignments).items():
            if verdict.state == "pending":
                why = "" if verdict.reason == AWAITS_OWNER else f"{verdict.reason} "
                command = self._owner_command("pending")
                self._log_once(run, f"Run {run} waits for you. {why}See {command}.")
            else:
                self._log_once(run, f"Run {run} is {verdict.state}. {verdict.reason}")
            if verdict.reason == WITHDRAWN:  # so that the withdrawn rows leave memory
                self._close_session(run)
        for assignment in assignments:
            run, folder = assignment.run, run_folder(self._home, assignment.run)
            if assignment.state == "failed":  # it may be resumed, perhaps after a repair here
                self._close_session(run)
            if assignment.state in ("done", "cancelled") and (folder / "order.json").exists():
                self._close_session(run)
                if not (folder / ENDED_FILE).exists():
                    for name in ("inbox", "outbox", "states", "secrets", PROVISIONAL_CHECKPOINT):
                        disk.remove(folder / name)
                    disk.write_text(folder / ENDED_FILE, assignment.state)
                    hint = ""
                    if (folder / personal_model.PERSONAL_MODEL_FILE).exists():
                        hint = f" Your own model: {self._owner_command(f'export {run} DIR')}."
                    self._log_once(run, f"Run {run} is {assignment.state}.{hint}")

    def _run_job(self, job: Job) -> None:
        request, policy = self._policy_sync.request(job.run), read_policy(self._home)
        if (verdict := request.judge(policy)).state != "approved":
            self._policy_sync.tell(job.run, verdict)
            time.sleep(FIRST_PAUSE_SECONDS)
            return
        reporter = JobReporter(self._home, self._connection, job, request.folder)
        attempts = UnfinishedAttempts(request.folder)
        if attempts.begin() and not self._obstacle:
            self._report_obstacle(CANNOT_FINISH)
        try:
            with reporter.following():
                self._reply(job, request, policy, reporter)
        except RequestRefused as error:
            if error.status in _TOO_LATE:
                attempts.clear()
            raise
        attempts.clear()

    def _reply(
        self, job: Job, request: RunRequest, policy: SitePolicy, reporter: JobReporter
    ) -> None:
        """Send a job's reply. It is computed only if the site has not already stored it."""
        outbox = ReplyOutbox(request.folder / "outbox")
        reply = before = outbox.find(job)
        if reply is None:
            outbox.drop_other_rounds(job)
            blobs = self._download_blobs(job, request.folder / "inbox")
            self._activity = "preparing"
            try:
                session = self._session_for(request, policy, job)
                kind = session.step_kind(job)
                # A protocol step, such as unmasking a secure sum, continues an earlier reply. So
                # that reply is kept.
                if kind != "protocol":
                    outbox.make_way(job)
                self._activity = "training" if kind == "train" else "measuring"
                answer = session.answer(job, blobs, reporter)
            except StepCancelled as reason:
                self._log_once(job.run, f"Run {job.run}: {reason}")
                return
            except (Exception, SystemExit) as error:  # a run's own code may call sys.exit
                if is_full_disk(error):
                    self._close_session(job.run)
                    raise OSError(errno.ENOSPC, "its disk is full") from error
                self._fail(job, request, error)
                return
            if kind == "train":  # the weights that an evaluation got are trained on next
                _delete_arguments(job, blobs)
            reply = outbox.keep(job, answer)
            del answer  # it may be as large as the model, and the upload reads the stored copy
            if kind == "train":
                self._log_once(job.run, f"Run {job.run}: trained round {job.round}.")
        # If the policy changed during the job, the owner may have withdrawn, so nothing is sent
        # now. If the owner has not, the coordinator offers the job again and it is judged again.
        if read_policy(self._home) == policy:
            self._send(job, reply, new=before is None)

    def _download_blobs(self, job: Job, inbox: Path) -> dict[str, Path]:
        self._activity = "downloading"
        blobs = {blob.digest: blob for blob in [*job.arguments, job.agreed] if blob}
        inbox.mkdir(exist_ok=True)
        for old in inbox.iterdir():
            if old.name not in blobs:
                old.unlink()
        intact, self._downloaded = self._downloaded, set()
        for digest, blob in blobs.items():
            if inbox / digest in intact and (inbox / digest).exists():
                continue
            if digest in job.enclosed and not (inbox / digest).exists():
                (inbox / digest).write_bytes(bytes.fromhex(job.enclosed[digest]))
            route = f"/jobs/{job.id}/blobs/{digest}"
            transfer.download(self._connection, route, blob, inbox / digest)
        self._downloaded = {inbox / digest for digest in blobs}
        return {digest: inbox / digest for digest in blobs}

    def _session_for(self, request: RunRequest, policy: SitePolicy, job: Job) -> RunSession:
        session = self._sessions.get(job.run)
        if session is None or not session.can_answer(job, policy):
            self._close_session(job.run)
            session = self._sessions[job.run] = RunSession(request, policy, self._machine)
        session.warn_of_newer_data(policy)
        return session

    def _close_session(self, run: str) -> None:
        if session := self._sessions.pop(run, None):
            session.close()
            del session
            release_freed_memory()

    def _send(self, job: Job, reply: StoredReply, new: bool) -> None:
        self._activity = "uploading"
        where = {"run": job.run, "round": job.round, "step": job.step}
        record_sent(self._home, "reply", **where, **reply.blob.model_dump())
        try:
            transfer.upload(self._connection, f"/jobs/{job.id}/reply", reply.blob, reply.path, new)
        except RequestRefused as error:
            if error.status not in _REJECTED:
                raise
            self._log_once(job.run, f"Run {job.run}: {error}", logging.WARNING)
            self._report_failure(job, Failure(reason=f"{error!s:.1000}"))

    def _fail(self, job: Job, request: RunRequest, error: BaseException) -> None:
        """Log a job's whole error at the site, and report the failure to the coordinator.

        The report has the traceback only if the owner lets another member read the dataset's logs.
        """
        self._close_session(job.run)
        trace = "".join(traceback.format_exception(error))
        path = request.folder / "error.log"
        path.write_text(trace, encoding="utf-8", errors="replace")
        self._log_once(job.run, f"Run {job.run} failed here: {error} (see {path})", logging.WARNING)
        registered = read_policy(self._home).datasets.get(request.dataset)  # as it stands now
        readers = registered and registered.public.permissions.logs
        shared = trace[-100_000:].encode(errors="replace").decode() if readers else ""
        self._report_failure(job, Failure(reason=f"{_redacted_reason(error):.1000}", log=shared))

    def _report_failure(self, job: Job, failure: Failure) -> None:
        record_sent(self._home, "failure", run=job.run, round=job.round, **failure.model_dump())
        self._connection.tell("PUT", f"/jobs/{job.id}/failure", failure)

    def _send_heartbeats(self) -> None:
        """Send heartbeats from their own thread, so that a long step does not look like a crash."""
        while not self._ended.is_set():
            self._heartbeat_due.clear()
            began, beat = time.monotonic(), Heartbeat(activity=self._obstacle or self._activity)
            pace: HeartbeatPace | None = None
            try:
                kind: Any = HeartbeatPace | None
                pace = self._connection.ask(
                    "POST", "/heartbeat", kind, beat, timeout=HEARTBEAT_TIMEOUT_SECONDS
                )
            except PotluckError:
                # The main thread handles the error when it meets it. But a long job can outlast a
                # whole restore of the coordinator, which then needs the site's permissions again.
                self._was_disconnected = True
            pause = pace.again if pace else HEARTBEAT_SECONDS
            self._heartbeat_due.wait(began + pause - time.monotonic())

    def _report_obstacle(self, obstacle: str) -> None:
        """Tell the coordinator at once why the site is stuck, or with "" that it no longer is.

        A run with a quorum does not wait for a stuck site. The site keeps trying all the same.
        """
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self._heartbeat_due.set()

    def _owner_command(self, words: str) -> str:
        """Return a `potluck site` command for the owner to paste."""
        path = self._home.path.absolute()
        if path == Path(DEFAULT_HOME).expanduser():
            return f"`potluck site {words}`"
        return f"`potluck site {words} --home {shlex.quote(str(path))}`"

    def _log_once(self, topic: str, message: str, level: int = logging.INFO) -> None:
        """Log a message, unless it repeats the last one on its topic."""
        if self._last_logged.get(topic) != message:
            self._last_logged[topic] = message
            log.log(level, "%s", message.strip())


def _delete_arguments(job: Job, blobs: dict[str, Path]) -> None:
    """Delete a job's downloaded arguments, which makes room for its reply."""
    for blob in job.arguments:
        with suppress(PermissionError):  # Windows keeps a file whose tensors are still in use
            blobs[blob.digest].unlink(missing_ok=True)


def _redacted_reason(error: BaseException) -> str:
    """Return a description of an error that is safe to send to the coordinator.

    An error's message may quote the data or a path. So a message is sent only if it is known to
    quote neither.
    """
    if isinstance(error, CellError) and error.redacted:
        return error.redacted
    if isinstance(error, RunError) and error.__cause__ is None:
        return str(error)
    if isinstance(error, InputError):
        return "It cannot use its data with this recipe. Its owner has the log."
    return f"It met an error ({type(error.__cause__ or error).__name__}). Its owner has the log."
