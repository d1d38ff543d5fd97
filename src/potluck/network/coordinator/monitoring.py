"""The coordinator's health, readiness and Prometheus metrics, and the routes that serve them.

The routes are at the addresses where monitoring tools expect them, outside the members' API.
"""

import hmac
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from potluck.core.errors import InputError
from potluck.network.coordinator.routes.dependencies import CurrentScheduler
from potluck.network.coordinator.runner import CANNOT_WRITE
from potluck.network.coordinator.scheduler import RunScheduler
from potluck.network.coordinator.webhook import Webhook
from potluck.network.protocol import ENDED_STATES, RELEASE, ROLES, UNFINISHED_STATES

MIN_FREE_BYTES = 16 * 2**20
"""The least free space on the store's disk with which the coordinator is ready."""
MIN_TOKEN_LENGTH = 16
_SECONDS_BUCKETS = (0.01, 0.1, 1, 10, 60)
_SCHEDULER_STOPPED = "The coordinator's scheduler has stopped. Restart the coordinator."

router = APIRouter()


# The two probes have no rate limit: a load balancer sends them from the same address as the
# requests of sites, and would take a refusal for a failure.
@router.api_route("/healthz", methods=["GET", "HEAD"])
async def health(scheduler: CurrentScheduler) -> Response:
    """Say whether the coordinator is alive. If it is not, only a restart helps."""
    return _probe_response(None if scheduler.is_alive() else _SCHEDULER_STOPPED)


@router.api_route("/readyz", methods=["GET", "HEAD"])
async def readiness(scheduler: CurrentScheduler) -> Response:
    """Say whether the coordinator can work on runs now, and if not, why."""
    return _probe_response(why_not_ready(scheduler))


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Return the metrics to an administrator, or to a caller who has the operator's token."""
    state = request.app.state
    offered = request.headers.get("Authorization", "").encode()
    token = state.metrics_token
    if not (token and hmac.compare_digest(offered, f"Bearer {token}".encode())):
        state.authenticator.admit(request, ["administrator"])
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    content = await run_in_threadpool(encode, state.metrics)
    return Response(content, headers={"Content-Type": content_type})


def _probe_response(problem: str | None) -> Response:
    body = {"status": "unavailable", "detail": problem} if problem else {"status": "ok"}
    return JSONResponse(body, 503 if problem else 200, {"Cache-Control": "no-store"})


def why_not_ready(scheduler: RunScheduler) -> str | None:
    """Return the reason why the coordinator cannot work on runs now, or None if it can."""
    if not scheduler.is_alive():
        return _SCHEDULER_STOPPED
    if scheduler.has_recent_write_failure or any(r.paused for r in scheduler.runners.values()):
        return CANNOT_WRITE
    try:
        if shutil.disk_usage(scheduler.store.path).free < MIN_FREE_BYTES:
            return "The disk of the coordinator's store is almost full."
    except OSError as error:
        return f"The coordinator cannot reach its store: {error.strerror}."
    return None


def read_metrics_token(path: Path) -> str:
    """Read the token with which Prometheus asks for the metrics."""
    try:
        token = path.read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the metrics token from {path}: {error}") from error
    if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise InputError(
            f"{path} must hold one line of at least {MIN_TOKEN_LENGTH} ASCII characters. "
            "Make one with `openssl rand -hex 32`."
        )
    return token


class StateCollector(Collector):
    """Reads the coordinator's state as gauges, each time that the metrics are asked for.

    No gauge names a member, or holds anything from a run's data or results.
    """

    def __init__(
        self, scheduler: RunScheduler, webhook: Webhook | None, certificate_ends: datetime | None
    ) -> None:
        self._scheduler = scheduler
        self._webhook = webhook
        self._certificate_ends = certificate_ends

    def collect(self) -> Iterator[Metric]:
        scheduler, store, jobs = self._scheduler, self._scheduler.store, self._scheduler.jobs
        yield _gauges("build_info", "The installed release.", "release", {RELEASE: 1})
        yield _gauge("ready", "Whether /readyz answers 200.", not why_not_ready(scheduler))
        free_bytes = shutil.disk_usage(store.path).free
        yield _gauge("store_free_bytes", "The free space on the store's disk.", free_bytes)

        members = [member for member in store.members.all() if not member.revoked]
        roles = Counter(member.role for member in members)
        yield _gauges("members", "The members, by role.", "role", {r: roles[r] for r in ROLES})
        online = sum(jobs.has_made_contact(m.name) and jobs.is_online(m.name) for m in members)
        yield _gauge("sites_online", "The sites that are running and connected.", online)

        counts = store.runs.count_by_state()
        states = {str(state): counts[state] for state in (*UNFINISHED_STATES, *ENDED_STATES)}
        yield _gauges("runs", "The stored runs, by state.", "state", states)
        runners = scheduler.runners.items()
        rounds = {run: runner.rounds_done for run, runner in runners}
        yield _gauges("run_rounds_done", "A running run's finished rounds.", "run", rounds)
        absent = {run: len(runner.backend.held_up_by) for run, runner in runners}
        yield _gauges("run_absent_sites", "The absent sites that hold a run up.", "run", absent)

        if self._webhook:
            failing = self._webhook.is_failing or not self._webhook.is_alive()
            yield _gauge("webhook_failing", "Whether the webhook's last message failed.", failing)
        if self._certificate_ends:
            name, ends = "certificate_expiry_timestamp_seconds", self._certificate_ends.timestamp()
            yield _gauge(name, "The time at which the TLS certificate expires.", ends)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"potluck_{name}", description, value)


def _gauges(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    """Return a gauge that has one of `values` for each value of its label."""
    family = GaugeMetricFamily(f"potluck_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class RequestTimer:
    """ASGI middleware that counts and times the requests, by their route and status."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "potluck_http_request_duration_seconds",
            "The time from a request's arrival to the end of its response.",
            ["route", "status"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            # The label is the route's name, because callers can make up any number of paths.
            route = scope["route"].name if "route" in scope else "unknown"
            self._seconds.labels(route, status).observe(time.monotonic() - began)


def add_to(app: FastAPI, state: StateCollector, token: str | None) -> None:
    """Add the monitoring routes to the coordinator's application. `token` opens the metrics."""
    registry = CollectorRegistry()
    registry.register(state)
    ProcessCollector(registry=registry)
    app.state.metrics, app.state.metrics_token = registry, token
    app.add_middleware(RequestTimer, registry=registry)
    app.include_router(router, include_in_schema=False)
