"""A page admits the roles of the API route that it shows."""

from collections.abc import Callable
from typing import Any

from fastapi.routing import APIRoute

from potluck.network.coordinator.routes import members, runs


def like(endpoint: Callable[..., object]) -> dict[str, Any]:
    """A page's `openapi_extra`."""
    routes = (r for r in (*members.router.routes, *runs.router.routes) if isinstance(r, APIRoute))
    return next(route.openapi_extra or {} for route in routes if route.endpoint is endpoint)
