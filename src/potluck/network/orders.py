"""An order: a recipe without paths, and the sites that are asked, signed by its submitter."""

import hashlib
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field, ValidationError

from potluck.core.errors import InputError
from potluck.network.bundles import Bundle
from potluck.network.identity import is_signed
from potluck.network.protocol import EVERYONE, RELEASE, Digest, Grantee, Name, Short, Wire

MAX_SITES = 10_000


class Order(Wire, extra="forbid"):
    """Nobody acts on an order of which they know only a part, so a later key is sent only when
    it is used. The same holds for the keys of its recipe."""

    release: Short
    """Of the submitter's Potluck."""
    coordinator: Short
    """Its identity, so that no other can use the order."""
    submitter: Name
    created: Short
    nonce: Short
    dataset: Name | dict[Name, Name]
    """One name for all sites, or with groups, each site's."""
    sites: Annotated[list[Name], Field(min_length=1, max_length=MAX_SITES)]
    open: bool
    """Whether sites that offer the dataset later may join."""
    recipe: dict[str, Any]
    code: Digest | None
    code_readers: list[Grantee]
    """Who may read and run the code, besides its author and the sites above."""

    @property
    def datasets(self) -> list[str]:
        return [self.dataset] if isinstance(self.dataset, str) else sorted({*self.dataset.values()})

    def dataset_at(self, site: str) -> str:
        """It is empty, as no name is, for a site that is in none of the groups."""
        return self.dataset if isinstance(self.dataset, str) else self.dataset.get(site, "")

    def shares_code_with(self, member: str) -> bool:
        return self.code is None or not {member, EVERYONE}.isdisjoint(
            [self.submitter, *self.sites, *self.code_readers]
        )

    def asks(self, site: str) -> bool:
        return site in self.sites or (self.open and self.shares_code_with(site))


class SignedOrder(Wire):
    text: str
    """The order as JSON, exactly as it was signed."""
    key: Short
    signature: Short
    bundle: Bundle | None = None

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:16]

    @cached_property
    def order(self) -> Order:
        """The order, if its signature and its code are sound. Whose key it is, is not checked."""
        if not is_signed(self.key, self.signature, "order", self.text):
            raise InputError("The run's signature is wrong.")
        try:
            order = Order.model_validate_json(self.text)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "extra_forbidden":
                raise InputError(
                    f"The run sets {problem['loc'][0]!r:.80}, which Potluck {RELEASE} does not "
                    "know. Upgrade Potluck."
                ) from None
            raise InputError(
                f"The run is malformed at {problem['loc']}: {problem['msg']}"
            ) from None
        if order.code != (self.bundle and self.bundle.digest):
            raise InputError("The run's code is not the code that its submitter signed.")
        return order
