"""The site side of the engine: it holds sites' data and one model, and answers calls."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potluck.aggregation.protection import Arguments, Declaration
from potluck.core import messages
from potluck.core.errors import PotluckError, RunError, abbreviate
from potluck.core.messages import Message
from potluck.core.seeds import derive_seed, generator
from potluck.core.steps import Reply
from potluck.core.strategy import Fit, Gradient, Iteration
from potluck.core.weights import Weights
from potluck.data.rows import Rows
from potluck.engine.batches import BatchOrder, ShardOrder
from potluck.engine.calls import Answers, Call, Errand, Note, reducers_of
from potluck.engine.devices import CPU, Compute, seed_globals
from potluck.engine.evaluation import Evaluation
from potluck.engine.gradients import whole_gradient
from potluck.engine.layouts import speed_up_convolutions
from potluck.engine.local import Course, Hooks, LocalSettings, Trainer
from potluck.engine.personal import KEPT, Personal
from potluck.engine.privacy.records import make_trainer, refuse_noiseless
from potluck.engine.private import hiding, set_apart
from potluck.engine.protections import protections_of
from potluck.engine.ranks import Ranks
from potluck.engine.recipe import Recipe
from potluck.engine.replica import Replica
from potluck.engine.sitedata import COMMON_TEST, Census, SiteData, compare_common_test
from potluck.engine.sitestates import SiteStates
from potluck.engine.stints import Stint
from potluck.engine.unseen import Newcomers
from potluck.tasks.contract import Agreement, Examples, Objective

log = logging.getLogger(__name__)

_POSITION = "potluck.position"
_PRIVATE = "potluck.private"


class LazySites(Mapping[str, SiteData]):
    """Sites whose data is only made when it is asked for."""

    @abstractmethod
    def encoded(self, objective: Objective) -> "LazySites": ...


class Host:
    """Serves one real site, or any number of simulated ones."""

    agreed: Agreement
    trainers: dict[str | None, Trainer]
    """One for each group that has a site here, or a single one under None."""
    trainer: Trainer
    """These two exist once the host has adopted an agreement."""

    def __init__(
        self,
        recipe: Recipe,
        sites: Mapping[str, SiteData],
        states: SiteStates,
        ranks: Ranks | None = None,
    ) -> None:
        self.recipe = recipe
        self.sites = sites
        self.states = states
        self.ranks = ranks
        self.protections = protections_of(recipe)
        self._owners = {
            **{protection.name: protection for protection in self.protections},
            "strategy": recipe.strategy,
            "task": recipe.task,
            "census": Census(),
            "newcomers": Newcomers(),
            "personal": Personal(recipe.personal, recipe.strategy),
            "evaluation": Evaluation(recipe.evaluate, recipe.data.root),
        }

    def adopt(self, agreed: Agreement) -> None:
        """Build the model, and turn every site's rows into examples."""
        recipe, self.agreed = self.recipe, agreed
        objective = recipe.task.objective(agreed, recipe.model, recipe.data.root)
        compute = Compute.choose(recipe.device, recipe.precision, objective.gains_from_bf16)
        if self.ranks:
            self.ranks.check_device(compute.device)
            recipe.task.check_batch(recipe.local.batch_size, self.ranks.size)
        groups = [data.group for data in self.sites.values()] if recipe.groups else [None]
        self.trainers = {g: self._trainer(g, objective, compute) for g in dict.fromkeys(groups)}
        self.trainer = self.trainers[groups[0]]
        if isinstance(self.sites, LazySites):
            self.sites = self.sites.encoded(objective)
        else:
            self.sites = {name: data.encoded(objective) for name, data in self.sites.items()}
        if COMMON_TEST in self.sites:
            compare_common_test(self.sites, objective)  # type: ignore[arg-type]
        examples = max(next(iter(self.sites.values())).examples.values(), key=len)
        probe = examples.batch(torch.arange(min(2, len(examples)))).to(compute.device)
        model = self.trainer.replica.model
        speed_up_convolutions(model, compute, lambda: self.trainer.objective.loss(model, probe))

    def _trainer(self, group: str | None, whole: Objective, compute: Compute) -> Trainer:
        recipe, objective = self.recipe.of(group), whole.of(group)
        if self.ranks:
            objective.leads = self.ranks.rank == 0
        replica = Replica(objective, recipe.seed, compute.device)
        trainer = make_trainer(recipe, objective, replica, compute, self.ranks)
        set_apart(replica, objective, recipe.personal.private)
        return trainer

    def warn_of_small_sites(self) -> None:
        local = self.recipe.local
        if not local.drop_last:
            return
        sizes = {name: len(data.splits.get("train", ())) for name, data in self.sites.items()}
        if small := [name for name, size in sizes.items() if 0 < size < local.batch_size]:
            log.warning(
                "local.drop_last is ignored where a site has fewer rows than one batch of %d: %s.",
                local.batch_size,
                abbreviate(small),
            )

    def load_state(self, errand: Errand) -> dict[str, Message]:
        return self.states.load(errand)

    def save_state(self, errand: Errand, stamp: str, state: dict[str, Message]) -> None:
        self.states.save(errand, stamp, state)

    def find_step(self, name: str, site: str) -> Callable[..., Reply]:
        owner, _, method = name.partition(".")
        found = self._owners.get(owner)
        if owner == "task" and self.recipe.groups:
            found = self.recipe.of(self.sites[site].group).task
        step: Callable[..., Reply] = getattr(found, method, None)  # type: ignore[assignment]
        if not hasattr(step, "reducers") or not self.recipe.strategy.calls(name):
            raise RunError(f"This recipe has no step {name!r}.")
        return step

    def answer(self, call: Call, errand: Errand) -> Answers:
        step = self.find_step(call.step, errand.site)
        visit = Visit(self, call, errand)
        visit.seed_globals()
        run: Callable[[Arguments], Reply] = partial(_run_step, step, visit)
        for protection in self.protections:
            if protection.wraps(declared := Declaration(call.step, reducers_of(step))):
                run = partial(protection.answer, visit, declared, inner=run)
        try:
            reply = run({**call.send, **errand.send})
            messages.pack(vars(visit).get("state"))  # refuses a state that cannot be saved
        except PotluckError:
            raise
        except Exception as error:
            raise RunError(
                f"Site {errand.site!r} failed in round {call.round}: "
                f"{type(error).__name__}: {error}{_hint(error)}"
            ) from error
        note = visit.finish(reply.weight, messages.size(reply.fields))
        return Answers({errand.site: note}, reply.fields)


def _run_step(step: Callable[..., Reply], visit: "Visit", arguments: Arguments) -> Reply:
    # Simulated sites share what they are sent, so a change in place would reach the others.
    arguments = messages.plain(arguments)
    tensors = [leaf for leaf in messages.leaves(arguments) if isinstance(leaf, Tensor)]
    versions = [tensor._version for tensor in tensors]
    reply = step(visit, **arguments)
    if versions != [tensor._version for tensor in tensors]:
        raise ValueError("The step changed a tensor that it was sent. Change a copy instead.")
    if not isinstance(reply, Reply) or reply.fields.keys() != reducers_of(step).keys():
        raise TypeError(f"The step must return a Reply with: {', '.join(reducers_of(step))}.")
    if not 0 <= reply.weight < math.inf:
        raise ValueError(f"A reply's weight cannot be {reply.weight}.")
    return Reply(weight=reply.weight, **messages.plain(reply.fields))


def _hint(error: Exception) -> str:
    if "more than 1 value per channel" in str(error):
        return ". Batch norm needs two rows in a batch: set local.drop_last = true."
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return ". Lower local.batch_size, and raise local.accumulate to match."
    return ""


class Visit:
    """One site during one step: the `Site` that the step is given."""

    def __init__(self, host: Host, call: Call, errand: Errand) -> None:
        self.name = errand.site
        self.round = call.round
        self.data = host.sites[errand.site]
        self.spent: list[dict[str, Any]] | None = None
        """Set in a private run."""
        self._fits: list[tuple[int, float]] = []
        self._host = host
        self._call = call
        self._errand = errand
        self.seed = self._seed("globals", call.number)

    def seed_globals(self) -> None:
        seed_globals(self.seed, self.device if hasattr(self._host, "trainer") else CPU)

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def device(self) -> torch.device:
        return self.trainer.compute.device

    @property
    def trainer(self) -> Trainer:
        return self._host.trainers[self.data.group]

    @property
    def rows(self) -> Mapping[str, Rows]:
        return self.data.rows

    @property
    def min_count(self) -> int:
        return self.data.min_count

    @cached_property
    def state(self) -> dict[str, Message]:
        return self._host.load_state(self._errand)

    def discard_state(self) -> None:
        vars(self).pop("state", None)

    @contextmanager
    def _only_reading(self) -> Iterator[None]:
        """A state that is touched is saved again, which measuring a model should not cost."""
        untouched = "state" not in vars(self)
        yield
        if untouched:
            vars(self).pop("state", None)

    @property
    def private(self) -> Weights:
        initial = self.trainer.replica.private
        return self.state.get(_PRIVATE, initial) if initial else initial

    @private.setter
    def private(self, weights: Weights) -> None:
        self.state[_PRIVATE] = (self.private | weights).only(self.trainer.replica.private)

    def _lacking(self, weights: Weights) -> Weights:
        lacking = self.trainer.replica.private.without(weights)
        return self.private.only(lacking) if lacking else lacking

    def own_model(self, weights: Weights) -> Weights:
        """The whole of it, given what the coordinator has for this site."""
        with self._only_reading():
            own = self.state.get(KEPT) or self._host.recipe.strategy.own_model(self, weights)
            return own | self._lacking(own)

    def load(self, weights: Weights) -> nn.Module:
        with self._only_reading():
            self.trainer.replica.write(weights | self._lacking(weights))
        model = self.trainer.replica.model
        return model.eval() if model.training else model

    def gradient(self, weights: Weights) -> Gradient:
        refuse_noiseless(self.trainer)
        examples, whole = self.data.examples["train"], weights | self._lacking(weights)
        shuffled = torch.from_numpy(self.rng("gradient").permutation(len(examples)))
        found = whole_gradient(self.trainer, whole, examples, shuffled)
        return replace(found, weights=found.weights.only(weights))

    @property
    def stamp(self) -> str:
        return self._call.stamp

    def withhold_training(self) -> dict[str, float]:
        """The examples and the summed loss of the step's fits, which its note then lacks."""
        fits, self._fits = self._fits, []
        return {"examples": sum(n for n, _ in fits), "loss": sum(n * loss for n, loss in fits)}

    def finish(self, weight: float, reply_bytes: int) -> Note:
        note = Note(
            weight=float(weight),
            bytes=reply_bytes,
            saved=self._save_state(),
            examples=sum(examples for examples, _ in self._fits),
            loss=sum(loss * examples for examples, loss in self._fits),
        )
        if self.spent is not None:
            note["spent"] = self.spent
        return note

    def _save_state(self) -> bool:
        """Save the state if the step has touched it, and say whether it has."""
        if "state" not in vars(self) or not (self.state or self._errand.base):
            return False
        self._host.save_state(self._errand, self._call.stamp, self.state)
        return True

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self._seed(purpose))

    def fit(
        self,
        weights: Weights,
        *,
        local: Mapping[str, Any] | None = None,
        keep: str | None = None,
        stage: range | None = None,
        examples: Examples | None = None,
        shard: Sequence[int] | None = None,
        loss: Callable[[Iteration], Tensor] | None = None,
        extra_loss: Callable[[Iteration], Tensor] | None = None,
        edit_gradients: Callable[[Iteration], None] | None = None,
        after_step: Callable[[Iteration], None] | None = None,
    ) -> Fit:
        if examples is None:
            examples = self.data.examples["train"]
        recipe = self._host.recipe
        settings = recipe.local.changed(local) if local else recipe.local
        course = Course(settings, stage or range(1, recipe.rounds + 1), self._kept(keep, stage))
        private = self._lacking(weights)
        hooks = hiding(Hooks(extra_loss, edit_gradients, after_step, loss), private)
        order = self.next_batches(examples, settings, shard)
        goal = self._call.until
        hidden = bool(recipe.privacy or recipe.aggregation.secure)
        loop = (
            Stint(self.trainer, goal, len(self._fits), hides_loss=hidden) if goal else self.trainer
        )
        fit = loop.fit(weights | private, examples, order, self.round, hooks, course)
        if private:
            self.private = fit.weights.only(private)
            fit = replace(fit, weights=fit.weights.without(private))
        if (
            settings.steps and not shard
        ):  # a fit that stopped early leaves its other batches to the next
            self.state[_POSITION] -= max(0, settings.steps - fit.steps * settings.accumulate)
        self.record(fit.examples, fit.loss)
        return fit

    def _kept(self, name: str | None, stage: range | None) -> dict[str, Message] | None:
        """The state of the optimiser that is kept under a name. It is empty in a new stage."""
        if name is None:
            return None
        start = stage.start if stage else 1
        if self.state.get(name, {}).get("stage") != start:
            self.state[name] = {"stage": start, "moments": {}}
        moments: dict[str, Message] = self.state[name]["moments"]
        return moments

    def record(self, examples: int, loss: float) -> None:
        """Take note of one fit."""
        if not math.isfinite(loss):
            raise RunError(
                f"The loss became {loss} at site {self.name!r} in round {self.round}. "
                "Lower local.lr, or set local.clip."
            )
        # A loss has no noise, so in a private run not even a secure sum may hold it.
        self._fits.append((0, 0.0) if self._host.recipe.privacy else (examples, loss))

    def next_batches(
        self,
        examples: Examples,
        local: LocalSettings | None = None,
        shard: Sequence[int] | None = None,
    ) -> list[Tensor]:
        local = local or self._host.recipe.local
        if shard:
            seed = derive_seed(self._host.recipe.seed, "shards")
            dealt = ShardOrder(len(examples), local.batch_size, local.drop_last, seed, *shard)
            count = local.steps or (local.epochs or 1) * dealt.batches_per_pass
            return self.trainer.draw(dealt, 0, count)
        if local.steps is None:
            seed = self._seed("batches", self._call.number, len(self._fits))
            order = BatchOrder(len(examples), local.batch_size, local.drop_last, seed)
            return self.trainer.draw(order, 0, (local.epochs or 1) * order.batches_per_pass)
        seed = derive_seed(self._host.recipe.seed, self.name, "batches")
        order = BatchOrder(len(examples), local.batch_size, local.drop_last, seed)
        position = self.state.get(_POSITION, 0)
        self.state[_POSITION] = position + local.steps
        return self.trainer.draw(order, position, local.steps)

    def _seed(self, *purpose: str | int) -> int:
        return derive_seed(self._host.recipe.seed, self.round, self.name, *purpose)
