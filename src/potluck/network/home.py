"""A member's home folder, which holds its key and the address of its coordinator."""

import os
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, ValidationError, field_validator

from potluck.core import disk
from potluck.core.errors import InputError
from potluck.core.formats import FORMAT, read_stored
from potluck.network.connection import Connection
from potluck.network.identity import (
    CoordinatorAddress,
    Invitation,
    SigningKey,
    check_url,
    make_private_folder,
)
from potluck.network.protocol import Member, Name, Role, WireModel, validation_reason

DEFAULT_HOME = "~/.potluck/site"

M = TypeVar("M", bound=BaseModel)


class Membership(WireModel):
    """The contents of `member.json`: who the member is, and which coordinator it belongs to."""

    format: int = FORMAT
    name: Name
    role: Role
    address: CoordinatorAddress
    company_ca: Path | None

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: CoordinatorAddress) -> CoordinatorAddress:
        if not address.is_well_formed():
            raise ValueError("it needs an https:// url, and the coordinator's whole certificate")
        return address


class MemberHome:
    """One member's home folder, with its key and settings: --home, POTLUCK_HOME, or the default."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = (path or Path(os.environ.get("POTLUCK_HOME", DEFAULT_HOME))).expanduser()
        self._membership_file = self.path / "member.json"
        self._key_file = self.path / "member.key"

    @property
    def joined(self) -> bool:
        return self._membership_file.exists()

    @cached_property
    def membership(self) -> Membership:
        if not self.joined:
            raise InputError(
                f"Nobody has joined from {self.path}. Run `potluck join`, or give --home."
            )
        return load_strict(Membership, self._membership_file)

    @property
    def name(self) -> str:
        return self.membership.name

    @cached_property
    def key(self) -> SigningKey:
        return SigningKey(self._key_file)

    def adopt_key(self, path: Path) -> None:
        """Move the key at `path` into the place of the member's key, which is then gone."""
        path.replace(self._key_file)
        disk.sync(self.path)
        self.key = SigningKey(self._key_file)

    def require_owner(self) -> None:
        """Refuse a member whose role is not "owner", the only role that holds data."""
        if (role := self.membership.role) != "owner":
            raise InputError(
                f"{self.name} joined as {role}, which holds no data. For data, ask for an "
                "invitation as owner, and join with another --home."
            )

    def site_lock(self) -> BaseFileLock:
        """Return the lock that a site's process holds for as long as it works from this folder."""
        return FileLock(self.path / "site.lock")

    def connect(self) -> Connection:
        return Connection(self.membership.address, self.key, self.membership.company_ca)

    def redirect(self, url: str | None, company_ca: Path | None) -> None:
        """Save a new URL or company CA for the coordinator.

        The server at that address must first prove that it is the same coordinator. If neither has
        changed, the coordinator is not asked, so a site can start while the coordinator is away.
        """
        before = self.membership
        address = replace(before.address, url=check_url(url or before.address.url))
        company_ca = company_ca.resolve() if company_ca else before.company_ca
        if (address, company_ca) == (before.address, before.company_ca):
            return
        with closing(Connection(address, self.key, company_ca)) as connection:
            connection.ask("GET", "/members", list[Member])
        self.save(before.model_copy(update={"address": address, "company_ca": company_ca}))

    def join(self, invitation: Invitation, company_ca: Path | None) -> None:
        """Make a key, and enrol with an invitation. The same invitation can safely be retried."""
        if self.joined and self.membership.address.identity != invitation.address.identity:
            raise InputError(f"{self.path} belongs to another federation. Give another --home.")
        try:
            make_private_folder(self.path)
            key = SigningKey.create(self._key_file)
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        with closing(Connection(invitation.address, key, company_ca)) as connection:
            member = connection.enrol(invitation.secret)
        self.save(
            Membership(
                name=member.name,
                role=member.role,
                address=invitation.address,
                company_ca=company_ca and company_ca.resolve(),
            )
        )

    def save(self, membership: Membership) -> None:
        disk.write_text(self._membership_file, membership.model_dump_json(indent=2))
        self.membership = membership


def load_strict(model_type: type[M], path: Path) -> M:
    """Read a stored JSON file as a pydantic model.

    Unknown keys are refused, because a member may have edited the file and misspelt one.
    """
    try:
        return model_type.model_validate(read_stored(path), extra="forbid")
    except ValidationError as error:
        problem = error.errors()[0]
        place, reason = ".".join(map(str, problem["loc"])), validation_reason(problem)
        raise InputError(f"{path} is wrong at {place}: {reason}.") from error
