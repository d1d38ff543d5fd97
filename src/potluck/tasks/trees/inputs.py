"""A table's columns as trees read them: unscaled, and with missing cells left missing."""

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import InputError
from potluck.core.setup import Agreement
from potluck.data.rows import Rows
from potluck.tasks.inputs import TableInputs
from potluck.tasks.tabular import cells

Values = NDArray[np.float32]
"""Values in single precision, in which XGBoost too compares them with a tree's thresholds."""
LARGEST = float(np.finfo(np.float32).max)


class TreeInputs(TableInputs):
    """The columns that the sites agreed on, each as one number in every row."""

    def __init__(self, agreed: Agreement) -> None:
        if agreed["kind"] != "table":
            raise InputError('Trees learn from a table, not from images. Set model.name = "lenet".')
        super().__init__(agreed)
        self.columns: dict[str, list[str]] = {
            feature["name"]: feature.get("categories", []) for feature in agreed["features"]
        }
        """Each column's categories, by its name. A column of numbers has none."""

    def read(self, rows: Rows) -> Values:
        """Return the rows as an array of [rows, columns], in which each column is contiguous.

        A category becomes its position among the column's categories. A missing cell becomes NaN,
        and so does a category that the sites did not agree on.
        """
        values = np.empty((len(rows), len(self.columns)), np.float32, order="F")
        numbers = dict(zip(self._numbers, self.read_numbers(rows), strict=True))
        for index, name in enumerate(self.columns):
            if known := self._lookups.get(name):
                slots = cells.read_categories(rows, name).lookup(known)
                values[:, index] = np.where(slots < 0, np.nan, slots - min(known.values()))
            else:
                values[:, index] = numbers[name].clip(-LARGEST, LARGEST)
        return values
