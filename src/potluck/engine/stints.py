"""A fit in a call that has a goal: it reports, saves checkpoints, and finishes when it is told."""

import math
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from potluck.core.messages import Message
from potluck.core.progress import Goal
from potluck.core.strategy import Fit, Iteration
from potluck.core.weights import Weights
from potluck.engine.local import Course, Hooks, Trainer
from potluck.engine.overseeing import Work
from potluck.tasks.contract import Examples


@dataclass
class Stint:
    """It runs the training loop in legs, with a checkpoint between each and the next."""

    trainer: Trainer
    goal: Goal
    number: int
    """The fit's place among those of its step."""

    def fit(
        self,
        weights: Weights,
        examples: Examples,
        order: list[Tensor],
        round: int,
        hooks: Hooks,
        course: Course,
    ) -> Fit:
        moments = {} if course.moments is None else course.moments
        done = self._resume(moments) or Fit(weights, 0, 0, 0.0)
        course = replace(course, moments=moments, planned=self._planned(course, len(order)))
        watch = _Watch(self, order, course.settings.accumulate, hooks, done)
        hooks = replace(hooks, after_step=watch.after_step)
        while True:
            leg = replace(course, first=done.steps)
            done = _joined(done, self.trainer.fit(done.weights, examples, order, round, hooks, leg))
            if not watch.has_paused:
                return done
            saved = vars(done) | {"moments": moments, "number": self.number}
            self.trainer.overseer.save(
                saved | {"generators": _generators(self.trainer.compute.device)}
            )

    def _planned(self, course: Course, batches: int) -> int:
        """The steps expected of one site. Before a deadline that is unknown, so the rate holds."""
        settings, goal = course.settings, self.goal
        if goal.samples:
            batches = min(batches, math.ceil(goal.samples / goal.peers / settings.batch_size))
        elif goal.seconds:
            return 1
        return math.ceil(batches / settings.accumulate)

    def _resume(self, moments: dict[str, Message]) -> Fit | None:
        saved, ranks = self.trainer.overseer.load(), self.trainer.ranks
        saved = ranks.broadcast(saved) if ranks else saved
        if not saved or saved["number"] != self.number:
            return None
        moments.update(saved["moments"])
        _restore_generators(saved["generators"], self.trainer.compute.device)
        return Fit(saved["weights"], saved["steps"], saved["examples"], saved["loss"])


class _Watch:
    """After each step, it decides whether the fit goes on, pauses for a checkpoint, or ends."""

    def __init__(
        self, stint: Stint, order: list[Tensor], accumulate: int, hooks: Hooks, done: Fit
    ) -> None:
        self.has_paused = False
        self._stint = stint
        self._order = order
        self._accumulate = accumulate
        self._own_hook = hooks.after_step
        self._samples = self._samples_before = done.examples
        self._losses: Tensor | float = done.loss * done.steps
        self._started = time.monotonic()

    def after_step(self, now: Iteration) -> None:
        if self._own_hook:
            self._own_hook(now)
        trainer, goal = self._stint.trainer, self._stint.goal
        overseer, ranks = trainer.overseer, trainer.ranks
        seconds = time.monotonic() - self._started
        work = self._count(now, seconds)
        ends = overseer.is_enough(work, goal) or seconds >= (goal.seconds or math.inf)
        pauses = overseer.wants_checkpoint(goal)
        if ranks:
            ends, pauses = ranks.broadcast([ends, pauses])
        ends = ends or now.stopped or work.steps * self._accumulate >= len(self._order)
        self.has_paused = pauses and not ends
        if ends or pauses:
            now.stop()

    def _count(self, now: Iteration, seconds: float) -> Work:
        steps, first = now.number + 1, now.number * self._accumulate
        self._samples += sum(map(len, self._order[first : first + self._accumulate]))
        speed = (self._samples - self._samples_before) / max(seconds, 1e-6)
        if now.loss is None:
            return Work(steps, self._samples, speed, lambda: None)
        losses = self._losses = self._losses + now.loss.float()
        return Work(steps, self._samples, speed, lambda: float(losses) / steps)


def _joined(before: Fit, leg: Fit) -> Fit:
    """A leg counts steps and examples from the start of the fit, but its loss is its own."""
    if not before.steps:
        return leg
    return replace(leg, loss=leg.loss + (before.loss - leg.loss) * before.steps / leg.steps)


def _generators(device: torch.device) -> dict[str, Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def _restore_generators(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"].clone())
    if device.type in states.keys() - {"cpu"}:
        torch.get_device_module(device).set_rng_state(states[device.type].clone(), device)
