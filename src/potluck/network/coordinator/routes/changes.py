"""The routes for deleting a run, and for replacing a member's key."""

from fastapi import APIRouter, HTTPException

from potluck.network.coordinator import deletion
from potluck.network.coordinator.auth import AuthenticatedRoute, admits
from potluck.network.coordinator.routes.dependencies import CurrentScheduler, VisibleRun
from potluck.network.coordinator.store.runs import CANCELLABLE_STATES
from potluck.network.key_changes import KeyChange
from potluck.network.protocol import ROLES, Name, RunId

router = APIRouter(route_class=AuthenticatedRoute)


@router.delete("/runs/{run}", openapi_extra=admits(*ROLES), tags=["runs"])
def delete_run(scheduler: CurrentScheduler, access: VisibleRun) -> list[RunId]:
    """Delete an ended run with its models, and the runs of its folds. Return all their ids."""
    if not access.may_control:
        raise HTTPException(403, "Only the run's submitter or an administrator may do that.")
    if access.run.ended and scheduler.is_writing(access.run):
        raise HTTPException(409, "The run is still ending. Try again in a moment.")
    return deletion.delete_run(scheduler.store, access.run.id, access.member.name)


@router.post("/key-changes", openapi_extra=admits("anyone", body_bytes=4096), tags=["members"])
def replace_key(scheduler: CurrentScheduler, change: KeyChange) -> None:
    """Replace a member's key, and cancel the runs that the old key signed and that can still train.

    The statement's signatures are the credential. So it can be sent again when the coordinator no
    longer accepts the old key, or has been restored from a backup that lacks the new one.
    """
    store = scheduler.store
    if not change.is_signed_for(store.address.identity):
        raise HTTPException(403, "The old and the new key must both sign, for this coordinator.")
    with store.database.transaction():
        store.members.replace_key(change)
        # The old key may have been stolen, and sites will no longer accept what it signed.
        for run in store.runs.all():
            if run.signed.key == change.old:
                why = "The key that signed it was replaced."
                store.runs.move(run.id, "cancelled", change.name, CANCELLABLE_STATES, why)
    scheduler.wake()


@router.get("/members/{name}/key-changes", openapi_extra=admits(*ROLES), tags=["members"])
def list_key_changes(scheduler: CurrentScheduler, name: Name) -> list[KeyChange]:
    """Return the signed statements with which a member has replaced its keys, oldest first."""
    return scheduler.store.members.key_changes(name)
