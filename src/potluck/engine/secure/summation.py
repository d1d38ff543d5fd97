"""Secure aggregation at the coordinator: one call, as the exchanges that give only its sum."""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from potluck.aggregation.protection import Arguments, Request
from potluck.aggregation.reducers import Gather
from potluck.aggregation.secure import encoding, protocol
from potluck.aggregation.secure.vectors import Vector
from potluck.core import messages
from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.core.steps import Reducer
from potluck.engine.attendance import NoReplies
from potluck.engine.calls import Answers, Backend, Call, Errand, fold
from potluck.engine.secure.answers import Checked, MaskedVectors
from potluck.engine.secure.journal import Journalled
from potluck.engine.secure.sites import (
    KEPT,
    MOST_ATTEMPTS,
    OPEN,
    TOLD,
    TRAINING,
    UNMASKED,
    VALUES,
    summed_fields,
)
from potluck.engine.sitedata import COMMON_TEST

log = logging.getLogger(__name__)


class Summation:
    def __init__(self, backend: Backend, call: Call, request: Request, quorum: int | None) -> None:
        self.backend = backend
        self.call = call
        self.trains = call.step.startswith("strategy.")
        self.bytes_up = Counter[str]()
        self.bytes_down = 0
        """Of the exchanges after the call itself."""
        self.training: Mapping[str, float] = {}
        """The examples and the summed loss of all the sites together."""
        self._request = request
        self._quorum = min(quorum or 0, len(request.sites)) if self.trains else 0
        self._journal = backend.journal if isinstance(backend, Journalled) else None
        self._page: dict[str, Any] = self._journal.read(call) if self._journal else {}

    def run(self, errand: Callable[[str], Errand]) -> Answers:
        """The totals of the call's fields, and the notes of the sites that are in them."""
        request = self._request
        if not request.step.reducers:
            return self.deliver(self.call, request.reducers, request.sites, errand)
        if list(request.sites) == [COMMON_TEST]:
            call = replace(self.call, send={**self.call.send, UNMASKED: True})
            return self.deliver(call, request.reducers, request.sites, errand)
        summed_fields(request.step)
        try:
            self._page = page = self._page or self._run_step(errand)
            protocol.require(protocol.FEWEST, page["notes"], request.sites)
            terms, sites = self._survey(list(page["notes"]))
            blank = encoding.encode({"numbers": {}, "tensors": {}}, terms)
            total, sites = self._sum(VALUES, sites, terms, blank)
        except protocol.TooFew as error:
            if not self.trains:  # the run goes on without it
                log.warning("Round %d leaves out %s. %s", self.call.round, self.call.step, error)
            raise NoReplies(f"Round {self.call.round} has no result. {error}") from None
        sums = encoding.decode(total, terms, len(sites))
        self.training = sums.pop(TRAINING)
        shown = {name: {site: by[site] for site in sites} for name, by in page["open"].items()}
        notes = {site: page["notes"][site].copy() for site in sites}
        for site, note in notes.items():
            note["bytes"] += self.bytes_up[site]
        return Answers(notes, {name: {} for name in request.reducers} | sums | shown)

    def deliver(
        self,
        call: Call,
        reducers: Mapping[str, Reducer],
        sites: Sequence[str],
        errand: Callable[[str], Errand],
    ) -> Answers:
        return fold(reducers, self.backend.deliver(call, reducers, [[s] for s in sites], errand))

    def _run_step(self, errand: Callable[[str], Errand]) -> dict[str, Any]:
        """The sites do the work, and keep their replies."""
        shown = [field for field in self._request.reducers if (self.call.step, field) in OPEN]
        reducers = {TOLD: Checked("told"), KEPT: Gather()} | dict.fromkeys(shown, Gather())
        answers = self.deliver(self.call, reducers, self._request.sites, errand)
        fields = {name: gathered or {} for name, gathered in answers.fields.items()}
        for site, note in answers.notes.items():  # only a simulation's tickets are large
            note["bytes"] = messages.size(fields[TOLD][site]["slots"])
        return {
            "sites": list(self.backend.sites),
            "notes": answers.notes,
            "told": fields[TOLD],
            "kept": fields[KEPT],
            "open": {field: fields[field] for field in shown},
            "sums": {},
        }

    def _survey(self, sites: list[str]) -> tuple[encoding.Terms, list[str]]:
        slots = encoding.all_slots({site: self._page["told"][site]["slots"] for site in sites})
        for attempt in range(MOST_ATTEMPTS):
            blank = encoding.survey([], {}, slots, attempt)
            total, sites = self._sum(attempt, sites, list(slots), blank)
            if terms := encoding.settle(total, slots):
                return terms, sites
        raise RunError(f"The replies to {self.call.step} have too many keys for a secure sum.")

    def _sum(
        self, stage: int | str, sites: list[str], terms: Message, blank: Vector
    ) -> tuple[Vector, list[str]]:
        page, sums = self._page, self._page["sums"]
        tickets = {site: page["told"][site]["ticket"] for site in sites}
        exchanges = _Exchanges(self, stage, tickets, page["kept"], blank)
        if str(stage) not in sums:
            fewest = max(self._quorum, *(page["told"][site]["fewest"] for site in sites))
            masked = protocol.collect(exchanges, sites, fewest, terms)
            sums[str(stage)] = {"masked": masked, "tickets": tickets}
            if self._journal:
                self._journal.write(self.call, page)
        masked, exchanges.tickets = sums[str(stage)]["masked"], sums[str(stage)]["tickets"]
        return protocol.reveal(exchanges, masked), masked["survivors"]


class _Exchanges(protocol.Exchanges):
    """The phases of one sum, as calls under the number of the call that they serve."""

    def __init__(
        self,
        summation: Summation,
        stage: int | str,
        tickets: dict[str, Message],
        kept: Mapping[str, Message],
        blank: Vector,
    ) -> None:
        self.tickets = tickets
        self._summation = summation
        self._stage = stage
        self._kept = kept
        self._vectors = MaskedVectors(protocol.with_counter(blank))

    def ask(
        self,
        phase: str,
        sites: Sequence[str],
        needed: int,
        send: Arguments,
        about: Collection[str] | None = None,
    ) -> Mapping[str, Message]:
        if phase == "advertise":
            send = {"stage": self._stage, "nonce": secrets.token_hex(16)}
        says, _ = self._exchange(phase, Checked(phase, about), sites, needed, send, lambda site: {})
        return says or {}

    def add_masked(
        self,
        sites: Sequence[str],
        needed: int,
        terms: Message,
        boxes: Callable[[str], Mapping[str, str]],
    ) -> tuple[Vector, list[str]]:
        def each(site: str) -> Arguments:
            self._summation.bytes_down += messages.size(own := boxes(site))
            return {"boxes": own, "kept": self._kept[site] if self._stage == VALUES else None}

        return self._exchange("mask", self._vectors, sites, needed, {"terms": terms}, each)

    def _exchange(
        self,
        phase: str,
        says: Reducer,
        sites: Sequence[str],
        needed: int,
        send: Arguments,
        each: Callable[[str], Arguments],
    ) -> tuple[Message, list[str]]:
        summation, served = self._summation, self._summation.call
        waits_for = needed if summation.trains else 0
        call = Call(f"secure.{phase}", served.round, served.number, {}, needed=waits_for)

        def errand(site: str) -> Errand:
            """With what all sites are sent, which saves each a download."""
            return Errand(site, None, None, {**send, **each(site), "ticket": self.tickets[site]})

        answers = summation.deliver(call, {"ticket": Gather(), "says": says}, sites, errand)
        summation.bytes_down += len(sites) * messages.size(send)
        for site, note in answers.notes.items():
            self.tickets[site] = answers.fields["ticket"][site]
            summation.bytes_up[site] += note["bytes"] - messages.size(self.tickets[site])
        return answers.fields["says"], list(answers.notes)
