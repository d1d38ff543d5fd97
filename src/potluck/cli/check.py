"""`potluck check`, which reads a recipe's data and describes the run without training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from rich.filesize import decimal

from potluck.cli.options import keep_pandas_unloaded
from potluck.cli.output import print_json
from potluck.core.errors import InputError, abbreviate
from potluck.core.run_warnings import WarningLog, listening
from potluck.data.sites import SPLITS
from potluck.engine.recipes.reading import load_recipe, parse_assignments
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.runtime import SiteRuntime
from potluck.simulation.population import read_population
from potluck.simulation.run import prepare_simulation
from potluck.tasks.base import Objective
from potluck.tasks.grouped import GroupObjective
from potluck.tasks.segmentation.cases import CaseFormat
from potluck.tasks.segmentation.task import Segmentation
from potluck.tasks.text.objective import TextObjective
from potluck.tracking.final_tables import MAX_SITES_SHOWN
from potluck.tracking.terminal import (
    print_notice,
    print_result,
    print_table,
    safe_text,
    stdout_console,
)
from potluck.training.devices import keep_freed_memory
from potluck.training.learner import require_network


def check_recipe(
    path: Path,
    changes: list[str],
    as_json: bool,
    home: Path | None = None,
    draw: Path | None = None,
) -> None:
    """Print the rows, columns and model that a recipe would use. `changes` are --set options.

    A recipe that names only a federation's dataset, or any recipe if a member's `home` is given, is
    checked against the columns that the real sites have registered. `draw` is a file for a picture
    of a segmentation's cases.
    """
    warnings = WarningLog()
    with listening(warnings.add):
        recipe = load_recipe(path, parse_assignments(changes))
        data = [recipe.of(group).data for group in recipe.groups or [None]]
        is_remote = home or all(own.dataset and not (own.sites or own.path) for own in data)
        if draw and (is_remote or not isinstance(recipe.task, Segmentation)):
            raise InputError(
                "--draw needs a segmentation of files on this machine, because no picture leaves "
                "a site. An owner can draw their own data with --set data.path=FOLDER."
            )
        if is_remote:
            _check_federation(recipe, home, warnings, as_json)
        else:
            keep_pandas_unloaded(recipe)
            _check_simulation(recipe, warnings, as_json, draw)


def _check_federation(
    recipe: Recipe, home: Path | None, warnings: WarningLog, as_json: bool
) -> None:
    from potluck.network.client import RunClient
    from potluck.network.home import MemberHome

    headers = RunClient(MemberHome(home)).check(recipe)
    if as_json:
        sites: dict[str, Any] = {header.site: {"columns": {}} for header in headers}
        for header in headers:
            sites[header.site]["columns"][header.part] = list(header.types)
        print_json({"sites": sites, "warnings": warnings.texts})
        return
    rows = [[header.site, header.part, len(header.types)] for header in headers]
    print_table("Registered data", ["site", "part", "columns"], rows)
    print_result(
        "Every site has the columns that the recipe needs. To have the sites check their values "
        "too, use `potluck submit --check`."
    )


def _check_simulation(
    recipe: Recipe, warnings: WarningLog, as_json: bool, draw: Path | None
) -> None:
    keep_freed_memory()
    population = read_population(recipe)
    plan, runtime = prepare_simulation(
        recipe, population, states=Path()
    )  # no step here keeps state
    if draw:
        _draw_cases(plan, runtime, draw)
    learner = next(iter(runtime.learners.values()))
    private = learner.initial_private_weights
    model = runtime.trainer.replica.read() if runtime.trains_network else learner.initial_weights()
    shared = model.without(private)
    parameters = sum(tensor.numel() for tensor in shared.parameters.values())
    review = _review_text(runtime.trainer.objective, runtime) if runtime.trains_network else None
    groups = {
        name: _review_objective(_group_objective(runtime, name).own, runtime, name)
        for name in recipe.groups
    }
    if as_json:
        report = {
            "sites": plan.describe_sites(),
            "test_rows": sum(plan.sizes("test").values()),
            "dropped_rows": population.dropped,
            "parameters": parameters,
            "agreed": plan.agreed,
            "warnings": warnings.texts,
        }
        if groups:
            report["groups"] = {name: {"text": own.figures} for name, own in groups.items()}
        print_json(report | ({"text": review.figures} if review else {}))
        return
    rows = [
        [
            f"{site} (unseen)" if site in plan.unseen else site,
            *(n for key, n in counts.items() if key.endswith("_rows")),
        ]
        for site, counts in plan.counts.items()
    ]
    totals = [sum(column) for column in list(zip(*rows, strict=True))[1:-1]]
    if (hidden := len(rows) - MAX_SITES_SHOWN) > 0:
        rows = [*rows[:MAX_SITES_SHOWN], [f"and {hidden} more"]]
    header = ["site", "train", "validation", "test", "dropped"]
    print_table("Rows", header, [*rows, ["all", *totals, population.dropped]])
    for heading, description in plan.learner.describe().items():
        print_result(f"{heading}: {description}")
    size = decimal(sum(tensor.nbytes for tensor in shared.values()))
    kind = "shared" if private else "trained"
    if runtime.trains_network:
        print_result(f"Model: {recipe.model.name}, {parameters:,} {kind} parameters ({size})")
    if recipe.personal.private:
        print_result(f"Private: {abbreviate(list(private))}")
    if review:
        _show_text(review)
    for name, own in groups.items():
        _show_group(name, plan.of(name), runtime, own)


def _draw_cases(plan: RunPlan, runtime: SiteRuntime, path: Path) -> None:
    from potluck.tasks.segmentation.preview import MAX_SITES, draw_cases  # which imports Pillow

    shown = list(plan.sizes("train"))[:MAX_SITES]
    sites = {site: runtime.sites[site].examples["train"] for site in shown}
    try:
        draw_cases(sites, CaseFormat.from_agreement(plan.agreed), path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    print_notice(f"Drew a few training images of {abbreviate(shown)} in {path}.")


@dataclass(frozen=True)
class _TextReview:
    """The figures that `check` shows for a text task: token counts, memory and one example."""

    figures: dict[str, Any]
    example: list[tuple[str, bool]]
    """The example's text in pieces, each with whether the model is trained to produce it."""


def _review_text(objective: Objective, runtime: SiteRuntime) -> _TextReview | None:
    return (
        _review_objective(objective, runtime, None)
        if isinstance(objective, TextObjective)
        else None
    )


def _review_objective(
    objective: TextObjective, runtime: SiteRuntime, group: str | None
) -> _TextReview:
    """Return the token counts, the training memory and one example of a text task.

    They cover the sites of `group`, or all sites if `group` is None.
    """
    site_examples = [data.examples for data in runtime.sites.values() if data.group == group]
    splits = {split: [own[split] for own in site_examples if split in own] for split in SPLITS}
    figures: dict[str, Any] = {
        split: objective.length_statistics(parts) for split, parts in splits.items() if parts
    }
    trainer = require_network(runtime.learners[group]).trainer
    model, batch_size = trainer.replica.model, trainer.settings.batch_size
    memory = max(
        trainer.objective.check_training_memory(model, own, batch_size) or 0
        for own in splits["train"]
    )
    figures |= {"max_length": objective.max_length, "memory_bytes": round(memory)}
    return _TextReview(figures, objective.sample_preview(splits["train"][0]))


def _group_objective(runtime: SiteRuntime, group: str) -> GroupObjective:
    return cast(GroupObjective, require_network(runtime.learners[group]).trainer.objective)


def _show_group(name: str, plan: RunPlan, runtime: SiteRuntime, review: _TextReview) -> None:
    private = runtime.learners[name].initial_private_weights.parameters
    print_result(
        f"\nGroup {name}: {plan.recipe.task.kind}, at {abbreviate(list(plan.counts))}", "bold"
    )
    for heading, description in _group_objective(runtime, name).own.describe().items():
        print_result(f"{heading}: {description}")
    print_result(
        f"Private: {sum(tensor.numel() for tensor in private.values()):,} parameters at each site"
    )
    _show_text(review)


def _show_text(review: _TextReview) -> None:
    figures = review.figures
    print_result(f"Memory: roughly {decimal(figures['memory_bytes'])} to train\n")
    print_table(
        f"Tokens (task.max_length is {figures['max_length']})",
        ["", *figures["train"]],
        [[split, *figures[split].values()] for split in SPLITS if split in figures],
    )
    heading = "An example"
    if any(trained for _, trained in review.example):
        heading += ", with what is trained in [[double brackets]]"
    print_result(heading, "bold")
    for stretch, trained in review.example:
        shown = safe_text(f"[[{stretch}]]", "green") if trained else safe_text(stretch)
        stdout_console.print(shown, end="", soft_wrap=True)
    stdout_console.print()
