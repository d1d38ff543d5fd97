"""Read and update ATC's state, at the coordinator and at a site. `ATC.start` lists its entries.

A site's briefing is what it is sent once, when the second stage begins: its decoder from Assign,
and the synthetic set.
"""

from collections.abc import Mapping
from typing import Any

from potluck.core.errors import abbreviate
from potluck.core.messages import Message
from potluck.core.run_warnings import warn
from potluck.core.strategy import Site, State
from potluck.core.weights import Weights
from potluck.strategies.atc.pretext import PRETEXT_PARTS
from potluck.strategies.atc.settings import PretextTask


def stored_model(state: State, site: str) -> Weights:
    """Return the coordinator's copy of a site's model, with any parts that only Assign shares."""
    model: Weights = state.models.get(site) or state.weights | state.spare
    return model


def site_model(state: State, site: str) -> Weights:
    """Return the coordinator's copy of a site's model, without parts that only Assign shares."""
    return stored_model(state, site).only(state.weights)


def site_arguments(state: State, site: str) -> dict[str, Message]:
    """Return what a site is sent in the second stage: its model and, once, its briefing."""
    arguments: dict[str, Message] = {"weights": site_model(state, site)}
    if site not in state.briefed:
        decoder = pretext_weights(state.spare | stored_model(state, site), "denoising")
        arguments["briefing"] = {"decoder": decoder, "synthetic": state.synthetic}
    return arguments


def pretext_weights(weights: Weights, *tasks: PretextTask) -> Weights:
    """Return the weights that these pretext tasks train besides the encoder."""
    prefixes = tuple(prefix for task in tasks for prefix in PRETEXT_PARTS[task])
    return weights.only({name for name in weights if name.startswith(prefixes)})


def mean_decoder(state: State) -> Weights:
    """Return the mean of the decoders that Assign trained, which is empty if it trained none."""
    return pretext_weights(state.spare, "denoising")


def mark_briefed(state: State, sites: Mapping[str, Any]) -> State:
    """Return the state with a note that these sites have their decoder and the synthetic set."""
    return state.replace(briefed=sorted({*state.briefed, *sites}))


def warn_of_untrained_tasks(state: State, round: int) -> None:
    """Warn of sites that took part in Assign, but in no round of the second stage.

    The warning names the round, because it is kept when the run is given more rounds.
    """
    assigned = {site for entry in state.clusters for sites in entry["clusters"] for site in sites}
    if idle := sorted(assigned.difference(state.briefed)):
        warn(
            f"By round {round}, these sites had taken part only in Assign, so no round had trained "
            f"their own task: {abbreviate(idle)}. Raise rounds, or set personal.finetune."
        )


def store_briefing(site: Site, briefing: Message) -> None:
    """Store the decoder and the synthetic set that a site is sent.

    If the site is sent a decoder a second time, it keeps the one that it has trained since.
    """
    if briefing and briefing["decoder"] and "has_decoder" not in site.state:
        site.private, site.state["has_decoder"] = briefing["decoder"], True
    if briefing and briefing["synthetic"]:
        site.state["synthetic"] = briefing["synthetic"]
