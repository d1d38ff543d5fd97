"""The protection that turns each call into a secure sum, and its phases at a site."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.core.reducers import Gather
from potluck.core.steps import Reply, StepSpec, engine_step, engine_step_spec
from potluck.core.strategy import Site
from potluck.core.transport import PartialAggregate
from potluck.data.sites import COMMON_TEST
from potluck.protections.base import (
    Arguments,
    Delivery,
    NoiseShareReply,
    ProtectedRound,
    ProtectedSite,
    Protection,
)
from potluck.protections.secure_aggregation import encoding
from potluck.protections.secure_aggregation.journal import SecureSumJournal
from potluck.protections.secure_aggregation.key_store import KeyStore, SimulatedKeyStore
from potluck.protections.secure_aggregation.protocol import (
    SUMS,
    SURVEY,
    VALUES,
    SecureSumParticipant,
)
from potluck.protections.secure_aggregation.summation import (
    ADVERTISEMENT,
    REPLY_HANDLE,
    TRAINING,
    SecureSummation,
    public_fields,
    summed_fields,
)
from potluck.protections.secure_aggregation.vectors import ModularSum

_PHASES = ("deal", SURVEY, VALUES, "confirm", "unmask")
_UNMASKED = "potluck.unmasked"
"""The argument by which a simulation asks for unmasked metrics of its common test set.

That test set belongs to no site, so there is nothing to hide.
"""


def call_label(state_version: str, step: str) -> str:
    """Return the text that names a call in signatures, and in a site's record of its sums."""
    return f"{state_version} {step}"


class SecureAggregation(Protection):
    """Masks the sites' replies, so that the coordinator learns only their sum.

    At a site it keeps the step's reply, and then takes part in the protocol's phases. At the
    coordinator it replaces the delivery of a call by a `SecureSummation`. The names of the phases'
    arguments and fields are part of the wire protocol, so they never change. Among them, a `ticket`
    is a handle from the key store.
    """

    name = "secure"
    loss_visibility = "summed"

    def __init__(
        self,
        quorum: int | None,
        *,
        key_store: KeyStore | None = None,
        journal: SecureSumJournal | None = None,
    ) -> None:
        """A real site gives its `key_store`, and a real coordinator its `journal`."""
        self._quorum = quorum
        self._is_simulated = key_store is None
        self._keys = key_store or SimulatedKeyStore()
        self._journal = journal

    def wraps(self, step: StepSpec) -> bool:
        return step.kind not in ("count", "protocol")

    def deliver(
        self,
        fed: ProtectedRound,
        delivery: Delivery,
        inner: Callable[[Delivery], PartialAggregate],
    ) -> PartialAggregate:
        if not delivery.request.step.reducers:
            return inner(delivery)
        if list(delivery.request.sites) == [COMMON_TEST]:
            send = {**delivery.call.send, _UNMASKED: True}
            return inner(replace(delivery, call=replace(delivery.call, send=send)))
        phases = {phase: engine_step_spec(getattr(self, phase)) for phase in _PHASES}
        return SecureSummation(fed, delivery, phases, self._quorum, self._journal).run()

    def answer(
        self,
        site: ProtectedSite,
        step: StepSpec,
        arguments: Arguments,
        inner: Callable[[Arguments], Reply],
    ) -> Reply:
        if _UNMASKED in arguments and site.name == COMMON_TEST and self._is_simulated:
            return inner({name: value for name, value in arguments.items() if name != _UNMASKED})
        fields = summed_fields(step)
        reply, training = inner(arguments), site.withhold_training()
        if not step.reducers:
            return reply
        demands = reply if isinstance(reply, NoiseShareReply) else NoiseShareReply(min_sites=0)
        shares = {
            field: step.reducers[field].add(None, reply.fields[field], site.name, reply.weight)
            for field in fields
        }
        parts = encoding.flatten_message(shares | {TRAINING: training})
        peaks = {
            name: max(peak, demands.ceiling)
            for name, peak in encoding.peak_magnitudes(parts).items()
        }
        participant = SecureSumParticipant(
            site.name, self._keys, {"numbers": list(parts["numbers"]), "peaks": peaks}
        )
        label = call_label(site.state_version, step.name)
        if step.kind == "train":
            self._keys.bind_update(label, parts)
        # The sites' statistics overlap, so all of them must come from one set of sites.
        agrees = step.kind == "setup"
        subjects = {sum: "agreement" if agrees else f"{label} {sum}" for sum in SUMS}
        advertisement = participant.advertise(
            label, subjects, max(demands.min_sites, self._keys.fewest())
        )
        handle = self._keys.keep(site.round, participant.memory)
        announcement = {
            "slots": encoding.tensor_slots(parts),
            "advert": advertisement,
            "ticket": handle,
        }
        kept = self._keys.keep(site.round, {"advert": advertisement, "parts": parts})
        public = {field: reply.fields[field] for field in public_fields(step)}
        return Reply(
            weight=reply.weight, **public, **{ADVERTISEMENT: announcement, REPLY_HANDLE: kept}
        )

    @engine_step("secure.deal", "protocol", ticket=Gather(), says=Gather())
    def deal(self, site: Site, ticket: Message, adverts: Mapping[str, Any], nonce: str) -> Reply:
        """Draw new mask seeds, and send an encrypted share of them to each site in the sum.

        The seeds of each session are stored under a new handle.
        """
        participant = self._participant(site, ticket)
        deal = participant.deal(adverts, nonce)
        return Reply(ticket=self._keys.keep(site.round, participant.memory), says=deal)

    @engine_step("secure.survey", "protocol", ticket=Gather(), says=ModularSum())
    def survey(self, site: Site, ticket: Message, deals: Mapping[str, Any], terms: Any) -> Reply:
        """Send the names of the reply's numbers and bounds on its tensors, all masked.

        Their sum over the sites decides how the values are encoded.
        """
        participant = self._participant(site, ticket)
        participant.accept(deals)
        vector = encoding.encode_survey(
            participant.memory["numbers"], participant.memory["peaks"], **terms
        )
        masked = participant.mask(SURVEY, vector, terms)
        return Reply(ticket=self._keys.keep(site.round, participant.memory, ticket), says=masked)

    @engine_step("secure.values", "protocol", ticket=Gather(), says=ModularSum())
    def values(self, site: Site, ticket: Message, kept: Message, terms: Any) -> Reply:
        """Send the masked values of the reply that the site has kept."""
        participant, held = self._participant(site, ticket), self._keys.fetch(kept)
        if held["advert"] != participant.memory["advert"]:  # one mask on two replies hides neither
            raise RunError("The coordinator asked for another reply than the one it had surveyed.")
        masked = participant.mask(VALUES, encoding.encode_values(held["parts"], terms), terms)
        return Reply(ticket=self._keys.keep(site.round, participant.memory, ticket), says=masked)

    @engine_step("secure.confirm", "protocol", says=Gather())
    def confirm(self, site: Site, ticket: Message, sum: str, survivors: Sequence[str]) -> Reply:
        """Sign the list of the sites whose inputs are in a sum."""
        return Reply(says=self._participant(site, ticket).confirm(sum, survivors))

    @engine_step("secure.unmask", "protocol", says=Gather())
    def unmask(
        self, site: Site, ticket: Message, sum: str, survivors: Sequence[str], signatures: Any
    ) -> Reply:
        """Reveal the key shares that unmask a sum, if enough sites have signed the same list."""
        return Reply(says=self._participant(site, ticket).unmask(sum, survivors, signatures))

    def _participant(self, site: Site, handle: Message) -> SecureSumParticipant:
        return SecureSumParticipant(site.name, self._keys, self._keys.fetch(handle))
