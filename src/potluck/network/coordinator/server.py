"""`potluck serve`."""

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
from potluck.network.coordinator.gate import Gate
from potluck.network.coordinator.routes import members, runs, work
from potluck.network.coordinator.scheduler import Scheduler
from potluck.network.coordinator.store import Store
from potluck.network.protocol import API, POLL_SECONDS, VERSION
from potluck.network.recipes import Allowed

log = logging.getLogger(__name__)

DEFAULT_PORT = 8443


@dataclass(frozen=True, kw_only=True)
class Serving:
    """Where the coordinator listens, and how it ends TLS."""

    url: str | None = None
    host: str = "127.0.0.1"
    port: int | None = None
    cert: Path | None = None
    key: Path | None = None
    behind_proxy: bool = False
    models: dict[str, Path | None] = field(default_factory=dict)
    max_runs: int = 4
    keep_days: float = 30


def serve(path: Path, serving: Serving) -> None:
    _check(serving)
    store = Store(path, create=True)
    lock = FileLock(path / "serve.lock")
    try:
        lock.acquire(timeout=3)
    except Timeout:
        raise InputError(f"Another coordinator is serving {path}.") from None
    url = serving.url or store.setting("url")
    if serving.behind_proxy and not url:
        raise InputError("Behind a proxy, give the address at which sites reach it: --url.")
    listener = _listen(serving, store)
    port = listener.getsockname()[1]
    if not url or (not serving.url and url == f"https://localhost:{store.setting('port')}"):
        url = f"https://localhost:{port}"
    store.remember("port", str(port))
    store.remember("url", url.rstrip("/"))
    host = urlsplit(url).hostname or ""
    cert = None if serving.behind_proxy else serving.cert or store.authority.issue(host)

    torch.set_num_threads(1)  # sums then have the bits of a simulation's
    scheduler = Scheduler(store, Allowed(serving.models, {}), serving.max_runs, serving.keep_days)
    config = uvicorn.Config(
        make_app(scheduler),
        ssl_certfile=cert,
        ssl_keyfile=serving.key,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=serving.behind_proxy,
        timeout_keep_alive=POLL_SECONDS * 3,
        timeout_graceful_shutdown=1,
        ws="none",
    )
    scheduler.start()
    log.info("Serving %s from %s, listening on %s port %d.", url, path, serving.host, port)
    if serving.host == "127.0.0.1" and not serving.behind_proxy:
        log.info(
            "Only this machine can connect. For others: --host 0.0.0.0 --url https://NAME:PORT"
        )
    uvicorn.Server(config).run([listener])


def make_app(scheduler: Scheduler) -> FastAPI:
    app = FastAPI(
        title="Potluck coordinator",
        version=VERSION,
        openapi_url=f"{API}/openapi.json",
        docs_url=None,  # those pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.scheduler, app.state.gate = scheduler, Gate(scheduler.store)
    for routes in (members, runs, work):
        app.include_router(routes.router, prefix=API)
    expected = InputError, RunError, RequestValidationError, ClientDisconnect, OSError
    for kind in (*expected, sqlite3.OperationalError):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():  # whose own answer would repeat the whole input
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
            status, detail = 507, "The coordinator cannot write to its store. Is its disk full?"
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)


def _check(serving: Serving) -> None:
    if serving.url:
        try:
            parts = urlsplit(serving.url)
            sound = parts.scheme == "https" and parts.hostname and parts.port != 0
        except ValueError:
            sound = False
        if not sound or set(serving.url) & set("?#@ "):
            raise InputError(f"--url should be like https://fl.example.org:8443, not {serving.url}")
    if serving.cert and serving.behind_proxy:
        raise InputError("Behind a proxy, the proxy holds the certificate. Remove --cert.")
    if serving.key and not serving.cert:
        raise InputError("--key goes with --cert.")
    if serving.cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(serving.cert, serving.key, "")
        except OSError as error:
            raise InputError(
                f"Cannot use {serving.cert} and its key, both PEM, with no password: {error}"
            ) from error


def _listen(serving: Serving, store: Store) -> socket.socket:
    port = serving.port
    if port is None:
        public = urlsplit(serving.url).port if serving.url and not serving.behind_proxy else None
        port = public or int(store.setting("port") or DEFAULT_PORT)
    family = socket.AF_INET6 if ":" in serving.host else socket.AF_INET
    try:
        listener = socket.create_server((serving.host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {serving.host} port {port}: {error}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
