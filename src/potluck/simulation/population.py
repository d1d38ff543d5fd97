"""Make a simulation's sites from the sources that its recipe names."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from potluck.core.errors import InputError, suggest
from potluck.core.run_warnings import RunWarning, recording, warn
from potluck.core.seeds import generator
from potluck.data.fingerprints import rows_fingerprint
from potluck.data.groups import RowGroups
from potluck.data.partitions import Partition
from potluck.data.rows import Indices, Rows, StepRows, normalize_name
from potluck.data.sites import COMMON_TEST, SiteData
from potluck.engine.recipes.groups import require_one_group_each
from potluck.engine.recipes.recipe import Recipe
from potluck.engine.sites.splits import (
    add_split,
    drop_unlabelled,
    limit_rows,
    make_site,
    read_source,
    require_people,
    row_groups,
    split_indices,
    split_rows,
    warn_of_repeated_people,
    warn_of_shared_people,
)
from potluck.simulation.dataset_population import SiteDatasets
from potluck.simulation.lazy_population import MAX_EAGER_SITES, LazyPopulation, SiteRowIndex
from potluck.tasks.checks.proposals import WHOLE_SOURCE
from potluck.tasks.classification import Classification
from potluck.tasks.grouped import errors_in_group
from potluck.tasks.module_task import ModuleTask
from potluck.tasks.preparation.preparation import Preparation
from potluck.tasks.preparation.settings import TEST_SOURCE
from potluck.tasks.tabular import cells

MAX_COMPARED_SITES = 100
MAX_LABEL_CHART_SITES = 1000
MAX_LABEL_CHART_CLASSES = 20


@dataclass
class Population:
    """The data of all the sites of a simulation."""

    sites: dict[str, SiteData] | LazyPopulation = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Each source's fingerprint, by the recipe key that names the source."""
    dropped: int = 0
    """The number of rows without a label, in all sources. Some may belong to no site."""
    undivided: dict[str, SiteData] = field(default_factory=dict)
    """The sources to check in place of the sites, if one source was dealt out among those.

    Such sites differ only as the partition made them, so comparing them would show nothing.
    """
    prepared: dict[str, list[StepRows]] = field(default_factory=dict)
    """The rows in and out at each step of `[prepare]`, for the sources that no one site holds."""
    warnings: list[RunWarning] = field(default_factory=list)
    """The warnings that were given while the sources were read."""


def read_population(recipe: Recipe) -> Population:
    """Read the recipe's sources, divide them among the sites, and split each site's rows."""
    with recording() as warnings:
        if isinstance(recipe.task, ModuleTask):
            datasets = SiteDatasets.named_by(recipe, recipe.task.own_code().collate_fn)
            population = Population(datasets.sites(recipe), datasets.fingerprints())
        else:
            population = _read_groups(recipe) if recipe.groups else _read_sources(recipe)
    population.sites = with_test_for_own_models(recipe, population.sites)
    population.warnings = warnings
    for site in recipe.prepare.sites if recipe.prepare else ():
        if site not in population.sites and (site != TEST_SOURCE or recipe.data.test is None):
            _require_known_site(site, population, recipe)
    return population


def _require_known_site(site: str, population: Population, recipe: Recipe) -> None:
    """Refuse a name in `prepare.sites` that is no simulated site, unless it may be a real one."""
    is_common_source = site == TEST_SOURCE and COMMON_TEST in population.sites
    if not (is_common_source or recipe.data.dataset):
        hint = suggest(site, population.sites)
        raise InputError(f"prepare.sites names {site!r}, but there is no such site. {hint}")


def with_test_for_own_models(
    recipe: Recipe, sites: dict[str, SiteData] | LazyPopulation
) -> dict[str, SiteData] | LazyPopulation:
    """Give every site the common test rows, if the sites' own models are to be scored on them."""
    task = recipe.task
    has_no_global_model = isinstance(task, ModuleTask) and None not in task.own_code().models
    has_common_test = COMMON_TEST in sites and "test" in sites[COMMON_TEST].splits
    if recipe.evaluate.own_models_on_test and not has_common_test:
        raise InputError("evaluate.own_models_on_test needs one test source for all sites.")
    # A user's strategy that keeps a model at each site may never train the global one.
    keeps_models = (
        "strategy" in recipe.own_code and recipe.strategy.strategy_traits().sites_keep_models
    )
    is_needed = has_no_global_model or (keeps_models and recipe.evaluate.own_models_on_test is None)
    if not (recipe.evaluate.own_models_on_test or (is_needed and has_common_test)):
        return sites
    sites = dict(sites)
    common = sites.pop(COMMON_TEST).splits
    return {site: replace(data, splits={**data.splits, **common}) for site, data in sites.items()}


def _read_groups(recipe: Recipe) -> Population:
    """Read the sources of each of the recipe's `[groups]`, and join their sites."""
    whole, members = Population(), {}
    for group in recipe.groups:
        with errors_in_group(group):
            part = _read_sources(recipe.of(group), group)
        if COMMON_TEST in part.sites:
            # No site's model fits another site, so each is scored on its own copy of these rows.
            part.sites = dict(part.sites)
            common = part.sites.pop(COMMON_TEST).splits
            part.sites = {
                site: replace(data, splits={**data.splits, **common})
                for site, data in part.sites.items()
            }
        members[group] = list(part.sites)
        for site, data in part.sites.items():
            whole.sites[site] = replace(data, group=group)
        whole.fingerprints |= {f"groups.{group}.{k}": v for k, v in part.fingerprints.items()}
        whole.prepared |= {f"groups.{group}.{key}": own for key, own in part.prepared.items()}
        whole.dropped += part.dropped
    require_one_group_each(members)
    return whole


def _read_sources(recipe: Recipe, group: str | None = None) -> Population:
    """Read the sources under `[data]`. Unnamed sites are named after `group`."""
    data = recipe.data
    if not (data.sites or data.path):
        raise InputError(
            "A simulation needs data: set data.sites (a source for each site) or data.path."
        )
    reader = _PopulationReader(recipe)
    for site, source in (data.sites or {}).items():
        reader.add_site(site, source, f"data.sites.{site}")
    if data.path and data.partition:
        reader.add_partition(data.path, data.partition, group)
    elif data.path:
        reader.add_site(group or "site-1", data.path, "data.path")
    for split, sources in (("validation", data.validation), ("test", data.test)):
        if isinstance(sources, str):
            reader.add_held_out(COMMON_TEST, split, sources, f"data.{split}")
        elif isinstance(sources, dict):
            for site, source in sources.items():
                reader.add_held_out(site, split, source, f"data.{split}.{site}")
    return reader.population


class _PopulationReader:
    """Reads data sources, and adds their rows to a `Population`.

    In every method, `key` is the recipe's setting that names the source, such as "data.path".
    """

    def __init__(self, recipe: Recipe) -> None:
        self.population = Population()
        self._task = recipe.task
        self._data = recipe.data
        self._prepare = recipe.prepare
        self._seed = recipe.seed
        self._site_column = recipe.data.partition and recipe.data.partition.column
        self._first_keys: dict[str, str] = {}
        """For each fingerprint of a site's rows, the recipe key of the first source that had it."""

    def add_site(self, site: str, source: str, key: str) -> None:
        """Add a site that has a source of its own."""
        site_data = make_site(
            self._read(source, key, site), self._task, self._data, self._seed, site
        )
        self.population.sites[site] = site_data
        self.population.dropped += site_data.dropped
        first = self._first_keys.setdefault(self.population.fingerprints[key], key)
        if first != key:
            warn(
                f"{key} holds the same rows as {first}. They count twice, and each site trains on "
                "rows that the other holds out, so validation scores will be too good."
            )

    def add_partition(self, source: str, partition: Partition, prefix: str | None) -> None:
        """Divide one source among many sites. A `prefix` starts each name, in place of "site"."""
        task, data, seed = self._task, self._data, self._seed
        rows = self._read_partitioned(source)
        require_people(rows, data)
        warn_of_repeated_people(rows, task)
        rows, dropped = drop_unlabelled(rows, task, data)
        self.population.dropped += len(dropped)
        rows = limit_rows(rows, task, data, seed, "partition")
        # Rows that belong together go to one site, so the partition sees one row of each group.
        groups = row_groups(self._with_people_by_site(rows), task)
        leaders = rows if len(groups) == len(rows) else rows.take(groups.leaders)
        parts = partition.divide(leaders, task.classes_of, generator(seed, "partition"))
        dropped_by_site = self._count_by_site(dropped, parts)
        if prefix:
            names = {site: f"{prefix}-{site.removeprefix('site-')}" for site in parts}
            dropped_by_site = {names[site]: count for site, count in dropped_by_site.items()}
            parts = {names[site]: part for site, part in parts.items()}
        rows = self._without_site_column(rows)
        if empty := [site for site, part in parts.items() if len(part) == 0]:
            raise InputError(
                f"data.partition leaves {empty[0]} without rows. Ask for fewer sites or labels."
            )
        if not self._site_column or len(parts) > MAX_COMPARED_SITES:
            self.population.undivided[WHOLE_SOURCE] = SiteData({"train": rows})
        if len(parts) > MAX_EAGER_SITES:
            indices = ((site, self._split(groups, parts[site], site)) for site in parts)
            self.population.sites = LazyPopulation(
                rows, SiteRowIndex.of(indices), dropped_by_site, data.train_on_validation
            )
            return
        for site, part in parts.items():
            if len(groups) == len(rows):  # this gives the splits of `split_rows`, with fewer copies
                chosen = self._split(groups, part, site)
                splits = {split: rows.take(indices) for split, indices in chosen.items()}
            else:
                splits = split_rows(rows.take(groups.rows(part)), task, data, seed, site)
            site_data = SiteData(splits, dropped_by_site.get(site, 0), data.train_on_validation)
            self.population.sites[site] = site_data

    def add_held_out(self, site: str, split: str, source: str, key: str) -> None:
        """Give a site validation or test rows from a source of their own."""
        rows = self._without_site_column(self._read(source, key, site))
        sites, fingerprints = self.population.sites, self.population.fingerprints
        for other in fingerprints:
            is_same = fingerprints[other] == fingerprints[key]
            if is_same and not other.startswith(f"data.{split}"):
                raise InputError(f"{key} holds the same rows as {other}. Give it other rows.")
        if split == "validation" and site != COMMON_TEST and site not in sites:
            raise InputError(f"{key}: there is no site {site!r}. {suggest(site, sites)}")
        if site == COMMON_TEST:
            warn_of_shared_people(rows, split, self._training_rows())
        before = sites.get(site, SiteData({}))
        sites[site] = add_split(before, split, rows, self._task, self._data, self._seed, site)
        self.population.dropped += sites[site].dropped - before.dropped
        if undivided := self.population.undivided:
            earlier = undivided.get(site, SiteData({})).splits
            undivided[site] = SiteData({**earlier, split: sites[site].splits[split]})

    def _training_rows(self) -> list[Rows]:
        """Return the rows of the sites so far. For very many sites, that is their whole source."""
        sites = self.population.sites
        if isinstance(sites, LazyPopulation):
            return [sites.source] if isinstance(sites.source, Rows) else []
        return [data.rows["train"] for data in sites.values() if "train" in data.rows]

    def _with_people_by_site(self, rows: Rows) -> Rows:
        """Count an id as another person at each site, if a column says where the rows belong.

        Sites often number their patients from 1, and a real site cannot see another's ids either.
        """
        if not self._site_column or rows.people is None:
            return rows
        sites = cells.read_categories(rows, self._site_column).ranks()
        return replace(
            rows, people=np.unique(rows.people, return_inverse=True)[1] * len(rows) + sites
        )

    def _count_by_site(self, rows: Rows, sites: Iterable[str]) -> dict[str, int]:
        """Count the rows that the site column gives to each site, for the sites that have any."""
        if not (self._site_column and len(rows)):
            return {}
        names = rows.column(self._site_column).to_pylist()
        counts = Counter(normalize_name(str(name)) for name in names)
        return {site: count for site in sites if (count := counts[normalize_name(site)])}

    def _split(self, groups: RowGroups, part: Indices, site: str) -> dict[str, Indices]:
        """Return the indices of a site's rows in each split, as `split_rows` would choose them.

        `part` holds the site's groups of rows, as positions in `groups`.
        """
        data = self._data
        if not (data.held_out or data.fold) and data.sample == 1 and site not in data.test_only:
            return {"train": groups.rows(part)}  # spares a large population seconds of shuffling
        by_split = split_indices(len(part), data, self._seed, site)
        return {split: groups.rows(part[chosen]) for split, chosen in by_split.items()}

    def _read_partitioned(self, source: str) -> Rows:
        """Read and prepare the source that is divided among the sites."""
        if named := set(self._prepare.sites if self._prepare else ()) - {TEST_SOURCE}:
            raise InputError(
                f"prepare.sites names {min(named)!r}, but data.path is prepared as a whole, before "
                "it is divided. Give each site a file of its own, in data.sites."
            )
        return self._read(source, "data.path", None)

    def _read(self, source: str, key: str, site: str | None) -> Rows:
        """Read a source, prepare it as a site would, and record its fingerprint."""
        preparation = Preparation.at(site, self._prepare)
        rows = read_source(source, self._data, self._task.task_traits(), preparation=preparation)
        if rows.prepared and site in (None, COMMON_TEST):
            self.population.prepared[key] = list(rows.prepared)
        self.population.fingerprints[key] = rows_fingerprint(rows)
        return rows

    def _without_site_column(self, rows: Rows) -> Rows:
        """Drop the column that says which site a row belongs to, because real sites lack it.

        The column stays if the task's settings name it.
        """
        column = self._site_column
        named = map(normalize_name, self._task.task_traits().required_columns)
        if column and rows.has(column) and normalize_name(column) not in named:
            return rows.without(column)
        return rows


def count_labels(recipe: Recipe, sites: Mapping[str, SiteData]) -> dict[str, dict[str, int]]:
    """Return the number of training rows by site and label, for the report.

    The result is empty if the run has differential privacy or secure aggregation, or if there are
    too many sites or labels to show. Real sites never send these counts.
    """
    task, hidden = recipe.task, recipe.privacy or recipe.aggregation.secure
    if hidden or not isinstance(task, Classification) or len(task.label) > 1:
        return {}
    if len(sites) > MAX_LABEL_CHART_SITES:
        return {}
    counts: dict[str, Counter[str]] = {}
    for site, data in sites.items():
        rows = data.rows.get("train")
        if rows is None or not rows.has(task.label[0]):
            continue
        if pa.types.is_nested((column := rows.column(task.label[0])).type):
            return {}
        counts[site] = Counter()
        for entry in pc.value_counts(column).to_pylist():
            counts[site][cells.cell_key(entry["values"])] += entry["counts"]
    names = sorted(set().union(*counts.values()), key=cells.natural_order)
    if len(names) > MAX_LABEL_CHART_CLASSES:
        return {}
    return {site: {name: own[name] for name in names} for site, own in counts.items()}
