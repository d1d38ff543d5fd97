"""A sweep: a run for each combination of some settings and seeds, compared by validation."""

import hashlib
import json
import logging
import math
import multiprocessing
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import reduce
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from potluck.core import disk
from potluck.core.errors import InputError, RunError
from potluck.engine.recipes.reading import load_recipe, overlay
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.results.run_folder import RunFolder
from potluck.simulation.backends.workers import can_fork
from potluck.simulation.population import read_population
from potluck.simulation.run import simulate
from potluck.tasks.metric_names import LOWER_IS_BETTER
from potluck.training.devices import cores, find_device

SWEEP_FILE = "sweep.json"


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep."""

    path: Path
    """The recipe's file."""
    choice: Mapping[str, Any]
    """The value of each setting that the sweep varies, by its dotted key."""
    changes: Mapping[str, Any]
    """All changes to the recipe's tables, with those values and the seed."""
    out: Path

    def recipe(self) -> Recipe:
        return RunFolder(self.out).keep_defaults(load_recipe(self.path, self.changes))


@dataclass(frozen=True)
class SweepOutcome:
    """The last value of a run's validation metric and its summary, or the error that ended it."""

    value: float | None = None
    summary: Mapping[str, Any] | None = None
    error: str | None = None


def run_sweep(
    path: Path,
    settings: Mapping[str, Any],
    seeds: int,
    out: Path,
    jobs: int | None,
    on_done: Callable[[SweepRun, SweepOutcome, int, int], None],
) -> dict[str, Any]:
    """Start or resume all runs, write `sweep.json`, and return its content.

    `settings` holds changes to the recipe's tables, in which each list gives the values to try.
    `on_done` is given each run that ends, its outcome, and the numbers of runs done and in all.
    """
    runs = plan_sweep(path, settings, seeds, out)
    recipes = [run.recipe() for run in runs]  # so that a wrong value shows before any training
    metric = _common_metric(recipes)
    if out.exists() and not (out / SWEEP_FILE).exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists and holds no sweep. Give another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        disk.write_text(out / SWEEP_FILE, json.dumps({"status": "running"}))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
    if jobs is None:  # runs that share a GPU could exhaust its memory
        jobs = cores() if find_device(recipes[0].device).type == "cpu" else 1
    outcomes: dict[Path, SweepOutcome] = {}
    for run, outcome in _run_all(runs, min(jobs, len(runs))):
        outcomes[run.out] = outcome
        on_done(run, outcome, len(outcomes), len(runs))
    comparison = _compare(runs, outcomes, metric)
    disk.write_text(out / SWEEP_FILE, json.dumps(comparison, indent=2) + "\n")
    return comparison


def plan_sweep(path: Path, settings: Mapping[str, Any], seeds: int, out: Path) -> list[SweepRun]:
    """Return the runs of a sweep. A run's folder depends only on its own values and its seed."""
    varied = dict(_lists_in(settings))
    if "seed" in varied:
        raise InputError("To try several seeds, give --seeds N in place of a list for seed.")
    for key, values in varied.items():
        if not values or len(set(map(repr, values))) < len(values):
            raise InputError(f"--set {key} should list one or more values, and none twice.")
        if key.startswith(("data.validation", "data.test")) and len(values) > 1:
            raise InputError(f"Runs with different {key} are scored on different rows. Keep one.")
    runs = []
    for chosen in product(*varied.values()):
        choice = dict(zip(varied, chosen, strict=True))
        changes = reduce(overlay, map(_as_tables, choice, chosen), settings)
        first = load_recipe(path, changes).seed
        for seed in range(first, first + seeds):
            folder = out / _folder_name(choice) / f"seed-{seed}"
            runs.append(SweepRun(path, choice, {**changes, "seed": seed}, folder))
    return runs


def _lists_in(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for key, value in tables.items():
        if isinstance(value, list):
            yield prefix + key, value
        elif isinstance(value, Mapping):
            yield from _lists_in(value, f"{prefix}{key}.")


def _as_tables(key: str, value: Any) -> Any:
    return reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)


def _folder_name(choice: Mapping[str, Any]) -> str:
    """Return a readable name for some values. It gets a digest if it had to be simplified."""
    name = ",".join(f"{key}={value}" for key, value in sorted(choice.items())) or "recipe"
    plain = re.sub(r"[^a-z0-9_.,=-]+", "-", name.lower())[:100]
    return name if plain == name else f"{plain}+{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _common_metric(recipes: Sequence[Recipe]) -> str:
    """Return the validation metric by which the runs are compared."""
    for recipe in recipes:
        parts = map(recipe.of, recipe.groups or [None])
        if recipe.data.train_on_validation or not any(part.data.validation for part in parts):
            raise InputError(
                "A sweep compares its runs on validation rows that they did not train on. Set "
                "data.validation, and leave out data.train_on_validation."
            )
        if recipe.hub and recipe.hub.repo:
            raise InputError("All runs of a sweep would publish to one hub.repo. Remove it.")
    if len(metrics := {recipe.evaluate.best for recipe in recipes}) > 1:
        raise InputError("A sweep compares its runs by evaluate.best, so that cannot vary.")
    return metrics.pop()


def _run_all(runs: Sequence[SweepRun], jobs: int) -> Iterator[tuple[SweepRun, SweepOutcome]]:
    """Yield each run as it ends. With fewer runs than cores, each run gets several workers."""
    if jobs == 1:
        yield from ((run, _run_one(run, None)) for run in runs)
        return
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("fork" if can_fork(1) else "spawn")
    with ProcessPoolExecutor(jobs, context, _start_job_process) as pool:
        workers = max(1, cores() // jobs) if jobs == len(runs) and can_fork(1) else 1
        futures = {pool.submit(_run_one, run, workers): run for run in runs}
        try:
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        except BrokenProcessPool:
            raise RunError(
                "A run's process has ended, perhaps for lack of memory. The same command resumes "
                "the sweep, and fewer --jobs need less."
            ) from None
        finally:  # after an error or Ctrl-C, every run resumes from its last finished round
            for process in set(multiprocessing.active_children()) - others:
                process.kill()


def _start_job_process() -> None:
    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    logging.getLogger("potluck").setLevel(logging.ERROR)  # the sweep shows each warning once


def _run_one(run: SweepRun, workers: int | None) -> SweepOutcome:
    """Start or resume one run. A failure, such as a diverging loss, does not end the sweep."""
    recipe = run.recipe()
    try:
        summary = simulate(recipe, read_population(recipe), run.out, workers=workers)
    except RunError as error:
        return SweepOutcome(error=str(error))
    if "validation" not in summary.scores:
        raise InputError("The sites have no validation rows, so the runs cannot be compared.")
    value = summary.scores["validation"]["pooled"][recipe.evaluate.best]
    return SweepOutcome(value, summary.values)


def _compare(
    runs: Sequence[SweepRun], outcomes: Mapping[Path, SweepOutcome], metric: str
) -> dict[str, Any]:
    """Return the combinations from best to worst. Those with a failed run come last."""
    by_folder: dict[Path, list[SweepRun]] = {}
    for run in runs:
        by_folder.setdefault(run.out.parent, []).append(run)
    combinations: list[dict[str, Any]] = []
    for folder, own in by_folder.items():
        ends = [outcomes[run.out] for run in own]
        values = [end.value for end in ends if end.value is not None]
        is_whole = len(values) == len(ends)
        combinations.append(
            {
                "settings": dict(own[0].choice),
                "folder": folder.name,
                "mean": fmean(values) if is_whole else None,
                "sd": stdev(values) if is_whole and len(values) > 1 else None,
                "runs": [
                    {"seed": run.changes["seed"], "value": end.value}
                    | ({"error": end.error} if end.error else {})
                    for run, end in zip(own, ends, strict=True)
                ],
            }
        )
    sign = 1 if metric.rpartition("/")[2] in LOWER_IS_BETTER else -1
    combinations.sort(key=lambda own: math.inf if own["mean"] is None else sign * own["mean"])
    summaries = [summary for run in runs if (summary := outcomes[run.out].summary)]
    warnings = [text for summary in summaries for text in summary.get("warnings", [])]
    if any("privacy" in summary for summary in summaries):
        warnings.append("Each run's ε covers that run alone, and not the choice among the runs.")
    return {
        "status": "done",
        "metric": metric,
        "split": "validation",
        "best": combinations[0]["settings"] if combinations[0]["mean"] is not None else None,
        "combinations": combinations,
        "warnings": list(dict.fromkeys(warnings)),
    }
