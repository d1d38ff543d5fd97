"""`potluck site`: an owner registers data, runs the site, and sees what came of it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from potluck.cli.commands.options import (
    AsJson,
    Columns,
    HomePath,
    Merge,
    Models,
    NewFolder,
    Reading,
    RunId,
    Tethered,
    end_with_input,
    importing,
    split_commas,
)
from potluck.cli.output import print_json
from potluck.core.errors import InputError

if TYPE_CHECKING:
    from potluck.network.home import Home
    from potluck.network.site.owner import Owner
    from potluck.network.site.policy import Registered

Data = Annotated[
    list[str] | None, Option("--data", metavar="NAME=PATH", help="Data to train on. Repeatable.")
]
Test = Annotated[
    list[str] | None, Option("--test", metavar="NAME=PATH", help="Data to test on. Repeatable.")
]
Validation = Annotated[
    list[str] | None,
    Option(
        "--validation",
        metavar="NAME=PATH",
        help="Data to validate on, in place of a share of the training data. Repeatable.",
    ),
]
Description = Annotated[
    Path | None,
    Option("--description", metavar="FILE", help="Markdown about the data, for all members."),
]
CompanyCa = Annotated[
    Path | None, Option("--ca", metavar="FILE", help="A company CA to trust. It is remembered.")
]


def start(
    device: Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    threads: Annotated[
        int | None, Option(metavar="N", min=1, max=1024, help="CPU threads to use.")
    ] = None,
    url: Annotated[
        str | None,
        Option(metavar="PUBLIC_URL", help="The coordinator's new address, if it moved."),
    ] = None,
    ca: CompanyCa = None,
    home: HomePath = None,
    tethered: Tethered = False,
) -> None:
    """Work for approved runs until stopped.

    After a stop of any kind, the same command goes on where it left off.
    """
    if tethered:
        end_with_input()
    from potluck.network.home import Home
    from potluck.network.site.process import SiteProcess

    folder = Home(home)
    if url or ca:
        folder.redirect(url, ca)
    SiteProcess(folder, device, threads).run()


def add(
    data: Data = None,
    test: Test = None,
    validation: Validation = None,
    columns: Columns = None,
    reading: Reading = None,
    description: Description = None,
    models: Models = None,
    outside: Annotated[
        list[str] | None,
        Option(metavar="URL|NAME=FILE", help="An address or file that runs may use. Repeatable."),
    ] = None,
    home: HomePath = None,
) -> None:
    """Register or update a dataset, a base model or an outside address."""
    from potluck.network.recipes import parse_models, parse_outside
    from potluck.tracking.terminal import say

    owner = open_owner(home)
    datasets = datasets_given(owner.home, data, validation, test, columns, reading, description)
    added = datasets, parse_models(models or []), parse_outside(outside or [])
    if not any(added):
        raise InputError("Give something to add: --data, --test, --model or --outside.")
    owner.add(*added)
    say(f"Registered: {', '.join(name for things in added for name in things)}")


def remove(
    name: Annotated[
        str,
        Argument(metavar="NAME", help="A dataset, a base model, or an outside address or file."),
    ],
    home: HomePath = None,
) -> None:
    """Unregister something. No file is deleted.

    All rights to a dataset end, also to the models that were trained on it.
    """
    from potluck.tracking.terminal import say

    open_owner(home).remove(name)
    say(f"Removed: {name}")


def sent(as_json: AsJson = False, home: HomePath = None) -> None:
    """List all that has left the site."""
    from potluck.network.home import Home
    from potluck.network.site.ledger import read_sent
    from potluck.tracking.terminal import say

    folder = Home(home)
    folder.require_owner()
    entries = read_sent(folder)
    if as_json:
        print_json(entries)
        return
    for entry in entries:
        time, what = entry.pop("time"), entry.pop("what")
        say(" ".join([time, what, *(f"{key}={_brief(value)}" for key, value in entry.items())]))


def export(run: RunId, folder: NewFolder, merge: Merge = False, home: HomePath = None) -> None:
    """Copy this site's own model of a personalised run."""
    from potluck.tracking.terminal import notify, say

    notify(f"This is the site's model after round {open_owner(home).export(run, folder, merge)}.")
    say(folder)


def open_owner(home: Path | None) -> "Owner":
    with importing():
        from potluck.network.home import Home
        from potluck.network.site.owner import Owner

    return Owner(Home(home))


def datasets_given(
    home: "Home",
    data: list[str] | None,
    validation: list[str] | None,
    test: list[str] | None,
    columns: str | None,
    assignments: list[str] | None,
    description: Path | None,
) -> dict[str, "Registered"]:
    """Read the datasets that a command's options name."""
    if not (data or validation or test or columns or assignments or description):
        return {}
    from potluck.engine.recipes.reading import parse_reading
    from potluck.network.site.owner import read_datasets

    reading = parse_reading(assignments or [])
    if columns:
        reading["columns"] = split_commas(columns)
    return read_datasets(
        home,
        {"train": data or [], "validation": validation or [], "test": test or []},
        reading,
        description,
    )


def _brief(value: object, limit: int = 120) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= limit else f"{text[:limit]}..."
