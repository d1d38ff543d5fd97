"""Before training: count the sites' rows, have them agree, and check the recipe against both."""

import json
from collections.abc import Collection, Mapping

from potluck.core.errors import abbreviate
from potluck.core.setup import Agreement
from potluck.core.transport import Backend
from potluck.data.sites import RowCounts
from potluck.engine.recipes.base_model import add_base_model
from potluck.engine.recipes.compatibility import check_sites
from potluck.engine.recipes.groups import check_members, site_groups
from potluck.engine.recipes.protections import make_protections
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.recipes.unseen import choose_unseen, sites_outside_agreement
from potluck.engine.rounds.context import RoundContext
from potluck.engine.rounds.held_out import HeldOutValidator
from potluck.engine.rounds.plan import RunPlan, rows_in
from potluck.engine.sites.runtime import count_rows
from potluck.protections.privacy.accounting import require_accountant
from potluck.protections.secure_aggregation.journal import journal_of
from potluck.tasks.grouped import GroupedTask
from potluck.tasks.segmentation.network import SegmentationWarmStart
from potluck.tasks.segmentation.task import Segmentation
from potluck.tasks.supervised import SupervisedTask
from potluck.tasks.warm_start import WarmStart


def make_plan(
    recipe: Recipe,
    backend: Backend,
    represented: Mapping[str, RowCounts] | None = None,
    awaited: Collection[str] = (),
    agreed: Agreement | None = None,
    is_checked: bool = False,
) -> RunPlan:
    """Count the sites' rows, have the sites agree on their data, and return the run's plan.

    Args:
        recipe: The run's recipe.
        backend: The back end that reaches the sites.
        represented: The counts of the run's sites, if those of the back end only stand for them.
        awaited: The real sites that were asked, and that may still join.
        agreed: What the sites agreed when the run began, if it is being resumed.
        is_checked: Whether the caller has checked the sites' data already.
    """
    protections = make_protections(recipe, journal=journal_of(backend))
    fed = RoundContext(backend, recipe.seed, protections=protections)
    counted: dict[str, RowCounts] = dict(fed.call(count_rows, fed.sites)["counts"])
    older = older_sites(fed)
    fed.sizes = rows_in(counted, "train", sites_outside_agreement(recipe))
    counts = represented or counted
    fed.groups = site_groups(recipe.groups, counts)
    check_members(recipe.groups, counts)
    unseen = choose_unseen(recipe, counts, awaited)
    check_sites(recipe, counts, unseen, len(rows_in(counts, "train", unseen)))
    if recipe.privacy:
        require_accountant()
    if agreed is None and not is_checked:
        _check_counted_sites(recipe, backend, fed)
    agreed = _agree(recipe, fed) if agreed is None else agreed
    plan = RunPlan(recipe, counts, agreed, unseen, older)
    recipe.strategy.check(plan.setup)
    HeldOutValidator.of(plan)  # so that a fault in its rows shows before a file is written
    return plan


def older_sites(counted: RoundContext) -> list[str]:
    """Return the sites whose replies to `count_rows` show that they run the first release."""
    return [site for site, reply in counted.metadata if not reply.get("checks_data")]


def check_data(recipe: Recipe, backend: Backend) -> None:
    """Compare the sites' columns. Warn of their faults, and raise if any would spoil the run."""
    fed = RoundContext(backend, recipe.seed)
    fed.call(count_rows, fed.sites)
    _check_counted_sites(recipe, backend, fed)


def _check_counted_sites(recipe: Recipe, backend: Backend, counted: RoundContext) -> None:
    """Run the checks at the sites that have them, as their replies in `counted` say."""
    if not (checks := recipe.data_checks):
        return
    able = [site for site, reply in counted.metadata if reply.get("checks_data")]
    if outdated := [site for site in backend.sites if site not in able]:
        # A secure sum over fewer sites than the agreement's would give the others' share away.
        able = [] if recipe.aggregation.secure else able
        counted.warn(
            f"These sites run an older Potluck: {abbreviate(outdated)}. So "
            f"{'their data is not' if able else 'no data is'} checked across sites."
        )
    if able:
        protections = make_protections(recipe, journal=journal_of(backend))
        fed = RoundContext(backend, recipe.seed, protections=protections)
        fed.skip_calls()  # so that the task's own calls keep their numbers, which seed them
        checks.run(fed, able)


def _agree(recipe: Recipe, fed: RoundContext) -> Agreement:
    # Through JSON, so that a resumed run and a real site see what this one does.
    agreed: Agreement = json.loads(json.dumps(recipe.task.agree(fed)))
    if isinstance(recipe.task, GroupedTask):
        agreed = recipe.task.with_base(agreed, recipe.model, recipe.data.root)
    elif recipe.model.init and isinstance(recipe.task, SupervisedTask):
        warm_start = WarmStart(recipe.model.init, recipe.data.root)
        agreed = warm_start.keep_preparation(agreed, keeps_last_layer=recipe.model.head is None)
    elif recipe.model.init and isinstance(recipe.task, Segmentation):
        stated = [key for key, value in recipe.task if value is not None]
        earlier = SegmentationWarmStart(recipe.model.init, recipe.data.root)
        agreed = earlier.keep_format(agreed, stated)
    return add_base_model(recipe, agreed)
