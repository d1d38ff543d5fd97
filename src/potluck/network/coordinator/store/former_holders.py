"""Keeps whoever joins under a revoked member's name from getting that member's rights."""

from potluck.network.coordinator.store.database import Database
from potluck.network.coordinator.store.datasets import DatasetTable, without_rights
from potluck.network.coordinator.store.members import COORDINATOR
from potluck.network.coordinator.store.runs import CANCELLABLE_STATES, RunTable
from potluck.network.protocol import Offer


class FormerHolders:
    """The names by which each run means a revoked member, and not the name's present holder.

    If that member was one of the run's sites, the description of its dataset is kept with the run.
    Its last permissions then still decide who may have what was trained on its data.
    """

    def __init__(self, database: Database, datasets: DatasetTable, runs: RunTable) -> None:
        self._database = database
        self._datasets = datasets
        self._runs = runs

    def of_run(self, run: str) -> dict[str, Offer | None]:
        """Return a run's names that have new holders, each with its former holder's dataset."""
        rows = self._database.rows("SELECT name, offer FROM former_holders WHERE run = ?", run)
        return {name: Offer.model_validate_json(offer) if offer else None for name, offer in rows}

    def detach(self, name: str) -> None:
        """Separate a name from its runs, datasets and rights, as a new holder joins under it."""
        with self._database.transaction():
            self._detach_from_runs(name)
            query = "SELECT rowid, offer FROM former_holders WHERE offer IS NOT NULL"
            for row, text in self._database.rows(query):
                offer = without_rights(Offer.model_validate_json(text), [name]).model_dump_json()
                query = "UPDATE former_holders SET offer = ? WHERE rowid = ?"
                self._database.rows(query, offer, row)
            self._datasets.disown(name)

    def _detach_from_runs(self, name: str) -> None:
        asked = {assignment.run for assignment in self._runs.assignments(name)}
        for run in self._runs.all():
            order, offer = run.order, None
            if run.id in asked:
                offer = self._datasets.asked_for(order).get(name)
                self._runs.remove_site(run.id, name)
            if name == order.submitter:
                why = "Its submitter was revoked."
                self._runs.move(run.id, "cancelled", COORDINATOR, CANCELLABLE_STATES, why)
            if run.id in asked or name in (order.submitter, *order.code_readers):
                values = run.id, name, offer and offer.model_dump_json()
                self._database.rows(
                    "INSERT OR IGNORE INTO former_holders VALUES (?, ?, ?)", *values
                )
