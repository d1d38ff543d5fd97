"""The tables that end a run, and the answer to "did federating help?"."""

from collections.abc import Mapping
from typing import Any

from potluck.engine.evaluation import LOWER_IS_BETTER
from potluck.tracking.terminal import say, show_table

MOST_SITES_SHOWN = 20
_LEADING = ("accuracy", "knn_accuracy", "mae", "perplexity", "f1", "loss")
_MODELS = ("alone", "global", "federated", "pooled")


def show_outcome(summary: Mapping[str, Any]) -> None:
    if privacy := summary.get("privacy"):
        say(
            f"Privacy for a {privacy['unit']}: ε = {privacy['epsilon']:.3g} at δ = "
            f"{privacy['delta']:g}. summary.json says what that does not cover.\n"
        )
    sites = summary["sites"]
    seen = {name: site for name, site in sites.items() if not site.get("unseen")}
    if "groups" in summary:
        for name, group in summary["groups"].items():
            own = {site: seen[site] for site in group["sites"] if site in seen}
            if group["metrics"]:
                say(f"Group {name} ({group['task']}), each site with its own model", "bold")
                _show_scores({**summary, **group, "sites": own, "personal": False})
                if "baselines" in summary:
                    say("")
    elif summary["metrics"]:
        _show_scores({**summary, "sites": seen})
    _show_unseen({name: site["metrics"] for name, site in sites.items() if name not in seen})


def _show_unseen(sites: Mapping[str, Mapping[str, float]]) -> None:
    rows = [
        [name, leading := _leading(metrics), _number(leading, metrics[leading])]
        for name, metrics in sites.items()
        if metrics
    ]
    if (hidden := len(rows) - MOST_SITES_SHOWN) > 0:
        rows = [*rows[:MOST_SITES_SHOWN], [f"and {hidden} more in summary.json"]]
    if rows:
        show_table("Unseen sites, which took part in no round", ["site", "metric", "value"], rows)


def _leading(metrics: Mapping[str, float]) -> str:
    return next(name for name in _LEADING if name in metrics)


def _show_scores(summary: Mapping[str, Any]) -> None:
    models = _models(summary)
    rows = "the test rows" if summary["split"] == "test" else "all sites' validation rows"
    flattered = ", WHICH WERE ALSO TRAINED ON" * summary.get("trained_on_validation", False)
    if summary["split"] == "validation":
        rows += flattered
    show_table(
        f"After {summary['rounds_done']} rounds, on {rows}",
        ["", *models],
        [
            [name + "*" * (name in summary["site_means"]), *_cells(models, name)]
            for name in summary["metrics"]
        ],
    )
    if summary.get("personal"):
        say("The federated figures are those of each site's own model on its own rows.\n")
    if summary["site_means"]:
        say("* A mean over sites, weighted by rows.\n")
    leading = _leading(summary["metrics"])
    sites = {name: site for name, site in summary["sites"].items() if site["metrics"]}
    if 1 < len(sites) <= MOST_SITES_SHOWN:
        scored = [_models(entry) for entry in (summary, *sites.values())]
        shown: dict[str, Any] = {m: {} for m in _MODELS if any(m in found for found in scored)}
        validated = any("test_rows" not in site for site in sites.values())
        own_rows = f"validation rows{flattered}" if flattered and validated else "held-out rows"
        show_table(
            f"Each site's {leading}, on its own {own_rows}",
            ["site", "rows", *shown],
            [
                [
                    name,
                    site.get("test_rows") or site["validation_rows"],
                    *_cells(shown | _models(site), leading),
                ]
                for name, site in sites.items()
            ],
        )
    if "baselines" in summary:
        say(_verdict(models, sites, leading))


def _models(scored: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    models = {**scored, **scored.get("baselines", {}), "federated": scored["metrics"]}
    return {name: models[name] for name in _MODELS if name in models}


def _cells(models: Mapping[str, Mapping[str, float]], metric: str) -> list[str]:
    return [_number(metric, metrics.get(metric)) for metrics in models.values()]


def _number(metric: str, value: float | None) -> str:
    if value is None:
        return "-"
    if metric.endswith("accuracy"):
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def _verdict(
    models: Mapping[str, Mapping[str, float]], sites: Mapping[str, Any], metric: str
) -> str:
    def gain(scored: Mapping[str, Mapping[str, float]]) -> float:
        difference = scored["federated"][metric] - scored["alone"][metric]
        return -difference if metric in LOWER_IS_BETTER else difference

    alone, *_, federated, pooled = _cells(models, metric)
    comparison = "better than" if gain(models) > 0 else "no better than"
    verdict = (
        f"The federated model is {comparison} the average site alone: {metric} {federated} "
        f"against {alone}. Pooling all data gives {pooled}."
    )
    gains = [gain(_models(site)) for site in sites.values() if "alone" in _models(site)]
    if gains:
        better, worse = sum(g > 0 for g in gains), sum(g < 0 for g in gains)
        verdict += (
            f"\nOn a site's own rows, it does better than that site alone at {better} of "
            f"{len(gains)} sites, and worse at {worse}."
        )
    return verdict
