"""Deletes runs with their models, on request or once the retention period has passed."""

import logging
import shutil
import time
from collections.abc import Container, Sequence

from potluck.core import disk
from potluck.core.errors import RunError
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.runs import StoredRun

log = logging.getLogger(__name__)

RETENTION_SETTING = "retention days"
RETENTION = "(retention)"
"""The actor, in the audit log, of a deletion that the retention period caused."""


def delete_run(store: CoordinatorStore, run: str, actor: str) -> list[str]:
    """Delete an ended run and the runs of its folds, and return the ids of all of them."""
    with store.database.transaction():  # so that no run is resumed between the check and its end
        runs = store.runs.all()
        if (stored := next((other for other in runs if other.id == run), None)) is None:
            raise RunError(f"There is no run {run}.")
        if obstacle := _obstacle(stored, runs):
            raise RunError(obstacle)
        deleted = [own.id for own in _with_folds(stored, runs)]
        for own in deleted:
            store.runs.delete(own, actor)
    store.database.rows("PRAGMA wal_checkpoint(TRUNCATE)")  # SQLite's log holds the erased rows
    for own in deleted:
        try:
            disk.remove(store.run_folder(own))
        except OSError as error:
            raise RunError(
                f"Run {own} is deleted, but some of its files remain: {error.strerror}. The "
                "coordinator tries again every hour."
            ) from None
    return deleted


def retention_days(store: CoordinatorStore) -> float | None:
    """Return the days for which an ended run is kept, or None if it is kept for ever."""
    days = store.setting(RETENTION_SETTING)
    return float(days) if days else None


def set_retention(store: CoordinatorStore, days: float | None, actor: str) -> None:
    with store.database.transaction():
        store.save_setting(RETENTION_SETTING, "" if days is None else str(days))
        store.audit.record(actor, "set retention", days=days)


def expired_runs(store: CoordinatorStore, days: float | None) -> list[str]:
    """Return the runs that ended over `days` ago, and that no other run still needs."""
    if days is None:
        return []
    runs, limit = store.runs.all(), time.time() - days * 86400
    return [run.id for run in runs if run.ended and run.ended < limit and not _obstacle(run, runs)]


def apply_retention(store: CoordinatorStore, running: Container[str] = ()) -> None:
    """Delete the expired runs, and any files that an interrupted deletion has left.

    The `running` runs are left for later, because their threads may still write to their folders.
    """
    for run in expired_runs(store, retention_days(store)):
        if run not in running:
            try:
                delete_run(store, run, RETENTION)
                log.info("Run %s is deleted, because its retention period has passed.", run)
            except RunError as error:
                log.warning("%s", error)
    for run in store.runs.deleted():
        if run not in running:
            shutil.rmtree(store.run_folder(run), ignore_errors=True)


def _obstacle(run: StoredRun, runs: Sequence[StoredRun]) -> str | None:
    """Return why a run cannot be deleted now, if it cannot. `runs` are all the store's runs."""
    doomed = _with_folds(run, runs)
    for own in doomed:
        if own.ended is None:
            return f"Run {own.id} has not ended. First: potluck cancel {own.id}"
    for other in runs:
        if _is_fold(run, other):
            return f"Run {run.id} is a fold of run {other.id}, and is deleted with that one."
        settings = other.order.recipe.get("federation", {})
        used = settings.get("evaluates"), settings.get("continues")
        if other.ended is None and any(own.id in used for own in doomed):
            return f"Run {other.id} needs the model of run {run.id}. Wait for it, or cancel it."
    return None


def _with_folds(run: StoredRun, runs: Sequence[StoredRun]) -> list[StoredRun]:
    return [run, *(other for other in runs if _is_fold(other, run))]


def _is_fold(run: StoredRun, main: StoredRun) -> bool:
    """Return whether `run` trains one fold of the cross-validation in `main`.

    A submitter could list any run as a fold, so the same key must have signed both.
    """
    folds = main.order.recipe.get("federation", {}).get("fold_runs") or {}
    return run.id in folds.values() and run.signed.key == main.signed.key
