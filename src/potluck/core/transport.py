"""What a back end carries: calls out to the sites, and replies back, added in a fixed order."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NotRequired, Protocol, TypedDict

from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.core.progress import Goal
from potluck.core.setup import Agreement
from potluck.core.steps import Reducer, StepKind

MIN_BLOCKS = 32
SITES_PER_BLOCK = 8


class NoReplies(RunError):
    """A call ended before any of its sites had answered."""


@dataclass(frozen=True)
class Call:
    """The part of a call that is the same for all its sites."""

    step: str
    """The step's wire name."""
    round: int
    number: int
    """The call's number within its round, from 1."""
    send: Mapping[str, Message]
    until: Goal | None = None
    needed: int | None = None
    """The replies to wait for under a quorum, if that is not the usual number."""
    kind: StepKind | None = None
    """The step's kind, for the coordinator's back end. A site looks it up in its own recipe."""

    @property
    def state_version(self) -> str:
        """The version under which a site saves any state that it changes in this call."""
        return f"{self.round}-{self.number}"


@dataclass(frozen=True)
class SiteRequest:
    """The part of a call that differs from site to site."""

    site: str
    base: str | None
    """The state version to start from: that of the site's last reply that was used."""
    committed: str | None
    """The state version that the site returns to if this round has to be run again."""
    send: Mapping[str, Message]


class ReplyMetadata(TypedDict):
    """What the engine learns from each reply to any step. Its keys are in the wire protocol."""

    weight: float
    bytes: int
    saved: bool
    """Whether the site saved a new state version."""
    examples: int
    loss: float
    """The training loss, summed over the examples."""
    spent: NotRequired[list[dict[str, Any]]]
    """All the privacy that the site has spent in this run, if the run is private."""
    checks_data: NotRequired[bool]
    """In a reply to a "count" step, whether the site has the steps that check its data."""
    warnings: NotRequired[list[str]]
    """The site's warnings, if it has any."""


@dataclass
class PartialAggregate:
    """One site's reply before any reducer has seen it, or the totals of several sites' replies."""

    metadata: dict[str, ReplyMetadata] = field(default_factory=dict)
    """The metadata of each site whose reply is included."""
    fields: dict[str, Message] = field(default_factory=dict)
    is_total: bool = False
    """Whether it is the total of all the parts before it, so that `aggregate` goes on from it."""


class Backend(Protocol):
    """Delivers calls to the sites and brings the replies back. It decides nothing."""

    @property
    def sites(self) -> Sequence[str]: ...

    @property
    def absent(self) -> Collection[str]:
        """The sites that are known to be unavailable now, and that a round may leave out."""

    def setup(self, agreed: Agreement) -> None:
        """Have the sites build their models and prepare their rows from what they agreed."""

    def deliver(
        self,
        call: Call,
        reducers: Mapping[str, Reducer],
        blocks: list[list[str]],
        request_for: Callable[[str], SiteRequest],
        /,
    ) -> Iterator[PartialAggregate]:
        """Run the call, and yield each block's replies in order, as `aggregate_block` gives them.

        Sites that did not answer in time are left out. A back end that runs in the coordinator's
        process may instead add the blocks up with `aggregate`, and yield only their total.
        """


def into_blocks(sites: Sequence[str]) -> list[list[str]]:
    """Divide a round's sites into blocks. Each block is run and summed as one piece of work.

    The blocks depend only on the list of sites, so a sum's rounding does not depend on the back
    end.
    """
    count = min(len(sites), max(MIN_BLOCKS, len(sites) // SITES_PER_BLOCK))
    ends = [len(sites) * block // count for block in range(count + 1)]
    return [list(sites[start:end]) for start, end in pairwise(ends)]


def aggregate(
    reducers: Mapping[str, Reducer], parts: Iterable[PartialAggregate]
) -> PartialAggregate:
    """Add up the parts in order. Each is emptied once it has been added."""
    total = PartialAggregate(fields=dict.fromkeys(reducers))
    for part in parts:
        if part.is_total:
            total = part
            continue
        (site, metadata), *others = part.metadata.items()
        for name, reducer in reducers.items():
            try:
                if others:
                    total.fields[name] = reducer.merge(total.fields[name], part.fields[name])
                else:
                    total.fields[name] = reducer.add(
                        total.fields[name], part.fields[name], site, metadata["weight"]
                    )
            except (TypeError, ValueError) as error:
                raise RunError(
                    f"The {name!r} of site {site!r} cannot be combined. {error}"
                ) from error
        total.metadata |= part.metadata
        part.fields.clear()  # so that a large reply is gone before the next one is read
    return total


def aggregate_block(
    reducers: Mapping[str, Reducer], sites: Sequence[str], answer: Callable[[str], PartialAggregate]
) -> PartialAggregate:
    """Have a block's sites answer, and add up their replies. A lone reply stays as it is."""
    return answer(sites[0]) if len(sites) == 1 else aggregate(reducers, map(answer, sites))
