"""What a private run's ε covers: recipes that it cannot cover are refused, the rest is named."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from potluck.core.errors import InputError
from potluck.core.messages import Message
from potluck.engine.privacy.accounting import epsilon, parse
from potluck.engine.privacy.settings import PrivacySettings
from potluck.engine.privacy.training import INSTEAD_OF_BATCH_NORM

if TYPE_CHECKING:
    from potluck.engine.recipe import Recipe

_OR_SITE = 'or set privacy.unit = "site".'
_BEYOND_RECORDS = {
    "pgfed": 'sends gradients and losses over all rows besides its update. Use "fedavg".',
    "ditto": f"trains each site's own model without noise. Use personal.private, {_OR_SITE}",
    "atc": 'sends summaries of rows, and has losses that compare rows. Use "fedavg".',
    "atc-mixing": 'sends text that is made from rows. Use "fedavg".',
}
"""The built-in strategies that read rows otherwise than by one fit in a round."""


def check_coverage(recipe: "Recipe", settings: PrivacySettings) -> None:
    if getattr(recipe.strategy, "shared_corpus", False):
        raise InputError(
            "[privacy] counts what each site spends, but with strategy.shared_corpus every site "
            "holds the same rows. Give each site rows of its own."
        )
    for own in map(recipe.of, recipe.groups or [None]):
        for refusal in _of_records(own) if settings.unit == "record" else _of_sites(own):
            raise InputError(f'With privacy.unit = "{settings.unit}", {refusal}')
        if own.evaluate.unseen and not (own.data.validation or isinstance(own.data.test, dict)):
            raise InputError(
                "[privacy] protects training rows, on which an unseen site would be measured. "
                "Raise data.validation."
            )
        fits = own.evaluate.unseen and (recipe.groups or recipe.personal.private)
        if fits and settings.unit == "record":
            raise InputError(
                "An unseen site would train its private parts beyond the run's ε. "
                f"Remove evaluate.unseen, {_OR_SITE}"
            )


def _of_records(recipe: "Recipe") -> Iterator[str]:
    strategy, task = recipe.strategy, recipe.task
    if task.kind == "self-supervised":
        yield (
            "a record's loss must depend on that record alone, but self-supervised training "
            'compares the images of a batch, and normalises over it. Set privacy.unit = "site".'
        )
    for kind in type(strategy).__mro__:
        name = getattr(kind, "model_fields", {}).get("name")
        if name and name.default in _BEYOND_RECORDS:
            yield f"the noise does not cover {name.default}, which {_BEYOND_RECORDS[name.default]}"
    if recipe.model.name == "resnet18":
        yield f"resnet18's batch norm would mix the records of a batch. {INSTEAD_OF_BATCH_NORM}"
    if recipe.personal.finetune is not None:
        yield (
            "personal.finetune would train beyond the run's ε, and its metrics leave the site. "
            f"Remove it and keep parts of the model at home with personal.private, {_OR_SITE}"
        )
    if recipe.data.train_on_validation:
        yield "data.train_on_validation would send exact metrics of training rows. Remove it."
    if recipe.local.drop_last:
        yield "batches are drawn at random, and none is the last. Remove local.drop_last."
    if getattr(task, "trim", None):
        yield "task.trim would let one record's length cut another. Lower task.max_length instead."
    if getattr(strategy, "samples", None) or getattr(strategy, "seconds", None):
        yield (
            "the noise is calibrated for a known number of steps. Give local.steps in place of "
            "strategy.samples and strategy.seconds."
        )


def _of_sites(recipe: "Recipe") -> Iterator[str]:
    if recipe.aggregation.rule != "mean":
        yield (
            f'the noise hides a site in a mean, not under the rule "{recipe.aggregation.rule}". '
            'Set rule = "mean" (privacy.clip bounds each update already), or unit = "record".'
        )
    if recipe.contributions:
        yield (
            "[contributions] would publish a score of each site's update, without noise. "
            'Remove it, or set unit = "record".'
        )
    if recipe.model.lora and recipe.model.lora.average == "products":
        yield 'updates are summed as they are. Set model.lora.average = "factors".'


def statement(recipe: "Recipe", settings: PrivacySettings) -> dict[str, Any]:
    """The guarantee in words, for a summary and for an owner who has to approve."""
    held_out = "Held-out rows: their metrics, the sums behind them, and the choice of best/."
    not_covered = [
        "Counts: of rows, of training samples, and who takes part in a round.",
        "Preprocessing statistics: label and category names with their counts, sums of columns "
        "and sizes of images. The model's folder holds the resulting names, means and scales.",
        held_out,
        "How long a site takes, and whether it fails.",
    ]
    if recipe.task.outside():
        not_covered.append("Held-out prompts and answers that go to a judge.")
    if _has_own_code(recipe):
        not_covered.append("Whatever the recipe's own code sends or does besides training.")
    if settings.unit == "record":
        protects = "Any one training record at a site: a row, or a whole conversation."
        against = "Everybody outside the site, the coordinator included."
    else:
        protects = "All the training rows of any one site."
        not_covered.append("The model's buffers, such as batch-norm statistics, if it has any.")
        against = (
            "Everybody outside the site, the coordinator included, unless other sites reveal "
            "their shares of the noise."
            if recipe.aggregation.secure
            else "Other sites and whoever gets the model. Not the coordinator, which sees each "
            "clipped update and adds the noise."
        )
    return {"protects": protects, "against": against, "not_covered": not_covered}


def _has_own_code(recipe: "Recipe") -> bool:
    parts = [recipe.strategy, *(recipe.of(group).task for group in recipe.groups or [None])]
    return any(not type(part).__module__.startswith("potluck.") for part in parts)


def summarise(
    recipe: "Recipe", settings: PrivacySettings, memory: Mapping[str, Message], baselines: bool
) -> dict[str, Any]:
    """The `privacy` of a summary. `spent` lets any other accountant check the ε."""
    spent = memory.get("spent", {})
    epsilons = {site: epsilon(parse(spends), settings.delta) for site, spends in spent.items()}
    words = statement(recipe, settings)
    words["not_covered"] += ["The baselines, which train without privacy."] * baselines
    return {
        "epsilon": max(epsilons.values(), default=0.0),
        "delta": settings.delta,
        "unit": settings.unit,
        "clip": settings.clip,
        **words,
        "sites": {site: {"epsilon": epsilons[site], "spent": spent[site]} for site in spent},
    }
