"""The text of `potluck site pending`: what a run would do, for the owner who has to approve it.

Its reader looks after the data, and need not know machine learning. So it defines its terms.
"""

import inspect
import shlex
from collections.abc import Iterable
from typing import Any

from potluck.core.errors import PotluckError, abbreviate
from potluck.core.run_warnings import listening
from potluck.engine.recipes.disclosure import (
    always_sent,
    passed_on,
    sent_by,
    sent_by_checks,
    sent_outside,
)
from potluck.engine.recipes.guarantee import describe_guarantee
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.settings import NETWORK_TABLES
from potluck.engine.recipes.unseen import unseen_names
from potluck.models.settings import is_base_model
from potluck.network.identity import key_fingerprint
from potluck.network.protocol import EVERYONE, Permissions
from potluck.network.site.approval import OrderAtSite, RunRequest
from potluck.network.site.datasets import fewest_in_filter, read_dataset
from potluck.network.site.names import preview_names
from potluck.network.site.policy import SitePolicy
from potluck.network.site.privacy_budget import describe_spending
from potluck.network.site.registration import are_functions
from potluck.tasks.preparation.preparation import Preparation
from potluck.tasks.tabular.identifiers import find_ids

_SHOWN_TABLES = (
    "task",
    "model",
    "strategy",
    "personal",
    "local",
    "data",
    "aggregation",
    "compression",
)


def explain_run(request: RunRequest, policy: SitePolicy) -> dict[str, list[str]]:
    """Return the explanation of a run, as lines under headings.

    The site works all of it out from the request that the submitter signed. None of the text comes
    from the coordinator.
    """
    recipe = _own_recipe(request)
    row_exposure = recipe.strategy.strategy_traits().row_exposure
    registered = policy.datasets[request.dataset]
    spending = describe_spending(request.home, request.dataset) if recipe.privacy else []
    sections = {
        "Who asks": _submitter_lines(request, policy),
        "What will run": _training_lines(request),
        "How it prepares your rows": _preparation_lines(request, policy),
        "Its own code": _code_lines(request, policy),
        "It gives your rows away": [row_exposure] if row_exposure else [],
        "What will leave your site": _sent_lines(request, registered.demands.min_count),
        "The names that would leave": _name_lines(request, policy),
        "What your disclosure rules do": _disclosure_lines(request, policy),
        "Who gets it": _recipient_lines(request, registered.public.permissions, policy),
        "Its differential privacy": _privacy_lines(request, spending),
        "What you demand, and it offers": policy.datasets[request.dataset].demands.describe(),
        "Its technical settings": _setting_lines(request),
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def explain_order(request: OrderAtSite, permissions: Permissions) -> dict[str, list[str]]:
    """Return the parts of `explain_run` that need none of the site's files, for the dashboard."""
    recipe, bundle = _own_recipe(request), request.signed.bundle
    row_exposure = recipe.strategy.strategy_traits().row_exposure
    own_code = [
        "The run brings Python code, which would run on your site's machine. That code can read "
        "and send anything that the site's user account can, whatever is said below.",
        "`potluck site pending` writes out its files. Have somebody whom you trust read them.",
    ]
    sections = {
        "What will run": _training_lines(request),
        "How it prepares your rows": Preparation.at(request.site, recipe.prepare).describe(),
        "Its own code": own_code if bundle else [],
        "It gives your rows away": [row_exposure] if row_exposure else [],
        "What will leave your site": _sent_lines(request, None),
        "Who gets it": _recipient_lines(request, permissions, None),
        "Its differential privacy": _privacy_lines(request, []),
        "Its technical settings": _setting_lines(request),
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def _submitter_lines(request: RunRequest, policy: SitePolicy) -> list[str]:
    """Say who signed the run, and whether the owner has confirmed that member's key."""
    name, key = request.signed.order.submitter, key_fingerprint(request.signed.key)
    if name == request.site:
        return [f"You submitted this run yourself, and signed it with your key {key}."]
    signed = f"The member {name} submitted this run, and signed it with the key {key}."
    if not policy.unconfirmed([name]):
        return [signed, f"You have confirmed that this key belongs to {name}."]
    return [
        signed,
        f"You have not confirmed that this key belongs to {name}. To do so, have them read out "
        "the key that `potluck whoami` shows them. Then give it to "
        f"`potluck site pin {shlex.quote(name)} KEY`.",
    ]


def _training_lines(request: OrderAtSite) -> list[str]:
    """Say what the run trains, on which columns, and what part this site has in it."""
    whole, recipe, site = request.recipe.preview, _own_recipe(request), request.site
    if whole.federation.checks_only:
        return [
            f"The run only checks that your dataset {request.dataset!r} is like those of the other "
            "sites. It trains nothing and makes no model, whatever its settings below say.",
            *([] if request.signed.bundle else _column_lines(recipe)[-1:]),
        ]
    if earlier := whole.federation.evaluates:
        return [
            f"The run scores the finished model of run {earlier} on your dataset "
            f"{request.dataset!r}. It trains nothing, and your rows do not change the model.",
            "It uses all the rows of the dataset's test part. If there is none, it uses all those "
            "of the training part.",
            *([] if request.signed.bundle else _column_lines(recipe)[-1:]),
        ]
    rounds = "1 round" if recipe.rounds == 1 else f"{recipe.rounds} rounds"
    if request.recipe.is_analysis:
        purpose, work = (
            f"an analysis of your dataset {request.dataset!r}, in up to {rounds}",
            "compute on their own rows",
        )
    else:
        purpose, work = (
            f"{rounds} of training on your dataset {request.dataset!r}",
            "train a shared model on their own machines",
        )
    lines = [
        f"The run asks for {purpose}.",
        f"In a round, sites {work}. The coordinator, which is the federation's server, then "
        "combines their results.",
    ]
    if isinstance(fold := recipe.data.fold, list):
        lines.append(
            f"The run is fold {fold[0]} of a cross-validation, which has {fold[1]} such runs. Each "
            "scores the model on another part of your rows, and trains on the rest."
        )
    elif fold:
        lines.append(f"The run leaves out {fold}, and scores the model on all that site's rows.")
    if earlier := whole.federation.continues:
        lines.append(f"It goes on from run {earlier}, whose rounds count towards that number.")
    if not request.signed.bundle:  # a run's own code can learn and read whatever it likes
        lines += [*_column_lines(recipe), *_base_model_lines(recipe)]
    if person := recipe.data.group:
        lines.append(
            f"Rows with the same {person!r} count as one person. That column is used only here, "
            "to keep each person's rows together."
        )
    if group := whole.group_of(site):
        lines.append(
            f"The sites are in groups, each with its own task: {abbreviate(list(whole.groups))}. "
            f"Yours is {group!r}. All groups share the encoder, which is the part of the model "
            "that reads the input. The part that does your task stays here, and other groups are "
            "not told your labels."
        )
    if site in unseen_names(whole):
        lines.append(
            "You are an unseen site, so you take part in no round and send no change to the "
            "model. Your rows show how well the model does at a site that it has never seen."
        )
    return lines


def _base_model_lines(recipe: Recipe) -> list[str]:
    """Say which pretrained model the run starts from, if any, and how much of it trains."""
    model = recipe.model
    if not is_base_model(model.name):
        return []
    lines = [
        f"The run starts from the pretrained model {model.name!r}. Your site uses it only if you "
        f"have allowed it with `potluck site add --model {shlex.quote(model.name)}`, which lets "
        "the site download it from Hugging Face, or have added =FOLDER to use your own copy."
    ]
    if model.has_frozen_base:
        part = "small additions to it (adapters)" if model.lora else "a new last layer"
        lines.append(f"That model stays as it is. The run trains only {part}.")
    if model.freeze and not getattr(recipe.task, "augment", None):
        lines.append(
            "The model turns each of your images into a list of numbers, called its features. "
            "They are not sent, but your site keeps them in its cache folder for later runs."
        )
    return lines


def _column_lines(recipe: Recipe) -> list[str]:
    """Say which columns a built-in task predicts, and which it may read."""
    lines = []
    task = recipe.tables()["task"]
    if task["kind"] in ("classification", "regression") and (label := task.get("label")):
        names = [label] if isinstance(label, str) else label
        lines.append(f"The model learns to predict this label: {', '.join(map(repr, names))}.")
    if recipe.task.task_traits().applies_disclosure_rules:
        lines.append(f"The analysis is {task['kind']!r}. {inspect.getdoc(recipe.task)}")
    if columns := recipe.task.task_traits().readable_columns:
        columns = list(dict.fromkeys([*columns, *(recipe.evaluate.by or ())]))
        lines.append(f"It may read only these columns: {', '.join(map(repr, columns))}.")
    else:
        lines.append("It may read every column of the dataset.")
    return lines


def _preparation_lines(request: RunRequest, policy: SitePolicy) -> list[str]:
    """Say what the recipe's `[prepare]` does to this site's rows."""
    recipe = request.recipe.preview
    preparation = Preparation.at(request.site, recipe.prepare)
    if not (lines := preparation.describe()):
        return []
    lines.append("Your files stay as they are. The number of rows after each step is sent.")
    if preparation.own.where or preparation.common.where:
        fewest = fewest_in_filter(policy.datasets[request.dataset], recipe)
        lines.append(
            f"Your site refuses a filter that keeps, or removes, fewer than {fewest} people."
            if fewest > 1
            else "Your minimum count is 1, so a filter may single out one person. To prevent "
            "that, use `potluck site demand --min-count`."
        )
    return lines


def _code_lines(request: RunRequest, policy: SitePolicy) -> list[str]:
    """Warn of the code that comes with the run, if any, and say where to read it."""
    bundle = request.signed.bundle
    if bundle is None:
        return []
    lines = [
        "The run brings Python code, which would run on this machine. That code can read and send "
        "anything that this user account can, whatever is said below.",
        "Have somebody whom you trust read it before you approve.",
        f"Its files are in {request.folder / 'to-read'}: {', '.join(bundle.files)}.",
        f"Other packages that it needs: {', '.join(bundle.requirements) or 'none'}.",
        f"Its digest, a checksum that names exactly this code, is {bundle.digest}.",
    ]
    if bundle.digest in policy.code:
        lines.append("You have approved this same code before.")
    return lines


def _sent_lines(request: OrderAtSite, min_count: int | None) -> list[str]:
    """List all that the run makes this site send, and define the terms that the list uses."""
    received = request.recipe
    lines = []
    only_scores = received.preview.federation.evaluates
    for part, is_own_code in (("task", received.own_task), ("strategy", received.own_strategy)):
        if is_own_code:
            lines.append(f"Whatever the submitter's own code for the {part} sends.")
        elif not (only_scores or (part == "strategy" and received.is_analysis)):
            lines += sent_by(getattr(_own_recipe(request), part))
    if only_scores and not received.own_task:
        lines += sent_outside(_own_recipe(request).task)
    checks_only = received.preview.federation.checks_only
    checks = [] if received.own_task or only_scores else sent_by_checks(received.preview)
    lines = [*(lines if received.own_task or not checks_only else []), *checks]
    terms = (
        "In this list, held-out rows are those that are set aside to test the model. The owner's "
        "minimum count is yours to set, with `potluck site demand --min-count`."
    )
    if min_count is not None:  # only the site knows it
        terms += f" It is {min_count}."
    return [*lines, *always_sent(received.preview, trains=not received.is_analysis), terms]


def _name_lines(request: RunRequest, policy: SitePolicy) -> list[str]:
    """List the column and category names that the site would send, from the data as it is now."""
    site, registered = request.site, policy.datasets[request.dataset]
    if are_functions(registered.sources):
        return ["The run's own code can read and send all that your dataset's function returns."]
    if request.recipe.own_task:  # its code is not approved, so it cannot be tried
        offered = dict.fromkeys(name for part in registered.public.parts.values() for name in part)
        return [f"The run's own task can read and send these columns: {_quoted(offered)}."]
    by = request.recipe.preview.evaluate.by
    subgroups = [f"The values of {_quoted(by)}, as the names of subgroups."] if by else []
    if request.recipe.preview.federation.evaluates:
        return subgroups or ["None."]
    try:
        with listening(lambda warning: None):
            data, _ = read_dataset(registered, request.recipe.preview, site)
            names = preview_names(_own_recipe(request), site, data)
    except PotluckError as error:
        return [f"They cannot be listed, because a trial on your data alone failed. {error}"]
    version = policy.history_of(request.dataset).current
    lines = [f"This is from a trial on version {version} of your data, which sent nothing."]
    if names.columns:
        lines.append(f"The names of these columns: {_quoted(names.columns)}.")
    lines += [f"From {column!r}: {_quoted(values)}." for column, values in names.values.items()]
    if not names.values:
        lines.append("No value from any cell is named before the first round.")
    splits = list(data.rows.values())
    for column in names.columns:
        if column not in names.values and (ids := find_ids(splits, column)):
            lines.append(
                f"No value of {column!r} is named, because it may be an id: {ids.reason}. If it "
                f"identifies nobody, give `potluck site add --not-ids {shlex.quote(column)}`."
            )
    if names.columns:
        lines.append(
            "If a column has numbers here but text at another site, its common values are named "
            "too. To take a column out of all runs, give `potluck site add --drop COLUMN`."
        )
    return lines + subgroups


def _disclosure_lines(request: RunRequest, policy: SitePolicy) -> list[str]:
    """State the owner's rules for an analysis or trees, and what such thresholds do not stop."""
    if request.recipe.preview.grows_trees and not request.recipe.preview.federation.evaluates:
        rules = policy.datasets[request.dataset].demands.disclosure_rules
        return [
            "The model is boosted trees: many lists of questions about a row. The people who give "
            "the same answers make up a leaf, and the model holds a number for each leaf.",
            f"Your site refuses a run that allows leaves of under {rules.min_leaf} people "
            f"(--min-leaf), or that trains on under {rules.min_subset} of yours (--min-subset). "
            "You set both with `potluck site demand`.",
            "A leaf counts the people of all sites, so your site cannot check that the coordinator "
            "keeps to that limit.",
            "These rules do not cover the sums that you send, from which rows can be rebuilt. To "
            "have them added to other sites' before anybody sees them, demand --secure.",
        ]
    if request.recipe.own_task and request.recipe.is_analysis:
        return ["Nothing, unless the submitter's own code chooses to apply them."]
    task = _own_recipe(request).task
    if request.recipe.own_task or not task.task_traits().applies_disclosure_rules:
        return []
    lines = [
        "Your site withholds a figure, or refuses the run, if it would break one of these rules. "
        "You set them with `potluck site demand`.",
        *policy.datasets[request.dataset].demands.disclosure_rules.describe(),
        "The rules judge each run alone. Two runs whose rows differ by one person give that "
        "person's values away, so compare this run's columns and filters with earlier ones.",
        "Two tables that divide the same people in different ways can give a withheld count away.",
        "The rules do not stop a dishonest submitter or coordinator from choosing columns or "
        "weights that make a sum depend on one person.",
        "They do not cover your numbers of rows and of empty cells, the counts of pairs of "
        "categories in a regression, or the metrics on held-out rows. A quartile, or the time of a "
        "count of events, can be one person's value, though it does not show whose.",
    ]
    if getattr(task, "site_effects", False):
        lines.append(
            "The model has a term for each site. So the coordinator learns your site's own sums "
            "of each column, even with secure aggregation."
        )
    return lines


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _recipient_lines(
    request: OrderAtSite, permissions: Permissions, policy: SitePolicy | None
) -> list[str]:
    """Say what the coordinator, the other sites and the other members get.

    Without the site's `policy`, it cannot say which sites' keys the owner has yet to confirm.
    """
    order, recipe, site = request.signed.order, _own_recipe(request), request.site
    others = [other for other in order.sites if other != site]
    lines = _coordinator_lines(recipe, policy.unconfirmed(others) if policy else [])
    if recipe.aggregation.secure and {"strategy", "task"} & set(request.recipe.own_code):
        lines.append(
            "The run's own code can keep values out of those sums, by marking them public."
        )
    if recipe.federation.evaluates:
        return [
            *lines,
            "The scores have no noise, even if the model was trained with differential privacy.",
            f"You allow {_members(permissions.metrics)} to see your metrics.",
            f"You allow {_members(permissions.logs)} to read your error logs.",
        ]
    if others:
        lines.append(f"The run's other sites get the model in every round: {abbreviate(others)}.")
    else:
        lines.append("The run names no other site.")
    if order.open:
        lines.append("More sites may join later, and they get the model too.")
    if not recipe.privacy:
        lines.append(
            "The run adds no noise to hide the data: it has no differential privacy. So the "
            "model, and your changes to it, can reveal something about your rows."
        )
    return [
        *lines,
        *passed_on(recipe, site),
        f"You allow {_members(permissions.download)} to download the finished model.",
        f"You allow {_members(permissions.metrics)} to see your metrics, which say how well the "
        "model does on your rows.",
        f"You allow {_members(permissions.logs)} to read your error logs, which can contain data.",
    ]


def _coordinator_lines(recipe: Recipe, unconfirmed_sites: list[str]) -> list[str]:
    """Say what the coordinator sees, which depends on secure aggregation."""
    if not recipe.aggregation.secure:
        return ["The coordinator sees everything that leaves your site."]
    lines = [
        "The coordinator sees your numbers of rows, your column names and any warnings about your "
        "data. It sees everything else only after it is added up with other sites' numbers. This "
        "is called secure aggregation."
    ]
    if unconfirmed_sites:
        lines.append(
            f"You have not confirmed the keys of {abbreviate(unconfirmed_sites)}. So a dishonest "
            "coordinator could pose as them, and see your own numbers after all. "
            "`potluck site pins` lists the keys, and `potluck site pin` confirms one."
        )
    return lines


def _privacy_lines(request: OrderAtSite, spending: list[str]) -> list[str]:
    """State the run's differential privacy, if it has any, and what it does not protect.

    `spending` is the last lines, which say how much privacy the dataset has spent so far.
    """
    recipe = _own_recipe(request)
    privacy = recipe.privacy
    if privacy is None:
        return []
    guarantee = describe_guarantee(recipe, privacy, request.recipe.own_code)
    claim = "The run adds noise, to limit what the model can reveal about the data."
    if request.signed.bundle:
        claim = "The run adds noise to hide the data, but its own code could go round that noise."
    return [
        claim,
        f"The limit is ε = {privacy.epsilon:g} at δ = {privacy.delta:g}. The smaller these two "
        "numbers are, the less can be revealed.",
        f"What it protects: {guarantee['protects']}",
        f"From whom: {guarantee['against']}",
        *(f"Not covered. {line}" for line in guarantee["not_covered"]),
        *spending,
    ]


def _setting_lines(request: OrderAtSite) -> list[str]:
    """Return a line for each table of the recipe that bears on this site."""
    received, tables = request.recipe, _own_recipe(request).tables()
    # An analysis trains no network. The built-in task that replaces the submitter's own in
    # `preview` adds the tables for one, so they are left out.
    if received.is_analysis:
        tables = {name: table for name, table in tables.items() if name not in NETWORK_TABLES}
    if received.own_task:
        tables["task"] = received.tables["task"]
    if received.own_strategy:
        tables["strategy"] = received.tables["strategy"]
    return [
        f"{name}: {settings}"
        for name, table in tables.items()
        if name in _SHOWN_TABLES and (settings := _format_table(table))
    ]


def _own_recipe(request: OrderAtSite) -> Recipe:
    """Return the recipe as it applies to this site's group."""
    whole = request.recipe.preview
    return whole.of(whole.group_of(request.site))


def _format_table(table: dict[str, Any]) -> str:
    """Return a table's settings on one line, without `root` and those that are empty or off."""
    shown = {k: v for k, v in table.items() if k != "root" and v not in ([], {}, False)}
    return ", ".join(f"{key} = {value!r}" for key, value in shown.items())


def _members(names: list[str]) -> str:
    """Return a list of the members who have a right, as words for a sentence."""
    if EVERYONE in names:
        return "every member"
    return ", ".join(names) or "nobody else"
