"""A deployment whose processes kill themselves in the middle of a round, at chosen points."""

import json
import os
import signal

from potluck.core import disk
from potluck.engine.rounds.checkpoints import Checkpoints
from potluck.engine.rounds.journal import JOURNAL
from potluck.network.coordinator.validation import ValidatedReply
from potluck.network.site.outbox import ReplyOutbox
from support.deployment import Forked, run_command, wait_until

POINTS = ("while adding", "before the sync", "before the journal", "before the offer")
SITE_POINTS = ("with no old reply", "with no weights")


def die_once(point, log):
    """Kill this process, unless a file beside its log shows that it has died at this point."""
    if not (marker := log.with_name(point)).exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def run_dying_coordinator(arguments, log, environment):
    """Run a coordinator that kills itself once at each of `POINTS`, in rounds 1 to 4."""
    read, wait, sync, append = ValidatedReply.read, Checkpoints.wait, disk.sync, disk.append
    waiting_for = []

    def reading(reply, site):
        if site == "south" and "delta" in read(reply, site).fields:
            die_once("while adding", log)
        return read(reply, site)

    def waiting(checkpoints):
        """The run calls this between saving the next round's weights and offering them."""
        waiting_for[:] = [round := checkpoints.rounds_done]
        wait(checkpoints)
        if round == 4:
            die_once("before the offer", log)

    def syncing(path):
        if path.name == ".round-2.safetensors.draft":
            wait_until(lambda: waiting_for == [2])
            die_once("before the sync", log)
        sync(path)

    def appending(path, data):
        if path.name == JOURNAL and json.loads(data)["record"]["round"] == 3:
            wait_until(lambda: waiting_for == [3])
            die_once("before the journal", log)
        return append(path, data)

    ValidatedReply.read, Checkpoints.wait = reading, waiting
    disk.sync, disk.append = syncing, appending
    run_command(arguments, log, environment)


def run_dying_site(arguments, log, environment):
    """Run a site that kills itself once at each of `SITE_POINTS`, in rounds 5 and 6."""
    drop, keep = ReplyOutbox.drop_other_rounds, ReplyOutbox.keep

    def dropping(outbox, job):
        drop(outbox, job)
        if job.round == 5:
            die_once("with no old reply", log)

    def keeping(outbox, job, reply):
        if job.round == 6:
            die_once("with no weights", log)
        return keep(outbox, job, reply)

    ReplyOutbox.drop_other_rounds, ReplyOutbox.keep = dropping, keeping
    run_command(arguments, log, environment)


class Dying(Forked):
    """Its coordinator and its site "south" kill themselves."""

    def entry_point(self, name):
        dying = {"coordinator": run_dying_coordinator, "south": run_dying_site}
        return dying.get(name, run_command)
