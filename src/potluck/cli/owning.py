"""The commands of a data owner: `join`, and those under `potluck site`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from potluck.cli.local import Merge, NewFolder
from potluck.cli.options import AsJson, Code, HomePath, Models, Run, Tethered, end_with_input
from potluck.core.errors import InputError

if TYPE_CHECKING:
    from potluck.network.home import Home
    from potluck.network.site.owner import Owner
    from potluck.network.site.policy import Registered

USUAL_RIGHTS = "train,download,metrics"
_NEXT_STEPS = {
    "owner": "potluck site add --data NAME=PATH, and then potluck site start",
    "submitter": "potluck datasets, and then potluck submit RECIPE",
    "administrator": "potluck invite NAME",
}

site = Typer(help="Look after a site's data and decide who may use it.", no_args_is_help=True)

Data = Annotated[
    list[str] | None, Option("--data", metavar="NAME=PATH", help="Data to train on. Repeatable.")
]
Test = Annotated[
    list[str] | None, Option("--test", metavar="NAME=PATH", help="Data to test on. Repeatable.")
]
Validation = Annotated[
    list[str] | None,
    Option("--validation", metavar="NAME=PATH", help="In place of a share of the training data."),
]
Columns = Annotated[
    str | None, Option("--columns", metavar="A,B,...", help="Names, for files with no header.")
]
Reading = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="How to read it, as in data.opener=open.py:load."),
]
Description = Annotated[
    Path | None, Option("--description", metavar="FILE", help="Markdown that all members can read.")
]
Device = Annotated[str, Option("--device", help="auto, cpu, cuda, cuda:N or mps.")]
Threads = Annotated[int | None, Option("--threads", min=1, max=1024, help="CPU threads to use.")]
CompanyCa = Annotated[
    Path | None, Option("--ca", metavar="FILE", help="A company CA to trust. It is remembered.")
]


def join(
    invitation: Annotated[str, Argument(help='From `potluck invite`; "-" reads standard input.')],
    data: Data = None,
    test: Test = None,
    validation: Validation = None,
    columns: Columns = None,
    reading: Reading = None,
    description: Description = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="MEMBER", help="May train, download and see metrics. Repeatable."),
    ] = None,
    start: Annotated[bool, Option(help="Go on to work, if there is data.")] = True,
    ca: CompanyCa = None,
    home: HomePath = None,
) -> None:
    """Enrol with a key made here, register data, and start working."""
    from potluck.network.home import Home
    from potluck.network.identity import Invitation, fingerprint
    from potluck.tracking.terminal import notify

    parsed = Invitation.parse(sys.stdin.read() if invitation == "-" else invitation)
    folder = Home(home)
    # The data is read first, so that a wrong path does not use the invitation up.
    datasets = _datasets(folder, data, validation, test, columns, reading, description)
    if allow and not datasets:
        raise InputError("--allow needs data to allow: give --data NAME=PATH.")
    folder.join(parsed, ca)
    role, key = folder.membership.role, fingerprint(folder.key.public)
    notify(f"Joined as {folder.name} ({role}), with the key {key}.")
    if not datasets:
        notify(f"Next: {_NEXT_STEPS[role]}")
        return
    owner = _owner(home)
    owner.add(datasets, {}, {})
    for name in datasets:
        for member in allow or []:
            owner.allow(member, name, USUAL_RIGHTS.split(","), standing=False, key=None)
    if not allow:
        notify("Nobody else may use the data until you say so: potluck site allow MEMBER")
    if start:
        start_site(home=home)


def whoami(home: HomePath = None) -> None:
    """Show your name and your key's fingerprint, for data owners to pin."""
    from potluck.network.home import Home
    from potluck.network.identity import fingerprint
    from potluck.tracking.terminal import say

    folder = Home(home)
    membership = folder.membership
    say(f"{membership.name} ({membership.role}) at {membership.address.url}")
    say(fingerprint(folder.key.public))


@site.command("start")
def start_site(
    device: Device = "auto",
    threads: Threads = None,
    url: Annotated[str | None, Option(help="The coordinator's new address, if it moved.")] = None,
    ca: CompanyCa = None,
    home: HomePath = None,
    tethered: Tethered = False,
) -> None:
    """Work for approved runs until stopped. It goes on where it left off."""
    if tethered:
        end_with_input()
    from potluck.network.home import Home
    from potluck.network.site.process import SiteProcess

    folder = Home(home)
    if url or ca:
        folder.redirect(url, ca)
    SiteProcess(folder, device, threads).run()


@site.command()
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
    """Register or update a dataset, a base model, or an outside address."""
    from potluck.network.recipes import parse_models, parse_outside
    from potluck.tracking.terminal import say

    owner = _owner(home)
    datasets = _datasets(owner.home, data, validation, test, columns, reading, description)
    added = datasets, parse_models(models or []), parse_outside(outside or [])
    if not any(added):
        raise InputError("Give something to add: --data, --test, --model or --outside.")
    owner.add(*added)
    say(f"Registered: {', '.join(name for things in added for name in things)}")


@site.command()
def remove(
    name: Annotated[str, Argument(help="A dataset, a base model, or an outside address or file.")],
    home: HomePath = None,
) -> None:
    """Unregister something. No file is deleted. All rights to a dataset end, also to its models."""
    from potluck.tracking.terminal import say

    _owner(home).remove(name)
    say(f"Removed: {name}")


@site.command()
def allow(
    member: Annotated[str, Argument(help="A member's name, or '*' for every member.")],
    to: Annotated[
        str, Option(metavar="RIGHTS", help='Of train, download, metrics and logs; or "nothing".')
    ] = USUAL_RIGHTS,
    dataset: Annotated[str | None, Option(metavar="NAME", help="If there are several.")] = None,
    standing: Annotated[
        bool, Option("--standing", help="Approve their runs in advance, unless they bring code.")
    ] = False,
    key: Annotated[
        str | None, Option(metavar="FINGERPRINT", help="Pin their key, as they told it to you.")
    ] = None,
    home: HomePath = None,
) -> None:
    """Set a member's rights to a dataset. This replaces those that they had."""
    from potluck.tracking.terminal import say

    rights = [] if to == "nothing" else [right.strip() for right in to.split(",")]
    registered = _owner(home).allow(member, dataset, rights, standing, key)
    for right, names in [*registered.public.permissions, ("standing", registered.standing)]:
        say(f"{registered.public.name}, {right}: {', '.join(names) or 'nobody else'}")


@site.command()
def pending(home: HomePath = None) -> None:
    """Show the runs that wait for you: what would run, and what would leave the site."""
    from potluck.network.site.explanation import explain
    from potluck.network.site.policy import read_policy
    from potluck.tracking.terminal import notify, say

    owner = _owner(home)
    requests, policy = owner.pending(), read_policy(owner.home)
    for request in requests:
        say(f"Run {request.id}", "bold underline")
        if bundle := request.signed.bundle:
            bundle.unpack(request.folder / "to-read")
        for heading, lines in explain(request, policy).items():
            say(heading, "bold")
            for line in lines:
                say(f"  {line}".replace("\n", " "))
        if obstacle := request.obstacle(policy):
            say(f"First: {obstacle}", "yellow")
        code = f" --code {bundle.digest}" if bundle else ""
        say(f"potluck site approve {request.id}{code}\npotluck site decline {request.id}\n")
    if not requests:
        notify("No run is waiting for you.")


@site.command()
def approve(run: Run, code: Code = None, home: HomePath = None) -> None:
    """Let a run use your data."""
    from potluck.tracking.terminal import notify

    owner = _owner(home)
    print(f"Run {owner.approve(run, code).id} is approved.")
    if not owner.is_running:
        notify("The site is not running. Start it: potluck site start")


@site.command()
def decline(run: Run, home: HomePath = None) -> None:
    """Refuse a run, or withdraw from one that you approved."""
    print(f"Run {_owner(home).decline(run).id} is declined.")


@site.command()
def export(run: Run, folder: NewFolder, merge: Merge = False, home: HomePath = None) -> None:
    """Copy this site's own model of a personalised run, with all that is needed to use it."""
    from potluck.tracking.terminal import notify, say

    notify(f"This is the site's model after round {_owner(home).export(run, folder, merge)}.")
    say(folder)


@site.command()
def sent(as_json: AsJson = False, home: HomePath = None) -> None:
    """List all that has left the site."""
    from potluck.network.site.ledger import read_sent
    from potluck.tracking.terminal import say

    entries = read_sent(_owner(home).home)
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    for entry in entries:
        time, what = entry.pop("time"), entry.pop("what")
        say(" ".join([time, what, *(f"{key}={_brief(value)}" for key, value in entry.items())]))


def _brief(value: object, limit: int = 120) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= limit else f"{text[:limit]}..."


def _owner(home: Path | None) -> "Owner":
    from potluck.network.home import Home
    from potluck.network.site.owner import Owner

    return Owner(Home(home))


def _datasets(
    home: "Home",
    data: list[str] | None,
    validation: list[str] | None,
    test: list[str] | None,
    columns: str | None,
    assignments: list[str] | None,
    description: Path | None,
) -> dict[str, "Registered"]:
    if not (data or validation or test or columns or assignments or description):
        return {}
    from potluck.engine.recipes.reading import parse_reading
    from potluck.network.site.owner import read_datasets

    reading = parse_reading(assignments or [])
    if columns:
        reading["columns"] = [name.strip() for name in columns.split(",")]
    return read_datasets(
        home,
        {"train": data or [], "validation": validation or [], "test": test or []},
        reading,
        description,
    )
