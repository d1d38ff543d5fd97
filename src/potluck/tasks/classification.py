"""Classification: binary, multi-class or multi-label."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from potluck.aggregation.reducers import Sum
from potluck.core.errors import InputError, abbreviate
from potluck.core.settings import OneOrMore
from potluck.core.steps import Federation, Reply, step
from potluck.data.rows import Indices, Rows, fold
from potluck.tasks import cells, labels
from potluck.tasks.contract import Agreement, DataSite
from potluck.tasks.metrics import Flags
from potluck.tasks.supervised import SupervisedTask

MAX_CLASSES = 10_000
FEW_CLASSES = 30
"""Beyond this many, classes need MIN_ROWS_PER_CLASS on average to be believed."""
MIN_ROWS_PER_CLASS = 3

_AS_VALUES = 'To predict a quantity, set task.kind = "regression"; otherwise check task.label.'


class Classification(SupervisedTask):
    kind: str = "classification"
    positive: Annotated[OneOrMore[bool | int | float | str], Field(min_length=1)] | None = None
    """Makes the label binary: 1 for these values, and 0 for all others."""

    @model_validator(mode="after")
    def _check_positive(self) -> Self:
        if self.positive and len(self.label) > 1:
            raise ValueError("task.positive needs a single label column. Remove it.")
        return self

    def labelled(self, rows: Rows) -> Flags:
        return np.all([labels.present(rows, column) for column in self.label], axis=0)

    def classes(self, rows: Rows) -> Indices:
        if len(self.label) > 1:
            return _ranks([row.tobytes() for row in labels.flags(rows, self.label)])
        if labels.holds_lists(rows, self.label[0]):
            lists = rows.column(self.label[0]).to_pylist()
            return _ranks([tuple(sorted(set(map(cells.key, row or [])) - {""})) for row in lists])
        names = cells.names(rows, self.label[0])
        if self.positive:
            return names.map(set(map(cells.key, self.positive)).__contains__, np.int64)
        self._check_classes(rows, names)
        keys = sorted(set(map(fold, names.spellings)), key=cells.natural_order)
        return names.places({name: place for place, name in enumerate(keys)})

    @step(labels=Sum(), splits=Sum())
    def count_labels(self, site: DataSite) -> Reply:
        """The rows of each label, over all splits."""
        counts: Counter[str] = Counter()
        splits = {"lists": 0, "single": 0}
        for rows in site.rows.values():
            if lists := labels.holds_lists(rows, self.label[0]):
                names, _ = labels.listed(rows, self.label[0])
            else:
                names = cells.names(rows, self.label[0])
            self._check_classes(rows, names)
            counts.update(names.counts())
            splits["lists" if lists else "single"] += 1
        return Reply(labels=dict(counts), splits=splits)

    def agree_on_target(self, fed: Federation) -> Agreement:
        if len(self.label) > 1:
            return {"kind": "multi-label", "labels": self.label}
        column = self.label[0]
        outcome = fed.call(self.count_labels, fed.sites)
        found, splits = cells.usual_spellings(outcome["labels"]), outcome["splits"]
        if splits["lists"]:
            if splits["single"] or self.positive or not found:
                raise InputError(
                    f"Label {column!r} holds lists. It must do so at every site, they cannot all "
                    "be empty, and task.positive cannot be set."
                )
            return {"kind": "multi-label", "column": column, "labels": found}
        if self.positive:
            return {"kind": "classes", "column": column, "labels": [0, 1], **self._split(found)}
        self._check_number_of_classes(found, outcome["labels"])
        whole = all(cells.is_number(name) and abs(int(name)) < 2**53 for name in found)
        names = list(map(int, found)) if whole else found
        return {"kind": "classes", "column": column, "labels": names}

    def _check_classes(self, rows: Rows, names: cells.Names) -> None:
        """Refuse a quantity at its site, before its values could leave as the names of classes."""
        start = f"Label {self.label[0]!r} of {rows.origin} has"
        if len(names.spellings) > MAX_CLASSES:
            raise InputError(f"{start} over {MAX_CLASSES:,} different values. {_AS_VALUES}")
        fractions = any(cells.is_number(n) and not float(n).is_integer() for n in names.spellings)
        if fractions and not (self.positive and len(names.spellings) <= FEW_CLASSES):
            raise InputError(f"{start} fractional values, which are not classes. {_AS_VALUES}")

    def _check_number_of_classes(self, found: list[str], counts: Mapping[str, int]) -> None:
        start, rows = f"Label {self.label[0]!r} has", sum(counts.values())
        if len(found) < 2:
            raise InputError(
                f"{start} only one class at all sites ({abbreviate(found)}), so there is nothing "
                f"to tell apart. {_AS_VALUES}"
            )
        if len(found) > min(max(FEW_CLASSES, rows / MIN_ROWS_PER_CLASS), MAX_CLASSES):
            raise InputError(
                f"{start} {len(found):,} different values in {rows:,} rows, too many for classes. "
                + _AS_VALUES
            )

    def _split(self, found: list[str]) -> Agreement:
        """Check `positive` against the labels that the sites have."""
        positive = [cells.spell(value) for value in self.positive or []]
        known, column = set(map(fold, found)), self.label[0]
        absent = [value for value in positive if fold(value) not in known]
        values = f"Label {column!r} has: {abbreviate(found, 20)}."
        if absent == positive:
            raise InputError(f"task.positive ({abbreviate(positive)}) matches no row. {values}")
        if known <= set(map(fold, positive)):
            raise InputError(f"task.positive matches every row, which leaves one class. {values}")
        notes = [f"No site has {abbreviate(absent)} from task.positive. {values}"] if absent else []
        return {"positive": positive, "notes": notes}


def _ranks(combinations: list[bytes] | list[tuple[str, ...]]) -> Indices:
    places = {found: place for place, found in enumerate(sorted(set(combinations)))}
    return np.array([places[found] for found in combinations], np.int64)
