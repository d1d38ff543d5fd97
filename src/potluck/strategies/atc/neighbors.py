"""Choose each site's neighbours in ATC's second stage: the sites whose updates move its model."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from potluck.core.run_warnings import warn
from potluck.core.setup import Setup
from potluck.core.strategy import State
from potluck.core.weights import Weights
from potluck.strategies.atc.clustering import CosineDistances
from potluck.strategies.atc.settings import ContrastSettings

ALIKE_SHARE = 0.5
"""The least cosine of a site that counts as alike, as a share of the nearest site's cosine."""

CosineHistory: TypeAlias = dict[str, dict[str, list[float]]]
"""For each pair of sites, the mean cosine of their updates, and the number of rounds in it."""


class Neighborhood(NamedTuple):
    """One site's view of the sites of a round. Both members start with the site itself."""

    ranking: dict[str, float]
    """The distance to each site, from near to far."""
    neighbors: list[str]


def find_neighbors(
    settings: ContrastSettings, state: State, setup: Setup, updates: Mapping[str, Weights]
) -> tuple[State, dict[str, Neighborhood]]:
    """Return the next state, and the neighbourhood of each site that sent an update.

    A site with a stated number of neighbours gets the nearest sites of this round, as in the paper.
    Any other site gets those that have been alike so far, or the nearest half if the state keeps no
    history of cosines.
    """
    latest, so_far = CosineDistances.between(updates), None
    if hasattr(state, "cosines"):
        so_far, history = mean_distances(latest, state.cosines)
        state = state.replace(cosines=history)
    found = {}
    for site in updates:
        count = settings._stated_neighbors(site, setup)
        if so_far and not count:
            ranking = so_far.ranking(site)
            found[site] = Neighborhood(ranking, alike_sites(ranking))
        else:
            ranking = latest.ranking(site)
            nearest = list(ranking)[: count or math.ceil(len(updates) / 2)]
            found[site] = Neighborhood(ranking, nearest)
    return state, found


def mean_distances(
    latest: CosineDistances, history: CosineHistory
) -> tuple[CosineDistances, CosineHistory]:
    """Return each pair's mean distance over the rounds that it shared, and the new history.

    A negative cosine counts as 0. Once sites that share a model have fitted it, their updates
    cancel out and so point apart, however alike the sites are.
    """
    history, matrix = dict(history), np.zeros_like(latest.matrix)
    for row, site in enumerate(latest.sites):
        pairs = history[site] = dict(history.get(site, {}))
        for column, peer in enumerate(latest.sites):
            mean, rounds = pairs.get(peer, (0.0, 0))
            mean += (max(0.0, 1 - latest.matrix[row, column].item()) - mean) / (rounds + 1)
            pairs[peer], matrix[row, column] = [mean, rounds + 1], 1 - mean
    return CosineDistances(latest.sites, matrix), history


def alike_sites(ranking: Mapping[str, float]) -> list[str]:
    """Return a ranking's own site, and the sites that are about as similar as its nearest one.

    A site whose cosine is not positive is never among them.
    """
    (site, _), *others = ranking.items()
    cosines = {peer: 1 - distance for peer, distance in others if distance < 1}
    least = ALIKE_SHARE * max(cosines.values(), default=0)
    return [site, *(peer for peer, cosine in cosines.items() if cosine >= least)]


def warn_if_half_is_one_site(settings: ContrastSettings, setup: Setup) -> None:
    """Warn if a site's neighbours are the nearest half of a round, and that is the site alone."""
    stated = [settings._stated_neighbors(site, setup) for site in setup.sizes]
    if setup.cohort_size < 3 and None in stated:
        warn(
            f"With {setup.cohort_size} in a round, a site is its own only neighbour, and so trains "
            "its task alone. To average the sites, set strategy.contrast = false."
        )
