"""The format number of what Potluck stores.

A folder has one number, in the JSON file that is read first, and it covers all that is in it.
"""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError

FORMAT = 1


class NewerFormat(InputError):
    """Nothing is wrong with the file: a later Potluck wrote it."""


def check_format(found: int, what: object) -> None:
    if found > FORMAT:
        raise NewerFormat(
            f"{what} is in a newer format ({found}) than this Potluck reads ({FORMAT}). "
            "Upgrade Potluck."
        )


def read_stored(path: Path, *required: str) -> dict[str, Any]:
    """Read one of Potluck's own JSON files, which must have the `required` keys."""
    damaged = f"{path} is damaged, or was not written by Potluck"
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes(), object_pairs_hook=_each_key_once)
        check_format(stored["format"], path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{damaged}. If you edited it, save it as UTF-8.") from error
    except ValueError as error:
        raise InputError(f"{damaged}. {error}.") from error
    except (LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{damaged}.") from error
    if lacking := set(required) - stored.keys():
        raise InputError(f"{damaged}. It has no {min(lacking)!r}.")
    return stored


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last, and so lose a line that somebody has added above it."""
    table = dict(pairs)
    if len(table) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"It has the key {key!r} twice")
    return table


def refuse_newer_run(folder: Path) -> None:
    """Before looking for any other file of a run, which a later format may keep elsewhere."""
    summary = folder / "summary.json"
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # it may have none
        check_format(json.loads(summary.read_bytes())["format"], summary)
