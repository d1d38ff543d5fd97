"""Keeps the coordinator's record of a site in step with the site's own policy."""

from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote

from potluck.core.errors import InputError
from potluck.network.connection import Connection, RequestRefused
from potluck.network.home import MemberHome
from potluck.network.identity import key_fingerprint
from potluck.network.protocol import (
    UNFINISHED_STATES,
    Assignment,
    Dataset,
    Offer,
    Permissions,
    Verdict,
    Work,
)
from potluck.network.site.approval import RunRequest
from potluck.network.site.pins import follow_key_changes
from potluck.network.site.policy import PinnedKey, SitePolicy, edit_policy, read_policy
from potluck.network.site.replays import reopen_if_done
from potluck.network.site.storage import record_sent


class PolicySync:
    """Tells the coordinator which datasets a site has, and which runs it approves or declines."""

    def __init__(self, home: MemberHome, connection: Connection) -> None:
        self.home = home
        self.connection = connection
        self._published: dict[str, Dataset] = {}
        self._requests: dict[str, RunRequest] = {}

    def request(self, run: str) -> RunRequest:
        """Return a run's signed request, and download it if the site does not have it yet."""
        if run not in self._requests:
            self._requests[run] = RunRequest(self.home, self.connection, run)
        return self._requests[run]

    def assignments(self) -> list[Assignment]:
        """Return the runs that ask this site to take part."""
        return self.connection.ask("GET", "/work", Work).runs or []

    def publish(self, policy: SitePolicy) -> None:
        """Send the description of each dataset that has changed since it was last sent."""
        for name, registered in policy.datasets.items():
            if self._published.get(name) != registered.public:
                record_sent(self.home, "dataset", **registered.public.model_dump())
                self.connection.tell("POST", "/datasets", registered.public)
                self._published[name] = registered.public

    def renew_rights(self, dataset: Dataset, member: str) -> None:
        """Have the coordinator apply a dataset's permissions to the new holder of a name.

        It does so once the site has published the dataset without the name, and then with it.
        """
        lists = {right: [n for n in names if n != member] for right, names in dataset.permissions}
        without = dataset.model_copy(update={"permissions": Permissions(**lists)})
        for version in (without, dataset):
            record_sent(self.home, "dataset", **version.model_dump())
            self.connection.tell("POST", "/datasets", version)

    def withdraw(self, dataset: str) -> bool:
        """Withdraw a dataset from the coordinator, and return whether it was offered there."""
        self._published.pop(dataset, None)
        if is_offered := dataset in self._offered_datasets():
            self._send_withdrawal(dataset)
        return is_offered

    def withdraw_strays(self) -> None:
        """Withdraw the datasets that the coordinator still lists, but the site no longer has."""
        # Ask before reading the policy. A dataset that is being added is then in both or only in
        # the policy, and is never withdrawn by mistake.
        offered = self._offered_datasets()
        for dataset in sorted(offered - read_policy(self.home).datasets.keys()):
            self._published.pop(dataset, None)
            self._send_withdrawal(dataset)

    def forget(self) -> None:
        """Make the next `publish` send every dataset again.

        The coordinator may have been restored from a backup that lacks some of them.
        """
        self._published.clear()

    def tell(self, run: str, verdict: Verdict) -> None:
        record_sent(self.home, "verdict", run=run, **verdict.model_dump())
        self.connection.tell("PUT", f"/runs/{run}/verdict", verdict)

    def review(self, assignments: list[Assignment]) -> dict[str, Verdict]:
        """Return the verdict on each unfinished run.

        Any verdict that differs from the coordinator's record is sent to it.
        """
        verdicts = {}
        for assignment in assignments:
            if assignment.state in UNFINISHED_STATES:
                verdict = verdicts[assignment.run] = self._verdict(self.request(assignment.run))
                if verdict != assignment.verdict:
                    self.tell(assignment.run, verdict)
        return verdicts

    def sync(self) -> dict[str, Verdict]:
        """Publish the datasets, and return the verdict on each unfinished run."""
        self.publish(read_policy(self.home))
        return self.review(self.assignments())

    def _offered_datasets(self) -> set[str]:
        # A coordinator of the first release ignores `site`, and lists the datasets of all sites.
        own = {"site": self.home.name}
        offers = self.connection.ask("GET", "/datasets", list[Offer], params=own)
        return {offer.name for offer in offers if offer.site == self.home.name}

    def _send_withdrawal(self, dataset: str) -> None:
        record_sent(self.home, "withdrawal", name=dataset)
        try:
            self.connection.tell("DELETE", f"/datasets/{quote(dataset)}")
        except RequestRefused as error:
            # The running site and its owner's command may both be withdrawing it.
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def _verdict(self, request: RunRequest) -> Verdict:
        """Return the site's verdict on a run: approved, declined or pending.

        The owner may have approved the submitter's runs in advance without pinning a key for the
        submitter. In that case the key that signed this run is pinned first. If the submitter has
        replaced a pinned key, the pin is moved first.
        """
        with suppress(InputError):  # the verdict reports an order that cannot be read
            submitter, key = request.signed.order.submitter, key_fingerprint(request.signed.key)
            follow_key_changes(self.home, self.connection, submitter, key)
            reopen_if_done(request)
        policy = read_policy(self.home)
        verdict = request.judge(policy)
        if verdict.state != "declined":
            order = request.signed.order
            standing = policy.datasets[request.dataset].approves_in_advance(order.submitter)
            if standing and order.submitter not in policy.pins:
                with edit_policy(self.home) as policy:
                    pin_first_seen(policy, request)
                return request.judge(policy)
        return verdict


def pin_first_seen(policy: SitePolicy, request: RunRequest) -> None:
    """Save the key that signed a run as the only one that the site accepts for its submitter.

    The key is marked as not confirmed by the owner. A key that is already saved for the submitter
    is kept.
    """
    pin = PinnedKey(fingerprint=key_fingerprint(request.signed.key), confirmed=False)
    policy.pins.setdefault(request.signed.order.submitter, pin)
