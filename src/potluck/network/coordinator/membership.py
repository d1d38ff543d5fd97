"""Which sites take part in a running run, and when the run must wait, stop or plan again."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from potluck.engine.recipes.settings import FederationSettings
from potluck.network.coordinator.jobs import JobQueue
from potluck.network.coordinator.store import CoordinatorStore

compute_lock = threading.Lock()
"""Lets only one run compute at a time, because runs seed the process's shared random generators."""


class RunCancelled(BaseException):
    """The run was cancelled, or the coordinator is stopping.

    Like an interrupt, it is not an `Exception`, so that a strategy does not catch it.
    """


class MembershipChanged(BaseException):
    """The run's sites have changed, so it needs a new plan."""


class RunMembership:
    """Tells a running run whether it may go on, and which sites it may send jobs to."""

    def __init__(
        self, store: CoordinatorStore, jobs: JobQueue, run: str, settings: FederationSettings
    ) -> None:
        self.jobs = jobs
        self.run = run
        self.settings = settings
        self.approving: dict[str, None] = {}
        """The sites that approve of the run now, in order."""
        self.revoked: set[str] = set()
        self.job_salt = ""
        """A text that goes into the ids of the run's jobs, so that sites reuse no stored reply.

        It is set only after a restore, and only if the coordinator adds the run's privacy noise.
        The backup may lack a noisy sum that was released since. Fresh noise on the same replies
        would be a second release, which no site had charged to its ledger.
        """
        self._store = store
        self._seen = -1

    def refresh(self) -> None:
        """Read any change from the store, and raise `RunCancelled` if the run must stop."""
        if self.jobs.closed:
            raise RunCancelled
        if (last := self._store.audit.last()) == self._seen:
            return
        stored = self._store.runs.get(self.run)
        if stored is None or stored.state != "running":
            raise RunCancelled
        if stored.restored and _coordinator_adds_noise(stored.order.recipe):
            self.job_salt = stored.restored
        self.revoked = {
            *self._store.members.revoked(),
            *self._store.former_holders.of_run(self.run),
        }
        self.approving = dict.fromkeys(
            site
            for site, approval in self._store.runs.stands(self.run).items()
            if approval.verdict.state == "approved" and site not in self.revoked
        )
        self._seen = last

    def absent(self, sites: Iterable[str]) -> set[str]:
        """Return those of the sites that are offline, are stuck or no longer approve of the run."""
        return {s for s in sites if s not in self.approving or not self.jobs.is_available(s)}

    def is_busy_elsewhere(self, site: str) -> bool:
        """Return whether the job that a site is to do first belongs to another run."""
        job = self.jobs.next_job(site, partial(self._store.runs.approves, site))
        return job is not None and job.run != self.run

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Release `compute_lock` during the `with` block, so that other runs can compute."""
        compute_lock.release()
        try:
            yield
        finally:
            compute_lock.acquire()


def _coordinator_adds_noise(recipe: dict[str, Any]) -> bool:
    """Return whether a recipe has privacy for a site, but no secure sums to hold the noise."""
    is_secure = recipe.get("aggregation", {}).get("secure")
    return recipe.get("privacy", {}).get("unit") == "site" and not is_secure
