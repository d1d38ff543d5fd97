"""Runs that secure aggregation cannot protect, each with the nearest one that it can."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from potluck.aggregation.secure.protocol import FEWEST
from potluck.core.errors import InputError
from potluck.engine.sitedata import COMMON_TEST, SPLITS, Counts

if TYPE_CHECKING:
    from potluck.engine.recipe import Recipe

MOST_SITES = 200
"""Every site agrees on keys with every other, and makes a mask for each."""

_NEAREST = {
    "pgfed": (
        "it hands the coordinator each site's own gradient",
        'For models of the sites\' own, use "ditto", or "fedavg" with [personal]',
    ),
    **dict.fromkeys(
        ("atc", "atc-mixing"),
        (
            "it clusters sites by their own updates, and compares their summaries",
            'Use "fedavg", which with [groups] also shares one encoder between tasks',
        ),
    ),
}


def check_recipe(recipe: "Recipe") -> None:
    if recipe.strategy.name in _NEAREST:
        reason, nearest = _NEAREST[recipe.strategy.name]
        raise InputError(
            f"aggregation.secure cannot protect {recipe.strategy.name}: {reason}. {nearest}; or "
            "set secure = false."
        )
    if recipe.model.lora and recipe.model.lora.average == "products":
        raise InputError(
            'model.lora.average = "products" multiplies each site\'s own factors, which '
            'aggregation.secure hides. Set average = "factors", or secure = false.'
        )
    if recipe.hub and recipe.hub.peers:
        raise InputError(
            "hub.peers publishes each site's own copy of the model, which aggregation.secure is "
            "there to hide. Remove hub.peers: the global model is still published."
        )
    smallest = {
        "strategy.sites_per_round": recipe.strategy.sites_per_round,
        "federation.quorum": recipe.federation.quorum,
    }
    for key, sites in smallest.items():
        if sites and sites < FEWEST:
            raise InputError(
                f"{key} is 1, and a secure sum of one site hides nothing. Raise it to {FEWEST} or "
                "more, or set aggregation.secure = false."
            )
    if {"raw", "group_avg"} & set(recipe.evaluate.report):
        raise InputError(
            'The forms "raw" and "group_avg" of evaluate.report need each site\'s own metrics, '
            "which aggregation.secure hides. Remove them: the pooled metrics are always given."
        )


def check_sites(counts: Mapping[str, Counts], unseen: Collection[str]) -> None:
    """Each sum that the run would give must hold the rows of several sites."""
    if len(counts) > MOST_SITES:
        raise InputError(
            f"aggregation.secure takes up to {MOST_SITES} sites, since its work grows with their "
            f"square, and this run has {len(counts):,}. Use fewer; or simulate without it, which "
            "gives the same model but for rounding."
        )
    holders: dict[str, list[str]] = defaultdict(list)
    for site, own in counts.items():
        group = f" in groups.{own['group']}" if "group" in own else ""
        if site in unseen:
            holders[f"unseen rows{group}"].append(site)
            continue
        for split in SPLITS:
            if dict(own)[f"{split}_rows"]:
                holders[f"{split} rows{group}"].append(site)
    for rows, sites in holders.items():
        if len(sites) < FEWEST and sites != [COMMON_TEST]:
            raise InputError(
                f"Only site {sites[0]!r} has {rows}, and a secure sum of one site hides nothing. "
                "Add a second such site, or set aggregation.secure = false."
            )
