"""Reading and formatting the figures in a run's summary, for the terminal and the report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from potluck.tasks.metric_names import THRESHOLD_METRICS

SummaryPart: TypeAlias = Mapping[str, Any]
"""The content of `summary.json`, or its entry for one site or one group."""
MetricsByModel: TypeAlias = Mapping[str, Mapping[str, float]]
"""The metrics of each model that is compared, under its name in `COMPARED_MODELS`."""

COMPARED_MODELS = ("alone", "global", "federated", "pooled")
_OF_ALL_GROUPS = ("intervals", "evaluated")
"""The entries of a summary that say nothing of any one group."""
_MAIN_METRICS = (
    *("accuracy", "knn_accuracy", "dice", "concordance"),
    *("mae", "perplexity", "f1", "loss"),
)


def metrics_by_model(part: SummaryPart) -> dict[str, Mapping[str, float]]:
    """Return the metrics of the federated model and of each model that it is compared with.

    `part` is a run's summary, or the summary's entry for one site or one group.
    """
    models = {**part, **part.get("baselines", {}), "federated": part["metrics"]}
    return {name: models[name] for name in COMPARED_MODELS if name in models}


def main_metric(metrics: Mapping[str, float]) -> str:
    """Return the name of the metric that is shown first, such as accuracy."""
    return next(name for name in (*_MAIN_METRICS, *metrics) if name in metrics)


def format_count(n: int, noun: str) -> str:
    """Return a number with its noun, as "1 site" or "2,000 sites"."""
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


def format_metric(metric: str, value: float | None) -> str:
    """Format a metric's value: an accuracy as a percentage, and a missing value as "-"."""
    if value is None:
        return "-"
    if metric.endswith("accuracy") or (metric in THRESHOLD_METRICS and 0 <= value <= 1):
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def format_interval(metric: str, value: float | None, interval: Sequence[float] | None) -> str:
    """Format a value with its interval, as "81.6% (75.3% to 86.5%)", or alone if it has none."""
    shown = format_metric(metric, value)
    if value is None or not interval:
        return shown
    return f"{shown} ({format_metric(metric, interval[0])} to {format_metric(metric, interval[1])})"


def format_gain(gain: Mapping[str, Any]) -> str:
    """Format a gain over training alone with its interval, as "+1.6 points (-5.0 to +8.1)"."""
    values = [gain[key] for key in ("estimate", "low", "high")]
    if gain["metric"].endswith("accuracy"):
        return "{:+z.1f} points ({:+z.1f} to {:+z.1f})".format(*(100 * value for value in values))
    form = "+z,.0f" if max(map(abs, values)) >= 1000 else "+z.3g"
    return "{} ({} to {})".format(*(format(value, form) for value in values))


def main_metric_rows(sites: Mapping[str, SummaryPart]) -> list[list[str]]:
    """Return a table row for each evaluated site: its name, its main metric, and the value.

    `sites` holds the entries of a run's summary, by site.
    """
    rows = []
    for name, site in sites.items():
        if metrics := site["metrics"]:
            metric = main_metric(metrics)
            interval = site.get("intervals", {}).get(metric)
            rows.append([name, metric, format_interval(metric, metrics[metric], interval)])
    return rows


def unseen_sites(summary: SummaryPart) -> dict[str, SummaryPart]:
    """Return the summary's entries for the sites that were left out of training."""
    return {name: site for name, site in summary["sites"].items() if site.get("unseen")}


def metric_cells(models: MetricsByModel, metric: str) -> list[str]:
    """Return one metric's formatted value for each model, as the cells of a table row."""
    return [format_metric(metric, metrics.get(metric)) for metrics in models.values()]


def summary_parts(summary: SummaryPart) -> dict[str, SummaryPart]:
    """Split a summary into parts that each have one set of metrics.

    There is one part for each group of sites. A run without groups has one part, named "". Sites
    that were left out of training, and parts that have no metrics, are not included.
    """
    training_sites = {
        name: site for name, site in summary["sites"].items() if not site.get("unseen")
    }
    parts: dict[str, SummaryPart] = {"": {**summary, "sites": training_sites}}
    if "groups" in summary:
        parts = {}
        for name, group in summary["groups"].items():
            sites = {s: training_sites[s] for s in group["sites"] if s in training_sites}
            own = {key: value for key, value in summary.items() if key not in _OF_ALL_GROUPS}
            parts[name] = {**own, **group, "personal": False, "sites": sites}
    return {name: part for name, part in parts.items() if part["metrics"]}


def baseline_conclusion(part: SummaryPart) -> list[str]:
    """Return sentences that say whether federating helped, as far as the intervals can tell.

    `part` is a run's summary, or one group's part of it.
    """
    sentences = []
    models, metric = metrics_by_model(part), main_metric(part["metrics"])
    if gain := part.get("gain"):
        federated, alone = (format_metric(gain["metric"], gain[m]) for m in ("federated", "alone"))
        opening = "Whether the federated model beats training alone is too close to tell"
        if gain["verdict"] in ("better", "worse"):
            opening = f"The federated model is {gain['verdict']} than training alone"
        sentences.append(
            f"{opening}: {gain['metric']} {federated} against {alone} on the sites' own "
            f"{format_count(gain['rows'], 'held-out row')}, a difference of {format_gain(gain)}."
        )
    elif metric in models.get("alone", {}):
        federated, alone = (
            format_metric(metric, models[m][metric]) for m in ("federated", "alone")
        )
        sentences.append(
            f"The federated model has {metric} {federated}, and the average site alone has "
            f"{alone}. That difference has no interval, so it may be chance."
        )
    if verdicts := [site["gain"]["verdict"] for site in part["sites"].values() if "gain" in site]:
        sentences.append(
            f"It is better at {verdicts.count('better')} of {format_count(len(verdicts), 'site')}, "
            f"worse at {verdicts.count('worse')}, and too close to tell at "
            f"{verdicts.count('too close to tell')}."
        )
    if gain and metric in models.get("alone", {}) and not (part.get("personal") or "task" in part):
        federated, alone = (
            format_metric(metric, models[m][metric]) for m in ("federated", "alone")
        )
        rows = "the test rows" if part["split"] == "test" else "the rows of all sites"
        sentences.append(
            f"On {rows}, the average lone model has {metric} {alone}, and the federated one has "
            f"{federated}."
        )
    return sentences


def round_ticks(
    low: float, high: float, max_intervals: int = 6, min_step: float = 0
) -> list[float]:
    """Return round numbers that span the range, at least `min_step` apart."""
    if high - low <= 1e-9 * abs(high):
        margin = min_step or abs(high) / 10 or 1
        low, high = (low - margin if low < 0 else max(0, low - margin)), high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / max_intervals))
    step = max(
        min_step, next(n * unit for n in (1, 2, 5, 10) if n * unit * max_intervals >= high - low)
    )
    return [
        n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    ]
