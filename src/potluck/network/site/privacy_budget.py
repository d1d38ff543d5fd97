"""A real site's own count of the privacy that it spends. It uses no number from a coordinator."""

from functools import partial
from typing import get_args

from potluck.network.home import MemberHome
from potluck.network.site.policy import read_policy
from potluck.protections.privacy.accounting import PrivacySpend
from potluck.protections.privacy.ledger import PrivacyLedger
from potluck.protections.privacy.settings import Unit


def open_ledger(home: MemberHome, dataset: str, unit: Unit) -> PrivacyLedger:
    """Open the ledger that records how much privacy (ε) all runs have spent on a dataset.

    `unit` says what is protected: each record, or the site as a whole. Removing the dataset and
    adding it again does not reset the privacy spent.
    """
    demands = read_policy(home).datasets[dataset].demands
    budget = demands.budget if unit == demands.unit else None
    return PrivacyLedger(home.path / "privacy.json", unit, demands.delta, budget)


def describe_spending(home: MemberHome, dataset: str) -> list[str]:
    """Return lines that say how much of a dataset's privacy all runs have spent."""
    totals = {unit: open_ledger(home, dataset, unit).total(dataset) for unit in get_args(Unit)}
    lines = [f"Spent so far for a {unit}: ε = {e:.3g}." for unit, e in totals.items() if e]
    return lines or ["No private run has spent anything yet."]


class SiteRunLedger:
    """The privacy that one run has spent, as recorded in the site's ledger of all runs.

    It implements the protocol `RunLedger`. Each call reads the owner's budget again, so a change
    applies at once.
    """

    def __init__(self, home: MemberHome, dataset: str, run: str, unit: Unit) -> None:
        self._open = partial(open_ledger, home, dataset, unit)
        self._dataset = dataset
        self._run = run

    def spent(self) -> list[PrivacySpend]:
        """Return what this run has spent so far."""
        return self._open().of_run(self._dataset, self._run)

    def check(self, spent: list[PrivacySpend]) -> None:
        """Raise if this spending would take the dataset over the owner's budget."""
        self._open().check(self._run, {self._dataset: spent})

    def charge(self, spent: list[PrivacySpend]) -> None:
        """Record this run's spending in the site's ledger."""
        self._open().charge(self._run, {self._dataset: spent})
