"""`potluck.run`, which simulates a federation from Python, and the result that it returns."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from potluck.api.keywords import separate_code
from potluck.api.table_sources import with_tables_as_files
from potluck.api.torch_module import (
    Datasets,
    TorchModuleTask,
    check_optimizer_factory,
    loader_defaults,
    population_from_datasets,
)
from potluck.core.errors import InputError
from potluck.core.strategy import State
from potluck.core.weights import Weights
from potluck.engine.recipes.parsing import parse_recipe
from potluck.engine.recipes.reading import overlay, recipe_from
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.results.run_folder import RunFolder
from potluck.engine.results.site_models import open_model
from potluck.engine.rounds.journal import RoundRecord
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.evaluation import Scores
from potluck.simulation.population import Population, read_population
from potluck.simulation.run import simulate
from potluck.tasks.module_task import OwnCode
from potluck.tasks.torch_datasets import LossFunction
from potluck.tracking.notebook import summary_html
from potluck.tracking.progress import progress_bar
from potluck.training.devices import restoring_global_state
from potluck.training.settings import OptimizerFactory

_HISTORY_COLUMNS = {
    "round": pa.int64(),
    "site": pa.string(),
    "split": pa.string(),
    "metric": pa.string(),
    "value": pa.float64(),
}


@dataclass(frozen=True)
class Result:
    """The outcome of `run`: the summary, the metrics and the trained model."""

    summary: dict[str, Any] = field(repr=False)
    """The contents of the run's `summary.json`."""
    metrics: dict[str, float]
    """The last model's metrics on the test rows or, if there are none, on all validation rows."""
    model: Any = field(repr=False)
    """The model after the last round, as an `nn.Module` on the CPU and in evaluation mode.

    If you passed a module to `run`, that module is not changed. If you passed one for each site,
    this is a dict of the trained modules. For an analysis, this is whatever the analysis's `load`
    method returns.
    """
    _load_site_model: Callable[[str], nn.Module] = field(repr=False)
    history: pa.Table = field(default=None, repr=False, compare=False)
    """A row for each line of `metrics.jsonl`, as a `pyarrow.Table`.

    Its columns are `round`, `site`, `split`, `metric` and `value`. The site is null in a row that
    is about all sites.
    """

    def site_model(self, site: str) -> nn.Module:
        """Load a site's personalised model. The run must have been given an `out` folder."""
        return self._load_site_model(site)

    def _repr_html_(self) -> str:
        return summary_html(self.summary)


@dataclass(frozen=True)
class FinishedRound:
    """A round that has just been saved, as `run` passes it to its `on_round` function."""

    round: int
    """The round's number, from 1."""
    loss: float | None
    """The mean training loss, or None if the sites reported none."""
    validation: dict[str, float]
    """The metrics over all validation rows. It is empty if the round was not evaluated."""
    test: dict[str, float]
    """The same for the test rows."""
    weights: Weights
    """A copy of the global model's shared tensors."""


def run(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | nn.Module | Callable[[], nn.Module],
    sites: Datasets | None = None,
    *,
    test: Any = None,
    loss: LossFunction | None = None,
    optimizer: OptimizerFactory | None = None,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    baselines: bool = False,
    ray: str | None = None,
    validation: Any = None,
    train: Callable[..., Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    scheduler: Callable[[Any], Any] | None = None,
    on_round: Callable[[FinishedRound], Any] | None = None,
    **settings: Any,
) -> Result:
    """Simulate a federation on this machine, or on a Ray cluster.

    Args:
        recipe: A recipe's path, its settings as a dict, or your own PyTorch module. In place of a
            module, you may give a function that makes one, or a dict with a module for each site.
        sites: A dataset or a DataLoader for each site, in a list or in a dict by the site's name.
            With `data={"partition": ...}`, it is the one dataset to divide. Give it only with a
            module.
        test: The data on which the final metrics are measured: one dataset, or one for each site.
            Give it only with a module.
        loss: A function that takes outputs and targets, and returns the mean loss. Give it only
            with a module. The default is cross-entropy for integer targets, and otherwise the mean
            squared error.
        optimizer: A function that takes parameters and returns a torch optimiser. It replaces
            `local.optimizer`.
        out: The run's folder. Repeating the call resumes the run. Without it, no files are kept.
        workers: The number of processes that train. The default is one for each core, if the job
            is big enough.
        baselines: Whether to also train each site alone, and all data pooled, for comparison.
        ray: The address of a Ray cluster to train on: "HOST:PORT", or "auto".
        validation: One validation dataset, or one for each site. Sites then hold out none of their
            training data. Give it only with a module.
        train: Your own training loop, which a site calls once in each round. It takes the model,
            the site's data and, if you like, a `LoopContext`. It trains the model in place.
        collate_fn: A function that joins a list of a dataset's items into a batch.
        scheduler: A function that takes the optimiser and returns a torch learning-rate scheduler,
            which takes one step after each round.
        on_round: A function that is given a `FinishedRound` after each round. It ends the run by
            returning True.
        settings: Any settings of a recipe, such as `rounds=10` or `local={"lr": 0.1}`. `strategy`
            may also be a name, or an instance of your own class. With a module, `evaluate` may be
            your own evaluation loop, which takes the same as `train` and returns a dict of metrics.
    """
    code, settings = separate_code(
        recipe, settings, optimizer, scheduler, loss=loss, train=train, collate_fn=collate_fn
    )
    if on_round is not None and not callable(on_round):
        raise InputError(f"on_round should be a function, not {on_round!r:.80}.")
    with restoring_global_state(), tempfile.TemporaryDirectory(prefix="potluck-") as scratch:
        folder = Path(scratch, "run") if out is None else Path(out)
        if code:
            parsed, population = _prepare_module(code, settings, folder, sites, validation, test)
        elif sites is None and test is None and validation is None:
            tables = Path(scratch, "tables")
            given: Any = recipe
            if isinstance(recipe, Mapping):
                given = with_tables_as_files(recipe, tables / "recipe")
            parsed = recipe_from(given, with_tables_as_files(settings, tables))
            parsed = RunFolder(folder).keep_defaults(parsed)
            population = read_population(parsed)
        else:
            raise InputError(
                "sites, validation and test go with a module. A recipe names its own, as in "
                'data={"sites": {"north": table_or_path}}.'
            )
        summary = simulate(
            _evaluating_each_round(parsed) if on_round else parsed,
            population,
            folder,
            workers=workers,
            ray=ray,
            baselines=baselines,
            progress=progress_bar,
            report=out is not None,
            should_stop=partial(_ask_callback, on_round) if on_round else None,
        )
        plan, history = summary.plan, _read_history(folder)
        model = plan.learner.load(folder / "model")
        if code and None not in code.models:
            model = {site: _load_site_model(plan, folder, site) for site in plan.sizes("train")}
    load_site_model = partial(_load_site_model, plan, None if out is None else folder.resolve())
    return Result(summary.values, summary.values["metrics"], model, load_site_model, history)


def _prepare_module(
    code: OwnCode, settings: dict[str, Any], folder: Path, sites: Any, validation: Any, test: Any
) -> tuple[Recipe, Population]:
    """Return the recipe and the sites for the user's module and datasets."""
    partition = None
    if isinstance(data := settings.get("data"), Mapping) and "partition" in data:
        settings = settings | {"data": dict(data)}
        partition = settings["data"].pop("partition")
    if code.train and isinstance(code.model, nn.Module):  # the loop's batches go to that device
        device = next(code.model.parameters(), Tensor()).device
        settings = {"device": str(device) if device.type == "cuda" else device.type} | settings
    if not code.train and (local := loader_defaults(sites)):
        settings = overlay({"local": local}, settings)
    recipe = parse_recipe(settings | {"task": TorchModuleTask.of(code)}, Path())
    recipe = RunFolder(folder).keep_defaults(recipe)
    check_optimizer_factory(code, recipe.local.optimizer)
    return recipe, population_from_datasets(recipe, code, sites, partition, validation, test)


def _evaluating_each_round(recipe: Recipe) -> Recipe:
    """Return the recipe with an evaluation in every round, unless it says when to evaluate."""
    if {"every", "rounds"} & set(dict(recipe.written.get("evaluate", {}))):
        return recipe
    return recipe.model_copy(update={"evaluate": recipe.evaluate.model_copy(update={"every": 1})})


def _ask_callback(
    on_round: Callable[[FinishedRound], Any],
    record: RoundRecord,
    state: State,
    scores: Mapping[str, Scores],
) -> bool:
    """Tell the user's function about a round, and return whether it asks to end the run."""
    validation, test = (
        dict(scores[split]["pooled"]) if split in scores else {} for split in ("validation", "test")
    )
    weights = state.weights.map(Tensor.clone)
    answer = on_round(FinishedRound(record["round"], record["loss"], validation, test, weights))
    answer = answer.item() if isinstance(answer, Tensor) and answer.numel() == 1 else answer
    return isinstance(answer, bool | np.bool_) and bool(answer)


def _read_history(run: Path) -> pa.Table:
    lines = (run / "metrics.jsonl").read_bytes().splitlines()
    return pa.Table.from_pylist(list(map(json.loads, lines)), pa.schema(_HISTORY_COLUMNS))


def _load_site_model(plan: RunPlan, run: Path | None, site: str) -> nn.Module:
    if run is None:
        raise InputError("Sites' own models are kept in the run's folder. Give potluck.run an out.")
    folder = open_model(run, site=site).folder
    learner = plan.learner.for_group(plan.groups.get(site)).for_site_model(site)
    with restoring_global_state():
        return cast(nn.Module, learner.load(folder))
