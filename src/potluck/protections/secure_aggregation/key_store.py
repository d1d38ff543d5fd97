"""The key store: a site's identity in secure sums, and its secrets between their exchanges."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Protocol

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from potluck.core import messages
from potluck.core.errors import RunError, abbreviate
from potluck.core.messages import Message
from potluck.protections.secure_aggregation import MIN_SITES
from potluck.protections.secure_aggregation.protocol import SigningIdentity


class KeyStore(SigningIdentity, Protocol):
    """A signing identity that also stores secret messages, each under a handle."""

    def fewest(self) -> int:
        """Return the fewest sites in a sum that the site's owner accepts."""

    def bind_update(self, label: str, update: Message) -> None:
        """Record the site's update for a training call, or raise if it has masked another one.

        A coordinator that is restored from a backup repeats rounds. Repeating a sum reveals nothing
        new only if every site adds the same update as before.
        """

    def keep(self, round: int, secret: Message, handle: Message = None) -> Message:
        """Store a secret, in place of the one under the given handle, and return its handle.

        The coordinator gets the handle, and sends it back in the next exchange.
        """

    def fetch(self, handle: Message) -> Message:
        """Return the secret that is stored under a handle."""


def require_same_sites(before: Sequence[str], now: Sequence[str]) -> None:
    """Raise a RunError if a sum is asked for again with other sites."""
    if list(before) != list(now):
        raise RunError(
            f"This sum may have been unmasked for {abbreviate(before)}. Unmasking it for "
            f"{abbreviate(now)} as well would give away the difference."
        )


class SimulatedKeyStore(KeyStore):
    """The key store of any number of simulated sites.

    The next exchange may reach another worker, so a handle is the secret itself. Signing keys
    derive from the sites' names: a simulation hides nothing from its user.
    """

    def __init__(self) -> None:
        self._round = 0
        self._bound: dict[tuple[str, str], Sequence[str]] = {}
        """What `bind` was given in the current round.

        Earlier rounds need not be remembered, because simulated sites never leave.
        """

    def sign(self, site: str, text: str) -> str:
        return _signing_key(site).sign(text.encode()).hex()

    def verify(self, signed: Iterable[tuple[str, str, str]]) -> None:
        for site, text, signature in signed:
            try:
                _signing_key(site).public_key().verify(bytes.fromhex(signature), text.encode())
            except (InvalidSignature, ValueError):
                raise RunError(f"A signature of site {site!r} is wrong.") from None

    def bind(self, site: str, subject: str, sites: Sequence[str]) -> None:
        require_same_sites(self._bound.setdefault((site, subject), sites), sites)

    def bind_update(self, label: str, update: Message) -> None:
        """Record nothing, because a simulation hides nothing from its user."""

    def fewest(self) -> int:
        return MIN_SITES

    def keep(self, round: int, secret: Message, handle: Message = None) -> Message:
        if round != self._round:
            self._round, self._bound = round, {}
        return secret

    def fetch(self, handle: Message) -> Message:
        return messages.plain(handle)


@lru_cache(maxsize=1024)
def _signing_key(site: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hashlib.sha256(site.encode()).digest())
