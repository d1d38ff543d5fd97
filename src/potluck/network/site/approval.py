"""A run that asks for this site's data, and the site's own verdict on it."""

from functools import cached_property
from typing import TYPE_CHECKING

from filelock import FileLock
from pydantic import ValidationError

from potluck.core import disk
from potluck.core.errors import InputError, abbreviate
from potluck.network.allowlist import ResourceAllowlist
from potluck.network.connection import Connection
from potluck.network.home import MemberHome
from potluck.network.identity import key_fingerprint
from potluck.network.orders import SignedOrder
from potluck.network.protocol import RUN_HAS_ENDED, Right, Verdict
from potluck.network.site.policy import SitePolicy
from potluck.network.site.storage import ENDED_FILE, REOPENED_FILE, run_folder
from potluck.network.site.versions import WITHDRAWN, uses_withdrawn_version

if TYPE_CHECKING:  # PyTorch is loaded only when a run's recipe is read
    from potluck.engine.recipes.recipe import Recipe
    from potluck.network.recipes import ReceivedRecipe

AWAITS_OWNER = "Its owner has yet to decide."
AWAITS_OWNER_AGAIN = (
    "It was done, but the coordinator asks for it again, as after a restore from a backup. Its "
    "owner has yet to approve that."
)


class OrderAtSite:
    """A submitter's signed request for a run (its order), as it applies to one site."""

    def __init__(self, signed: SignedOrder, site: str) -> None:
        self.signed = signed
        self.site = site

    @cached_property
    def recipe(self) -> "ReceivedRecipe":
        from potluck.network.recipes import ReceivedRecipe

        return ReceivedRecipe(self.signed)

    @property
    def dataset(self) -> str:
        """The name of the dataset that the site is asked for."""
        return self.signed.order.dataset_at(self.site)


class RunRequest(OrderAtSite):
    """A submitter's signed request for a run (its order), as this site has stored it.

    The order is downloaded once and kept, so the site runs exactly what its owner approved.
    """

    def __init__(self, home: MemberHome, connection: Connection, run: str) -> None:
        self.home = home
        self.connection = connection
        self.id = run
        self.folder = run_folder(home, run)
        path = self.folder / "order.json"
        if not path.exists():
            signed = connection.ask("GET", f"/runs/{run}/order", SignedOrder)
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(home.path / "policy.lock"):  # the owner's command may be fetching it too
                if not path.exists():
                    disk.write_text(path, signed.model_dump_json())
        try:
            signed = SignedOrder.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{path} is damaged. Delete it, and it is fetched again.") from error
        super().__init__(signed, home.name)

    def judge(self, policy: SitePolicy) -> Verdict:
        """Return the site's verdict on the run, which depends only on the site's own files.

        The verdict's reason is sent to the coordinator.
        """
        try:
            self._check_rights(policy)
        except InputError as error:
            return Verdict(state="declined", reason=f"{error!s:.1000}")
        if obstacle := self.obstacle(policy):
            return Verdict(reason=f"{obstacle:.1000}")
        order = self.signed.order
        has_standing_approval = (
            policy.datasets[self.dataset].approves_in_advance(order.submitter)
            and order.submitter in policy.pins
            and not needs_explicit_approval(self.recipe.preview, self.home.name)
        )
        if not (policy.decisions.get(self.id) or has_standing_approval):
            is_reopened = (self.folder / REOPENED_FILE).exists()
            return Verdict(reason=AWAITS_OWNER_AGAIN if is_reopened else AWAITS_OWNER)
        if order.code is not None and order.code not in policy.code:
            return Verdict(reason="Its owner has yet to approve the run's code.")
        return Verdict(state="approved")

    def obstacle(self, policy: SitePolicy) -> str | None:
        """Return what the owner would have to install or allow first, if anything."""
        try:
            self.recipe.check_machine(
                ResourceAllowlist(policy.models, policy.outside, self.home.name)
            )
            self._check_publishing(policy)
            self._check_pins(policy)
        except InputError as error:
            return str(error)
        return None

    def _check_pins(self, policy: SitePolicy) -> None:
        """Refuse secure sums with a site whose key is unconfirmed, if the owner forbids those."""
        others = [site for site in self.signed.order.sites if site != self.home.name]
        needs_pins = policy.pinned_only and self.recipe.preview.aggregation.secure
        if needs_pins and (unconfirmed := policy.unconfirmed(others)):
            raise InputError(
                f"Its owner has yet to pin the keys of {abbreviate(unconfirmed)}. "
                "See `potluck site pins`."
            )

    def _check_publishing(self, policy: SitePolicy) -> None:
        """Refuse a run that publishes a model or metrics that its submitter has no right to see.

        The submitter can read whatever the run sends to a repository or to Weights & Biases.
        """
        order, recipe = self.signed.order, self.recipe.preview
        needs: list[tuple[Right, object, str]] = [
            ("download", recipe.hub, "publishes the model"),
            ("metrics", recipe.tracking.wandb, "logs metrics to Weights & Biases"),
        ]
        permissions = policy.datasets[self.dataset].public.permissions
        is_own = order.submitter == self.home.name
        for right, is_used, action in needs:
            if is_used and not (is_own or permissions.grants(right, order.submitter)):
                raise InputError(
                    f"The run {action}, and {order.submitter} lacks this site's {right} "
                    "permission. See `potluck site allow`."
                )

    def _check_rights(self, policy: SitePolicy) -> None:
        """Refuse a run that is forged, has ended, is not permitted, or fails an owner's demand."""
        order, site = self.signed.order, self.home.name
        is_our_federation = order.coordinator == self.home.membership.address.identity
        if self.signed.id != self.id or not is_our_federation or not order.asks(site):
            raise InputError("The signed order is for another run, federation or site.")
        if (self.folder / ENDED_FILE).exists():
            raise InputError(RUN_HAS_ENDED)
        registered = policy.datasets.get(self.dataset)
        if registered is None:
            raise InputError(f"The site has no dataset {self.dataset!r}.")
        expected_key: str | None
        if order.submitter == site:
            expected_key = key_fingerprint(self.home.key.public)
        elif registered.public.permissions.grants("train", order.submitter):
            expected_key = pin.fingerprint if (pin := policy.pins.get(order.submitter)) else None
        else:
            raise InputError(f"{order.submitter} may not train on {self.dataset!r}.")
        if expected_key not in (None, key_fingerprint(self.signed.key)):
            raise InputError(f"The run is not signed with the key pinned for {order.submitter}.")
        if policy.decisions.get(self.id) is False:
            raise InputError("Its owner said no.")
        if uses_withdrawn_version(self.folder, policy, self.dataset):
            raise InputError(WITHDRAWN)
        self.recipe.check_schema(registered.public, site)
        registered.demands.check(self.recipe.preview, site, order.sites)
        if not registered.is_rehearsal:
            registered.demands.check_leaves(self.recipe.preview)


def needs_explicit_approval(recipe: "Recipe", site: str) -> bool:
    """Return whether the owner must approve a run even if its submitter is approved in advance.

    The owner must do so if the run gives the site's rows away, or shows the site's model updates to
    another site.
    """
    validator = recipe.contributions.validator if recipe.contributions else None
    shows_updates = validator is not None and validator != site
    shows_rows = bool(recipe.strategy.strategy_traits().row_exposure)
    return shows_rows or shows_updates
