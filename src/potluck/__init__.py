"""Train one model on data that stays with its owners.

The names in `__all__` are the public interface. Among them are the packages `strategies` and
`tasks`, whose own `__all__` lists the built-in classes. Every other module and name is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from potluck.core.lazy_imports import import_name

if TYPE_CHECKING:
    from potluck import strategies, tasks
    from potluck.api.client import Client
    from potluck.api.evaluate import evaluate
    from potluck.api.hub import Hub, wandb_progress
    from potluck.api.predict import predict, read_table
    from potluck.api.run import FinishedRound, Result, run
    from potluck.core.disclosure_rules import DisclosureRules
    from potluck.core.errors import InputError, PotluckError, RunError
    from potluck.core.messages import Message
    from potluck.core.progress import Goal
    from potluck.core.reducers import Gather, Mean, Sum
    from potluck.core.settings import Settings
    from potluck.core.setup import Agreement, Setup
    from potluck.core.steps import Federation, Outcome, Reducer, Reply, step
    from potluck.core.strategy import (
        Fit,
        Gradient,
        Iteration,
        Site,
        State,
        Strategy,
        StrategyTraits,
    )
    from potluck.core.weights import Weights
    from potluck.data.examples import Batch, Examples
    from potluck.data.rows import Rows
    from potluck.models.settings import LoraSettings, ModelSettings
    from potluck.tasks.analysis import Analysis
    from potluck.tasks.base import CheckedColumns, DataSite, Objective, Task, TaskTraits
    from potluck.tasks.learner import Learner, Observer, Tally
    from potluck.tasks.module_task import ModuleTask, OwnCode
    from potluck.training.own_loop import LoopContext

__all__ = [
    "Agreement",
    "Analysis",
    "Batch",
    "CheckedColumns",
    "Client",
    "DataSite",
    "DisclosureRules",
    "Examples",
    "Federation",
    "FinishedRound",
    "Fit",
    "Gather",
    "Goal",
    "Gradient",
    "Hub",
    "InputError",
    "Iteration",
    "Learner",
    "LoopContext",
    "LoraSettings",
    "Mean",
    "Message",
    "ModelSettings",
    "ModuleTask",
    "Objective",
    "Observer",
    "Outcome",
    "OwnCode",
    "PotluckError",
    "Reducer",
    "Reply",
    "Result",
    "Rows",
    "RunError",
    "Settings",
    "Setup",
    "Site",
    "State",
    "Strategy",
    "StrategyTraits",
    "Sum",
    "Tally",
    "Task",
    "TaskTraits",
    "Weights",
    "evaluate",
    "predict",
    "read_table",
    "run",
    "step",
    "strategies",
    "tasks",
    "wandb_progress",
]

# A name is imported on first use, so that `potluck --help` does not wait for PyTorch.
_PUBLIC_PACKAGES = ("strategies", "tasks")
_NAMES_BY_MODULE = {
    "api.client": ("Client",),
    "api.evaluate": ("evaluate",),
    "api.hub": ("Hub", "wandb_progress"),
    "api.predict": ("predict", "read_table"),
    "api.run": ("FinishedRound", "Result", "run"),
    "core.disclosure_rules": ("DisclosureRules",),
    "core.errors": ("InputError", "PotluckError", "RunError"),
    "core.messages": ("Message",),
    "core.progress": ("Goal",),
    "core.reducers": ("Gather", "Mean", "Sum"),
    "core.settings": ("Settings",),
    "core.setup": ("Agreement", "Setup"),
    "core.steps": ("Federation", "Outcome", "Reducer", "Reply", "step"),
    "core.strategy": (
        "Fit",
        "Gradient",
        "Iteration",
        "Site",
        "State",
        "Strategy",
        "StrategyTraits",
    ),
    "core.weights": ("Weights",),
    "data.examples": ("Batch", "Examples"),
    "data.rows": ("Rows",),
    "models.settings": ("LoraSettings", "ModelSettings"),
    "tasks.analysis": ("Analysis",),
    "tasks.base": ("CheckedColumns", "DataSite", "Objective", "Task", "TaskTraits"),
    "tasks.learner": ("Learner", "Observer", "Tally"),
    "tasks.module_task": ("ModuleTask", "OwnCode"),
    "training.own_loop": ("LoopContext",),
}


if not TYPE_CHECKING:  # a type checker that saw this function would accept any name

    def __getattr__(name: str) -> Any:
        if name in _PUBLIC_PACKAGES:
            return importlib.import_module(f"potluck.{name}")
        return import_name(__name__, _NAMES_BY_MODULE, name)


def __dir__() -> list[str]:
    return __all__
