"""`potluck examples`."""

import shutil
from pathlib import Path

from potluck.core.errors import InputError

_PACKAGE = Path(__file__).parents[1]


def copy_examples(out: Path) -> dict[Path, str]:
    """Returns the first line of each file, which says what it shows."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Give another --out.")
    files = sorted(path for path in _source().iterdir() if path.suffix in (".toml", ".py"))
    try:
        out.mkdir(parents=True, exist_ok=True)
        for path in files:
            shutil.copyfile(path, out / path.name)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
    return {out / path.name: path.read_text("utf-8").split("\n")[0].strip('#" ') for path in files}


def _source() -> Path:
    """A wheel has them in the package, and a checkout beside `src`."""
    installed = _PACKAGE / "examples"
    return installed if installed.is_dir() else _PACKAGE.parents[1] / "examples"
