"""What routes are given besides their request."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.responses import FileResponse

from potluck.network.coordinator.access import Access
from potluck.network.coordinator.gate import Asker
from potluck.network.coordinator.scheduler import Scheduler
from potluck.network.protocol import RunId
from potluck.network.transfer import CHUNK_BYTES


async def _scheduler(request: Request) -> Scheduler:
    scheduler: Scheduler = request.app.state.scheduler
    return scheduler


Server = Annotated[Scheduler, Depends(_scheduler)]


def find_run(server: Server, asker: Asker, run: RunId) -> Access:
    stored = server.store.runs.get(run)
    if stored is None or not (access := Access(server.store, stored, asker)).sees:
        raise HTTPException(404, f"There is no run {run} that {asker.name} can see.")
    return access


VisibleRun = Annotated[Access, Depends(find_run)]


class Download(FileResponse):
    chunk_size = CHUNK_BYTES
