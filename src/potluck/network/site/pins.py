"""The keys that a site's owner vouches for, and what the coordinator says of them."""

from contextlib import suppress

from potluck.network.connection import Unreachable
from potluck.network.identity import fingerprint
from potluck.network.protocol import Member
from potluck.network.site.owner import Owner
from potluck.network.site.policy import read_policy


def describe_pins(owner: Owner) -> list[str]:
    """A line for each other member, and then one for the rule."""
    policy, theirs = read_policy(owner.home), {}
    with suppress(Unreachable):
        members = owner.desk.connection.ask("GET", "/members", list[Member])
        theirs = {member.name: fingerprint(member.key) for member in members if not member.revoked}
    lines = []
    for name in sorted((policy.pins.keys() | theirs.keys()) - {owner.home.name}):
        if pin := policy.pins.get(name):
            line = f"{pin.fingerprint}  " + ("pinned by you" if pin.confirmed else "as first seen")
            differs = theirs.get(name, pin.fingerprint) != pin.fingerprint
            lines.append(f"{name}  {line}" + ", but the coordinator has another key" * differs)
        else:
            lines.append(f"{name}  {theirs[name]}  not pinned: this is the coordinator's word")
    takes = "only keys that you pinned" if policy.pinned_only else "a site's key as first seen"
    return [*lines, f"Secure sums take {takes}."]
