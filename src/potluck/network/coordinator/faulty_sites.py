"""Finds the sites whose replies made a run's set-up fail, by replaying set-up without them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from potluck.core.errors import PotluckError
from potluck.core.run_warnings import listening
from potluck.core.setup import Agreement
from potluck.core.steps import Reducer
from potluck.core.transport import (
    Backend,
    Call,
    PartialAggregate,
    SiteRequest,
    aggregate_block,
)
from potluck.network.coordinator.validation import ValidatedReply

SetupReplies = Mapping[str, Sequence[tuple[str, ValidatedReply]]]
"""Each site's steps and replies during set-up, in order."""
MAX_PARTS = 8
"""The sites are divided into this many parts at each level of the search for a faulty one."""


class _ReplayExhausted(BaseException):
    """The replayed set-up has got further than the real one, so no reply is stored for it."""


class _ReplayBackend:
    """A back end that answers calls with stored replies, and asks no site anything."""

    absent = frozenset[str]()

    def __init__(self, replies_by_site: SetupReplies) -> None:
        self.sites = list(replies_by_site)
        self._remaining = {site: iter(replies) for site, replies in replies_by_site.items()}

    def setup(self, agreed: Agreement) -> None:
        """Do nothing, since no site is there to prepare."""

    def deliver(
        self,
        call: Call,
        reducers: Mapping[str, Reducer],
        blocks: list[list[str]],
        request_for: Callable[[str], SiteRequest],
    ) -> Iterator[PartialAggregate]:
        """Combine the next stored reply of each site in a block, and yield one result per block."""

        def read(site: str) -> PartialAggregate:
            step, reply = next(self._remaining[site], ("", None))
            if reply is None or step != call.step:
                raise _ReplayExhausted
            return reply.read(site)

        return (aggregate_block(reducers, block, read) for block in blocks)


def find_faulty_sites(
    agree: Callable[[Backend], object], replies_by_site: SetupReplies
) -> list[str]:
    """Return the sites that must be left out for set-up to get past its error.

    `agree` runs set-up on the back end that it is given. Here that back end replays the stored
    `replies_by_site`. The list is empty if no such sites are found.
    """

    def error_among(sites: Sequence[str]) -> Exception | None:
        try:
            with suppress(_ReplayExhausted), listening(lambda warning: None):
                agree(_ReplayBackend({site: replies_by_site[site] for site in sites}))
        except Exception as error:
            return error
        return None

    def works_without(blamed: Sequence[str]) -> bool:
        gone = set(blamed)
        rest = [site for site in replies_by_site if site not in gone]
        return bool(blamed and rest) and error_among(rest) is None

    def search(sites: Sequence[str]) -> list[str]:
        """Return the one of `sites` without which set-up works, in a few replays for each level.

        If either of two sites could go, the later one does, as in the checks of columns.
        """
        size = math.ceil(len(sites) / MAX_PARTS) or 1
        for part in reversed([sites[start : start + size] for start in range(0, len(sites), size)]):
            if works_without(part) and (found := list(part) if size == 1 else search(part)):
                return found
        return []

    if error_among(list(replies_by_site)) is None:  # the replies did not cause the error
        return []
    # A site is a suspect if set-up fails on its replies alone. That is no proof, because set-up
    # also fails on an honest site alone if that site has only test rows.
    suspects = [
        site for site in replies_by_site if not isinstance(error_among([site]), PotluckError | None)
    ]
    if found := search(suspects):
        return found
    return suspects if works_without(suspects) else search(list(replies_by_site))
