"""The signed statement with which a member replaces its key."""

import json
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field

from potluck.network.identity import SigningKey, is_valid_signature, key_fingerprint
from potluck.network.protocol import Name, ShortText, WireModel

PublicKey = Annotated[str, Field(pattern="^[A-Za-z0-9_-]{43}$")]
_PURPOSE = "key change"


class KeyChange(WireModel):
    """A member's statement that a new key takes the place of its old one.

    Both keys sign it. So the coordinator cannot make one up, and nobody can claim another's key.
    """

    name: Name
    old: PublicKey
    new: PublicKey
    old_signature: ShortText
    new_signature: ShortText

    @classmethod
    def sign(cls, coordinator: str, name: str, old: SigningKey, new: SigningKey) -> Self:
        """Make the statement for the federation whose coordinator has this identity."""
        text = json.dumps([coordinator, name, old.public, new.public])
        return cls(
            name=name,
            old=old.public,
            new=new.public,
            old_signature=old.sign(_PURPOSE, text),
            new_signature=new.sign(_PURPOSE, text),
        )

    def is_signed_for(self, coordinator: str) -> bool:
        """Return whether both keys signed the statement, for the coordinator with this identity."""
        text = json.dumps([coordinator, self.name, self.old, self.new])
        signed = (self.old, self.old_signature), (self.new, self.new_signature)
        return all(is_valid_signature(key, signature, _PURPOSE, text) for key, signature in signed)


def latest_fingerprint(
    fingerprint: str, name: str, changes: Iterable[KeyChange], coordinator: str
) -> str:
    """Return the fingerprint of the key that has replaced a member's key, perhaps in many steps.

    `changes` are in the order in which they were made. Only those count that the key before them
    has signed. If there are none, the result is the given `fingerprint`.
    """
    for change in changes:
        is_next = change.name == name and key_fingerprint(change.old) == fingerprint
        if is_next and change.is_signed_for(coordinator):
            fingerprint = key_fingerprint(change.new)
    return fingerprint
