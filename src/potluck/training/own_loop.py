"""The user's own training and evaluation loops, which take the place of Potluck's."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from potluck.core import messages
from potluck.core.errors import InputError
from potluck.core.messages import Message
from potluck.core.run_warnings import warn
from potluck.core.strategy import Fit, Site
from potluck.core.weights import Weights
from potluck.data.examples import Examples
from potluck.data.torch_examples import DatasetExamples
from potluck.tasks.module_task import takes_context
from potluck.tasks.torch_datasets import DatasetObjective
from potluck.training.devices import CPU
from potluck.training.trainer import FitConfig, FitHooks, Trainer

# Keys in a site's state. They are stored, so they never change.
_LOOP_STATE = "potluck.loop"
_LOADER_GENERATOR = "potluck.loader_generator"


class LoopContext:
    """What your own `train` or `evaluate` function gets, besides the model and the data."""

    site: str
    """The site's name."""
    round: int
    """The round's number, from 1. An evaluation before any training is in round 0."""
    rounds: int
    """The number of rounds in the whole run."""
    device: torch.device
    """The device that the model is on. Move your batches there."""

    def __init__(self, site: Site, rounds: int) -> None:
        self.site, self.round, self.rounds, self.device = site.name, site.round, rounds, site.device
        self._site = site
        self._reports: list[tuple[float | None, int | None]] = []

    @cached_property
    def state(self) -> dict[Any, Any]:
        """Values that stay at the site, and last across rounds and restarts.

        It takes tensors, numbers, text, lists and dicts, so an optimiser's `state_dict()` fits. Its
        tensors come back on the CPU. Only the changes that `train` makes are kept.
        """
        return dict(_from_message(self._site.state.get(_LOOP_STATE, {"dict": []})))

    def report(self, loss: float | Tensor | None = None, examples: int | None = None) -> None:
        """Record a mean training loss, and the number of examples that it is a mean over.

        Call it once, or after each batch. The round's loss is the mean of all reports, weighted by
        their examples. Sites are weighted by the sizes of their datasets, whatever they report.
        """
        if examples is not None and not (isinstance(examples, Real) and 0 <= examples < math.inf):
            raise InputError(f"context.report: examples should be a count, not {examples!r:.80}.")
        what = f"The loss of your train function at site {self.site!r} in round {self.round}"
        value = None if loss is None else as_number(loss, what)
        self._reports.append((value, None if examples is None else int(examples)))


def as_number(value: Any, what: str) -> float:
    """Return a number, or a tensor or array with one value, as a float. `what` names it."""
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise InputError(f"{what} should be one number, but it is a {type(value).__name__}{shape}.")
    return float(value)


def call_loop(
    loop: Callable[..., Any], model: nn.Module, examples: Examples, context: LoopContext
) -> Any:
    """Call the user's function with the model and the data, and with the context if it takes it."""
    if not isinstance(examples, DatasetExamples):
        raise InputError("Your own loop takes the site's dataset, so a step cannot replace it.")
    arguments = [model, examples.as_given(), context]
    return loop(*arguments[: 3 if takes_context(loop) else 2])


class OwnLoopTrainer(Trainer):
    """A trainer that leaves each fit to the user's function."""

    site: Site
    """The site whose step is running."""
    is_only_site = False
    """Whether no other site trains in the run."""

    def fit(
        self,
        weights: Weights,
        examples: Examples,
        order: Sequence[Tensor],
        round: int,
        hooks: FitHooks,
        config: FitConfig | None = None,
    ) -> Fit:
        """Call the user's function on a copy of the network. It chooses its own batches."""
        config = config or FitConfig(self.settings, range(1, self.rounds + 1))
        keeps_optimizer = config.optimizer_state is not None
        if any(vars(hooks).values()) or keeps_optimizer or config.settings != self.settings:
            raise InputError(
                "The strategy gives site.fit hooks, settings or an optimiser to keep, which your "
                'own loop cannot use. Remove train=, or use a strategy such as "fedavg".'
            )
        assert isinstance(self.objective, DatasetObjective) and self.objective.train
        self.replica.write(weights)
        model, context = self._copy_of_network(), LoopContext(self.site, self.rounds)
        with (
            self._guarding_other_weights(self.objective),
            self._following_optimizers(model, config.settings.round_factor(round, config.stage)),
            self._keeping_generator(examples),
        ):
            _report_result(
                call_loop(self.objective.train, model, examples, context), model, context
            )
        if "state" in vars(context):
            self.site.state[_LOOP_STATE] = _to_message(context.state)
        self._take_weights(model)
        trained = self.replica.read()
        if all(torch.equal(weights[name], trained[name]) for name in trained.parameters):
            warn(
                "Your train function changed no weight in a round. It has to train the model that "
                "it is given, in place."
            )
        if self.is_only_site:
            # The coordinator adds the change back to the old weights. Only a change in double
            # precision then gives exactly the weights that the loop made.
            trained = trained.map(lambda t: t.double() if t.dtype is torch.float32 else t)
        loss, count = _mean_of_reports(context._reports)
        return Fit(
            trained,
            max(self.steps_taken, 1),
            count or len(examples),
            math.nan if loss is None else loss,
            has_loss=loss is not None,
        )

    def _copy_of_network(self) -> nn.Module:
        """Return a copy for one fit, so that nothing that a loop attaches reaches another site.

        Frozen parameters may be large, so the copy shares their memory.
        """
        shared = {id(p): nn.Parameter(p.detach(), False) for p in self._frozen_parameters()}
        return copy.deepcopy(self.replica.model, shared).train()

    def _frozen_parameters(self) -> list[nn.Parameter]:
        parameters = self.replica.model.parameters()
        return [p for p in parameters if not p.requires_grad and type(p) is nn.Parameter]

    @contextmanager
    def _guarding_other_weights(self, objective: DatasetObjective) -> Iterator[None]:
        """Refuse a loop that trains weights which the sites never send."""
        source = objective.source
        problems = {
            "changed frozen parameters, which sites never send. Set requires_grad on all that "
            "will ever train before the run, and freeze parts within the loop": (
                self._frozen_parameters()
            ),
            "trained the module that you passed to Potluck, but each site trains a copy. Train the "
            "model that the function is given, and make the optimiser from its parameters": (
                list(source.parameters()) if isinstance(source, nn.Module) else []
            ),
        }
        before = {problem: [p._version for p in own] for problem, own in problems.items()}
        yield
        for problem, parameters in problems.items():
            if before[problem] != [parameter._version for parameter in parameters]:
                raise InputError(f"Your train function {problem}.")

    @contextmanager
    def _following_optimizers(self, model: nn.Module, factor: float) -> Iterator[None]:
        """Count the steps of the model's optimisers, and multiply their rates by `factor`.

        Each rate is restored after the step, so that the loop's own scheduler is not disturbed.
        """
        own = set(map(id, model.parameters()))
        stepping: list[tuple[Any, list[Any]]] = []  # the outermost optimiser, and its own rates
        self.steps_taken = 0

        def before_step(optimizer: Any, *arguments: Any) -> None:
            self.callback.check()
            groups = optimizer.param_groups
            if not stepping and any(id(p) in own for group in groups for p in group["params"]):
                stepping.append((optimizer, [group.get("lr") for group in groups]))
                for group in groups if factor != 1 else ():
                    group["lr"] = group["lr"] * factor

        def after_step(optimizer: Any, *arguments: Any) -> None:
            if stepping and stepping[0][0] is optimizer:
                self.steps_taken += 1
                for group, rate in zip(optimizer.param_groups, stepping.pop()[1], strict=True):
                    if factor != 1:
                        group["lr"] = rate

        with (
            register_optimizer_step_pre_hook(before_step),
            register_optimizer_step_post_hook(after_step),
        ):
            yield
        if factor != 1 and not self.steps_taken:
            raise InputError(
                "local.round_schedule changes the rate of a torch optimiser, but your train "
                "function took no step with one. Work out your rate from context.round instead."
            )

    @contextmanager
    def _keeping_generator(self, examples: Examples) -> Iterator[None]:
        """Keep the state of a DataLoader's own generator with the site, so that resumes repeat."""
        loader = examples.loader if isinstance(examples, DatasetExamples) else None
        if loader is None or (generator := loader.generator) is None:
            yield
            return
        first = generator.get_state()
        generator.set_state(self.site.state.get(_LOADER_GENERATOR, first).clone())
        try:
            yield
            self.site.state[_LOADER_GENERATOR] = generator.get_state()
        finally:
            generator.set_state(first)

    def _take_weights(self, model: nn.Module) -> None:
        """Copy the trained tensors into the replica, or refuse a loop that changed the layers."""
        own, found = (
            dict(module.named_parameters()) | dict(module.named_buffers())
            for module in (self.replica.model, model)
        )
        changed = [name for name, _ in model.named_parameters() if name not in own]
        changed += [
            name
            for name in self.replica.names
            if name not in found or found[name].shape != own[name].shape
        ]
        if changed:
            raise InputError(
                f"Your train function added, removed or resized the model's tensor {changed[0]!r}. "
                "All sites must keep the same layers, so change the model before the run."
            )
        self.replica.write(Weights({name: found[name] for name in self.replica.names}))


def _report_result(result: Any, model: nn.Module, context: LoopContext) -> None:
    """Take the loss from what a training function returned, unless it has reported one."""
    result = getattr(result, "training_loss", result)  # what a Hugging Face Trainer returns
    if result is None or result is model or any(loss is not None for loss, _ in context._reports):
        return
    if isinstance(result, Mapping) and "loss" in result:
        context.report(result["loss"], result.get("examples"))
    elif isinstance(result, Real) or hasattr(result, "item"):
        context.report(result)
    else:
        raise InputError(
            f"Your train function returned a {type(result).__name__} at site {context.site!r} in "
            f"round {context.round}. It should train the model in place, and return nothing, its "
            'mean loss, or a dict with a "loss". To leave it as it is, pass a function that calls '
            "it and returns one of those."
        )


def _mean_of_reports(reports: list[tuple[float | None, int | None]]) -> tuple[float | None, int]:
    """Return the mean reported loss, if there is one, and the number of examples reported."""
    losses = [(loss, 1 if n is None else n) for loss, n in reports if loss is not None and n != 0]
    weight = sum(n for _, n in losses)
    mean = sum(loss * n for loss, n in losses) / weight if weight else None
    return mean, sum(n or 0 for _, n in reports)


def _to_message(value: Any) -> Message:
    """Return a loop's state as a message, which has neither tuples nor keys other than text."""
    if isinstance(value, Mapping):
        return {"dict": [[_to_message(key), _to_message(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = list(map(_to_message, value))
        return {"tuple": items} if isinstance(value, tuple) else items
    try:
        return messages.map_tensors(value, lambda tensor: tensor.detach().to(CPU, copy=True))
    except TypeError:
        raise InputError(
            f"context.state cannot keep a {type(value).__name__}. It takes tensors, numbers, text, "
            "lists and dicts, so keep an optimiser's or a scheduler's state_dict()."
        ) from None


def _from_message(message: Message) -> Any:
    match message:
        case {"dict": pairs}:
            return {_from_message(key): _from_message(item) for key, item in pairs}
        case {"tuple": items}:
            return tuple(map(_from_message, items))
        case list():
            return list(map(_from_message, message))
    return messages.copy(message)
