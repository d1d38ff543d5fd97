"""A site's policy: all that its owner has decided.

It is kept at the site, and no coordinator can change it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from filelock import FileLock
from pydantic import BaseModel, Field, field_validator

from potluck.core import disk
from potluck.core.disclosure_rules import DisclosureRules
from potluck.core.errors import InputError, suggest
from potluck.core.formats import FORMAT
from potluck.core.settings import Count, Positive, Settings
from potluck.data.rows import Rows, normalize_name
from potluck.network.home import MemberHome, load_strict
from potluck.network.protocol import EVERYONE, Dataset, DatasetPart, Digest, Grantee, RunId
from potluck.protections.privacy.settings import DEFAULT_DELTA, Delta, Epsilon, Unit

if TYPE_CHECKING:  # PyTorch is loaded only when a run's recipe is read
    from potluck.engine.recipes.recipe import Recipe


class OwnerDemands(Settings):
    """The protections that an owner demands of every run on a dataset."""

    min_cohort: Count = 1
    """The fewest sites that a round may have."""
    secure: bool = False
    """Whether sums must be secure."""
    epsilon: Epsilon | None = None
    """The largest ε of one run."""
    budget: Positive | None = None
    """The total ε of all runs, at which the site stops."""
    delta: Delta = DEFAULT_DELTA
    """The largest δ that a run may have. The ε spent from `budget` is computed at this δ."""
    unit: Unit = "record"
    """What `epsilon` and `budget` protect: each record, or the site as a whole."""
    min_count: Count = 1
    """The fewest people who must have a category or label before the site sends its name.

    The site also sends no metric that is computed from fewer people. Without `data.group`, each row
    counts as a person.
    """
    min_cell: Count = DisclosureRules.min_cell
    """This and the next three are the owner's `DisclosureRules`."""
    min_subset: Count = DisclosureRules.min_subset
    min_leaf: Count = DisclosureRules.min_leaf
    max_parameters: Positive = DisclosureRules.max_parameters

    @property
    def disclosure_rules(self) -> DisclosureRules:
        """The rules for analyses and trees. No threshold is below `min_count`."""
        return DisclosureRules(
            min_cell=max(self.min_cell, self.min_count),
            min_subset=max(self.min_subset, self.min_cell, self.min_count),
            min_leaf=max(self.min_leaf, self.min_count),
            max_parameters=self.max_parameters,
            are_enforced=True,
        )

    @property
    def largest_epsilon(self) -> float | None:
        """The largest ε that a run may have, or None if the owner demands no privacy.

        If the owner demands privacy, the site holds out no training rows for validation, because ε
        would not cover the metrics on those rows.
        """
        return min(filter(None, [self.epsilon, self.budget]), default=None)

    def check(self, recipe: "Recipe", site: str, sites: list[str]) -> None:
        """Refuse a run that does not meet every demand.

        `site` is this site's name, and `sites` are all the sites that the run asks to take part.
        """
        test_only = {s for own in recipe.groups or [None] for s in recipe.of(own).data.test_only}
        unmet = [*self._unmet_privacy(recipe), *self._unmet_cohort(recipe, {*sites} - test_only)]
        if self.largest_epsilon and site in test_only:
            unmet.append("that ε covers all its rows, which data.test_only would measure exactly")
        if self.largest_epsilon and (recipe.data.fold or recipe.federation.evaluates):
            unmet.append("that ε covers all its rows, which this run would measure exactly")
        if unmet:
            raise InputError(f"Its owner demands {'; and '.join(unmet)}.")

    def check_leaves(self, recipe: "Recipe") -> None:
        """Refuse trees whose leaves may be smaller than the disclosure rules allow."""
        min_leaf = self.disclosure_rules.min_leaf
        grows_trees = recipe.grows_trees and not recipe.federation.evaluates
        if grows_trees and recipe.model.tree_settings.min_rows < min_leaf:
            raise InputError(f"Its owner demands model.min_rows of at least {min_leaf}.")

    def describe(self) -> list[str]:
        """Return a sentence for each demand that is in force."""
        lines = []
        if self.min_cohort > 1:
            lines.append(f"At least {self.min_cohort} sites in a round.")
        if self.secure:
            lines.append("Secure aggregation, so the coordinator sees only sums over sites.")
        if self.largest_epsilon:
            protected = "each record" if self.unit == "record" else "the site as a whole"
            lines.append(f"Differential privacy for {protected}, with δ at most {self.delta:g}.")
            lines.append("No training row is set aside for metrics, which have no noise.")
        if self.epsilon:
            lines.append(f"At most ε = {self.epsilon:g} in a run.")
        if self.budget:
            lines.append(f"At most ε = {self.budget:g} over all runs.")
        if self.min_count > 1:
            lines.append(
                f"No category is named, and no metric is sent, for under {self.min_count} rows."
            )
        return lines

    def _unmet_privacy(self, recipe: "Recipe") -> list[str]:
        """Return the privacy settings that the recipe would need, if it lacks them."""
        largest, privacy = self.largest_epsilon, recipe.privacy
        if largest is None:
            return []
        if privacy and privacy.unit == self.unit:
            is_strong_enough = privacy.epsilon <= largest and privacy.delta <= self.delta
            if is_strong_enough:
                return []
        return [
            f'[privacy] with unit = "{self.unit}", epsilon at most {largest:g} and delta at most '
            f"{self.delta:g}"
        ]

    def _unmet_cohort(self, recipe: "Recipe", training_sites: set[str]) -> list[str]:
        """Return the unmet demands for secure sums, and for enough sites in a round."""
        from potluck.engine.recipes.unseen import unseen_names, with_unseen_drawn

        unmet = []
        # To protect a whole site, the sites must add the noise themselves, inside a secure sum.
        # Otherwise a site would have to trust the coordinator to add it.
        adds_own_noise = self.unit == "site" and self.largest_epsilon
        if (self.secure or adds_own_noise) and not recipe.aggregation.secure:
            unmet.append("aggregation.secure = true")
        unseen = unseen_names(with_unseen_drawn(recipe, training_sites))
        limits = {
            "the number of sites": len(training_sites - set(unseen)),
            "strategy.sites_per_round": recipe.strategy.sites_per_round,
            "federation.quorum": recipe.federation.quorum,
        }
        unmet += [
            f"at least {self.min_cohort} sites in a round, but {name} is {limit}"
            for name, limit in limits.items()
            if limit is not None and limit < self.min_cohort
        ]
        return unmet


class OwnerColumns(BaseModel, extra="forbid"):
    """What an owner has said about a dataset's columns."""

    keep: list[str] | None = None
    """The only columns that the site offers, or None to offer all."""
    drop: list[str] = Field(default_factory=list)
    """The columns that the site does not offer."""
    not_ids: list[str] = Field(default_factory=list)
    """The columns that look like ids but identify nobody, so their values may be named."""

    def offered(self, rows: Rows) -> Rows:
        """Return the rows with only the columns that the owner offers."""
        dropped = set(map(normalize_name, self.drop))
        kept = rows.table.column_names if self.keep is None else self.keep
        return rows.only(name for name in kept if normalize_name(name) not in dropped)


class DatasetHistory(BaseModel, extra="forbid"):
    """The versions of a dataset that have been registered. They are numbered from 1."""

    digests: list[Digest | None] = Field(default_factory=list)
    """A digest of each version's rows. It is None for data registered before these were kept."""
    current: int = 1
    withdrawn: list[int] = Field(default_factory=list)
    """The versions that no run may use any longer."""

    def register(self, digest: str | None) -> None:
        """Make these rows the current version. Rows registered before get their old number back."""
        if digest not in self.digests:
            self.digests.append(digest)
        self.current = self.digests.index(digest) + 1
        self.withdrawn = [version for version in self.withdrawn if version != self.current]

    def withdraw_old(self) -> None:
        self.withdrawn = [n for n in range(1, len(self.digests) + 1) if n != self.current]


class RegisteredDataset(BaseModel, extra="forbid"):
    """A dataset at its own site: where its files are, and what the owner has decided about it."""

    public: Dataset
    """The description and permissions, which are the only part that leaves the site."""
    sources: dict[DatasetPart, str]
    reading: dict[str, Any]
    """The owner's settings for reading the files."""
    columns: OwnerColumns = Field(default_factory=OwnerColumns)
    digest: Digest | None = None
    """A digest of the offered rows and columns, as they were when they were registered."""
    standing: list[Grantee] = Field(default_factory=list)
    """The members whose runs are approved in advance. New code still needs an approval."""
    demands: OwnerDemands = Field(default_factory=OwnerDemands)
    is_rehearsal: bool = False
    """Whether this is a rehearsal's site, which only warns of what disclosure rules forbid."""

    def with_data_of(self, other: "RegisteredDataset") -> "RegisteredDataset":
        """Return a copy with the data of `other`, and the same permissions and demands."""
        public = other.public.model_copy(update={"permissions": self.public.permissions})
        data = {"public": public, "sources": other.sources, "reading": other.reading}
        return self.model_copy(update=data | {"columns": other.columns, "digest": other.digest})

    def approves_in_advance(self, member: str) -> bool:
        return member in self.standing or EVERYONE in self.standing


class PinnedKey(BaseModel, extra="forbid"):
    """The only key that this site accepts for a member."""

    fingerprint: Annotated[str, Field(pattern="^[0-9a-f]{4}(-[0-9a-f]{4}){7}$")]
    confirmed: bool
    """Whether the owner got the fingerprint from the member, and not only from the coordinator."""


class SitePolicy(BaseModel, extra="forbid"):
    """The contents of a site's `policy.json`."""

    format: int = FORMAT
    datasets: dict[str, RegisteredDataset] = Field(default_factory=dict)
    histories: dict[str, DatasetHistory] = Field(default_factory=dict)
    """Each dataset's versions. They outlast its removal, because a run may still hold its rows."""
    pins: dict[str, PinnedKey] = Field(default_factory=dict)
    pinned_only: bool = False
    """Whether the site joins a secure sum only if the owner confirmed every other site's key."""
    code: list[Digest] = Field(default_factory=list)
    """The digests of approved code."""
    models: dict[str, Path | None] = Field(default_factory=dict)
    """The base models that runs may use. See `ResourceAllowlist`."""
    outside: dict[str, Path | None] = Field(default_factory=dict)
    """The other files and addresses that runs may use."""
    decisions: dict[RunId, bool] = Field(default_factory=dict)
    """Whether the owner approved each run that they have decided on."""

    @field_validator("datasets")
    @classmethod
    def _check_names(cls, datasets: dict[str, RegisteredDataset]) -> dict[str, RegisteredDataset]:
        for name, registered in datasets.items():
            if name != registered.public.name:
                raise ValueError(f"{name!r} has {registered.public.name!r} as its public.name")
        return datasets

    def history_of(self, dataset: str) -> DatasetHistory:
        """Return a dataset's versions. One that has no record of them is at its first."""
        return self.histories.get(dataset) or DatasetHistory(digests=[None])

    def register(self, name: str, registered: RegisteredDataset) -> None:
        """Add a dataset, or a new version of it that keeps its permissions and demands."""
        before = self.datasets.get(name)
        self.datasets[name] = before.with_data_of(registered) if before else registered
        history = self.history_of(name) if before else self.histories.get(name, DatasetHistory())
        history.register(registered.digest)
        self.histories[name] = history

    def unconfirmed(self, members: Iterable[str]) -> list[str]:
        """Return the members whose keys the owner has not confirmed with `potluck site pin`."""
        return [name for name in members if not (name in self.pins and self.pins[name].confirmed)]

    def find_dataset(self, dataset: str | None) -> RegisteredDataset:
        """Return the dataset of that name, or for None, the site's only one."""
        if dataset is None and len(self.datasets) == 1:
            return next(iter(self.datasets.values()))
        if not self.datasets:
            raise InputError("This site has no data yet: potluck site add --data NAME=PATH")
        if dataset not in self.datasets:
            problem = f"There is no dataset {dataset!r}." if dataset else "Give --dataset."
            raise InputError(f"{problem} {suggest(dataset or '', self.datasets)}")
        return self.datasets[dataset]


def read_policy(home: MemberHome) -> SitePolicy:
    path = home.path / "policy.json"
    return load_strict(SitePolicy, path) if path.exists() else SitePolicy()


@contextmanager
def edit_policy(home: MemberHome) -> Iterator[SitePolicy]:
    """Yield the policy under a lock, and save it afterwards.

    The running site sees the change before its next job.
    """
    home.require_owner()
    with FileLock(home.path / "policy.lock"):
        policy = read_policy(home)
        yield policy
        disk.write_text(home.path / "policy.json", policy.model_dump_json(indent=2))
