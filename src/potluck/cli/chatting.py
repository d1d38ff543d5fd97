"""`potluck chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from potluck.cli.local import Best, OwnSite, RunPath

RESET = "/new"


def chat(
    run: RunPath,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    best: Best = False,
    site: OwnSite = None,
) -> None:
    """Talk to a run's language model. Each line that you type, or pipe in, is a message."""
    from potluck.data.conversations import Message
    from potluck.engine.results.site_models import open_model
    from potluck.tracking.terminal import results, text

    reply = open_model(run, best, site).writer
    opening = [Message("system", system)] if system else []
    messages = list(opening)
    for line in _lines():
        if line == RESET:
            messages = list(opening)
        elif line:
            messages.append(Message("user", line))
            answer = reply(
                messages, lambda piece: results.print(text(piece), end="", soft_wrap=True)
            )
            results.print()
            messages.append(Message("assistant", answer))


def _lines() -> Iterator[str]:
    from potluck.tracking.terminal import notices, notify

    typed = sys.stdin.isatty()
    if typed:
        notify(f"{RESET} starts a new conversation, and Ctrl-D ends.")
    while True:
        notices.print("> " * typed, end="")
        if not (line := sys.stdin.readline()):
            return
        yield line.strip().encode(errors="replace").decode()
