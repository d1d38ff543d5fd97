"""One secure sum of vectors (Bonawitz et al. 2017, eprint.iacr.org/2017/281), with signatures.

Each site adds two kinds of mask to its vector: one for each other site, which cancels in the sum,
and one of its own. It deals out Shamir shares of the seeds of both. For a site whose vector came,
the others give up the seed of its own mask; for one that dropped out, the seed of its pairs' masks;
and never both. A majority of the sites is enough for that.

The phases are `advertise`, `share`, `mask`, `confirm` and `unmask`. One addition to the paper: each
site adds a 1 to a counter in its vector, so a mask that was not taken off shows.
"""

import hashlib
import json
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from potluck.aggregation.secure.vectors import Vector, add_mask
from potluck.core.errors import RunError, abbreviate
from potluck.core.messages import Message

FEWEST = 2
"""A sum of fewer inputs hides nothing."""
SEED_BYTES = 16
_NONCE_BYTES = 12
_COUNTER = "counter"


class Identity(Protocol):
    """A site's lasting part: its signing key, whom it trusts, and what it has promised."""

    def sign(self, site: str, text: str) -> str: ...

    def verify(self, site: str, text: str, signature: str) -> None:
        """Raise a RunError unless that site signed the text."""

    def bind(self, site: str, subject: str, sites: Sequence[str]) -> None:
        """Remember for good whose sum this is. Raise a RunError if it has been another set's."""


class Advert(TypedDict):
    channel: str
    """The public key with which shares are encrypted."""
    pairs: str
    """The public key from which the masks of pairs derive."""
    signature: str


def threshold(sites: int) -> int:
    """How many of the sites that advertised must stay to the end."""
    return max(FEWEST, sites // 2 + 1)


def with_counter(vector: Vector) -> Vector:
    return vector | {_COUNTER: torch.ones(1, dtype=torch.int64)}


class Member:
    """A site's half of one sum. All that it knows is in `memory`, which is JSON, and secret."""

    def __init__(self, site: str, identity: Identity, memory: dict[str, Any]) -> None:
        self._site = site
        self._identity = identity
        self.memory = memory

    def advertise(self, label: str, subject: str, fewest: int) -> Advert:
        """`label` names this sum, and `subject` all sums that must have the same sites."""
        seeds = {name: secrets.token_hex(SEED_BYTES) for name in ("channel", "pairs", "own")}
        channel, pairs = (_public(seeds[name]) for name in ("channel", "pairs"))
        signature = self._identity.sign(self._site, _text(label, self._site, channel, pairs))
        advert = Advert(channel=channel, pairs=pairs, signature=signature)
        self.memory |= {"label": label, "subject": subject, "fewest": fewest}
        self.memory |= {"seeds": seeds, "advert": advert}
        return advert

    def share(self, adverts: Mapping[str, Advert]) -> dict[str, str]:
        """A box for each site, this one included, that holds its shares of both seeds."""
        memory, seeds = self.memory, self.memory["seeds"]
        if adverts.get(self._site) != memory["advert"]:
            raise RunError("The coordinator did not pass on this site's own masking keys.")
        for site, advert in adverts.items():
            if site != self._site:
                text = _text(memory["label"], site, advert["channel"], advert["pairs"])
                self._identity.verify(site, text, advert["signature"])
        self._settle("adverts", dict(sorted(adverts.items())))
        self._require_enough(adverts)
        memory["roster"] = _digest(memory["adverts"])
        ours = _private(seeds["channel"])
        memory["channels"] = {
            site: _agree(ours, advert["channel"], memory["roster"]).hex()
            for site, advert in adverts.items()
        }
        own, pairs = (_split(seeds[name], len(adverts)) for name in ("own", "pairs"))
        return {
            site: self._seal(site, first + second)
            for site, first, second in zip(sorted(adverts), own, pairs, strict=True)
        }

    def mask(self, boxes: Mapping[str, str], vector: Vector, terms: Message) -> Vector:
        """Mask a vector in place. Masks only cancel between sites that had the same `terms`."""
        memory = self.memory
        self._require_among(boxes, memory["adverts"])
        self._settle("shares", {site: self._open(site, box) for site, box in boxes.items()})
        self._settle("terms", _digest(terms))
        vector = with_counter(vector)
        add_mask(vector, _own_key(memory["seeds"]["own"]), 1)
        others = {site: memory["adverts"][site] for site in boxes if site != self._site}
        _add_pair_masks(vector, self._site, memory["seeds"]["pairs"], others, memory["terms"])
        return vector

    def confirm(self, survivors: Sequence[str]) -> str:
        """Sign the list of the sites whose vectors are in the sum."""
        self._require_among(set(survivors), self.memory["shares"])
        self._settle("survivors", sorted(set(survivors)))
        self._identity.bind(self._site, self.memory["subject"], self.memory["survivors"])
        return self._identity.sign(self._site, self._confirmation())

    def unmask(self, signatures: Mapping[str, str]) -> dict[str, str]:
        """Once a majority has signed the same list: a share of one seed of each site."""
        memory, survivors = self.memory, set(self.memory["survivors"])
        if len(signatures.keys() & survivors) < threshold(len(memory["adverts"])):
            raise RunError("Too few sites confirmed whose vectors are in the secure sum.")
        for site, signature in signatures.items():
            self._identity.verify(site, self._confirmation(), signature)
        return {
            site: own if site in survivors else pairs
            for site, (own, pairs) in memory["shares"].items()
        }

    def _confirmation(self) -> str:
        return _text(self.memory["roster"], self.memory["terms"], self.memory["survivors"])

    def _settle(self, name: str, value: Any) -> None:
        """A phase may be repeated, as after a lost reply, but never on other terms."""
        if self.memory.setdefault(name, value) != value:
            raise RunError(f"The coordinator changed the {name} of a secure sum under way.")

    def _require_among(self, sites: Collection[str], earlier: Collection[str]) -> None:
        if self._site not in sites or any(site not in earlier for site in sites):
            raise RunError("The coordinator's list of sites does not fit the phase before.")
        self._require_enough(sites)

    def _require_enough(self, sites: Collection[str]) -> None:
        fewest = max(self.memory["fewest"], threshold(len(self.memory["adverts"])))
        if len(sites) < fewest:
            raise RunError(f"It joins no secure sum of {len(sites)} sites: it needs {fewest}.")

    def _seal(self, site: str, shares: bytes) -> str:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        cipher = AESGCM(bytes.fromhex(self.memory["channels"][site]))
        return (nonce + cipher.encrypt(nonce, shares, _text(self._site, site).encode())).hex()

    def _open(self, site: str, box: str) -> list[str]:
        cipher = AESGCM(bytes.fromhex(self.memory["channels"][site]))
        try:
            raw, address = bytes.fromhex(box), _text(site, self._site).encode()
            shares = cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], address)
        except (InvalidTag, ValueError):
            raise RunError(f"The shares from site {site!r} were changed on their way.") from None
        return [shares[:SEED_BYTES].hex(), shares[SEED_BYTES:].hex()]


class TooFew(RunError):
    """So many sites dropped out that the sum stays masked."""


class Exchanges(Protocol):
    """How the coordinator reaches the members. Sites that drop out are missing from the answers.

    It is worth waiting for `needed` of them.
    """

    def ask(
        self,
        phase: str,
        sites: Sequence[str],
        needed: int,
        send: Mapping[str, Message],
        about: Collection[str] | None = None,
    ) -> Mapping[str, Message]:
        """Each site's answer, which has an entry for each site in `about`."""

    def add_masked(
        self,
        sites: Sequence[str],
        needed: int,
        terms: Message,
        boxes: Callable[[str], Mapping[str, str]],
    ) -> tuple[Vector, list[str]]:
        """The sum of the masked vectors, and whose they were."""


class Masked(TypedDict):
    """A sum whose sites are settled, and that still has its masks."""

    total: Vector
    terms: str
    adverts: dict[str, Advert]
    sharers: list[str]
    survivors: list[str]


def collect(exchanges: Exchanges, sites: Sequence[str], fewest: int, terms: Message) -> Masked:
    """At the coordinator: the first three phases, after which nothing is yet revealed."""
    needed = max(fewest, FEWEST)
    require(needed, sites, sites)
    adverts = dict(exchanges.ask("advertise", sites, needed, {}))
    require(needed := max(needed, threshold(len(adverts))), adverts, sites)
    boxes = exchanges.ask("share", list(adverts), needed, {"adverts": adverts}, adverts)
    require(needed, boxes, sites)
    total, survivors = exchanges.add_masked(
        list(boxes), needed, terms, lambda site: {sender: boxes[sender][site] for sender in boxes}
    )
    require(needed, survivors, sites)
    return Masked(
        total=total, terms=_digest(terms), adverts=adverts, sharers=list(boxes), survivors=survivors
    )


def reveal(exchanges: Exchanges, masked: Masked) -> Vector:
    """At the coordinator: the last two phases. They may be repeated, and give the same sum."""
    adverts, survivors = masked["adverts"], masked["survivors"]
    needed = threshold(len(adverts))
    signatures = dict(exchanges.ask("confirm", survivors, needed, {"survivors": survivors}))
    require(needed, signatures, survivors)
    send = {"signatures": signatures}
    shares = exchanges.ask("unmask", list(signatures), needed, send, masked["sharers"])
    require(needed, shares, survivors)
    places = {site: place for place, site in enumerate(sorted(adverts), 1)}
    holders = list(shares)[:needed]
    total = {name: tensor.clone() for name, tensor in masked["total"].items()}
    for site in masked["sharers"]:
        points = [(places[holder], bytes.fromhex(shares[holder][site])) for holder in holders]
        seed = Shamir.combine(points).hex()
        if site in survivors:
            add_mask(total, _own_key(seed), -1)
        else:  # what it would have added cancels what the others did
            others = {other: adverts[other] for other in survivors}
            _add_pair_masks(total, site, seed, others, masked["terms"])
    if total.pop(_COUNTER).tolist() != [len(survivors)]:
        raise RunError(
            f"The masks of a secure sum did not cancel: one of {abbreviate(survivors)} sent a "
            "wrong vector or share. The sum was not used."
        )
    return total


def require(needed: int, answered: Collection[str], asked: Collection[str]) -> None:
    if len(answered) < needed:
        gone = abbreviate([site for site in asked if site not in answered])
        raise TooFew(
            f"A secure sum needs {needed} sites, and has {len(answered)}."
            + (f" These dropped out: {gone}." if gone else "")
        )


def _add_pair_masks(
    vector: Vector, site: str, seed: str, others: Mapping[str, Advert], terms: str
) -> None:
    ours = _private(seed)
    for other, advert in others.items():
        add_mask(vector, _agree(ours, advert["pairs"], terms), 1 if site < other else -1)


def _split(seed: str, sites: int) -> list[bytes]:
    return [share for _, share in Shamir.split(threshold(sites), sites, bytes.fromhex(seed))]


def _derive(secret: bytes, purpose: str, size: int = SEED_BYTES) -> bytes:
    return HKDF(hashes.SHA256(), size, None, f"potluck {purpose}".encode()).derive(secret)


def _own_key(seed: str) -> bytes:
    return _derive(bytes.fromhex(seed), "own mask")


def _private(seed: str) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(bytes.fromhex(seed), "key", 32))


def _public(seed: str) -> str:
    return _private(seed).public_key().public_bytes_raw().hex()


def _agree(ours: X25519PrivateKey, theirs: str, purpose: str) -> bytes:
    return _derive(ours.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(theirs))), purpose)


def _text(*parts: Any) -> str:
    return json.dumps(parts, sort_keys=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(_text(value).encode()).hexdigest()
