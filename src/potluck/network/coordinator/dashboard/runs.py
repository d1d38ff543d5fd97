"""The runs that a member can see, what they wait for, and cancelling and resuming them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from potluck.network.coordinator import results
from potluck.network.coordinator.access import visible
from potluck.network.coordinator.dashboard import downloads, progress
from potluck.network.coordinator.dashboard.approvals import waits
from potluck.network.coordinator.dashboard.door import PageRoute
from potluck.network.coordinator.dashboard.paging import Paged
from potluck.network.coordinator.dashboard.rendering import page, redirect
from potluck.network.coordinator.dashboard.rules import like
from potluck.network.coordinator.gate import Asker
from potluck.network.coordinator.routes import runs as api
from potluck.network.coordinator.routes.context import Server, VisibleRun
from potluck.network.coordinator.status import run_status
from potluck.network.protocol import ENDED
from potluck.tracking.pages.blocks import Code, Section

router = APIRouter(route_class=PageRoute)


@router.get("/", openapi_extra=like(api.list_runs))
def list_runs(request: Request, server: Server, asker: Asker, paging: Paged) -> Response:
    runs = sorted(server.store.runs.all(), key=lambda run: (run.state in ENDED, -run.submitted))
    listed = paging.cut(visible(server.store, asker, runs))
    statuses = [run_status(server, access) for access in listed]
    return page(request, "runs.html", "Runs", runs=statuses, paging=paging)


@router.get("/approvals", openapi_extra=like(api.list_runs))
def list_approvals(request: Request, server: Server, asker: Asker, paging: Paged) -> Response:
    accesses = visible(server.store, asker, server.store.runs.unfinished())
    waiting = ((run_status(server, a), found) for a in accesses if (found := waits(server, a)))
    return page(request, "approvals.html", "Approvals", runs=paging.cut(waiting), paging=paging)


@router.get("/runs/{run}", openapi_extra=like(api.show_run))
def show_run(request: Request, server: Server, access: VisibleRun) -> Response:
    status = run_status(server, access)
    figures = request.app.state.figures.of(access, status)
    sections = [Section("sites", "Sites", list(progress.sites(status)))]
    if not figures and access.reads_code:
        recipe = "\n".join(_settings(access.run.order.recipe))
        sections.append(Section("recipe", "Recipe", [Code("As it was submitted", recipe)]))
    return page(
        request,
        "run.html",
        f"Run {status.id[:8]}",
        run=status,
        has_ended=status.state in ENDED,
        steers=access.steers,
        standing=progress.standing(status),
        epoch=status.progress and progress.epoch(status.progress),
        waits=waits(server, access),
        offered=downloads.offered(server, access) if status.state in ENDED else None,
        refusal=results.refusal(access),
        sections=sections,
        figures=figures,
        known=request.headers.get("X-Known-Version"),
    )


@router.post("/runs/{run}/cancel", openapi_extra=like(api.cancel))
def cancel(request: Request, server: Server, access: VisibleRun) -> Response:
    return redirect(request, f"/runs/{api.cancel(server, access).id}")


@router.post("/runs/{run}/resume", openapi_extra=like(api.resume))
def resume(request: Request, server: Server, access: VisibleRun) -> Response:
    return redirect(request, f"/runs/{api.resume(server, access).id}")


def _settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} = {json.dumps(value, ensure_ascii=False)}"
