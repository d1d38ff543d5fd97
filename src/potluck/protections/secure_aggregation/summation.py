"""Secure aggregation at the coordinator: make a call so that only the replies' sum is seen."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from potluck.core import messages
from potluck.core.errors import InputError, RunError
from potluck.core.messages import Message
from potluck.core.reducers import Gather, Sum
from potluck.core.steps import Reducer, StepSpec
from potluck.core.transport import (
    Call,
    NoReplies,
    PartialAggregate,
    SiteRequest,
    aggregate,
)
from potluck.protections.base import Arguments, Delivery, ProtectedRound
from potluck.protections.secure_aggregation import MIN_SITES, encoding, name_union, protocol
from potluck.protections.secure_aggregation.journal import SecureSumJournal
from potluck.protections.secure_aggregation.protocol import SURVEY, VALUES, MaskedSum
from potluck.protections.secure_aggregation.validation import ValidatedGather, ValidatedModularSum
from potluck.protections.secure_aggregation.vectors import IntegerVector

ADVERTISEMENT, REPLY_HANDLE = "potluck.told", "potluck.kept"
"""The two fields that a site sends in place of a step's reply.

The first announces the site's public key and the shapes of its tensors. The second is a handle to
the real reply, which stays at the site until it is masked.
"""
TRAINING = "potluck.training"
"""The summed field that holds the number of examples that the step trained on, and their loss."""


def public_fields(step: StepSpec) -> list[str]:
    """Return the fields that travel unmasked: gathered ones that the step declares as public."""
    return [
        field for field in step.fields_with("public") if not isinstance(step.reducers[field], Sum)
    ]


def summed_fields(step: StepSpec) -> list[str]:
    """Return the fields that go into the secure sum. Raise if one of them cannot be summed."""
    public = public_fields(step)
    fields = [f for f, reducer in step.reducers.items() if not (f in public or reducer.is_optional)]
    for field in fields:
        if not isinstance(reducer := step.reducers[field], Sum):
            raise InputError(
                f"aggregation.secure lets the coordinator see only sums, but the step {step.name} "
                f"hands it each site's own {field!r} ({type(reducer).__name__}). Use Sum or Mean "
                'there, declare the field as Gather(role="public"), or set secure = false.'
            )
    return fields


class SecureSummation:
    """One call to the sites, carried out as several exchanges that reveal only the replies' sum.

    Everything that it has collected is in one journal entry. Entries are saved to disk, so the
    names of their keys must never change.
    """

    def __init__(
        self,
        fed: ProtectedRound,
        delivery: Delivery,
        phases: Mapping[str, StepSpec],
        quorum: int | None,
        journal: SecureSumJournal | None,
    ) -> None:
        self._fed = fed
        self._backend = delivery.backend
        self._call = delivery.call
        self._request = delivery.request
        self._request_for = delivery.request_for
        self._phases = phases
        self._trains = self._request.step.kind == "train"
        self._bytes_up = Counter[str]()
        self._bytes_down = 0
        self._quorum = min(quorum or 0, len(self._request.sites)) if self._trains else 0
        if any(reducer.needs_every_site for reducer in self._request.step.reducers.values()):
            self._quorum = len(self._request.sites)
        self._journal = journal
        self._entry: dict[str, Any] = journal.read(self._call) if journal else {}

    def run(self) -> PartialAggregate:
        """Return the totals of the call's fields, and the metadata of the sites in them."""
        request = self._request
        summed_fields(request.step)
        try:
            if not self._entry:
                self._entry = self._run_step()
            entry = self._entry
            terms = self._survey()
            if VALUES not in entry:
                entry[VALUES] = self._collect_values(terms)
                self._save_entry()
            total, sites = self._reveal(entry[VALUES]), entry[VALUES]["survivors"]
        except protocol.TooFewSites as error:
            if not self._trains:  # the run goes on without it
                self._fed.warn(f"Round {self._call.round} leaves out {self._call.step}. {error}")
            raise NoReplies(f"Round {self._call.round} has no result. {error}") from None
        sums = encoding.decode_values(total, terms, len(sites))
        self._fed.count_training(sums.pop(TRAINING))
        self._fed.count_bytes_down(self._bytes_down)
        public = {
            name: {site: values[site] for site in sites} for name, values in entry["open"].items()
        }
        metadata = {site: entry["notes"][site].copy() for site in sites}
        for site, own in metadata.items():
            own["bytes"] += self._bytes_up[site]
        return PartialAggregate(metadata, {name: {} for name in request.reducers} | sums | public)

    def _deliver(
        self,
        call: Call,
        reducers: Mapping[str, Reducer],
        sites: Sequence[str],
        request_for: Callable[[str], SiteRequest],
    ) -> PartialAggregate:
        return aggregate(
            reducers, self._backend.deliver(call, reducers, [[s] for s in sites], request_for)
        )

    def _run_step(self) -> dict[str, Any]:
        """Have the sites run the step, keep their replies, and advertise their keys."""
        public = public_fields(self._request.step)
        reducers = {ADVERTISEMENT: ValidatedGather("told"), REPLY_HANDLE: Gather()} | dict.fromkeys(
            public, Gather()
        )
        answers = self._deliver(self._call, reducers, self._request.sites, self._request_for)
        protocol.require_sites(MIN_SITES, answers.metadata, self._request.sites)
        announced = answers.fields[ADVERTISEMENT]
        for site, own in answers.metadata.items():  # only a simulation's handles are large
            own["bytes"] = messages.size([announced[site]["slots"], announced[site]["advert"]])
        return {
            "sites": list(self._backend.sites),
            "notes": answers.metadata,
            "told": dict(announced),
            "kept": answers.fields[REPLY_HANDLE],
            "open": {field: answers.fields[field] for field in public},
            "surveys": [],
        }

    def _survey(self) -> encoding.EncodingTerms:
        """Run the survey: a first secure sum, which finds the names and magnitudes in the replies.

        If the names do not fit in their lookup table, the survey is repeated with a larger one.
        """
        announced, surveys = self._entry["told"], self._entry["surveys"]
        sites, slots = (
            list(announced),
            encoding.merge_slots({s: announced[s]["slots"] for s in announced}),
        )
        for attempt in range(name_union.MAX_ATTEMPTS):
            if attempt == len(surveys):
                # Two surveys of different sites would give away the difference.
                fewest = len(sites) if attempt else self._quorum
                surveys.append(self._collect_survey(sites, fewest, list(slots), attempt))
                self._save_entry()
            if terms := encoding.decode_survey(self._reveal(surveys[attempt]), slots):
                return terms
            sites = surveys[attempt]["survivors"]
        raise RunError(f"The replies to {self._call.step} have too many keys for a secure sum.")

    def _collect_survey(
        self, sites: list[str], fewest: int, tensors: list[str], attempt: int
    ) -> MaskedSum:
        announced = self._entry["told"]
        advertisements = {site: announced[site]["advert"] for site in sites}
        self._entry["tickets"] = {site: announced[site]["ticket"] for site in sites}
        needed = max(fewest, protocol.required_inputs(advertisements))
        protocol.require_sites(needed, sites, sites)
        send = {"adverts": advertisements, "nonce": secrets.token_hex(16)}
        shared_keys, _ = self._exchange("deal", ValidatedGather("deal", sites), sites, needed, send)

        def each(site: str) -> Arguments:
            own = {
                sender: shared | {"boxes": {site: shared["boxes"][site]}}
                for sender, shared in shared_keys.items()
            }
            return {"deals": own}

        terms = {"tensors": tensors, "attempt": attempt}
        vectors = ValidatedModularSum(encoding.encode_survey([], {}, tensors, attempt))
        total, survivors = self._exchange(
            SURVEY, vectors, list(shared_keys), needed, {"terms": terms}, each
        )
        keys = {site: shared["keys"] for site, shared in shared_keys.items()}
        return MaskedSum(
            sum=SURVEY, total=total, terms=terms, roster=sites, keys=keys, survivors=survivors
        )

    def _collect_values(self, terms: encoding.EncodingTerms) -> MaskedSum:
        survey, announced, kept = (
            self._entry["surveys"][-1],
            self._entry["told"],
            self._entry["kept"],
        )
        advertisements = {site: announced[site]["advert"] for site in survey["roster"]}
        total, survivors = self._exchange(
            VALUES,
            ValidatedModularSum(encoding.encode_values({"numbers": {}, "tensors": {}}, terms)),
            survey["survivors"],
            max(self._quorum, protocol.required_inputs(advertisements)),
            {"terms": terms},
            lambda site: {"kept": kept[site]},
        )
        masked: MaskedSum = survey | {
            "sum": VALUES,
            "total": total,
            "terms": terms,
            "survivors": survivors,
        }
        return masked

    def _save_entry(self) -> None:
        if self._journal:
            self._journal.write(self._call, self._entry)

    def _reveal(self, masked: MaskedSum) -> IntegerVector:
        def ask(phase: str, sites: Sequence[str], needed: int, send: Arguments) -> Message:
            return self._exchange(
                phase, ValidatedGather(phase, masked["keys"]), sites, needed, send
            )[0]

        self._require_several_in_each_group(masked["survivors"])
        return protocol.unmask_sum(masked, ask)

    def _require_several_in_each_group(self, sites: Sequence[str]) -> None:
        """Refuse to unmask an evaluation in which only one site of some group took part.

        Each group's metrics have their own keys in the sum, so that site's metrics would show.
        """
        if self._request.step.kind == "evaluate":
            for group, count in Counter(self._fed.groups.get(site) for site in sites).items():
                if group and count < MIN_SITES:
                    raise protocol.TooFewSites(f"Only one site of groups.{group} answered.")

    def _exchange(
        self,
        phase: str,
        reducer: Reducer,
        sites: Sequence[str],
        needed: int,
        send: Arguments,
        each: Callable[[str], Arguments] = lambda site: {},
    ) -> tuple[Message, list[str]]:
        """Run one phase of the protocol. It has the same call number as the call being summed.

        Returns the combined answers, and the sites that gave them.
        """
        served, handles = self._call, self._entry["tickets"]
        spec, quorum = self._phases[phase], needed if self._trains else 0
        call = Call(spec.name, served.round, served.number, {}, needed=quorum, kind=spec.kind)

        def request_for(site: str) -> SiteRequest:
            # The shared arguments go into each site's own request, which saves it a download.
            own = {**send, **each(site)}
            self._bytes_down += messages.size([own[name] for name in own if name != "kept"])
            return SiteRequest(site, None, None, own | {"ticket": handles[site]})

        reducers = {**spec.reducers, "says": reducer}
        answers = self._deliver(call, reducers, sites, request_for)
        protocol.require_sites(needed, answers.metadata, sites)
        new_handles = answers.fields.get("ticket", {})
        handles |= new_handles
        for site, own in answers.metadata.items():
            self._bytes_up[site] += own["bytes"] - messages.size(new_handles.get(site, []))
        return answers.fields["says"], list(answers.metadata)
