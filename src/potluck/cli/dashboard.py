"""`potluck dashboard`."""

from potluck.cli.options import HomePath, StorePath


def dashboard(home: HomePath = None, store: StorePath = None) -> None:
    """Print a link that signs one browser in to the coordinator's dashboard, as you."""
    from potluck.core.errors import InputError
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
