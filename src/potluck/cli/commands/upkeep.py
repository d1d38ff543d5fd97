"""The commands that keep a federation going over years.

They are `backup`, `restore`, `delete`, `retention` and `replace-key`.
"""

import math
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from potluck.cli.options import HomePath, StorePath
from potluck.core.errors import InputError, abbreviate

if TYPE_CHECKING:
    from potluck.network.coordinator.restore import RestoreOutcome


def backup(
    file: Annotated[Path, Argument(metavar="FILE", help="The ZIP file to write. It must be new.")],
    store: StorePath = None,
) -> None:
    """Save the coordinator's members, runs and models in one file.

    The coordinator may be running meanwhile. The file holds its secret key and every model, and is
    not encrypted.
    """
    from potluck.network.coordinator.backup import write_backup
    from potluck.network.coordinator.store import store_path
    from potluck.tracking.terminal import print_result

    runs = write_backup(store_path(store), file)
    print_result(f"Wrote {file}. Runs: {runs:,}. Bytes: {file.stat().st_size:,}.")


def restore(
    backup: Annotated[
        Path,
        Argument(
            metavar="BACKUP",
            help="A file that `potluck backup` wrote, or a copy of the coordinator's folder.",
        ),
    ],
    replace: Annotated[
        bool,
        Option(
            "--replace",
            help="Replace the coordinator that the folder holds. Its files are set aside, and its "
            "later revocations, keys, permissions, cancellations and deletions are kept.",
        ),
    ] = False,
    store: StorePath = None,
) -> None:
    """Make the coordinator's folder again from a backup.

    Stop the coordinator first. When it starts again, each unfinished run goes on from the backup's
    round, or ends with the reason.
    """
    from potluck.network.coordinator.restore import restore_store
    from potluck.network.coordinator.store import store_path
    from potluck.tracking.terminal import print_notice, print_result

    outcome = restore_store(backup, path := store_path(store), replace)
    print_result(f"Restored {path} as it was at {outcome.made}.")
    for line in _describe_restore(outcome):
        print_notice(line)
    place = f" --store {shlex.quote(str(store))}" if store else ""
    print_notice(f"Next: potluck serve{place}, with its usual options, at {outcome.url}")


def _describe_restore(outcome: "RestoreOutcome") -> list[str]:
    if outcome.kept_later_changes:
        lines = ["Later changes of members, keys and permissions are kept, as are later deletions."]
    else:
        lines = [
            "All that happened later is forgotten. Before you start the coordinator, repeat each "
            "later `potluck revoke` and `potluck delete`. A member who has replaced its key since "
            "runs `potluck replace-key`, and one who has joined since needs a new invitation."
        ]
    lines.append("Unused invitations are withdrawn.")
    if outcome.unfinished:
        lines.append(
            f"These runs are back at the backup's round: {abbreviate(outcome.unfinished)}."
        )
    if outcome.lost:
        lines.append(f"These later runs are not in the backup: {abbreviate(outcome.lost)}.")
    if outcome.set_aside:
        lines.append(f"The replaced files are in {outcome.set_aside}. Delete it when all is well.")
    return lines


def delete(
    run: Annotated[str, Argument(metavar="RUN", help="The run's whole id.")],
    store: StorePath = None,
    home: HomePath = None,
) -> None:
    """Delete an ended run from the coordinator, with its models, metrics, recipe and code.

    This cannot be undone. A run's submitter or an administrator may do it, and the audit log
    records it. The runs of its folds are deleted too. Copies that members have pulled remain.
    """
    from potluck.network.admin import open_admin
    from potluck.tracking.terminal import print_result

    if not re.fullmatch("[0-9a-f]{16}", run):
        raise InputError("A deletion cannot be undone, so give all 16 characters of the run's id.")
    for deleted in open_admin(store, home).delete(run):
        print_result(f"Run {deleted} is deleted.")


def retention(
    days: Annotated[
        str | None,
        Argument(
            metavar="[DAYS]",
            help='The number of days, or "forever". Without it, the present period is shown.',
        ),
    ] = None,
    yes: Annotated[
        bool, Option("--yes", help="Set the period even though it deletes some runs at once.")
    ] = False,
    store: StorePath = None,
) -> None:
    """Set how long the coordinator keeps a run after it has ended.

    After that, the run is deleted as by `potluck delete`. By default, runs are kept for ever.
    """
    from potluck.network.coordinator import deletion
    from potluck.network.coordinator.store import CoordinatorStore, store_path
    from potluck.network.coordinator.store.members import OPERATOR
    from potluck.tracking.terminal import print_result

    coordinator = CoordinatorStore(store_path(store))
    if days is not None:
        period = _parse_days(days)
        if not yes and (expired := deletion.expired_runs(coordinator, period)):
            raise InputError(
                f"That would delete these runs at once: {abbreviate(expired)}. To do so, add --yes."
            )
        deletion.set_retention(coordinator, period, OPERATOR)
        deletion.apply_retention(coordinator)
    if (period := deletion.retention_days(coordinator)) is None:
        print_result("Runs are kept for ever.")
    else:
        print_result(f"A run is deleted {period:g} days after it has ended.")


def _parse_days(text: str) -> float | None:
    if text == "forever":
        return None
    try:
        days = float(text)
    except ValueError:
        days = math.nan
    if not 0 < days < math.inf:
        raise InputError(f'Give a number of days above 0, or "forever", not {text!r}.')
    return days


def replace_key(home: HomePath = None) -> None:
    """Replace your key by a new one, and keep your name and your rights.

    The old key stops working at once. Sites that have pinned it move to the new one by themselves.
    If you run a site, stop it first.
    """
    from potluck.network import key_replacement
    from potluck.network.home import MemberHome
    from potluck.network.identity import key_fingerprint
    from potluck.tracking.terminal import print_result

    member = MemberHome(home)
    if key_replacement.replace_key(member):
        print_result(f"{member.name} has a new key: {key_fingerprint(member.key.public)}")
    else:
        print_result("The coordinator had forgotten your present key, and now knows it again.")
