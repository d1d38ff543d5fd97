"""`potluck chat`."""

import sys
from collections.abc import Iterator

from potluck.data.conversations import Message
from potluck.engine.results.models import TrainedModel
from potluck.tracking.terminal import notices, notify, results, text

RESET = "/new"


def converse(model: TrainedModel, system: str | None) -> None:
    reply = model.writer
    opening = [Message("system", system)] if system else []
    messages = list(opening)
    for line in _lines():
        if line == RESET:
            messages = list(opening)
        elif line:
            messages.append(Message("user", line))
            messages.append(Message("assistant", reply(messages, _show)))
            results.print()


def _show(piece: str) -> None:
    results.print(text(piece), end="", soft_wrap=True)


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        notify(f"{RESET} starts a new conversation, and Ctrl-D ends.")
    while True:
        notices.print("> " * typed, end="")
        if not (line := sys.stdin.readline()):
            return
        yield line.strip().encode(errors="replace").decode()
