"""The queue through which runs hand jobs to sites and get their replies.

The queue is kept only in memory, because a round that a crash interrupts is run again.
"""

import asyncio
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from potluck.network.coordinator.progress import EpochTracker
from potluck.network.coordinator.validation import ValidatedReply
from potluck.network.protocol import (
    HEARTBEAT_SECONDS,
    LONGEST_HEARTBEAT_SECONDS,
    OFFLINE_SECONDS,
    STUCK_PREFIX,
    Job,
)

HEARTBEATS_PER_SECOND = 100
"""The rate of all sites' heartbeats above which the coordinator asks for longer pauses."""
WAKING_SHARE = 1 / 8
"""The share of a run's open jobs that must be answered before its thread is woken."""


@dataclass
class JobSlot:
    """One site's job, together with the site's reply or the reason why the job failed."""

    job: Job
    blobs: Mapping[str, Path]
    """The files that the site may download for the job, by digest."""
    folder: Path
    """The folder into which the site's reply is uploaded."""
    max_bytes: int
    """The size of the largest reply that is accepted."""
    inspect: Callable[[Path], ValidatedReply]
    epoch: EpochTracker | None = None
    """The progress tracker that all jobs of a call share, if the call trains until a goal."""
    reply: ValidatedReply | None = None
    refusal: str | None = None
    """Why the site's last reply was refused. The site may send another."""
    failure: str | None = None
    """Why the job has failed for good."""
    upload: object = None
    """The HTTP request that may write the reply's file. A newer request replaces a stalled one."""
    upload_lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while the reply's file is written to, and while a newer request takes the file over."""

    @property
    def is_open(self) -> bool:
        """Whether the job still waits for a reply."""
        return self.reply is None and self.failure is None


class JobQueue:
    """The open jobs of all runs, by site, and when each site was last heard from."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        """The lock that guards all `JobSlot`s. It is notified when runs should recheck theirs."""
        self._slots: dict[str, dict[str, JobSlot]] = {}
        self._started = time.monotonic()
        self._last_seen: dict[str, float] = {}
        self._activity: dict[str, str] = {}
        self._wakers: dict[str, set[Callable[[], object]]] = {}
        self._common_cursor = secrets.token_hex(8)
        self._changes = Counter[str]()
        """For each site, the number of changes that were announced to it in particular."""
        self._unanswered = Counter[str]()
        """For each run, the number of its jobs on offer that have no reply or failure yet."""
        self._unreported = Counter[str]()
        """For each run, the number of outcomes for which its thread has not been woken."""
        self.closed = False
        """Whether the coordinator is stopping."""

    @contextmanager
    def offering(self, slots: Mapping[str, JobSlot]) -> Iterator[None]:
        """Offer each site its job until the `with` block ends. Later replies are refused."""
        with self.changed:
            for site, slot in slots.items():
                self._slots.setdefault(site, {})[slot.job.id] = slot
                self._unanswered[slot.job.run] += 1
                self.wake(site)
        try:
            yield
        finally:
            with self.changed:
                for site, slot in slots.items():
                    del self._slots[site][slot.job.id]
                    del self._unanswered[slot.job.run], self._unreported[slot.job.run]

    def slot(self, site: str, job: str) -> JobSlot | None:
        return self._slots.get(site, {}).get(job)

    def job_count(self, site: str) -> int:
        """Return how many jobs a site is offered, answered ones included."""
        return len(self._slots.get(site, ()))

    def next_job(self, site: str, approves: Callable[[str], bool]) -> Job | None:
        """Return the site's oldest open job, among the runs whose id passes `approves`."""
        with self.changed:
            slots = self._slots.get(site, {}).values()
            return next(
                (slot.job for slot in slots if slot.is_open and approves(slot.job.run)), None
            )

    @contextmanager
    def recording_outcome(self, site: str, slot: JobSlot) -> Iterator[bool]:
        """Hold the queue's lock while the caller stores a job's reply or failure in `slot`.

        It yields True if the job is still on offer and has no reply or failure yet. When the `with`
        block ends, the job's run may be woken.

        A run that wakes looks at all its jobs, so waking it for every reply would cost the square
        of the number of sites. It is woken once a share of its open jobs has been answered. It also
        wakes by itself a few times a second.
        """
        run = slot.job.run
        with self.changed:
            in_time = self.slot(site, slot.job.id) is slot and slot.is_open
            yield in_time
            if in_time:
                self._unanswered[run] -= not slot.is_open
                self._unreported[run] += 1
                if self._unreported[run] >= WAKING_SHARE * self._unanswered[run]:
                    del self._unreported[run]
                    self.changed.notify_all()

    def cursor(self, site: str) -> str:
        """Return a token that changes whenever a site should look at its runs again."""
        return f"{self._common_cursor}-{self._changes[site]}"

    def announce_change(self, sites: Iterable[str] | None = None) -> None:
        """Tell these sites, or else all sites, and all runs that the store has changed."""
        with self.changed:
            if sites is None:
                self._common_cursor = secrets.token_hex(8)
            for site in self._wakers if sites is None else sites:
                self._changes[site] += 1
                self.wake(site)
            self.changed.notify_all()

    def wake(self, site: str) -> None:
        """Wake a site's waiting requests for work (long polls), so that they look for a job."""
        for waker in self._wakers.get(site, ()):
            with suppress(RuntimeError):  # the server is shutting down
                waker()

    @contextmanager
    def listening(self, site: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set when there may be news for a site."""
        event = asyncio.Event()
        waker = partial(asyncio.get_running_loop().call_soon_threadsafe, event.set)
        with self.changed:
            self._wakers.setdefault(site, set()).add(waker)
        try:
            yield event
        finally:
            with self.changed:
                self._wakers[site].discard(waker)

    def record_contact(self, site: str, activity: str | None = None) -> None:
        """Record that a site was just heard from, and what it is doing if it said so."""
        self._last_seen[site] = time.monotonic()
        if activity is not None:
            self._activity[site] = activity

    def seconds_since_contact(self, site: str) -> float:
        """Return the seconds since a site was last heard from.

        If the site has made no request since the coordinator started, the seconds count from that
        start. So after a restart, every site has time to come back before it counts as offline.
        """
        return time.monotonic() - self._last_seen.get(site, self._started)

    def has_made_contact(self, site: str) -> bool:
        """Return whether a site has been heard from since the coordinator started."""
        return site in self._last_seen

    @property
    def heartbeat_seconds(self) -> float:
        """The pause that sites are asked to make between heartbeats. It never shrinks."""
        pause = len(self._last_seen) / HEARTBEATS_PER_SECOND
        return min(max(pause, HEARTBEAT_SECONDS), LONGEST_HEARTBEAT_SECONDS)

    def is_online(self, site: str) -> bool:
        longer_by = self.heartbeat_seconds - HEARTBEAT_SECONDS
        return self.seconds_since_contact(site) < OFFLINE_SECONDS + longer_by

    def obstacle(self, site: str) -> str:
        """Return why a site is stuck, such as "cannot write: ...", or "" if it is not."""
        return activity if (activity := self.activity(site)).startswith(STUCK_PREFIX) else ""

    def is_available(self, site: str) -> bool:
        """Return whether a site is online and is not stuck, so that it is worth waiting for."""
        return self.is_online(site) and not self.obstacle(site)

    def activity(self, site: str) -> str:
        """Return what a site was doing at its last heartbeat."""
        return self._activity.get(site, "")
