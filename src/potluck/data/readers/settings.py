"""The `[data]` keys that say how files are read."""

from typing import Literal

from pydantic import Field, field_validator

from potluck.core.settings import Count, OneOrMore, Settings


class ReadSettings(Settings):
    columns: OneOrMore[str] | None = Field(default=None, min_length=1)
    """The names of the columns, for a text file or sheet with no header.

    A file whose header has the same names, in any order, is read by its header.
    """
    opener: str | None = None
    """Your own function that reads a path, as "file.py:function"."""
    delimiter: str | None = None
    """The character between cells, which is otherwise detected. It lets any suffix be text."""
    quoting: bool | None = None
    """Whether double quotes enclose cells (true) or are ordinary text. The default is to detect."""
    header_row: Count | None = None
    """The row that holds the column names, counting from 1, which is otherwise detected.

    With `columns`, the row whose names they replace.
    """
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file whose own numbers do not show it."""
    encoding: str | None = None
    """The encoding of text that is not Unicode, such as "cp1251". The default is Windows-1252."""
    missing: OneOrMore[str | int | float] = Field(default_factory=list)
    """More values that mark a missing cell, in any column, as ["unknown", -999]."""
    verbatim: OneOrMore[str] = Field(default_factory=list)
    """Columns that stay as written even when they look like numbers."""

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        if delimiter in (r"\t", "tab"):
            return "\t"
        if delimiter is None or (
            len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n\0'
        ):
            return delimiter
        raise ValueError('should be one character, such as ";" or "\\t"')

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode("utf-8" if encoding is None else encoding)
        except LookupError:
            raise ValueError('should name an encoding, such as "cp1251" or "shift_jis"') from None
        return encoding
