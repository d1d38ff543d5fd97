"""A site's data: rows without labels dropped, the rest divided into splits, and counted."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, TypedDict

import numpy as np

from potluck.aggregation.reducers import Gather
from potluck.core.errors import InputError
from potluck.core.seeds import generator
from potluck.core.steps import Reply, step
from potluck.data.readers import read_rows
from potluck.data.rows import Indices, Rows
from potluck.data.settings import DataSettings
from potluck.tasks.contract import Examples, Objective, Task

log = logging.getLogger(__name__)

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

COMMON_TEST = "(test)"
"""Holds a test source that is no site's own."""


@dataclass(frozen=True)
class SiteData:
    splits: Mapping[str, Rows | Examples]
    """Only those that have rows."""
    dropped: int = 0

    @property
    def rows(self) -> dict[str, Rows]:
        return {split: part for split, part in self.splits.items() if isinstance(part, Rows)}

    @property
    def examples(self) -> dict[str, Examples]:
        return {split: part for split, part in self.splits.items() if not isinstance(part, Rows)}

    def encoded(self, objective: Objective) -> "SiteData":
        encoded = {split: objective.encode(rows) for split, rows in self.rows.items()}
        return SiteData(self.examples | encoded, self.dropped)


class Counts(TypedDict):
    train_rows: int
    validation_rows: int
    test_rows: int
    dropped_rows: int


class HasData(Protocol):
    @property
    def data(self) -> SiteData: ...


class Census:
    @step(counts=Gather())
    def count(self, site: HasData) -> Reply:
        counts = {f"{split}_rows": len(site.data.splits.get(split, ())) for split in SPLITS}
        return Reply(counts=counts | {"dropped_rows": site.data.dropped})


def read_source(source: str, data: DataSettings, verbatim: list[str]) -> Rows:
    return read_rows(source, data.root, data.model_copy(update={"text": [*data.text, *verbatim]}))


def drop_unlabelled(rows: Rows, task: Task, data: DataSettings) -> tuple[Rows, Rows]:
    """The rows that have labels, and the others."""
    labelled = task.labelled(rows) if len(rows) else np.zeros(0, bool)
    if not labelled.any():
        problem = "no row with a label" if len(rows) else "no rows"
        raise InputError(f"{rows.origin} has {problem}. Fill it, or take it out of the recipe.")
    lacking = np.flatnonzero(~labelled)
    if len(lacking) == 0:
        return rows, rows.take(lacking)
    problem = f"{len(lacking)} of {len(rows)} rows have no label: {rows.locate(lacking)}."
    if data.unlabelled == "error":
        raise InputError(f'{problem} Fill them in, or set data.unlabelled = "drop".')
    log.warning("%s They are dropped.", problem)
    return rows.take(np.flatnonzero(labelled)), rows.take(lacking)


def limit_rows(rows: Rows, data: DataSettings, seed: int, purpose: str) -> Rows:
    if data.limit is None or len(rows) <= data.limit:
        return rows
    drawn = generator(seed, purpose, "limit").choice(len(rows), data.limit, replace=False)
    return rows.take(np.sort(drawn))


def split_indices(count: int, data: DataSettings, seed: int, site: str) -> dict[str, Indices]:
    """Which of a site's rows train and which validate. Each side gets a row if it can."""
    if site in data.test_only:
        return {"test": np.arange(count)}
    held = min(max(round(data.validation * count), data.validation > 0), count - 1)
    shuffled = generator(seed, site, "split").permutation(count)
    sides = {"train": shuffled[held:], "validation": shuffled[:held]}
    return {
        split: np.sort(indices[: max(1, round(data.sample * len(indices)))])
        for split, indices in sides.items()
        if len(indices)
    }
