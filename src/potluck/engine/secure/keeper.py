"""What secure sums need of a site: an identity, and a place for secrets between exchanges."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from potluck.aggregation.secure.protocol import FEWEST, Identity
from potluck.core import messages
from potluck.core.errors import RunError, abbreviate
from potluck.core.messages import Message


class Keeper(Identity, Protocol):
    def fewest(self) -> int:
        """The fewest sites in a sum that the site's owner accepts."""

    def keep(self, round: int, secret: Message, ticket: Message = None) -> Message:
        """Keep a message, in place of that of `ticket`. The coordinator gets the new ticket."""

    def fetch(self, ticket: Message) -> Message: ...


def require_same_sites(before: Sequence[str], now: Sequence[str]) -> None:
    if list(before) != list(now):
        raise RunError(
            f"This sum may have been unmasked for {abbreviate(before)}. Unmasking it for "
            f"{abbreviate(now)} as well would give away the difference."
        )


class Simulated(Keeper):
    """For any number of simulated sites. The next exchange may reach another worker, so a ticket
    is the message itself, encrypted. Keys derive from names: they guard nothing from their user."""

    def __init__(self) -> None:
        self._bound: dict[str, tuple[str, Sequence[str]]] = {}

    def sign(self, site: str, text: str) -> str:
        return _identity(site).sign(text.encode()).hex()

    def verify(self, site: str, text: str, signature: str) -> None:
        try:
            _identity(site).public_key().verify(bytes.fromhex(signature), text.encode())
        except (InvalidSignature, ValueError):
            raise RunError(f"A signature of site {site!r} is wrong.") from None

    def bind(self, site: str, subject: str, sites: Sequence[str]) -> None:
        """Only the last subject is remembered: a simulation always reaches the same sites."""
        if site in self._bound and self._bound[site][0] == subject:
            require_same_sites(self._bound[site][1], sites)
        self._bound[site] = subject, sites

    def fewest(self) -> int:
        return FEWEST

    def keep(self, round: int, secret: Message, ticket: Message = None) -> Message:
        outline, tensors = messages.pack(secret)
        forms = [(str(tensor.numpy().dtype), tensor.shape) for tensor in tensors]
        nonce = secrets.token_bytes(16)
        head = np.frombuffer(json.dumps([outline, forms]).encode(), np.uint8)
        return [nonce.hex(), *_crypt(nonce, [head, *(tensor.numpy() for tensor in tensors)])]

    def fetch(self, ticket: Message) -> Message:
        nonce, *sealed = ticket
        head, *parts = _crypt(bytes.fromhex(nonce), [part.numpy() for part in sealed])
        outline, forms = json.loads(head.numpy().tobytes())
        tensors = [
            torch.from_numpy(part.numpy().view(kind).reshape(shape))
            for part, (kind, shape) in zip(parts, forms, strict=True)
        ]
        return messages.unpack(outline, tensors)


@lru_cache(maxsize=1024)
def _identity(site: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hashlib.sha256(site.encode()).digest())


def _crypt(nonce: bytes, arrays: Sequence[np.ndarray]) -> list[Tensor]:
    """The arrays' bytes, encrypted or decrypted."""
    stream = Cipher(algorithms.AES(bytes(16)), modes.CTR(nonce)).encryptor()
    done = []
    for array in arrays:
        room = np.empty(array.nbytes + 16, np.uint8)
        stream.update_into(array.ravel().view(np.uint8).data, room.data)
        done.append(torch.from_numpy(room[: array.nbytes]))
    return done
