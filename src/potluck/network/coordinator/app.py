"""The coordinator's web application, and the server that `potluck serve` runs it in."""

import asyncio
import ipaddress
import logging
import socket
import sqlite3
import ssl
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import torch
import uvicorn
from cryptography import x509
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from filelock import FileLock, Timeout
from starlette.requests import ClientDisconnect

from potluck.core.errors import InputError, RunError
from potluck.network.allowlist import ResourceAllowlist
from potluck.network.coordinator import dashboard, monitoring, open_files
from potluck.network.coordinator.auth import QUEUED_AT_ONCE, Authenticator
from potluck.network.coordinator.garbage import pace_full_collections
from potluck.network.coordinator.jobs import JobQueue
from potluck.network.coordinator.routes import changes, members, runs, work
from potluck.network.coordinator.runner import CANNOT_WRITE
from potluck.network.coordinator.scheduler import RunScheduler
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.certificates import certificate_fingerprint
from potluck.network.coordinator.webhook import PROGRESS_SETTING, Webhook, check_webhook_url
from potluck.network.identity import check_url
from potluck.network.protocol import API_PREFIX, PROTOCOL
from potluck.training.devices import keep_memory_between_rounds, share_one_heap

log = logging.getLogger(__name__)

DEFAULT_PORT = 8443
KEEP_ALIVE_SECONDS = 75
PROXY_KEEP_ALIVE_SECONDS = 620
"""How long a proxy's idle connection stays open.

The proxy must be the one to close it. Otherwise it may send a request just as the coordinator
closes, and answer 502. Load balancers keep theirs for 60 s to 600 s.
"""
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The options of `potluck serve`: where it listens, its TLS set-up, and what runs may use."""

    url: str | None = None
    host: str = "127.0.0.1"
    port: int | None = None
    cert: Path | None = None
    key: Path | None = None
    behind_proxy: bool = False
    trusted_proxies: list[str] = field(default_factory=list)
    keep_alive: int | None = None
    metrics_token_file: Path | None = None
    webhook: str | None = field(default=None, repr=False)
    models: dict[str, Path | None] = field(default_factory=dict)
    outside: dict[str, Path | None] = field(default_factory=dict)
    max_runs: int = 4
    keep_days: float = 30

    @property
    def has_proxy(self) -> bool:
        """Whether requests come through a proxy, which may or may not speak TLS to the server."""
        return self.behind_proxy or bool(self.trusted_proxies)


class _HttpServer(uvicorn.Server):
    """A uvicorn server that stops at once, although sites are waiting in long polls."""

    def __init__(self, config: uvicorn.Config, jobs: JobQueue) -> None:
        super().__init__(config)
        self._jobs = jobs

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Answer the sites' waiting requests for work, and stop without waiting for any request.

        That is safe, because a client can send any request again.
        """
        self.force_exit = True
        self._jobs.announce_change()
        await super().shutdown(sockets)


class CoordinatorServer:
    """A coordinator: its store, its scheduler and its HTTP server.

    Making one locks the store and opens the port. Requests are answered once `run` is called.
    """

    def __init__(self, path: Path, settings: ServerSettings) -> None:
        _check_settings(settings)
        token_file = settings.metrics_token_file
        token = monitoring.read_metrics_token(token_file) if token_file else None
        self.store = store = CoordinatorStore(path, create=True)
        if settings.behind_proxy and not (settings.url or store.setting("url")):
            raise InputError("Behind a proxy, give the address at which sites reach it: --url.")
        self._lock = FileLock(path / "serve.lock", thread_local=False)
        try:
            self._lock.acquire(timeout=3)
        except Timeout:
            raise InputError(f"Another coordinator is serving {path}.") from None
        self._listener = _listen(settings, store)
        self.port: int = self._listener.getsockname()[1]
        _remember_address(store, settings.url, self.port)
        allowlist = ResourceAllowlist(settings.models, settings.outside)
        self.scheduler = RunScheduler(store, allowlist, settings.max_runs, settings.keep_days)
        self.scheduler.file_limit = open_files.raise_file_limit()
        self.webhook = Webhook(self.scheduler, settings.webhook) if settings.webhook else None
        if not self.webhook and store.setting(PROGRESS_SETTING):
            store.save_setting(PROGRESS_SETTING, "")  # a later webhook gets no backlog
        certificate = _certificate(store, settings)
        state = monitoring.StateCollector(self.scheduler, self.webhook, _expiry(certificate))
        app = make_app(self.scheduler)
        monitoring.add_to(app, state, token)
        self._http = _HttpServer(_uvicorn_config(app, certificate, settings), self.scheduler.jobs)

    def run(self) -> None:
        """Serve until the process is interrupted or `stop` is called."""
        torch.set_num_threads(1)  # so that sums equal a simulation's, bit for bit
        self.scheduler.start()
        if self.webhook:
            self.webhook.start()
        self._http.run([self._listener])

    def stop(self) -> None:
        """Stop serving, and wait until each run has stopped and written its last model.

        Ending the process without calling it is just as safe, because runs resume at the next
        start.
        """
        self._http.should_exit = True
        if self.webhook:
            self.webhook.stop()
        if self.scheduler.ident is not None:  # SIGTERM may come before it has started
            self.scheduler.stop()
        self._lock.release()


def serve(path: Path, settings: ServerSettings) -> None:
    """Run a coordinator on the store at `path`, which is made if need be."""
    share_one_heap()  # before any thread starts
    keep_memory_between_rounds()
    server = CoordinatorServer(path, settings)
    url, port = server.store.address.url, server.port
    log.info("Serving %s from %s, listening on %s port %d.", url, path, settings.host, port)
    if advice := _connection_advice(settings, url, port):
        log.info("%s", advice)
    if not server.store.members.all():
        log.info("Invite each member with `potluck invite NAME`.")
    pace_full_collections()
    try:
        server.run()
    finally:
        server.stop()


def _connection_advice(settings: ServerSettings, url: str, port: int) -> str | None:
    """Return a hint on what is likely to keep sites from connecting, if anything is."""
    public = urlsplit(url)
    if settings.behind_proxy:
        if settings.host in _LOOPBACK:
            return None
        advice = "It speaks plain HTTP: let only the proxy reach that port."
        if not settings.trusted_proxies:
            advice += " Give --trusted-proxy, or else all sites share one rate limit to sign in."
        return advice
    if settings.host in _LOOPBACK:
        return "Only this machine can connect. For others: --host 0.0.0.0 --url https://NAME:PORT"
    if public.hostname in _LOOPBACK:
        return "Invitations will work only on this machine. For others: --url https://NAME:PORT"
    if (public.port or 443) != port:
        return f"Sites will connect to port {public.port or 443}. Forward it, or give --port."
    return None


def _remember_address(store: CoordinatorStore, given: str | None, port: int) -> None:
    """Store the coordinator's port and public URL.

    `given` is the value of --url. If no URL has ever been given, the URL is localhost on `port`.
    """
    url = check_url(given) if given else store.setting("url")
    is_old_default = not given and url == f"https://localhost:{store.setting('port')}"
    if not url or is_old_default:
        url = f"https://localhost:{port}"
    store.save_setting("port", str(port))
    store.save_setting("url", url)


def _certificate(store: CoordinatorStore, settings: ServerSettings) -> Path | None:
    """Return the file of the server's TLS certificate, issuing one unless another is provided."""
    host = urlsplit(store.address.url).hostname or ""
    issued = None if settings.behind_proxy or settings.cert else store.authority.issue(host)
    store.save_setting("certificate", certificate_fingerprint(issued) if issued else "")
    return issued or settings.cert


def _expiry(certificate: Path | None) -> datetime | None:
    """Return the time at which the first certificate in a PEM file expires."""
    if certificate is None:
        return None
    try:
        return x509.load_pem_x509_certificate(certificate.read_bytes()).not_valid_after_utc
    except ValueError as error:  # OpenSSL, which serves it, is less strict
        log.warning("The metrics will not say when %s expires: %s", certificate, error)
        return None


def _uvicorn_config(
    app: FastAPI, certificate: Path | None, settings: ServerSettings
) -> uvicorn.Config:
    usual_keep_alive = PROXY_KEEP_ALIVE_SECONDS if settings.has_proxy else KEEP_ALIVE_SECONDS
    return uvicorn.Config(
        app,
        ssl_certfile=certificate,
        ssl_keyfile=settings.key,
        log_config=None,  # so that its errors go to the process's own log, in that log's format
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=settings.has_proxy,
        forwarded_allow_ips=settings.trusted_proxies or None,  # None trusts this machine
        timeout_keep_alive=settings.keep_alive or usual_keep_alive,
        timeout_graceful_shutdown=1,
        ws="none",
        # With lifespan events on, FastAPI would export telemetry if the environment named an
        # endpoint for it.
        lifespan="off",
    )


def make_app(scheduler: RunScheduler) -> FastAPI:
    """Return the application that serves the API and the dashboard."""
    app = FastAPI(
        title="Potluck coordinator",
        version=str(PROTOCOL),
        openapi_url=f"{API_PREFIX}/openapi.json",
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.scheduler = scheduler
    app.state.authenticator = Authenticator(scheduler.store)
    app.state.turns = asyncio.Semaphore(QUEUED_AT_ONCE)
    for routes in (work, members, runs, changes):  # the busiest first, as they are tried in order
        app.include_router(routes.router, prefix=API_PREFIX)
    dashboard.add_to(app)
    expected = InputError, RunError, RequestValidationError, ClientDisconnect, OSError
    for kind in (*expected, sqlite3.OperationalError):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    """Turn an expected exception into a JSON response with the fitting status."""
    match error:
        case RequestValidationError():  # FastAPI's own answer would repeat the whole input
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            status, detail = 422, f"{place:.200} is wrong: {problem['msg']}"
        case InputError():
            status, detail = 422, str(error)
        case RunError():
            status, detail = 409, str(error)
        case ClientDisconnect():
            status, detail = 400, "The request was cut short."
        case FileNotFoundError():
            status, detail = 410, "The round has gone on."
        case OSError() if open_files.is_out_of_files(error):
            status, detail = 503, open_files.OUT_OF_FILES
        case _:
            request.app.state.scheduler.note_failed_write()
            status, detail = 507, CANNOT_WRITE
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)


def _check_settings(settings: ServerSettings) -> None:
    if settings.url:
        check_url(settings.url)
    if settings.webhook:
        check_webhook_url(settings.webhook)
    for proxy in settings.trusted_proxies:
        try:
            ipaddress.ip_network(proxy)
        except ValueError as error:  # uvicorn would silently trust nobody
            raise InputError(
                f"--trusted-proxy takes an IP address, or a network like 10.0.0.0/8: {error}."
            ) from None
    if settings.cert and settings.behind_proxy:
        raise InputError("Behind a proxy, the proxy holds the certificate. Remove --cert.")
    if settings.key and not settings.cert:
        raise InputError("--key goes with --cert.")
    if settings.cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.cert, settings.key, "")
        except OSError as error:
            raise InputError(
                f"Cannot use {settings.cert} and its key, both PEM, with no password: {error}"
            ) from error


def _listen(settings: ServerSettings, store: CoordinatorStore) -> socket.socket:
    """Open the listening socket.

    The port is the first of these that is set: --port, the port in --url (unless behind a proxy),
    the port that was used last time, and the default.
    """
    port = settings.port
    if port is None:
        public = urlsplit(settings.url).port if settings.url and not settings.behind_proxy else None
        port = public or int(store.setting("port") or DEFAULT_PORT)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {settings.host} port {port}: {reason}. "
            "Give another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    # Without this, an upload whose sender has vanished would keep its files open for ever.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener
