"""Access control: what one member may see of one run, and do to it."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from potluck.network.coordinator.store import CoordinatorStore
from potluck.network.coordinator.store.runs import SiteApproval, StoredRun
from potluck.network.protocol import EVERYONE, RIGHTS, Member, Offer, Right


class RunAccess:
    """One member's rights to one run.

    The rights come from the current permissions of the run's datasets, so an owner can withdraw
    them at any time. If a name has passed to a new holder since the run was submitted, the run
    still means the former holder by it, and the new holder gets nothing from that name.
    """

    def __init__(self, store: CoordinatorStore, run: StoredRun, member: Member) -> None:
        self.run = run
        self.member = member
        self.folder = store.run_folder(run.id)
        self.former_holders = store.former_holders.of_run(run.id)
        self._name = None if member.name in self.former_holders else member.name
        """The name by which the run knows the member, or None if it means somebody else by it."""
        self._store = store

    # These two are read only when they are needed, because they grow with the number of sites and
    # every site makes requests about the run.
    @cached_property
    def approvals(self) -> dict[str, SiteApproval]:
        """Each site's decision on the run, in the order in which the sites were asked."""
        return self._store.runs.stands(self.run.id)

    @cached_property
    def _offers(self) -> dict[str, Offer | None]:
        return {**self._store.datasets.asked_for(self.run.order), **self.former_holders}

    @property
    def is_asked(self) -> bool:
        """Whether the member is one of the sites that the run asks to take part."""
        return self._name is not None and self._store.runs.asks(self.run.id, self._name)

    @property
    def is_submitter(self) -> bool:
        """Whether the member submitted the run."""
        return self._name == self.run.order.submitter

    @property
    def is_given_code(self) -> bool:
        """Whether the run's author shares its code with the member, or the run has no code."""
        return self.run.order.shares_code_with(self._name or EVERYONE)

    @property
    def may_control(self) -> bool:
        """Whether the member may cancel or resume the run."""
        return self.is_submitter or self.member.role == "administrator"

    @property
    def may_see(self) -> bool:
        """Whether the member may know that the run exists.

        It may if it controls the run, is one of its sites, or has a right to any of its results.
        """
        if self.may_control or self.is_asked:
            return True
        result_rights = [right for right in RIGHTS if right != "train"]
        return any(self.has_right(right, s) for s in self.approvals for right in result_rights)

    @property
    def may_read_code(self) -> bool:
        """Whether the member may read the run's code.

        An administrator always may, because an administrator must approve code before it runs at
        the coordinator.
        """
        return self.may_control or self.is_given_code

    @cached_property
    def contributors(self) -> list[str]:
        """The sites whose data may be in the run's results."""
        return [site for site, approval in self.approvals.items() if approval.took_part]

    def has_right(self, right: Right, site: str) -> bool:
        """Return whether the member has a right to the dataset that a site brings to the run."""
        if (offer := self._offers.get(site)) is None:
            return False
        return self._name == site or offer.permissions.grants(right, self.member.name)

    def withholding(self, right: Right) -> list[str]:
        """Return the contributing sites that deny the member a right.

        A member has a right to a joint result, such as the model, only if this list is empty.
        """
        return [site for site in self.contributors if not self.has_right(right, site)]


def visible_runs(
    store: CoordinatorStore, member: Member, runs: Iterable[StoredRun]
) -> Iterator[RunAccess]:
    """Yield the member's access to each of the runs that it may see."""
    for run in runs:
        access = RunAccess(store, run, member)
        if access.may_see:
            yield access
