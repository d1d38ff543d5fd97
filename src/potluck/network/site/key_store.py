"""A real site's key store for secure sums.

It signs with the site's key, and checks other sites' keys against those that the site has pinned
(saved as trusted). It also keeps each round's secrets, and records which sums the site has helped
to unmask.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from potluck.core import disk, messages
from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.network.identity import is_valid_signature, key_fingerprint, make_private_folder
from potluck.network.site.approval import RunRequest
from potluck.network.site.pins import follow_key_changes
from potluck.network.site.policy import PinnedKey, SitePolicy, edit_policy, read_policy
from potluck.protections.secure_aggregation.journal import message_digest
from potluck.protections.secure_aggregation.key_store import KeyStore, require_same_sites
from potluck.protections.secure_aggregation.protocol import VALUES, masking_subject

_PURPOSE = "secure sum"
_OTHER_UPDATE = (
    "It has put an update for this round into a secure sum before, and would now send another. The "
    "difference between the two sums could give its update away. Submit a new run."
)


class SiteKeyStore(KeyStore):
    """A site's key store for one run.

    Everything is written to disk before it is used, so a site that restarts can continue.
    """

    def __init__(self, request: RunRequest) -> None:
        self._request = request
        self._home = request.home
        self._secrets_folder = request.folder / "secrets"
        self._unmasked_log = request.folder / "unmasked.jsonl"
        self._bound = _read_unmasked_log(self._unmasked_log)

    def sign(self, site: str, text: str) -> str:
        key = self._home.key
        return f"{key.public}.{key.sign(_PURPOSE, f'{self._request.id} {text}')}"

    def verify(self, signed: Iterable[tuple[str, str, str]]) -> None:
        policy = read_policy(self._home)
        for site, text, signature in signed:
            key, _, proof = signature.partition(".")
            if not self._request.signed.order.asks(site):
                raise RunError(
                    f"The coordinator brought in {site!r:.80}, which the run does not ask."
                )
            if not is_valid_signature(key, proof, _PURPOSE, f"{self._request.id} {text}"):
                raise RunError(f"A signature of site {site!r} is wrong.")
            offered = key_fingerprint(key)
            if offered == self._expected_fingerprint(policy, site, offered):
                continue
            follow_key_changes(self._home, self._request.connection, site, offered)
            policy = read_policy(self._home)
            if offered != self._expected_fingerprint(policy, site, offered):
                raise RunError(
                    f"Site {site!r} signs with another key than the one pinned at "
                    f"{self._home.name}. If it has a new one, pin that there: "
                    f"potluck site pin {site} FINGERPRINT"
                )

    def _expected_fingerprint(self, policy: SitePolicy, site: str, offered: str) -> str:
        """Return the fingerprint that a site's key must have.

        `offered` is the fingerprint of the key that the site has just signed with. If no key is
        pinned for the site yet, that key is pinned and is required from then on.
        """
        if site == self._home.name:
            return key_fingerprint(self._home.key.public)
        if policy.pinned_only and policy.unconfirmed([site]):
            raise RunError(f"Its owner takes only pinned keys, and has none for {site!r}.")
        if (pin := policy.pins.get(site)) is None:
            with edit_policy(self._home) as latest:
                pin = latest.pins.setdefault(site, PinnedKey(fingerprint=offered, confirmed=False))
        return pin.fingerprint

    def bind(self, site: str, subject: str, sites: Sequence[str]) -> None:
        if subject not in self._bound:
            disk.append_entry(self._unmasked_log, [subject, sites])
            disk.sync(self._unmasked_log.parent)
            self._bound[subject] = sites
        require_same_sites(self._bound[subject], sites)

    def bind_update(self, label: str, update: Message) -> None:
        subject, digest = f"{label} update", [message_digest(update)]
        if self._bound.get(subject) != digest:
            self.require_first_sum(label)
            disk.append_entry(self._unmasked_log, [subject, digest])
            self._bound[subject] = digest

    def require_first_sum(self, label: str) -> None:
        """Raise if the site has already masked an update for the call with this label."""
        if masking_subject(label, VALUES) in self._bound:
            raise RunError(_OTHER_UPDATE)

    def fewest(self) -> int:
        return read_policy(self._home).datasets[self._request.dataset].demands.min_cohort

    def keep(self, round: int, secret: Message, handle: Message = None) -> Message:
        if handle is None:
            make_private_folder(self._secrets_folder)
            for old in self._secrets_folder.iterdir():
                if not old.name.startswith(f"{round}-"):
                    old.unlink()
            handle = f"{round}-{secrets.token_hex(16)}"
        with disk.replacing(self._path(handle)) as draft:
            messages.save(secret, draft)
        return handle

    def fetch(self, handle: Message) -> Message:
        try:
            return messages.load(self._path(handle))
        except (FileNotFoundError, messages.DamagedMessage):
            raise RunError("It no longer has its secrets for this secure sum.") from None

    def _path(self, handle: Message) -> Path:
        if not (isinstance(handle, str) and re.fullmatch("[0-9]{1,12}-[0-9a-f]{32}", handle)):
            raise RunError("The coordinator sent a ticket that this site did not give out.")
        return self._secrets_folder / handle


def _read_unmasked_log(path: Path) -> dict[str, Sequence[str]]:
    """Return, for each sum that this site has helped to unmask, the sites that it covered.

    The log also has the digest of the site's update in each training call. The last one counts.
    """
    # An entry that a crash cut short is skipped, because the site never acted on it.
    return dict(filter(None, disk.read_entries(path)))
