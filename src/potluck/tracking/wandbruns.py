"""Runs in a Weights & Biases project."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from potluck.core import disk
from potluck.core.errors import import_extra
from potluck.tracking.trackers import Tracker

# Only what Potluck logs leaves the machine: no console output, code, paths or system metrics.
_QUIET = {
    "console": "off",
    "silent": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return import_extra("wandb", "tracking")


def open_run(project: str, folder: Path, id: str, name: str, config: dict[str, Any]) -> Any:
    """`config` holds the `run`, `role` and `peer` by which a reader knows it."""
    wandb = import_wandb()
    entity, _, project = project.partition("/")
    return wandb.init(
        entity=entity,
        project=project,
        id=id,
        name=name,
        group=config["run"],
        dir=folder,
        config=config,
        resume="allow",
        reinit="create_new",
        settings=wandb.Settings(**_QUIET),
    )


class WandB(Tracker):
    """The coordinator's run. A resumed command goes on with the same one."""

    title = "Weights & Biases"

    def __init__(self, project: str, folder: Path, run: str, recipe: dict[str, Any]) -> None:
        import_wandb()
        self._project = project
        self._folder = folder
        self._config = {"run": run, "role": "coordinator", "recipe": recipe}
        self._note = folder / "wandb.json"

    def open(self) -> int:
        self._place: dict[str, Any] = {
            "project": self._project,
            "id": secrets.token_hex(8),
            "next": 0,
        }
        if self._note.exists():
            kept = json.loads(self._note.read_bytes())
            self._place = kept if kept["project"] == self._project else self._place
        self._keep()
        name, id = str(self._config["run"]), str(self._place["id"])
        self._run = open_run(self._project, self._folder, id, name, self._config)
        return int(self._place["next"])  # after a kill it is too low, and W&B drops the repeats

    def log(self, round: int, values: dict[str, float]) -> None:
        self._run.log(values, step=round, commit=True)
        self._place["next"] = round + 1

    def close(self) -> None:
        self._run.finish()
        self._keep()

    def _keep(self) -> None:
        disk.write_text(self._note, json.dumps(self._place))
