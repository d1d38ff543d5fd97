"""Before training: count the sites' rows, have them agree, and check the recipe against both."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from potluck.core.errors import InputError, suggest
from potluck.core.setup import Setup
from potluck.engine.calls import Backend
from potluck.engine.federation import Round
from potluck.engine.groups import check_members, homes
from potluck.engine.personal import Personal
from potluck.engine.protections import protections_of
from potluck.engine.recipe import Recipe
from potluck.engine.replica import Replica
from potluck.engine.secure import refusals
from potluck.engine.sitedata import COMMON_TEST, SPLITS, Census, Counts, Split
from potluck.engine.unseen import UNSEEN, choose_unseen
from potluck.tasks.contract import Agreement, Objective
from potluck.tasks.grouped import Grouped


@dataclass(frozen=True)
class Plan:
    """All that the coordinator knows of the sites."""

    recipe: Recipe
    counts: Mapping[str, Counts]
    agreed: Agreement
    unseen: Sequence[str] = ()
    """Sites that never train. No `sizes` has them."""

    @cached_property
    def groups(self) -> dict[str, str]:
        """Each site's group, if the recipe has any."""
        return homes(self.recipe.groups, self.counts)

    def of(self, group: str | None) -> "Plan":
        """The plan of one group, as if there were no others."""
        if group is None:
            return self
        counts = {site: own for site, own in self.counts.items() if self.groups[site] == group}
        unseen = [site for site in self.unseen if site in counts]
        return Plan(self.recipe.of(group), counts, self.agreed[group], unseen)

    @cached_property
    def objective(self) -> Objective:
        return self.recipe.task.objective(self.agreed, self.recipe.model, self.recipe.data.root)

    @property
    def personal(self) -> Personal:
        return Personal(self.recipe.personal, self.recipe.strategy)

    def sizes(self, split: Split) -> dict[str, int]:
        """The number of rows at each site that has any in a split."""
        return self._sizes[split]

    @cached_property
    def _sizes(self) -> dict[Split, dict[str, int]]:
        return {split: _rows(self.counts, split, self.unseen) for split in SPLITS}

    @property
    def cohort_size(self) -> int:
        return self.recipe.strategy.sites_per_round or len(self.sizes("train"))

    @property
    def setup(self) -> Setup:
        recipe = self.recipe
        return Setup(
            rounds=recipe.rounds,
            root=recipe.data.root,
            task=recipe.task,
            sizes=self.sizes("train"),
            groups=self.groups,
            cohort_size=self.cohort_size,
            build=lambda: Replica(self.objective, recipe.seed).model,
        )

    @property
    def headline_split(self) -> Split:
        return "test" if self.sizes("test") else "validation"

    @property
    def is_judged_by_own_models(self) -> bool:
        """Whether the headline metrics are those of each site's own model on its own rows."""
        at_home = self.sizes(self.headline_split).keys() <= self.sizes("train").keys()
        return at_home and self.personal.differs(self.objective)

    def describe_sites(self) -> dict[str, dict[str, object]]:
        """The `sites` of a summary, before metrics."""
        return {
            site: {key: n for key, n in counts.items() if n or key != "test_rows"}
            | ({UNSEEN: True} if site in self.unseen else {})
            for site, counts in self.counts.items()
            if site != COMMON_TEST
        }


def make_plan(
    recipe: Recipe, backend: Backend, represented: Mapping[str, Counts] | None = None
) -> Plan:
    """`represented` counts the run's sites, if those of the back end only speak for them."""
    protections = protections_of(recipe)
    fed = Round(backend, recipe.seed, protections=protections)
    census: dict[str, Counts] = dict(fed.call(Census().count, fed.sites)["counts"])
    fed.sizes = _rows(census, "train")
    counts = represented or census
    fed.groups = homes(recipe.groups, counts)
    check_members(recipe.groups, counts)
    unseen = choose_unseen(recipe, counts)
    training = len(_rows(counts, "train", unseen))
    _check_sites(recipe, counts.keys(), training)
    for protection in protections:
        protection.check_sites(counts.keys(), recipe.strategy.sites_per_round or training)
    if recipe.aggregation.secure:
        refusals.check_sites(counts, unseen)
    _check_private(recipe, counts)
    # Through JSON, so that a resumed run and a real site see what this one does.
    agreed = json.loads(json.dumps(recipe.task.agree(fed)))
    if isinstance(recipe.task, Grouped):
        agreed = recipe.task.with_base(agreed, recipe.model, recipe.data.root)
    plan = Plan(recipe, counts, agreed, unseen)
    recipe.strategy.check(plan.setup)
    return plan


def _rows(counts: Mapping[str, Counts], split: Split, unseen: Sequence[str] = ()) -> dict[str, int]:
    key = f"{split}_rows"
    rows = {site: n for site, own in counts.items() if (n := own[key])}  # type: ignore[literal-required]
    for site in unseen:
        rows.pop(site, None)
    return rows


def _check_private(recipe: Recipe, counts: Mapping[str, Counts]) -> None:
    if recipe.personal.private and not all(own["train_rows"] for own in counts.values()):
        raise InputError(
            "With personal.private, only a site that trains has a whole model. Give each site its "
            "own held-out rows, in place of data.test_only or one source for all of them."
        )


def _check_sites(recipe: Recipe, sites: Collection[str], training: int) -> None:
    named = {"data.test_only": recipe.data.test_only}
    named |= {f"evaluate.groups.{group}": names for group, names in recipe.evaluate.groups.items()}
    for key, names in named.items():
        if unknown := {name for name in names if name not in sites}:
            raise InputError(
                f"{key}: there is no site {min(unknown)!r}. {suggest(min(unknown), sites)}"
            )
    if not training:
        raise InputError("No site trains. Take one out of data.test_only or evaluate.unseen.")
    if (wanted := recipe.strategy.sites_per_round or 0) > training:
        raise InputError(
            f"strategy.sites_per_round is {wanted}, but only {training} sites train. Lower it."
        )
