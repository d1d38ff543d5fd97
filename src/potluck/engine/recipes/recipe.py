"""The recipe: every setting of a run, each table owned by the part that uses it."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import tomlkit
from pydantic import Field, PrivateAttr, SerializeAsAny, model_validator

from potluck.core.settings import Count, Settings, Whole
from potluck.core.strategy import Strategy
from potluck.core.usercode import is_built_in, is_reference
from potluck.data.rows import normalize_name
from potluck.data.settings import DataSettings
from potluck.engine.recipes.evaluate_settings import EvaluateSettings
from potluck.engine.recipes.groups import GroupSettings
from potluck.engine.recipes.hub_settings import HubSettings
from potluck.engine.recipes.settings import (
    NETWORK_TABLES,
    TRAINING_TABLES,
    FederationSettings,
    PersonalSettings,
    TrackingSettings,
)
from potluck.models.settings import ModelSettings
from potluck.protections.privacy.settings import PrivacySettings
from potluck.protections.settings import (
    AggregationSettings,
    CompressionSettings,
    ContributionSettings,
)
from potluck.tasks.analysis import Analysis
from potluck.tasks.base import Task
from potluck.tasks.checks.steps import DataChecks
from potluck.tasks.preparation.settings import PrepareSettings
from potluck.tasks.trees.boosting import TreeBoosting
from potluck.training.devices import DeviceName, Precision
from potluck.training.settings import LocalSettings


class Recipe(Settings):
    """Every setting of a run."""

    seed: Whole = 0
    """The seed from which all randomness derives, apart from the noise of `[privacy]`."""
    rounds: Count = 30
    """The number of rounds, which is 100 for trees. Raise it to continue a finished run."""
    device: DeviceName = "auto"
    """Where sites train: "cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if one works."""
    precision: Precision = "auto"
    """The number type of the forward pass. "auto" uses mixed precision where that is faster."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """CPU threads for each worker. The default is 1, or a share of the cores for a large model."""
    cohort_path: bool = True
    """Whether a simulation trains many small sites at once, where the model allows it."""
    data: DataSettings = Field(default_factory=DataSettings)
    """Where the rows come from, how they are read, and which are held out."""
    prepare: PrepareSettings | None = None
    """Rename, mend and filter each site's rows before the task sees them."""
    task: SerializeAsAny[Task]
    """What is learned. Its `kind` decides which other keys it has."""
    groups: dict[str, GroupSettings] = Field(default_factory=dict)
    """Data and a task for each group of sites, which then share only an encoder."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    """The network that is trained, or the boosted trees."""
    local: LocalSettings = Field(default_factory=LocalSettings)
    """How each site trains in a round."""
    strategy: SerializeAsAny[Strategy]
    """How the sites learn together. Its `name` decides which other keys it has."""
    aggregation: AggregationSettings = Field(default_factory=AggregationSettings)
    """How the sites' updates are combined: by a robust rule, or in a secure sum."""
    compression: CompressionSettings | None = None
    """Send models and updates in fewer bytes."""
    contributions: ContributionSettings | None = None
    """Score each site by how much its updates help."""
    privacy: PrivacySettings | None = None
    """Differential privacy for each record, or for each site."""
    personal: PersonalSettings = Field(default_factory=PersonalSettings)
    """Give each site a model of its own."""
    evaluate: EvaluateSettings = Field(default_factory=EvaluateSettings)
    """When the model is measured, and by which metrics."""
    federation: FederationSettings = Field(default_factory=FederationSettings)
    """Which real sites take part, and how long a round waits for them."""
    hub: HubSettings | None = None
    """Publish checkpoints as the run goes, or start from one."""
    tracking: TrackingSettings = Field(default_factory=TrackingSettings)
    """Copy the metrics to TensorBoard or Weights & Biases."""

    _written: Mapping[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def written(self) -> Mapping[str, Any]:
        """The tables as the user gave them, before any default was filled in."""
        return self._written

    @property
    def is_analysis(self) -> bool:
        """Whether the task runs its own rounds, without a network or a strategy."""
        return isinstance(self.task, Analysis)

    @property
    def grows_trees(self) -> bool:
        """Whether the model is boosted trees, whose strategy follows from `[model]`."""
        return isinstance(self.strategy, TreeBoosting)

    @property
    def planned_rounds(self) -> int | None:
        """The number of rounds, or None for an analysis, which runs until it has converged."""
        return None if self.is_analysis else self.rounds

    @property
    def tasks(self) -> list[Task]:
        """The recipe's task, or that of each of its groups."""
        return [group.task for group in self.groups.values()] or [self.task]

    @property
    def data_checks(self) -> DataChecks | None:
        """The checks across sites, if the task names columns for them."""
        checked = self.task.task_traits().checked_columns
        return DataChecks(checked, is_private=self.privacy is not None) if checked else None

    @property
    def own_code(self) -> list[str]:
        """The parts of the recipe that are the user's own code, and that run at the sites."""
        is_own = {
            "strategy": not is_built_in(self.strategy),
            "task": not all(map(is_built_in, self.tasks)),
            "model": is_reference(self.model.name) or self.task.task_traits().runs_own_model,
            "optimizer": self.local.has_own_optimizer or self.local.scheduler is not None,
            "metrics": bool(self.evaluate.metrics),
        }
        return [part for part, own in is_own.items() if own]

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if (last := max(self.evaluate.rounds or [0])) > self.rounds:
            raise ValueError(f"evaluate.rounds has {last}, but there are {self.rounds} rounds.")
        quorum, cohort = self.federation.quorum, self.strategy.sites_per_round
        if quorum and cohort and quorum > cohort:
            raise ValueError(f"federation.quorum is {quorum}, but a round has {cohort} sites.")
        return self

    @model_validator(mode="after")
    def _check_site_baselines(self) -> Self:
        if not self.federation.baselines:
            return self
        obstacles = {
            "[privacy]: a lone model has no noise, so ε would not cover its metrics": self.privacy,
            "[groups]": self.groups,
            "hub.start: the lone models would start from nothing": self.hub and self.hub.start,
            "strategy.seconds: the lone models need as many batches as the sites had": (
                (goal := self.strategy.strategy_traits().goal) and goal.seconds
            ),
        }
        if obstacle := next(filter(obstacles.get, obstacles), None):
            raise ValueError(f"federation.baselines (--baselines) cannot go with {obstacle}.")
        return self

    @model_validator(mode="after")
    def _check_reports(self) -> Self:
        evaluate = self.evaluate
        averages = "group_avg" in evaluate.report
        if averages != bool(evaluate.groups) and not (averages and self.groups):
            raise ValueError(
                'evaluate: groups and the report form "group_avg" need each other. Give both.'
            )
        if self.groups and evaluate.metrics:
            raise ValueError("evaluate.metrics cannot measure groups with different tasks.")
        return self

    @model_validator(mode="after")
    def _check_person_column(self) -> Self:
        for own in map(self.of, self.groups or [None]):
            if own.data.group is None:
                continue
            needed = map(normalize_name, own.task.task_traits().required_columns)
            if normalize_name(own.data.group) in needed:
                raise ValueError(
                    f"{own.data.group!r} is data.group, which no task can read. "
                    "Remove it from [task]."
                )
        return self

    def of(self, group: str | None) -> "Recipe":
        """Return the recipe of one group, as if there were no others."""
        if group is None:
            return self
        own = self.groups[group]
        return self.model_copy(update={"data": own.data, "task": own.task, "groups": {}})

    def with_data(self, group: str | None, data: DataSettings) -> "Recipe":
        """Return the recipe with other `[data]`, or with other data for one group."""
        if group is None:
            return self.model_copy(update={"data": data})
        changed = self.groups[group].model_copy(update={"data": data})
        return self.model_copy(update={"groups": self.groups | {group: changed}})

    def group_of(self, site: str) -> str | None:
        """Return a real site's group. It is known once `submit` has listed each group's sites."""
        return next((name for name, own in self.groups.items() if site in (own.sites or ())), None)

    def tables(self) -> dict[str, Any]:
        """Return every setting as plain values, with the defaults filled in."""
        unused = {"task" if self.groups else "groups"}
        if self.is_analysis:
            unused.update(NETWORK_TABLES)
        if self.grows_trees:
            unused.update(TRAINING_TABLES)
        tables = self.model_dump(mode="json", exclude_none=True, exclude=unused)
        for group in tables.get("groups", {}).values():
            if group["data"]["root"] == tables["data"]["root"]:
                del group["data"]["root"]
        return tables

    def toml(self) -> str:
        """Return `tables` as TOML."""
        return tomlkit.dumps(self.tables())
