"""Authenticates API requests, and limits their rate and size, before their bodies are read."""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message

from potluck.core.errors import InputError
from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.identity import is_valid_signature
from potluck.network.protocol import Member, Role

CHALLENGE_SECONDS = 60
SESSION_SECONDS = 3600
MAX_BODY_BYTES = 2**20
ANONYMOUS_RATE = (50, 1000)
"""The requests allowed per second, and in one burst, from an IP address that has not signed in."""
MEMBER_RATE = (500, 2000)
"""The requests allowed per second, and in one burst, from each member."""
QUEUED_AT_ONCE = 4
"""How many queued requests the coordinator works on at the same time.

Some requests, such as approvals, come from thousands of sites at the same moment. Those are queued,
so that the others, such as a request for a run's status, do not have to wait behind them all.
"""

Caller = Role | Literal["anyone", "invited", "key holder"]
"""Who may call a route: a role, or a kind of caller who has no session yet."""


def admits(
    *callers: Caller, body_bytes: int | None = MAX_BODY_BYTES, queued: bool = False
) -> dict[str, Any]:
    """Return the `openapi_extra` that says who may call a route, and how large its body may be.

    A route with `body_bytes=None` must limit the body itself. The requests of a `queued` route are
    answered a few at a time, in the order of their arrival.
    """
    rules = {"x-callers": list(callers), "x-body-bytes": body_bytes}
    return rules | {"x-queued": True} if queued else rules


async def wait_for_turn(request: Request) -> None:
    """Wait until the queued requests that came before this one have had their turn.

    This is for a route that cannot be `queued` as a whole, because it also waits for its caller or
    for news, and would hold up the queue meanwhile.
    """
    async with request.app.state.turns:
        await asyncio.sleep(0)  # which lets the server read new requests


def check_role(member: Member, callers: list[Caller]) -> None:
    """Refuse a member whose role is not among `callers`."""
    if member.role not in callers:
        raise HTTPException(403, f"The role {member.role} may not do this.")


@dataclass
class RateLimit:
    """Limits each caller's rate of requests, with one token bucket for each caller."""

    per_second: float
    burst: float

    def __post_init__(self) -> None:
        self._full_at: dict[str, float] = {}
        """The time at which each caller's bucket will be full again."""

    def count_request(self, caller: str) -> None:
        """Count one request, or refuse it if the caller's bucket is empty."""
        now = time.monotonic()
        if len(self._full_at) > 100_000:
            self._full_at = {k: t for k, t in self._full_at.items() if t > now}
        full_at = max(now, self._full_at.get(caller, now)) + 1 / self.per_second
        if full_at - now > self.burst / self.per_second:
            raise HTTPException(429, "Too many requests. Slow down.", {"Retry-After": "1"})
        self._full_at[caller] = full_at


class Authenticator:
    """Issues challenges and session tokens, and finds out who sends each request.

    Tokens are signed and are not stored. After the coordinator restarts, members only have to sign
    in again.
    """

    def __init__(self, store: CoordinatorStore) -> None:
        self._store = store
        self._identity = store.address.identity
        self._secret = secrets.token_bytes(32)
        self._anonymous_limit = RateLimit(*ANONYMOUS_RATE)
        self._member_limit = RateLimit(*MEMBER_RATE)

    def challenge(self) -> str:
        """Return a short-lived text that a member signs to prove that it holds its key."""
        return self._sign_token("challenge", secrets.token_hex(8), CHALLENGE_SECONDS)

    def session(self, member: Member) -> str:
        """Return a bearer token for a member."""
        return self._sign_token("session", member.key, SESSION_SECONDS)

    def member(self, key: str) -> Member:
        """Return the member with this public key, or refuse an unknown or revoked key.

        The member is looked up on every request, so a revocation takes effect at once.
        """
        member = self._store.members.with_key(key)
        if member is None:
            raise HTTPException(
                403,
                "This key belongs to no member. Ask for an invitation. If the coordinator has been "
                "restored from before you replaced your key, run `potluck replace-key`.",
            )
        if member.revoked:
            raise HTTPException(403, f"{member.name} was revoked.")
        return member

    def throttle(self, request: Request, key: str | None) -> None:
        """Count a request against the rate limit of the member whose public key is `key`.

        If `key` is None, the request counts against the limit of the sender's IP address.
        """
        if key is None:
            self._anonymous_limit.count_request(request.client.host if request.client else "")
        else:
            self._member_limit.count_request(key)

    def admit(self, request: Request, callers: list[Caller]) -> None:
        """Refuse a request unless it is from one of `callers`.

        It stores the calling member, or the caller's invitation, in `request.state` for the route
        to read.
        """
        scheme, _, credential = request.headers.get("Authorization", "").partition(" ")
        key = self._read_token("session", credential) if scheme == "Bearer" else None
        self.throttle(request, key)
        if callers == ["anyone"]:
            return
        if callers == ["invited"] and scheme == "Invitation":
            try:
                self._store.members.invitation(credential)
            except InputError as error:
                raise HTTPException(403, str(error)) from None
            request.state.invitation = credential
        elif callers == ["key holder"] and scheme == "Key":
            request.state.member = self.member(self._proven_key(credential))
        elif key is None:
            raise HTTPException(401, "Sign in first.", {"WWW-Authenticate": "Bearer"})
        else:
            request.state.member = self.member(key)
            check_role(request.state.member, callers)

    def _proven_key(self, credential: str) -> str:
        """Return the key in a `KEY CHALLENGE SIGNATURE` credential, if the signature is good."""
        key, challenge, signature, *_ = [*credential.split(" "), "", ""]
        signed = is_valid_signature(key, signature, "session", f"{self._identity} {challenge}")
        if not signed or self._read_token("challenge", challenge) is None:
            raise HTTPException(401, "The proof of the key is wrong, or too old.")
        return key

    def _sign_token(self, purpose: str, content: str, seconds: int) -> str:
        """Return a token that carries `content` for one purpose, and expires after `seconds`."""
        body = f"{content}.{int(time.time()) + seconds}"
        return f"{body}.{self._mac(purpose, body)}"

    def _read_token(self, purpose: str, token: str) -> str | None:
        """Return a token's content, or None if the token is forged or has expired."""
        body, _, mac = token.rpartition(".")
        if not hmac.compare_digest(mac.encode(), self._mac(purpose, body).encode()):
            return None
        content, _, expires = body.rpartition(".")
        return content if time.time() < int(expires) else None

    def _mac(self, purpose: str, body: str) -> str:
        return hmac.new(self._secret, f"{purpose} {body}".encode(), "sha256").hexdigest()


class AuthenticatedRoute(APIRoute):
    """An API route that authenticates its caller first.

    A FastAPI dependency would check too late, because FastAPI parses a request's body before it
    runs any dependency.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, rules = super().get_route_handler(), self.openapi_extra or {}
        callers, limit = rules["x-callers"], rules["x-body-bytes"]

        async def authenticated(request: Request) -> Response:
            request.app.state.authenticator.admit(request, callers)
            if limit is not None:
                request = limit_body(request, limit)
            if "x-queued" not in rules:
                return await handle(request)
            await request.body()  # first, so that a slow sender does not hold up the queue
            async with request.app.state.turns:
                return await handle(request)

        return authenticated


def limit_body(request: Request, limit: int) -> Request:
    """Return the request with a body that raises once it exceeds `limit` bytes."""
    too_large = HTTPException(413, f"The request is over the limit of {limit:,} bytes.")
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large
        return message

    return Request(request.scope, receive)


async def _current_member(request: Request) -> Member:
    member: Member = request.state.member
    return member


CurrentMember = Annotated[Member, Depends(_current_member)]
"""The member who sent a request, as identified by the request's credential and by nothing else."""
