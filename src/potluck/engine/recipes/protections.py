"""The protections that a recipe asks for, in their order, and their part of a run's state."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from potluck.core.errors import InputError
from potluck.core.messages import Message
from potluck.core.reducers import Mean
from potluck.core.sampling import SiteSampling
from potluck.core.steps import StepSpec
from potluck.core.strategy import State, Strategy, extended
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.steps import step_spec
from potluck.protections.base import Protection
from potluck.protections.compression.protection import Compression
from potluck.protections.contributions import ContributionScoring, HeldOutRows
from potluck.protections.lora import LoraAggregation
from potluck.protections.privacy.settings import PrivacySettings
from potluck.protections.robust.protection import RobustAggregation
from potluck.protections.secure_aggregation.journal import SecureSumJournal
from potluck.protections.settings import AggregationSettings

if TYPE_CHECKING:  # privacy and secure sums are slow to import, so only their runs do
    from potluck.protections.privacy.base import DifferentialPrivacy, RunLedger
    from potluck.protections.secure_aggregation.key_store import KeyStore

ProtectionStates: TypeAlias = dict[str, dict[str, Message]]
"""What each protection keeps at the coordinator, by its name."""

_STATES_KEY = "potluck.protections"


def make_protections(
    recipe: Recipe,
    *,
    key_store: "KeyStore | None" = None,
    ledger: "RunLedger | None" = None,
    journal: SecureSumJournal | None = None,
    held_out: HeldOutRows | None = None,
) -> list[Protection]:
    """Return the recipe's protections, ordered from the strategy to the network.

    A real site gives its `key_store` and `ledger`, and a real coordinator its `journal`. A
    coordinator, real or simulated, gives the rows of `contributions.held_out` as `held_out`.
    """
    protections: list[Protection] = []
    lora = recipe.model.lora
    if lora and lora.average == "products" and (step := _lora_step(recipe.strategy)):
        protections.append(LoraAggregation(step, lora.site_ranks))
    if recipe.privacy:
        protections.append(_make_privacy(recipe, recipe.privacy, ledger, journal))
    compression = Compression(recipe.compression) if recipe.compression else None
    if recipe.contributions:
        scoring = ContributionScoring(
            recipe.contributions,
            recipe.aggregation,
            batch_size=recipe.evaluate.batch_size,
            compression=compression,
            held_out=held_out,
        )
        protections.append(scoring)
    elif recipe.aggregation.rule != "mean":
        protections.append(RobustAggregation(recipe.aggregation))
    if compression:
        protections.append(compression)
    if recipe.aggregation.secure:
        from potluck.protections.secure_aggregation.protection import SecureAggregation

        quorum = recipe.federation.quorum
        protections.append(SecureAggregation(quorum, key_store=key_store, journal=journal))
    return protections


def _make_privacy(
    recipe: Recipe,
    settings: PrivacySettings,
    ledger: "RunLedger | None",
    journal: SecureSumJournal | None,
) -> "DifferentialPrivacy":
    from potluck.protections.privacy.record_level import RecordPrivacy
    from potluck.protections.privacy.site_level import SitePrivacy

    sampling = SiteSampling(
        seed=recipe.seed,
        rounds=recipe.rounds,
        sites_per_round=recipe.strategy.sites_per_round,
        quorum=recipe.federation.quorum,
    )
    if settings.unit == "record":
        return RecordPrivacy(settings, sampling, root=recipe.data.root, ledger=ledger)
    return SitePrivacy(
        settings,
        sampling,
        root=recipe.data.root,
        sites_add_noise=recipe.aggregation.secure,
        ledger=ledger,
        journal=journal,
    )


def without_protections(recipe: Recipe) -> Recipe:
    """Return the recipe without protections, for a baseline, in which sites send nothing."""
    plain = {"aggregation": AggregationSettings(), "compression": None, "contributions": None}
    return _averaging_factors(recipe).model_copy(update=plain | {"privacy": None})


def resolve_lora_average(recipe: Recipe) -> Recipe:
    """Return the recipe with LoRA averaged by factors, if other settings rule out products.

    If the user explicitly asked for `average = "products"`, or gave sites ranks of their own, raise
    an error instead.
    """
    lora = recipe.model.lora
    if lora and lora.site_ranks and (obstacle := _obstacle_to_site_ranks(recipe)):
        raise InputError(
            "With model.lora.site_ranks, the coordinator multiplies each site's own factors, "
            f"which differ in shape. But {obstacle}. Remove one of the two."
        )
    if not lora or lora.average == "factors" or not (obstacle := _obstacle_to_products(recipe)):
        return recipe
    if "average" in lora.model_fields_set:
        raise InputError(
            'model.lora.average = "products" multiplies each site\'s own factors, but '
            f'{obstacle}. Set average = "factors".'
        )
    return _averaging_factors(recipe)


def _averaging_factors(recipe: Recipe) -> Recipe:
    if not (lora := recipe.model.lora):
        return recipe
    model = recipe.model.model_copy(update={"lora": lora.model_copy(update={"average": "factors"})})
    return recipe.model_copy(update={"model": model})


def _obstacle_to_products(recipe: Recipe) -> str | None:
    if recipe.aggregation.secure:
        return "aggregation.secure hides them"
    if (rule := recipe.aggregation.rule) != "mean":
        return f'aggregation.rule = "{rule}" combines updates in a way of its own'
    if recipe.privacy and recipe.privacy.unit == "site":
        return 'the noise of privacy.unit = "site" covers only their plain sum'
    if not _lora_step(recipe.strategy):
        return f"{recipe.strategy.name} has no train step that averages a delta"
    return None


def _obstacle_to_site_ranks(recipe: Recipe) -> str | None:
    if obstacle := _obstacle_to_products(recipe):
        return obstacle
    if recipe.model.lora and recipe.model.lora.average == "factors":
        return 'model.lora.average = "factors" needs factors of one shape'
    if recipe.contributions:
        return "[contributions] compares updates of one shape"
    if recipe.hub and recipe.hub.peers:
        return "hub.peers publishes each site's adapter in the shared shape"
    traits, step = recipe.strategy.strategy_traits(), _lora_step(recipe.strategy)
    keeps_models = traits.sites_keep_models or traits.coordinator_keeps_models
    if keeps_models or (step and len(step.updates) > 1):
        return f"{recipe.strategy.name} keeps other tensors of the shared adapter's shape"
    return None


def _lora_step(strategy: Strategy) -> StepSpec | None:
    """Return the step in which the strategy takes the mean of the adapters' updates, if any."""
    step = getattr(strategy, strategy.strategy_traits().lora_step, None)
    if not hasattr(step, "reducers"):
        return None
    spec = step_spec(step)
    return spec if spec.update and type(spec.reducers[spec.update]) is Mean else None


def protection_states_in(state: State) -> ProtectionStates:
    """Return the protections' states from a state that was committed."""
    return dict(vars(state).get(_STATES_KEY, {}))


def with_protection_states(state: State, states: Mapping[str, Message]) -> State:
    """Return the strategy's state with the protections' own, to commit them together."""
    return extended(state, **{_STATES_KEY: states}) if states else state


def without_protection_states(state: State) -> State:
    """Return the strategy's part of a state that was committed."""
    return State(**{name: value for name, value in vars(state).items() if name != _STATES_KEY})


def findings_of(recipe: Recipe, state: State) -> dict[str, Any]:
    """Return the findings of the strategy and of each protection."""
    findings, states = dict(recipe.strategy.findings(state)), protection_states_in(state)
    for protection in make_protections(recipe):
        findings |= protection.findings(states.get(protection.name, {}))
    return findings
