"""The site side of the engine: it holds sites' data and one model, and answers calls."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from potluck.core import messages
from potluck.core.errors import InputError, PotluckError, RunError, abbreviate
from potluck.core.messages import Message
from potluck.core.reducers import Gather
from potluck.core.run_warnings import RunWarning, listening, log_warning, sendable, warn
from potluck.core.setup import Agreement
from potluck.core.steps import Reply, StepSpec, engine_step
from potluck.core.transport import Call, PartialAggregate, SiteRequest
from potluck.core.weights import Weights
from potluck.data.sites import SiteData
from potluck.engine.recipes.compatibility import batch_size_obstacles
from potluck.engine.recipes.learner import make_learner
from potluck.engine.recipes.protections import make_protections
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.steps import StepFunction, step_spec, steps_of
from potluck.engine.recipes.unseen import sites_outside_agreement, unseen_names
from potluck.engine.sites.assessment import SiteAssessment
from potluck.engine.sites.context import SiteContext, StateStore, StepEnvironment
from potluck.engine.sites.evaluation import SiteEvaluation
from potluck.engine.sites.importance import shuffle_columns
from potluck.engine.sites.personalization import (
    Personalization,
    fit_private_parts,
    start_private_parts,
)
from potluck.engine.sites.states import SiteStates
from potluck.protections.base import Arguments, Protection, loss_visibility
from potluck.tasks.learner import Learner
from potluck.training.callbacks import TrainingCallback
from potluck.training.learner import TorchLearner, require_network
from potluck.training.ranks import Ranks
from potluck.training.trainer import Trainer


@engine_step("census.count", "count", counts=Gather())
def count_rows(site: SiteContext) -> Reply:
    """The number of rows in each of the site's splits."""
    return Reply(counts=site.data.counts)


class RegisteredStep(NamedTuple):
    """A step that a site's own copy of the recipe has. A site runs no other."""

    spec: StepSpec
    function: StepFunction


class SiteRuntime(StateStore):
    """Runs the steps of one real site, or of any number of simulated ones."""

    agreed: Agreement
    """What the sites agreed. It exists after `setup`."""

    def __init__(
        self,
        recipe: Recipe,
        sites: Mapping[str, SiteData],
        states: SiteStates,
        *,
        ranks: Ranks | None = None,
        protections: Sequence[Protection] | None = None,
        callback: TrainingCallback | None = None,
    ) -> None:
        """Hold the data of `sites`, and register the recipe's steps.

        A real site gives a `callback`, and `protections` that use its own keys and privacy ledger.
        """
        self.recipe = recipe
        self.sites = sites
        self.states = states
        self.ranks = ranks
        self.protections = make_protections(recipe) if protections is None else protections
        self.learners: dict[str | None, Learner] = {}
        """The learner of each group that has a site here, or a single learner under None.

        It is empty until `setup` has run.
        """
        self.own_model_used: Weights | None = None
        """The site's own model, if the last step has evaluated or finished it."""
        self.on_reply: Callable[[StepSpec, Reply], None] | None = None
        """A function that is shown each step's reply, before any protection masks it."""
        self._callback = callback
        self._steps = {group: self._register_steps(group) for group in recipe.groups or [None]}
        self._environment = StepEnvironment(
            seed=recipe.seed,
            rounds=recipe.rounds,
            local=recipe.local.with_code_loaded(recipe.data.root),
            strategy=recipe.strategy,
            protections=self.protections,
            loss_visibility=loss_visibility(self.protections),
            outside_agreement=sites_outside_agreement(recipe),
            ranks=ranks,
        )

    def _register_steps(self, group: str | None) -> dict[str, RegisteredStep]:
        recipe = self.recipe
        evaluation = SiteEvaluation(recipe.evaluate, recipe.data.root)
        owners = (
            *self.protections,
            recipe.strategy,
            recipe.of(group).task,
            recipe.data_checks,
            Personalization(recipe.personal, recipe.strategy),
            evaluation,
            SiteAssessment(recipe.evaluate, evaluation),
        )
        functions: list[StepFunction] = [count_rows, start_private_parts, fit_private_parts]
        functions += [shuffle_columns] if recipe.evaluate.importance else []
        functions += (function for owner in owners for function in steps_of(owner))
        steps = (RegisteredStep(step_spec(function), function) for function in functions)
        return {step.spec.name: step for step in steps}

    def add_step(self, function: StepFunction) -> None:
        """Register one more step, which the recipe asks for and which only a real site has."""
        for steps in self._steps.values():
            steps[step_spec(function).name] = RegisteredStep(step_spec(function), function)

    def setup(self, agreed: Agreement) -> None:
        """Build the model from what the sites agreed, and prepare every site's rows for it."""
        recipe, self.agreed = self.recipe, agreed
        if self.ranks:
            size = recipe.local.batch_size
            if obstacle := next(batch_size_obstacles(recipe.task, size, self.ranks.size), None):
                raise InputError(obstacle)
        for column in recipe.evaluate.by or ():  # so that a typo shows before any training
            for rows in next(iter(self.sites.values())).rows.values():
                rows.column(column)
        trainer_type = next((p.trainer_type for p in self.protections if p.trainer_type), Trainer)
        learner = make_learner(
            recipe, agreed, trainer_type=trainer_type, ranks=self.ranks, callback=self._callback
        )
        if not recipe.groups:
            self.learners = {None: learner}
            self.sites = learner.prepare_sites(self.sites, unseen_names(recipe))
            return
        prepared = dict(self.sites)
        for group in dict.fromkeys(data.group for data in self.sites.values()):
            members = {site: data for site, data in self.sites.items() if data.group == group}
            self.learners[group] = learner.for_group(group)
            prepared |= self.learners[group].prepare_sites(members, unseen_names(recipe))
        self.sites = prepared

    @property
    def trains_network(self) -> bool:
        """Whether the learner is a PyTorch network's, and so has a `trainer`."""
        return any(isinstance(learner, TorchLearner) for learner in self.learners.values())

    @property
    def trainer(self) -> Trainer:
        """The network's training loop. With groups, it is that of the first group held here."""
        return require_network(next(iter(self.learners.values()))).trainer

    def warn_of_small_sites(self) -> None:
        """Warn of sites at which `local.drop_last` would leave no batch."""
        local = self.recipe.local
        if not local.drop_last:
            return
        sizes = {name: len(data.splits.get("train", ())) for name, data in self.sites.items()}
        if small := [name for name, size in sizes.items() if 0 < size < local.batch_size]:
            warn(
                "local.drop_last is ignored where a site has fewer rows than one batch of "
                f"{local.batch_size}: {abbreviate(small)}."
            )

    def load_state(self, request: SiteRequest) -> dict[str, Message]:
        return self.states.load(request)

    def save_state(self, request: SiteRequest, version: str, state: dict[str, Message]) -> None:
        self.states.save(request, version, state)

    def find_step(self, name: str, site: str) -> RegisteredStep:
        """Return the step with this wire name. With groups, a task's steps depend on the site."""
        steps = self._steps[self.sites[site].group if self.recipe.groups else None]
        if name not in steps:
            raise RunError(f"This recipe has no step {name!r}.")
        return steps[name]

    def context_for(self, call: Call, request: SiteRequest) -> SiteContext:
        """Return the `Site` for one step."""
        data = self.sites[request.site]
        learner = self.learners.get(data.group)
        return SiteContext(self._environment, self, call, request, data, learner)

    def answer(self, call: Call, request: SiteRequest) -> PartialAggregate:
        """Run a call's step at one site, inside the protections, and return the reply."""
        step, arguments = self.find_step(call.step, request.site), {**call.send, **request.send}
        site = self.context_for(call, request)
        site.seed_globals()
        run: Callable[[Arguments], Reply] = partial(self._run_observed, step, site)
        for protection in self.protections:
            protection.admit(step.spec, arguments, has_agreed=bool(self.learners))
            if protection.wraps(step.spec):
                run = partial(protection.answer, site, step.spec, inner=run)
        warnings: list[RunWarning] = []
        # A warning has no noise, so it cannot leave a step whose reply is to be private.
        stay_here = self.recipe.privacy and step.spec.kind == "train"
        try:
            with listening(log_warning if stay_here else warnings.append):
                reply = run(arguments)
            site.check_state()
        except PotluckError:
            raise
        except Exception as error:
            raise RunError(
                f"Site {request.site!r} failed in round {call.round}: "
                f"{type(error).__name__}: {error}{_hint(error)}"
            ) from error
        self.own_model_used = site.own_model_used
        metadata = site.finish(reply.weight, messages.size(reply.fields))
        if step.spec.kind == "count":
            metadata["checks_data"] = True
        if warnings:
            metadata["warnings"] = sendable(map(self._text_to_send, warnings))
        return PartialAggregate({request.site: metadata}, reply.fields)

    def _run_observed(self, step: RegisteredStep, site: SiteContext, arguments: Arguments) -> Reply:
        reply = _run_step(step, site, arguments)
        if self.on_reply:
            self.on_reply(step.spec, reply)
        return reply

    def _text_to_send(self, warning: RunWarning) -> str:
        """Return a step's warning as the coordinator may read it. A real site logs all of it."""
        if self._callback is None:
            return warning.text
        log_warning(warning)
        return warning.redacted or warning.text


def _run_step(step: RegisteredStep, site: SiteContext, arguments: Arguments) -> Reply:
    # Simulated sites share what they are sent, so a change in place would reach the others.
    arguments, declared = messages.plain(arguments), step.spec.reducers.keys()
    tensors = [leaf for leaf in messages.leaves(arguments) if isinstance(leaf, Tensor)]
    versions = [tensor._version for tensor in tensors]
    reply = step.function(site, **arguments)
    if versions != [tensor._version for tensor in tensors]:
        raise ValueError("The step changed a tensor that it was sent. Change a copy instead.")
    if not isinstance(reply, Reply) or reply.fields.keys() != declared:
        raise TypeError(f"The step must return a Reply with: {', '.join(declared)}.")
    if not 0 <= reply.weight < math.inf:
        raise ValueError(f"A reply's weight cannot be {reply.weight}.")
    return Reply(weight=reply.weight, **messages.plain(reply.fields))


def _hint(error: Exception) -> str:
    if "more than 1 value per channel" in str(error):
        return ". Batch norm needs two rows in a batch: set local.drop_last = true."
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return ". Lower local.batch_size, and raise local.accumulate to match."
    return ""
