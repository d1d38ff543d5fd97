"""A site's rules for work that it is asked to do again, as after a restore of the coordinator."""

from typing import TYPE_CHECKING

from potluck.core.errors import RunError
from potluck.network.site.approval import RunRequest
from potluck.network.site.policy import edit_policy
from potluck.network.site.storage import ENDED_FILE, REOPENED_FILE

if TYPE_CHECKING:  # PyTorch is loaded only when a run's recipe is read
    from potluck.core.transport import SiteRequest
    from potluck.engine.sites.states import SiteStates


def reopen_if_done(request: RunRequest) -> None:
    """Let a run that was done train again, because the coordinator lists it as unfinished.

    The owner's approval has ended with the run, so only a standing approval still covers it. A run
    stays ended if it was cancelled, or if it is private and so has spent its ε.
    """
    ended = request.folder / ENDED_FILE
    if (
        not ended.exists()
        or ended.read_text() != "done"
        or "privacy" in request.signed.order.recipe
    ):
        return
    with edit_policy(request.home) as policy:
        if policy.decisions.get(request.id):
            del policy.decisions[request.id]
    (request.folder / REOPENED_FILE).touch()
    ended.unlink(missing_ok=True)  # the owner's command may be reopening it too


def require_state(states: "SiteStates", request: "SiteRequest") -> None:
    """Refuse a job that starts from a saved state which the site no longer has.

    The message names no path, so that the run's members may read it.
    """
    if not states.has(request):
        round = str(request.base).partition("-")[0]
        raise RunError(
            f"It no longer has the state that it saved in round {round}. A site keeps only its "
            "latest states, so the site and the coordinator cannot go on from backups of different "
            "moments. Submit a new run."
        )
