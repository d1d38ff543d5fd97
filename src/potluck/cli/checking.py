"""`potluck check`."""

import json
from pathlib import Path

from potluck.engine.recipe import Recipe
from potluck.simulation.population import read_population
from potluck.simulation.simulate import prepare
from potluck.tracking.outcome import MOST_SITES_SHOWN
from potluck.tracking.terminal import say, show_table


def check_recipe(recipe: Recipe, as_json: bool) -> None:
    population = read_population(recipe)
    plan, host = prepare(recipe, population, states=Path())  # no step here keeps state
    shared = host.trainer.replica.read()
    parameters = sum(tensor.numel() for tensor in shared.parameters.values())
    if as_json:
        report = {
            "sites": plan.describe_sites(),
            "test_rows": sum(plan.sizes("test").values()),
            "dropped_rows": population.dropped,
            "parameters": parameters,
            "agreed": plan.agreed,
            "warnings": plan.objective.warnings(),
        }
        print(json.dumps(report, indent=2))
        return
    rows = [[site, *counts.values()] for site, counts in plan.counts.items()]
    totals = [sum(column) for column in list(zip(*rows, strict=True))[1:-1]]
    if (hidden := len(rows) - MOST_SITES_SHOWN) > 0:
        rows = [*rows[:MOST_SITES_SHOWN], [f"and {hidden} more"]]
    header = ["site", "train", "validation", "test", "dropped"]
    show_table("Rows", header, [*rows, ["all", *totals, population.dropped]])
    for heading, description in plan.objective.describe().items():
        say(f"{heading}: {description}")
    megabytes = sum(tensor.nbytes for tensor in shared.values()) / 1e6
    say(f"Model: {recipe.model.name}, {parameters:,} trained parameters ({megabytes:.2g} MB)")
