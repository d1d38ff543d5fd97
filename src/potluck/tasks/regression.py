"""Regression, of one quantity or several."""

from typing import Any

import numpy as np

from potluck.aggregation.reducers import Sum
from potluck.core.steps import Federation, Reply, step
from potluck.data.rows import Indices, Rows
from potluck.tasks import cells, scaling
from potluck.tasks.contract import Agreement, DataSite
from potluck.tasks.metrics import Flags
from potluck.tasks.supervised import SupervisedTask
from potluck.tasks.targets import AS_CLASSES

QUANTILES = 10
"""The number of classes that a partition sees."""


class Regression(SupervisedTask):
    kind: str = "regression"

    def defaults(self) -> dict[str, dict[str, Any]]:
        return {"local": {"clip": 1.0}}  # a squared error's gradient has no bound

    def labelled(self, rows: Rows) -> Flags:
        return np.asarray(~np.isnan(cells.numbers(rows, self.label, AS_CLASSES)).any(axis=0))

    def classes(self, rows: Rows) -> Indices:
        """Quantile bins of the first label."""
        (values,) = cells.numbers(rows, self.label[:1], AS_CLASSES)
        edges = np.nanquantile(values, np.arange(1, QUANTILES) / QUANTILES)
        return np.unique(np.searchsorted(edges, values), return_inverse=True)[1].astype(np.int64)

    @step(labels=Sum())
    def sum_labels(self, site: DataSite, centres: list[float] | None) -> Reply:
        """The count and sum of each label's training values, and their squares about a centre."""
        if "train" not in site.rows:
            return Reply(labels={})
        values = cells.numbers(site.rows["train"], self.label, AS_CLASSES)
        return Reply(labels=dict(zip(self.label, scaling.sums(values, centres), strict=True)))

    def agree_on_target(self, fed: Federation) -> Agreement:
        totals = fed.call(self.sum_labels, fed.sites, send={"centres": None})["labels"]
        centres = [scaling.centre(totals[name]) for name in self.label]
        totals = fed.call(self.sum_labels, fed.sites, send={"centres": centres})["labels"]
        columns = [
            {"name": name, **scaling.standardisation(centre, totals[name])}
            for name, centre in zip(self.label, centres, strict=True)
        ]
        return {"kind": "values", "columns": columns}
