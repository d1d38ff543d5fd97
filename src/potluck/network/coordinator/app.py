"""The coordinator's web application, and the server that `potluck serve` runs it in."""

import logging
import socket
import sqlite3
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from filelock import FileLock, Timeout
from starlette.requests import ClientDisconnect

from potluck.core.errors import InputError, RunError
from potluck.network.allowlist import ResourceAllowlist
from potluck.network.coordinator import dashboard
from potluck.network.coordinator.auth import Authenticator
from potluck.network.coordinator.jobs import JobQueue
from potluck.network.coordinator.routes import changes, members, runs, work
from potluck.network.coordinator.runner import CANNOT_WRITE
from potluck.network.coordinator.scheduler import RunScheduler
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.certificates import certificate_fingerprint
from potluck.network.identity import check_url
from potluck.network.protocol import API_PREFIX, POLL_SECONDS, PROTOCOL
from potluck.training.devices import return_freed_tensors

log = logging.getLogger(__name__)

DEFAULT_PORT = 8443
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
    models: dict[str, Path | None] = field(default_factory=dict)
    outside: dict[str, Path | None] = field(default_factory=dict)
    max_runs: int = 4
    keep_days: float = 30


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
        self._http = _HttpServer(_uvicorn_config(self.scheduler, settings), self.scheduler.jobs)

    def run(self) -> None:
        """Serve until the process is interrupted or `stop` is called."""
        torch.set_num_threads(1)  # so that sums equal a simulation's, bit for bit
        return_freed_tensors()
        self.scheduler.start()
        self._http.run([self._listener])

    def stop(self) -> None:
        """Stop serving. Call it from a thread other than the one that called `run`.

        Ending the process without calling it is just as safe, because runs resume at the next
        start.
        """
        self._http.should_exit = True
        self.scheduler.stop()
        self._lock.release()


def serve(path: Path, settings: ServerSettings) -> None:
    """Run a coordinator on the store at `path`, which is made if need be."""
    server = CoordinatorServer(path, settings)
    url, port = server.store.address.url, server.port
    log.info("Serving %s from %s, listening on %s port %d.", url, path, settings.host, port)
    if advice := _connection_advice(settings, url, port):
        log.info("%s", advice)
    if not server.store.members.all():
        log.info("Invite each member with `potluck invite NAME`.")
    server.run()


def _connection_advice(settings: ServerSettings, url: str, port: int) -> str | None:
    """Return a hint on what is likely to keep sites from connecting, if anything is."""
    public = urlsplit(url)
    if settings.behind_proxy:
        exposed = settings.host not in _LOOPBACK
        return "It speaks plain HTTP: let only the proxy reach that port." if exposed else None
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


def _uvicorn_config(scheduler: RunScheduler, settings: ServerSettings) -> uvicorn.Config:
    """Return the server's configuration, issuing a certificate unless another is provided."""
    store = scheduler.store
    host = urlsplit(store.address.url).hostname or ""
    issued = None if settings.behind_proxy or settings.cert else store.authority.issue(host)
    store.save_setting("certificate", certificate_fingerprint(issued) if issued else "")
    return uvicorn.Config(
        make_app(scheduler),
        ssl_certfile=issued or settings.cert,
        ssl_keyfile=settings.key,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=settings.behind_proxy,
        timeout_keep_alive=POLL_SECONDS * 3,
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
    for routes in (members, runs, work, changes):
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
        case _:
            request.app.state.scheduler.note_failed_write()
            status, detail = 507, CANNOT_WRITE
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)


def _check_settings(settings: ServerSettings) -> None:
    if settings.url:
        check_url(settings.url)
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
    return listener
