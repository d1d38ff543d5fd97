"""From the losses that updates lead to, to each site's share of the credit."""

from collections.abc import Mapping
from statistics import median

COPY = 0.98
"""The cosine with the last global update from which an update may be a copy of it."""


def copies(similarities: Mapping[str, float]) -> set[str]:
    """Where training is smooth, honest updates resemble the last one too, so a copy must also be
    much closer to it than the others are."""
    found = set()
    for site, own in similarities.items():
        if own >= COPY:
            others = [1 - cosine for other, cosine in similarities.items() if other != site]
            if others and 4 * (1 - own) < median(others):
                found.add(site)
    return found


def shares(amounts: Mapping[str, float]) -> dict[str, float]:
    """They add up to 1, unless no amount is above 0."""
    total = sum(max(0.0, amount) for amount in amounts.values())
    return {site: max(0.0, amount) / (total or 1) for site, amount in amounts.items()}


def smoothed(
    before: Mapping[str, float], gains: Mapping[str, float], smoothing: float
) -> dict[str, float]:
    """Running scores, in which 1 is a round's average. A site that was not asked keeps its own."""
    now = {site: share * len(gains) for site, share in shares(gains).items()}
    return dict(before) | {
        site: smoothing * before.get(site, own) + (1 - smoothing) * own for site, own in now.items()
    }
