"""The dashboard's templates, which build on the report's."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader

from potluck.network.coordinator.dashboard.rules import like
from potluck.network.coordinator.routes import members, runs
from potluck.tracking.pages import rendering
from potluck.tracking.scores import count

_TABS: list[tuple[str, str, Callable[..., object]]] = [
    ("/", "Runs", runs.list_runs),
    ("/approvals", "Approvals", runs.list_runs),
    ("/sites", "Sites", members.list_members),
    ("/datasets", "Datasets", runs.list_datasets),
    ("/audit", "Audit log", members.audit),
]


@cache
def environment() -> Environment:
    loaders = [PackageLoader(__package__), PackageLoader(rendering.__package__)]
    ours = rendering.environment().overlay(loader=ChoiceLoader(loaders))
    ours.filters = dict(ours.filters, count=count, moment=moment, span=span)
    return ours


def page(
    request: Request, template: str, title: str, status_code: int = 200, **values: Any
) -> Response:
    viewer = getattr(request.state, "member", None)
    tabs = [
        (path, name)
        for path, name, endpoint in _TABS
        if viewer and viewer.role in like(endpoint)["x-callers"]
    ]
    token = getattr(request.state, "token", "")
    values |= {"title": title, "viewer": viewer, "tabs": tabs, "token": token}
    html = environment().get_template(template).render(values, root=_root(request))
    return HTMLResponse(html, status_code)


def redirect(request: Request, path: str) -> Response:
    return RedirectResponse(_root(request) + path, 303)


def moment(iso: str) -> str:
    return f"{datetime.fromisoformat(iso).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def span(seconds: float) -> str:
    """Roughly."""
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s"


def _root(request: Request) -> str:
    """A proxy may serve the coordinator below a path."""
    url: str = request.app.state.scheduler.store.address.url
    return urlsplit(url).path
