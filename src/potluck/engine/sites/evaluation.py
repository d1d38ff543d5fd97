"""Evaluate a model at each site, and pool the sites' sums into exact metrics for all rows."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from potluck.core.errors import InputError, RunError
from potluck.core.reducers import Gather, Sum
from potluck.core.steps import Federation, Outcome, Reply, engine_step
from potluck.core.usercode import load_reference
from potluck.core.weights import Weights
from potluck.engine.recipes.evaluate_settings import EvaluateSettings, Metric
from potluck.engine.recipes.unseen import ALL_ROWS
from potluck.engine.sites.context import SiteContext
from potluck.tasks.learner import SITE_MEANS, Learner, Tally
from potluck.tasks.metrics import sum_tallies
from potluck.tasks.tabular.cells import Floats


class Scores(TypedDict):
    """One model's metrics on one split."""

    pooled: dict[str, float]
    """The metrics over all sites' rows."""
    sites: dict[str, dict[str, float]]
    site_means: list[str]
    """The names of pooled metrics that are only means over the sites, and not exact.

    These are the user's metrics that give one number for a whole site, not one for each row.
    """
    shared: NotRequired["Scores"]
    """The global model's scores, if the others are those of each site's own model."""
    missing: NotRequired[list[str]]
    """The sites that were asked and did not answer, if there are any."""


class SiteMetrics(Gather):
    """Gathers each site's own metrics. Under secure sums the sites do not send them."""

    is_optional = True


class SiteEvaluation:
    """The evaluation step, with the coordinator's code that calls it."""

    def __init__(self, settings: EvaluateSettings, root: Path) -> None:
        self._own: dict[str, Metric] = {
            name: load_reference(metric, root) if isinstance(metric, str) else metric
            for name, metric in settings.metrics.items()
        }
        for name, metric in self._own.items():
            if not callable(metric):
                raise InputError(f"evaluate.metrics: {settings.metrics[name]} is no function.")

    def score(
        self, fed: Federation, learner: Learner, weights: Weights, split: str, sites: Sequence[str]
    ) -> Scores:
        """Have these sites evaluate one model on one split."""
        return self.score_with(fed, learner, sites, send={"weights": weights, "split": split})

    def score_with(
        self, fed: Federation, learner: Learner, sites: Sequence[str], **arguments: Any
    ) -> Scores:
        """Have these sites run `evaluate`, with any `send` and `each` of `Federation.call`."""
        out = fed.call(self.evaluate, sites, **arguments)
        scores = Scores(
            pooled=_metrics(learner, out["tally"], out["own"]),
            sites=dict(out["metrics"]),
            site_means=[name for name, sums in out["own"].items() if sums["wholes"] > 1]
            + list(out["tally"].get(SITE_MEANS, ()) if len(out.sites) > 1 else ()),
        )
        if missing := [site for site in sites if site not in out.weights]:
            scores["missing"] = missing
        return scores

    def pool(self, learner: Learner, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """Return the metrics over the rows of several calls to `evaluate`."""
        sums: Tally = {}
        for out in outcomes:
            Sum().merge(sums, {"tally": out["tally"], "own": out["own"]})
        return _metrics(learner, sums["tally"], sums["own"])

    @engine_step("evaluation.measure", "evaluate", tally=Sum(), own=Sum(), metrics=SiteMetrics())
    def evaluate(
        self, site: SiteContext, weights: Weights, split: str, personal: bool = False
    ) -> Reply:
        """The metrics of a model on one split, and the sums behind them."""
        model = site.own_model(weights) if personal else site.with_private(weights)
        seen: list[tuple[Any, Any]] = []
        observe = (lambda *pair: seen.append(pair)) if self._own else None
        parts = (site.examples[name] for name in splits_in(site, split))
        tally = sum_tallies(site.learner.tally(model, part, observe) for part in parts)
        own = self._apply_own_metrics(seen)
        metrics = _metrics(site.learner, tally, own)
        if not math.isfinite(metrics["loss"]):
            advice = "Lower local.lr, or look for extreme values in its data."
            raise RunError(
                f"The {split} loss is {metrics['loss']} at site {site.name!r} in round "
                f"{site.round}. " + (site.find_non_finite(split) or advice)
            )
        return Reply(tally=tally, own=own, metrics=metrics)

    def _apply_own_metrics(self, seen: list[tuple[Any, Any]]) -> Tally:
        """Return the sums of the user's own metrics, from each batch's targets and predictions.

        A metric that gives a value for each row pools exactly. One that gives a single number for
        the whole site can only be averaged over the sites. The key "wholes" is 1 for such a metric.
        """
        if not self._own:
            return {}
        if not seen:
            raise InputError("This task gives no predictions for evaluate.metrics to measure.")
        targets, predictions = (concatenate(side) for side in zip(*seen, strict=True))
        sums = {}
        for name, values in self.own_values(targets, predictions).items():
            defined = np.broadcast_to(values, len(targets))
            defined = defined[~np.isnan(defined)]
            sums[name] = {
                "sum": float(defined.sum()),
                "rows": len(defined),
                "wholes": int(values.ndim == 0),
            }
        return sums

    def own_values(self, targets: Any, predictions: Any) -> dict[str, Floats]:
        """Return each of the user's own metrics: a value for each row, or one for them all."""
        found = {}
        for name, metric in self._own.items():
            if (given := metric(targets, predictions)) is None:  # NumPy would make it NaN
                raise InputError(f"The metric {name!r} returns nothing. Have it return its value.")
            values = np.asarray(given, dtype=np.float64)
            if values.shape not in ((), (len(targets),)):
                raise InputError(
                    f"The metric {name!r} should give one number, or one for each of the "
                    f"{len(targets)} rows, not shape {list(values.shape)}."
                )
            found[name] = values
        return found


def splits_in(site: SiteContext, split: str) -> list[str]:
    """Return the site's splits that `split` stands for. Only `ALL_ROWS` stands for several."""
    return list(site.examples) if split == ALL_ROWS else [split]


def concatenate(pieces: Sequence[Any]) -> Any:
    """Join the targets, or the predictions, of several batches."""
    if isinstance(pieces[0], list):
        return [item for piece in pieces for item in piece]
    return np.concatenate(pieces)


def _metrics(learner: Learner, tally: Tally, own: Tally) -> dict[str, float]:
    metrics = learner.metrics(tally)
    if taken := metrics.keys() & own.keys():
        raise InputError(f"evaluate.metrics: {min(taken)!r} is built in. Give yours another name.")
    means = {name: sums["sum"] / sums["rows"] for name, sums in own.items() if sums["rows"]}
    if infinite := [name for name, mean in means.items() if not math.isfinite(mean)]:
        raise RunError(f"The metric {infinite[0]!r} is infinite. Have it give NaN for undefined.")
    return metrics | means
