"""The folder that a run leaves, and the test of whether a command belongs to it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from potluck.core import disk
from potluck.core.errors import InputError
from potluck.core.formats import FORMAT, read_stored
from potluck.core.usercode import digest_reference, is_reference
from potluck.engine.protections import findings_of
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.results.checkpoints import JOURNAL, Checkpoints, read_journal
from potluck.engine.results.models import save_model
from potluck.engine.rounds.plan import Plan

LOCK_WAIT_SECONDS = 3
"""Long enough for the workers of a killed run to notice, and end."""

# These may change between two commands of one run. Data is known by its values, not its paths.
_FREE = {
    *("rounds", "device", "threads", "cohort_path", "personal.finetune"),
    *(f"data.{key}" for key in ("root", "path", "sites", "test", "dataset")),
    *(f"evaluate.{key}" for key in ("every", "rounds", "batch_size", "report", "groups")),
    *(f"federation.{key}" for key in ("sites", "quorum", "deadline")),
    *(f"hub.{key}" for key in ("repo", "run", "every", "peers")),
    *(f"tracking.{key}" for key in ("tensorboard", "wandb")),
    "privacy.budget",
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.private = path / "checkpoints"
        self._identity = self.private / "run.json"
        self._summary = path / "summary.json"

    @contextmanager
    def claim(self, recipe: Recipe, fingerprints: Mapping[str, str]) -> Iterator[Checkpoints]:
        """Take the folder for this run, or refuse with nothing changed."""
        self._refuse_strangers()
        lock = FileLock(self.private / "run.lock")
        try:
            self.private.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise InputError(f"Another potluck is running in {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            self._start_or_resume(recipe, _identify(recipe, fingerprints))
            checkpoints = Checkpoints(self.private, self.path / "metrics.jsonl")
            if checkpoints.records:  # find any damage while the old summary still stands
                checkpoints.load(checkpoints.rounds_done)
            disk.write_text(self.path / "recipe.toml", recipe.toml())
            yield checkpoints
        finally:
            lock.release()

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        with disk.replacing(self._summary) as draft, draft.open("w", encoding="utf-8") as file:
            json.dump(summary, file, indent=2)
            file.write("\n")

    def write_models(self, plan: Plan, checkpoints: Checkpoints) -> None:
        rounds = {"model": checkpoints.rounds_done}
        if checkpoints.best:
            rounds["best"] = checkpoints.best["round"]
        for name, round in rounds.items():
            with disk.replacing(self.path / name) as draft:
                save_model(plan, checkpoints.load(round)[0].weights, round, draft)
        state, _ = checkpoints.load(checkpoints.rounds_done)
        self.write_findings(findings_of(plan.recipe, state))

    def write_findings(self, findings: Mapping[str, Any]) -> None:
        for name, finding in findings.items():
            (self.path / "findings").mkdir(exist_ok=True)
            disk.write_text(self.path / "findings" / f"{name}.json", json.dumps(finding))

    def _refuse_strangers(self) -> None:
        if self._identity.exists() or not self.path.exists():
            return
        if self.path.is_dir():
            # A run killed at its very start leaves only its lock, and perhaps a draft.
            ours = {self.private, self.private / "run.lock", self.private / ".run.json.draft"}
            if all(path in ours for path in self.path.rglob("*")):
                return
        raise InputError(f"{self.path} exists and holds no Potluck run. Give another --out.")

    def _start_or_resume(self, recipe: Recipe, identity: dict[str, Any]) -> None:
        if self._identity.exists():
            stored = read_stored(self._identity, "identity")["identity"]
            if done := self._rounds_done():
                self._check_continuation(stored, identity, done, recipe.rounds)
                return
            # No round was ever finished here, so there is nothing to lose.
            for stale in (self.private / JOURNAL, self.path / "model", self.path / "best"):
                disk.remove(stale)
        disk.write_text(self._identity, json.dumps({"format": FORMAT, "identity": identity}))

    def _rounds_done(self) -> int:
        journal = self.private / JOURNAL
        damaged = InputError(f"{journal} is missing or damaged. Restore it, or give another --out.")
        lines, _ = read_journal(journal)
        try:
            done: int = lines[-1]["record"]["round"] if lines else 0
        except (LookupError, TypeError):
            raise damaged from None
        with suppress(OSError, ValueError, LookupError, TypeError):  # a run needs no summary
            if json.loads(self._summary.read_bytes())["rounds_done"] > done:
                raise damaged
        return done

    def _check_continuation(
        self, stored: dict[str, Any], identity: dict[str, Any], done: int, rounds: int
    ) -> None:
        for key in stored | identity:
            before, now = stored.get(key), identity.get(key)
            if before != now:
                change = (
                    f"{key} has changed"
                    if " " in key
                    else f"{key} was {json.dumps(before):.80} and is now {json.dumps(now):.80}"
                )
                raise InputError(
                    f"{self.path} holds a different run: {change}. "
                    "Give another --out, or delete that folder."
                )
        if rounds < done:
            raise InputError(
                f"{self.path} has already run {done} rounds, and rounds is {rounds}. "
                "Raise rounds, or give another --out."
            )


def code_digests(recipe: Recipe) -> dict[str, str]:
    """A digest of each file of the user's code that the recipe names."""
    named = [recipe.model.name, recipe.strategy.name, recipe.task.kind, recipe.data.opener]
    of_groups = [code_digests(recipe.of(group)) for group in recipe.groups]
    return {file: digest for own in of_groups for file, digest in own.items()} | {
        reference.rpartition(":")[0]: digest_reference(reference, recipe.data.root)
        for reference in [*named, *recipe.evaluate.metrics.values()]
        if isinstance(reference, str) and is_reference(reference)
    }


def _identify(recipe: Recipe, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """All that decides the run's result, under the names that a refusal uses."""
    settings: dict[str, Any] = {}
    tables, free = recipe.tables(), set(_FREE)
    for group, own in tables.pop("groups", {}).items():
        tables |= {f"groups.{group}.{name}": own[name] for name in ("data", "task")}
        free |= {f"groups.{group}.{key}" for key in _FREE}
    for name, value in tables.items():
        table = value if isinstance(value, dict) else {"": value}
        settings |= {f"{name}.{key}".rstrip("."): item for key, item in table.items()}
    return (
        {key: value for key, value in settings.items() if key not in free}
        | ({"the number of rounds that share its ε": recipe.rounds} if recipe.privacy else {})
        | {"the list of sources": list(fingerprints)}
        | {f"the data of {name}": digest for name, digest in fingerprints.items()}
        | {f"the code in {file}": digest for file, digest in code_digests(recipe).items()}
    )
