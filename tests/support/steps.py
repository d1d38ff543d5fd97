"""The names that travel when a built-in step is called."""

import importlib
import inspect
import pkgutil

import potluck.engine
from potluck.strategies import STRATEGIES
from potluck.tasks import TASKS


def built_in_steps():
    """Each step's arguments, and the fields of its reply."""
    owners = {f"strategy {name}": kind for name, kind in STRATEGIES.items()}
    owners |= {f"task {name}": kind for name, kind in TASKS.items()}
    for found in pkgutil.walk_packages(potluck.engine.__path__, "potluck.engine."):
        for name, kind in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            if kind.__module__ == found.name:
                owners[name.lower()] = kind
    return {
        f"{owner}.{name}": {
            "arguments": sorted(list(inspect.signature(step).parameters)[2:]),
            "fields": sorted(step.reducers),
        }
        for owner, kind in sorted(owners.items())
        for name, step in inspect.getmembers_static(kind, inspect.isfunction)
        if hasattr(step, "reducers")
    }
