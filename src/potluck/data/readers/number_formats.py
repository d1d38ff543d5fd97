"""Patterns for how people write numbers and missing cells. They suit both `re` and Arrow's RE2."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

MISSING_MARKERS = (
    *("?", "-", "--", ".", "na", "n/a", "n.a.", "<na>", "nan", "null", r"\n"),
    *("\N{EN DASH}", "\N{EM DASH}"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)
"""The texts that stand for a missing cell in a column of numbers, in lower case."""

MINUS = "\N{MINUS SIGN}"
GROUP_SEPARATORS = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
"""The characters that may separate thousands, whether the decimal mark is "." or ","."""
OTHER_MARK = {".": ",", ",": "."}
"""For each decimal mark, the other one, which then separates thousands."""


def _number_pattern(mark: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{OTHER_MARK[mark]}{GROUP_SEPARATORS}][0-9]{{3}})+"
    digits = rf"(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    return rf"^[-+{MINUS}]?(?:(?:{digits})(?:[eE][-+]?[0-9]+)?|(?i:inf|infinity))$"


NUMBER = {mark: _number_pattern(mark) for mark in OTHER_MARK}
"""For each decimal mark, the pattern of a number that is written with it."""
ANY_NUMBER = "|".join(NUMBER.values())
AMBIGUOUS_NUMBER = rf"^[-+{MINUS}]?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"
"""A number whose value depends on the decimal mark, such as 1,234."""
ACCOUNTING_NEGATIVE = r"^(?:\([0-9][0-9.,]*\)|[0-9][0-9.,]*-)$"
"""A negative number as accountants write it: (12) or 12-."""
DIGIT_CODE = r"^(?:0[0-9]+|\+[0-9]{7,})$"
"""Digits that would lose something as a number, such as a postcode or a telephone number."""
LONG_ID = r"^-?[0-9]{16,}$"
"""A whole number with more digits than a float keeps."""
MAX_WHOLE = 1e15
"""The size from which a whole number stays a float, because it may have lost digits."""


def is_number(cell: str) -> bool:
    return re.match(ANY_NUMBER, cell.strip()) is not None


def normalize_markers(values: Iterable[object]) -> list[str]:
    """Return the user's markers for a missing cell in the form that cells are compared with.

    Cells are compared in lower case. Python and Arrow convert a few letters to lower case
    differently, such as a final sigma, so both forms are returned.
    """
    marks = [str(value).strip() for value in values]
    lowered = pc.utf8_lower(pa.array(marks, pa.string())).to_pylist()
    return list(dict.fromkeys([*map(str.lower, marks), *lowered]))


class MissingCells:
    """The texts that stand for a missing number: the usual ones, and the user's own markers."""

    def __init__(self, own_markers: Iterable[object]) -> None:
        own = normalize_markers(own_markers)
        self.has_own_markers = bool(own)
        self._texts = pa.array(["", *MISSING_MARKERS, *own])

    def to_null(self, cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """Return text cells without their padding, and with null for those that are missing."""
        cells = pc.utf8_trim_whitespace(cells)
        lower = pc.utf8_lower(cells) if self.has_own_markers else pc.ascii_lower(cells)
        return pc.if_else(pc.is_in(lower, self._texts), None, cells)
