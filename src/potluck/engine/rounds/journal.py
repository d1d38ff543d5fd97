"""A run's journal: the file with one line for each round that has been committed."""

import json
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from potluck.core import disk
from potluck.core.errors import InputError

JOURNAL = "rounds.jsonl"


class BestRound(TypedDict):
    """The round with the best value of a validation metric."""

    round: int
    metric: str
    value: float


class RoundRecord(TypedDict):
    """The journal's record of one round. Its keys are stored, so they never change."""

    round: int
    seconds: float
    cohort: list[str]
    loss: float | None
    bytes_up: int
    bytes_down: int
    stamps: dict[str, str]
    """The new state version of each site that saved one."""
    best: BestRound | None
    """The best round so far."""
    converged: NotRequired[bool]
    """Whether the round has ended the run."""
    stopped_early: NotRequired[bool]
    """Whether it has done so because `evaluate.patience` ran out."""


def read_journal(path: Path) -> tuple[list[dict[str, Any]], int]:
    """Return the journal's complete lines as parsed JSON, and their total length in bytes."""
    whole = disk.whole_lines(path.read_bytes() if path.exists() else b"")
    try:
        lines = [json.loads(line) for line in whole.splitlines()]
    except ValueError as error:
        raise damaged(path) from error
    if not all(map(_is_commit, lines)):
        raise damaged(path)
    return lines, len(whole)


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Restore it, or give another --out.")


def _is_commit(line: object) -> bool:
    match line:
        case {"record": dict(record), "metrics_bytes": int()}:
            return record.keys() >= RoundRecord.__required_keys__
    return False
