"""The one channel for warnings about a run and its data.

Any code calls `warn`. Whoever runs that code decides with `listening` where the warning goes: a
site puts it into its reply, and a coordinator into the run's `WarningLog`. If nobody listens, the
warning is only logged.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from potluck.core import disk
from potluck.core.formats import FORMAT, read_stored

log = logging.getLogger(__name__)

WARNINGS_FILE = "warnings.json"
MAX_WARNING_LENGTH = 2000
MAX_WARNINGS_PER_SITE = 50
MAX_WARNINGS = 500
_TOO_MANY = "There are more warnings than can be kept. Mend these, and the others will show."


@dataclass(frozen=True)
class RunWarning:
    """A warning about a run or its data."""

    text: str
    site: str | None = None
    """The site whose data it is about, or None if it is about the data of all sites."""
    redacted: str | None = None
    """The text that a real site sends instead, if `text` quotes a cell, a row or a path."""


def log_warning(warning: RunWarning) -> None:
    """Write a warning to Potluck's log, which the command prints on standard error."""
    log.warning("%s", warning.text)


_listener: ContextVar[Callable[[RunWarning], None]] = ContextVar("listener", default=log_warning)


def warn(text: str, *, site: str | None = None, redacted: str | None = None) -> None:
    """Give a warning. The arguments are the fields of `RunWarning`.

    At a real site the text is sent to the coordinator. So if it quotes a cell, a row number or a
    path, give a `redacted` text that does not.
    """
    _listener.get()(RunWarning(text, site, redacted))


@contextmanager
def listening(listener: Callable[[RunWarning], None]) -> Iterator[None]:
    """Pass this thread's warnings to `listener` within the context, and to nobody else."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def recording() -> Iterator[list[RunWarning]]:
    """Yield a list of the warnings given within the context. They go on to the listener too.

    A warning that is given again, as for each site's file, is left out of both.
    """
    recorded: list[RunWarning] = []
    seen: set[RunWarning] = set()
    outer = _listener.get()

    def record(warning: RunWarning) -> None:
        if warning not in seen:
            seen.add(warning)
            recorded.append(warning)
            outer(warning)

    with listening(record):
        yield recorded


def sendable(texts: Iterable[str]) -> list[str]:
    """Return a site's warnings without repeats, cut to the size that a coordinator accepts."""
    return list(dict.fromkeys(text[:MAX_WARNING_LENGTH] for text in texts))[:MAX_WARNINGS_PER_SITE]


class WarningLog:
    """A run's warnings, in the order in which they were first given. Each is logged once."""

    def __init__(self, already_logged: Iterable[RunWarning] = ()) -> None:
        self._warnings = {warning.text: warning for warning in already_logged}
        self._counts = Counter[str | None]()
        self._path: Path | None = None

    @property
    def texts(self) -> list[str]:
        return list(self._warnings)

    def add(self, warning: RunWarning) -> None:
        """Log and keep a warning, unless it has been given before."""
        if warning.text in self._warnings:
            return
        self._counts[warning.site] += 1
        is_flood = warning.site and self._counts[warning.site] > 2 * MAX_WARNINGS_PER_SITE
        if is_flood or len(self._warnings) >= MAX_WARNINGS:
            if _TOO_MANY in self._warnings:
                return
            warning = RunWarning(_TOO_MANY)
        log_warning(warning)
        self._warnings[warning.text] = warning
        self._save()

    def keep_in(self, folder: Path) -> None:
        """Add the warnings that an earlier attempt at the run left in a folder, and save there."""
        for warning in read_warnings(folder):
            self.add(warning)
        self._path = folder / WARNINGS_FILE
        self._save()

    def _save(self) -> None:
        if self._path and self._warnings:
            stored = [{"text": own.text, "site": own.site} for own in self._warnings.values()]
            disk.write_text(self._path, json.dumps({"format": FORMAT, "warnings": stored}))


def read_warnings(folder: Path) -> list[RunWarning]:
    """Return the warnings that a `WarningLog` has saved in a folder."""
    if not (path := folder / WARNINGS_FILE).exists():
        return []
    stored = read_stored(path, "warnings")["warnings"]
    return [RunWarning(entry["text"], entry["site"]) for entry in stored]
