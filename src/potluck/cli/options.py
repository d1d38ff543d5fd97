"""The arguments and options that several commands take, with helpers for them."""

import gc
import os
import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from potluck.core.errors import InputError

if TYPE_CHECKING:
    from potluck.engine.recipes.recipe import Recipe

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
RecipePath = Annotated[
    Path, Argument(metavar="RECIPE", help="A recipe: the TOML file that describes a run.")
]
SettingOverrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override one of the recipe's settings, as in --set local.lr=0.1. Repeatable.",
    ),
]
ReadOverrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set one of the [data] keys that say how a file is read, as in --set "
        "data.opener=open.py:load. Repeatable.",
    ),
]
Columns = Annotated[
    str | None,
    Option(
        "--columns",
        metavar="A,B,...",
        help="The names of the columns, for files that have no header row.",
    ),
]
DeviceOption = Annotated[
    str,
    Option(
        "--device",
        metavar="NAME",
        help="The device to compute on: cpu, cuda, cuda:N or mps. auto takes a GPU if one works.",
    ),
]
RecipeDevice = Annotated[
    str | None,
    Option(
        "--device",
        metavar="NAME",
        help="The device to compute on: auto, cpu, cuda, cuda:N or mps.  [default: the recipe's "
        "device]",
    ),
]
Merge = Annotated[
    bool,
    Option("--merge", help="Merge a LoRA adapter into its base model, and write the whole model."),
]
NewFolder = Annotated[
    Path, Argument(metavar="DIR", help="The folder to write to. It must be new or empty.")
]

HomePath = Annotated[
    Path | None,
    Option(
        "--home",
        metavar="DIR",
        help="The folder that holds your key and your settings as a member.  [default: "
        "$POTLUCK_HOME, or ~/.potluck/site]",
    ),
]
StorePath = Annotated[
    Path | None,
    Option(
        "--store",
        metavar="DIR",
        help="The folder in which the coordinator keeps its members and runs.  [default: "
        "$POTLUCK_STORE, or ~/.potluck/coordinator]",
    ),
]
RunId = Annotated[str, Argument(metavar="RUN", help="A run's id, or its first few characters.")]
CodeDigest = Annotated[
    str | None,
    Option(
        "--code",
        metavar="DIGEST",
        help="Approve the Python code that comes with the run. Read the code first, and give "
        "the digest that is shown with it.",
    ),
]
BaseModels = Annotated[
    list[str] | None,
    Option(
        "--model",
        metavar="NAME[=DIR]",
        help="Allow runs to use a pretrained base model: a Hugging Face id, or NAME=DIR for a "
        "copy on this machine. Repeatable.",
    ),
]
UntilInputEnds = Annotated[bool, Option("--until-input-ends", hidden=True)]
"""A hidden flag that ends a process when its standard input closes.

`potluck run --rehearse` gives it to the processes that it starts, so that they do not outlive it.
"""


def require_path(path: Path, what: str) -> None:
    """Raise `InputError` if a path does not exist.

    Commands call it first, so that a typing mistake shows before PyTorch takes seconds to load.
    """
    if not os.path.lexists(path):
        raise InputError(f"Cannot find the {what} {path}.")


def require_new_path(out: Path) -> None:
    """Raise `InputError` if the path that `--out` names exists already."""
    if os.path.lexists(out):
        raise InputError(f"{out} exists. Give another --out, or delete it.")


@contextmanager
def fast_imports() -> Iterator[None]:
    """Pause the garbage collector while PyTorch is first imported.

    The import makes many long-lived objects, and searching them for garbage takes a second.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_pandas_unloaded(recipe: "Recipe") -> None:
    """Make Arrow work as if pandas were not installed, unless simulating the recipe may need it.

    When Arrow first converts a list or an array, it imports pandas to see whether that is a pandas
    object. The import takes longer than a small run does. Only the user's own code and the readers
    of other formats than CSV and IDX may give Arrow such an object.
    """
    import pyarrow as pa

    sources = (recipe.of(group).data for group in recipe.groups or [None])
    if recipe.own_code or not all(data.is_csv_or_idx for data in sources):
        return
    sys.meta_path.insert(0, finder := _PandasRefuser())
    try:
        pa.array([])  # Arrow looks for pandas only once
    finally:
        sys.meta_path.remove(finder)


class _PandasRefuser:
    """An import finder under which pandas cannot be imported, unless it has been already."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def home_flag(home: Path | None) -> str:
    """Return " --home DIR" or "", to end a command that is printed for the user to paste."""
    return "" if home is None else f" --home {shlex.quote(str(home))}"


def split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def exit_when_input_ends() -> None:
    """Start a thread that ends this process as soon as its standard input is closed."""

    def wait() -> None:
        while os.read(0, 1024):
            pass
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
