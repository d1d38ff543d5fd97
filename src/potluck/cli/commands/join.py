"""The commands that every member of a real federation has: `join`, `whoami` and `dashboard`."""

import logging
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from potluck.cli.commands import site
from potluck.cli.commands.site_allow import DEFAULT_RIGHTS
from potluck.cli.options import (
    AsJson,
    Columns,
    DeviceOption,
    HomePath,
    ReadOverrides,
    StorePath,
    home_flag,
)
from potluck.cli.output import print_json
from potluck.cli.service import LogFormat, LogFormatOption, stopping_on_sigterm
from potluck.core.errors import InputError

if TYPE_CHECKING:
    from potluck.network.home import MemberHome
    from potluck.network.identity import Invitation
    from potluck.network.site.policy import RegisteredDataset

log = logging.getLogger(__name__)

_NEXT_STEPS = {
    "owner": "potluck site add --data NAME=PATH{home}, and then potluck site start{home}",
    "submitter": "potluck datasets{home}, and then potluck submit RECIPE{home}",
    "administrator": "potluck invite NAME{home}",
}


def join(
    invitation: Annotated[
        str,
        Argument(
            metavar="INVITATION",
            help='The text that `potluck invite` printed, or "-" to read it from standard input. '
            "It can also be given in POTLUCK_SITE_INVITATION.",
        ),
    ],
    data: site.TrainData = None,
    test: site.TestData = None,
    validation: site.ValidationData = None,
    columns: Columns = None,
    reading: ReadOverrides = None,
    keep: site.KeepColumns = None,
    drop: site.DropColumns = None,
    not_ids: site.NotIds = None,
    description: site.Description = None,
    allow: Annotated[
        list[str] | None,
        Option(
            metavar="MEMBER",
            help="Let this member train on your data, download the models and see the metrics. "
            "Repeatable.",
        ),
    ] = None,
    start: Annotated[
        bool, Option(help="Whether to start the site after joining, if you gave data.")
    ] = True,
    once: Annotated[
        bool,
        Option(
            "--once",
            help="Join and register the data only the first time. From then on, only start the "
            "site. This suits a container, which repeats one command.",
        ),
    ] = False,
    device: DeviceOption = "auto",
    threads: site.Threads = None,
    url: site.MovedUrl = None,
    ca: site.CompanyCa = None,
    log_format: LogFormatOption = LogFormat.TEXT,
    home: HomePath = None,
) -> None:
    """Join a federation, using an invitation.

    The command makes your private key, which never leaves this machine. If you give data, it also
    registers the data and starts your site.

    Each option but --home can also be set in the environment, as in POTLUCK_SITE_NOT_IDS.
    """
    # Without --once, a script must not take a join that was cut short for a success.
    with stopping_on_sigterm() if once else nullcontext():
        from potluck.network.home import MemberHome

        member = MemberHome(home)
        if once and member.joined and (member.path / "policy.json").exists():
            log.info("%s has already joined, so its data and rights stay as they are.", member.name)
        else:
            parsed = _read_invitation(invitation, url)
            # The data is read first, so that a wrong path does not use the invitation up.
            changes = site.column_changes(keep=keep, drop=drop, not_ids=not_ids)
            datasets = site.read_dataset_options(
                member, data, validation, test, columns, reading, description, changes
            )
            if allow and not datasets:
                raise InputError("--allow needs data to allow: give --data NAME=PATH.")
            _enrol(member, parsed, ca)
            if datasets:
                _register(home, datasets, allow or [])
            else:
                role = member.membership.role
                log.info("Next: %s", _NEXT_STEPS[role].format(home=home_flag(home)))
                if not (once and role == "owner"):
                    return
    if start:
        site.start(device=device, threads=threads, url=url, ca=ca, home=home)
    else:
        log.info("Next: potluck site start%s", home_flag(home))


def _read_invitation(text: str, url: str | None) -> "Invitation":
    """Parse the invitation that `join` was given. `url` replaces the address in it."""
    from potluck.network.identity import Invitation, check_url

    parsed = Invitation.parse(sys.stdin.read() if text == "-" else text)
    return replace(parsed, address=replace(parsed.address, url=check_url(url))) if url else parsed


def _enrol(member: "MemberHome", invitation: "Invitation", ca: Path | None) -> None:
    from potluck.network.identity import key_fingerprint

    member.join(invitation, ca)
    role, key = member.membership.role, key_fingerprint(member.key.public)
    log.info("Joined as %s (%s), with the key %s.", member.name, role, key)


def _register(
    home: Path | None, datasets: "dict[str, RegisteredDataset]", allowed: list[str]
) -> None:
    """Register a new site's datasets, and give the `allowed` members the usual rights to them."""
    owner = site.open_owner(home)
    owner.add(datasets, {}, {})
    for name in datasets:
        for member in allowed:
            owner.allow(member, name, DEFAULT_RIGHTS.split(","), standing=False, key=None)
    if not allowed:
        how = f"potluck site allow MEMBER{home_flag(home)}"
        log.info("Nobody else may use the data until you say so: %s", how)


def whoami(as_json: AsJson = False, home: HomePath = None) -> None:
    """Show your name, your role and your key's fingerprint.

    A data owner can use the fingerprint to verify your key, with `potluck site pin`.
    """
    from potluck.network.home import MemberHome
    from potluck.network.identity import key_fingerprint
    from potluck.tracking.terminal import print_result

    member = MemberHome(home)
    me, key = member.membership, key_fingerprint(member.key.public)
    if as_json:
        print_json({"name": me.name, "role": me.role, "url": me.address.url, "fingerprint": key})
    else:
        print_result(f"{me.name} ({me.role}) at {me.address.url}")
        print_result(key)


def dashboard(home: HomePath = None, store: StorePath = None) -> None:
    """Print a link that signs you in to the web dashboard.

    The link works once, in one browser. Give --store on the coordinator's machine, or --home on a
    member's.
    """
    from potluck.network.coordinator.store import DATABASE_FILE, CoordinatorStore, store_path
    from potluck.network.coordinator.store.sessions import LINK_MINUTES, OPERATOR_KEY
    from potluck.network.home import MemberHome
    from potluck.network.protocol import Link
    from potluck.tracking.terminal import print_notice

    if store and home:
        raise InputError("Give --store on the coordinator's machine, or --home elsewhere.")
    member = MemberHome(home)
    has_no_membership = not (store or home or member.joined)
    if store or (has_no_membership and (store_path(None) / DATABASE_FILE).exists()):
        coordinator = CoordinatorStore(store_path(store))
        name, url = "the coordinator's operator", coordinator.address.url
        link = coordinator.link(OPERATOR_KEY)
    else:
        name, url = member.name, member.membership.address.url
        link = member.connect().ask("POST", "/links", Link)
    print(f"{url}/sign-in#{link.secret}", flush=True)  # browsers never send what follows a #
    print_notice(
        f"It signs in as {name}, once, within {LINK_MINUTES} minutes. Keep it to yourself."
    )
    if link.certificate:
        print_notice(
            "The coordinator made its own certificate, so your browser will warn of it. "
            f"Go on only if its SHA-256 fingerprint is {link.certificate}"
        )
