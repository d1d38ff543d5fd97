"""Make simulated sites from a recipe's sources."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from potluck.core.errors import InputError
from potluck.core.seeds import generator
from potluck.data.fingerprints import fingerprint
from potluck.data.partitions import Partition
from potluck.data.rows import Indices, Rows, fold
from potluck.engine.recipe import Recipe
from potluck.engine.sitedata import (
    COMMON_TEST,
    SiteData,
    drop_unlabelled,
    limit_rows,
    read_source,
    split_indices,
)


@dataclass
class Population:
    sites: dict[str, SiteData] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """By the recipe key that names the source."""
    dropped: int = 0
    """Rows without a label in all sources. Those dropped before a partition are no site's."""


def read_population(recipe: Recipe) -> Population:
    data = recipe.data
    if not (data.sites or data.path):
        raise InputError(
            "A simulation needs data: set data.sites (a source for each site) or data.path."
        )
    reader = _Reader(recipe)
    for site, source in (data.sites or {}).items():
        reader.add_site(site, source, f"data.sites.{site}")
    if data.path and data.partition:
        reader.add_partition(data.path, data.partition)
    elif data.path:
        reader.add_site("site-1", data.path, "data.path")
    if isinstance(data.test, str):
        reader.add_test(COMMON_TEST, data.test, "data.test")
    else:
        for site, source in (data.test or {}).items():
            reader.add_test(site, source, f"data.test.{site}")
    return reader.population


class _Reader:
    def __init__(self, recipe: Recipe) -> None:
        self.population = Population()
        self._recipe = recipe
        self._data = recipe.data
        self._site_column = recipe.data.partition and recipe.data.partition.column

    def add_site(self, site: str, source: str, key: str) -> None:
        rows, dropped = self._read(source, key)
        rows = limit_rows(rows, self._data, self._recipe.seed, site)
        self._add(site, rows, np.arange(len(rows)), len(dropped))

    def add_partition(self, source: str, partition: Partition) -> None:
        seed, task = self._recipe.seed, self._recipe.task
        rows, dropped = self._read(source, "data.path")
        rows = limit_rows(rows, self._data, seed, "partition")
        parts = partition.divide(rows, task.classes, generator(seed, "partition"))
        lost = Counter[str]()
        if self._site_column:
            names = dropped.column(self._site_column).to_pylist()
            lost.update(fold(str(name)) for name in names)
        rows = self._without_site_column(rows)
        for site, indices in parts.items():
            if len(indices) == 0:
                raise InputError(
                    f"data.partition leaves {site} without rows. Ask for fewer sites or labels."
                )
            self._add(site, rows, indices, lost[fold(site)])

    def add_test(self, site: str, source: str, key: str) -> None:
        rows, dropped = self._read(source, key)
        prints = self.population.fingerprints
        for other in prints:
            if prints[other] == prints[key] and not other.startswith("data.test"):
                raise InputError(f"{key} holds the same rows as {other}. Test on other rows.")
        before = self.population.sites.get(site, SiteData({}))
        if "test" in before.splits:
            raise InputError(f"{site} is in both data.test and data.test_only. Keep one.")
        splits = {**before.splits, "test": self._without_site_column(rows)}
        self.population.sites[site] = SiteData(splits, before.dropped + len(dropped))

    def _read(self, source: str, key: str) -> tuple[Rows, Rows]:
        task = self._recipe.task
        rows = read_source(source, self._data, task.verbatim_columns())
        self.population.fingerprints[key] = fingerprint(rows.table)
        kept, dropped = drop_unlabelled(rows, task, self._data)
        self.population.dropped += len(dropped)
        return kept, dropped

    def _add(self, site: str, rows: Rows, indices: Indices, dropped: int) -> None:
        sides = split_indices(len(indices), self._data, self._recipe.seed, site)
        splits = {split: rows.take(indices[side]) for split, side in sides.items()}
        self.population.sites[site] = SiteData(splits, dropped)

    def _without_site_column(self, rows: Rows) -> Rows:
        """Real sites would not have the column that names them, so it is no feature."""
        column = self._site_column
        named = map(fold, self._recipe.task.named_columns())
        if column and rows.has(column) and fold(column) not in named:
            return rows.without(column)
        return rows
