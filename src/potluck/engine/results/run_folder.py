"""A run's folder, and the check of whether a command resumes the run in it."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from potluck.core import disk
from potluck.core.csv_writing import write_csv
from potluck.core.errors import InputError, abbreviate
from potluck.core.formats import FORMAT, read_stored, refuse_newer_run
from potluck.core.run_warnings import WARNINGS_FILE, warn
from potluck.core.setup import Agreement
from potluck.engine.recipes.parsing import with_defaults
from potluck.engine.recipes.protections import findings_of
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.results.former_defaults import former_defaults
from potluck.engine.results.identity import RunIdentity
from potluck.engine.results.models import save_model
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.journal import JOURNAL, damaged, read_journal
from potluck.engine.rounds.plan import RunPlan
from potluck.tasks.analysis import ResultTable

log = logging.getLogger(__name__)

LOCK_WAIT_SECONDS = 3
"""How long to wait for a run's lock. It lets the workers of a killed run notice, and end."""


class _StartedRun(BaseModel):
    """What `run.json` and the journal say about a run that has begun."""

    identity: RunIdentity
    agreed: Agreement | None
    """What simulated sites agreed on before training.

    A real coordinator stores the agreement elsewhere, apart from the files that members may pull.
    """
    rounds_done: int


class RunFolder:
    """The folder that holds a run's checkpoints, summary, models and findings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.private = path / "checkpoints"
        self._run_file = self.private / "run.json"
        self._summary_file = path / "summary.json"

    def keep_defaults(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the defaults that the run began with, despite any upgrade."""
        if not (started := self._started_run()):
            return recipe
        kept = former_defaults(started.identity, recipe)
        current = RunIdentity.of(with_defaults(recipe, kept) if kept else recipe, {})
        kept |= started.identity.changed_defaults(current)
        if not kept:
            return recipe
        keys = abbreviate([".".join(key) for key in kept])
        log.info("The run keeps the defaults that it began with, for: %s.", keys)
        return with_defaults(recipe, kept)

    def agreement(self, recipe: Recipe, fingerprints: Mapping[str, str]) -> Agreement | None:
        """Return what the sites agreed when the run began, or None if the run is new.

        A resumed run must reuse it, because the saved weights fit only that agreement.
        """
        started = self._run_to_resume(RunIdentity.of(recipe, fingerprints))
        return started.agreed if started else None

    @contextmanager
    def claim(
        self, recipe: Recipe, fingerprints: Mapping[str, str], agreed: Agreement | None = None
    ) -> Iterator[Checkpoints]:
        """Lock the folder for this run and yield its checkpoints, or refuse and change nothing."""
        self._refuse_unrelated_folder()
        lock = FileLock(self.private / "run.lock")
        try:
            self.private.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise InputError(f"Another potluck is running in {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield self._start_or_resume(recipe, RunIdentity.of(recipe, fingerprints), agreed)
        finally:
            lock.release()

    def has_baselines(self, rounds: int) -> bool:
        """Say whether the run has baselines, and has ended itself or done `rounds` rounds."""
        with suppress(InputError):  # a run needs no summary
            summary = read_stored(self._summary_file)
            has_ended = summary.get("converged") or summary.get("stopped_early")
            is_over = has_ended or summary.get("rounds_done") == rounds
            return bool(is_over) and "baselines" in summary
        return False

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Replace `summary.json`."""
        with disk.replacing(self._summary_file) as draft, draft.open("w", encoding="utf-8") as file:
            json.dump(summary, file, indent=2)
            file.write("\n")

    def write_models(self, plan: RunPlan, checkpoints: Checkpoints) -> None:
        """Write the last model, the best one if there is one, and the findings."""
        last = checkpoints.rounds_done
        with disk.replacing(self.path / "model") as draft:
            save_model(plan, checkpoints.load(last)[0].weights, last, draft)
        if checkpoints.best:
            best = checkpoints.best["round"]
            with disk.replacing(self.path / "best") as draft:
                if best == last:
                    shutil.copytree(self.path / "model", draft)
                else:
                    save_model(plan, checkpoints.load(best)[0].weights, best, draft)
        state, _ = checkpoints.load(last)
        self.write_findings(findings_of(plan.recipe, state))

    def write_findings(self, findings: Mapping[str, Any]) -> None:
        """Write each finding to `findings/NAME.json`."""
        for name, finding in findings.items():
            try:
                text = json.dumps(finding)
            except TypeError as error:
                raise InputError(
                    f"The finding {name!r} is not JSON. {error}. Give a tensor as its .tolist()."
                ) from error
            (self.path / "findings").mkdir(exist_ok=True)
            disk.write_text(self.path / "findings" / f"{name}.json", text)

    def write_tables(self, tables: Mapping[str, ResultTable]) -> None:
        """Write each of an analysis's tables that has any rows to `tables/NAME.csv`."""
        with disk.replacing(self.path / "tables") as draft:
            draft.mkdir()
            for name, rows in tables.items():
                if header := list(dict.fromkeys(column for row in rows for column in row)):
                    with (draft / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
                        write_csv(header, (map(row.get, header) for row in rows), file)

    def _refuse_unrelated_folder(self) -> None:
        refuse_newer_run(self.path)
        if self._run_file.exists() or not self.path.exists():
            return
        if self.path.is_dir():
            # A run killed at its very start leaves only its lock, and perhaps a draft.
            leftovers = {self.private, self.private / "run.lock", self.private / ".run.json.draft"}
            if all(path in leftovers for path in self.path.rglob("*")):
                return
        raise InputError(f"{self.path} exists and holds no Potluck run. Give another --out.")

    def _start_or_resume(
        self, recipe: Recipe, identity: RunIdentity, agreed: Agreement | None
    ) -> Checkpoints:
        started = self._run_to_resume(identity)
        if started and started.identity.first_weights:
            identity = identity.model_copy(update={"first_weights": started.identity.first_weights})
        stored = json.dumps({"format": FORMAT, "identity": dict(identity), "agreed": agreed})
        if started:
            checkpoints = self._open_checkpoints()
            checkpoints.load(checkpoints.rounds_done)  # damage shows while nothing has changed
            disk.write_text(self._run_file, stored)
        else:  # no round was ever finished here, so there is nothing to lose
            disk.remove(self.private / WARNINGS_FILE)
            for stale in (f"checkpoints/{JOURNAL}", "model", "best", "findings", "tables"):
                disk.remove(self.path / stale)
            disk.write_text(self._run_file, stored)
            checkpoints = self._open_checkpoints()
        disk.write_text(self.path / "recipe.toml", recipe.toml())
        return checkpoints

    def _open_checkpoints(self) -> Checkpoints:
        return Checkpoints(self.private, self.path / "metrics.jsonl")

    def _run_to_resume(self, identity: RunIdentity) -> _StartedRun | None:
        """Return the run that has begun here, if any. Raise if it is a different run."""
        if not (started := self._started_run()):
            return None
        if change := started.identity.difference(identity):
            raise InputError(
                f"{self.path} holds a different run: {change}. "
                "Give another --out, or delete that folder."
            )
        if (rounds := identity.settings["rounds"]) < started.rounds_done:
            raise InputError(
                f"{self.path} has already run {started.rounds_done} rounds, and rounds is "
                f"{rounds}. Raise rounds, or give another --out."
            )
        if change := started.identity.possible_difference(identity):
            if rounds == started.rounds_done:  # nothing would train, so the result would be stale
                raise InputError(
                    f"{self.path} holds a different run: {change}. "
                    "Give another --out, or delete that folder."
                )
            warn(
                f"Since the run began, {change}. It goes on from the weights of round "
                f"{started.rounds_done}. To start afresh, give another out."
            )
        return started

    def _started_run(self) -> _StartedRun | None:
        """Return the run in this folder, or None until it has finished a round."""
        refuse_newer_run(self.path)
        if not self._run_file.exists():
            return None
        stored = read_stored(self._run_file)
        try:
            started = _StartedRun.model_validate(stored | {"rounds_done": self._rounds_done()})
        except ValidationError as error:
            raise damaged(self._run_file) from error
        return started if started.rounds_done else None

    def _rounds_done(self) -> int:
        claimed = 0
        with suppress(OSError, ValueError, LookupError, TypeError):  # a run needs no summary
            claimed = int(json.loads(self._summary_file.read_bytes())["rounds_done"])
        lines, _ = read_journal(self.private / JOURNAL)  # read last, as the run may be going on
        done: int = lines[-1]["record"]["round"] if lines else 0
        if claimed > done:
            raise damaged(self.private / JOURNAL)
        return done
