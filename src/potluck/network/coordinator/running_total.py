"""Adds up a call's replies while later ones are still arriving."""

import time
from collections.abc import Container, Mapping

from potluck.core.steps import Reducer
from potluck.core.transport import PartialAggregate, aggregate, aggregate_block
from potluck.network.coordinator.jobs import JobSlot
from potluck.network.coordinator.validation import ValidatedReply


class RunningTotal:
    """The total of a call's replies, added in the order of the blocks however they arrive.

    Which replies count is known only when the call ends: a site may be revoked or outvoted after
    it has replied, and an absent one may come back. If the early total does not hold exactly the
    accepted replies of its blocks, they are added again from their files.
    """

    def __init__(self, reducers: Mapping[str, Reducer], blocks: list[list[str]]) -> None:
        self._reducers = reducers
        self._blocks = blocks
        self._has_failed = False
        self._start_again()

    def add_arrived(
        self, slots: Mapping[str, JobSlot], absent: Container[str], seconds: float
    ) -> bool:
        """Add the next blocks, up to the first in which a reply is still expected.

        It stops early after about `seconds`, and then returns True.
        """
        end = time.monotonic() + seconds
        while not self._has_failed and self._blocks_added < len(self._blocks):
            block = self._blocks[self._blocks_added]
            if any(slots[site].is_open and site not in absent for site in block):
                break
            if time.monotonic() > end:
                return True
            try:
                self._add_block({site: reply for site in block if (reply := slots[site].reply)})
            except Exception:
                # The reply may yet be refused. If it is accepted, `finish` raises the same error.
                self._has_failed = True
                self._start_again()
        return False

    def finish(self, accepted: Mapping[str, ValidatedReply]) -> PartialAggregate:
        """Return the total of exactly the accepted replies."""
        early = (site for block in self._blocks[: self._blocks_added] for site in block)
        if [site for site in early if site in accepted] != list(self._total.metadata):
            self._start_again()
        while self._blocks_added < len(self._blocks):
            self._add_block(accepted)
        return self._total

    def _start_again(self) -> None:
        self._total = PartialAggregate(fields=dict.fromkeys(self._reducers), is_total=True)
        self._blocks_added = 0

    def _add_block(self, replies: Mapping[str, ValidatedReply]) -> None:
        if sites := [site for site in self._blocks[self._blocks_added] if site in replies]:
            part = aggregate_block(self._reducers, sites, lambda site: replies[site].read(site))
            aggregate(self._reducers, [self._total, part])
        self._blocks_added += 1
