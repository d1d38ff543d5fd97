"""The back end that reaches real sites: it offers each a job, and waits for enough replies."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Thread

from potluck.core import disk, messages
from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.core.run_warnings import warn
from potluck.core.setup import Agreement
from potluck.core.steps import Reducer
from potluck.core.transport import Call, PartialAggregate, SiteRequest
from potluck.network import transfer
from potluck.network.coordinator.attendance import Attendance
from potluck.network.coordinator.jobs import JobSlot
from potluck.network.coordinator.membership import MembershipChanged, RunMembership
from potluck.network.coordinator.progress import EpochTracker
from potluck.network.coordinator.running_total import RunningTotal
from potluck.network.coordinator.validation import (
    MAX_WEIGHT,
    FieldCheck,
    ReplyValidator,
    ValidatedReply,
    absurd_replies,
    layouts_in,
    shape_mismatches,
)
from potluck.network.protocol import Blob, Job
from potluck.protections.compression.protection import uncompressed_shapes
from potluck.protections.secure_aggregation.journal import SecureSumJournal
from potluck.protections.secure_aggregation.validation import masked_reply_bytes
from potluck.training.settings import LocalSettings

REPLY_ALLOWANCE_BYTES = 64 * 2**20
SHARED_FILE_BYTES = 2**20
"""The size of a call's arguments above which sparing a download is worth a file for each site."""
RECHECK_SECONDS = 0.25
"""Replies wake a run at once. This is only how soon it notices a deadline or a silent site."""


class RemoteBackend:
    """Delivers one run's calls to real sites, as jobs that the sites fetch."""

    def __init__(self, membership: RunMembership, folder: Path) -> None:
        self.sites: list[str] = []
        self.sizes: Mapping[str, int] = {}
        self.slots: Mapping[str, JobSlot] = {}
        """Each site's job and reply in the call that is in progress."""
        self.position = (0, 0)
        """The round of the latest call, and that call's number within the round."""
        self.epoch: EpochTracker | None = None
        """The sites' progress in the last call that had a goal."""
        self.local: LocalSettings | None = None
        self.has_own_rounds = False
        """Whether the submitter's own code runs the rounds. If so, replies may have any shape."""
        self.fingerprints: dict[str, str] = {}
        self.attendance = Attendance(folder.parent)
        self.held_up_by: list[str] = []
        """The absent sites without which the call in progress cannot get enough replies."""
        self.last_held_up = 0.0
        """When absent sites last held up a call, by `time.monotonic`."""
        self.field_checks: dict[str, FieldCheck] = {}
        """Extra checks of a reply's fields, by the step's name."""
        self.setup_replies: dict[str, list[tuple[str, ValidatedReply]]] = {}
        """Each site's steps and replies during set-up, kept to find a faulty site."""
        self.wait_for_commit: Callable[[], None] = lambda: None
        """Returns once the last round is on disk. No site is offered a job before that."""
        self._replaced: set[str] = set()
        """The sites that failed in this round, and in whose place others are drawn."""
        self.membership = membership
        self.journal = SecureSumJournal(folder.parent / "journal")
        self._folder = folder
        self._calls = folder / "call"
        self._cleaning: Thread | None = None
        """The thread that deletes the last call's files, while the run goes on with its total."""
        self._agreed: tuple[Blob, Path] | None = None
        self._agreed_by_site: dict[str, tuple[Blob, Path]] = {}

    @property
    def absent(self) -> set[str]:
        """The sites that a round may do without. There are none unless the run has a quorum."""
        if not self.membership.settings.quorum:
            return set()
        return self.membership.absent(self.sites) | self._replaced

    def end_round(self) -> None:
        """Let all sites be drawn for the next round."""
        self._replaced = set()

    def setup(self, agreed: Agreement | None) -> None:
        """Set the agreement that is sent with every job from now on.

        The agreement is what the sites settled on during set-up, such as labels and scaling.
        Passing None starts set-up again.
        """
        self._agreed = None if agreed is None else _write_blob(agreed, self._folder / "agreed")
        self._agreed_by_site, self.setup_replies = {}, {}
        disk.remove(self._folder / "heard")

    def setup_group(self, sites: list[str], agreed: Agreement) -> None:
        """Give one group's `sites` only `agreed`, which is that group's part of the agreement."""
        published = _write_blob(agreed, self._folder / f"agreed-{_json_digest(sites)}")
        self._agreed_by_site |= dict.fromkeys(sites, published)

    def deliver(
        self,
        call: Call,
        reducers: Mapping[str, Reducer],
        blocks: list[list[str]],
        request_for: Callable[[str], SiteRequest],
    ) -> Iterator[PartialAggregate]:
        """Offer each site its job, wait for enough replies, and yield their total.

        A block is a list of sites whose replies are combined together. `reducers` says how to
        combine each field of a reply, and `request_for` returns the part of the call that is
        particular to one site.
        """
        if self._cleaning:
            self._cleaning.join()
        call, request_for = _with_split_apart(call, request_for)
        try:
            shared = _write_blob(call.send, self._calls / "shared")
            # A site that gets a job deletes what it would need to repeat the round before.
            self.wait_for_commit()
            self.position = (call.round, call.number)
            if call.until:
                self.epoch = EpochTracker(
                    call.round, call.until, None if self.has_own_rounds else self.local
                )
            sites = [site for block in blocks for site in block]
            self.slots = {
                site: self._make_slot(call, reducers, shared, request_for(site)) for site in sites
            }
            total = RunningTotal(reducers, blocks)
            replies = self._collect(call, total)
            if self._agreed is None:
                replies = {
                    site: self._keep_setup_reply(site, call, reply)
                    for site, reply in replies.items()
                }
            yield total.finish(replies)
        finally:
            self.slots, self.held_up_by = {}, []
            # A late upload may still be writing. What it leaves goes after the next call.
            clean = partial(shutil.rmtree, self._calls, ignore_errors=True)
            self._cleaning = Thread(target=clean, daemon=True)
            self._cleaning.start()

    def leave_out(self, reasons: Mapping[str, str]) -> None:
        """Leave these sites out of the whole run, because their data does not fit it."""
        self.sites = [site for site in self.sites if site not in reasons]
        self.attendance.bar(reasons)

    def _keep_setup_reply(self, site: str, call: Call, reply: ValidatedReply) -> ValidatedReply:
        """Move a reply out of its call's folder, which is deleted when the call ends."""
        (folder := self._folder / "heard").mkdir(exist_ok=True)
        kept = replace(reply, path=reply.path.replace(folder / reply.path.name))
        self.setup_replies.setdefault(site, []).append((call.step, kept))
        return kept

    def _make_slot(
        self,
        call: Call,
        reducers: Mapping[str, Reducer],
        shared: tuple[Blob, Path],
        request: SiteRequest,
    ) -> JobSlot:
        """Make one site's job, with the limits and checks for its reply."""
        folder = self._calls / _json_digest(request.site)
        arguments = (
            [shared, _write_blob(request.send, folder / "own")] if request.send else [shared]
        )
        own = self._agreed_by_site.get(request.site, self._agreed)
        agreed = None if call.kind == "count" else own
        work = {
            "run": self.membership.run,
            "step": call.step,
            "round": call.round,
            "number": call.number,
            "base": request.base,
            "committed": request.committed,
            "agreed": agreed and agreed[0].model_dump(),
            "arguments": [blob.model_dump() for blob, _ in arguments],
            "until": call.until and call.until.model_dump(),
        }
        epoch = self.epoch if call.until else None
        small = {
            blob.digest: path for blob, path in arguments if blob.size <= transfer.INLINE_BYTES
        }
        enclosed = {digest: path.read_bytes().hex() for digest, path in small.items()}
        salt = self.membership.job_salt
        job_id = _json_digest([salt, work] if salt else work)
        job = Job.model_validate(work | {"id": job_id, "enclosed": enclosed})
        uncompressed = uncompressed_shapes(reducers)
        sent = [call.send, request.send, uncompressed]
        if self.has_own_rounds and call.kind == "train":
            validator = ReplyValidator(call.step, reducers, frozenset(), MAX_WEIGHT)
        else:
            rows = epoch.most_samples if epoch else max(1, self.sizes.get(request.site, 0))
            validator = ReplyValidator(
                call.step, reducers, layouts_in(sent), rows, self.field_checks.get(call.step)
            )
        sent_bytes = sum(blob.size for blob, _ in arguments) + messages.size(uncompressed)
        sent_bytes += masked_reply_bytes(reducers)
        return JobSlot(
            job,
            blobs={blob.digest: path for blob, path in [*arguments, *filter(None, [agreed])]},
            folder=folder / job.id,
            max_bytes=REPLY_ALLOWANCE_BYTES + 2 * len(reducers) * sent_bytes,
            inspect=validator.inspect,
            epoch=epoch,
        )

    def _collect(self, call: Call, total: RunningTotal) -> dict[str, ValidatedReply]:
        """Offer the jobs, wait for enough replies, and record which sites missed the call.

        Meanwhile, the replies that have arrived are added to `total`.
        """
        membership, started = self.membership, time.monotonic()
        needed = self._replies_needed(call)
        with membership.waiting(), membership.jobs.offering(self.slots):
            while True:
                is_behind = total.add_arrived(self.slots, self.absent, RECHECK_SECONDS)
                with membership.jobs.changed:
                    replies = self._accepted_replies(call, needed, time.monotonic() - started)
                    if replies is not None:
                        missing = {s: self._why_missing(s) for s in self.slots if s not in replies}
                        break
                    if not is_behind:
                        membership.jobs.changed.wait(RECHECK_SECONDS)
        self.fingerprints |= {site: reply.fingerprint for site, reply in replies.items()}
        self.attendance.note_answers(replies)
        for site, reason in missing.items():
            self.attendance.note_miss(site, call.round, reason)
        if self._agreed is None and missing:
            # A site that cannot even count its rows may only lack its file for now.
            if call.kind != "count":
                failed = [s for s in missing if self.slots[s].failure or self.slots[s].refusal]
                self.attendance.bar({site: missing[site] for site in failed})
            self.sites = [site for site in self.sites if site not in missing]
            # Set-up starts again, because the whole agreement must come from one set of sites.
            raise MembershipChanged
        if self._agreed is None:  # the run cannot spare these sites, which may make others fail
            for site, reason in absurd_replies(replies).items():
                warn(f"Site {site!r}: Its data may spoil the run, because {reason}.", site=site)
        return replies

    def _why_missing(self, site: str) -> str:
        """Return why a site has no reply to the call in progress, in whole sentences."""
        slot, membership, jobs = self.slots[site], self.membership, self.membership.jobs
        if reason := slot.failure or slot.refusal:
            return reason
        if site not in membership.approving:
            return "Its owner withdrew the approval."
        if not jobs.is_online(site):
            return "It was offline."
        if obstacle := jobs.obstacle(site):
            return f"It {obstacle.rstrip('.')}."
        if membership.is_busy_elsewhere(site):
            return "It was busy with another run."
        return "It did not reply in time."

    def _replies_needed(self, call: Call) -> int:
        """Return the fewest replies with which the run can go on."""
        settings, asked = self.membership.settings, len(self.slots)
        if self._agreed is None:
            # Once a secure sum has been made, every site must reply. A second sum that lacked a
            # site would reveal that site's statistics, as the difference between the two sums.
            return asked if self.journal.agreeing_sites() else settings.needed(asked)
        if settings.quorum and call.needed is not None:
            return call.needed
        if settings.quorum and call.kind != "train":
            # A run does not wait for ever for an evaluation, or for a late site's row counts.
            return 0
        return settings.needed(asked)

    def _accepted_replies(
        self, call: Call, needed: int, seconds: float
    ) -> dict[str, ValidatedReply] | None:
        """Return the replies to go on with, or None if the call must wait longer."""
        membership, slots = self.membership, self.slots
        membership.refresh()
        for site in membership.revoked & slots.keys():
            slots[site].reply, slots[site].failure = None, "It was revoked."
        failed = {site: slot.failure for site, slot in slots.items() if slot.failure}
        self._redraw_if_short(call, needed, failed)
        if len(slots) - len(failed) < needed:
            site, failure = next(iter(failed.items()))
            raise RunError(f"Site {site!r} failed in round {call.round}. {failure}")
        replies = {site: slot.reply for site, slot in slots.items() if slot.reply}
        working = [site for site, slot in slots.items() if slot.is_open and not slot.refusal]
        if call.until and self.epoch:
            self.epoch.note_replies({site: r.metadata["examples"] for site, r in replies.items()})
            working = self.epoch.worth_waiting_for(working)
        absent = membership.absent(working)
        expected = len(working) - len(absent)
        self.held_up_by = sorted(absent) if len(replies) + expected < needed else []
        if self.held_up_by:
            self.last_held_up = time.monotonic()
        if len(replies) < needed or not membership.settings.is_over(expected, seconds):
            return None
        self._refuse(replies, shape_mismatches(replies))
        # The submitter's own rounds may average anything, at any scale.
        if membership.settings.quorum and not (self.has_own_rounds and call.kind == "train"):
            absurd = absurd_replies(replies)
            if self._agreed is not None or len(replies) - len(absurd) >= needed:
                self._refuse(replies, absurd)
        return replies if len(replies) >= needed else None

    def _refuse(self, replies: dict[str, ValidatedReply], reasons: Mapping[str, str]) -> None:
        """Take the replies of the sites in `reasons` out of `replies`, and fail their jobs."""
        for site, reason in reasons.items():
            del replies[site]
            slot = self.slots[site]
            slot.reply, slot.failure = None, f"Its reply was refused: {reason}."

    def _redraw_if_short(self, call: Call, needed: int, failed: Mapping[str, str]) -> None:
        """Start a round again with other sites, if those that were drawn cannot make the quorum.

        A site is replaced at most once in a round, so this ends even if a strategy calls the same
        sites again.
        """
        slots, membership = self.slots, self.membership
        is_drawn = call.kind == "train" and call.needed is None and len(slots) < len(self.sizes)
        if not (is_drawn and membership.settings.quorum):
            return
        unable = membership.absent(s for s, slot in slots.items() if slot.is_open) | failed.keys()
        if len(slots) - len(unable) >= needed or unable <= self._replaced:
            return
        if len(self.sizes.keys() - self.absent - unable) >= len(slots):
            for site in unable:
                self.attendance.note_miss(site, call.round, self._why_missing(site))
            self._replaced |= unable
            raise MembershipChanged


def _with_split_apart(
    call: Call, request_for: Callable[[str], SiteRequest]
) -> tuple[Call, Callable[[str], SiteRequest]]:
    """Move the name of the split to evaluate from a large call to each site's request.

    The file of an evaluation's weights is then that of the next training call, so a site downloads
    it only once. Other arguments stay, because older sites look for some in the shared file.
    """
    rest = dict(call.send)
    split = rest.pop("split", None)
    if not isinstance(split, str) or messages.size(rest) <= SHARED_FILE_BYTES:
        return call, request_for

    def request_with_split(site: str) -> SiteRequest:
        request = request_for(site)
        return replace(request, send={"split": split, **request.send})

    return replace(call, send=rest), request_with_split


def _write_blob(message: Message, path: Path) -> tuple[Blob, Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    disk.remove(path)
    messages.save(message, path)
    return transfer.describe_file(path), path


def _json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
