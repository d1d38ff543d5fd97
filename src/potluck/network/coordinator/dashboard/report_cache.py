"""Renders a run's report for a viewer, and caches it between the requests of a live page."""

import hashlib
import json
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from markupsafe import Markup

from potluck.core import disk
from potluck.core.errors import InputError
from potluck.engine.rounds.journal import JOURNAL, read_journal
from potluck.network.coordinator import redaction
from potluck.network.coordinator.access import RunAccess
from potluck.network.coordinator.dashboard.rendering import environment
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.protocol import ENDED_STATES, RunStatus
from potluck.tracking.report import headline, run_report
from potluck.tracking.report.blocks import PageSection, TextBlock
from potluck.tracking.report.run_results import RunResults, catch_damaged_results

MAX_CACHED = 32
COOLDOWN_FACTOR = 20
"""How long running runs' cached reports are reused, as a multiple of the last render's CPU time."""
_FINAL_SECTIONS = ("cost", "privacy")
"""The report's sections that are hidden until a run ends, when its summary gets their totals."""


@dataclass(frozen=True)
class RenderedReport:
    """The HTML of a report's sections."""

    html: Markup
    version: str
    """A digest of the HTML, which tells a self-refreshing page whether its report is current."""
    stage: object
    """The run's end time and the size of its metrics file, when the report was rendered."""
    models: dict[str, str]
    """The round and score of the last and of the best model, by folder, if the two differ."""


class ReportCache:
    """The reports that were last rendered, by run and by what is withheld from the viewer."""

    def __init__(self, store: CoordinatorStore) -> None:
        self._store = store
        self._cached: dict[object, RenderedReport] = {}
        self._render_lock = threading.Lock()
        self._cooldown_until = 0.0

    def report(self, access: RunAccess, status: RunStatus) -> RenderedReport | None:
        """Return a run's report, or None if there is none yet or the viewer may see none of it."""
        metrics = self._folder(access) / "metrics.jsonl"
        if redaction.refusal_reason(access) or not metrics.with_name("summary.json").exists():
            return None
        key = _cache_key(access, status)
        stage = access.run.ended, metrics.exists() and metrics.stat().st_size
        if rendered := self._cached.get(key):
            is_busy = self._render_lock.locked() or time.monotonic() < self._cooldown_until
            if rendered.stage == stage or (is_busy and status.state not in ENDED_STATES):
                return rendered
        with self._render_lock:
            rendered = self._cached.get(key)
            if rendered and rendered.stage == stage:  # another request rendered it meanwhile
                return rendered
            rendered = self._render(access, status, stage)
            rights_are_unchanged = _cache_key(self._current_access(access), status) == key
            if rights_are_unchanged:
                others = [item for item in self._cached.items() if item[0] != key]
                self._cached = dict([*others, (key, rendered)][-MAX_CACHED:])
        return rendered

    def results(self, access: RunAccess) -> RunResults:
        """Return what `potluck pull` would give the member, were the run to end now."""
        folder = self._folder(access)
        texts = {name: _read(folder / name) for name in redaction.REDACTORS}
        access = self._current_access(access)  # a site may just have joined
        texts["metrics.jsonl"] = disk.whole_lines(texts["metrics.jsonl"].encode()).decode()
        shown = {name: redaction.REDACTORS[name](access, text) for name, text in texts.items()}
        files = redaction.visible_files(access, folder)
        journal = files.get(f"checkpoints/{JOURNAL}")
        records = [line["record"] for line in read_journal(journal)[0][1:]] if journal else []
        return RunResults(
            access.run.id,
            json.loads(shown["summary.json"]),
            shown["recipe.toml"],
            shown["metrics.jsonl"].encode(),
            {p.stem: json.loads(_read(p)) for n, p in files.items() if n.startswith("findings/")},
            {record["round"]: record["cohort"] for record in records} or None,
        )

    def _render(self, access: RunAccess, status: RunStatus, stage: object) -> RenderedReport:
        began = time.thread_time()
        models: dict[str, str] = {}
        try:
            with catch_damaged_results(f"Run {status.id}"):
                results = self.results(access)
                sections = _sections(results, status)
                models = headline.model_descriptions(results)
        except InputError as error:  # the rest of its page, and cancelling it, must still work
            sections = [PageSection("answer", "Results", [TextBlock(str(error), "warning")])]
        html = environment().get_template("figures.html").render(sections=sections)
        version = hashlib.sha256(html.encode()).hexdigest()[:16]
        self._cooldown_until = time.monotonic() + COOLDOWN_FACTOR * (time.thread_time() - began)
        return RenderedReport(Markup(html), version, stage, models)

    def _current_access(self, access: RunAccess) -> RunAccess:
        """Return the member's access as it is at this moment."""
        return RunAccess(self._store, access.run, access.member)

    def _folder(self, access: RunAccess) -> Path:
        return self._store.run_folder(access.run.id) / "out"


def _sections(results: RunResults, status: RunStatus) -> list[PageSection]:
    """Return the sections of a run's report that its page shows."""
    # The top of the page already shows the run's status.
    summary = {**results.summary, "status": ""}
    if status.state in ENDED_STATES:
        return run_report.report_sections(replace(results, summary=summary))
    # Until a run ends, its summary counts only the rounds from before it last started.
    summary |= {"rounds_done": 0, "best": None}
    return [
        replace(section, title="So far") if section.id == "answer" else section
        for section in run_report.report_sections(replace(results, summary=summary))
        if section.id not in _FINAL_SECTIONS
    ]


def _cache_key(access: RunAccess, status: RunStatus) -> object:
    """Return a key that viewers share only while the same things are withheld from them."""
    withheld = tuple(access.withholding("metrics")), tuple(redaction.withholding_model(access))
    return status.id, status.state, withheld, tuple(redaction.visible_warnings(access))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise InputError(f"The coordinator cannot read {path.name}: {error.strerror}.") from error
