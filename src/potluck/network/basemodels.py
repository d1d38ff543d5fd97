"""An adapter names the folder of its base model, and a pulled one names the coordinator's."""

import json
import logging
from pathlib import Path, PurePosixPath, PureWindowsPath

log = logging.getLogger(__name__)

_CONFIG = "adapter_config.json"
_KEY = "base_model_name_or_path"


def point_at_base(run: Path, base: Path | None) -> None:
    """Make the adapters in a run's folder, if it has any, name this machine's copy of the base."""
    absent = set()
    for path in run.glob(f"*/{_CONFIG}"):
        config = json.loads(path.read_bytes())
        theirs = config[_KEY]
        if base:
            ours, readme = base.resolve().as_posix(), path.with_name("README.md")
            path.write_text(json.dumps(config | {_KEY: ours}, indent=2))
            about = readme.read_text(encoding="utf-8")
            readme.write_text(about.replace(repr(theirs), repr(ours)), encoding="utf-8")
        elif _is_path(theirs) and not Path(theirs).is_dir():
            absent.add(PureWindowsPath(theirs).name)
    for name in absent:
        log.warning(
            "The model is an adapter for the private base model %r, which does not travel. "
            "To use it, pull again with --base-model FOLDER.",
            name,
        )


def _is_path(name: str) -> bool:
    return PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()
