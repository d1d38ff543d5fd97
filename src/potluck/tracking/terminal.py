"""Printing to a terminal: results on standard output, and notices on standard error.

Names and messages may come from other organisations, so they are always printed as plain text.
Neither markup nor control characters in them take effect.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


class _NoticeConsole(Console):
    """A console for progress and advice, whose loss must not stop the work that they are about."""

    def on_broken_pipe(self) -> None:
        """Print no more once the reader, such as `head`, has gone. Rich would exit."""
        self.quiet = True
        discard_output(self.file)


def discard_output(stream: IO[str]) -> None:
    """Drop all that a stream holds or is given from now on, since it cannot be written."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


stdout_console = Console(highlight=False)
stderr_console = _NoticeConsole(stderr=True, highlight=False)

_COLUMN_GAP = 3
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_controls(value: object) -> str:
    """Return the value as text, with each control character written as an escape sequence."""
    return _CONTROL_CHARACTERS.sub(
        lambda match: match[0].encode("unicode_escape").decode(), str(value)
    )


def safe_text(value: object, style: str = "") -> Text:
    """Return the value as Rich text in which no markup or control character takes effect."""
    return Text(escape_controls(value), style)


def print_result(message: object, style: str = "") -> None:
    """Print a line of the command's result, on standard output."""
    stdout_console.print(safe_text(message, style), soft_wrap=True)


def print_notice(message: object, label: str = "", style: str = "") -> None:
    """Print progress or advice on standard error.

    `label` is printed before the message, in the Rich style `style`.
    """
    stderr_console.print(Text.assemble((label, style), safe_text(message)), soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose first column names the rows.

    Columns that do not fit the terminal's width go in further tables below, each of which repeats
    the first column.
    """
    cells = [list(map(safe_text, column)) for column in zip_longest(header, *rows, fillvalue="")]
    widths = [max(cell.cell_len for cell in column) for column in cells]
    print_result(title, "bold")
    for columns in _column_groups(widths):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        head, *body = zip(*(cells[n] for n in columns), strict=True)
        for position, name in enumerate(head):
            table.add_column(name, justify="right" if position else "left", overflow="fold")
        for row in body:
            table.add_row(*row)
        stdout_console.print(table)
        stdout_console.print()


def _column_groups(widths: Sequence[int]) -> Iterator[list[int]]:
    """Split a table's columns into groups that fit the terminal, and yield each group's indices.

    `widths` has each column's width. Every group starts with column 0, which may be wrapped to half
    of the terminal's width.
    """
    available = stdout_console.width - min(widths[0], stdout_console.width // 2)
    columns = [0]
    for n in range(1, len(widths)):
        if columns[1:] and sum(_COLUMN_GAP + widths[m] for m in (*columns[1:], n)) > available:
            yield columns
            columns = [0]
        columns.append(n)
    yield columns
