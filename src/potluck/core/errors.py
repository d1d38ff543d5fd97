"""The errors that Potluck raises on purpose, and helpers that word their messages."""

import difflib
import importlib
import logging
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType


class PotluckError(Exception):
    """An error whose message is meant for the user."""


class InputError(PotluckError):
    """A file, setting or argument is wrong. The message names it, and the fix."""


class CellError(InputError):
    """An error that quotes values from a site's data. Only `redacted` may go to another party."""

    def __init__(self, message: str, redacted: str = "") -> None:
        super().__init__(message)
        self.redacted = redacted


class SiteDataError(InputError):
    """The data of particular sites does not fit a run, which could go on without those sites."""

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = dict(reasons or {})
        """Each such site's fault, in whole sentences."""


class RunError(PotluckError):
    """The run could not go on. Its last checkpoint is intact."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or else lists the known names."""
    names = list(known)
    folded = {name.casefold(): name for name in names}
    if close := difflib.get_close_matches(wrong.casefold(), folded, n=1):
        return f"Did you mean {folded[close[0]]!r}?"
    return f"Choose from: {abbreviate(names, 40)}." if names else "There are none."


def abbreviate(items: Sequence[object], limit: int = 10) -> str:
    """List the items, or only those at both ends when there are more than `limit`."""
    if len(items) > limit:
        items = [*items[: limit // 2], "...", *items[-(limit // 2) :]]
    return ", ".join(map(str, items))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    # Opacus calls logging.basicConfig when it is imported, which would set up the application's
    # logging. That call does nothing while the root logger has a handler.
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, from the extra {extra!r}. "
            f"Install it with: python -m pip install {shlex.join(_extra_requirements(extra))}"
        ) from error
    finally:
        root.removeHandler(placeholder)


def _extra_requirements(extra: str) -> list[str]:
    """Return the requirements of one of Potluck's extras.

    Advising `potluck[extra]` itself could fetch another project of that name from an index.
    """
    from importlib.metadata import requires  # a slow import

    needs = (line.partition(";") for line in requires("potluck") or [])
    return [need.strip() for need, _, marker in needs if re.search(f"extra == .{extra}.", marker)]
