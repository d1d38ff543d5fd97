"""`Rows`: a table that remembers where its rows came from, so that messages can point at them."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from potluck.core.errors import InputError, abbreviate, suggest

Indices = NDArray[np.int64]
RowMask = NDArray[np.bool_]
"""A boolean for each row."""

NOBODY = -1
"""The person number of a row that has no id in the column that `data.group` names."""

_TO_PLAIN_CHARACTERS = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---", "\0\u00ad\u200b\ufeff"
)
"""A translation that undoes an editor's curly quotes and dashes, and drops invisible characters."""


@lru_cache(maxsize=2**16)
def normalize_name(name: str) -> str:
    """Return the form in which headers, labels and categories are compared.

    Names that differ only in case, spacing or typography have the same form.
    """
    return " ".join(
        unicodedata.normalize("NFKC", name).translate(_TO_PLAIN_CHARACTERS).casefold().split()
    )


@dataclass(frozen=True)
class IdColumn:
    """The finding that a column identifies people, or may do so."""

    name: str
    reason: str
    """The evidence, as a clause for a message. It quotes no cell."""
    is_certain: bool
    """Whether the column is surely ids. If not, it could also be a category with many values."""
    repeats: bool
    """Whether one person seems to have several rows, so that it suits `data.group`."""


class StepRows(TypedDict):
    """The number of rows before and after one step of `[prepare]`."""

    step: str
    rows_in: int
    rows_out: int


@dataclass(frozen=True)
class Rows:
    """A site's rows, as a task receives them. `len(rows)` is their number."""

    table: pa.Table
    """The cells, as an Arrow table like the one that `read_table` returns."""
    origin: str
    """Internal. The file or data set, as the user would name it."""
    numbers: Indices
    """Internal. Each row's number as the user's editor or spreadsheet shows it, from 1."""
    people: Indices | None = None
    """A number for each row's person, as a NumPy array, or None if `data.group` is not set.

    The column that `data.group` names is not in `table`. These numbers stand for its ids, so they
    must not leave the site either.
    """
    day_first: bool | None = None
    """Internal. Whether 01/02/2024 is the 1st of February in this file, if that is known."""
    decimal_mark: str | None = None
    """Internal. The decimal mark of this file's money and percentages, if that is known."""
    id_columns: Mapping[str, IdColumn] | None = None
    """Internal. The source's columns of ids by normalised name, or None if it was not judged."""
    not_ids: frozenset[str] = frozenset()
    """Internal. The normalised names of the columns that the data's owner says hold no ids."""
    prepared: tuple[StepRows, ...] = ()
    """Internal. The steps of `[prepare]` that the whole source has been through."""
    folder: Path | None = None
    """Internal. The folder that paths of images start from and must not leave, if there is one."""

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def _column_names(self) -> dict[str, str]:
        """Each column's name as the file spells it, by its normalised name."""
        return {normalize_name(name): name for name in self.table.column_names}

    def has(self, name: str) -> bool:
        """Return whether there is a column of this name, ignoring case and spacing."""
        return normalize_name(name) in self._column_names

    def column(self, name: str) -> pa.ChunkedArray:
        """Return the column of this name, ignoring case and spacing.

        If there is none, the error lists the columns that there are.
        """
        if not self.has(name):
            known = self.table.column_names
            hint = suggest(name, known)
            if hint.endswith("?"):
                hint += f" It has: {abbreviate(known, 40)}."
            raise InputError(f"{self.origin} has no column {name!r}. {hint}")
        return self.table.column(self._column_names[normalize_name(name)])

    def take(self, indices: Indices) -> Self:
        """Return the rows at these positions, counting from 0."""
        table, numbers = self.table.take(indices), self.numbers[indices]
        people = None if self.people is None else self.people[indices]
        return replace(self, table=table, numbers=numbers, people=people)

    def count_people(self, among: RowMask | Indices | None = None) -> int:
        """Return how many people the rows belong to. Without `data.group`, each row is a person.

        `among` is a NumPy mask or array of positions, which limits the count to those rows.
        """
        chosen = slice(None) if among is None else among
        if self.people is None:
            return len(self.numbers[chosen])
        return len(np.unique(self.people[chosen]))

    def without(self, name: str) -> Self:
        """Internal. Return the rows without this column."""
        return replace(
            self, table=self.table.drop_columns([self._column_names[normalize_name(name)]])
        )

    def renamed(self, new_names: Mapping[str, str]) -> Self:
        """Internal. Rename columns, and keep what is known about their ids.

        `new_names` gives the new name for each old one, ignoring case and spacing.
        """
        new = {normalize_name(old): name for old, name in new_names.items()}
        names = [new.get(normalize_name(old), old) for old in self.table.column_names]
        id_columns = self.id_columns and {
            normalize_name(new.get(old, old)): replace(ids, name=new.get(old, ids.name))
            for old, ids in self.id_columns.items()
        }
        not_ids = frozenset(normalize_name(new.get(old, old)) for old in self.not_ids)
        table = self.table.rename_columns(names)
        return replace(self, table=table, id_columns=id_columns, not_ids=not_ids)

    def only(self, names: Iterable[str]) -> Self:
        """Internal. Return the rows with only these columns."""
        wanted = set(map(normalize_name, names))
        kept = [name for name in self.table.column_names if normalize_name(name) in wanted]
        return replace(self, table=self.table.select(kept))

    def locate(self, indices: Indices) -> str:
        """Internal. Name some rows for a message, as in "rows 3, 8 of zurich.csv"."""
        noun = "row" if len(indices) == 1 else "rows"
        return f"{noun} {abbreviate(self.numbers[indices].tolist())} of {self.origin}"
