"""The keys that a site's owner vouches for, and what the coordinator says of them."""

from contextlib import suppress

from potluck.core.errors import InputError, suggest
from potluck.network.connection import Unreachable
from potluck.network.identity import fingerprint
from potluck.network.protocol import Member
from potluck.network.site.owner import Owner
from potluck.network.site.policy import changing_policy, read_policy


def unpin(owner: Owner, member: str) -> None:
    with changing_policy(owner.home) as policy:
        if policy.pins.pop(member, None) is None:
            raise InputError(f"No key is pinned for {member!r}. {suggest(member, policy.pins)}")
    owner.tell_coordinator()


def take_only_pinned(owner: Owner, only: bool) -> None:
    with changing_policy(owner.home) as policy:
        policy.pinned_only = only
    owner.tell_coordinator()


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
