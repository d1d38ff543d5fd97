"""What every member of a real federation does, whatever their role."""

import sys
from typing import Annotated

from typer import Argument, Option

from potluck.cli.commands import owning
from potluck.cli.commands.consenting import USUAL_RIGHTS
from potluck.cli.commands.options import AsJson, Columns, HomePath, Reading, StorePath, home_option
from potluck.cli.output import print_json
from potluck.core.errors import InputError

_NEXT_STEPS = {
    "owner": "potluck site add --data NAME=PATH{home}, and then potluck site start{home}",
    "submitter": "potluck datasets{home}, and then potluck submit RECIPE{home}",
    "administrator": "potluck invite NAME{home}",
}


def join(
    invitation: Annotated[
        str, Argument(metavar="INVITATION", help='From `potluck invite`; "-" reads standard input.')
    ],
    data: owning.Data = None,
    test: owning.Test = None,
    validation: owning.Validation = None,
    columns: Columns = None,
    reading: Reading = None,
    description: owning.Description = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="MEMBER", help="Who may train, download and see metrics. Repeatable."),
    ] = None,
    start: Annotated[bool, Option(help="Go on to work, if there is data.")] = True,
    ca: owning.CompanyCa = None,
    home: HomePath = None,
) -> None:
    """Accept an invitation. With data, also start working as a site.

    Your key is made here, and never leaves this machine.
    """
    from potluck.network.home import Home
    from potluck.network.identity import Invitation, fingerprint
    from potluck.tracking.terminal import notify

    parsed = Invitation.parse(sys.stdin.read() if invitation == "-" else invitation)
    folder = Home(home)
    # The data is read first, so that a wrong path does not use the invitation up.
    datasets = owning.datasets_given(folder, data, validation, test, columns, reading, description)
    if allow and not datasets:
        raise InputError("--allow needs data to allow: give --data NAME=PATH.")
    folder.join(parsed, ca)
    role, key = folder.membership.role, fingerprint(folder.key.public)
    notify(f"Joined as {folder.name} ({role}), with the key {key}.")
    if not datasets:
        notify(f"Next: {_NEXT_STEPS[role].format(home=home_option(home))}")
        return
    owner = owning.open_owner(home)
    owner.add(datasets, {}, {})
    for name in datasets:
        for member in allow or []:
            owner.allow(member, name, USUAL_RIGHTS.split(","), standing=False, key=None)
    if not allow:
        how = f"potluck site allow MEMBER{home_option(home)}"
        notify(f"Nobody else may use the data until you say so: {how}")
    if start:
        owning.start(home=home)
    else:
        notify(f"Next: potluck site start{home_option(home)}")


def whoami(as_json: AsJson = False, home: HomePath = None) -> None:
    """Show your name, and your key's fingerprint for owners to pin."""
    from potluck.network.home import Home
    from potluck.network.identity import fingerprint
    from potluck.tracking.terminal import say

    folder = Home(home)
    me, key = folder.membership, fingerprint(folder.key.public)
    if as_json:
        print_json({"name": me.name, "role": me.role, "url": me.address.url, "fingerprint": key})
    else:
        say(f"{me.name} ({me.role}) at {me.address.url}")
        say(key)


def dashboard(home: HomePath = None, store: StorePath = None) -> None:
    """Print a link that signs one browser in to the dashboard, as you.

    Give --store on the coordinator's machine, or --home elsewhere.
    """
    from potluck.network.coordinator.passes import LINK_MINUTES, OPERATOR_KEY
    from potluck.network.coordinator.store import DATABASE, Store, store_path
    from potluck.network.home import Home
    from potluck.network.protocol import Link
    from potluck.tracking.terminal import notify

    if store and home:
        raise InputError("Give --store on the coordinator's machine, or --home elsewhere.")
    member = Home(home)
    if store or (not home and not member.joined and (store_path(None) / DATABASE).exists()):
        own = Store(store_path(store))
        name, url, link = "the coordinator's operator", own.address.url, own.link(OPERATOR_KEY)
    else:
        name, url = member.name, member.membership.address.url
        link = member.connect().ask("POST", "/links", Link)
    print(f"{url}/sign-in#{link.secret}", flush=True)  # browsers send no server what follows a #
    notify(f"It signs in as {name}, once, within {LINK_MINUTES} minutes. Keep it to yourself.")
    if link.certificate:
        notify(
            "The coordinator made its own certificate, so your browser will warn of it. "
            f"Go on only if its SHA-256 fingerprint is {link.certificate}"
        )
