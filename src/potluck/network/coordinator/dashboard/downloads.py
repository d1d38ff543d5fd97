"""The dashboard's downloads of an ended run's model and report, by the rules of `potluck pull`."""

import io
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from rich.filesize import decimal

from potluck.core.errors import abbreviate
from potluck.network.coordinator import redaction
from potluck.network.coordinator.access import RunAccess
from potluck.network.coordinator.dashboard.auth import PageRoute
from potluck.network.coordinator.dashboard.rendering import same_roles_as
from potluck.network.coordinator.routes import runs as api
from potluck.network.coordinator.routes.dependencies import CurrentScheduler, VisibleRun
from potluck.network.transfer import CHUNK_BYTES
from potluck.tracking.report import run_report
from potluck.tracking.report.run_results import catch_damaged_results

_MODEL_LABELS = {"model": "Download the model", "best": "Download the best model"}

router = APIRouter(route_class=PageRoute)


@dataclass(frozen=True)
class DownloadOptions:
    """The download buttons on a run's page, and the reason for any that is missing."""

    buttons: Mapping[str, str]
    """Each button's label, by the part of its URL that follows `/runs/{run}/`."""
    refusal: str = ""


def download_options(
    scheduler: CurrentScheduler, access: RunAccess, models: Mapping[str, str]
) -> DownloadOptions:
    """Return what the viewer may download of an ended run.

    `models` has a few words on each model, such as its round, by the name of its folder.
    """
    try:
        files = api.pullable_files(scheduler, access)
    except HTTPException as refusal:
        return DownloadOptions({}, refusal.detail)
    buttons = {}
    for name, label in _MODEL_LABELS.items():
        if found := _files_in(name, files):
            size = decimal(sum(path.stat().st_size for path in found.values()))
            about = f": {models[name]}" if name in models else ""
            buttons[f"models/{name}"] = f"{label}{about} ({size})"
    return DownloadOptions(buttons | {"report": "Download the report"}, _withheld_notice(access))


@router.post("/runs/{run}/models/{name}", openapi_extra=same_roles_as(api.download))
def download_model(
    scheduler: CurrentScheduler, access: VisibleRun, name: Literal["model", "best"]
) -> Response:
    if not (files := _files_in(name, api.pullable_files(scheduler, access))):
        if reason := _withheld_notice(access):
            raise HTTPException(403, reason)
        raise HTTPException(404, "The run left no such model.")
    api.record_download(scheduler, access, f"{name}/")
    headers = _attachment_headers(f"{access.run.id}-{name}.zip")
    return StreamingResponse(_stream_zip(files), headers=headers, media_type="application/zip")


@router.post("/runs/{run}/report", openapi_extra=same_roles_as(api.download))
def download_report(request: Request, scheduler: CurrentScheduler, access: VisibleRun) -> Response:
    api.pullable_files(scheduler, access)
    with catch_damaged_results(f"Run {access.run.id}"):
        html = run_report.render_report(request.app.state.report_cache.results(access))
    api.record_download(scheduler, access, "report.html")
    return HTMLResponse(html, headers=_attachment_headers(f"{access.run.id}-report.html"))


def _withheld_notice(access: RunAccess) -> str:
    withholders = redaction.withholding_model(access)
    return f"The model is withheld by {abbreviate(withholders)}." if withholders else ""


def _files_in(folder: str, files: Mapping[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if name.startswith(f"{folder}/")}


def _attachment_headers(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


class _UnseekableBuffer(io.RawIOBase):
    """A file in memory that cannot seek, so a zip is written to it strictly from front to back."""

    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, content: Any) -> int:
        self._written.append(bytes(content))
        return len(content)

    def drain(self) -> bytes:
        """Return and forget all that was written since the last call."""
        written, self._written = self._written, []
        return b"".join(written)


def _stream_zip(files: Mapping[str, Path]) -> Iterator[bytes]:
    """Yield a zip of the files, holding one chunk at a time however large the model is."""
    buffer = _UnseekableBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in files.items():
            info = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
            with path.open("rb") as source, archive.open(info, "w") as entry:
                while chunk := source.read(CHUNK_BYTES):
                    entry.write(chunk)
                    yield buffer.drain()
    yield buffer.drain()
