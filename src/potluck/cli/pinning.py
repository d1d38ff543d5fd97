"""The commands by which a data owner says whose keys are whose."""

from typing import Annotated

from typer import Argument, Option

from potluck.cli.options import HomePath

Member = Annotated[str, Argument(help="Another site, or a submitter.")]


def pin(
    member: Member,
    fingerprint: Annotated[str, Argument(help="From their `potluck whoami`, as they told you.")],
    home: HomePath = None,
) -> None:
    """Accept only this key for a member, in runs that they submit and in secure sums."""
    from potluck.network.home import Home
    from potluck.network.site.owner import Owner

    print(f"The key of {member} is pinned: {Owner(Home(home)).pin(member, fingerprint)}")


def unpin(member: Member, home: HomePath = None) -> None:
    """Forget a member's key."""
    from potluck.network.home import Home
    from potluck.network.site.owner import Owner

    Owner(Home(home)).unpin(member)
    print(f"The key of {member} is no longer pinned.")


def pins(
    require: Annotated[
        bool | None,
        Option("--require/--no-require", help="Join secure sums only with sites that you pinned."),
    ] = None,
    home: HomePath = None,
) -> None:
    """List the other members' keys, and which of them you have pinned."""
    from potluck.network.home import Home
    from potluck.network.site.owner import Owner
    from potluck.network.site.pins import describe_pins
    from potluck.tracking.terminal import say

    owner = Owner(Home(home))
    if require is not None:
        owner.require_pins(require)
    for line in describe_pins(owner):
        say(line)
