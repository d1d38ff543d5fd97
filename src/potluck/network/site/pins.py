"""The keys that a site's owner vouches for, and what the coordinator says of them."""

from contextlib import suppress
from typing import Any

from potluck.network.connection import Unreachable
from potluck.network.identity import fingerprint
from potluck.network.protocol import Member
from potluck.network.site.owner import Owner
from potluck.network.site.policy import read_policy


def list_pins(owner: Owner) -> dict[str, Any]:
    """Each other member's key. An "unpinned" one is only the coordinator's word."""
    policy, theirs = read_policy(owner.home), {}
    with suppress(Unreachable):
        joined = owner.desk.connection.ask("GET", "/members", list[Member])
        theirs = {member.name: fingerprint(member.key) for member in joined if not member.revoked}
    members = {}
    for name in sorted((policy.pins.keys() | theirs.keys()) - {owner.home.name}):
        if pin := policy.pins.get(name):
            key, state = pin.fingerprint, "pinned" if pin.confirmed else "first-seen"
        else:
            key, state = theirs[name], "unpinned"
        differs = theirs.get(name, key) != key
        members[name] = {"fingerprint": key, "state": state, "differs": differs}
    return {"require": policy.pinned_only, "members": members}
