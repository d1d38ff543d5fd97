"""`potluck scores`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from potluck.core.errors import InputError

_COLUMNS = ("contribution", "gain", "similarity")


def scores(
    run: Annotated[Path, Argument(metavar="RUN", help="The folder of a run, finished or not.")],
    last: Annotated[bool, Option("--last", help="Only the latest round.")] = False,
) -> None:
    """Print each site's contribution score in each round, as CSV."""
    import pyarrow as pa

    from potluck.cli.predicting import write_csv

    found = _read(run / "metrics.jsonl")
    if not found:
        raise InputError(f"{run} has no scores. They need [contributions] in the recipe.")
    latest = max(round for round, _ in found)
    rows = [
        {"round": round, "site": site, **{name: values.get(name) for name in _COLUMNS}}
        for (round, site), values in sorted(found.items())
        if round == latest or not last
    ]
    write_csv(pa.Table.from_pylist(rows), sys.stdout)


def _read(path: Path) -> dict[tuple[int, str], dict[str, float]]:
    found: dict[tuple[int, str], dict[str, float]] = {}
    try:
        with path.open(encoding="utf-8") as file:
            for record in (json.loads(line) for line in file if line.endswith("\n")):
                if record["split"] == "train" and record["site"] and record["metric"] in _COLUMNS:
                    values = found.setdefault((int(record["round"]), str(record["site"])), {})
                    values[record["metric"]] = float(record["value"])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a run's folder.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged. Restore it from a backup.") from error
    return found
