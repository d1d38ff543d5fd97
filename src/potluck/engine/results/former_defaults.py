"""Former defaults that a run's identity mistakes for values that the user wrote.

An object from Python, such as `FedEMA()`, counts a default that its validator filled in as given.
A name that stands for a table, as in `intake = "fedema"`, counts as giving all of the table's keys.
So a change of such a default has to be listed here, or a run that began with it could not resume.
"""

from collections.abc import Mapping
from typing import Any

from potluck.engine.recipes.recipe import Recipe
from potluck.engine.results.identity import Key, RunIdentity

_FORMER_AND_PRESENT: dict[Key, tuple[float, float]] = {
    ("strategy", "tau"): (0.7, 0.25),
    ("strategy", "intake", "tau"): (0.7, 0.25),
    ("task", "momentum"): (0.99, 0.9),
    ("task", "augment", "crop"): (0.08, 0.7),
    ("task", "augment", "strength"): (1.0, 0.5),
}


def former_defaults(started: RunIdentity, recipe: Recipe) -> dict[Key, Any]:
    """Return the listed defaults that the run began with, and that the recipe leaves open."""
    tables = recipe.tables()
    return {
        key: former
        for key, (former, present) in _FORMER_AND_PRESENT.items()
        if (_value_at(started.settings, key), _value_at(tables, key)) == (former, present)
        and _value_at(recipe.written, key) is None
    }


def _value_at(tables: Any, key: Key) -> Any:
    """Return a key's value in nested tables, or None if no table holds it."""
    for name in key:
        tables = tables.get(name) if isinstance(tables, Mapping) else None
    return tables
