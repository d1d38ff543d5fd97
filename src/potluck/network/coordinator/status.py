"""Builds a run's status for a member: its state, and which sites it waits for and why."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from potluck.core.errors import InputError, abbreviate
from potluck.core.progress import PeerProgress
from potluck.engine.recipes.settings import NETWORK_TABLES
from potluck.network.coordinator.access import RunAccess
from potluck.network.coordinator.attendance import Attendance
from potluck.network.coordinator.redaction import visible_warnings
from potluck.network.coordinator.runner import CANNOT_WRITE, RunThread
from potluck.network.coordinator.scheduler import RunScheduler
from potluck.network.coordinator.store.runs import SiteApproval
from potluck.network.protocol import ENDED_STATES, RunState, RunStatus, SiteStatus


def run_status(scheduler: RunScheduler, access: RunAccess, with_sites: bool = True) -> RunStatus:
    """Return a run's status, without what is withheld from the member.

    If `with_sites` is false, the list of sites is left empty. That is much faster for a large run.
    """
    run = access.run
    runner = scheduler.runners.get(run.id)
    state, detail = _shown_state(scheduler, runner, access)
    epoch = runner.backend.epoch if runner and state == "running" else None
    peers = epoch.peers() if epoch else {}
    loss = runner.loss if runner else None
    if (peers or loss is not None) and access.withholding("metrics"):
        loss = None
        peers = {site: record.model_copy(update={"loss": None}) for site, record in peers.items()}
    held_up_by = runner.backend.held_up_by if runner and state == "running" else []
    if held_up_by:
        detail = _describe_hold_up(held_up_by, access, scheduler)
    is_moving = run.state == state and not held_up_by
    settings = run.order.recipe.get("federation", {})
    has_rounds = not (settings.get("evaluates") or settings.get("checks_only"))
    return RunStatus(
        id=run.id,
        state=state,
        detail=detail,
        submitter=run.order.submitter,
        dataset=abbreviate(run.order.datasets, 4),
        created=datetime.fromtimestamp(run.submitted, UTC).isoformat(timespec="seconds"),
        rounds=run.order.recipe["rounds"] if has_rounds else 0,
        rounds_done=runner.rounds_done if runner else run.rounds_done,
        loss=loss,
        sites=_site_statuses(scheduler, runner, access, state, peers) if with_sites else [],
        seconds_left=runner.eta.seconds_left() if runner and is_moving else None,
        progress=epoch.progress() if epoch else None,
        warnings=visible_warnings(access),
        is_analysis=has_rounds and run.order.recipe.keys().isdisjoint(NETWORK_TABLES),
        held_up_by=held_up_by,
    )


def _site_statuses(
    scheduler: RunScheduler,
    runner: RunThread | None,
    access: RunAccess,
    state: RunState,
    peers: Mapping[str, PeerProgress],
) -> list[SiteStatus]:
    """Return what each site is doing in a run. `peers` has the sites' last reports of progress."""
    revoked = scheduler.store.members.revoked()
    sites, reasons = [], _reasons_for_absence(access.folder) if state in ENDED_STATES else {}
    for site, approval in access.approvals.items():
        if site in revoked:
            late, doing = state not in ENDED_STATES, "was revoked"
        elif state in ENDED_STATES:
            late, doing = False, _describe_part(access, site)
            if doing != "took part" and site in reasons:
                doing = f"{doing}. {reasons[site]}"
        else:
            late, doing = _site_activity(scheduler, runner, site, approval)
        sites.append(
            SiteStatus(
                name=site,
                verdict=approval.verdict.state,
                late=late,
                doing=doing,
                rounds_missed=runner.backend.attendance.rounds_missed(site) if runner else 0,
                log=approval.log if approval.log and access.has_right("logs", site) else "",
                progress=peers.get(site),
            )
        )
    return sites


def _shown_state(
    scheduler: RunScheduler, runner: RunThread | None, access: RunAccess
) -> tuple[RunState, str]:
    """Return the state that members are shown for a run, and the reason for that state.

    It can differ from the stored state. For example, a run is shown as paused while the disk is
    full.
    """
    run = access.run
    if run.state in ENDED_STATES and scheduler.is_writing(run):  # its last model is not yet written
        return "running", "It is ending."
    if runner and (runner.paused or scheduler.has_recent_write_failure):
        return "paused", CANNOT_WRITE
    if run.state == "waiting" and run.awaits_code_approval:
        return "waiting", f"An administrator has yet to approve its code: potluck approve {run.id}"
    if run.state == "waiting":
        return "waiting", scheduler.obstacles.get(run.id) or _describe_approvals(access)
    if run.state == "queued":
        return "queued", "It starts when one of the runs before it has ended."
    return run.state, run.detail


def _describe_approvals(access: RunAccess) -> str:
    """Return how many sites have approved a waiting run, and how many it needs."""
    quorum = access.run.order.recipe.get("federation", {}).get("quorum")
    approved = sum(approval.verdict.state == "approved" for approval in access.approvals.values())
    needed = f"It needs {quorum or 'all'}."
    if quorum and approved >= quorum:
        needed = "It waits for running sites to decide, until federation.deadline if that is set."
    return f"{approved} of {len(access.approvals)} sites have approved. {needed}"


def _describe_hold_up(sites: list[str], access: RunAccess, scheduler: RunScheduler) -> str:
    """Say which absent sites a running run waits for, and what their owners must do."""
    approving = {s for s, own in access.approvals.items() if own.verdict.state == "approved"}
    sentences, is_online = [], scheduler.jobs.is_online
    if stuck := [site for site in sites if site in approving and is_online(site)]:
        sentences.append(f"It waits for {abbreviate(stuck)}, where the site's log shows a fault.")
    if offline := [site for site in sites if site in approving and not is_online(site)]:
        who = (
            "which is offline. Its owner" if len(offline) == 1 else "which are offline. Each owner"
        )
        sentences.append(f"It waits for {abbreviate(offline)}, {who} must start the site again.")
    if withdrawn := [site for site in sites if site not in approving]:
        sentences.append(f"It waits for {abbreviate(withdrawn)} to approve it again.")
    return " ".join(sentences)


def _describe_part(access: RunAccess, site: str) -> str:
    """Say what part a site had in a run that has ended."""
    if not access.approvals[site].took_part:
        return "took no part"
    path, rounds = access.folder / "out" / "summary.json", access.run.rounds_done
    try:
        trained = _rounds_trained(path, path.stat().st_mtime_ns).get(site, rounds)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        # A run that only checks data has no summary. A damaged one is reported when it is pulled.
        return "took part"
    if trained >= rounds:
        return "took part"
    return f"trained in {trained:,} of {rounds:,} rounds" if trained else "trained in no round"


def _reasons_for_absence(folder: Path) -> dict[str, str]:
    """Return why sites were left out of an ended run, or of some of its rounds."""
    attendance = Attendance(folder)
    with suppress(InputError):  # a damaged file must not hide the status of every run
        attendance.load()
    return {site: absence.reason for site, absence in attendance.absences.items()}


@lru_cache(maxsize=1024)
def _rounds_trained(summary: Path, modified: int) -> dict[str, int]:
    """Return how many rounds each site trained in. `modified` renews the cached result."""
    sites = json.loads(summary.read_bytes())["sites"]
    return {name: int(s["rounds_trained"]) for name, s in sites.items() if "rounds_trained" in s}


def _site_activity(
    scheduler: RunScheduler, runner: RunThread | None, site: str, approval: SiteApproval
) -> tuple[bool, str]:
    """Return whether a site is late in an unfinished run, and a phrase for what it is doing.

    A site is late if it owes an approval or a reply, is offline, or missed its last call.
    """
    jobs, verdict = scheduler.jobs, approval.verdict
    slot = runner.backend.slots.get(site) if runner else None
    if verdict.state == "declined":
        return True, f"declined. {verdict.reason}".strip()
    if slot and slot.reply:
        return False, "has replied"
    if not jobs.is_online(site):
        return True, f"offline: not heard from for {jobs.seconds_since_contact(site):.0f} s"
    attendance = runner.backend.attendance if runner else None
    absence = attendance.absences.get(site) if attendance else None
    if attendance and absence and site in attendance.barred:
        return True, f"is left out. {absence.reason}"
    if obstacle := jobs.obstacle(site):
        return True, obstacle
    if verdict.state == "pending":
        return True, f"has not approved. {verdict.reason}".strip()
    if runner and not jobs.has_made_contact(site):
        return True, "not heard from since the coordinator started"
    if slot is None:
        if attendance and absence and site in attendance.missed_last_call:
            return True, f"missed its last call: {absence.reason}"
        return False, "waits for its next job" if runner else "approved"
    if slot.failure:
        return True, f"failed. {slot.failure}"
    if slot.refusal:
        return True, slot.refusal
    if slot.epoch and site in slot.epoch.refusals:
        return True, slot.epoch.refusals[site]
    # A site with only one job is not busy elsewhere. Testing that first saves a query of the store.
    if runner and jobs.job_count(site) > 1 and runner.backend.membership.is_busy_elsewhere(site):
        return True, f"busy with another run, and will then work on round {slot.job.round}"
    activity = jobs.activity(site)  # as of its last heartbeat, which may be before this job
    suffix = "" if activity in ("", "idle") else f": {activity}"
    return True, f"working on round {slot.job.round}{suffix}"
