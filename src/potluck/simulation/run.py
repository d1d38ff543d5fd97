"""Simulate a recipe on this machine or a cluster, and write the results to the run's folder."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from potluck.core.errors import InputError
from potluck.core.run_warnings import WarningLog, listening, warn
from potluck.core.setup import Agreement
from potluck.data.sites import SiteData
from potluck.engine.recipes.base_model import check_base_fits
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.unseen import unseen_names, with_unseen_drawn
from potluck.engine.results.run_folder import RunFolder
from potluck.engine.results.site_models import save_site_models
from potluck.engine.results.summary import RunSummary
from potluck.engine.rounds.coordinator import Coordinator, Progress, StopRule, no_progress
from potluck.engine.rounds.importance import measure_importance
from potluck.engine.rounds.local_scaling import LocallyScaledTables
from potluck.engine.rounds.lone_training import batches_per_round
from potluck.engine.rounds.plan import RunPlan, rows_in
from potluck.engine.rounds.planning import check_data, make_plan
from potluck.engine.sites.runtime import SiteRuntime
from potluck.engine.sites.states import SiteStates
from potluck.engine.sites.torchrun import DataSource, FollowerRanks, make_runtime, threads_per_rank
from potluck.kernels import compiled_kernels
from potluck.protections.settings import AggregationSettings
from potluck.simulation.backends.inprocess import InProcessBackend
from potluck.simulation.baselines.gains import GainMeter
from potluck.simulation.baselines.own_rounds import OwnRoundsBaselines
from potluck.simulation.baselines.training import (
    BaselineTrainer,
    group_baselines,
)
from potluck.simulation.cross_validation import check_folds, cross_validate
from potluck.simulation.lazy_population import LazyPopulation
from potluck.simulation.placement import Placement, ResourceRequest
from potluck.simulation.population import Population, count_labels, read_population
from potluck.simulation.vectorized.eligibility import MIN_ROUND_SITES
from potluck.simulation.vectorized.execution import ExecutionMode
from potluck.tracking.callbacks import RunCallbacks
from potluck.tracking.report.run_report import report_on_exit
from potluck.training.devices import CPU, keep_freed_memory

log = logging.getLogger(__name__)


def prepare_simulation(
    recipe: Recipe, population: Population, states: Path, agreed: Agreement | None = None
) -> tuple[RunPlan, SiteRuntime]:
    """Return the run's plan, and a runtime that holds all sites and is ready to train.

    `states` is the folder for the sites' saved states. `agreed` holds the labels and scaling of a
    run that is being resumed. No file is written yet, so wrong input shows before the run folder is
    made.
    """
    torch.set_num_threads(1)
    check_base_fits(recipe, agreed)
    sites = population.sites
    counts = sites.counts() if isinstance(sites, LazyPopulation) else {}
    can_train = rows_in(counts, "train") or [site for site, data in sites.items() if data.size]
    recipe = with_unseen_drawn(recipe, can_train)
    source = DataSource("population", {}, population.fingerprints)
    runtime = make_runtime(recipe, sites, SiteStates(states, durable=False), source)
    if (is_checked := bool(population.undivided)) and agreed is None:
        _check_undivided(recipe, population.undivided, runtime.states)
    population.undivided = {}  # a second copy of all rows, which only the checks needed
    if isinstance(sites, LazyPopulation):
        representatives = InProcessBackend(
            SiteRuntime(recipe, sites.representatives(unseen_names(recipe)), runtime.states)
        )
        plan = make_plan(recipe, representatives, counts, agreed=agreed, is_checked=is_checked)
    else:
        plan = make_plan(recipe, InProcessBackend(runtime), agreed=agreed, is_checked=is_checked)
    for warning in plan.learner.warnings():
        warn(warning)
    runtime.setup(plan.agreed)
    runtime.warn_of_small_sites()
    population.sites = {}  # the runtime has the examples, so the rows can go
    return plan, runtime


def _check_undivided(recipe: Recipe, sources: Mapping[str, SiteData], states: SiteStates) -> None:
    """Check a partition's source as one site, which is too few for a secure sum."""
    recipe = recipe.model_copy(update={"aggregation": AggregationSettings()})
    check_data(recipe, InProcessBackend(SiteRuntime(recipe, sources, states)))


def simulate(
    recipe: Recipe,
    population: Population,
    out: Path,
    *,
    workers: int | None = None,
    ray: str | None = None,
    baselines: bool = False,
    progress: Progress = no_progress,
    report: bool = True,
    should_stop: StopRule | None = None,
) -> RunSummary:
    """Start or resume the run in `out`, and return its summary."""
    warnings = WarningLog(population.warnings)
    with listening(warnings.add):
        _check_options(recipe, baselines, has_workers=bool(workers or ray))
        folder = RunFolder(out)
        resources = ResourceRequest(1 if FollowerRanks.current else workers, ray)
        baselines = baselines or folder.has_baselines(recipe.rounds)
        keep_freed_memory()
        rows = population.sites
        agreed = folder.agreement(recipe, population.fingerprints)
        plan, runtime = prepare_simulation(recipe, population, folder.private / "sites", agreed)
        _check_held_out_rows(plan, baselines)
        check_folds(plan)
    tables = LocallyScaledTables.of(plan, rows) if baselines and runtime.trains_network else None
    labels = count_labels(recipe, rows)
    del rows
    with listening(warnings.add), resources.connected():
        placement = (
            _torchrun_placement(runtime)
            if runtime.ranks
            else resources.placement_for(plan, runtime)
        )
        facts = _simulation_facts(population, runtime, placement)
        with (
            folder.claim(recipe, population.fingerprints, plan.agreed) as checkpoints,
            report_on_exit(out) if report else nullcontext(),
            RunSummary(folder, plan, checkpoints, facts, warnings) as summary,
        ):
            warnings.keep_in(folder.private)
            folder.write_findings({"labels": labels} if labels else {})
            # With fewer sites, or without a network, sites always work in turn.
            if plan.cohort_size >= MIN_ROUND_SITES and not recipe.is_analysis:
                mode = placement.mode
                log.info("Training takes the %s path: %s.", mode.name, mode.reason)
            with (
                RunCallbacks(plan, folder, checkpoints, out.resolve().name) as callbacks,
                placement.backend(plan, runtime) as backend,
                checkpoints.writing_behind(runtime.states),
            ):
                run = Coordinator(plan, backend, checkpoints)
                summary.scores = run.run(
                    callbacks.wrap_progress(progress),
                    start=callbacks.start,
                    should_stop=should_stop,
                )
                summary.assessments = run.assess(summary.scores)
                facts |= measure_importance(run)
            if recipe.evaluate.folds:
                run_fold = partial(_simulate_fold, workers=workers, ray=ray, progress=progress)
                facts["folds"] = cross_validate(plan, out, run_fold, warnings.texts)
            save_site_models(plan, runtime.states, run.final_versions, checkpoints.rounds_done, out)
            # The baselines get as many rounds as the run took. An analysis ends its own.
            is_short = checkpoints.rounds_done < recipe.rounds
            if is_short and (runtime.trains_network or checkpoints.has_stopped_early):
                taken = plan.recipe.model_copy(update={"rounds": checkpoints.rounds_done})
                plan = replace(plan, recipe=taken)
            if baselines:
                meter, private = GainMeter(run, runtime), folder.private
                if not runtime.trains_network:
                    others = OwnRoundsBaselines(plan, runtime.sites, private, progress, meter)
                    summary.baselines = others.scores()
                elif recipe.groups:
                    summary.baselines = group_baselines(
                        plan, runtime, private, resources, progress, meter
                    )
                else:
                    trainer = BaselineTrainer(plan, runtime, private, resources, progress, meter)
                    summary.baselines = {"alone": trainer.alone(tables), "pooled": trainer.pooled()}
                if summary.baselines:
                    summary.gains = meter.gains()
    return summary


def _simulate_fold(
    recipe: Recipe, out: Path, title: str, progress: Progress, **resources: Any
) -> dict[str, Any]:
    """Simulate one fold of a cross-validation, and return its summary."""

    def titled(_: str, done: int, total: int | None) -> Any:
        return progress(title, done, total)

    with listening(lambda warning: None):  # the population keeps its warnings for the summary
        population = read_population(recipe)
    return simulate(recipe, population, out, progress=titled, report=False, **resources).values


def _check_options(recipe: Recipe, baselines: bool, has_workers: bool) -> None:
    if FollowerRanks.current and has_workers:
        raise InputError("Under torchrun, the ranks are the workers. Remove --workers and --ray.")
    if FollowerRanks.current and recipe.evaluate.folds:
        raise InputError("Under torchrun, run each data.fold yourself. Remove evaluate.folds.")
    if recipe.federation.evaluates or recipe.federation.continues:
        raise InputError("federation.evaluates and federation.continues are for real sites.")
    if recipe.hub and recipe.hub.start and baselines:
        raise InputError("The baselines would start from nothing, unlike a run with hub.start.")
    if recipe.hub and recipe.hub.peers:
        warn("Only real sites publish to hub.peers. Simulated ones do not.")


def _check_held_out_rows(plan: RunPlan, baselines: bool) -> None:
    if baselines:
        # This raises if the baselines cannot get equally many batches.
        batches_per_round(plan.recipe, plan.cohort_size)
    if not plan.sizes(plan.headline_split):
        problem = "No rows are held out: raise data.validation, or set data.test."
        if baselines:
            raise InputError(f"The baselines need rows to be measured on. {problem}")
        if not plan.recipe.is_analysis:
            warn(f"The model will not be measured. {problem}")


def _simulation_facts(
    population: Population, runtime: SiteRuntime, placement: Placement
) -> dict[str, object]:
    """Return the entries that only a simulation adds to the summary."""
    device = runtime.trainer.compute.device if runtime.trains_network else CPU
    machine = {"device": str(device), **placement.describe(), "kernels": bool(compiled_kernels())}
    if runtime.trains_network and placement.threads == 1 and not placement.mode.block_size:
        machine["fused_layers"] = list(runtime.trainer.fused_layers)
    return {
        "fingerprints": population.fingerprints,
        "dropped_rows": population.dropped,
        **({"prepared": population.prepared} if population.prepared else {}),
        "machine": machine | ({"ranks": runtime.ranks.size} if runtime.ranks else {}),
    }


def read_sites_at_rank(recipe: Recipe) -> tuple[Mapping[str, SiteData], dict[str, str]]:
    """Return the sites and their sources' fingerprints. Under torchrun, all ranks but 0 call it."""
    population = read_population(recipe)
    return population.sites, population.fingerprints


def _torchrun_placement(runtime: SiteRuntime) -> Placement:
    mode = ExecutionMode(0, "the ranks train one site at a time, together")
    return Placement(1, threads_per_rank(runtime), mode)
