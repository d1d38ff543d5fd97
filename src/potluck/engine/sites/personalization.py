"""Each site's own model: whether there is one, and how it is finished after the last round."""

from collections.abc import Mapping, Sequence
from typing import Any

from potluck.core.steps import Federation, Reply, engine_step
from potluck.core.strategy import Iteration, Site, State, Strategy
from potluck.core.weights import Weights
from potluck.engine.recipes.settings import PersonalSettings
from potluck.engine.sites.context import FINAL_MODEL, SiteContext
from potluck.tasks.learner import Learner


def fine_tuned(site: Site, weights: Weights, changes: Mapping[str, Any]) -> Weights:
    """Return the model after one more fit, which has a learning-rate schedule of its own.

    `changes` replaces settings of `[local]` for that fit.
    """
    return site.fit(weights, local=changes, stage=range(site.round, site.round + 1)).weights


class Personalization:
    """What `[personal]` and the strategy together mean for the sites' own models."""

    def __init__(self, settings: PersonalSettings, strategy: Strategy) -> None:
        self._settings = settings
        self._strategy = strategy
        self._traits = strategy.strategy_traits()

    def differs_in_rounds(self, learner: Learner) -> bool:
        """Say whether the sites' models differ already before any fine-tuning."""
        is_kept = self._traits.sites_keep_models or self._traits.coordinator_keeps_models
        return is_kept or not learner.has_global_model

    def differs(self, learner: Learner) -> bool:
        """Say whether the sites end the run with different models."""
        return self._settings.finetune is not None or self.differs_in_rounds(learner)

    def arguments(self, state: State, **others: Any) -> Mapping[str, Any]:
        """Return the `send` and `each` arguments of a call that gives each site its `weights`."""
        if not self._traits.coordinator_keeps_models:
            return {"send": {"weights": state.weights, **others}}
        return {
            "send": others,
            "each": lambda site: {"weights": self._strategy.model_for(state, site)},
        }

    def finalize(self, fed: Federation, state: State, sites: Sequence[str]) -> None:
        """Have these sites finish their own models."""
        fed.call(self.finish_own_model, sites, **self.arguments(state))

    @engine_step("personal.keep", "finalize")
    def finish_own_model(self, site: SiteContext, weights: Weights) -> Reply:
        """Fine-tune the site's own model if the recipe says so, and keep it. Nothing leaves."""
        model = site.own_model(weights)
        if self._settings.finetune is not None:
            model = fine_tuned(site, model, self._settings.finetune)
        site.state.clear()  # no later round starts from this version of the state
        site.state[FINAL_MODEL] = site.own_model_used = model
        return Reply()


@engine_step("newcomers.start_private_parts", "finalize")
def start_private_parts(site: SiteContext, weights: Weights) -> Reply:
    """Set an unseen site's private parts to weights that the run pretrained. Nothing is sent."""
    site.private = weights
    return Reply()


@engine_step("newcomers.fit_private_parts", "finalize")
def fit_private_parts(site: SiteContext, weights: Weights, turns: int) -> Reply:
    """Train an unseen site's private parts as long as `turns` rounds would. Nothing is sent."""
    local = site.trainer.settings
    unit = "steps" if local.steps else "epochs"
    site.fit(
        weights,
        local={unit: getattr(local, unit) * min(turns, site.round)},
        stage=range(site.round, site.round + 1),
        edit_gradients=_freeze_shared_parameters,
    )
    return Reply()


def _freeze_shared_parameters(now: Iteration) -> None:
    for parameter in now.parameters.values():  # a hook is not shown the private ones
        parameter.grad = None
