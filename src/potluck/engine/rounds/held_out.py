"""The rows of `contributions.held_out`, on which the coordinator runs a step as a site would."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from potluck.core.errors import InputError
from potluck.core.messages import Message
from potluck.core.steps import StepSpec
from potluck.core.transport import Call, SiteRequest
from potluck.data.fingerprints import table_fingerprint
from potluck.data.sites import COMMON_TEST, SiteData
from potluck.engine.recipes.protections import without_protections
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.runtime import SiteRuntime
from potluck.engine.sites.splits import drop_unlabelled, read_source
from potluck.engine.sites.states import SiteStates
from potluck.protections.contributions import HeldOutRows
from potluck.tasks.preparation.preparation import Preparation

_SITE_NAME = "(coordinator)"


class HeldOutValidator(HeldOutRows):
    """A site inside the coordinator, which has only validation rows."""

    def __init__(self, plan: RunPlan, source: str) -> None:
        recipe = plan.recipe
        traits = recipe.task.task_traits()
        preparation = Preparation.at(COMMON_TEST, recipe.prepare)
        rows = read_source(source, recipe.data, traits, preparation=preparation)
        self.fingerprint = table_fingerprint(rows.table)
        data = SiteData({"validation": drop_unlabelled(rows, recipe.task, recipe.data)[0]})
        scoring = {"contributions": recipe.contributions}
        recipe = without_protections(recipe).model_copy(update=scoring)
        self._runtime = SiteRuntime(recipe, {_SITE_NAME: data}, SiteStates(Path()))
        self._runtime.setup(plan.agreed)
        if self._runtime.trainer.replica.private:
            raise InputError(
                "The coordinator cannot score updates, since part of the model stays at the "
                "sites. Set contributions.validator to a site that trains, in place of held_out."
            )

    @classmethod
    def of(cls, plan: RunPlan) -> Self | None:
        """Read the rows if the recipe names any, and check that updates can be scored on them."""
        scoring = plan.recipe.contributions
        return cls(plan, scoring.held_out) if scoring and scoring.held_out else None

    def answer(self, step: StepSpec, round: int, send: Mapping[str, Message]) -> dict[str, Message]:
        call = Call(step.name, round, 0, send)
        return self._runtime.answer(call, SiteRequest(_SITE_NAME, None, None, {})).fields
