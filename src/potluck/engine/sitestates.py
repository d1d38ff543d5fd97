"""Sites' private state on disk: provisional until a later call builds on it."""

import hashlib
from pathlib import Path

from potluck.core import disk, messages
from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.engine.calls import Errand


class SiteStates:
    """A folder for each site, holding a file for each version that may still be asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, errand: Errand) -> dict[str, Message]:
        if errand.base is None:
            return {}
        path = self._site_folder(errand.site) / f"{errand.base}.safetensors"
        try:
            return dict(messages.load(path))
        except (OSError, messages.DamagedMessage) as error:
            raise RunError(
                f"The state of site {errand.site!r} is missing or damaged: {path}. "
                "Restore it from a backup, or start a new run."
            ) from error

    def save(self, errand: Errand, stamp: str, state: dict[str, Message]) -> None:
        folder = self._site_folder(errand.site)
        if not folder.exists():
            folder.mkdir(parents=True)
            disk.sync(self._folder)
        for old in folder.iterdir():
            if old.stem not in (errand.base, errand.committed):
                old.unlink()
        with disk.replacing(folder / f"{stamp}.safetensors") as draft:
            messages.save(state, draft)

    def _site_folder(self, site: str) -> Path:
        """A site's name is anybody's text, so it is never part of a path."""
        return self._folder / hashlib.sha256(site.encode()).hexdigest()[:24]
