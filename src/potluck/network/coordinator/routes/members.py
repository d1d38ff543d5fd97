"""The routes for joining, signing in, and administration."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request

from potluck.network.coordinator.auth import AuthenticatedRoute, CurrentMember, admits
from potluck.network.coordinator.routes.dependencies import CurrentScheduler
from potluck.network.protocol import (
    PROTOCOL,
    RELEASE,
    ROLES,
    AuditEntry,
    Enrolment,
    Hello,
    Invite,
    Invited,
    Link,
    Member,
    Name,
    Session,
)

router = APIRouter(route_class=AuthenticatedRoute, tags=["members"])


@router.get("/hello", openapi_extra=admits("anyone"))
async def hello(
    request: Request, scheduler: CurrentScheduler, nonce: Annotated[str, Query(max_length=100)] = ""
) -> Hello:
    """Return the protocols that the coordinator speaks, and proof of who it is."""
    proof, challenge = (
        scheduler.store.authority.prove(nonce),
        request.app.state.authenticator.challenge(),
    )
    return Hello(release=RELEASE, protocols=[PROTOCOL], proof=proof, challenge=challenge)


@router.post("/members", openapi_extra=admits("invited", body_bytes=4096, queued=True))
def enrol(request: Request, scheduler: CurrentScheduler, enrolment: Enrolment) -> Member:
    """Join the federation with a public key, under the name that an invitation gives.

    Send `Authorization: Invitation SECRET`.
    """
    return scheduler.store.members.enrol(request.state.invitation, enrolment.key)


@router.post("/sessions", openapi_extra=admits("key holder"))
async def sign_in(request: Request, member: CurrentMember) -> Session:
    """Return a bearer token that is valid for an hour.

    Send `Authorization: Key KEY CHALLENGE SIGNATURE`.
    """
    return Session(token=request.app.state.authenticator.session(member))


@router.post("/links", openapi_extra=admits(*ROLES))
def link(scheduler: CurrentScheduler, member: CurrentMember) -> Link:
    """Return the secret with which one browser can sign in to the dashboard, as the caller."""
    return scheduler.store.link(member.key)


@router.get("/members", openapi_extra=admits(*ROLES))
def list_members(scheduler: CurrentScheduler, name: Name | None = None) -> list[Member]:
    """Return all members, revoked ones included, or only the one called `name`."""
    members = scheduler.store.members
    return members.all() if name is None else members.named(name)


@router.post("/invitations", openapi_extra=admits("administrator"))
def invite(scheduler: CurrentScheduler, member: CurrentMember, invite: Invite) -> Invited:
    """Make an invitation for a new member."""
    return Invited(invitation=scheduler.store.invite(invite, member.name))


@router.delete("/members/{name}", openapi_extra=admits("administrator"))
def revoke(scheduler: CurrentScheduler, member: CurrentMember, name: Name) -> None:
    """End a member's access at once."""
    if name == member.name:
        raise HTTPException(409, "An administrator cannot revoke itself.")
    scheduler.store.members.revoke(name, member.name)
    scheduler.wake()


@router.get("/audit", openapi_extra=admits("administrator"))
def audit(scheduler: CurrentScheduler) -> list[AuditEntry]:
    """Return the whole audit log, oldest entry first."""
    return scheduler.store.audit.entries()
