"""The store's record of runs, and of each site's decision on each run."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache

from potluck.core.errors import InputError
from potluck.network.coordinator.store.audit import AuditLog
from potluck.network.coordinator.store.database import Database
from potluck.network.coordinator.store.members import COORDINATOR
from potluck.network.orders import RunOrder, SignedOrder
from potluck.network.protocol import (
    ENDED_STATES,
    RUN_HAS_ENDED,
    UNFINISHED_STATES,
    Assignment,
    RunState,
    Verdict,
    VerdictState,
)

CANCELLABLE_STATES: tuple[RunState, ...] = (*UNFINISHED_STATES, "failed")
"""The states of a run that can still train, because a failed run can be resumed."""
_NEW_HOLDER = Verdict(state="declined", reason="It was revoked, and its name has a new holder.")
_SITES_SAW_IT_END = (
    "Its sites have already seen it end, so the coordinator must have been restored from an older "
    "backup. They will not take it up again. Pull the rounds that the backup has, or submit the "
    "recipe again."
)
_AFTER_RESTORE = (
    " The coordinator was restored from a backup while this run was unfinished. If its sites "
    "cannot go back to that round, pull the rounds that the backup has, or submit the recipe again."
)


@dataclass(frozen=True)
class StoredRun:
    """A run as the store records it: the request that its submitter signed, and its state."""

    signed: SignedOrder
    state: RunState
    detail: str
    """Why the run is in its state, such as the error with which it failed."""
    code_approved: bool
    rounds_done: int
    submitted: float
    ended: float | None
    restored: str | None = None
    """A random token from the last restore that found the run unfinished, if there was one."""

    @property
    def id(self) -> str:
        return self.signed.id

    @property
    def order(self) -> RunOrder:
        return self.signed.order

    @property
    def awaits_code_approval(self) -> bool:
        return self.order.code is not None and not self.code_approved


@dataclass(frozen=True)
class SiteApproval:
    """One site's decision on one run, whether the site took part, and its last failure."""

    verdict: Verdict
    took_part: bool
    """Whether the site's data may have contributed to the run's results."""
    log: str
    """The traceback of the site's last failure, if its owner shares logs."""


def _site_approval(state: VerdictState, reason: str, took_part: bool, log: str) -> SiteApproval:
    return SiteApproval(Verdict(state=state, reason=reason), took_part, log)


class RunTable:
    """The stored runs, and the sites that are asked to take part in each.

    The database table `stands` holds each site's decision on each run. A deleted run keeps its id,
    its state and those decisions, so that its sites can learn that it has ended.
    """

    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database = database
        self._audit = audit
        self._cached_order = lru_cache(maxsize=256)(self._read_order)

    def all(self) -> list[StoredRun]:
        return self._select("1")

    def unfinished(self) -> list[StoredRun]:
        return self._select("ended IS NULL")

    def cancelled(self) -> list[str]:
        """Return the ids of the cancelled runs."""
        query = "SELECT id FROM runs WHERE state = 'cancelled' AND deleted IS NULL"
        return [row[0] for row in self._database.rows(query)]

    def deleted(self) -> list[str]:
        """Return the ids of the deleted runs."""
        return [row[0] for row in self._database.rows("SELECT id FROM runs WHERE deleted")]

    def count_by_state(self) -> Counter[str]:
        """Return the number of runs in each state."""
        query = "SELECT state, count(*) FROM runs WHERE deleted IS NULL GROUP BY state"
        return Counter({row[0]: row[1] for row in self._database.rows(query)})

    def get(self, run: str) -> StoredRun | None:
        return next(iter(self._select("id = ?", run)), None)

    def add(self, signed: SignedOrder) -> None:
        """Store a new run. Adding the same order again changes nothing."""
        order = signed.order
        with self._database.transaction():
            if self.get(signed.id):
                return
            if self._database.row("SELECT 1 FROM runs WHERE id = ?", signed.id):
                raise InputError(f"Run {signed.id} was deleted. Submit its recipe as a new run.")
            query = "INSERT INTO runs (id, signed, submitted) VALUES (?, ?, ?)"
            self._database.rows(query, signed.id, signed.model_dump_json(), time.time())
            self._insert_sites(signed.id, order.sites)
            self._audit.record(
                order.submitter,
                "submit",
                run=signed.id,
                dataset=order.dataset,
                sites=order.sites,
                code=order.code,
            )

    def move(
        self,
        run: str,
        state: RunState,
        actor: str,
        from_states: tuple[RunState, ...],
        detail: str = "",
    ) -> bool:
        """Set a run's state to `state` if it is now in one of `from_states`. Return whether it was.

        `actor` is named in the audit log, and `detail` is the reason for the new state.
        """
        with self._database.transaction():
            query = "SELECT state, restored FROM runs WHERE id = ?"
            current, restored = self._database.rows(query, run)[0]
            if current not in from_states:
                return False
            if state == "failed" and restored:
                detail += _AFTER_RESTORE
            ended = time.time() if state in ENDED_STATES else None
            query = "UPDATE runs SET state = ?, detail = ?, ended = ? WHERE id = ?"
            self._database.rows(query, state, detail, ended, run)
            self._audit.record(actor, f"run {state}", run=run)
        return True

    def delete(self, run: str, actor: str) -> None:
        """Erase an ended run's recipe, code and logs. The caller deletes its folder."""
        query = """UPDATE runs SET signed = '', detail = '', deleted = ?,
            state = CASE state WHEN 'done' THEN 'done' ELSE 'cancelled' END WHERE id = ?"""
        with self._database.transaction():
            self._database.rows(query, time.time(), run)
            self._database.rows("UPDATE stands SET log = '' WHERE run = ?", run)
            self._database.rows("UPDATE former_holders SET offer = NULL WHERE run = ?", run)
            self._audit.record(actor, "delete run", run=run)
        self._cached_order.cache_clear()

    def note_rounds(self, run: str, rounds_done: int) -> None:
        self._database.rows("UPDATE runs SET rounds_done = ? WHERE id = ?", rounds_done, run)

    def approve_code(self, run: SignedOrder, digest: str, actor: str) -> None:
        """Allow a run's code to run at the coordinator. Raise if `digest` is not its hash."""
        if digest != run.order.code:
            raise InputError(f"{digest} is not the digest of the code of run {run.id}.")
        with self._database.transaction():
            self._database.rows("UPDATE runs SET code_approved = 1 WHERE id = ?", run.id)
            self._audit.record(actor, "approve code", run=run.id, code=digest)

    def stands(self, run: str) -> dict[str, SiteApproval]:
        """Return each site's decision on a run, in the order in which the sites were asked."""
        columns = "rowid, site, state, reason, took_part, log"
        rows = sorted(self._database.many_rows(columns, "stands WHERE run = ?", run))
        # Most sites have decided alike, and then they share one object.
        approval = cache(_site_approval)
        return {row[1]: approval(*row[2:]) for row in rows}

    def asks(self, run: str, site: str) -> bool:
        """Return whether a site has been asked to take part in a run."""
        query = "SELECT 1 FROM stands WHERE run = ? AND site = ?"
        return self._database.row(query, run, site) is not None

    def approves(self, site: str, run: str) -> bool:
        query = "SELECT 1 FROM stands WHERE run = ? AND site = ? AND state = 'approved'"
        return self._database.row(query, run, site) is not None

    def assignments(self, site: str) -> list[Assignment]:
        """Return the runs that ask for a site, oldest first."""
        query = """SELECT id, runs.state, stands.state, reason FROM stands JOIN runs ON id = run
            WHERE site = ? AND (run, site) NOT IN (SELECT run, name FROM former_holders)
            ORDER BY submitted"""
        return [
            Assignment(run=run, state=state, verdict=Verdict(state=verdict, reason=reason))
            for run, state, verdict, reason in self._database.rows(query, site)
        ]

    def ask_more_sites(self, run: str, sites: list[str], actor: str) -> None:
        """Ask more sites to take part in a run that lets sites join after it was submitted."""
        with self._database.transaction():
            self._insert_sites(run, sites)
            self._audit.record(actor, "ask sites", run=run, sites=sites)

    def decide(self, run: str, site: str, verdict: Verdict) -> None:
        """Store a site's verdict on a run. An unchanged one leaves no audit entry."""
        query = """UPDATE stands SET state = ?1, reason = ?2 WHERE run = ?3 AND site = ?4
            AND (state, reason) != (?1, ?2)
            AND NOT EXISTS (SELECT 1 FROM former_holders WHERE run = ?3 AND name = ?4)
            RETURNING 1"""
        with self._database.transaction():
            if self._database.rows(query, verdict.state, verdict.reason, run, site):
                self._audit.record(site, "verdict", run=run, **verdict.model_dump())
                if verdict.reason == RUN_HAS_ENDED:
                    self._cancel_if_too_few_sites(run, _SITES_SAW_IT_END)

    def remove_site(self, run: str, site: str) -> None:
        """Take a site out of a run for good, because its name has passed to a new holder."""
        query = "UPDATE stands SET state = ?, reason = ? WHERE run = ? AND site = ?"
        self._database.rows(query, _NEW_HOLDER.state, _NEW_HOLDER.reason, run, site)
        why = f"Its site {site!r} was revoked, and the name has a new holder. Submit a new run."
        self._cancel_if_too_few_sites(run, why)

    def _cancel_if_too_few_sites(self, run: str, why: str) -> None:
        """Cancel a run that would wait for ever, for sites that can never approve of it again."""
        if (stored := self.get(run)) is None:
            return
        query = "SELECT count(*), total(reason NOT IN (?, ?)) FROM stands WHERE run = ?"
        asked, left = self._database.rows(query, RUN_HAS_ENDED, _NEW_HOLDER.reason, run)[0]
        if left < min(stored.order.recipe.get("federation", {}).get("quorum") or asked, asked):
            self.move(run, "cancelled", COORDINATOR, CANCELLABLE_STATES, why)

    def note_taking_part(self, run: str, sites: list[str]) -> None:
        """Record that these sites' data may be in the run's results."""
        with self._database.transaction():
            for site in sites:
                query = "UPDATE stands SET took_part = 1 WHERE run = ? AND site = ?"
                self._database.rows(query, run, site)

    def save_log(self, run: str, site: str, log: str) -> None:
        self._database.rows("UPDATE stands SET log = ? WHERE run = ? AND site = ?", log, run, site)

    def _insert_sites(self, run: str, sites: list[str]) -> None:
        query = """INSERT OR IGNORE INTO stands (run, site) SELECT ?1, ?2
            WHERE NOT EXISTS (SELECT 1 FROM former_holders WHERE run = ?1 AND name = ?2)"""
        for site in sites:
            self._database.rows(query, run, site)

    def _select(self, condition: str, *values: object) -> list[StoredRun]:
        columns = "id, state, detail, code_approved, rounds_done, submitted, ended, restored"
        query = (
            f"SELECT {columns} FROM runs WHERE deleted IS NULL AND {condition} ORDER BY submitted"
        )
        rows = self._database.rows(query, *values)
        orders = ((self._cached_order(run), rest) for run, *rest in rows)
        return [StoredRun(signed, *rest) for signed, rest in orders if signed]

    def _read_order(self, run: str) -> SignedOrder | None:
        """Return a run's signed order, or None if the run has been deleted a moment ago."""
        (row,) = self._database.rows("SELECT signed FROM runs WHERE id = ?", run)
        return SignedOrder.model_validate_json(row[0]) if row[0] else None
