"""The record of which sites a run went on without, and why. It outlasts a restart."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from potluck.core import disk
from potluck.core.formats import FORMAT, read_stored
from potluck.engine.results.participation import Absence

ATTENDANCE_FILE = "attendance.json"


class Attendance:
    """The sites that missed a run's set-up or some of its rounds, each with the latest reason."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ATTENDANCE_FILE
        self.absences: dict[str, Absence] = {}
        self.barred: set[str] = set()
        """The sites whose data does not fit the run, and that therefore cannot join it late."""
        self.missed_last_call: set[str] = set()
        self._has_changed = False

    def rounds_missed(self, site: str) -> int:
        return absence.rounds_missed if (absence := self.absences.get(site)) else 0

    def note_miss(self, site: str, round: int, reason: str) -> None:
        """Record that a call went on without a site. Round 0 is the run's set-up."""
        before = self.absences.get(site, Absence(reason))
        if round > before.last_round:
            self.absences[site] = Absence(reason, before.rounds_missed + 1, round)
        elif not before.last_round:  # within a round, the first reason tends to cause the others
            self.absences[site] = replace(before, reason=reason)
        self.missed_last_call.add(site)
        self._has_changed = True

    def note_answers(self, sites: Iterable[str]) -> None:
        self.missed_last_call.difference_update(sites)

    def bar(self, reasons: Mapping[str, str]) -> None:
        """Record that these sites are left out of the whole run, each for its reason."""
        for site, reason in reasons.items():
            self.note_miss(site, 0, reason)
        self.barred.update(reasons)

    def clear(self) -> None:
        """Forget everything, because the run's set-up starts from the beginning."""
        self.absences.clear()
        self.barred, self.missed_last_call, self._has_changed = set(), set(), True

    def save(self) -> None:
        """Write the record to the run's folder, if it has changed."""
        if self._has_changed and (self.absences or self._path.exists()):
            absences = {site: asdict(absence) for site, absence in self.absences.items()}
            stored = {"format": FORMAT, "absences": absences, "barred": sorted(self.barred)}
            disk.write_text(self._path, json.dumps(stored))
        self._has_changed = False

    def load(self) -> None:
        """Return to the saved record, which lacks the misses of a round that was not committed."""
        self.clear()
        if self._path.exists():
            stored = read_stored(self._path, "absences", "barred")
            self.absences.update({site: Absence(**own) for site, own in stored["absences"].items()})
            self.barred = set(stored["barred"])
