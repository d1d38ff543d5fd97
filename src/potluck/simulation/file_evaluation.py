"""Score a finished model on labelled files, each of which is treated as a site."""

import json
import tempfile
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError, suggest
from potluck.core.run_warnings import WarningLog, listening, warn
from potluck.core.usercode import is_reference
from potluck.data.id_columns import mark_id_columns, person_column
from potluck.data.imaging.paths import with_image_paths
from potluck.data.people import separate_people
from potluck.data.readers import ReadSettings
from potluck.data.sites import SiteData
from potluck.engine.recipes.evaluate_settings import SCORING_KEYS
from potluck.engine.recipes.parsing import parse_recipe
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.results.model_evaluation import (
    STARTING_POINT_KEYS,
    evaluate_model,
    plan_evaluation,
    weights_of,
)
from potluck.engine.results.models import TrainedModel
from potluck.engine.sites.runtime import SiteRuntime
from potluck.engine.sites.splits import add_split, warn_of_unfamiliar_rows
from potluck.engine.sites.states import SiteStates
from potluck.models.huggingface.adapters import is_lora_factor
from potluck.models.spec import NETWORK_FILE
from potluck.simulation.backends.inprocess import InProcessBackend

_RESULT_KEYS = (
    *("metrics", "intervals", "diagnostics", "importance", "evaluated", "site_means"),
    *("sites", "warnings"),
)
_DATA_KEYS = ("group", "unusable", "not_ids")
"""The keys of `[data]` that apply to scoring, besides those that say how a file is read."""


def evaluate_files(
    model: TrainedModel, sources: Mapping[str, object], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the model's results on all the sources together, and under "sites" on each one.

    `sources` has a path or a table in memory for each name. `changes` holds settings from the
    tables `[data]` and `[evaluate]`.
    """
    _check_changes(changes)
    data = dict(changes.get("data", {}))
    scoring = {key: data.pop(key) for key in _DATA_KEYS if key in data}
    warnings = WarningLog()
    with listening(warnings.add), tempfile.TemporaryDirectory(prefix="potluck-") as scratch:
        recipe = _recipe_of(model, scoring, changes.get("evaluate", {}))
        sites = {
            name: _read_site(model, recipe, name, source, data, "group" in scoring)
            for name, source in sources.items()
        }
        runtime = SiteRuntime(recipe, sites, SiteStates(Path(scratch, "sites"), durable=False))
        backend = InProcessBackend(runtime)
        plan = plan_evaluation(recipe, model.card["agreed"], backend)
        weights = weights_of(model, plan.learner)
        for site in sites.values():
            warn_of_unfamiliar_rows(site, recipe.task, plan.agreed)
        runtime.setup(plan.agreed)
        if runtime.trains_network:  # frozen tensors are not among the weights that are sent
            replica, stored = runtime.trainer.replica, model.loaded.state_dict()
            frozen = stored.keys() - weights.keys()
            frozen = set(filter(is_lora_factor, frozen)) if recipe.model.lora else frozen
            replica.model.load_state_dict({name: stored[name] for name in frozen}, strict=False)
        out, checkpoints = Path(scratch, "out"), Path(scratch, "checkpoints")
        summary = evaluate_model(plan, backend, weights, out, checkpoints, {}, warnings)
    return {key: summary[key] for key in _RESULT_KEYS if key in summary}


def _check_changes(changes: Mapping[str, Any]) -> None:
    allowed = [f"data.{key}" for key in (*ReadSettings.model_fields, *_DATA_KEYS)]
    allowed += [f"evaluate.{key}" for key in SCORING_KEYS]
    for name, table in changes.items():
        for key in [f"{name}.{key}" for key in table] if isinstance(table, Mapping) else [name]:
            if key not in allowed:
                raise InputError(f"{key} has no effect on scoring files. {suggest(key, allowed)}")


def _recipe_of(model: TrainedModel, data: Mapping[str, Any], evaluate: Mapping[str, Any]) -> Recipe:
    """Return a recipe that builds the model from its own folder, and scores it as its run did."""
    model.learner  # noqa: B018  (it refuses a model that only the user's own program can build)
    of_run = {}
    if model.run and (path := model.run / "recipe.toml").exists():
        try:
            of_run = tomllib.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error
    person = model.card.get("group") or of_run.get("data", {}).get("group")
    scoring = {k: v for k, v in of_run.get("evaluate", {}).items() if k in SCORING_KEYS}
    scoring.pop("metrics", None)  # their code is not kept with the model
    own = evaluate.get("metrics", {})
    tables = {
        "device": model.device,
        "task": model.card["task"],
        "model": _model_table(model),
        "data": {"group": person, **data},
        "evaluate": scoring | dict(evaluate),
    }
    recipe = parse_recipe(tables, model.folder)
    if own:  # these paths start from the working folder, and the recipe's from the model's
        metrics = {
            name: str(Path(metric).absolute()) if isinstance(metric, str) else metric
            for name, metric in recipe.evaluate.metrics.items()
        }
        changed = recipe.evaluate.model_copy(update={"metrics": metrics})
        recipe = recipe.model_copy(update={"evaluate": changed})
    return recipe


def _model_table(model: TrainedModel) -> dict[str, Any]:
    """Return the model's `[model]` table, without any path that starts from its run's recipe."""
    table = {k: v for k, v in model.card["model"].items() if k not in STARTING_POINT_KEYS}
    if is_reference(table.get("name", "")) and (model.folder / NETWORK_FILE).exists():
        table["name"] = f"{NETWORK_FILE}:{table['name'].rpartition(':')[2]}"
    elif (adapter := model.folder / "adapter_config.json").exists():
        table["name"] = json.loads(adapter.read_bytes())["base_model_name_or_path"]
        table["lora"] = {k: v for k, v in table["lora"].items() if k != "site_ranks"}
    elif (model.folder / "config.json").exists():  # a whole Hugging Face model
        table["name"] = str(model.folder.resolve())
        table.pop("revision", None)
    return table


def _read_site(
    model: TrainedModel,
    recipe: Recipe,
    name: str,
    source: object,
    reading: Mapping[str, Any],
    needs_people: bool,
) -> SiteData:
    """Read a source as the model's sites read theirs, and make all its rows test rows."""
    preparation, person = replace(model.preparation, for_prediction=False), recipe.data.group
    traits = recipe.task.task_traits()
    rows = model.read(source, reading, traits.verbatim_columns)
    rows = with_image_paths(rows, preparation.names_of(traits.image_columns))
    if person and (column := next(filter(rows.has, preparation.names_of([person])), None)):
        rows = separate_people(rows, column)
    elif person and needs_people:
        rows.column(person)  # raises an error that lists the columns
    elif person:
        warn(f"{rows.origin} has no column {person!r}, so each of its rows counts as a person.")
    rows = mark_id_columns(rows, recipe.data.not_ids or ())
    if rows.people is None and (repeated := person_column(rows)):
        warn(
            f"People seem to have several rows each in {rows.origin}, so the intervals are too "
            f"narrow. Set data.group to {repeated!r}."
        )
    prepared = preparation.apply(rows, person)
    if outside := len(rows) - len(prepared):
        warn(
            f"The model's prepare.where leaves out {outside:,} of the {len(rows):,} rows of "
            f"{rows.origin}, so they are not scored."
        )
    return add_split(SiteData({}), "test", prepared, recipe.task, recipe.data, recipe.seed, name)
