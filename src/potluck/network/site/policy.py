"""What a site's owner has decided. It is kept at the site, and no coordinator can change it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock
from pydantic import BaseModel, Field, field_validator

from potluck.core import disk
from potluck.core.errors import InputError, suggest
from potluck.core.formats import FORMAT
from potluck.network.home import Home, load
from potluck.network.protocol import EVERYONE, Dataset, Digest, Grantee, Part, RunId
from potluck.network.site.demands import Demands


class Registered(BaseModel, extra="forbid"):
    public: Dataset
    """The only part that leaves the site."""
    sources: dict[Part, str]
    reading: dict[str, Any]
    standing: list[Grantee] = Field(default_factory=list)
    """Members whose runs need no approval, unless they carry new code."""
    demands: Demands = Field(default_factory=Demands)

    def with_data_of(self, other: "Registered") -> "Registered":
        """The same decisions, about data that was described anew."""
        public = other.public.model_copy(update={"permissions": self.public.permissions})
        data = {"public": public, "sources": other.sources, "reading": other.reading}
        return self.model_copy(update=data)

    def approves_in_advance(self, member: str) -> bool:
        return not {member, EVERYONE}.isdisjoint(self.standing)


class Pin(BaseModel, extra="forbid"):
    fingerprint: Annotated[str, Field(pattern="^[0-9a-f]{4}(-[0-9a-f]{4}){7}$")]
    confirmed: bool
    """Whether the owner got it from the member, and not just from the coordinator."""


class Policy(BaseModel, extra="forbid"):
    format: int = FORMAT
    datasets: dict[str, Registered] = Field(default_factory=dict)
    pins: dict[str, Pin] = Field(default_factory=dict)
    pinned_only: bool = False
    """Whether secure sums are only joined with sites whose keys the owner has confirmed."""
    code: list[Digest] = Field(default_factory=list)
    """The digests of approved code."""
    models: dict[str, Path | None] = Field(default_factory=dict)
    outside: dict[str, Path | None] = Field(default_factory=dict)
    decisions: dict[RunId, bool] = Field(default_factory=dict)
    """Whether the owner approved each run that they have decided on."""

    @field_validator("datasets")
    @classmethod
    def _check_names(cls, datasets: dict[str, Registered]) -> dict[str, Registered]:
        for name, registered in datasets.items():
            if name != registered.public.name:
                raise ValueError(f"{name!r} has {registered.public.name!r} as its public.name")
        return datasets

    def unconfirmed(self, members: Iterable[str]) -> list[str]:
        """Those whose keys the owner has not pinned by hand."""
        return [name for name in members if not (name in self.pins and self.pins[name].confirmed)]

    def choose(self, dataset: str | None) -> Registered:
        if dataset is None and len(self.datasets) == 1:
            return next(iter(self.datasets.values()))
        if not self.datasets:
            raise InputError("This site has no data yet: potluck site add --data NAME=PATH")
        if dataset not in self.datasets:
            problem = f"There is no dataset {dataset!r}." if dataset else "Give --dataset."
            raise InputError(f"{problem} {suggest(dataset or '', self.datasets)}")
        return self.datasets[dataset]


def read_policy(home: Home) -> Policy:
    path = home.path / "policy.json"
    return load(Policy, path) if path.exists() else Policy()


@contextmanager
def changing_policy(home: Home) -> Iterator[Policy]:
    """The running site sees the change before its next job."""
    home.require_owner()
    with FileLock(home.path / "policy.lock"):
        policy = read_policy(home)
        yield policy
        disk.write_text(home.path / "policy.json", policy.model_dump_json(indent=2))
