"""A run's progress: a live bar on a terminal or in a notebook, and an occasional line elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn

from potluck.engine.rounds.journal import RoundRecord
from potluck.tracking.notebook import NotebookProgress
from potluck.tracking.terminal import print_notice, stderr_console

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_FRAMES = 0.1


@contextmanager
def progress_bar(
    title: str, done: int, total: int | None
) -> Iterator[Callable[[RoundRecord], None]]:
    """Show a run's progress. The context gives a function to call with each round's record.

    `done` is the number of rounds that were finished before this command, out of `total`. That is
    None for an analysis, which runs until it has converged, so that no time left is shown.
    """
    if done:
        state = "is already done" if done == total else f"resumes after round {done}"
        print_notice(f"The {title} run {state}.")
    if done == total:
        yield lambda record: None
        return
    notebook = NotebookProgress(title, total) if stderr_console.is_jupyter else None
    is_live = stderr_console.is_terminal and not notebook
    bar = Progress(
        TextColumn(f"{title:<9}"),
        BarColumn(),
        TextColumn("{task.description}"),
        console=stderr_console,
        auto_refresh=False,
        redirect_stdout=False,
    )
    task = bar.add_task(format_round(done, total), total=total, completed=done)
    started = last_shown = time.monotonic()

    def advance(record: RoundRecord) -> None:
        nonlocal last_shown
        now, number = time.monotonic(), record["round"]
        pause = SECONDS_BETWEEN_FRAMES if is_live or notebook else SECONDS_BETWEEN_LINES
        is_last = number == total or record.get("converged")
        if now - last_shown < pause and not is_last:
            return
        last_shown = now
        last = number if is_last else total
        timing = f"{'took' if is_last else 'so far'} {_whole_seconds(now - started)}"
        if last and not is_last:
            timing = f"{_whole_seconds((now - started) / (number - done) * (last - number))} left"
        loss = "" if record["loss"] is None else f"  loss {record['loss']:.4g}"
        status = f"{format_round(number, last)}{loss}  {timing}"
        if notebook:
            notebook.show(number, status)
        elif is_live:
            bar.update(task, completed=number, total=last, description=status, refresh=True)
        else:
            print_notice(f"{title}: {status}")

    if notebook:
        notebook.show(done, f"round {done}/{total}")
    with bar if is_live else nullcontext():
        yield advance


def format_round(done: int, total: int | None) -> str:
    """Return "round 3/20", or "round 3" if the number of rounds is not known."""
    return f"round {done}" if total is None else f"round {done}/{total}"


def _whole_seconds(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
