"""The secure sum of vectors (Bonawitz et al. 2017, eprint.iacr.org/2017/281), with signatures.

Each site adds two kinds of mask to its vector: a pairwise mask for each other site, which cancels
in the sum, and a self mask. It gives every site a Shamir share of the seeds of both kinds. For a
site whose vector arrived, the others reveal the seed of its self mask. For a site that dropped out,
they reveal the seed of its pairwise masks. They never reveal both. A majority of the sites is
enough to reveal a seed.

The phases are: advertise keys, share keys, mask, confirm and unmask. They differ from the paper's
in these ways:

- A site's masking keys come with its shares, and not with its advertisement. So one advertisement
  serves any number of sessions, each with new seeds for each of the two `SUMS`.
- Shared keys are signed for their session, in which a site masks with one set of sites only. It
  could otherwise mask with some sites, and then help to confirm that just those have dropped out.
- A site masks its values with the same set of sites in all sessions, since two sums that overlap
  would give away their difference.
- Sites confirm the list of survivors only if somebody is missing from it. If nobody is, they reveal
  no seed of a pairwise mask. A majority that has unmasked is bound to its list, which leaves no
  majority to confirm another.
- An advertisement states the fewest sites that its sender accepts in a sum. It is the other sites
  that unmask the sender's vector, so they have to enforce that.
- Each site adds 1 to a counter in its vector, so that a mask that was not removed shows.

The keys of the messages and of a site's state, and the texts that are signed, are part of the wire
protocol and of stored files.
"""

import hashlib
import json
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypedDict

import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from potluck.core.errors import RunError, abbreviate
from potluck.core.messages import Message
from potluck.protections.secure_aggregation import MIN_SITES
from potluck.protections.secure_aggregation.vectors import IntegerVector, add_mask

SUMS = SURVEY, VALUES = "survey", "values"
"""The two secure sums that each call to the sites needs. `encoding` says what each one adds."""
_SEED_BYTES = 16
_NONCE_BYTES = 12
_COUNTER = "counter"


class SigningIdentity(Protocol):
    """What a site keeps across secure sums: its signing key, whom it trusts, and its promises."""

    def sign(self, site: str, text: str) -> str:
        """Return the site's signature of the text."""

    def verify(self, signed: Iterable[tuple[str, str, str]]) -> None:
        """Raise a RunError unless each (site, text, signature) is that site's signature."""

    def bind(self, site: str, subject: str, sites: Sequence[str]) -> None:
        """Record that `site` will take part in `subject` only together with these `sites`.

        A subject is a text that names one or more sums. Raise a RunError if it was recorded before
        with other sites.
        """


class KeyAdvertisement(TypedDict):
    """A site's message in the first phase of a secure sum, which announces its public key."""

    channel: str
    """The public key with which shares are encrypted."""
    fewest: int
    """The fewest sites in a sum that the sender accepts."""
    signature: str


class SharedKeys(TypedDict):
    """A site's message in the second phase: its masking keys, and the shares of its seeds."""

    keys: dict[str, str]
    """For each sum, the public key from which the pairwise masks derive."""
    signature: str
    boxes: dict[str, str]
    """For each site, its shares of the seeds, encrypted."""


def shamir_threshold(sites: int) -> int:
    """Return how many sites must stay to the end of a sum: a majority of those that advertised."""
    return max(MIN_SITES, sites // 2 + 1)


def required_inputs(advertisements: Mapping[str, KeyAdvertisement]) -> int:
    """Return how many vectors the sum must hold: the threshold, or more if any site demands it."""
    return max(
        shamir_threshold(len(advertisements)),
        *(advertisement["fewest"] for advertisement in advertisements.values()),
    )


def masking_subject(scope: str, sum_name: str) -> str:
    """Return the subject under which a site records the sites that it masks a sum with."""
    return f"{scope} masks of the {sum_name}"


def with_counter(vector: IntegerVector) -> IntegerVector:
    """Return the vector with an extra entry of 1. In an unmasked sum, it counts the sites."""
    return vector | {_COUNTER: torch.ones(1, dtype=torch.int64)}


class SecureSumParticipant:
    """A site's half of the secure-sum protocol, with one method for each phase.

    All that it knows is in `memory`, which is JSON, and secret. `sum_name` is one of `SUMS`.
    """

    def __init__(self, site: str, identity: SigningIdentity, state: dict[str, Any]) -> None:
        self._site = site
        self._identity = identity
        self.memory = state

    def advertise(
        self, label: str, subjects: Mapping[str, str], min_sites: int
    ) -> KeyAdvertisement:
        """Make and sign the key with which other sites encrypt their shares for this one.

        `label` names the call that the sums serve. `subjects` gives each of `SUMS` a subject, which
        is a text: the site unmasks sums with the same subject only for the same set of sites.
        `min_sites` is the fewest sites that this site accepts in a sum.
        """
        seed = secrets.token_hex(_SEED_BYTES)
        channel = _public_key(seed)
        text = _canonical_json(label, self._site, channel, min_sites)
        signature = self._identity.sign(self._site, text)
        advertisement = KeyAdvertisement(channel=channel, fewest=min_sites, signature=signature)
        self.memory |= {
            "label": label,
            "subjects": subjects,
            "channel": seed,
            "advert": advertisement,
        }
        return advertisement

    def deal(self, advertisements: Mapping[str, KeyAdvertisement], nonce: str) -> SharedKeys:
        """Draw new mask seeds, and share them among the sites that advertised, this one included.

        The advertisements and the nonce together name the session. Each session must start from
        the state that `advertise` left.
        """
        self._join_session(advertisements, nonce)
        seeds = self.memory["seeds"] = {
            sum_name: {kind: secrets.token_hex(_SEED_BYTES) for kind in ("own", "pairs")}
            for sum_name in SUMS
        }
        keys = {sum_name: _public_key(seeds[sum_name]["pairs"]) for sum_name in SUMS}
        shares = {
            f"{sum_name} {kind}": _split_seed(seed, advertisements)
            for sum_name in SUMS
            for kind, seed in seeds[sum_name].items()
        }
        text = _canonical_json("deal", self.memory["session"], keys)
        encrypted = {
            site: self._encrypt(site, keys, {name: held[site] for name, held in shares.items()})
            for site in advertisements
        }
        signature = self._identity.sign(self._site, text)
        return SharedKeys(keys=keys, signature=signature, boxes=encrypted)

    def accept(self, by_site: Mapping[str, SharedKeys]) -> None:
        """Take the other sites' shared keys, and decrypt this site's shares of their seeds.

        The sites in `by_site` are the ones with which this site will make pairwise masks.
        """
        self._check_sites(by_site, earlier=self.memory["channels"])
        session = self.memory["session"]
        self._identity.verify(
            (site, _canonical_json("deal", session, sent["keys"]), sent["signature"])
            for site, sent in by_site.items()
        )
        self._set_once("keys", {site: sent["keys"] for site, sent in by_site.items()})
        shares = {site: self._decrypt(site, sent) for site, sent in by_site.items()}
        self._set_once("shares", shares)

    def mask(self, sum_name: str, vector: IntegerVector, terms: Message) -> IntegerVector:
        """Mask the vector in place, and return it with its counter.

        `terms` describes how the vector was encoded. Pairwise masks cancel only between sites that
        had the same keys and `terms`.
        """
        seeds = self.memory["seeds"][sum_name]
        keys = _public_keys_for(sum_name, self.memory["keys"])
        terms_digest = _digest([keys, terms])
        self._set_once(f"terms of the {sum_name}", terms_digest)
        scope = self.memory["label" if sum_name == VALUES else "session"]
        self._identity.bind(self._site, masking_subject(scope, sum_name), sorted(keys))
        vector = with_counter(vector)
        add_mask(vector, _self_mask_key(seeds["own"]), 1)
        _add_pair_masks(vector, self._site, seeds["pairs"], keys, terms_digest)
        return vector

    def confirm(self, sum_name: str, survivors: Sequence[str]) -> str:
        """Sign the list of the sites whose vectors are in the sum."""
        return self._identity.sign(self._site, self._commit_to(sum_name, set(survivors)))

    def unmask(
        self, sum_name: str, survivors: Sequence[str], signatures: Mapping[str, str]
    ) -> dict[str, str]:
        """Return this site's share of one seed of each site.

        `survivors` are the sites whose vectors are in the sum. For a survivor, the share is of the
        seed of its self mask. For any other site, it is of the seed of its pairwise masks. If a
        site has dropped out, `signatures` must show that enough survivors confirmed this same list.
        """
        shares, arrived = self.memory["shares"], set(survivors)
        confirmation = self._commit_to(sum_name, arrived)
        if shares.keys() - arrived:
            if len(signatures.keys() & arrived) < self.memory["threshold"]:
                raise RunError("Too few sites confirmed whose vectors are in the secure sum.")
            self._identity.verify(
                (site, confirmation, signature) for site, signature in signatures.items()
            )
        return {
            site: held[f"{sum_name} own" if site in arrived else f"{sum_name} pairs"]
            for site, held in shares.items()
        }

    def _join_session(self, advertisements: Mapping[str, KeyAdvertisement], nonce: str) -> None:
        """Verify the advertisements, and derive an encryption key for the channel to each site."""
        state = self.memory
        if advertisements.get(self._site) != state["advert"]:
            raise RunError("The coordinator did not pass on this site's own key.")
        label = state["label"]
        self._identity.verify(
            (site, _canonical_json(label, site, sent["channel"], sent["fewest"]), sent["signature"])
            for site, sent in advertisements.items()
        )
        session = state["session"] = _digest([advertisements, nonce])
        state |= {
            "fewest": required_inputs(advertisements),
            "threshold": shamir_threshold(len(advertisements)),
        }
        private_key = _private_key(state.pop("channel"))
        state["channels"] = {
            site: _shared_key(private_key, advertisement["channel"], session).hex()
            for site, advertisement in advertisements.items()
        }
        self._check_sites(advertisements, earlier=advertisements)

    def _commit_to(self, sum_name: str, survivors: set[str]) -> str:
        """Promise to unmask this sum for these survivors only, and return the text to sign."""
        terms_digest = self.memory[f"terms of the {sum_name}"]
        self._check_sites(survivors, earlier=self.memory["shares"])
        self._identity.bind(self._site, self.memory["subjects"][sum_name], sorted(survivors))
        return _canonical_json("survivors", terms_digest, sorted(survivors))

    def _set_once(self, name: str, value: Any) -> None:
        """Store a value in `memory`, or raise if a different one is already stored under the name.

        A phase may be repeated, as after a lost reply, but never with different inputs.
        """
        if self.memory.setdefault(name, value) != value:
            raise RunError(f"The coordinator changed the {name} while a secure sum was under way.")

    def _check_sites(self, sites: Collection[str], earlier: Collection[str]) -> None:
        """Raise unless `sites` is a valid list of the sites in a phase.

        It must include this site, hold only sites of the `earlier` phase, and be long enough.
        """
        if self._site not in sites or any(site not in earlier for site in sites):
            raise RunError("The coordinator's list of sites does not fit the phase before.")
        if len(sites) < (needed := self.memory["fewest"]):
            raise RunError(f"It joins no secure sum of {len(sites)} sites: it needs {needed}.")

    def _encrypt(self, recipient: str, keys: Mapping[str, str], shares: Mapping[str, str]) -> str:
        """Encrypt one site's shares, tied to their sender, their recipient and the public keys."""
        cipher = AESGCM(bytes.fromhex(self.memory["channels"][recipient]))
        nonce = secrets.token_bytes(_NONCE_BYTES)
        associated = _canonical_json(self._site, recipient, keys).encode()
        return (nonce + cipher.encrypt(nonce, json.dumps(shares).encode(), associated)).hex()

    def _decrypt(self, sender: str, sent: SharedKeys) -> Any:
        """Return the shares that another site encrypted for this one."""
        cipher = AESGCM(bytes.fromhex(self.memory["channels"][sender]))
        associated = _canonical_json(sender, self._site, sent["keys"]).encode()
        try:
            raw = bytes.fromhex(sent["boxes"][self._site])
            return json.loads(cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], associated))
        except (InvalidTag, ValueError):
            raise RunError(f"The shares from site {sender!r} were changed on their way.") from None


class TooFewSites(RunError):
    """So many sites dropped out that the sum stays masked."""


class MaskedSum(TypedDict):
    """A sum of vectors that still has its masks, and all that is needed to remove them."""

    sum: str
    """One of `SUMS`."""
    total: IntegerVector
    terms: Message
    roster: list[str]
    """The sites that advertised."""
    keys: dict[str, dict[str, str]]
    """The public masking keys of the sites that shared theirs."""
    survivors: list[str]
    """The sites whose vectors are in the total."""


RunPhase = Callable[[str, Sequence[str], int, Mapping[str, Message]], Mapping[str, Any]]
"""A function that runs one phase, and returns its replies by site.

It takes the phase's name, its sites, how many of them must reply, and its arguments.
"""


def unmask_sum(masked: MaskedSum, run_phase: RunPhase) -> IntegerVector:
    """Run the last two phases from the coordinator, and return the sum without its masks.

    It may be repeated, and then gives the same sum.
    """
    survivors, keys = masked["survivors"], _public_keys_for(masked["sum"], masked["keys"])
    needed = shamir_threshold(len(masked["roster"]))
    send = {"sum": masked["sum"], "survivors": survivors}
    signatures = {}
    if keys.keys() - survivors:
        signatures = dict(run_phase("confirm", survivors, needed, send))
    asked = list(signatures) or survivors
    shares = run_phase("unmask", asked, needed, send | {"signatures": signatures})
    share_indices = {site: index for index, site in enumerate(sorted(masked["roster"]), 1)}
    holders, terms_digest = list(shares)[:needed], _digest([keys, masked["terms"]])
    survivor_keys = {site: keys[site] for site in survivors}
    total = {name: tensor.clone() for name, tensor in masked["total"].items()}
    for site in keys:
        points = [(share_indices[h], bytes.fromhex(shares[h][site])) for h in holders]
        seed = Shamir.combine(points).hex()
        if site in survivors:
            add_mask(total, _self_mask_key(seed), -1)
        else:  # the masks that a dropped site would have added cancel those of the survivors
            _add_pair_masks(total, site, seed, survivor_keys, terms_digest)
    if total.pop(_COUNTER).tolist() != [len(survivors)]:
        raise RunError(
            f"The masks of a secure sum did not cancel: one of {abbreviate(survivors)} sent a "
            "wrong vector or share. The sum was not used."
        )
    return total


def require_sites(needed: int, answered: Collection[str], asked: Collection[str]) -> None:
    """Raise `TooFewSites`, naming those that dropped out, if fewer than `needed` answered."""
    if len(answered) < needed:
        gone = abbreviate([site for site in asked if site not in answered])
        raise TooFewSites(
            f"A secure sum needs {needed} sites, and has {len(answered)}."
            + (f" These dropped out: {gone}." if gone else "")
        )


def _public_keys_for(sum_name: str, keys: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    return {site: by_sum[sum_name] for site, by_sum in keys.items()}


def _add_pair_masks(
    vector: IntegerVector, site: str, seed: str, keys: Mapping[str, str], terms_digest: str
) -> None:
    """Add a site's pairwise masks. Of each pair, one adds the mask and the other subtracts it."""
    private_key = _private_key(seed)
    for other in keys.keys() - {site}:
        key = _shared_key(private_key, keys[other], terms_digest)
        add_mask(vector, key, 1 if site < other else -1)


def _split_seed(seed: str, sites: Collection[str]) -> dict[str, str]:
    """Return a Shamir share of the seed for each site."""
    shares = Shamir.split(shamir_threshold(len(sites)), len(sites), bytes.fromhex(seed))
    return {site: share.hex() for site, (_, share) in zip(sorted(sites), shares, strict=True)}


def _derive_key(secret: bytes, purpose: str, size: int = _SEED_BYTES) -> bytes:
    return HKDF(hashes.SHA256(), size, None, f"potluck {purpose}".encode()).derive(secret)


def _self_mask_key(seed: str) -> bytes:
    return _derive_key(bytes.fromhex(seed), "own mask")


def _private_key(seed: str) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive_key(bytes.fromhex(seed), "key", 32))


def _public_key(seed: str) -> str:
    return _private_key(seed).public_key().public_bytes_raw().hex()


def _shared_key(ours: X25519PrivateKey, theirs: str, purpose: str) -> bytes:
    """Return the key that two sites agree on by X25519, for one purpose."""
    secret = ours.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(theirs)))
    return _derive_key(secret, purpose)


def _canonical_json(*parts: Any) -> str:
    return json.dumps(parts, sort_keys=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(_canonical_json(value).encode()).hexdigest()
