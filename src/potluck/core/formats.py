"""The format number of what Potluck stores."""

import json
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError

FORMAT = 1


def read_stored(path: Path, *required: str) -> dict[str, Any]:
    """Read one of Potluck's own JSON files, which must have the `required` keys."""
    damaged = f"{path} is damaged, or was not written by Potluck."
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        newer = stored["format"] > FORMAT
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(damaged) from error
    if newer:
        raise InputError(
            f"{path} is in format {stored['format']}, and this Potluck reads format {FORMAT}. "
            "Upgrade Potluck."
        )
    if not stored.keys() >= set(required):
        raise InputError(damaged)
    return stored
