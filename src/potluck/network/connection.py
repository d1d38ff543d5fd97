"""The HTTPS connection that a member opens to the coordinator. Its errors name their cause."""

import json
import secrets
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from potluck.core.errors import InputError, RunError
from potluck.network.diagnosis import FailedConnection, clock_offset
from potluck.network.identity import CoordinatorAddress, SigningKey, decode_base64
from potluck.network.protocol import (
    API_PREFIX,
    LONGEST_HEARTBEAT_SECONDS,
    POLL_SECONDS,
    PROTOCOL,
    RELEASE,
    Enrolment,
    Hello,
    Member,
    Session,
)

T = TypeVar("T")

SESSION_RENEWAL_SECONDS = 1800
MAX_RESPONSE_BYTES = 256 * 2**20
CONNECT_SECONDS = 10
PROMPT_TIMEOUT = httpx.Timeout(POLL_SECONDS + 8, connect=CONNECT_SECONDS)
"""The limits of a request that is tried again if it fails. A longer silence means a dead link."""
PATIENT_TIMEOUT = httpx.Timeout(POLL_SECONDS + 100, connect=CONNECT_SECONDS)
"""The limits of a command's request, such as for the digests of a run's large files."""

_IGNORE_DATES = ssl.VerifyFlags(0x200000)
"""OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which Python does not name."""
_TLS_RECORD_BYTES = 2**14
"""The most data that one record of TLS can hold."""
_PROXY_HINTS = {
    413: " A proxy in front of it limits the size of requests. Raise that limit.",
    502: " Is `potluck serve --behind-proxy` running behind its proxy?",
    504: f" It is busy, or a proxy in front of it does not allow {POLL_SECONDS} s of silence.",
}


class CoordinatorUnreachable(RunError):
    """The coordinator cannot be reached or cannot answer just now. Trying again may work."""


class RequestRefused(InputError):
    """The coordinator answered a request with a client error, whose HTTP code is `status`."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """An authenticated HTTPS connection from one member to the coordinator.

    It honours HTTPS_PROXY and NO_PROXY. It trusts the system's certificate authorities (CAs), the
    coordinator's own CA, and `company_ca`. Whichever CA signed the host's certificate, the
    coordinator must also prove that it holds the key of its own CA.
    """

    def __init__(
        self, address: CoordinatorAddress, key: SigningKey, company_ca: Path | None = None
    ) -> None:
        self.address = address
        self.key = key
        self._company_ca = company_ca
        self._has_worked = False
        self._token, self._signed_in_at = "", 0.0
        self._sign_in_lock = threading.Lock()
        try:
            self._http = httpx.Client(
                base_url=address.url + API_PREFIX,
                verify=_ssl_context(address, company_ca),
                timeout=PATIENT_TIMEOUT,
                # Heartbeats reuse their connection, and one that died while idle is soon forgotten.
                limits=httpx.Limits(keepalive_expiry=LONGEST_HEARTBEAT_SECONDS + 2),
                headers={"User-Agent": f"potluck/{RELEASE}", "Accept-Encoding": "identity"},
            )
        except (ValueError, ImportError, httpx.InvalidURL):  # whose text may hold a password
            raise InputError(
                "Cannot use the proxy that the environment names. Set HTTPS_PROXY like "
                "http://proxy.example.org:3128, and check ALL_PROXY, HTTP_PROXY and NO_PROXY."
            ) from None

    def close(self) -> None:
        self._http.close()

    def expect_prompt_answers(self) -> None:
        """Give every request `PROMPT_TIMEOUT`. That suits a caller that always tries again."""
        self._http.timeout = PROMPT_TIMEOUT

    def measure_clock(self) -> float | None:
        """Return how many seconds this machine's clock is ahead of the server's, if that is known.

        This works even if a wrong clock makes the certificate look out of date. Everything else
        about the certificate is verified, and the request carries no credential.
        """
        context = _ssl_context(self.address, self._company_ca)
        context.verify_flags |= _IGNORE_DATES
        url = f"{self.address.url}{API_PREFIX}/hello"
        try:
            with httpx.stream("GET", url, verify=context, timeout=CONNECT_SECONDS) as response:
                return clock_offset(response)
        except httpx.RequestError:
            return None

    def enrol(self, secret: str) -> Member:
        """Join the federation with an invitation's secret, and register this connection's key."""
        self.handshake()  # the secret goes to nobody but the coordinator
        body = Enrolment(key=self.key.public)
        return self.ask("POST", "/members", Member, body, credential=f"Invitation {secret}")

    def ask(
        self,
        method: str,
        path: str,
        response_type: type[T],
        body: BaseModel | None = None,
        **options: Any,
    ) -> T:
        """Send a request, and parse its JSON response as a `response_type`."""
        if body is not None:
            options["json"] = body.model_dump(mode="json")
        with self.stream(method, path, **options) as response:
            raw = _read_body(response, MAX_RESPONSE_BYTES)
        try:
            parsed: T = _type_adapter(cast(Any, response_type)).validate_json(raw)
        except ValidationError:
            raise CoordinatorUnreachable(
                f"What answers at {self.address.url} is no coordinator."
            ) from None
        return parsed

    def tell(self, method: str, path: str, body: BaseModel | None = None, **options: Any) -> None:
        """Send a request and ignore the response's body, which a later release may fill."""
        self.ask(method, path, object, body, **options)

    @contextmanager
    def stream(
        self, method: str, path: str, credential: str | None = None, **options: Any
    ) -> Iterator[httpx.Response]:
        """Send a request, and yield its successful response unread.

        `credential` is the Authorization header: "" for none, and None for this member's session,
        which is renewed once if it has ended.
        """
        headers = options.pop("headers", {})
        try:
            for is_retry in (False, True):
                authorization = f"Bearer {self.session()}" if credential is None else credential
                if authorization:
                    headers["Authorization"] = authorization
                with self._http.stream(method, path, headers=headers, **options) as response:
                    self._has_worked = True
                    if response.is_success:
                        yield response
                        return
                    if response.status_code != httpx.codes.UNAUTHORIZED or credential is not None:
                        raise _error_from_response(response, self.address.url)
                self._token = ""  # a restart of the coordinator ends every session
                if is_retry or "content" in options:  # a streamed body cannot be sent twice
                    raise CoordinatorUnreachable("The session had ended. Try again.")
        except httpx.RequestError as error:
            url = httpx.URL(self.address.url)
            failed = FailedConnection(
                error, url, self._company_ca, self._has_worked, self.measure_clock
            )
            raise CoordinatorUnreachable(failed.explain()) from None

    def session(self) -> str:
        """Return a bearer token, signing in first if there is none or it is old."""
        with self._sign_in_lock:
            if not self._token or time.time() - self._signed_in_at > SESSION_RENEWAL_SECONDS:
                challenge = self.handshake().challenge
                signature = self.key.sign("session", f"{self.address.identity} {challenge}")
                proof = f"Key {self.key.public} {challenge} {signature}"
                self._token = self.ask("POST", "/sessions", Session, credential=proof).token
                self._signed_in_at = time.time()
            return self._token

    def handshake(self) -> Hello:
        """Check that the server is the coordinator that invited us, and speaks our protocol."""
        nonce = secrets.token_hex(16)
        try:
            hello = self.ask("GET", "/hello", Hello, credential="", params={"nonce": nonce})
        except RequestRefused:
            raise CoordinatorUnreachable(
                f"What answers at {self.address.url} is no coordinator."
            ) from None
        if not self.address.has_signed(hello.proof, nonce):
            raise InputError(
                f"The server at {self.address.url} is not the coordinator that invited you. "
                "If that one was set up anew, ask for a new invitation."
            )
        if PROTOCOL not in hello.protocols:
            raise InputError(
                f"The coordinator runs Potluck {hello.release}, which does not speak protocol "
                f"{PROTOCOL}, as this Potluck {RELEASE} does. Upgrade the older of the two."
            )
        return hello


@cache
def _type_adapter(response_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(response_type)


class _BulkReadingSocket(ssl.SSLSocket):
    """A TLS socket whose `recv` returns as many of the records that have arrived as fit.

    Python's own returns one record at a time. httpx spends longer on each piece that it receives
    than it takes to decrypt and hash a record.
    """

    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        records, timeout = [super().recv(buflen, flags)], self.gettimeout()
        if len(records[0]) < _TLS_RECORD_BYTES:  # a short record is usually a response's last
            return records[0]
        self.settimeout(0)
        try:
            with suppress(ssl.SSLWantReadError):  # nothing more has arrived
                while records[-1] and (buflen := buflen - len(records[-1])):
                    records.append(self.read(buflen))
        finally:
            self.settimeout(timeout)
        return b"".join(records)


def _ssl_context(address: CoordinatorAddress, company_ca: Path | None) -> ssl.SSLContext:
    try:
        context = httpx.create_ssl_context()
        context.load_default_certs()
        if company_ca:
            context.load_verify_locations(company_ca)
    except OSError as error:
        source = company_ca or "SSL_CERT_FILE"
        raise InputError(f"Cannot read CA certificates (PEM) from {source}: {error}") from error
    context.load_verify_locations(cadata=decode_base64(address.authority))
    # From 3.13 on, Python refuses a CA that lacks an extension which RFC 5280 asks for. Many
    # companies' CAs do, and browsers accept them. Before 3.13, it refuses an intermediate CA that
    # is given without its root. These flags accept both on every version.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.sslsocket_class = _BulkReadingSocket
    return context


def _read_body(response: httpx.Response, limit: int) -> bytes:
    raw = bytearray()
    for chunk in response.iter_raw():
        raw += chunk
        if len(raw) > limit:
            raise CoordinatorUnreachable(f"The coordinator's answer is over {limit:,} bytes.")
    return bytes(raw)


def _error_from_response(response: httpx.Response, url: str) -> Exception:
    """Return the exception for a failed response: a refusal, or a fault that may be temporary."""
    status = response.status_code
    try:
        detail = str(json.loads(_read_body(response, 2**20))["detail"])
    except (ValueError, LookupError, TypeError, RecursionError):
        hint = _PROXY_HINTS.get(status, "")
        return CoordinatorUnreachable(
            f"{url} answers with HTTP {status}, and not as a coordinator.{hint}"
        )
    if status >= 500 or status == httpx.codes.TOO_MANY_REQUESTS:
        return CoordinatorUnreachable(detail)
    return RequestRefused(detail, status)
