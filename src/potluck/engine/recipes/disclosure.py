"""What a recipe makes sites send, in words: for an owner who approves, and for the report."""

import inspect

from potluck.core.strategy import Strategy
from potluck.core.usercode import is_built_in
from potluck.engine.recipes.hub_settings import SCHEME
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.steps import StepFunction, step_spec, step_specs, steps_of
from potluck.tasks.base import Task

_LONE_MODEL = (
    "The metrics of a second model that the site trains alone, and the totals that compare it with "
    "the shared model. That second model never leaves."
)
_SUBGROUPS_UNMASKED = (
    " Secure sums may not hide which values a site has, and the totals for a value that only one "
    "site has are that site's own."
)


def sent_by(part: Strategy | Task) -> list[str]:
    """Describe what each step of a strategy or a task sends, from the start of its docstring."""
    lines = list(map(_describe_step, steps_of(part)))
    return lines + (sent_outside(part) if isinstance(part, Task) else [])


def sent_outside(task: Task) -> list[str]:
    """Describe what a task sends to an outside address, such as a judge's, to score a model."""
    urls = [address for address in task.task_traits().external_addresses if "://" in address]
    return [f"Rows or generated text may go to {url}." for url in urls]


def sent_by_checks(recipe: Recipe) -> list[str]:
    """Describe what the checks across sites send, if the recipe's task has any."""
    checks = recipe.data_checks
    return [_describe_step(checks.profile), _describe_step(checks.compare)] if checks else []


def _describe_step(step: StepFunction) -> str:
    text = inspect.getdoc(step) or ", ".join(step_spec(step).reducers)
    return " ".join(text.split("\n\n")[0].split())


def always_sent(recipe: Recipe, *, trains: bool = True) -> list[str]:
    """Describe what the engine itself sends. Only a run that `trains` a network has a loss."""
    loss = ["The training loss, a number in each round that says how wrong the model is."]
    importance = ["How much the held-out loss rises when each input column is shuffled."]
    trains = trains and not recipe.federation.evaluates
    return [
        *(loss if trains and not recipe.privacy else []),
        *(importance if recipe.evaluate.importance else []),
        "The number of rows, and a checksum that shows whether the data changes during the run.",
        "Metrics on any held-out rows, with the totals behind them: summed errors, and counts of "
        "rows by label and predicted score.",
        "At the end, the totals behind those metrics' intervals, the confusion matrix and the "
        "calibration plot.",
        *(
            f"Each value of the column {column!r}, with the same totals for its held-out rows."
            + (_SUBGROUPS_UNMASKED if recipe.aggregation.secure else "")
            for column in recipe.evaluate.by or ()
        ),
        *([_LONE_MODEL] if recipe.federation.baselines else []),
    ]


def passed_on(recipe: Recipe, site: str | None = None) -> list[str]:
    """Describe who, besides the coordinator, gets anything from the sites.

    With `site`, the text is addressed to that site's owner.
    """
    lines = []
    if hub := recipe.hub:
        where = hub.addresses.get("hub.repo", "")
        where = where if where.startswith(SCHEME) else "a folder at the coordinator"
        lines.append(
            f"The model is published as it trains, in {where}. So is all that the coordinator "
            "keeps between rounds. With the strategies pgfed and atc, that includes each site's "
            "own gradient or model."
        )
        if hub.peers:
            sentences = [
                "Each site publishes its own copy of the model, with its optimiser and any parts "
                "that would otherwise stay at the site.",
                recipe.task.task_traits().private_state_exposure,
            ]
            if site:
                address = hub.peer_address(site) or "a folder on this machine"
                sentences.append(f"Yours goes to {address}.")
            lines.append(" ".join(filter(None, sentences)))
    if project := recipe.tracking.wandb:
        lines.append(f"All metrics go to the Weights & Biases project {project}.")
    if recipe.contributions and (validator := recipe.contributions.validator):
        lines.append(
            f"{validator} sees each site's update, and reports its loss on its own held-out rows."
        )
    return lines


def _sent_unmasked(recipe: Recipe) -> list[str]:
    """Name the fields that the user's own steps keep out of the secure sums."""
    if not recipe.aggregation.secure:
        return []
    from potluck.protections.secure_aggregation.summation import public_fields  # a slow import

    own = [part for part in (recipe.strategy, *recipe.tasks) if not is_built_in(part)]
    return [
        f"Outside the secure sums, site by site: the field {field!r} of the step {step.name}."
        for step in step_specs(*own)
        for field in public_fields(step)
    ]


def all_sent(recipe: Recipe) -> list[str]:
    """Describe all that leaves the sites in a run, and who else gets it."""
    if recipe.federation.evaluates:
        return [*sent_outside(recipe.task), *always_sent(recipe)]
    lines = [
        *sent_by(recipe.strategy),
        *(line for task in recipe.tasks for line in sent_by(task)),
        *sent_by_checks(recipe),
        *_sent_unmasked(recipe),
        *always_sent(recipe, trains=not recipe.is_analysis),
        recipe.strategy.strategy_traits().row_exposure,
        *passed_on(recipe),
    ]
    return [line for line in dict.fromkeys(lines) if line]
