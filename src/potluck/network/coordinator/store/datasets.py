"""The store's record of the sites' datasets: their descriptions, and who has which right."""

import json
from collections.abc import Collection

from potluck.network.coordinator.store.audit import AuditLog
from potluck.network.coordinator.store.database import Database
from potluck.network.orders import RunOrder
from potluck.network.protocol import Offer, Permissions


class DatasetTable:
    """The datasets that sites have registered, by site and name.

    An owner gives rights to a name, and the site repeats them whenever it publishes the dataset.
    When a name passes to a new holder, its rights are suspended: the name is taken out of the
    stored permissions, and stays out for as long as the site goes on listing it.
    """

    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database = database
        self._audit = audit
        self._parsed: dict[tuple[str, str], tuple[str, Offer]] = {}
        """The JSON that was last read for each site and dataset name, and its parsed form."""

    def available(self, site: str | None = None) -> list[Offer]:
        """Return the datasets of all owners who are not revoked, or only those of one site."""
        condition, values = ("1", []) if site is None else ("site = ?", [site])
        query = f"""SELECT offer FROM datasets JOIN members ON members.name = site
            WHERE role = 'owner' AND NOT revoked AND {condition} ORDER BY datasets.name, site"""
        return [Offer.model_validate_json(row[0]) for row in self._database.rows(query, *values)]

    def asked_for(self, order: RunOrder) -> dict[str, Offer]:
        """Return, by site, the dataset that a run's order (its submitted request) would use.

        Sites that lack the dataset are left out. Revoked sites are included, because their last
        permissions still apply to whatever was trained on their data.
        """
        return {
            site: self._parse(site, name, offer)
            for name in order.datasets
            for site, offer in self._database.many_rows(
                "site, offer", "datasets WHERE name = ?", name
            )
            if order.dataset_at(site) == name
        }

    def names_at(self, site: str) -> set[str]:
        """Return the names of a site's datasets."""
        return {
            row[0] for row in self._database.rows("SELECT name FROM datasets WHERE site = ?", site)
        }

    def publish(self, offer: Offer) -> None:
        """Add a dataset, or replace its description. An unchanged one leaves no audit entry."""
        query = "SELECT offer, suspended FROM datasets WHERE site = ? AND name = ?"
        with self._database.transaction():
            stored = self._database.row(query, offer.site, offer.name)
            suspended = _grantees(offer) & set(json.loads(stored["suspended"]) if stored else [])
            row = _row(offer := without_rights(offer, suspended), suspended)
            if stored is None or tuple(stored) != row[2:]:
                self._database.rows("INSERT OR REPLACE INTO datasets VALUES (?, ?, ?, ?)", *row)
                rights = offer.permissions.model_dump()
                self._audit.record(offer.site, "publish dataset", dataset=offer.name, **rights)

    def disown(self, name: str) -> None:
        """Remove the datasets of a name's former holder, and suspend its rights to all others."""
        self._database.rows("DELETE FROM datasets WHERE site = ?", name)
        for text, suspended in self._database.rows("SELECT offer, suspended FROM datasets"):
            if name in _grantees(offer := Offer.model_validate_json(text)):
                row = _row(without_rights(offer, [name]), {*json.loads(suspended), name})
                self._database.rows("INSERT OR REPLACE INTO datasets VALUES (?, ?, ?, ?)", *row)

    def withdraw(self, site: str, name: str) -> bool:
        """Remove a dataset, and return whether there was one."""
        query = "DELETE FROM datasets WHERE site = ? AND name = ? RETURNING 1"
        with self._database.transaction():
            if found := bool(self._database.rows(query, site, name)):
                self._audit.record(site, "withdraw dataset", dataset=name)
        self._parsed.pop((site, name), None)
        return found

    def _parse(self, site: str, name: str, text: str) -> Offer:
        """Parse a dataset's JSON, unless it is the same as the last time."""
        known = self._parsed.get((site, name))
        if known is None or known[0] != text:
            known = self._parsed[site, name] = text, Offer.model_validate_json(text)
        return known[1]


def without_rights(offer: Offer, names: Collection[str]) -> Offer:
    """Return a copy of a dataset's description whose permissions list none of these names."""
    lists = {right: [n for n in listed if n not in names] for right, listed in offer.permissions}
    return offer.model_copy(update={"permissions": Permissions(**lists)})


def _grantees(offer: Offer) -> set[str]:
    return {name for _, listed in offer.permissions for name in listed}


def _row(offer: Offer, suspended: Collection[str]) -> tuple[str, str, str, str]:
    return offer.site, offer.name, offer.model_dump_json(), json.dumps(sorted(suspended))
