"""Unseen sites: they never take part in a round, and show what a newcomer would get."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from potluck.core.errors import InputError, suggest
from potluck.core.seeds import generator
from potluck.core.steps import Federation, Reply, step
from potluck.core.strategy import Iteration, Site, State
from potluck.core.weights import Weights
from potluck.engine.local import Trainer
from potluck.engine.personal import Personal
from potluck.engine.sitedata import COMMON_TEST, Counts, Split
from potluck.tasks.contract import Objective

UNSEEN = "unseen"
"""In place of a split, for their scores."""


def choose_unseen(
    wanted: float | list[str] | None, counts: Mapping[str, Counts], seed: int, must_fit: bool
) -> list[str]:
    """With `must_fit`, they train a model of their own before they are measured."""
    if not wanted:
        return []
    able = sorted(site for site, own in counts.items() if own["train_rows"] and site != COMMON_TEST)
    if isinstance(wanted, float):
        count = max(1, math.floor(round(wanted * len(able), 9)))
        chosen = set(generator(seed, UNSEEN).permutation(able)[:count].tolist())
    elif unknown := (chosen := set(wanted)).difference(able):
        raise InputError(
            f"evaluate.unseen: no site {min(unknown)!r} has training rows. "
            + suggest(min(unknown), able)
        )
    unseen = [site for site in counts if site in chosen]
    for site in unseen:
        if must_fit and measured_split(counts[site]) == "train":
            raise InputError(
                f"The unseen site {site!r} trains a model of its own, and holds out no rows to "
                "measure it on. Raise data.validation."
            )
    return unseen


def measured_split(counts: Counts) -> Split:
    """Where a site holds nothing out, the global model has not seen its training rows either."""
    return "test" if counts["test_rows"] else "validation" if counts["validation_rows"] else "train"


class Newcomer(Site, Protocol):
    @property
    def trainer(self) -> Trainer: ...


class Newcomers:
    def settle(
        self,
        fed: Federation,
        personal: Personal,
        objective: Objective,
        state: State,
        sites: Sequence[str],
    ) -> None:
        """At the coordinator, after the last round: each makes its own of the global weights."""
        if not sites:
            return
        if not personal.has_global_model(objective):
            fed.call(self.fit_private_parts, sites, send={"weights": state.weights})
        fed.call(personal.keep, sites, send={"weights": state.weights})

    @step()
    def fit_private_parts(self, site: Newcomer, weights: Weights) -> Reply:
        """Nothing: the parts stay at the site. They train for as long as the run did."""
        local = site.trainer.settings
        unit = "steps" if local.steps else "epochs"
        site.fit(
            weights,
            local={unit: getattr(local, unit) * site.round},
            stage=range(site.round, site.round + 1),
            edit_gradients=_freeze,
        )
        return Reply()


def _freeze(now: Iteration) -> None:
    """A hook is shown the shared parameters alone."""
    for parameter in now.parameters.values():
        parameter.grad = None
