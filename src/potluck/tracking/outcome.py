"""The tables that end a run, and the answer to "did federating help?"."""

from collections.abc import Mapping
from typing import Any

from potluck.tracking.scores import (
    MODELS,
    cells,
    conclusion,
    count,
    leading,
    leading_rows,
    models_of,
    parts_of,
    unseen_sites,
)
from potluck.tracking.terminal import say, show_table

MOST_SITES_SHOWN = 20


def show_outcome(summary: Mapping[str, Any]) -> None:
    if privacy := summary.get("privacy"):
        say(
            f"Privacy for a {privacy['unit']}: ε = {privacy['epsilon']:.3g} at δ = "
            f"{privacy['delta']:g}. summary.json says what that does not cover.\n"
        )
    for name, part in parts_of(summary).items():
        if name:
            say(f"Group {name} ({part['task']}), each site with its own model", "bold")
        _show_scores(part)
        if name and "baselines" in summary:
            say("")
    _show_unseen(leading_rows(unseen_sites(summary)))


def _show_unseen(rows: list[list[str]]) -> None:
    if (hidden := len(rows) - MOST_SITES_SHOWN) > 0:
        rows = [*rows[:MOST_SITES_SHOWN], [f"and {hidden} more in summary.json"]]
    if rows:
        show_table("Unseen sites, which took part in no round", ["site", "metric", "value"], rows)


def _show_scores(summary: Mapping[str, Any]) -> None:
    models = models_of(summary)
    rows = "the test rows" if summary["split"] == "test" else "all sites' validation rows"
    flattered = ", WHICH WERE ALSO TRAINED ON" * summary.get("trained_on_validation", False)
    if summary["split"] == "validation":
        rows += flattered
    show_table(
        f"After {count(summary['rounds_done'], 'round')}, on {rows}",
        ["", *models],
        [
            [name + "*" * (name in summary["site_means"]), *cells(models, name)]
            for name in summary["metrics"]
        ],
    )
    if summary.get("personal"):
        say("The federated figures are those of each site's own model on its own rows.\n")
    if summary["site_means"]:
        say("* A mean over sites, weighted by rows.\n")
    metric = leading(summary["metrics"])
    sites = {name: site for name, site in summary["sites"].items() if site["metrics"]}
    if 1 < len(sites) <= MOST_SITES_SHOWN:
        scored = [models_of(entry) for entry in (summary, *sites.values())]
        shown: dict[str, Any] = {m: {} for m in MODELS if any(m in found for found in scored)}
        validated = any("test_rows" not in site for site in sites.values())
        own_rows = f"validation rows{flattered}" if flattered and validated else "held-out rows"
        show_table(
            f"Each site's {metric}, on its own {own_rows}",
            ["site", "rows", *shown],
            [
                [
                    name,
                    site.get("test_rows") or site["validation_rows"],
                    *cells(shown | models_of(site), metric),
                ]
                for name, site in sites.items()
            ],
        )
    if "baselines" in summary:
        say("\n".join(conclusion(summary)))
