"""Read Potluck's own JSON files, and check the format number of what it stores.

Each folder has one format number, which applies to everything in it. The number is in the JSON file
that is read first.
"""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError

FORMAT = 1
"""The number of the format that this version writes, which is the newest that it reads."""


class NewerFormat(InputError):
    """A later version of Potluck wrote the file. Nothing else is wrong with it."""


class DuplicateKeyError(ValueError):
    """A JSON object has the same key twice."""

    def __init__(self, key: str) -> None:
        super().__init__(f"It has the key {key!r} twice")
        self.key = key


def refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, as an `object_pairs_hook` that raises an error if a key is repeated.

    `json` would silently keep the last value, and so ignore a line with the same key that somebody
    has added above it.
    """
    table = dict(pairs)
    if len(table) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DuplicateKeyError(key)
    return table


def check_format(found: int, what: object, newest: int = FORMAT) -> None:
    """Raise `NewerFormat` if the format `found` is above the `newest` that can be read.

    `what` names the file or folder.
    """
    if found > newest:
        raise NewerFormat(
            f"{what} is in a newer format ({found}) than this Potluck reads ({newest}). "
            "Upgrade Potluck."
        )


def read_stored(path: Path, *required: str) -> dict[str, Any]:
    """Read one of Potluck's own JSON files, which must have the `required` keys."""
    damaged = f"{path} is damaged, or was not written by Potluck"
    try:
        stored: dict[str, Any] = json.loads(
            path.read_bytes(), object_pairs_hook=refuse_duplicate_keys
        )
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


def refuse_newer_run(folder: Path) -> None:
    """Raise `NewerFormat` if a run's folder is in a format that is too new to read.

    Call it before looking for any other file of the run, which a later format may keep elsewhere.
    """
    summary = folder / "summary.json"
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # it may have none
        check_format(json.loads(summary.read_bytes())["format"], summary)
