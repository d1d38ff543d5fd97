"""Decides which files of a run a member may have, and removes from them what is withheld."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit

from potluck.core.errors import abbreviate
from potluck.core.run_warnings import read_warnings
from potluck.network.coordinator.access import RunAccess
from potluck.tracking.report.run_results import catch_damaged_results

_MODEL_FOLDERS = ("model", "best", "hub")
_KEYS_WITHOUT_METRICS = {
    *("format", "run", "status", "error", "rounds_done", "seed", "versions", "code"),
    *("sites", "fingerprints", "split", "site_means", "personal", "trained_on_validation"),
    *("privacy", "sent", "left_out", "round_seconds", "bytes_up", "bytes_down"),
    *("date", "submitted", "evaluates", "continues"),
}
"""The keys of `summary.json` that reveal nothing about the metrics pooled over all sites.

When the pooled metrics are withheld from a member, every other key is withheld too.
"""


def refusal_reason(access: RunAccess) -> str | None:
    """Return why the member may have nothing of the run, or None if it may have something."""
    withholders = withholding_model(access)
    if not withholders or any(access.has_right("metrics", site) for site in access.contributors):
        return None
    return (
        f"{access.member.name} may have neither this run's model nor its metrics. "
        f"Ask {abbreviate(withholders)}."
    )


def visible_files(access: RunAccess, folder: Path) -> dict[str, Path]:
    """Return the files that the member may have, by name.

    Those named in REDACTORS must be served through `redacted_file`.
    """
    allowed_entries = set(REDACTORS)
    if not withholding_model(access):
        allowed_entries.update(_MODEL_FOLDERS)
        if not access.withholding("metrics"):  # these reveal both weights and scores
            allowed_entries.update(["checkpoints", "findings", "tables"])
    if not access.withholding("metrics"):
        allowed_entries.add("tensorboard")
    named = {path.relative_to(folder).as_posix(): path for path in sorted(_files_under(folder))}
    return {
        name: path
        for name, path in named.items()
        if name.split("/")[0] in allowed_entries and path.suffix != ".lock" and "/." not in name
    }


def _files_under(folder: Path) -> Iterator[Path]:
    """Yield the files in a folder, at any depth.

    The run may still be writing, so a draft or an old checkpoint may vanish meanwhile.
    """
    with suppress(FileNotFoundError):
        for path in list(folder.iterdir()):
            if path.is_file():
                yield path
            elif not path.is_symlink():
                yield from _files_under(path)


def redacted_file(access: RunAccess, name: str, path: Path) -> bytes:
    """Return the content of a file in REDACTORS, without what is withheld from the member."""
    with catch_damaged_results(f"The {name} of run {access.run.id}"):
        return REDACTORS[name](access, path.read_text(encoding="utf-8")).encode()


def withholding_model(access: RunAccess) -> list[str]:
    """Return the names of the members who withhold the run's model from `access.member`.

    A model's folder holds the run's code, so the code's author must consent as well as the sites.
    """
    order = access.run.order
    author = [] if access.is_given_code else [order.submitter]
    return list(dict.fromkeys(access.withholding("download") + author))


def visible_warnings(access: RunAccess) -> list[str]:
    """Return the run's warnings that the member may read, and a line that says who withholds any.

    A warning about a site's data needs a right to that site's model, metrics or logs. A warning
    about the data of all sites needs one of those rights at each of them.
    """
    if not (warnings := read_warnings(access.folder)):
        return []
    closed = {
        site
        for site in access.approvals
        if not any(access.has_right(right, site) for right in ("download", "metrics", "logs"))
    }
    shown, withholders = [], set[str]()
    for warning in warnings:
        concerned = [warning.site] if warning.site else access.contributors or access.approvals
        if withheld := closed.intersection(concerned):
            withholders |= withheld
        else:
            shown.append(warning.text)
    if withholders:
        shown.append(
            f"Some warnings are withheld by {abbreviate(sorted(withholders))}. An owner shares "
            "them by giving you a right to the model, the metrics or the logs."
        )
    return shown


def _redact_summary(access: RunAccess, text: str) -> str:
    summary: dict[str, Any] = json.loads(text) | {"status": access.run.state}
    summary.pop("error", None)  # an exception's text may reveal details of this machine
    if access.run.state == "failed":
        summary["error"] = access.run.detail
    if withheld := access.withholding("metrics"):
        summary = {key: value for key, value in summary.items() if key in _KEYS_WITHOUT_METRICS}
        summary |= {"metrics": {}, "reports": {}, "best": None, "metrics_withheld_by": withheld}
        # Whoever can see a run sees which sites miss its rounds, so their number is no secret.
        summary["withheld_sites"] = {
            name: {key: site[key] for key in site.keys() & {"rounds_trained"}}
            for name, site in summary["sites"].items()
            if name in withheld
        }
        summary["sites"] = {k: v for k, v in summary["sites"].items() if k not in withheld}
        for site in withheld:
            summary.get("privacy", {}).get("sites", {}).pop(site, None)
    # The summary's other warnings come from the pooled metrics, and were withheld with them.
    kept = {warning.text for warning in read_warnings(access.folder)}
    from_metrics = [text for text in summary.pop("warnings", []) if text not in kept]
    if warnings := visible_warnings(access) + from_metrics:
        summary["warnings"] = warnings
    if "evaluates" not in summary and (withholders := withholding_model(access)):
        summary["model_withheld_by"] = withholders
        summary.pop("analysis", None)  # an analysis's result is its model
    return json.dumps(summary, indent=2) + "\n"


def _redact_metrics(access: RunAccess, text: str) -> str:
    """Remove from `metrics.jsonl` the lines of each site that withholds its metrics.

    If any site does, the lines that are pooled over all sites are removed too.
    """
    if not (withheld := access.withholding("metrics")):
        return text
    hidden = {None, *withheld}
    return "".join(line for line in text.splitlines(True) if json.loads(line)["site"] not in hidden)


def _redact_recipe(access: RunAccess, text: str) -> str:
    """Drop `data.root`, which is a path on the coordinator's machine."""
    recipe: Any = tomlkit.parse(text)
    del recipe["data"]["root"]
    return tomlkit.dumps(recipe)


REDACTORS = {
    "summary.json": _redact_summary,
    "metrics.jsonl": _redact_metrics,
    "recipe.toml": _redact_recipe,
}
"""For each file that is never served as it is, the function that redacts its text."""
