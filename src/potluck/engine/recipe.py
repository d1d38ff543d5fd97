"""The recipe: every setting of a run, each table owned by the part that uses it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import tomlkit
from pydantic import Field, SerializeAsAny, model_validator

from potluck.aggregation.settings import (
    AggregationSettings,
    CompressionSettings,
    ContributionSettings,
)
from potluck.core.errors import InputError, suggest
from potluck.core.settings import Count, Settings, Whole
from potluck.core.strategy import Strategy
from potluck.core.usercode import is_reference, load_reference
from potluck.core.validation import S, check_keys, validate
from potluck.data.settings import DataSettings
from potluck.engine.attendance import FederationSettings
from potluck.engine.devices import DeviceName, Precision
from potluck.engine.evaluation import EvaluateSettings
from potluck.engine.groups import Group, parse_groups
from potluck.engine.hub.settings import HubSettings
from potluck.engine.local import LocalSettings
from potluck.engine.personal import PersonalSettings
from potluck.engine.privacy.settings import PrivacySettings
from potluck.engine.protections import check_protections
from potluck.engine.trackers import TrackingSettings
from potluck.models.settings import ModelSettings
from potluck.strategies import STRATEGIES
from potluck.strategies.products import averaging_products
from potluck.tasks import TASKS
from potluck.tasks.contract import Task
from potluck.tasks.grouped import Grouped


class Recipe(Settings):
    seed: Whole = 0
    """All randomness derives from it."""
    rounds: Count = 30
    """Raise it to continue a finished run."""
    device: DeviceName = "auto"
    """"cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if there is one."""
    precision: Precision = "auto"
    """The type that the forward pass runs in. "auto" is mixed where that is faster."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """CPU threads for each worker. The default is 1, or a share of the cores for a large model."""
    cohort_path: bool = True
    """Whether a simulation trains many small sites at once, where the model allows it."""
    data: DataSettings = Field(default_factory=DataSettings)
    task: SerializeAsAny[Task]
    groups: dict[str, Group] = Field(default_factory=dict)
    """Data and a task for each group of sites, which then share only an encoder."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    local: LocalSettings = Field(default_factory=LocalSettings)
    strategy: SerializeAsAny[Strategy]
    aggregation: AggregationSettings = Field(default_factory=AggregationSettings)
    compression: CompressionSettings | None = None
    contributions: ContributionSettings | None = None
    privacy: PrivacySettings | None = None
    personal: PersonalSettings = Field(default_factory=PersonalSettings)
    evaluate: EvaluateSettings = Field(default_factory=EvaluateSettings)
    federation: FederationSettings = Field(default_factory=FederationSettings)
    hub: HubSettings | None = None
    tracking: TrackingSettings = Field(default_factory=TrackingSettings)

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if (last := max(self.evaluate.rounds or [0])) > self.rounds:
            raise ValueError(f"evaluate.rounds has {last}, but there are {self.rounds} rounds.")
        quorum, cohort = self.federation.quorum, self.strategy.sites_per_round
        if quorum and cohort and quorum > cohort:
            raise ValueError(f"federation.quorum is {quorum}, but a round has {cohort} sites.")
        return self

    @model_validator(mode="after")
    def _check_finetuning(self) -> Self:
        try:
            if self.personal.finetune:
                self.local.changed(self.personal.finetune)
        except InputError as error:
            raise InputError(f"personal.finetune takes the keys of [local]. {error}") from None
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

    def of(self, group: str | None) -> "Recipe":
        """The recipe of one group, as if there were no others."""
        if group is None:
            return self
        own = self.groups[group]
        return self.model_copy(update={"data": own.data, "task": own.task, "groups": {}})

    def with_data(self, group: str | None, data: DataSettings) -> "Recipe":
        if group is None:
            return self.model_copy(update={"data": data})
        changed = self.groups[group].model_copy(update={"data": data})
        return self.model_copy(update={"groups": self.groups | {group: changed}})

    def group_of(self, site: str) -> str | None:
        """A real site's group, once `submit` has named each one's sites."""
        return next((name for name, own in self.groups.items() if site in (own.sites or ())), None)

    def tables(self) -> dict[str, Any]:
        """Every setting as plain values, defaults filled in."""
        unused = {"task" if self.groups else "groups"}
        tables = self.model_dump(mode="json", exclude_none=True, exclude=unused)
        for group in tables.get("groups", {}).values():
            if group["data"]["root"] == tables["data"]["root"]:
                del group["data"]["root"]
        return tables

    def toml(self) -> str:
        return tomlkit.dumps(self.tables())


def parse_recipe(given: Mapping[str, Any], folder: Path) -> Recipe:
    """Check a recipe's settings. `folder` is what `data.root` is relative to."""
    tables = dict(given)
    data = _table(tables, "data")
    root = data.get("root", "")
    if isinstance(root, str | Path):
        root = (folder / Path(root).expanduser()).resolve()
        tables["data"] = data | {"root": root}
    else:
        raise InputError(f"data.root should be a folder's path, not {root!r}.")
    check_keys(Recipe, tables, "", Recipe)
    if "groups" in tables:
        tables["groups"] = parse_groups(tables, parse_task)
        tables["task"] = Grouped(tasks={name: g.task for name, g in tables["groups"].items()})
    else:
        tables["task"] = parse_task(tables.get("task", {}), root)
    task = tables["task"]
    for name, default in task.defaults(_table(tables, "model")).items():
        is_table = isinstance(default, dict)
        tables[name] = default | _table(tables, name) if is_table else tables.get(name, default)
    tables["strategy"] = _choose(tables, "strategy", "name", Strategy, STRATEGIES, root, "fedavg")
    if isinstance(task, Grouped):
        equip = getattr(tables["strategy"], "equip", None)
        tables["task"] = task.model_copy(update={"equip": equip})
    written = {name: _table(tables, name) for name in ("data", "local")}
    for name, defaults in tables["strategy"].adapt(written).items():
        tables[name] = defaults | written[name]
    recipe = validate(Recipe, tables)
    task.check_batch(recipe.local.batch_size)
    if recipe.model.lora and recipe.model.lora.average == "products":
        recipe = recipe.model_copy(update={"strategy": averaging_products(recipe.strategy)})
    check_protections(recipe)
    return recipe


def parse_task(table: object, root: Path, name: str = "task") -> Task:
    return _choose({name: table}, name, "kind", Task, TASKS, root, None)


def _table(tables: Mapping[str, Any], name: str) -> dict[str, Any]:
    table = tables.get(name, {})
    if not isinstance(table, Mapping):
        raise InputError(f"{name} should be a table, with its keys under [{name}], not {table!r}.")
    return dict(table)


def _choose(
    tables: Mapping[str, Any],
    name: str,
    key: str,
    base: Any,
    built_in: Mapping[str, type[S]],
    root: Path,
    default: str | None,
) -> S:
    """The table as an instance of the class that its `key` names, built in or the user's own."""
    if isinstance(tables.get(name), base):
        ready: S = tables[name]
        if built_in.get(getattr(ready, key)) is type(ready) or is_reference(getattr(ready, key)):
            return ready
        return ready.model_copy(update={key: type(ready).__name__})
    table = _table(tables, name)
    choice = table.get(key, default)
    if not isinstance(choice, str):
        wrong = next((typo for typo in table if typo.casefold() == key), None)
        hint = f"It has {wrong!r}, but keys are lower case." if wrong else suggest("", built_in)
        raise InputError(f"The recipe needs {name}.{key}. {hint}")
    if is_reference(choice):
        kind = load_reference(choice, root)
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise InputError(f"{name}.{key}: {choice} is no subclass of potluck.{base.__name__}.")
        if lacking := vars(kind)["__abstractmethods__"]:
            raise InputError(f"{choice} needs a {min(lacking)} method.")
    elif (kind := built_in.get(choice)) is None:
        raise InputError(f"{name}.{key} cannot be {choice!r}. {suggest(choice, built_in)}")
    chosen: S = validate(kind, table | {key: choice}, name, Recipe)
    return chosen
