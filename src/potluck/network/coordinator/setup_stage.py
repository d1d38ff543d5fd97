"""The set-up of a real run, which starts again without any site that it cannot use."""

import logging
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from potluck.core.errors import PotluckError, RunError, SiteDataError
from potluck.core.run_warnings import RunWarning, listening, warn
from potluck.core.transport import Backend
from potluck.engine.recipes.recipe import Recipe
from potluck.network.coordinator.backend import RemoteBackend
from potluck.network.coordinator.faulty_sites import find_faulty_sites
from potluck.network.coordinator.membership import MembershipChanged
from potluck.network.protocol import Offer
from potluck.network.schemas import compare_schemas
from potluck.tasks.checks.steps import first_fault_by_site

log = logging.getLogger(__name__)

T = TypeVar("T")

UNUSABLE_STATISTICS = "Its reply was refused: what it says of its data makes no sense."


class SetupStage:
    """The stage before a run's first round, in which its sites agree on their data."""

    def __init__(self, recipe: Recipe, backend: RemoteBackend) -> None:
        self._recipe = recipe
        self._backend = backend
        self._settings = recipe.federation

    def leave_out_unfit(self, offers: Mapping[str, Offer]) -> None:
        """Leave out the sites whose registered columns do not fit, if the quorum allows that.

        This asks no site anything. So it works under secure aggregation too, where no site can be
        left out of the set-up once a sum has been made.
        """
        if not self._settings.quorum:
            return
        faults = compare_schemas(self._recipe, list(offers), list(offers.values())).faults
        reasons = first_fault_by_site(faults)
        if agreeing := self._backend.journal.agreeing_sites():
            reasons = {site: text for site, text in reasons.items() if site not in agreeing}
        if self._can_spare(reasons):
            self._backend.leave_out(reasons)

    def run(self, agree: Callable[[Backend], T]) -> T:
        """Call `agree`, start again each time that a site is left out, and warn of those sites."""
        while True:
            self._backend.setup(None)
            warnings: list[RunWarning] = []
            try:
                with listening(warnings.append):
                    result = agree(self._backend)
                break
            except MembershipChanged:
                pass
            except Exception as error:
                if not self._leave_out_culprits(agree, error):
                    self._warn(warnings)
                    raise
            # The other sites' warnings may stem from comparing them with a site that is now gone.
            gone = self._backend.attendance.absences
            _repeat([warning for warning in warnings if warning.site in gone])
        self._warn(warnings)
        return result

    def _leave_out_culprits(self, agree: Callable[[Backend], object], error: Exception) -> bool:
        """Leave out the sites that made `agree` raise `error`, and return whether that was done."""
        backend = self._backend
        # Secure aggregation masks each reply, and a second sum without a site would unmask it.
        if isinstance(error, OSError | sqlite3.Error) or self._recipe.aggregation.secure:
            return False
        is_explained = isinstance(error, PotluckError)
        if is_explained and not self._settings.tolerates_bad_data(len(backend.sites) - 1):
            return False
        if isinstance(error, SiteDataError):
            reasons = error.reasons
        else:
            reason = f"Its data does not fit the run. {error}"
            culprits = find_faulty_sites(agree, backend.setup_replies)
            reasons = dict.fromkeys(culprits, reason if is_explained else UNUSABLE_STATISTICS)
        if reasons and not is_explained:
            log.warning("A run cannot use what %s sent: %r", list(reasons), error)
            if len(backend.sites) - len(reasons) < self._settings.needed(len(backend.sites)):
                raise RunError(f"Site {min(reasons)!r} failed in round 0. {UNUSABLE_STATISTICS}")
        elif reasons.keys().isdisjoint(backend.sites) or not self._can_spare(reasons):
            return False
        backend.leave_out(reasons)
        return True

    def _can_spare(self, sites: Mapping[str, str]) -> bool:
        others = sum(site not in sites for site in self._backend.sites)
        return self._settings.tolerates_bad_data(others)

    def _warn(self, warnings: Sequence[RunWarning]) -> None:
        """Give the warnings of the last attempt, and one for each site that was left out."""
        _repeat(warnings)
        for site, absence in self._backend.attendance.absences.items():
            warn(f"Site {site!r} was left out as the run began. {absence.reason}", site=site)


def _repeat(warnings: Sequence[RunWarning]) -> None:
    for warning in warnings:
        warn(warning.text, site=warning.site)
