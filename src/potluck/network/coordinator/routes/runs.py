"""The routes for datasets, and for runs from submission to download."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

from potluck.core.errors import InputError
from potluck.network import transfer
from potluck.network.coordinator import redaction
from potluck.network.coordinator.access import RunAccess, visible_runs
from potluck.network.coordinator.auth import AuthenticatedRoute, CurrentMember, admits
from potluck.network.coordinator.earlier_runs import EarlierRun
from potluck.network.coordinator.routes.dependencies import (
    ChunkedFileResponse,
    CurrentScheduler,
    VisibleRun,
    find_run,
)
from potluck.network.coordinator.status import run_status
from potluck.network.orders import SignedOrder
from potluck.network.protocol import (
    ENDED_STATES,
    ROLES,
    UNFINISHED_STATES,
    Blob,
    Dataset,
    Digest,
    Member,
    Name,
    Offer,
    RunState,
    RunStatus,
    Verdict,
)
from potluck.network.recipes import ReceivedRecipe

MAX_UNFINISHED_RUNS = 50
"""The most unfinished runs that one submitter may have."""
MAX_DATASETS = 200
"""The most datasets that one site may register."""

router = APIRouter(route_class=AuthenticatedRoute, tags=["runs"])


@router.get("/datasets", openapi_extra=admits(*ROLES, queued=True))
def list_datasets(scheduler: CurrentScheduler, site: Name | None = None) -> list[Offer]:
    """Return every dataset that a site has registered, or only the datasets of `site`."""
    return scheduler.store.datasets.available(site)


@router.post("/datasets", openapi_extra=admits("owner", body_bytes=4 * 2**20, queued=True))
def publish_dataset(scheduler: CurrentScheduler, member: CurrentMember, dataset: Dataset) -> None:
    """Describe one of the caller's own datasets, or change who may use it."""
    store = scheduler.store
    if len(store.datasets.names_at(member.name) | {dataset.name}) > MAX_DATASETS:
        raise InputError(f"A site can register at most {MAX_DATASETS} datasets.")
    offer = Offer(**dataset.model_dump(), site=member.name)
    store.datasets.publish(offer)
    for run in store.runs.unfinished():
        order = run.order
        is_wanted = order.asks(member.name) and order.dataset_at(member.name) == offer.name
        is_new = not store.runs.asks(run.id, member.name)
        if is_wanted and is_new and offer.grants("train", order.submitter):
            store.runs.ask_more_sites(run.id, [member.name], member.name)
    scheduler.wake()


@router.delete("/datasets/{name}", openapi_extra=admits("owner"))
def withdraw_dataset(scheduler: CurrentScheduler, member: CurrentMember, name: Name) -> None:
    """Withdraw one of the caller's own datasets, which ends every member's rights to it."""
    if not scheduler.store.datasets.withdraw(member.name, name):
        raise HTTPException(404, f"{member.name} has no dataset {name!r:.80}.")
    scheduler.wake()


@router.post("/runs", openapi_extra=admits(*ROLES, body_bytes=8 * 2**20))
def submit(scheduler: CurrentScheduler, member: CurrentMember, signed: SignedOrder) -> RunStatus:
    """Submit a run. It starts once its sites have approved it."""
    store, order = scheduler.store, signed.order
    is_for_us = order.coordinator == store.address.identity
    if signed.key != member.key or order.submitter != member.name or not is_for_us:
        raise HTTPException(
            403, "A run must be signed by whoever submits it, for this coordinator."
        )
    waiting = [run for run in store.runs.unfinished() if run.order.submitter == member.name]
    if len(waiting) >= MAX_UNFINISHED_RUNS:
        raise InputError(f"{member.name} has {len(waiting)} unfinished runs. Cancel some first.")
    received = ReceivedRecipe(signed)
    offers = store.datasets.asked_for(order)
    owners = {m.name for m in store.members.all() if m.role == "owner" and not m.revoked}
    for site in order.sites:
        dataset = order.dataset_at(site)
        if site not in offers or site not in owners:
            raise InputError(f"No site {site!r} has a dataset {dataset!r}.")
        if not offers[site].grants("train", member.name):
            raise HTTPException(403, f"{site} does not let {member.name} train on {dataset!r}.")
    received.check_schemas({site: offers[site] for site in order.sites})
    EarlierRun.check(store, order, received.preview.federation)
    store.runs.add(signed)
    scheduler.wake()
    return _fresh_status(scheduler, member, signed.id)


@router.get("/runs", openapi_extra=admits(*ROLES))
def list_runs(
    scheduler: CurrentScheduler, member: CurrentMember, prefix: str = "", sites: bool = True
) -> list[RunStatus]:
    """Return the status of every run that the caller can see, oldest first.

    With `prefix`, it returns only the runs whose ids start so. With `sites=false`, each run's list
    of sites is empty.
    """
    store = scheduler.store
    runs = [run for run in store.runs.all() if run.id.startswith(prefix)]
    return [run_status(scheduler, access, sites) for access in visible_runs(store, member, runs)]


@router.get("/runs/{run}", openapi_extra=admits(*ROLES))
def show_run(scheduler: CurrentScheduler, access: VisibleRun) -> RunStatus:
    """Return a run's status."""
    return run_status(scheduler, access)


@router.get("/runs/{run}/order", openapi_extra=admits(*ROLES, queued=True))
def show_order(access: VisibleRun) -> SignedOrder:
    """Return a run's recipe and any code, as the submitter signed them."""
    if not access.may_read_code:
        raise HTTPException(403, f"The author does not share the code with {access.member.name}.")
    return access.run.signed


@router.put("/runs/{run}/verdict", openapi_extra=admits("owner", queued=True))
def decide(scheduler: CurrentScheduler, access: VisibleRun, verdict: Verdict) -> None:
    """Record the caller's own decision on a run that asks for its data."""
    if not access.is_asked:
        raise HTTPException(403, f"The run does not ask {access.member.name}.")
    scheduler.store.runs.decide(access.run.id, access.member.name, verdict)
    scheduler.wake()


@router.put("/runs/{run}/code/{digest}", openapi_extra=admits("administrator"))
def approve_code(scheduler: CurrentScheduler, access: VisibleRun, digest: Digest) -> None:
    """Let a run's own code run on the coordinator's machine."""
    scheduler.store.runs.approve_code(access.run.signed, digest, access.member.name)
    scheduler.wake()


@router.post("/runs/{run}/cancel", openapi_extra=admits(*ROLES))
def cancel(scheduler: CurrentScheduler, access: VisibleRun) -> RunStatus:
    """End a run. Cancelling again changes nothing."""
    return _change_state(
        scheduler, access, "cancelled", (*UNFINISHED_STATES, "failed"), {"cancelled"}
    )


@router.post("/runs/{run}/resume", openapi_extra=admits(*ROLES))
def resume(scheduler: CurrentScheduler, access: VisibleRun) -> RunStatus:
    """Resume a failed run from its last round."""
    return _change_state(scheduler, access, "waiting", ("failed",), set(UNFINISHED_STATES))


@router.get("/runs/{run}/files", openapi_extra=admits(*ROLES))
def list_files(scheduler: CurrentScheduler, access: VisibleRun) -> dict[str, Blob]:
    """Return the files of an ended run's folder that the caller has a right to."""
    listing = {}
    for name, path in pullable_files(scheduler, access).items():
        if name not in redaction.REDACTORS:
            listing[name] = transfer.describe_file(path)
        else:
            content = redaction.redacted_file(access, name, path)
            listing[name] = Blob(digest=hashlib.sha256(content).hexdigest(), size=len(content))
    return listing


@router.get("/runs/{run}/files/{name:path}", openapi_extra=admits(*ROLES))
def download(scheduler: CurrentScheduler, access: VisibleRun, name: str) -> Response:
    """Download one of the files that `GET /runs/{run}/files` lists."""
    path = pullable_files(scheduler, access).get(name)
    if path is None:
        raise HTTPException(404, f"The run has no such file that {access.member.name} may have.")
    record_download(scheduler, access, name)
    if name not in redaction.REDACTORS:
        return ChunkedFileResponse(path, media_type="application/octet-stream")
    return Response(
        redaction.redacted_file(access, name, path), media_type="application/octet-stream"
    )


def record_download(scheduler: CurrentScheduler, access: RunAccess, name: str) -> None:
    """Record in the audit log that the member has downloaded a file of the run."""
    with scheduler.store.database.transaction():
        scheduler.store.audit.record(access.member.name, "download", run=access.run.id, file=name)


def pullable_files(scheduler: CurrentScheduler, access: RunAccess) -> dict[str, Path]:
    """Return the files of an ended run that the member may download, by name.

    If the member may download nothing, it raises an HTTP error that says why.
    """
    folder = scheduler.store.run_folder(access.run.id) / "out"
    if access.run.state not in ENDED_STATES or scheduler.is_writing(access.run):
        raise HTTPException(409, "The run has not ended. Wait with `potluck status --watch`.")
    if not (folder / "summary.json").exists():
        raise HTTPException(409, "The run ended before it began to train, and left nothing.")
    if reason := redaction.refusal_reason(access):
        raise HTTPException(403, reason)
    return redaction.visible_files(access, folder)


def _change_state(
    scheduler: CurrentScheduler,
    access: RunAccess,
    state: RunState,
    from_states: tuple[RunState, ...],
    noop_states: set[str],
) -> RunStatus:
    """Move a run to `state` from one of `from_states`, and return its status.

    A run in one of `noop_states` is left as it is. Any other state is an error.
    """
    run, name = access.run, access.member.name
    if not access.may_control:
        raise HTTPException(403, "Only the run's submitter or an administrator may do that.")
    detail = f"It was cancelled by {name}." if state == "cancelled" else ""
    has_moved = scheduler.store.runs.move(run.id, state, name, from_states, detail)
    if not has_moved and run.state not in noop_states:
        raise HTTPException(409, f"The run is {run.state}.")
    scheduler.wake()
    return _fresh_status(scheduler, access.member, run.id)


def _fresh_status(scheduler: CurrentScheduler, member: Member, run: str) -> RunStatus:
    return run_status(scheduler, find_run(scheduler, member, run))
