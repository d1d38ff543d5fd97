"""The operator's webhook, which announces that a run waits for members or has ended."""

import html
import json
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from typing import Literal

import httpx

from potluck.core.errors import InputError, abbreviate
from potluck.core.retry import retry_after
from potluck.network.coordinator.scheduler import RunScheduler
from potluck.network.coordinator.store.runs import StoredRun
from potluck.network.protocol import ENDED_STATES, RELEASE

log = logging.getLogger(__name__)

CHECK_SECONDS = 2.0
GRACE_SECONDS = 30.0
"""How long a run must have waited for a member before that is announced.

A site that approves runs in advance, or that only restarts, is never announced.
"""
LONGEST_PAUSE_SECONDS = 600.0
PROGRESS_SETTING = "webhook"
"""The store's setting that records what has been announced, so that a restart repeats nothing."""

Wait = Literal["awaits_approval", "awaits_code_approval", "awaits_sites"]
_TEXTS = {
    "awaits_approval": "Run {run} waits for approval by {members}. See `potluck site pending`.",
    "awaits_code_approval": (
        "Run {run} waits for an administrator to approve its code. See `potluck approve {run}`."
    ),
    "awaits_sites": "Run {run} cannot go on without {members}. See `potluck status {run}`.",
    "done": "Run {run} is done.",
    "failed": "Run {run} has failed. See `potluck status {run}`.",
    "cancelled": "Run {run} was cancelled.",
}


class WebhookUnavailable(Exception):
    """The webhook's server cannot take a message now. It asked for a pause of `seconds`."""

    def __init__(self, reason: str, seconds: float = 0) -> None:
        super().__init__(reason)
        self.seconds = seconds


def check_webhook_url(url: str) -> None:
    """Refuse a webhook's URL unless it is one of HTTP. No message quotes it, as it is a secret."""
    try:
        parsed = httpx.URL(url)
        is_valid = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not is_valid:
        raise InputError("--webhook should be like https://chat.example.org/hooks/SECRET.")


class Webhook(threading.Thread):
    """The thread that posts announcements to the URL which the operator has set.

    It finds them by reading the store, so a slow or absent receiver never delays a run. An
    announcement holds a run's id and members' names, and nothing from the recipe, data or results.
    """

    def __init__(self, scheduler: RunScheduler, url: str) -> None:
        super().__init__(daemon=True, name="webhook")
        self.is_failing = False
        """Whether the receiver did not take the last announcement."""
        self._scheduler, self._store, self._url = scheduler, scheduler.store, url
        try:
            self._http = httpx.Client(timeout=10, headers={"User-Agent": f"potluck/{RELEASE}"})
        except (OSError, ValueError, ImportError, httpx.InvalidURL):  # which may quote a password
            raise InputError(
                "Cannot set up the webhook. Check HTTPS_PROXY, HTTP_PROXY and SSL_CERT_FILE."
            ) from None
        self._stopped = threading.Event()
        stored = json.loads(self._store.setting(PROGRESS_SETTING) or "{}")
        self._last_entry: int = stored.get("last_entry", self._store.audit.last())
        """The number of the last audit entry that has been checked for the end of a run."""
        self._announced: set[tuple[str, Wait, str]] = set(map(tuple, stored.get("announced", [])))
        """The waits that have been announced and still last, each as its run, kind and member."""
        self._began: dict[tuple[str, Wait, str], float] = {}
        self._save()

    def stop(self) -> None:
        """End the thread. What it has not yet delivered is sent after the next start."""
        self._stopped.set()

    def run(self) -> None:
        pause = CHECK_SECONDS
        with self._http:
            while not self._stopped.wait(pause):
                try:
                    self.announce()
                    pause = CHECK_SECONDS
                except WebhookUnavailable as error:
                    if not self.is_failing:
                        log.warning("The webhook is unavailable: %s. Trying again.", error)
                    self.is_failing = True
                    pause = min(max(2 * pause, error.seconds), LONGEST_PAUSE_SECONDS)
                except sqlite3.OperationalError as error:
                    log.warning("The webhook cannot use the store: %s", error)
                    pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def announce(self) -> None:
        """Post the ends of runs and the waits that have not been announced yet."""
        for entry in self._store.audit.entries(after=self._last_entry):
            state = entry.action.removeprefix("run ")
            run = self._store.runs.get(entry.detail["run"]) if state in ENDED_STATES else None
            if run:
                self._post(run, state, [run.order.submitter, *self._store.runs.stands(run.id)])
            self._last_entry = entry.number
            if run:
                self._save()
        self._announce_waits()
        self._save()

    def _announce_waits(self) -> None:
        now, runs = time.monotonic(), {run.id: run for run in self._store.runs.unfinished()}
        waits = [(run.id, *wait) for run in runs.values() for wait in self._waits(run)]
        self._began = {wait: self._began.get(wait, now) for wait in waits}
        self._announced.intersection_update(waits)
        due: dict[tuple[str, Wait], list[str]] = {}
        for wait in waits:
            if wait not in self._announced and now - self._began[wait] >= GRACE_SECONDS:
                due.setdefault(wait[:2], []).append(wait[2])
        for (run, kind), members in due.items():
            self._post(runs[run], kind, members)
            self._announced.update((run, kind, member) for member in members)
            self._save()

    def _waits(self, run: StoredRun) -> Iterator[tuple[Wait, str]]:
        """Yield each member for whom a run waits, after the kind of that wait."""
        if runner := self._scheduler.runners.get(run.id):
            yield from (("awaits_sites", site) for site in runner.backend.held_up_by)
        if run.state != "waiting":
            return
        for site, approval in self._store.runs.stands(run.id).items():
            if approval.verdict.state == "pending":
                yield "awaits_approval", site
        if run.awaits_code_approval:
            yield "awaits_code_approval", ""  # any administrator will do

    def _post(self, run: StoredRun, event: str, members: list[str]) -> None:
        """Post one announcement. One that the receiver refuses for good is logged and dropped."""
        current = {m.name: m.role for m in self._store.members.all() if not m.revoked}
        if event == "awaits_code_approval":
            members = [name for name, role in current.items() if role == "administrator"]
        else:  # the new holder of a name has no part in its former holder's runs
            named = current.keys() - self._store.former_holders.of_run(run.id).keys()
            members = [name for name in dict.fromkeys(members) if name in named]
        if not members and event in ("awaits_approval", "awaits_sites"):
            return  # they were revoked
        # Chat services read <...> as a link or a mention, so the names are escaped.
        names = html.escape(abbreviate(members), quote=False)
        page = f"{self._store.address.url}/runs/{run.id}"
        text = f"{_TEXTS[event].format(run=run.id, members=names)} {page}"
        body = {"event": event, "run": run.id, "members": members, "url": page, "text": text}
        try:
            with self._http.stream("POST", self._url, json=body) as response:
                status, pause = response.status_code, retry_after(response.headers)
        except httpx.RequestError as error:
            raise WebhookUnavailable(str(error) or type(error).__name__) from None
        if status >= 500 or status in (408, 429):
            raise WebhookUnavailable(f"it answers with HTTP {status}", pause or 0)
        self.is_failing = not response.is_success
        if self.is_failing:
            log.warning("The webhook refused %r of run %s with HTTP %d.", event, run.id, status)

    def _save(self) -> None:
        progress = {"last_entry": self._last_entry, "announced": sorted(self._announced)}
        self._store.save_setting(PROGRESS_SETTING, json.dumps(progress))
