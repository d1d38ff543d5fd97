"""The routes through which a site asks for a job, fetches its arguments, and sends the reply."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from starlette.requests import ClientDisconnect

from potluck.network.coordinator.auth import (
    AuthenticatedRoute,
    CurrentMember,
    admits,
    wait_for_turn,
)
from potluck.network.coordinator.jobs import JobSlot
from potluck.network.coordinator.routes.dependencies import ChunkedFileResponse, CurrentScheduler
from potluck.network.coordinator.validation import InvalidReply
from potluck.network.protocol import (
    POLL_SECONDS,
    Advice,
    Digest,
    Failure,
    Heartbeat,
    HeartbeatPace,
    Question,
    Received,
    Work,
)
from potluck.network.transfer import CHUNK_BYTES, hash_file

ByteCount = Annotated[int, Query(ge=0)]

router = APIRouter(route_class=AuthenticatedRoute, tags=["work"])


async def _own_slot(scheduler: CurrentScheduler, member: CurrentMember, job: Digest) -> JobSlot:
    """Return one of the calling site's jobs, with the state of its reply.

    A site can never reach another site's job.
    """
    scheduler.jobs.record_contact(member.name)
    slot = scheduler.jobs.slot(member.name, job)
    if slot is None or slot.failure or not scheduler.store.runs.approves(member.name, slot.job.run):
        raise HTTPException(410, f"{member.name} has no such job, or its round has gone on.")
    return slot


OwnSlot = Annotated[JobSlot, Depends(_own_slot)]


@router.post("/heartbeat", openapi_extra=admits("owner", body_bytes=8192))
async def heartbeat(request: Request, beat: Heartbeat) -> Response:
    """Show that the caller's site is running, and say what it is doing.

    In the answer, `again` is the number of seconds after which to send the next heartbeat.
    """
    # This is the most frequent request, so it does without FastAPI's dependencies, which are slow.
    jobs = request.app.state.scheduler.jobs
    jobs.record_contact(request.state.member.name, beat.activity)
    pace = HeartbeatPace(again=jobs.heartbeat_seconds)
    return Response(pace.model_dump_json(), media_type="application/json")


@router.get("/work", openapi_extra=admits("owner"))
async def work(
    request: Request, scheduler: CurrentScheduler, member: CurrentMember, cursor: str = ""
) -> Work:
    """Wait until the caller's site has a job, or until its runs may have changed.

    `cursor` is the value from the previous answer, and marks the changes that the site has already
    seen. The answer comes after 20 s at the latest.
    """
    jobs, site = scheduler.jobs, member.name
    # Only a running site sends a cursor. An owner's one-off command sends none, so it does not mark
    # the site as online.
    if cursor:
        jobs.record_contact(site)
    approved = partial(scheduler.store.runs.approves, site)
    with jobs.listening(site) as news:
        if cursor == jobs.cursor(site) and not jobs.next_job(site, approved):
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await news.wait()
            await wait_for_turn(request)  # a new round wakes all sites at once
            request.app.state.authenticator.member(member.key)  # it may have been revoked meanwhile
    latest_cursor = jobs.cursor(site)
    runs = None if cursor == latest_cursor else scheduler.store.runs.assignments(site)
    return Work(cursor=latest_cursor, runs=runs, job=jobs.next_job(site, approved))


@router.get("/jobs/{job}/blobs/{digest}", openapi_extra=admits("owner"))
async def fetch(slot: OwnSlot, digest: Digest) -> Response:
    """Download one of a job's arguments, as safetensors. HTTP range requests are supported."""
    if digest not in slot.blobs:
        raise HTTPException(404, "The job has no such blob.")
    return ChunkedFileResponse(slot.blobs[digest], media_type="application/octet-stream")


@router.post("/jobs/{job}/progress", openapi_extra=admits("owner", body_bytes=8192, queued=True))
def progress(
    scheduler: CurrentScheduler, member: CurrentMember, job: Digest, question: Question
) -> Advice:
    """Report progress on a running job, and learn whether to go on, finish it now, or drop it."""
    scheduler.jobs.record_contact(member.name)
    slot = scheduler.jobs.slot(member.name, job)
    if not scheduler.store.runs.approves(member.name, slot.job.run if slot else question.run):
        return Advice(action="drop", time=time.time())
    if slot and slot.epoch:
        return slot.epoch.handle_report(member, job, question.report)
    is_wanted = slot is not None or _may_be_offered_again(scheduler, question)
    return Advice(action="go on" if is_wanted else "drop", time=time.time())


def _may_be_offered_again(scheduler: CurrentScheduler, question: Question) -> bool:
    """Return whether a job that is not in the queue now may be offered again later.

    Jobs are offered again after the coordinator restarts, and when a failed run is resumed.
    """
    runner, stored = scheduler.runners.get(question.run), scheduler.store.runs.get(question.run)
    if stored is None or stored.state in ("done", "cancelled"):
        return False
    return runner is None or runner.backend.position <= (question.round, question.number)


@router.get("/jobs/{job}/reply", openapi_extra=admits("owner"))
async def received(slot: OwnSlot, digest: Digest, size: ByteCount) -> Received:
    """Return the offset from which the upload of a reply should go on."""
    _check_size(slot, size)
    return Received(offset=_file_size(slot.folder / digest), complete=slot.reply is not None)


@router.put("/jobs/{job}/reply", openapi_extra=admits("owner", body_bytes=None))
async def reply(
    request: Request,
    scheduler: CurrentScheduler,
    member: CurrentMember,
    slot: OwnSlot,
    digest: Digest,
    size: ByteCount,
    offset: ByteCount = 0,
) -> Received:
    """Upload the bytes of a job's reply from `offset` on. Only the first valid reply counts."""
    if slot.reply is not None:
        return Received(offset=size, complete=True)
    _check_size(slot, size)
    await wait_for_turn(request)
    path = slot.folder / digest
    with slot.upload_lock:
        if offset != _file_size(path):
            raise HTTPException(409, f"The upload stands at byte {_file_size(path)}, not {offset}.")
        slot.upload = request
    actual_digest = await _append_body(request, slot, path, size)
    slot.upload = None
    if _file_size(path) < size:
        raise HTTPException(409, f"The reply is cut short, at {_file_size(path)} of {size} bytes.")
    if actual_digest != digest:
        path.unlink()
        raise HTTPException(409, "The reply arrived damaged: its checksum is wrong.")
    # Rename the file, so that no later upload can append to it while it is inspected.
    path = path.replace(path.with_name(f"whole-{secrets.token_hex(8)}"))
    try:
        validated = await asyncio.to_thread(slot.inspect, path)
    except InvalidReply as problem:
        path.unlink(missing_ok=True)
        with scheduler.jobs.recording_outcome(member.name, slot):
            slot.refusal = f"Its reply was refused: {problem}."
        raise HTTPException(422, f"The reply was refused: {problem}.") from None
    request.app.state.authenticator.member(member.key)  # it may have been revoked meanwhile
    with scheduler.jobs.recording_outcome(member.name, slot) as in_time:
        if in_time:
            slot.reply = validated
        elif slot.reply is None:
            raise HTTPException(410, "The reply came too late: its round has gone on.")
    return Received(offset=size, complete=True)


@router.put("/jobs/{job}/failure", openapi_extra=admits("owner", queued=True))
def fail(
    scheduler: CurrentScheduler, member: CurrentMember, slot: OwnSlot, failure: Failure
) -> None:
    """Say that a job cannot be done."""
    scheduler.store.runs.save_log(slot.job.run, member.name, failure.log)
    with scheduler.jobs.recording_outcome(member.name, slot) as in_time:
        if in_time:
            slot.failure = failure.reason or "It gave no reason."


def _check_size(slot: JobSlot, size: int) -> None:
    if size > slot.max_bytes:
        slot.refusal = "Its reply was refused as too large."
        raise HTTPException(413, f"The reply is over this job's limit of {slot.max_bytes:,} bytes.")


def _file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


async def _append_body(request: Request, slot: JobSlot, path: Path, size: int) -> str:
    """Append the request's body to the file at `path`, and return the whole file's digest.

    `size` is the stated size of the whole reply, which the file may not exceed.
    """
    slot.folder.mkdir(parents=True, exist_ok=True)
    # Delete the uploads that this one replaces. Only those have a digest's length as a name.
    for other in slot.folder.glob("?" * len(path.name)):
        if other != path:
            other.unlink()
    digest = await asyncio.to_thread(hash_file, path) if path.exists() else hashlib.sha256()
    # The file is unbuffered, so that this request writes no more once a newer upload replaces it.
    with path.open("ab", buffering=0) as file:

        def append(piece: bytes) -> None:
            with slot.upload_lock:
                if slot.upload is not request:
                    raise HTTPException(409, "A newer upload has taken over.")
                if file.tell() + len(piece) > size:
                    path.unlink()
                    raise HTTPException(413, f"The body is longer than the stated {size:,} bytes.")
                unwritten = memoryview(piece)
                while unwritten:  # an unbuffered write may take only a part
                    unwritten = unwritten[file.write(unwritten) :]
            digest.update(piece)

        async for piece in _large_pieces(request):
            if len(piece) < CHUNK_BYTES:
                append(piece)
            else:  # meanwhile, the server receives other uploads and answers other requests
                await asyncio.to_thread(append, piece)
    return digest.hexdigest()


async def _large_pieces(request: Request) -> AsyncIterator[bytes]:
    """Yield a request's body in pieces of at least `CHUNK_BYTES`, and then a shorter last one.

    If the connection breaks, what has arrived is still yielded, so the upload can resume after it.
    """
    chunks: list[bytes] = []
    length = 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (length := length + len(chunk)) >= CHUNK_BYTES:
                piece, chunks, length = b"".join(chunks), [], 0
                yield piece
    except ClientDisconnect:
        yield b"".join(chunks)
        raise
    yield b"".join(chunks)
