"""Secure aggregation at a site: it keeps its reply, and then takes part in the sums of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from potluck.aggregation.protection import Arguments, Declaration, Protection
from potluck.aggregation.reducers import Gather, Sum
from potluck.aggregation.secure import encoding
from potluck.aggregation.secure.demands import Demanding
from potluck.aggregation.secure.protocol import Member
from potluck.aggregation.secure.vectors import Wrapping
from potluck.core.errors import InputError, RunError
from potluck.core.messages import Message
from potluck.core.steps import Reply, step
from potluck.core.strategy import Site
from potluck.engine.secure.keeper import Keeper, Simulated
from potluck.engine.sitedata import COMMON_TEST

OPEN = {("task.survey", "header"), ("task.survey", "column")}
"""Gathered fields that travel as they are: column names, which a site has registered anyway."""
WITHHELD = {("evaluation.measure", "metrics")}
"""Gathered fields that a run can do without."""

TOLD, KEPT, TRAINING = "potluck.told", "potluck.kept", "potluck.training"
"""In place of a reply's fields: what may be said of them, and their ticket. And, among the fields
that are summed, the examples and the loss of the step's training."""
UNMASKED = "potluck.unmasked"
"""The argument by which a simulation asks for the metrics of its own test set, which is no site."""
VALUES = "values"
"""The stage of the sum of the values. Those before it are the attempts at the survey, by number."""
MOST_ATTEMPTS = 6


class TrainingSite(Site, Protocol):
    @property
    def stamp(self) -> str: ...
    def withhold_training(self) -> dict[str, float]: ...


class Secure(Protection):
    """Its coordinator's half is `Summation`, which stands between a round and its back end."""

    def __init__(self, quorum: int | None) -> None:
        self.quorum = quorum
        self.keeper: Keeper = Simulated()
        """A real site puts its own here."""

    def wraps(self, step: Declaration) -> bool:
        return step.name.partition(".")[0] not in (self.name, "census")

    def check(self, steps: Sequence[Declaration]) -> None:
        for declared in steps:
            summed_fields(declared)

    def answer(
        self,
        site: Site,
        step: Declaration,
        arguments: Arguments,
        inner: Callable[[Arguments], Reply],
    ) -> Reply:
        if UNMASKED in arguments and site.name == COMMON_TEST and type(self.keeper) is Simulated:
            return inner({name: value for name, value in arguments.items() if name != UNMASKED})
        fields, visit = summed_fields(step), cast(TrainingSite, site)
        reply, training = inner(arguments), visit.withhold_training()
        if not step.reducers:
            return reply
        demands = reply if isinstance(reply, Demanding) else Demanding(fewest=0)
        shares = {
            field: step.reducers[field].add(None, reply.fields[field], site.name, reply.weight)
            for field in fields
        }
        parts = encoding.take_apart(shares | {TRAINING: training})
        label = f"{visit.stamp} {step.name}"
        brief = {
            "label": label,
            # The sites' statistics overlap, so all of them must come from one set of sites.
            "subject": "agreement" if step.name.startswith("task.") else label,
            "fewest": max(demands.fewest, self.keeper.fewest()),
            "numbers": list(parts["numbers"]),
            "peaks": {k: max(peak, demands.ceiling) for k, peak in encoding.peaks(parts).items()},
        }
        told = {
            "slots": encoding.slots(parts),
            "fewest": brief["fewest"],
            "ticket": self.keeper.keep(site.round, brief),
        }
        kept = self.keeper.keep(site.round, {"label": label, "parts": parts})
        shown = {name: value for name, value in reply.fields.items() if (step.name, name) in OPEN}
        return Reply(weight=reply.weight, **shown, **{TOLD: told, KEPT: kept})

    @step(ticket=Gather(), says=Gather())
    def advertise(self, site: Site, ticket: Message, stage: int | str, nonce: str) -> Reply:
        """The nonce makes this a new job, for which new keys are drawn."""
        if stage not in (VALUES, *range(MOST_ATTEMPTS)):
            raise RunError(f"A secure sum has no stage {stage!r:.20}.")
        brief = self.keeper.fetch(ticket)
        member = Member(site.name, self.keeper, {"brief": brief, "stage": stage})
        subject = brief["subject"] + f" {stage}" * (brief["subject"] == brief["label"])
        advert = member.advertise(f"{brief['label']} {stage}", subject, brief["fewest"])
        return Reply(ticket=self.keeper.keep(site.round, member.memory), says=advert)

    @step(ticket=Gather(), says=Gather())
    def share(self, site: Site, ticket: Message, adverts: Mapping[str, Any]) -> Reply:
        return self._go_on(site, ticket, lambda member: member.share(adverts))

    @step(ticket=Gather(), says=Wrapping())
    def mask(
        self, site: Site, ticket: Message, boxes: Mapping[str, str], terms: Any, kept: Message
    ) -> Reply:
        def masked(member: Member) -> Message:
            brief, stage = member.memory["brief"], member.memory["stage"]
            if stage != VALUES:
                vector = encoding.survey(brief["numbers"], brief["peaks"], terms, stage)
            elif (held := self.keeper.fetch(kept))["label"] == brief["label"]:
                vector = encoding.encode(held["parts"], terms)
            else:
                raise RunError("The coordinator asked for the reply to another call.")
            return member.mask(boxes, vector, terms)

        return self._go_on(site, ticket, masked)

    @step(ticket=Gather(), says=Gather())
    def confirm(self, site: Site, ticket: Message, survivors: Sequence[str]) -> Reply:
        return self._go_on(site, ticket, lambda member: member.confirm(survivors))

    @step(ticket=Gather(), says=Gather())
    def unmask(self, site: Site, ticket: Message, signatures: Mapping[str, str]) -> Reply:
        return self._go_on(site, ticket, lambda member: member.unmask(signatures))

    def _go_on(self, site: Site, ticket: Message, phase: Callable[[Member], Message]) -> Reply:
        """What a site has settled is kept before its answer leaves."""
        member = Member(site.name, self.keeper, self.keeper.fetch(ticket))
        says = phase(member)
        return Reply(ticket=self.keeper.keep(site.round, member.memory, ticket), says=says)


def summed_fields(step: Declaration) -> list[str]:
    """The fields of a step that go into the secure sum. Any that cannot is refused."""
    fields = [field for field in step.reducers if (step.name, field) not in OPEN | WITHHELD]
    for field in fields:
        if not isinstance(reducer := step.reducers[field], Sum):
            raise InputError(
                f"aggregation.secure lets the coordinator see only sums, but the step {step.name} "
                f"hands it each site's own {field!r} ({type(reducer).__name__}). Use Sum or Mean "
                "there, or set secure = false."
            )
    return fields
