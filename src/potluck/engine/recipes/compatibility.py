"""The rules on which settings cannot go together. Each refusal names the nearest that works.

The rules read what steps, strategies, tasks and models declare about themselves, and never test for
a particular one. So a user's own strategy or task is judged exactly as a built-in one is.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from potluck.core.errors import InputError, suggest
from potluck.core.reducers import Gather, Mean
from potluck.core.steps import StepSpec
from potluck.core.usercode import is_built_in
from potluck.data.sites import COMMON_TEST, SPLITS, RowCounts
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.steps import step_specs
from potluck.models.settings import TREES, TreeSettings
from potluck.protections.privacy.settings import INSTEAD_OF_BATCH_NORM
from potluck.protections.robust.rules import min_sites_for_rule
from potluck.protections.secure_aggregation import MIN_SITES
from potluck.tasks.base import Task
from potluck.tasks.supervised import SupervisedTask

MAX_SECURE_SITES = 200
"""The most sites in a secure run. Each site needs a key and a mask for every other site."""

Obstacles: TypeAlias = Iterator[str]
"""The reasons for refusing a recipe, each followed by its fix. The first one is reported."""

_OR_SITE = 'or set privacy.unit = "site".'


class CompatibilityRule(NamedTuple):
    """A test of whether a recipe uses a feature, and a search for settings in conflict with it."""

    applies: Callable[[Recipe], object]
    obstacles: Callable[[Recipe], Obstacles]


def check_recipe(recipe: Recipe) -> None:
    """Refuse a recipe whose settings cannot go together."""
    for rule in _RULES:
        if rule.applies(recipe) and (obstacle := next(rule.obstacles(recipe), None)):
            raise InputError(obstacle)


def _steps(recipe: Recipe) -> list[StepSpec]:
    return step_specs(recipe.strategy, *recipe.tasks)


def _update_steps(recipe: Recipe) -> list[StepSpec]:
    return [step for step in _steps(recipe) if step.update]


def _runner_of_rounds(recipe: Recipe) -> str:
    """Name the part of the recipe whose code runs the rounds, for a message."""
    return (
        f"the task {recipe.task.kind}"
        if recipe.is_analysis
        else f"the strategy {recipe.strategy.name}"
    )


# Local training


def batch_size_obstacles(task: Task, size: int, ranks: int = 1) -> Obstacles:
    """Refuse a batch `size` that is too small for the task, once it is divided among `ranks`."""
    if task.task_traits().compares_rows and size < 2 * ranks:
        where = f", at each of {ranks} ranks" if ranks > 1 else ""
        yield (
            f"The task compares the rows of a batch with each other{where}, so "
            f"local.batch_size cannot be {size}. Raise it to {2 * ranks} or more; 128 is usual."
        )


def _local_training(recipe: Recipe) -> Obstacles:
    """Check the training settings for the rounds, for fine-tuning, and for unseen sites."""
    yield from batch_size_obstacles(recipe.task, recipe.local.batch_size)
    finetune = recipe.personal.finetune
    try:
        tuned = recipe.local.changed(finetune or {})
    except InputError as error:
        yield f"personal.finetune takes the keys of [local]. {error}"
        return
    for obstacle in batch_size_obstacles(recipe.task, tuned.batch_size):
        yield f"In personal.finetune: {obstacle}"
    if recipe.strategy.strategy_traits().goal:
        start = "strategy.samples and strategy.seconds end only the fits of a round."
        if finetune is not None and not finetune.keys() & {"steps", "epochs"}:
            yield f"{start} Give personal.finetune steps or epochs of its own."
        if recipe.evaluate.unseen and (recipe.groups or recipe.personal.private):
            yield f"{start} For an unseen site's private parts, use local.steps instead."


def network_only_settings(recipe: Recipe) -> Iterator[str]:
    """Name the recipe's settings that mean nothing without a PyTorch network."""
    is_set = {
        "personal.private": recipe.personal.private,
        "personal.finetune": recipe.personal.finetune is not None,
        '[privacy] with its default unit = "record"': recipe.privacy
        and recipe.privacy.unit == "record",
        "[contributions]": recipe.contributions,
        "data.train_on_validation": recipe.data.train_on_validation,
    }
    return (setting for setting, value in is_set.items() if value)


def _analysis(recipe: Recipe) -> Obstacles:
    if recipe.task.task_traits().applies_disclosure_rules:
        yield from _built_in_analysis(recipe)
    for setting in network_only_settings(recipe):
        yield f"{setting} needs a PyTorch network, and an analysis trains none. Remove it."


def _built_in_analysis(recipe: Recipe) -> Obstacles:
    is_set = {
        "[privacy]": recipe.privacy,
        "[compression]": recipe.compression,
        "aggregation.rule": recipe.aggregation.rule != "mean",
    }
    for setting in (setting for setting, value in is_set.items() if value):
        yield (
            f"{recipe.task.kind} needs exact sums, so {setting} cannot apply to it. Remove it. "
            "To hide each site's sums, set aggregation.secure = true."
        )
    if recipe.aggregation.secure and recipe.federation.quorum:
        yield (
            "An analysis sums the same rows many times, so a secure sum that lacks one site would "
            "give that site's sums away. Remove federation.quorum, so that all sites take part."
        )


def _trees(recipe: Recipe) -> Obstacles:
    if not recipe.grows_trees or getattr(recipe.task, "text", None):
        if not (recipe.grows_trees or all(map(is_built_in, recipe.tasks))):
            return  # the user's own task decides what `model.name` means
        yield (
            'model.name = "trees" needs a classification or a regression on the columns of a '
            "table, without task.text or [groups]. Choose another model."
        )
    if recipe.privacy:
        yield (
            "Trees have no differential privacy. Remove [privacy], and hide each site's sums with "
            'aggregation.secure = true, or set model.name = "mlp".'
        )
    is_set = {
        "[compression]": recipe.compression,
        "aggregation.rule": recipe.aggregation.rule != "mean",
        "hub.peers": recipe.hub and recipe.hub.peers,
        "hub.start": recipe.hub and recipe.hub.start,
    }
    model_keys = recipe.model.model_dump(exclude_defaults=True).keys()
    for setting in (
        *network_only_settings(recipe),
        *(setting for setting, value in is_set.items() if value),
        *(f"model.{key}" for key in sorted(model_keys - {"name", *TreeSettings._fields})),
    ):
        yield f'{setting} is for networks, not for trees. Remove it, or set model.name = "mlp".'
    if recipe.aggregation.secure and recipe.federation.quorum:
        yield (
            "Trees count the same rows in every round, so a secure sum that lacks one site would "
            "give that site's counts away. Remove federation.quorum, so that all sites take part."
        )


def _own_module(recipe: Recipe) -> Obstacles:
    if recipe.prepare:
        yield "[prepare] changes tables, but your module trains on torch datasets. Remove it."


def _own_loop(recipe: Recipe) -> Obstacles:
    """Check a recipe whose sites train with the user's function, in place of Potluck's loop."""
    strategy, name = recipe.strategy.strategy_traits(), recipe.strategy.name
    instead = 'Remove train=, or use "fedavg", "fedavgm", "fedadam" or "fedyogi".'
    if strategy.uses_fit_hooks:
        yield f"{name} changes each optimiser step, which it cannot do in your own loop. {instead}"
    if strategy.keeps_optimizer or strategy.goal:
        yield f"{name} keeps the optimiser and counts its steps, unlike your own loop. {instead}"
    if recipe.privacy and recipe.privacy.unit == "record":
        yield (
            "Record privacy draws the batches and clips each row's gradient, which it cannot do "
            f"in your own loop. Remove train=, {_OR_SITE}"
        )
    if ignored := recipe.local.non_default_keys - {"round_schedule"}:
        yield f"Your own loop does the training, so local.{min(ignored)} would have no effect."
    if recipe.precision in ("bf16", "fp16"):
        yield "Your own loop chooses its precision. Remove precision, and use torch.autocast there."
    if recipe.personal.finetune:
        yield "Your own loop takes no settings. Give personal.finetune = {}, to call it once more."
    if recipe.evaluate.unseen and recipe.personal.private:
        yield (
            "An unseen site trains only its private parts, which your own loop cannot do. Remove "
            "evaluate.unseen or train=."
        )


# Differential privacy


def _privacy(recipe: Recipe) -> Obstacles:
    unit = recipe.privacy and recipe.privacy.unit
    has_private_parts = bool(recipe.groups or recipe.personal.private)
    for own in map(recipe.of, recipe.groups or [None]):
        of_unit = _site_privacy(own) if unit == "site" else _record_privacy(own, has_private_parts)
        for obstacle in (*_any_privacy(own), *of_unit):
            yield f'With privacy.unit = "{unit}", {obstacle}'


def _any_privacy(recipe: Recipe) -> Obstacles:
    data = recipe.data
    if recipe.strategy.strategy_traits().sites_share_rows:
        yield (
            "each site counts what it spends, but under strategy.shared_corpus all hold the same "
            "rows. Give each site rows of its own."
        )
    if data.train_on_validation:
        yield "data.train_on_validation would send exact metrics of training rows. Remove it."
    if recipe.evaluate.unseen and not (data.validation or isinstance(data.test, dict)):
        yield "an unseen site cannot be measured on its training rows. Raise data.validation."


def _record_privacy(recipe: Recipe, has_private_parts: bool) -> Obstacles:
    strategy, task = recipe.strategy.strategy_traits(), recipe.task.task_traits()
    if task.compares_rows:
        yield (
            f"a record's loss must depend on that record alone, but {recipe.task.kind} training "
            'compares the rows of a batch, and normalises over it. Set privacy.unit = "site".'
        )
    if strategy.record_privacy_obstacle:
        yield strategy.record_privacy_obstacle
    if recipe.model.quantize == "int8":
        yield (
            "a record's loss must depend on that record alone, but 8-bit layers round by the "
            'largest values in the batch. Set model.quantize = "nf4".'
        )
    if recipe.model.has_batch_norm:
        yield (
            f"{recipe.model.name}'s batch norm would mix the records of a batch. "
            + INSTEAD_OF_BATCH_NORM
        )
    if recipe.personal.finetune is not None:
        yield (
            "personal.finetune would train beyond the run's ε, and its metrics leave the site. "
            f"Remove it and keep parts of the model at home with personal.private, {_OR_SITE}"
        )
    if recipe.evaluate.unseen and has_private_parts:
        yield (
            "an unseen site would train its private parts beyond the run's ε. "
            f"Remove evaluate.unseen, {_OR_SITE}"
        )
    if recipe.local.drop_last:
        yield "batches are drawn at random, and none is the last. Remove local.drop_last."
    if task.record_privacy_obstacle:
        yield task.record_privacy_obstacle
    if strategy.goal:
        yield (
            "the noise is calibrated for a known number of steps. Give local.steps in place of "
            "strategy.samples and strategy.seconds."
        )


def _site_privacy(recipe: Recipe) -> Obstacles:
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


def _site_privacy_steps(recipe: Recipe) -> Obstacles:
    start = 'privacy.unit = "site" covers one averaged update in a round, and'
    sender, fix = recipe.strategy.name, 'Use "fedavg", "fedprox", "fedadam" or "diloco".'
    if recipe.is_analysis:
        sender, fix = (
            recipe.task.kind,
            "Remove [privacy], or send only one delta=Mean() of Weights.",
        )
    for step in _steps(recipe):
        for field, reducer in step.reducers.items() if step.kind == "train" else ():
            if field != step.update or type(reducer) is not Mean:
                yield f"{start} {sender} sends {field!r} besides, or site by site. {fix}"
    if recipe.is_analysis and not _update_steps(recipe):
        yield f"{start} {sender} sends none, so its result would get no noise. {fix}"


# Secure sums


def _secure_sums(recipe: Recipe) -> Obstacles:
    if obstacle := recipe.strategy.strategy_traits().secure_sum_obstacle:
        yield obstacle
    if (rule := recipe.aggregation.rule) != "mean":
        yield (
            f'aggregation.rule = "{rule}" has to see each site\'s update, which '
            'aggregation.secure hides. Set rule = "mean", or secure = false.'
        )
    if recipe.contributions:
        yield (
            "[contributions] has to see each site's update, which aggregation.secure hides. "
            "Remove the table, or set secure = false."
        )
    if recipe.compression:
        yield (
            "aggregation.secure can only add values that all sites encode alike, and under "
            "[compression] each has scales or places of its own. Remove one of them; to save "
            "bytes in a secure run, raise local.steps or local.epochs and lower rounds."
        )
    smallest = {
        "strategy.sites_per_round": recipe.strategy.sites_per_round,
        "federation.quorum": recipe.federation.quorum,
    }
    for key, sites in smallest.items():
        if sites and sites < MIN_SITES:
            yield (
                f"{key} is 1, and a secure sum of one site hides nothing. Raise it to {MIN_SITES} "
                "or more, or set aggregation.secure = false."
            )
    if {"raw", "group_avg"} & set(recipe.evaluate.report):
        yield (
            'The forms "raw" and "group_avg" of evaluate.report need each site\'s own metrics, '
            "which aggregation.secure hides. Remove them: the pooled metrics are always given."
        )


def _secure_steps(recipe: Recipe) -> Obstacles:
    from potluck.protections.secure_aggregation.summation import summed_fields  # a slow import

    for step in _steps(recipe):
        try:
            summed_fields(step)
        except InputError as error:
            yield str(error)


# Robust rules, contribution scores and compression


def _robust_rule(recipe: Recipe) -> Obstacles:
    rule, steps = recipe.aggregation.rule, _update_steps(recipe)
    is_sparse = recipe.compression and recipe.compression.method == "sparse"
    if is_sparse and rule in ("median", "trimmed-mean"):
        yield (
            f'Sparse updates are mostly zeros, so aggregation.rule = "{rule}" would throw away '
            'most of what they carry. Set rule = "krum", or method = "int2".'
        )
    if not steps or any(type(step.reducers[step.update or ""]) is not Mean for step in steps):
        yield (
            f'aggregation.rule = "{rule}" takes the place of the mean of an update (a field named '
            f'`delta`, or with role="update"), and {_runner_of_rounds(recipe)} has no such mean. '
            'Set rule = "mean".'
        )
    for step in _steps(recipe):
        for field in step.fields_with("state_update"):
            yield (
                f'aggregation.rule = "{rule}" cannot guard this strategy\'s {field}, which '
                'must be an exact mean. Set rule = "mean", or use "fedprox".'
            )
    if obstacle := recipe.strategy.strategy_traits().robust_rule_obstacle:
        yield f'aggregation.rule = "{rule}" {obstacle}'


def _contributions(recipe: Recipe) -> Obstacles:
    data, held_out = recipe.data, recipe.contributions and recipe.contributions.held_out
    if held_out and data.test:
        tests = data.test.values() if isinstance(data.test, dict) else [data.test]
        own, *others = ((data.root / Path(s).expanduser()).resolve() for s in (held_out, *tests))
        if own in others:
            yield (
                "contributions.held_out is data.test, which must have no say in training. "
                "Give it other rows, or name a site as contributions.validator."
            )
    steps = _update_steps(recipe)
    if not steps or any(isinstance(step.reducers[step.update or ""], Gather) for step in steps):
        yield (
            "[contributions] scores a field named `delta` as a change to one global model, "
            "and this strategy has no such field. Remove the table, or use fedavg."
        )


def _compression(recipe: Recipe) -> Obstacles:
    if not any(step.updates for step in _steps(recipe)):
        yield (
            "[compression] finds no update in this strategy's replies. Name the field that holds "
            'the change `delta`, or give its reducer role="update", or remove the table.'
        )


# Publishing


def _hub(recipe: Recipe) -> Obstacles:
    peers, start = (recipe.hub.peers, recipe.hub.start) if recipe.hub else (False, None)
    if peers and (recipe.aggregation.secure or recipe.privacy):
        yield (
            "hub.peers publishes each site's own model, which [privacy] and aggregation.secure "
            "exist to hide. Remove hub.peers: the global model can still be published."
        )
    if peers and recipe.strategy.strategy_traits().row_exposure:
        yield (
            f"hub.peers publishes each site's state, which under {recipe.strategy.name} gives "
            "other sites' rows away. Remove hub.peers: the global model can still be published."
        )
    totals = [field for step in _steps(recipe) for field in step.fields_with("state_update")]
    if start and totals:
        yield (
            f"hub.start would bring back the sum of this strategy's {totals[0]}, but not each "
            "site's part of it, and that would bias every later step. Resume the run in its own "
            "folder, or go on with fedprox."
        )


# Validation


def _folds(recipe: Recipe) -> Obstacles:
    if recipe.privacy:
        yield (
            "evaluate.folds would train on the same rows several times and score them exactly, "
            "which ε does not cover. Remove it, or remove [privacy]."
        )
    if recipe.task.task_traits().runs_own_model:
        yield "evaluate.folds divides files. With your own module, run each data.fold yourself."
    is_set = {
        "data.fold": recipe.data.fold,
        "data.test_only": recipe.data.test_only,
        "evaluate.unseen": recipe.evaluate.unseen,
        "[groups]": recipe.groups,
        "hub.start": recipe.hub and recipe.hub.start,
        "personal.private": recipe.personal.private and recipe.evaluate.folds == "sites",
    }
    for setting in (setting for setting, value in is_set.items() if value):
        yield f"evaluate.folds cannot go with {setting}. Remove one of them."


def _importance(recipe: Recipe) -> Obstacles:
    if not isinstance(recipe.task, SupervisedTask) or recipe.task.text:
        yield "evaluate.importance needs a classification or a regression on a table. Remove it."
    if recipe.privacy:
        yield "evaluate.importance sends exact sums, which ε does not cover. Remove it."
    if recipe.personal.private:
        yield "evaluate.importance needs a whole global model. Remove it, or personal.private."


def _evaluation(recipe: Recipe) -> Obstacles:
    if recipe.privacy:
        yield "federation.evaluates scores rows exactly, which ε does not cover. Remove [privacy]."


_RULES = (
    CompatibilityRule(lambda recipe: recipe.federation.evaluates, _evaluation),
    CompatibilityRule(lambda recipe: recipe.evaluate.folds, _folds),
    CompatibilityRule(lambda recipe: recipe.evaluate.importance, _importance),
    CompatibilityRule(lambda recipe: recipe.is_analysis, _analysis),
    CompatibilityRule(lambda recipe: recipe.model.name == TREES, _trees),
    CompatibilityRule(lambda recipe: recipe.task.task_traits().runs_own_model, _own_module),
    CompatibilityRule(lambda recipe: recipe.task.task_traits().runs_own_loop, _own_loop),
    CompatibilityRule(lambda recipe: True, _local_training),
    CompatibilityRule(lambda recipe: recipe.privacy, _privacy),
    CompatibilityRule(lambda recipe: recipe.hub, _hub),
    CompatibilityRule(lambda recipe: recipe.aggregation.secure, _secure_sums),
    CompatibilityRule(lambda r: r.privacy and r.privacy.unit == "site", _site_privacy_steps),
    CompatibilityRule(lambda recipe: recipe.aggregation.rule != "mean", _robust_rule),
    CompatibilityRule(lambda recipe: recipe.contributions, _contributions),
    CompatibilityRule(lambda recipe: recipe.compression, _compression),
    CompatibilityRule(lambda recipe: recipe.aggregation.secure, _secure_steps),
)


# Once the sites have been counted


def check_sites(
    recipe: Recipe, counts: Mapping[str, RowCounts], unseen: Collection[str], training: int
) -> None:
    """Refuse a recipe that does not fit the sites in `counts`. `training` is how many train."""
    if obstacle := next(_site_obstacles(recipe, counts, unseen, training), None):
        raise InputError(obstacle)


def check_asked_sites(recipe: Recipe, asked: int) -> None:
    """Refuse a robust rule that would have too few sites even if all the `asked` ones trained."""
    cohort = min(recipe.strategy.sites_per_round or asked, asked)
    if obstacle := next(_rule_obstacles(recipe, cohort), None):
        raise InputError(obstacle)


def _site_obstacles(
    recipe: Recipe, counts: Mapping[str, RowCounts], unseen: Collection[str], training: int
) -> Obstacles:
    named = {"data.test_only": recipe.data.test_only}
    named |= {f"evaluate.groups.{group}": names for group, names in recipe.evaluate.groups.items()}
    if recipe.contributions and recipe.contributions.validator:
        named["contributions.validator"] = [recipe.contributions.validator]
    if recipe.model.lora and not recipe.federation.quorum:  # or a site may still join
        named["model.lora.site_ranks"] = list(recipe.model.lora.site_ranks or ())
    for key, names in named.items():
        if unknown := {name for name in names if name not in counts}:
            yield f"{key}: there is no site {min(unknown)!r}. {suggest(min(unknown), counts)}"
    if recipe.evaluate.patience and not any(
        own["validation_rows"] for site, own in counts.items() if site not in unseen
    ):
        yield "evaluate.patience needs validation rows to watch. Raise data.validation."
    if not training:
        yield "No site trains. Take one out of data.test_only or evaluate.unseen."
    if (cohort := recipe.strategy.sites_per_round or training) > training:
        yield f"strategy.sites_per_round is {cohort}, but only {training} sites train. Lower it."
    yield from _rule_obstacles(recipe, cohort)
    if recipe.aggregation.secure:
        yield from _secure_sites(counts, unseen)
    if recipe.personal.private and not all(own["train_rows"] for own in counts.values()):
        yield (
            "With personal.private, only a site that trains has a whole model. Give each site its "
            "own held-out rows, in place of data.test_only or one source for all of them. For one "
            "test source, set evaluate.own_models_on_test = true."
        )


def _rule_obstacles(recipe: Recipe, cohort: int) -> Obstacles:
    """Check that a robust rule has enough sites, if `cohort` are drawn for a round."""
    if recipe.aggregation.rule != "mean":
        needed = min_sites_for_rule(recipe.aggregation)
        if (least := recipe.federation.needed(cohort)) < needed:
            way_out = 'use "norm-bound" with a bound' if least < 3 else 'use "median"'
            if least >= 3 and recipe.aggregation.rule != "krum":
                way_out = "lower aggregation.faulty"
            yield (
                f'aggregation.rule = "{recipe.aggregation.rule}" needs {needed} sites in a round, '
                f"and a round may have {least}. Raise strategy.sites_per_round or "
                f"federation.quorum, add sites, or {way_out}."
            )


def _secure_sites(counts: Mapping[str, RowCounts], unseen: Collection[str]) -> Obstacles:
    """Check that each sum that the run would give holds the rows of several sites."""
    if len(counts) > MAX_SECURE_SITES:
        yield (
            f"aggregation.secure takes up to {MAX_SECURE_SITES} sites, since its work grows with "
            f"their square, and this run has {len(counts):,}. Use fewer; or simulate without it, "
            "which gives the same model but for rounding."
        )
    holders: dict[str, list[str]] = defaultdict(list)
    for site, own in counts.items():
        group = f" in groups.{own['group']}" if "group" in own else ""
        if site in unseen:
            holders[f"unseen rows{group}"].append(site)
            continue
        for split in SPLITS:
            if dict(own)[f"{split}_rows"]:
                holders[f"{split} rows{group}"].append(site)
    for rows, sites in holders.items():
        if len(sites) < MIN_SITES and sites != [COMMON_TEST]:
            yield (
                f"Only site {sites[0]!r} has {rows}, and a secure sum of one site hides nothing. "
                "Add a second such site, or set aggregation.secure = false."
            )
