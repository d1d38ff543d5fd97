"""Print to a terminal. Names and messages may come from others, so they are only ever text."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

results = Console(highlight=False)
notices = Console(stderr=True, highlight=False)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def spelled(value: object) -> str:
    """With control characters spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def text(value: object, style: str = "") -> Text:
    return Text(spelled(value), style)


def say(message: object, style: str = "") -> None:
    results.print(text(message, style), soft_wrap=True)


def notify(message: object, label: str = "", style: str = "") -> None:
    notices.print(Text.assemble((label, style), text(message)), soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is names; the others are aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, name in enumerate(header):
        table.add_column(text(name), justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    say(title, "bold")
    results.print(table)
    results.print()
