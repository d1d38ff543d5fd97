"""Arguments that several commands of a real federation take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

HomePath = Annotated[
    Path | None,
    Option(
        "--home",
        metavar="DIR",
        help="Your key and settings.  [default: $POTLUCK_HOME, or ~/.potluck/site]",
    ),
]
StorePath = Annotated[
    Path | None,
    Option(
        "--store",
        metavar="DIR",
        help="The coordinator's folder.  [default: $POTLUCK_STORE, or ~/.potluck/coordinator]",
    ),
]
Run = Annotated[str, Argument(metavar="RUN", help="A run's id, or its start.")]
Code = Annotated[
    str | None, Option("--code", metavar="DIGEST", help="Approve the run's own code, once read.")
]
Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        metavar="NAME[=FOLDER]",
        help="A base model that runs may use: from a folder, or from the Hub. Repeatable.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Tethered = Annotated[bool, Option("--until-input-ends", hidden=True)]
"""For a rehearsal's processes, which must not outlive it."""


def end_with_input() -> None:
    import os
    import threading

    def wait() -> None:
        while os.read(0, 1024):
            pass
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
