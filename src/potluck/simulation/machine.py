"""Decide how much of this machine a simulation uses."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import mean

import torch

from potluck.core.errors import InputError
from potluck.engine.calls import Backend
from potluck.engine.devices import cores, default_threads
from potluck.engine.host import Host
from potluck.engine.plan import Plan
from potluck.simulation.cohort.path import Route
from potluck.simulation.inprocess import InProcess
from potluck.simulation.workers import Workers, can_fork

# Rough costs on one core. They only have to tell jobs of milliseconds from jobs of seconds.
SECONDS_PER_STEP = 3e-4
SECONDS_PER_ROW_AND_VALUE = 1.5e-10
WORTH_FORKING_SECONDS = 1.0
WORTH_SPAWNING_SECONDS = 20.0


@dataclass(frozen=True)
class Share:
    workers: int
    """1 means this process alone."""
    threads: int
    route: Route

    def describe(self) -> dict[str, object]:
        path = {"path": self.route.name, "path_reason": self.route.reason}
        return {"workers": self.workers, "threads": self.threads, **path}

    @contextmanager
    def backend(self, plan: Plan, host: Host) -> Iterator[Backend]:
        torch.set_num_threads(self.threads)
        if self.workers == 1:
            yield InProcess(host, self.route)
        else:
            with Workers(
                host, self.route, plan.sizes("train"), self.workers, self.threads
            ) as workers:
                yield workers


def share_machine(plan: Plan, host: Host, workers: int | None) -> Share:
    values = sum(parameter.numel() for parameter in host.trainer.replica.model.parameters())
    threads = plan.recipe.threads or default_threads(values, plan.cohort_size)
    if workers is None:
        worthwhile = WORTH_FORKING_SECONDS if can_fork(host, threads) else WORTH_SPAWNING_SECONDS
        on_cpu = host.trainer.compute.device.type == "cpu"
        gains = os.name == "posix" and on_cpu and _training_seconds(plan, values) > worthwhile
        workers = max(1, cores() // threads) if gains else 1
    elif workers < 1:
        raise InputError(f"workers is {workers}, but should be 1 or more.")
    elif workers > 1 and os.name != "posix":
        raise InputError("Worker processes need Linux or macOS. Use one worker, or WSL.")
    return Share(min(workers, plan.cohort_size), threads, Route.choose(plan, host))


def _training_seconds(plan: Plan, values: int) -> float:
    local = plan.recipe.local
    rows = mean(plan.sizes("train").values())
    steps = local.steps or (local.epochs or 1) * math.ceil(rows / local.batch_size)
    step = SECONDS_PER_STEP + SECONDS_PER_ROW_AND_VALUE * min(rows, local.batch_size) * values
    return plan.recipe.rounds * plan.cohort_size * steps * step
