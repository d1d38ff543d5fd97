"""`report.html`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from potluck.core import disk
from potluck.core.errors import InputError
from potluck.tracking.pages import answer, conduct, curves, findings
from potluck.tracking.pages.blocks import Block, Code, Section
from potluck.tracking.pages.rendering import standalone
from potluck.tracking.pages.results import Results, readable
from potluck.tracking.scores import count

log = logging.getLogger(__name__)


def sections(results: Results) -> list[Section]:
    """Those that the run has anything for."""
    contents = [
        ("answer", "Did it help?", answer.answer),
        ("learning", "Learning", curves.learning),
        ("spread", "Spread between sites", curves.spread),
        ("alpha", "PGFed's weights", findings.alpha),
        ("neighbours", "Neighbours", findings.neighbours),
        ("contributions", "Contributions", findings.contributions),
        ("data", "The data", conduct.division),
        ("attendance", "Who took part", conduct.attendance),
        ("cost", "Time and bytes", conduct.cost),
        ("privacy", "What left the sites", conduct.disclosure),
        ("recipe", "Recipe", _recipe),
    ]
    made = (Section(id, title, list(make(results))) for id, title, make in contents)
    return [section for section in made if section.blocks]


def describe(results: Results) -> str:
    recipe, summary = results.recipe, results.summary
    tasks = [group["task"] for group in recipe.get("groups", {}).values()] or [recipe["task"]]
    sizes = (
        count(len(summary["sites"]), "site"),
        count(summary["rounds_done"], "round"),
    )
    kinds = ", ".join(dict.fromkeys(task["kind"] for task in tasks))
    setting = "real federation" if "run" in summary else "simulation"
    return " · ".join([kinds, recipe["strategy"]["name"], *sizes, setting])


def page(results: Results) -> str:
    values = {"title": results.name, "subtitle": describe(results), "sections": sections(results)}
    return standalone("report.html", **values)


def write_page(path: Path, html: str) -> None:
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"A report is an .html file, and cannot be written to {path}.")
    try:
        disk.write_text(path, html)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def write_report(folder: Path, out: Path | None = None) -> Path:
    with readable(folder):
        write_page(out := out or folder / "report.html", page(Results.read(folder)))
    return out


def try_report(folder: Path) -> None:
    """For the end of a command whose real work is done, and must not look undone."""
    try:
        write_report(folder)
    except InputError as error:
        (folder / "report.html").unlink(missing_ok=True)
        log.warning("There is no report. %s", error)


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """Write the report at the end, however the run ends."""
    try:
        yield
    finally:
        try_report(folder)


def without_paths(value: Any) -> Any:
    """A report is handed round, so it names files and not where they are on one machine."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items() if key != "root"}
    if isinstance(value, list):
        return list(map(without_paths, value))
    is_path = isinstance(value, str) and Path(value).is_absolute()
    return Path(value).name if is_path else value


def _recipe(results: Results) -> Iterator[Block]:
    yield Code("Every setting", tomlkit.dumps(without_paths(results.recipe)))
    if versions := results.summary.get("versions"):
        yield Code("Versions", "\n".join(f"{name} {found}" for name, found in versions.items()))
