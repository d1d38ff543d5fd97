"""Drives one run at the coordinator in its own thread, and resumes the run from its folder."""

import json
import logging
import shutil
import sqlite3
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from potluck.core import disk
from potluck.core.errors import InputError, PotluckError, RunError
from potluck.core.formats import FORMAT, read_stored
from potluck.core.retry import is_full_disk
from potluck.core.run_warnings import WarningLog, listening, warn
from potluck.core.steps import engine_step_spec
from potluck.core.transport import NoReplies
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.unseen import unseen_names
from potluck.engine.results.model_evaluation import evaluate_model, plan_evaluation, weights_of
from potluck.engine.results.run_folder import RunFolder
from potluck.engine.results.summary import RunSummary
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.context import RoundContext
from potluck.engine.rounds.coordinator import Coordinator
from potluck.engine.rounds.importance import measure_importance
from potluck.engine.rounds.journal import JOURNAL, RoundRecord, read_journal
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.rounds.planning import check_data, make_plan, older_sites
from potluck.engine.rounds.site_baseline import compare_at_sites
from potluck.engine.sites.evaluation import SiteEvaluation
from potluck.engine.sites.runtime import count_rows
from potluck.network.allowlist import ResourceAllowlist
from potluck.network.coordinator.access import RunAccess
from potluck.network.coordinator.backend import RemoteBackend
from potluck.network.coordinator.earlier_runs import EarlierRun
from potluck.network.coordinator.jobs import JobQueue
from potluck.network.coordinator.membership import (
    MembershipChanged,
    RunCancelled,
    RunMembership,
    compute_lock,
)
from potluck.network.coordinator.open_files import OUT_OF_FILES, is_out_of_files
from potluck.network.coordinator.progress import EtaEstimator
from potluck.network.coordinator.setup_stage import SetupStage
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.members import COORDINATOR
from potluck.network.coordinator.store.runs import StoredRun
from potluck.network.coordinator.validation import evaluation_check
from potluck.network.protocol import Right, RunState
from potluck.network.recipes import ReceivedRecipe
from potluck.tasks.base import CARD
from potluck.tasks.grouped import group_agreement
from potluck.tracking.callbacks import RunCallbacks
from potluck.training.devices import release_freed_memory

log = logging.getLogger(__name__)

CANNOT_WRITE = "The coordinator cannot write to its store. Is its disk full?"
CANNOT_WRITE_LAST_MODEL = "Run %s was cancelled, and cannot write its last model: %s"
PAUSE_SECONDS = 3
LATECOMER_RETRY_SECONDS = 60
_END_MESSAGES = {"done": "Run {run} is done.", "failed": "Run {run} has failed. {why}"}
_PLAN_KEYS = ("counts", "agreed", "unseen", "fingerprints")


class _StoreUnwritable(Exception):
    """The store cannot be written for now, so the run pauses."""


def lacks_last_model(folder: Path) -> bool:
    """Return whether a run's saved model is missing or is not that of its last finished round.

    This happens after a crash, when only the run's checkpoints hold the last rounds.
    """
    lines: list[dict[str, Any]] = []
    with suppress(InputError, OSError):  # without a journal there is nothing to make a model of
        lines, _ = read_journal(folder / "out" / "checkpoints" / JOURNAL)
    if not lines or not (folder / "plan.json").exists():
        return False
    try:
        written = read_stored(folder / "out" / "model" / CARD, "round")["round"]
    except InputError:
        return True
    return bool(written != lines[-1]["record"]["round"])


class RunThread(threading.Thread):
    """The thread that drives one run from set-up to its last round.

    It is a daemon thread, so it may end abruptly with the process. That is safe, because the run
    can always be resumed from its folder.
    """

    def __init__(
        self,
        store: CoordinatorStore,
        jobs: JobQueue,
        run: StoredRun,
        allowlist: ResourceAllowlist,
    ) -> None:
        super().__init__(daemon=True, name=f"run {run.id}")
        self.rounds_done = run.rounds_done
        self.loss: float | None = None
        self.eta = EtaEstimator()
        self.paused = False
        """Whether the run is waiting for room on the disk."""
        self._store = store
        self._run = run
        self._id = run.id
        self._allowlist = allowlist
        self._folder = store.run_folder(run.id)
        self._received = ReceivedRecipe(run.signed)
        self._membership = RunMembership(store, jobs, run.id, self._received.preview.federation)
        self._warnings = WarningLog()
        self._admission_failed_at: dict[str, float] = {}
        """When each site that joined the run late last failed to send its row counts."""
        self.backend = RemoteBackend(self._membership, self._folder / "transfers")

    def run(self) -> None:
        """Run to the end and record the result. Pause whenever the store cannot be written."""
        if self._run.state == "cancelled":
            self._finish_cancelled()
            return
        while True:
            try:
                with compute_lock:
                    ending = self._attempt()
                self._store.runs.note_rounds(self._id, self.rounds_done)
                if ending and self._store.runs.move(
                    self._id, ending[0], COORDINATOR, ("running",), ending[1]
                ):
                    log.info("%s", _END_MESSAGES[ending[0]].format(run=self._id, why=ending[1]))
                break
            except (_StoreUnwritable, sqlite3.OperationalError) as error:
                if not self.paused:
                    log.warning("Run %s is paused until it can write again: %s", self._id, error)
                self.paused = True
                time.sleep(PAUSE_SECONDS)
        shutil.rmtree(self._folder / "transfers", ignore_errors=True)
        release_freed_memory()

    def _attempt(self) -> tuple[RunState, str] | None:
        """Train, and return the run's final state with its reason, or None if it was cancelled."""
        try:
            self._warnings.keep_in(self._folder)
            self.backend.attendance.load()
            with listening(self._warnings.add):
                self._train()
        except RunCancelled:
            return None
        except (Exception, SystemExit) as error:  # a run's own code may call sys.exit
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
            if is_full_disk(error) or isinstance(error, sqlite3.OperationalError):
                raise _StoreUnwritable(cause) from None
            if is_out_of_files(error):
                return "failed", OUT_OF_FILES
            if isinstance(cause, PotluckError) or isinstance(error, InputError):
                return "failed", str(error)
            log.error("Run %s failed.\n%s", self._id, "".join(traceback.format_exception(cause)))
            return "failed", f"{type(cause).__name__} at the coordinator, whose log has more."
        return "done", ""

    def _finish_cancelled(self) -> None:
        """Write the last model and summary of a run that was cancelled while it had no thread."""
        try:
            with compute_lock, suppress(RunCancelled):
                self._warnings.keep_in(self._folder)
                plan, folder = (
                    self._load_or_make_plan(self._open_recipe()),
                    RunFolder(self._folder / "out"),
                )
                with folder.claim(plan.recipe, {}) as checkpoints:
                    self.rounds_done = checkpoints.rounds_done
                    self._store.runs.note_rounds(self._id, self.rounds_done)
                    with RunSummary(folder, plan, checkpoints, self._facts, self._warnings):
                        raise RunCancelled
        except (Exception, SystemExit) as error:
            log.warning(CANNOT_WRITE_LAST_MODEL, self._id, error)

    @property
    def _facts(self) -> dict[str, object]:
        submitted = datetime.fromtimestamp(self._run.submitted, UTC).date().isoformat()
        facts = {"fingerprints": self.backend.fingerprints, "run": self._id, "submitted": submitted}
        settings = self._membership.settings
        return facts | settings.model_dump(
            include={"evaluates", "continues", "fold_runs"}, exclude_none=True
        )

    def _open_recipe(self) -> Recipe:
        self._received.check_machine(self._allowlist)
        return self._received.open(self._folder / "root", self._allowlist)

    def _train(self) -> None:
        self._membership.refresh()
        recipe = self._open_recipe()
        if recipe.federation.checks_only:
            self._ask_sites()
            SetupStage(recipe, self.backend).run(partial(check_data, recipe))
            self._store.runs.note_taking_part(self._id, self.backend.sites)
            return
        if recipe.federation.evaluates:
            self._evaluate(recipe, recipe.federation.evaluates)
            return
        if (continued := recipe.federation.continues) and not (self._folder / "plan.json").exists():
            earlier = EarlierRun(self._store, self._run.order, continued).check_continuation()
            self._store.runs.note_taking_part(self._id, earlier.contributors)
            earlier.copy_to(self._folder)
            self.backend.attendance.load()
        self.backend.local = recipe.local
        runs_rounds = "task" if recipe.is_analysis else "strategy"
        self.backend.has_own_rounds = runs_rounds in recipe.own_code
        plan = self._load_or_make_plan(recipe)
        for warning in plan.learner.warnings():
            warn(warning)
        self.backend.setup(plan.agreed)
        for group, own in recipe.groups.items():  # no site learns another group's labels
            self.backend.setup_group(own.sites or [], group_agreement(plan.agreed, group))
        if not recipe.aggregation.secure:
            evaluate = engine_step_spec(SiteEvaluation.evaluate).name
            self.backend.field_checks[evaluate] = evaluation_check(plan)
        folder, facts = RunFolder(self._folder / "out"), self._facts
        with (
            folder.claim(recipe, {}) as checkpoints,
            RunSummary(folder, plan, checkpoints, facts, self._warnings) as summary,
            RunCallbacks(
                plan, folder, checkpoints, self._id, self._submitter_may, self._membership.waiting
            ) as callbacks,
        ):
            summary.asked_sites = list(self._store.runs.stands(self._id))
            summary.absences = self.backend.attendance.absences
            self.backend.wait_for_commit = checkpoints.wait
            progress = callbacks.wrap_progress(partial(self._progress, checkpoints))
            while True:
                self.backend.sites = list(summary.plan.counts)
                self.backend.sizes = summary.plan.sizes("train")
                try:
                    run = Coordinator(summary.plan, self.backend, checkpoints)
                    with checkpoints.syncing_behind():
                        summary.scores = run.run(progress, start=callbacks.start)
                    summary.assessments = run.assess(summary.scores)
                    if recipe.federation.baselines:
                        summary.baselines, summary.gains = compare_at_sites(run, summary.scores)
                    facts |= measure_importance(run)
                    self._explain_absences(summary.plan)
                    return
                except MembershipChanged:
                    pass
                summary.plan = self._admit_latecomers(summary.plan)

    def _evaluate(self, recipe: Recipe, run: str) -> None:
        """Have the sites score the model of an earlier run, if its owners still allow that."""
        model = EarlierRun(self._store, self._run.order, run).check_evaluation().model()
        self._ask_sites()
        agree = partial(plan_evaluation, recipe, model.card["agreed"])
        plan = SetupStage(recipe, self.backend).run(agree)
        self.backend.attendance.save()
        self._store.runs.note_taking_part(self._id, list(plan.counts))
        self.backend.setup(plan.agreed)
        if not recipe.aggregation.secure:
            evaluate = engine_step_spec(SiteEvaluation.evaluate).name
            self.backend.field_checks[evaluate] = evaluation_check(plan)
        out, scratch = self._folder / "out", self._folder / "transfers" / "checkpoints"
        weights = weights_of(model, plan.learner)
        evaluate_model(plan, self.backend, weights, out, scratch, self._facts, self._warnings)

    def _submitter_may(self, right: Right) -> bool:
        """Return whether the submitter has a right, by the owners' permissions as they are now."""
        run = self._run
        submitter = next(m for m in self._store.members.all() if m.name == run.order.submitter)
        return not RunAccess(self._store, run, submitter).withholding(right)

    def _load_or_make_plan(self, recipe: Recipe) -> RunPlan:
        """Return the stored plan, or have the sites agree on one and store it.

        The sites agree only once. A site that joins the run later must accept the existing
        agreement.
        """
        if (self._folder / "plan.json").exists():
            stored = read_stored(self._folder / "plan.json", *_PLAN_KEYS)
            self.backend.fingerprints |= stored["fingerprints"]
            older = stored.get("older_sites", list(stored["counts"]))
            return RunPlan(recipe, stored["counts"], stored["agreed"], stored["unseen"], older)
        asked, stage = self._ask_sites(), SetupStage(recipe, self.backend)
        offers = self._store.datasets.asked_for(self._run.order)
        stage.leave_out_unfit({site: offers[site] for site in asked if site in offers})
        plan = stage.run(partial(make_plan, recipe, awaited=asked))
        self.backend.attendance.save()
        return self._save_plan(plan)

    def _ask_sites(self) -> list[str]:
        """Choose the sites with which set-up begins, and return all that the run asks."""
        settings = self._membership.settings
        asked = self._store.runs.stands(self._id)
        self.backend.attendance.clear()
        self.backend.sites = list(self._membership.approving if settings.quorum else asked)
        self.backend.sites = self.backend.journal.agreeing_sites() or self.backend.sites
        if len(self.backend.sites) < (settings.quorum or 0):
            raise RunError("Sites withdrew as it began, and too few are left for its quorum.")
        return list(asked)

    def _explain_absences(self, plan: RunPlan) -> None:
        """Record why asked sites have not joined the run, and warn of those that missed rounds."""
        attendance = self.backend.attendance
        for site, approval in self._store.runs.stands(self._id).items():
            absence, verdict = attendance.absences.get(site), approval.verdict
            if site in plan.counts:
                if absence and absence.rounds_missed:
                    warn(
                        f"Site {site!r} missed {absence.rounds_missed:,} of the rounds, the last "
                        f"time in round {absence.last_round:,}. {absence.reason}",
                        site=site,
                    )
            elif verdict.state != "approved" and site not in attendance.barred:
                what = "declined" if verdict.state == "declined" else "did not approve"
                attendance.note_miss(site, 0, f"It {what} the run. {verdict.reason}".strip())
        attendance.save()

    def _admit_latecomers(self, plan: RunPlan) -> RunPlan:
        """Ask sites that joined late for their row counts, and add those that answer to a plan."""
        counts, latecomers = {}, self._latecomers()
        if latecomers:
            with suppress(NoReplies):
                fed = RoundContext(self.backend, plan.recipe.seed)
                counts = dict(fed.call(count_rows, latecomers)["counts"])
                plan = replace(plan, older_sites=[*plan.older_sites, *older_sites(fed)])
        self._admission_failed_at |= dict.fromkeys(
            set(latecomers) - counts.keys(), time.monotonic()
        )
        unseen = [*plan.unseen, *(site for site in counts if site in unseen_names(plan.recipe))]
        return self._save_plan(replace(plan, counts={**plan.counts, **counts}, unseen=unseen))

    def _latecomers(self) -> list[str]:
        """Return the sites that approve of the run and are online, but are not in its plan yet.

        A site that failed to send its row counts is left out for `LATECOMER_RETRY_SECONDS`.
        """
        known = {*self.backend.sites, *self.backend.attendance.barred}
        long_ago = time.monotonic() - LATECOMER_RETRY_SECONDS
        return [
            site
            for site in self._membership.approving
            if site not in known
            and self._membership.jobs.is_available(site)
            and self._admission_failed_at.get(site, long_ago) <= long_ago
        ]

    def _save_plan(self, plan: RunPlan) -> RunPlan:
        self._store.runs.note_taking_part(self._id, list(plan.counts))
        stored = {
            "format": FORMAT,
            "counts": dict(plan.counts),
            "agreed": plan.agreed,
            "unseen": list(plan.unseen),
            "older_sites": list(plan.older_sites),
            "fingerprints": self.backend.fingerprints,
        }
        disk.write_text(self._folder / "plan.json", json.dumps(stored))
        return plan

    @contextmanager
    def _progress(
        self, checkpoints: Checkpoints, title: str, done: int, total: int | None
    ) -> Iterator[Callable[[RoundRecord], None]]:
        def note_committed(record: RoundRecord) -> None:
            self.rounds_done, self.loss, self.paused = record["round"], record["loss"], False
            self.backend.attendance.save()
            if total:
                self.eta.note(total - record["round"], self.backend.last_held_up)

        def advance(record: RoundRecord) -> None:
            checkpoints.after_commit(partial(note_committed, record))
            self.backend.end_round()
            is_last = record["round"] == total or record.get("converged")
            if not is_last and self._latecomers():
                raise MembershipChanged

        self.rounds_done = done
        yield advance
