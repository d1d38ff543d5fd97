"""The format number of what Potluck stores."""

import json
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError

FORMAT = 1


def read_stored(path: Path) -> dict[str, Any]:
    """Read one of Potluck's own JSON files, unless a newer Potluck wrote it."""
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        newer = stored["format"] > FORMAT
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or was not written by Potluck.") from error
    if newer:
        raise InputError(
            f"{path} is in format {stored['format']}, and this Potluck reads format {FORMAT}. "
            "Upgrade Potluck."
        )
    return stored
