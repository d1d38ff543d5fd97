"""`Rows`: a table that remembers where its rows came from, so that messages can point at them."""

import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Self, TypedDict, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from potluck.core.errors import InputError, abbreviate, suggest
from potluck.data.column_blocks import is_standard_number, take_rows

Indices = NDArray[np.int64]
RowMask = NDArray[np.bool_]
"""A boolean for each row."""

Result = TypeVar("Result")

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

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is cached, when the rows are copied or sent to a worker process."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        """Internal. The names of the columns. They are kept, as Arrow is slow to list many."""
        return tuple(self.table.schema.names)

    @cached_property
    def _positions(self) -> dict[str, int]:
        """Each column's position in the table, by its normalised name."""
        return {normalize_name(name): at for at, name in enumerate(self.column_names)}

    @cached_property
    def standard_numbers(self) -> dict[str, int]:
        """Internal. The position of each int64 or float64 column, by its name in the table.

        Code that goes through all columns of a wide table can skip these with one look-up each.
        """
        kinds = enumerate(self.table.schema.types)
        return {self.column_names[at]: at for at, kind in kinds if is_standard_number(kind)}

    @cached_property
    def _column_at(self) -> Callable[[int], pa.ChunkedArray]:
        return cache(self.table.column)

    @cached_property
    def _remembered(self) -> dict[Hashable, Any]:
        return {}

    def remember(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Internal. Return the result of `compute`, which is called only once for each key.

        The result must depend only on `table` and `people`. The caller must not change it. Threads
        that ask for a new key at the same time may each call `compute`.
        """
        if key not in self._remembered:
            self._remembered[key] = compute()
        result: Result = self._remembered[key]
        return result

    def has(self, name: str) -> bool:
        """Return whether there is a column of this name, ignoring case and spacing."""
        return normalize_name(name) in self._positions

    def column(self, name: str) -> pa.ChunkedArray:
        """Return the column of this name, ignoring case and spacing.

        If there is none, the error lists the columns that there are.
        """
        return self._column_at(self.position(name))

    def position(self, name: str) -> int:
        """Internal. Return the position in the table of the column that `column` would return."""
        position = self._positions.get(normalize_name(name))
        if position is None:
            known = self.table.column_names
            hint = suggest(name, known)
            if hint.endswith("?"):
                hint += f" It has: {abbreviate(known, 40)}."
            raise InputError(f"{self.origin} has no column {name!r}. {hint}")
        return position

    def encoded(self, name: str) -> pa.DictionaryArray:
        """Internal. Return a column as its distinct values and each row's index among them.

        The values are in the order in which they first appear, and null is one of them.
        """

        def encode() -> pa.DictionaryArray:
            cells = self.column(name)
            if pa.types.is_dictionary(cells.type):
                cells = cells.cast(cells.type.value_type)
            if cells.num_chunks == 1:
                return cells.chunk(0).dictionary_encode(null_encoding="encode")
            if pa.types.is_string(cells.type):  # the joined text may exceed the type's 2 GB
                cells = cells.cast(pa.large_string())
            return cells.combine_chunks().dictionary_encode(null_encoding="encode")

        return self.remember(("encoded", self.position(name)), encode)

    def take(self, indices: Indices) -> Self:
        """Return the rows at these positions, counting from 0."""
        table, numbers = take_rows(self.table, indices), self.numbers[indices]
        people = None if self.people is None else self.people[indices]
        taken = replace(self, table=table, numbers=numbers, people=people)
        # The new rows have the same columns, and listing those of a wide table again is slow.
        for cached in ("column_names", "_positions", "standard_numbers"):
            vars(taken)[cached] = getattr(self, cached)
        return taken

    def count_people(self, among: RowMask | Indices | None = None) -> int:
        """Return how many people the rows belong to. Without `data.group`, each row is a person.

        `among` is a NumPy mask or array of positions, which limits the count to those rows.
        """
        chosen = slice(None) if among is None else among
        if self.people is None and isinstance(among, np.ndarray) and among.dtype == bool:
            return int(np.count_nonzero(among))
        if self.people is None:
            return len(self.numbers[chosen])
        return len(np.unique(self.people[chosen]))

    def without(self, name: str) -> Self:
        """Internal. Return the rows without this column."""
        return replace(self, table=self.table.remove_column(self.position(name)))

    def with_id_columns(self, id_columns: Mapping[str, IdColumn], not_ids: frozenset[str]) -> Self:
        """Internal. Return the rows with these two fields set, keeping what `remember` stored."""
        marked = replace(self, id_columns=id_columns, not_ids=not_ids)
        marked._remembered.update(self._remembered)
        return marked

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
