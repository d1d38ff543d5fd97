"""`potluck scores`."""

import json
from pathlib import Path
from typing import Any

from potluck.core.errors import InputError
from potluck.core.formats import refuse_newer_run

_METRICS = ("contribution", "gain", "similarity")


def read_scores(run: Path) -> list[dict[str, Any]]:
    """A row for each round and site, in that order."""
    refuse_newer_run(run)
    found = _read(run / "metrics.jsonl")
    if not found:
        raise InputError(f"{run} has no scores. They need [contributions] in the recipe.")
    return [
        {"round": round, "site": site, **{name: values.get(name) for name in _METRICS}}
        for (round, site), values in sorted(found.items())
    ]


def _read(path: Path) -> dict[tuple[int, str], dict[str, float]]:
    found: dict[tuple[int, str], dict[str, float]] = {}
    try:
        with path.open(encoding="utf-8") as file:
            for record in (json.loads(line) for line in file if line.endswith("\n")):
                if record["split"] == "train" and record["site"] and record["metric"] in _METRICS:
                    values = found.setdefault((int(record["round"]), str(record["site"])), {})
                    values[record["metric"]] = float(record["value"])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a run's folder.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged. Restore it from a backup.") from error
    return found
