"""Moves the key that a site has pinned for a member, when that member has replaced it."""

import logging
from urllib.parse import quote

from potluck.network.connection import Connection, RequestRefused
from potluck.network.home import MemberHome
from potluck.network.key_changes import KeyChange, latest_fingerprint
from potluck.network.site.policy import edit_policy, read_policy

log = logging.getLogger(__name__)


def follow_key_changes(home: MemberHome, connection: Connection, member: str, seen: str) -> None:
    """Pin a member's latest key, if the pinned key has signed that replacement.

    `seen` is the fingerprint of a key that has just signed something in the member's name. The
    coordinator is asked only if another key is pinned. It cannot forge a replacement.
    """
    pin = read_policy(home).pins.get(member)
    if pin is None or pin.fingerprint == seen:
        return
    try:
        changes = connection.ask("GET", f"/members/{quote(member)}/key-changes", list[KeyChange])
    except RequestRefused:  # a coordinator of the first release has no such route
        return
    latest = latest_fingerprint(pin.fingerprint, member, changes, connection.address.identity)
    if latest != pin.fingerprint:
        with edit_policy(home) as policy:
            if policy.pins.get(member) == pin:
                policy.pins[member].fingerprint = latest
        log.info("%s has replaced its key. The new key, %s, is now pinned.", member, latest)
