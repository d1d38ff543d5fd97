"""The checks of `potluck site doctor`: a site's way to the coordinator, its disk and its data."""

import shlex
import shutil
import socket
import ssl
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx

from potluck.core.errors import PotluckError
from potluck.core.retry import exception_chain
from potluck.network.connection import CONNECT_SECONDS, Connection
from potluck.network.diagnosis import CLOCK_TOLERANCE_SECONDS, describe_wrong_clock, proxy_for
from potluck.network.home import MemberHome
from potluck.network.site.policy import RegisteredDataset, read_policy
from potluck.network.site.registration import describe_dataset

LOW_DISK_BYTES = 10**9
_CONNECTION_CHECKS = ("name", "port", "proxy", "certificate", "sign-in", "clock")


@dataclass(frozen=True)
class HealthCheck:
    """The result of one check of a site."""

    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    """The check's finding and, if that is a fault, its remedy."""


def examine_site(home: MemberHome) -> Iterator[HealthCheck]:
    """Yield the result of each check as soon as it is known. No data or setting is changed."""
    home.require_owner()
    done = set()
    for result in _check_connection(home):
        done.add(result.check)
        yield result
    for check in _CONNECTION_CHECKS:
        if check not in done:
            yield HealthCheck(check, "skipped", "It needs the check that failed.")
    yield _check_disk(home.path)
    yield from _check_data(home)


def _check_connection(home: MemberHome) -> Iterator[HealthCheck]:
    """Follow the way to the coordinator step by step, and stop at the first step that fails."""
    try:
        key = home.key
    except PotluckError as error:
        yield HealthCheck("sign-in", "failed", str(error))
        return
    try:
        connection = Connection(home.membership.address, key, home.membership.company_ca)
    except PotluckError as error:  # a file of CAs cannot be read, or else the proxy is misspelt
        check = "certificate" if isinstance(error.__cause__, OSError) else "proxy"
        yield HealthCheck(check, "failed", str(error))
        return
    with closing(connection):
        connection.expect_prompt_answers()
        url = httpx.URL(connection.address.url)
        proxy = httpx.URL(own) if (own := proxy_for(url)) else None
        if not (yield from _check_first_hop(proxy or url, is_proxy=proxy is not None)):
            return
        yield from _check_coordinator(connection, proxy, home.name)
        if (offset := connection.measure_clock()) is not None:
            yield _check_clock(offset)


def _check_first_hop(url: httpx.URL, is_proxy: bool) -> Generator[HealthCheck, None, bool]:
    """Check the name and port of the coordinator, or of the proxy, and return whether both work."""
    host = url.raw_host.decode()
    port = url.port or (443 if url.scheme == "https" else 80)
    who = f"the proxy {url.host}" if is_proxy else url.host
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        yield HealthCheck("name", "failed", f"DNS cannot find {who}: {error}. Check the name.")
        return False
    addresses = ", ".join(dict.fromkeys(str(entry[4][0]) for entry in found))
    yield HealthCheck("name", "ok", f"DNS finds {who} at {addresses}.")
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        advice = "A firewall may block it. If this network needs a proxy, set HTTPS_PROXY."
        if is_proxy:
            advice = "Check HTTPS_PROXY."
        elif isinstance(error, ConnectionRefusedError):
            advice = "Is `potluck serve` running?"
        reason = error.strerror or "no answer"
        yield HealthCheck(
            "port", "failed", f"Cannot reach port {port} of {who}: {reason}. {advice}"
        )
        return False
    yield HealthCheck("port", "ok", f"Port {port} of {who} is open.")
    return True


def _check_coordinator(
    connection: Connection, proxy: httpx.URL | None, member: str
) -> Iterator[HealthCheck]:
    """Check that the proxy lets requests through, that the server is ours, and that it knows us."""
    through = f"Requests go through {proxy.host}." if proxy else "None is used."
    try:
        release = connection.handshake().release
    except PotluckError as error:
        causes = exception_chain(error)
        if any(isinstance(cause, httpx.ProxyError) for cause in causes):
            yield HealthCheck("proxy", "failed", str(error))
            return
        yield HealthCheck("proxy", "ok", through)
        is_tls = any(isinstance(cause, ssl.SSLError) for cause in causes)
        yield HealthCheck("certificate" if is_tls else "sign-in", "failed", str(error))
        return
    yield HealthCheck("proxy", "ok", through)
    yield HealthCheck("certificate", "ok", "It is trusted, and the coordinator proved who it is.")
    try:
        connection.session()
    except PotluckError as error:
        yield HealthCheck("sign-in", "failed", str(error))
    else:
        yield HealthCheck("sign-in", "ok", f"The coordinator (Potluck {release}) knows {member}.")


def _check_clock(offset: float) -> HealthCheck:
    if abs(offset) > CLOCK_TOLERANCE_SECONDS:
        return HealthCheck("clock", "warning", describe_wrong_clock(offset))
    return HealthCheck("clock", "ok", f"It is within {abs(offset) + 1:.0f} s of the coordinator's.")


def _check_disk(folder: Path) -> HealthCheck:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(2**16))
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return HealthCheck("disk", "failed", f"Cannot write to {folder}: {error.strerror}.")
    room = f"{folder} has {free / 1e9:,.1f} GB free."
    if free < LOW_DISK_BYTES:
        return HealthCheck("disk", "warning", f"{room} A run needs a few times its model's size.")
    return HealthCheck("disk", "ok", room)


def _check_data(home: MemberHome) -> Iterator[HealthCheck]:
    """Read each dataset, and look for each base model and file that the owner has registered."""
    try:
        policy = read_policy(home)
    except PotluckError as error:
        yield HealthCheck("data", "failed", str(error))
        return
    if not policy.datasets:
        yield HealthCheck("data", "warning", "There is none yet: potluck site add --data NAME=PATH")
    for name, registered in policy.datasets.items():
        yield _check_dataset(name, registered)
    for name, path in {**policy.models, **policy.outside}.items():
        if path and not path.exists():
            yield HealthCheck("data", "failed", f"{name!r} is registered as {path}, which is gone.")


def _check_dataset(name: str, registered: RegisteredDataset) -> HealthCheck:
    try:
        now = describe_dataset(name, {}, {}, None, registered)
    except PotluckError as error:
        return HealthCheck("data", "failed", f"{name!r} cannot be read. {error}")
    part, source = next(iter(registered.sources.items()))
    flag = "data" if part == "train" else part
    advice = f"Register it again: potluck site add --{flag} {shlex.quote(f'{name}={source}')}"
    columns = [{p: list(own) for p, own in d.public.parts.items()} for d in (now, registered)]
    if columns[0] != columns[1]:
        return HealthCheck("data", "failed", f"The columns of {name!r} have changed. {advice}")
    if registered.digest not in (None, now.digest):
        return HealthCheck("data", "warning", f"The rows of {name!r} have changed. {advice}")
    return HealthCheck("data", "ok", f"{name!r} can be read, and is as it was registered.")
