"""Support for the commands that run as services: `serve`, `join` and `site start`.

They take their settings from the environment too, log as JSON on request, and stop on SIGTERM.
"""

import json
import logging
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from potluck.core.errors import InputError, suggest

log = logging.getLogger(__name__)

STOP_SECONDS = 7
"""How long a service may take to stop. Docker kills a container 10 s after SIGTERM."""

_RUN_ID = re.compile(r"\b[Rr]un ([0-9a-f]{16})\b")


class LogFormat(StrEnum):
    """The formats in which a service writes its log."""

    TEXT = "text"
    JSON = "json"


LogFormatOption = Annotated[
    LogFormat,
    Option(
        "--log-format",
        metavar="NAME",
        help="The format of the log on standard error: text, or json for one object on each line.",
    ),
]
"""The option `--log-format`. It has been applied by the time that a command's function runs."""


class JsonLogFormatter(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = record.getMessage()
        entry = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        entry["message"] = message
        if run := _RUN_ID.search(message):
            entry["run"] = run[1]
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def log_as_json() -> None:
    """Write all logs, Python's warnings and uncaught exceptions to standard error as JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLogFormatter())
    logging.getLogger().handlers = [handler]
    own = logging.getLogger("potluck")
    own.handlers, own.propagate = [], True
    logging.captureWarnings(True)

    def log_uncaught(*exception: Any) -> None:
        log.critical("An unexpected error occurred: %r", exception[1], exc_info=exception)

    sys.excepthook = log_uncaught
    threading.excepthook = lambda failure: log_uncaught(*failure[:3])


def environment_variable(prefix: str, parameter: Any) -> str | None:
    """Return the name of the variable that sets a command's parameter, such as PREFIX_MAX_RUNS.

    A hidden option has none. Nor have --store and --home, whose variables all commands share.
    """
    if parameter.hidden or parameter.name in ("store", "home"):
        return None
    flag: str = parameter.opts[0]
    return f"{prefix}_{flag.lstrip('-').replace('-', '_').upper()}"


def repeated_options(variables: Mapping[str, str], arguments: Collection[str]) -> list[str]:
    """Return the command-line arguments for the repeatable options that the environment sets.

    `variables` has the name of each option's variable, by its flag. A flag that is among
    `arguments` is left out, because the command line wins. A variable is split as a shell would
    split it, so a quoted value may contain spaces.
    """
    given, added = {argument.partition("=")[0] for argument in arguments}, []
    for flag, variable in variables.items():
        if flag not in given:
            try:
                added += [f"{flag}={value}" for value in shlex.split(os.environ.get(variable, ""))]
            except ValueError as error:
                raise InputError(f"Cannot split {variable} into values: {error}.") from None
    return added


def warn_of_unknown_variables(prefix: str, known: Collection[str]) -> None:
    """Warn of each variable that starts with `prefix` but sets nothing, as it may be misspelt."""
    for name in sorted(os.environ):
        if name.startswith(f"{prefix}_") and name not in known:
            log.warning("%s is no setting, and is ignored. %s", name, suggest(name, known))


class Terminated(BaseException):
    """The process has received SIGTERM.

    Like an interrupt, it is not an `Exception`, so that no handler of errors catches it.
    """


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `Terminated` in the main thread, and end the process if that is slow."""

    def give_up() -> None:
        log.warning("Stopped without waiting any longer. Unfinished work is done again on restart.")
        os._exit(0)

    def stop(*_: object) -> None:
        deadline = threading.Timer(STOP_SECONDS, give_up)
        deadline.daemon = True
        deadline.start()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that a second one interrupts nothing
        raise Terminated

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is stop:
            signal.signal(signal.SIGTERM, before)
