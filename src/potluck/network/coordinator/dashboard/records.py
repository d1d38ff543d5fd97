"""The datasets on offer, and the audit log."""

import json
from collections import Counter
from itertools import groupby

from fastapi import APIRouter, Request, Response

from potluck.core.errors import RunError, abbreviate
from potluck.network.coordinator.audit import verify
from potluck.network.coordinator.dashboard.door import PageRoute
from potluck.network.coordinator.dashboard.paging import Paged
from potluck.network.coordinator.dashboard.rendering import page
from potluck.network.coordinator.dashboard.rules import like
from potluck.network.coordinator.routes import members, runs
from potluck.network.coordinator.routes.context import Server
from potluck.network.protocol import RIGHTS, AuditEntry

router = APIRouter(route_class=PageRoute)


@router.get("/datasets", openapi_extra=like(runs.list_datasets))
def list_datasets(request: Request, server: Server, paging: Paged) -> Response:
    offers = runs.list_datasets(server)
    listed = paging.cut(o for o in offers if paging.matches(o.name, o.site, o.description))
    return page(
        request,
        "datasets.html",
        "Datasets",
        datasets=[(name, list(own)) for name, own in groupby(listed, lambda offer: offer.name)],
        holders=Counter(offer.name for offer in offers),
        rights=RIGHTS,
        paging=paging,
    )


@router.get("/audit", openapi_extra=like(members.audit))
def show_audit(request: Request, server: Server, paging: Paged) -> Response:
    entries, fault = members.audit(server), ""
    try:
        verify(entries)
    except RunError as error:
        fault = str(error)
    worded = ((entry, _details(entry)) for entry in reversed(entries))
    listed = paging.cut((e, d) for e, d in worded if paging.matches(e.actor, e.action, *d))
    return page(
        request,
        "audit.html",
        "Audit log",
        entries=listed,
        last=entries[-1],  # there is one, of the viewer's signing in
        fault=fault,
        paging=paging,
    )


def _details(entry: AuditEntry) -> list[str]:
    def words(value: object) -> str:
        if isinstance(value, list):
            return abbreviate(value)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)[:500]

    return [f"{k}: {words(v)}" for k, v in entry.detail.items() if v not in (None, "", [])]
