"""Find the columns of a source that identify people, so that a site never names their values.

Three kinds of evidence count: a column's name, the number and form of its values, and whether other
columns stay constant among the rows that share a value, as a patient's sex and year of birth do.
A source is judged whole and under its own column names, so that no recipe can hide the evidence by
sampling, filtering or renaming.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import compress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from potluck.data.column_blocks import map_blocks, map_columns, to_floats
from potluck.data.readers.quantities import unit_of
from potluck.data.rows import IdColumn, Indices, RowMask, Rows, normalize_name

MIN_VALUES = 8
"""The fewest evenly used values that make a column suspect, unless its name or form says more."""
MANY_VALUES = 20
"""The number of values from which weaker evidence is enough."""
FEW_ROWS = 5
"""A value with fewer rows than this is rare."""
_MIN_PAIRS, _MAX_PAIRS = 12, 2000
_SAMPLE_ROWS_PER_VALUE = 20
_FORM_SAMPLE = 200

_PERSON = (
    "account|acct|beneficiary|card|child|client|cust|customer|donor|emp|employee|household"
    "|individual|insurance|medical record|member|nhs|paciente|participant|passenger|passport|pat"
    "|patient|patienten|paziente|person|pt|resident|respondent|social security|student|subj"
    "|subject|user|usubj"
)
_NUMBER = "id|identifier|key|nbr|no|nr|num|number|nummer|numero"
_PERSON_NAME = re.compile(
    rf"(.* )?(({_PERSON}) ?({_NUMBER}|code|hash|name|ref)|(id|nr|num|numero) ({_PERSON})"
    r"|(first|last|family|given|full) ?name|surname|mrn|ssn|iban|personnummer|pseudonym)( \d+)?|id"
)
_MAYBE_NAME = re.compile(
    rf"(.* )?(id|identifier|[epu]id|[gu]uid|e ?mail|phone|(case|fall|record) ?({_NUMBER}))( \d+)?"
    rf"|name|{_PERSON}"
)
_CATEGORY_NAME = re.compile(
    r"(.* )?(category|class|diagnosis|disposition|intent|label|source|status|target|topic|type)"
    r"( id)?"
)
_TIME_NAME = re.compile(r"(.* )?(age|date|day|hour|hr|minute|month|time|week|year)s?( .*)?")

_UNMISTAKABLE_FORM = re.compile(r"\S+@\S+\.\w+|\d{3}-\d\d-\d{4}|[0-9a-f]{8}[0-9a-f-]{8,}")
_SERIAL_FORM = re.compile(r"[a-z]{0,8}[-_#/ ]?(?!(19|20)\d\d$)(0\d\d|\d{4})\d*[a-z]?")
_QUANTITY_FORM = re.compile(
    r"[-+(]?[$€£¥]? ?-?\d[\d.,' ]*(e[-+]?\d+)? ?[%$€£¥]?\)?"
    r"|(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]\w{1,9}[-/., ]+\d{2,4})([ t]\d\d?:.*)?"
)
_CONSTANT = "other columns are constant among the rows of each of its values, as for a person"
_FLAGS = frozenset({"0", "1", "yes", "no", "y", "n", "true", "false"})


def mark_id_columns(rows: Rows, not_ids: Collection[str] = ()) -> Rows:
    """Return the rows with their `id_columns`. The columns in `not_ids` are never among them."""
    allowed = frozenset(map(normalize_name, not_ids))
    measurements = _find_measurements(rows)
    names = [
        name
        for name in rows.column_names
        if normalize_name(name) not in allowed
        and (name not in measurements or _name_evidence(name))
    ]
    found = map_columns(partial(judge_column, rows), names, len(rows))
    return rows.with_id_columns({normalize_name(ids.name): ids for ids in found if ids}, allowed)


def _find_measurements(rows: Rows) -> set[str]:
    """Return the names of the number columns whose range rules out that they hold ids."""

    def are_measurements(block: Sequence[str]) -> list[bool]:
        values = to_floats(rows.table, [rows.standard_numbers[name] for name in block])
        lows = np.fmin.reduce(values, axis=1, initial=np.nan).tolist()
        highs = np.fmax.reduce(values, axis=1, initial=np.nan).tolist()
        return [not _could_number_people(*ends) for ends in zip(lows, highs, strict=True)]

    numeric = list(rows.standard_numbers)
    return set(compress(numeric, map_blocks(are_measurements, numeric, len(rows))))


def person_column(rows: Rows) -> str | None:
    """Name the column that best suits `data.group`, if people seem to have several rows each."""
    repeating = [ids for ids in (rows.id_columns or {}).values() if ids.repeats]
    best = max(repeating, key=lambda ids: ids.is_certain, default=None)
    return best.name if best else None


def judge_column(rows: Rows, name: str, as_categories: bool = False) -> IdColumn | None:
    """Return the evidence that a column identifies people, or None if there is none.

    Numbers and dates need stronger evidence than text does, because measurements have many values
    too. With `as_categories` they are judged as text is, since their values are about to be named.
    """
    key = "id column", name, as_categories
    return rows.remember(key, partial(_judge_column, rows, name, as_categories))


def _judge_column(rows: Rows, name: str, as_categories: bool) -> IdColumn | None:
    cells = rows.column(name)
    kind = getattr(cells.type, "value_type", None) if pa.types.is_dictionary(cells.type) else None
    kind = kind or cells.type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if not (is_text or is_number or (as_categories and pa.types.is_temporal(kind))):
        return None
    if is_number and not (as_categories or _name_evidence(name)):
        ends = (end.as_py() for end in pc.min_max(cells).values())
        if not _could_number_people(*ends):
            return None  # spares counting the values of most measurements
    column = _ColumnValues(rows, name)
    if not column.spellings or set(column.spellings) <= _FLAGS:
        return None
    if _name_evidence(name) == "person":
        return column.finding("its name is that of an id", is_certain=True)
    is_codes = is_text and column.has_form(re.compile(r"\d+"), share=1)
    if as_categories or is_codes or (is_text and not column.holds_quantities()):
        return _judge_text(column)
    return _judge_numbers(column) if is_number else None


def _judge_text(column: "_ColumnValues") -> IdColumn | None:
    is_many = column.even_count >= MANY_VALUES
    is_named = _name_evidence(column.name) == "maybe"
    is_serial = len(column.counts) >= 2 and column.has_form(_SERIAL_FORM)
    if column.has_form(_UNMISTAKABLE_FORM):
        return column.finding("its values have the form of ids", is_certain=True)
    if column.even_count >= MIN_VALUES or is_serial:
        constants = column.count_constant_columns()
        if constants >= (1 if is_many or is_named or is_serial else 2):
            is_certain = is_serial and not _CATEGORY_NAME.fullmatch(_words(column.name))
            return column.finding(_CONSTANT, is_certain, marks_people=True)
    if column.even_count >= MIN_VALUES and is_named:
        return column.finding("its name is like an id's, and it has many values")
    if column.even_count >= MIN_VALUES and is_serial:
        return column.finding("it has many values, and they look like serial numbers")
    counts = column.counts
    is_mostly_rare = counts[counts < FEW_ROWS].sum() >= counts.sum() / 2
    is_thinly_spread = column.even_count >= 2 * MANY_VALUES and counts.mean() <= 4 * FEW_ROWS
    if (len(counts) >= MANY_VALUES and is_mostly_rare) or is_thinly_spread:
        return column.finding("it has many values with few rows each, as names and ids do")
    return None


def _judge_numbers(column: "_ColumnValues") -> IdColumn | None:
    values = column.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if column.even_count < MIN_VALUES or (np.floor(values) != values).any():
        return None
    if _name_evidence(column.name) == "maybe":
        marks_people = column.count_constant_columns() > 0
        reason = "its name is like an id's, and it has many values"
        return column.finding(reason, marks_people=marks_people)
    if column.counts.mean() < 1.5 or _TIME_NAME.fullmatch(_words(column.name)):
        return None
    # A person's height and income are constant too, so the numbers must also look handed out.
    low, high = values.min(), values.max()
    has_one_width = low >= 10**4 and len(f"{low:.0f}") == len(f"{high:.0f}") and (values % 10).any()
    is_counter = len(values) >= MANY_VALUES and low % 100 <= 1 and high - low < 1.1 * len(values)
    is_long = has_one_width and low >= 10**6
    if (has_one_width or is_counter) and column.count_constant_columns() >= (1 if is_long else 2):
        return column.finding(_CONSTANT, is_certain=bool(has_one_width), marks_people=True)
    return None


def _could_number_people(low: float | None, high: float | None) -> bool:
    """Return whether a column's least and greatest values allow a counter or serial numbers."""
    if low is None or high is None or low % 1 or high % 1:
        return False
    return bool(low >= 10**4 or (low % 100 <= 1 and high - low >= MANY_VALUES - 1))


@lru_cache(maxsize=2**12)
def _name_evidence(name: str) -> Literal["person", "maybe"] | None:
    """Say whether a name is that of a person's id, or may be that of some id."""
    words = _words(name)
    if _PERSON_NAME.fullmatch(words):
        return "person"
    return "maybe" if _MAYBE_NAME.fullmatch(words) and not _CATEGORY_NAME.fullmatch(words) else None


def _words(name: str) -> str:
    """Return a column's name as lower-case words: "PatientID" becomes "patient id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z0-9])", " ", name).replace("#", " number")
    return re.sub(r"[\W_]+", " ", normalize_name(spaced)).strip()


class _ColumnValues:
    """The different values of one column, and how they repeat.

    If the rows' people are known, a value counts once for each person who has it.
    """

    def __init__(self, rows: Rows, name: str) -> None:
        self.name = name
        self._rows = rows
        encoded = rows.encoded(name)
        self.values = encoded.dictionary.drop_null()
        self._codes: NDArray[np.int32] = encoded.indices.to_numpy()
        self._is_value = encoded.dictionary.is_valid().to_numpy(zero_copy_only=False)

    @cached_property
    def _counted(self) -> Indices:
        """The positions of the rows with a value. A person's rows with one value count once."""
        counted = np.flatnonzero(self._is_value.take(self._codes))
        if self._rows.people is None:
            return counted
        people = np.unique(self._rows.people, return_inverse=True)[1]
        pairs = (self._codes.astype(np.int64) * len(people) + people)[counted]
        return counted[np.unique(pairs, return_index=True)[1]]

    @cached_property
    def counts(self) -> Indices:
        """The number of rows, or of people, that have each of the `values`."""
        codes = self._codes if self._rows.people is None else self._codes[self._counted]
        return np.bincount(codes, minlength=len(self._is_value)).compress(self._is_value)

    @cached_property
    def spellings(self) -> list[str]:
        """The start of each of the first few values, in lower case."""
        first = self.values[:_FORM_SAMPLE].to_pylist()
        return [str(value)[:80].strip().lower().removesuffix(".0") for value in first]

    @cached_property
    def even_count(self) -> float:
        """How many equally common values would repeat as often as these do (inverse Simpson).

        Rare values add little to it, so it is small for a country that most people share.
        """
        return float(self.counts.sum() ** 2 / np.square(self.counts, dtype=float).sum())

    def has_form(self, form: re.Pattern[str], share: float = 0.8) -> bool:
        matches = sum(form.fullmatch(spelling) is not None for spelling in self.spellings)
        return matches >= share * len(self.spellings)

    def holds_quantities(self) -> bool:
        """Return whether most values are numbers, dates, money or percentages."""
        with_unit = sum(unit_of(normalize_name(text)) is not None for text in self.spellings)
        return with_unit >= 0.8 * len(self.spellings) or self.has_form(_QUANTITY_FORM)

    def finding(
        self, reason: str, is_certain: bool = False, marks_people: bool = False
    ) -> IdColumn:
        repeats = (is_certain or marks_people) and bool(self.counts.max() > 1)
        return IdColumn(self.name, reason, is_certain, repeats)

    def count_constant_columns(self) -> int:
        """Count the other columns that vary in the table, but not among the rows of one value.

        It compares pairs of rows that share a value with pairs that are drawn at random. If all
        columns are constant, the rows are only duplicates, and the result is 0.
        """
        return self._rows.remember(("constant columns", self.name), self._count_constant_columns)

    def _count_constant_columns(self) -> int:
        if self._sample_rules_out_constants():
            return 0
        constant = varying = 0
        for alike, by_chance in self._compare_pairs(self._counted):
            if min(len(alike), len(by_chance)) >= _MIN_PAIRS and by_chance.mean() <= 0.75:
                is_constant = 1 - alike.mean() <= 0.1 * (1 - by_chance.mean())
                constant, varying = constant + is_constant, varying + (not is_constant)
        return int(constant) if varying else 0

    def _sample_rules_out_constants(self) -> bool:
        """Return whether a sample of a long table shows that no column is nearly constant.

        That spares shuffling all rows. The margins are so wide that the answer stays the same.
        """
        size = _SAMPLE_ROWS_PER_VALUE * len(self.values) + 2 * _MAX_PAIRS
        if 4 * size > len(self._counted):
            return False
        sample = np.random.default_rng(0).choice(self._counted, size, replace=False)
        return all(
            min(len(alike), len(by_chance)) >= _MAX_PAIRS / 4
            and (by_chance.mean() > 0.9 or 1 - alike.mean() > 0.5 * (1 - by_chance.mean()))
            for alike, by_chance in self._compare_pairs(sample)
        )

    def _compare_pairs(self, among: Indices) -> Iterator[tuple[RowMask, RowMask]]:
        """Draw pairs from the rows at some positions, and compare them in each other column.

        For each column, yield whether the cells are equal in pairs of rows that share a value of
        this column, and whether they are in pairs of any rows.
        """
        rng = np.random.default_rng(0)
        shuffled = rng.permutation(among)
        # NumPy sorts integers of one or two bytes many times as fast as wider ones.
        codes = self._codes.astype(np.min_scalar_type(len(self._is_value))).take(shuffled)
        order = np.argsort(codes, kind="stable")
        starts = np.flatnonzero(np.diff(codes.take(order)) == 0)
        if len(starts) < _MIN_PAIRS:
            return
        starts = rng.permutation(starts)[:_MAX_PAIRS]
        first, second = shuffled[order[starts]], shuffled[order[starts + 1]]
        strangers = rng.choice(among, len(starts))
        first, second, strangers = map(pa.array, (first, second, strangers))
        for name, cells in zip(self._rows.column_names, self._rows.table.columns, strict=True):
            if name == self.name or pa.types.is_nested(cells.type) or pa.types.is_null(cells.type):
                continue
            if isinstance(cells.type, pa.BaseExtensionType):
                continue
            own = cells.take(first)
            yield _equal(own, cells.take(second)), _equal(own, cells.take(strangers))


def _equal(left: pa.ChunkedArray, right: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Return whether the cells are equal, for each position at which both are filled."""
    return np.asarray(pc.equal(left, right).drop_null().to_numpy(), bool)
