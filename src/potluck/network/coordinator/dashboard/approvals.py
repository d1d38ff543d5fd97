"""Who must act before a run can have them, and how. Nothing is approved from a browser."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from potluck.core.errors import abbreviate
from potluck.network.coordinator.access import Access
from potluck.network.coordinator.scheduler import Scheduler
from potluck.network.protocol import UNFINISHED

MOST_WAITS = 10


@dataclass(frozen=True)
class Wait:
    who: str
    why: str
    commands: tuple[str, ...] = ()
    is_yours: bool = False


def waits(server: Scheduler, access: Access) -> list[Wait]:
    """The viewer's own come first."""
    if access.run.state not in UNFINISHED:
        return []
    found = [*_at_the_coordinator(server, access), *_at_sites(server, access)]
    found.sort(key=lambda wait: not wait.is_yours)
    if rest := found[MOST_WAITS:]:
        return [*found[:MOST_WAITS], Wait("Other owners", f"They give {len(rest):,} more reasons.")]
    return found


def _at_the_coordinator(server: Scheduler, access: Access) -> Iterator[Wait]:
    run = access.run
    if run.awaits_code_approval:
        commands = f"potluck approve {run.id}", f"potluck approve {run.id} --code DIGEST"
        why = "The run's own code must be read and approved before it runs at the coordinator."
        yield Wait("An administrator", why, commands, access.member.role == "administrator")
    if obstacle := server.obstacles.get(run.id):
        yield Wait("The coordinator's operator", obstacle)


def _at_sites(server: Scheduler, access: Access) -> Iterator[Wait]:
    """Sites that wait for the same reason are named together."""
    run, revoked = access.run, server.store.members.revoked()
    alike = defaultdict(list)
    for site, stand in access.stands.items():
        if stand.verdict.state != "approved" and site not in revoked:
            alike[stand.verdict, site == access.member.name].append(site)
    approve = f"potluck site approve {run.id}" + " --code DIGEST" * bool(run.order.code)
    for (verdict, is_yours), sites in alike.items():
        who = f"The owner of {sites[0]}"
        if len(sites) > 1:
            who = f"{len(sites):,} owners: {abbreviate(sites, 6)}"
        if verdict.state == "declined":
            yield Wait(who, f"Declined. {verdict.reason}".strip())
        else:
            why = verdict.reason or "No answer has come. A site answers only while it runs."
            yield Wait(who, why, ("potluck site pending", approve), is_yours)
