"""The `[data]` keys that say how files are read."""

import re
from typing import Literal

from pydantic import Field, field_validator

from potluck.core.settings import Count, OneOrMore, Settings


class ReadSettings(Settings):
    """How data files are parsed. Most files need no such settings, as their layout is detected."""

    columns: OneOrMore[str] | None = Field(default=None, min_length=1)
    """The names of the columns, for a text file or sheet that has no header.

    A file whose header has the same names, in any order, is read by its header.
    """
    opener: str | None = None
    """Your own function that takes a path and returns its rows, as "file.py:function"."""
    delimiter: str | None = None
    """The character between cells. The default is to detect it.

    Setting it also lets a file with an unknown suffix be read as delimited text.
    """
    quoting: bool | None = None
    """True if double quotes enclose cells, false if they are ordinary text.

    The default is to detect which.
    """
    header_row: Count | None = None
    """The row that holds the column names, counting from 1. The default is to detect it.

    If `columns` is set too, those names replace the ones in this row.
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file whose own numbers do not show it."""
    encoding: str | None = None
    """The encoding of text files, such as "cp1251". The default is Unicode, or else Windows-1252.

    Only a file that begins with a byte-order mark is read as Unicode in spite of it.
    """
    day_first: bool | None = None
    """Whether 01/02/2024 is the 1st of February, for a file whose own dates do not show it."""
    value_labels: bool | None = None
    """False to read the codes of an SPSS, Stata or SAS file, and not the labels of those codes."""
    missing: OneOrMore[str | int | float] = Field(default_factory=list)
    """Further values that mark a missing cell in any column, such as ["unknown", -999]."""
    verbatim: OneOrMore[str] = Field(default_factory=list)
    """Columns that are kept as text, exactly as written, even if they look like numbers."""
    image_folder: str | None = None
    """The folder that a table's paths of images start from, relative to the table's own folder.

    The default is the table's own folder. No path may lead outside it.
    """
    name_pattern: str | None = None
    """A regular expression that is searched for in the path of each image in a folder.

    Its named groups become columns, as "(?P<patient>[0-9]+)_" gives one for `data.group`.
    """
    dicom_series: bool | None = None
    """False to read each DICOM file in a folder as one image, and not a series as one volume."""

    @field_validator("name_pattern")
    @classmethod
    def _check_name_pattern(cls, pattern: str | None) -> str | None:
        try:
            groups = re.compile(pattern).groupindex if pattern is not None else None
        except re.error as error:
            raise ValueError(f"is no regular expression: {error}") from None
        if groups is not None and (not groups or groups.keys() & {"image", "mask"}):
            raise ValueError(
                'needs a named group other than image and mask, as in "(?P<patient>[0-9]+)_"'
            )
        return pattern

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter in (r"\t", "tab"):
            return "\t"
        if delimiter is None or (
            len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n\0'
        ):
            return delimiter
        raise ValueError('should be one character, such as ";" or "\\t"')

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode("utf-8" if encoding is None else encoding)
        except LookupError:
            raise ValueError('should name an encoding, such as "cp1251" or "shift_jis"') from None
        return encoding
