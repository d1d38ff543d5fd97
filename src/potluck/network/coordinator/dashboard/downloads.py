"""An ended run's model and report, by the rules of `potluck pull`."""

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
from potluck.network.coordinator import results
from potluck.network.coordinator.access import Access
from potluck.network.coordinator.dashboard.door import PageRoute
from potluck.network.coordinator.dashboard.rules import like
from potluck.network.coordinator.routes import runs as api
from potluck.network.coordinator.routes.context import Server, VisibleRun
from potluck.network.transfer import CHUNK_BYTES
from potluck.tracking.pages import report
from potluck.tracking.pages.results import readable

_MODELS = {"model": "Download the model", "best": "Download the best model"}

router = APIRouter(route_class=PageRoute)


@dataclass(frozen=True)
class Offered:
    buttons: Mapping[str, str]
    """Their words, by the end of their route."""
    refusal: str = ""


def offered(server: Server, access: Access) -> Offered:
    try:
        files = api.pullable_files(server, access)
    except HTTPException as refusal:
        return Offered({}, refusal.detail)
    buttons = {
        f"models/{name}": f"{words} ({decimal(sum(p.stat().st_size for p in found.values()))})"
        for name, words in _MODELS.items()
        if (found := _within(name, files))
    }
    return Offered(buttons | {"report": "Download the report"}, _withheld(access))


@router.post("/runs/{run}/models/{name}", openapi_extra=like(api.download))
def download_model(server: Server, access: VisibleRun, name: Literal["model", "best"]) -> Response:
    if not (files := _within(name, api.pullable_files(server, access))):
        reason = _withheld(access)
        raise HTTPException(403 if reason else 404, reason or "The run left no such model.")
    api.record_download(server, access, f"{name}/")
    headers = _saved_as(f"{access.run.id}-{name}.zip")
    return StreamingResponse(_zipped(files), headers=headers, media_type="application/zip")


@router.post("/runs/{run}/report", openapi_extra=like(api.download))
def download_report(request: Request, server: Server, access: VisibleRun) -> Response:
    api.pullable_files(server, access)
    with readable(f"Run {access.run.id}"):
        html = report.page(request.app.state.figures.results(access))
    api.record_download(server, access, "report.html")
    return HTMLResponse(html, headers=_saved_as(f"{access.run.id}-report.html"))


def _withheld(access: Access) -> str:
    keepers = results.withholding_model(access)
    return f"The model is withheld by {abbreviate(keepers)}." if keepers else ""


def _within(folder: str, files: Mapping[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if name.startswith(f"{folder}/")}


def _saved_as(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


class _Pipe(io.RawIOBase):
    """It cannot seek, so a zip file is written to it strictly from front to back."""

    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, content: Any) -> int:
        self._written.append(bytes(content))
        return len(content)

    def drain(self) -> bytes:
        written, self._written = self._written, []
        return b"".join(written)


def _zipped(files: Mapping[str, Path]) -> Iterator[bytes]:
    """It holds one chunk at a time, however large the model."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, path in files.items():
            info = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
            with path.open("rb") as source, archive.open(info, "w") as entry:
                while chunk := source.read(CHUNK_BYTES):
                    entry.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()
