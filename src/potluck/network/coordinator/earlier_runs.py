"""The finished run that a new run evaluates or continues, and the rules for using it."""

import shutil
from pathlib import Path
from typing import Any, Self

from potluck.core import disk
from potluck.core.errors import InputError, abbreviate
from potluck.core.run_warnings import read_warnings, warn
from potluck.engine.recipes.settings import FederationSettings
from potluck.engine.results.models import TrainedModel
from potluck.engine.rounds.journal import JOURNAL, read_journal
from potluck.network.coordinator.access import RunAccess
from potluck.network.coordinator.attendance import ATTENDANCE_FILE
from potluck.network.coordinator.redaction import withholding_model
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.orders import RunOrder
from potluck.tasks.base import CARD

_INSTEAD = "Start a new run from its model, with model.init."
_NOT_COPIED = shutil.ignore_patterns(".*", "*.lock")


class EarlierRun:
    """The run that an order names in `federation.evaluates` or `federation.continues`."""

    def __init__(self, store: CoordinatorStore, order: RunOrder, run: str) -> None:
        """Find the run. One that the order's submitter may not see is treated as unknown."""
        submitter = next(m for m in store.members.all() if m.name == order.submitter)
        stored = store.runs.get(run)
        if stored is None or not (access := RunAccess(store, stored, submitter)).may_see:
            raise InputError(f"There is no run {run} that {order.submitter} can see.")
        self._access, self._order, self.id = access, order, run
        self._out = access.folder / "out"

    @classmethod
    def check(cls, store: CoordinatorStore, order: RunOrder, settings: FederationSettings) -> None:
        """Refuse an order that names an earlier run which it may not use, or cannot."""
        if settings.evaluates:
            cls(store, order, settings.evaluates).check_evaluation()
        if settings.continues:
            cls(store, order, settings.continues).check_continuation()

    @property
    def contributors(self) -> list[str]:
        """The sites whose data may be in the earlier run's model."""
        return self._access.contributors

    def check_evaluation(self) -> Self:
        """Refuse to send the model to other sites, unless its owners let the submitter have it."""
        earlier = self._access.run
        if earlier.state not in ("done", "cancelled") or not (self._out / "model" / CARD).exists():
            raise InputError(f"Run {self.id} has no finished model.")
        if withholders := withholding_model(self._access):
            raise InputError(
                f"An evaluation sends the model of run {self.id} to other sites, and "
                f"{self._order.submitter} may not download it. Ask {abbreviate(withholders)}."
            )
        if _task_of(self._order) != _task_of(earlier.order):
            raise InputError(f"An evaluation must have the task of run {self.id}.")
        return self

    def model(self) -> TrainedModel:
        return TrainedModel.open(self._out)

    def check_continuation(self) -> Self:
        """Refuse more rounds, unless they give the model that one longer run would have given."""
        earlier, order = self._access.run, self._order
        start = f"Run {self.id} cannot have more rounds, because"
        if not self._access.is_submitter:
            raise InputError(f"Only {earlier.order.submitter} may give run {self.id} more rounds.")
        if earlier.state not in ("done", "cancelled"):
            raise InputError(f"{start} it has not finished. It is {earlier.state}.")
        if _settings_of(order) != _settings_of(earlier.order):
            raise InputError(f"{start} the recipe, the code or the dataset has changed. {_INSTEAD}")
        if "privacy" in order.recipe:
            raise InputError(f"{start} its rounds have shared out its ε. {_INSTEAD}")
        records = [line["record"] for line in read_journal(self._out / "checkpoints" / JOURNAL)[0]]
        if not records:
            raise InputError(f"{start} the coordinator has no checkpoint of it. {_INSTEAD}")
        if records[-1].get("converged"):
            raise InputError(f"{start} it converged or stopped early.")
        if any(record["stamps"] for record in records):
            raise InputError(
                f"{start} its sites kept a state between rounds, and deleted it when the run "
                f"ended. {_INSTEAD}"
            )
        if order.recipe["rounds"] <= (done := records[-1]["round"]):
            raise InputError(f"Run {self.id} has done {done} rounds. Give a higher total.")
        present = set(order.sites) - self._access.former_holders.keys()
        if absent := [site for site in self.contributors if site not in present]:
            raise InputError(
                f"{start} it needs all its sites, and {abbreviate(absent)} is missing."
            )
        return self

    def copy_to(self, folder: Path) -> None:
        """Make a new run's folder hold the earlier run, so that the new one resumes from it."""
        disk.remove(out := folder / "out")
        shutil.copytree(self._out / "checkpoints", out / "checkpoints", ignore=_NOT_COPIED)
        shutil.copy(self._out / "metrics.jsonl", out)
        for warning in read_warnings(self._access.folder):
            warn(warning.text, site=warning.site)
        if (attendance := self._access.folder / ATTENDANCE_FILE).exists():
            shutil.copy(attendance, folder)
        with disk.replacing(folder / "plan.json") as draft:  # last, as it marks the copy as whole
            shutil.copy(self._access.folder / "plan.json", draft)


def _task_of(order: RunOrder) -> dict[str, Any]:
    """Return an order's `[task]`, without the lists of columns that an evaluation may narrow."""
    task = order.recipe.get("task", {})
    return {key: value for key, value in task.items() if key not in ("features", "categorical")}


def _settings_of(order: RunOrder) -> object:
    """Return all that two orders must share, if one is to continue the other."""
    tables = {
        key: value for key, value in order.recipe.items() if key not in ("rounds", "federation")
    }
    return tables, order.dataset, order.code
