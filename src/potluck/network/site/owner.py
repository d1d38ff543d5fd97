"""A data owner's commands: register data, grant rights, pin keys, and decide on runs."""

import logging
import re
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import Timeout

from potluck.core.errors import InputError, abbreviate, suggest
from potluck.core.validation import validate as validate_settings
from potluck.network.client import match_run_id
from potluck.network.connection import CoordinatorUnreachable
from potluck.network.home import MemberHome
from potluck.network.identity import key_fingerprint
from potluck.network.protocol import (
    EVERYONE,
    RIGHTS,
    Dataset,
    DatasetPart,
    Member,
    Offer,
    Permissions,
    validate_input,
)
from potluck.network.site.approval import RunRequest
from potluck.network.site.policy import (
    OwnerDemands,
    PinnedKey,
    RegisteredDataset,
    edit_policy,
    read_policy,
)
from potluck.network.site.policy_sync import PolicySync, pin_first_seen
from potluck.network.site.registration import describe_dataset
from potluck.network.site.storage import ENDED_FILE
from potluck.network.site.versions import version_in_use

log = logging.getLogger(__name__)


def read_datasets(
    home: MemberHome,
    assignments: Mapping[DatasetPart, Sequence[str]],
    reading: Any,
    description: Path | None,
    column_changes: Mapping[str, list[str]] | None = None,
) -> dict[str, RegisteredDataset]:
    """Read the datasets that the owner names, and return them by name, without registering them.

    `assignments` holds `NAME=PATH` texts for each part: train, validation and test.
    `column_changes` holds the lists given as `--keep`, `--drop` and `--not-ids`. If no data is
    named, they apply to the site's only dataset.
    """
    sources: dict[str, dict[DatasetPart, str]] = {}
    for part, texts in assignments.items():
        for text in texts:
            name, _, source = text.partition("=")
            if not source:
                raise InputError(f"Give data as NAME=PATH, as in heart=heart.csv, not {text!r}.")
            parts = sources.setdefault(name, {})
            if parts.setdefault(part, source) != source:
                raise InputError(f"The {part} part of {name!r} is given twice.")
    known = read_policy(home).datasets
    if column_changes and not sources and len(known) == 1:
        sources = {name: {} for name in known}
    if (reading or description or column_changes) and not sources:
        raise InputError("Say which data that is about, with --data NAME=PATH.")
    try:
        about = description.read_text(encoding="utf-8-sig") if description else None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {description} as UTF-8 text: {error}") from error
    return {
        name: describe_dataset(name, parts, reading, about, known.get(name), column_changes)
        for name, parts in sources.items()
    }


class SiteOwner:
    """Changes a site's policy, which is what its owner has decided, and tells the coordinator.

    Every change takes effect at the site first, even if the coordinator cannot be reached.
    """

    def __init__(self, home: MemberHome) -> None:
        home.require_owner()
        self.home = home
        self.policy_sync = PolicySync(home, home.connect())

    @property
    def is_running(self) -> bool:
        """Whether the site's process, which `potluck site start` begins, is running."""
        try:
            with self.home.site_lock().acquire(blocking=False):
                return False
        except Timeout:
            return True

    def add(
        self,
        datasets: Mapping[str, RegisteredDataset],
        models: Mapping[str, Path | None],
        outside: Mapping[str, Path | None],
    ) -> None:
        """Register datasets, base models, and other files or addresses.

        A dataset that is registered again keeps its permissions, advance approvals and demands.
        """
        with edit_policy(self.home) as policy:
            for name, registered in datasets.items():
                policy.register(name, registered)
            policy.models |= models
            policy.outside |= outside
        self._tell_coordinator()

    def runs_on_old_versions(self, dataset: str) -> dict[str, int]:
        """Return the unfinished runs that use an earlier version of a dataset, with that version.

        Runs whose version has been withdrawn are left out.
        """
        history, runs = read_policy(self.home).history_of(dataset), {}
        for order in sorted(self.home.path.glob("runs/*/order.json")):
            folder = order.parent
            version = version_in_use(folder)
            if version is None or version in (history.current, *history.withdrawn):
                continue
            is_on_dataset = self.policy_sync.request(folder.name).dataset == dataset
            if is_on_dataset and not (folder / ENDED_FILE).exists():
                runs[folder.name] = version
        return runs

    def withdraw_old_versions(self, dataset: str | None) -> dict[str, int]:
        """Leave every run that uses an earlier version of a dataset, and return those runs."""
        name = read_policy(self.home).find_dataset(dataset).public.name
        before = self.runs_on_old_versions(name)
        with edit_policy(self.home) as policy:
            policy.histories[name] = policy.history_of(name)
            policy.histories[name].withdraw_old()
        self._tell_coordinator()
        return before

    def remove(self, name: str) -> None:
        """Unregister whatever has that name: a dataset, a base model, or an address or file."""
        with edit_policy(self.home) as policy:
            known = [*policy.datasets, *policy.models, *policy.outside]
            only_here = name in known and name not in policy.datasets
            for registry in (policy.datasets, policy.models, policy.outside):
                registry.pop(name, None)
        try:
            withdrawn = not only_here and self.policy_sync.withdraw(name)
        except CoordinatorUnreachable as error:
            raise CoordinatorUnreachable(
                f"{error} It is removed here. The running site will tell the coordinator, or "
                "else repeat this later."
            ) from error
        if not withdrawn and name not in known:
            raise InputError(f"Nothing is registered as {name!r}. {suggest(name, known)}")
        self._tell_coordinator()

    def allow(
        self,
        member: str,
        dataset: str | None,
        rights: Sequence[str],
        standing: bool,
        key: str | None,
    ) -> RegisteredDataset:
        """Give a member exactly these rights to a dataset.

        `standing` approves the member's runs in advance. `key` is the fingerprint of the only key
        that the site will accept for the member.
        """
        if unknown := set(rights) - set(RIGHTS):
            raise InputError(f"{min(unknown)!r} is not a right. {suggest(min(unknown), RIGHTS)}")
        if standing and "train" not in rights:
            raise InputError("Only those who may train can have their runs approved in advance.")
        pinned = _parse_fingerprint(member, key) if key is not None else None
        with edit_policy(self.home) as policy:
            registered = policy.find_dataset(dataset)
            lists = {
                right: _set_listed(names, member, right in rights)
                for right, names in registered.public.permissions
            }
            permissions = validate_input(Permissions, **lists)
            registered.public = registered.public.model_copy(update={"permissions": permissions})
            registered.standing = _set_listed(registered.standing, member, standing)
            if pinned:
                policy.pins[member] = PinnedKey(fingerprint=pinned, confirmed=True)
        self._tell_coordinator()
        if member != EVERYONE:
            self._warn_of_unknown_member(member, pinned)
            if rights:
                self._extend_to_new_holder(registered.public, member, pinned)
        return registered

    def _extend_to_new_holder(self, dataset: Dataset, member: str, pinned: str | None) -> None:
        """Put a name's rights in force, if the coordinator has suspended them for a new holder.

        That needs the fingerprint `pinned` of the new holder's key. Without it, this only warns.
        """
        connection = self.policy_sync.connection
        with suppress(CoordinatorUnreachable):
            offers = connection.ask(
                "GET", "/datasets", list[Offer], params={"site": self.home.name}
            )
            own = (o for o in offers if (o.site, o.name) == (self.home.name, dataset.name))
            if any(member in names for offer in own for _, names in offer.permissions):
                return
            members = connection.ask("GET", "/members", list[Member])
            if (member, pinned) in {(m.name, key_fingerprint(m.key)) for m in members}:
                self.policy_sync.renew_rights(dataset, member)
            else:
                log.warning(
                    "The name %s has a new holder, who does not have these rights yet. Have them "
                    "read out their key from `potluck whoami`, and give it with --key.",
                    member,
                )

    def demand(
        self, dataset: str | None, changes: Mapping[str, Any], dropped: Sequence[str]
    ) -> RegisteredDataset:
        """Change the protections that the owner demands of every run on a dataset.

        `changes` sets demands and `dropped` names demands to withdraw. All other demands stay.
        """
        with edit_policy(self.home) as policy:
            registered = policy.find_dataset(dataset)
            kept = {key: value for key, value in registered.demands if key not in dropped}
            demands = registered.demands = validate_settings(OwnerDemands, kept | dict(changes))
            if changes.keys() & {"unit", "delta"} and not (demands.epsilon or demands.budget):
                raise InputError("--unit and --delta qualify an ε. Give --epsilon or --budget.")
        if changes or dropped:
            self._tell_coordinator()
        return registered

    def pin(self, member: str, key: str) -> str:
        """Accept only this key for a member, and return its fingerprint in the usual form."""
        pinned = _parse_fingerprint(member, key)
        with edit_policy(self.home) as policy:
            policy.pins[member] = PinnedKey(fingerprint=pinned, confirmed=True)
        self._tell_coordinator()
        self._warn_of_unknown_member(member, pinned)
        return pinned

    def unpin(self, member: str) -> None:
        with edit_policy(self.home) as policy:
            if policy.pins.pop(member, None) is None:
                raise InputError(f"No key is pinned for {member!r}. {suggest(member, policy.pins)}")
        self._tell_coordinator()

    def require_pins(self, required: bool) -> None:
        """Set whether the site joins secure sums only with sites whose keys the owner pinned."""
        with edit_policy(self.home) as policy:
            policy.pinned_only = required
        self._tell_coordinator()

    def pending(self) -> list[RunRequest]:
        """Return the runs that wait for the owner."""
        verdicts = self.policy_sync.sync()
        return [
            self.policy_sync.request(run) for run, v in verdicts.items() if v.state == "pending"
        ]

    def approve(self, prefix: str, code: str | None) -> RunRequest:
        """Approve the run whose id starts with `prefix`.

        If the run brings code that is not approved yet, `code` must be its digest.
        """
        request = self._find(prefix)
        with edit_policy(self.home) as policy:
            policy.decisions[request.id] = True
            if (verdict := request.judge(policy)).state == "declined":
                raise InputError(f"Run {request.id} cannot run here. {verdict.reason}")
            if code is not None and code != request.signed.order.code:
                raise InputError(f"{code} is not the digest of the code of run {request.id}.")
            if obstacle := request.obstacle(policy):
                raise InputError(obstacle)
            if code:
                policy.code = sorted({*policy.code, code})
            if request.judge(policy).state != "approved":
                raise InputError(
                    f"Run {request.id} carries code. Read it (see `potluck site pending`), and "
                    "give its digest with --code."
                )
            pin_first_seen(policy, request)
        self._tell_coordinator()
        return request

    def decline(self, prefix: str) -> RunRequest:
        """Decline a run. This also withdraws any approval of it, and of its code."""
        request = self._find(prefix)
        with edit_policy(self.home) as policy:
            policy.decisions[request.id] = False
            if bundle := request.signed.bundle:
                policy.code = [code for code in policy.code if code != bundle.digest]
        self._tell_coordinator()
        return request

    def export(self, prefix: str, target: Path, merge: bool = False) -> int:
        """Write the site's own model of a run to a new folder, and return the model's round."""
        from potluck.engine.results.models import TrainedModel  # which loads PyTorch
        from potluck.network.site.personal_model import write_personal_model_folder

        with tempfile.TemporaryDirectory(prefix="potluck-") as scratch:
            write_personal_model_folder(self._find(prefix), Path(scratch, "model"))
            model = TrainedModel.open(Path(scratch))
            model.export(target, merge)
        return int(model.card["round"])

    def _find(self, prefix: str) -> RunRequest:
        """Return the run whose id starts with `prefix`.

        Runs that were already fetched come first, so that declining does not need the coordinator.
        """
        known = [path.parent.name for path in self.home.path.glob("runs/*/order.json")]
        if not any(run.startswith(prefix) for run in known):
            known = [assignment.run for assignment in self.policy_sync.assignments()]
        return self.policy_sync.request(match_run_id(prefix, known))

    def _warn_of_unknown_member(self, name: str, pinned: str | None) -> None:
        """Warn if nobody has joined under a name, or if its key is not the pinned one.

        Neither is an error: rights can be given before a member joins, or gets a new key.
        """
        with suppress(CoordinatorUnreachable):
            ask = partial(self.policy_sync.connection.ask, "GET", "/members", list[Member])
            members = ask(params={"name": name}) or ask()  # the warning lists them all
            keys = {member.name: key_fingerprint(member.key) for member in members}
            if name not in keys:
                log.warning("Nobody has joined as %r yet. Members: %s.", name, abbreviate([*keys]))
            elif pinned not in (None, keys[name]):
                log.warning(
                    "The coordinator has another key for %s, which this site will not accept.", name
                )

    def _tell_coordinator(self) -> None:
        try:
            self.policy_sync.sync()
        except CoordinatorUnreachable as error:
            log.warning("%s The change is in force here; the running site will pass it on.", error)


def _parse_fingerprint(member: str, key: str) -> str:
    digits = re.sub(r"[\s:-]", "", key.lower())
    if member == EVERYONE or not re.fullmatch("[0-9a-f]{32}", digits):
        raise InputError("Give one member's fingerprint, as `potluck whoami` prints it.")
    return "-".join(textwrap.wrap(digits, 4))


def _set_listed(names: list[str], name: str, present: bool) -> list[str]:
    """Return the sorted names, with `name` added if `present` is true, and otherwise removed."""
    return sorted({*names, name} if present else set(names) - {name})


def list_pins(owner: SiteOwner) -> dict[str, Any]:
    """Return each other member's key fingerprint, and whether the owner has confirmed it.

    A key is "pinned" if the owner confirmed it, and "first-seen" if the site saved the first key
    that it saw. An "unpinned" key has only been reported by the coordinator.
    """
    policy, at_coordinator = read_policy(owner.home), {}
    with suppress(CoordinatorUnreachable):
        joined = owner.policy_sync.connection.ask("GET", "/members", list[Member])
        at_coordinator = {
            member.name: key_fingerprint(member.key) for member in joined if not member.revoked
        }
    members = {}
    for name in sorted((policy.pins.keys() | at_coordinator.keys()) - {owner.home.name}):
        if pin := policy.pins.get(name):
            key, state = pin.fingerprint, "pinned" if pin.confirmed else "first-seen"
        else:
            key, state = at_coordinator[name], "unpinned"
        differs = at_coordinator.get(name, key) != key
        members[name] = {"fingerprint": key, "state": state, "differs": differs}
    return {"require": policy.pinned_only, "members": members}
