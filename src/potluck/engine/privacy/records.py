"""Privacy for a record: each call grants the site one turn of DP-SGD."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

from potluck.aggregation.protection import Arguments, Declaration
from potluck.core.messages import Message
from potluck.core.steps import Reply
from potluck.data.groups import Groups
from potluck.engine.devices import Compute
from potluck.engine.privacy.accounting import as_json
from potluck.engine.privacy.passes import Records
from potluck.engine.privacy.protection import Account, Privacy
from potluck.engine.privacy.training import PrivateTrainer, Turn, refusal, sampling
from potluck.engine.torchrun.ranks import Ranks
from potluck.engine.training.replica import Replica
from potluck.engine.training.trainer import Trainer
from potluck.tasks.contract import Objective, Task
from potluck.tasks.internals import internals
from potluck.tasks.text.objective import TextObjective

if TYPE_CHECKING:
    from potluck.engine.recipes.recipe import Recipe
    from potluck.engine.sites.visit import Visit


def make_trainer(
    recipe: "Recipe", objective: Objective, replica: Replica, compute: Compute, ranks: Ranks | None
) -> Trainer:
    """A private one if the recipe asks for it. Call it before the objective encodes any rows."""
    kind = Trainer
    if recipe.privacy and recipe.privacy.unit == "record":
        kind = PrivateTrainer
        if type(recipe.task).leaders is not Task.leaders or isinstance(objective, TextObjective):
            internals(objective).leaders = recipe.task.leaders
    return kind(objective, replica, compute, recipe.local, recipe.rounds, ranks)


def refuse_noiseless(trainer: Trainer) -> None:
    if isinstance(trainer, PrivateTrainer):
        raise refusal('site.gradient has no noise. Use site.fit, or set privacy.unit = "site".')


class RecordPrivacy(Privacy):
    """Whatever a strategy makes of a private fit is private too."""

    def take_turn(
        self,
        site: "Visit",
        step: Declaration,
        arguments: dict[str, Message],
        inner: Callable[[Arguments], Reply],
        account: Account,
    ) -> Reply:
        if (examples := site.data.examples.get("train")) is None:
            return inner(arguments)
        groups = site.data.records or Groups.of(np.arange(site.size))
        if groups.sizes.sum() != len(examples):
            raise refusal(
                "each example must be traced to its row, but the task makes more or fewer "
                "examples than rows. Give its Objective an `origins` method."
            )
        spend = account.price(*sampling(self.recipe.local, len(examples)))
        resting = not account.affords(spend)
        site.spent = as_json([*account.spent, spend])
        turn = Turn(Records(examples, groups), spend, self.settings.clip, resting)
        with cast(PrivateTrainer, site.trainer).taking(turn):
            reply = inner(arguments)
        if turn.taken or step.updates:  # in full, even if it ended early or went on after a crash
            account.pay(spend)
        return reply
