"""The report's plain words: what is predicted, what a metric means, and whose rows it is on."""

from collections.abc import Mapping, Sequence
from typing import Any

from potluck.tasks.metric_names import LOWER_IS_BETTER
from potluck.tracking.summaries import SummaryPart, format_count, format_metric

MAX_NAMES = 6
VERDICTS = {"better": "▲", "worse": "▼", "too close to tell": "≈"}
"""What a comparison with training alone can say, each with the sign that is shown before it."""

_METRIC_NAMES = {
    "knn_accuracy": "kNN accuracy",
    "mae": "mean absolute error",
    "mse": "mean squared error",
    "auc": "AUC",
    "f1": "F1",
    "dice": "Dice score",
    "iou": "IoU",
    "r2": "R²",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "average_precision": "average precision",
    "brier": "Brier score",
}
_MEANINGS = {
    "accuracy": "the share of rows that the model gets right",
    "knn_accuracy": "the share of rows that are labelled rightly by the rows most like them",
    "dice": "how much the model's outlines overlap the true ones, from 0 (not at all) to 1 (fully)",
    "iou": "the area that the model's and the true outlines share, over the area that they cover",
    "mae": "the average size of the model's mistakes, in the unit of what is predicted",
    "mse": "the average square of the model's mistakes",
    "loss": "the measure of error that training tries to lower",
    "perplexity": "a measure of how much a text surprises the model",
    "concordance": "how often the model puts two people's events in the right order",
    "auc": "how often a positive row gets a higher score than a negative one",
    "sensitivity": "the share of positive rows that the model finds",
    "specificity": "the share of negative rows that the model calls negative",
    "ppv": "the share of the model's positive calls that are right",
    "npv": "the share of the model's negative calls that are right",
    "average_precision": "the positive predictive value, averaged over thresholds",
    "brier": "the average square of the error in the predicted probability; 0 is perfect",
    "r2": "the share of the outcome's variation that the model explains",
}
_PURPOSES = {
    "chat": "The model learns to reply in conversations.",
    "completion": "The model learns to continue text.",
    "extractive-qa": "The model learns to find the answer to a question in a passage.",
    "preference": "The model learns which of two replies people prefer.",
    "segmentation": "The model learns to outline structures in images.",
    "self-supervised": "The model learns to describe images by numbers, without their labels.",
    "seq2seq": "The model learns to write one text from another.",
}


def metric_name(metric: str) -> str:
    """Return a metric's name as it is written in a sentence, such as "mean absolute error"."""
    return _METRIC_NAMES.get(metric, metric)


def metric_meaning(metric: str) -> str:
    """Return a phrase that says what a metric measures, or "" for a user's own metric."""
    return _MEANINGS.get(metric, "")


def capitalized(text: str) -> str:
    """Return the text with a capital first letter, unless it is a name such as kNN."""
    return text if text[1:2].isupper() else text[:1].upper() + text[1:]


def define_metric(metric: str) -> str:
    """Return a sentence that says what a metric measures, or "" for a user's own metric."""
    if not (meaning := metric_meaning(metric)):
        return ""
    direction = "lower" if metric in LOWER_IS_BETTER else "higher"
    return f"{capitalized(metric_name(metric))} is {meaning}, so {direction} is better."


def format_range(metric: str, part: SummaryPart) -> str:
    """Return a metric's interval in `part` as "75.0% to 86.0%", or "" if it has none."""
    ends = part.get("intervals", {}).get(metric, ())
    return " to ".join(format_metric(metric, end) for end in ends)


def format_estimate(metric: str, part: SummaryPart) -> str:
    """Return a metric's value in `part` as a table's cell, with any interval on a second line."""
    return f"{format_metric(metric, part['metrics'].get(metric))}\n{format_range(metric, part)}"


def format_difference(metric: str, difference: float) -> str:
    """Format a difference with its sign. For an accuracy it is in percentage points."""
    if metric.endswith("accuracy"):
        return f"{100 * difference:+z.1f}"
    return f"{difference:+z,.0f}" if abs(difference) >= 1000 else f"{difference:+z.3g}"


def list_names(names: Sequence[str], noun: str = "site", link: str = "and") -> str:
    """Return "a, b and c", or a count such as "40 sites" if there are too many to name."""
    if len(names) > MAX_NAMES:
        return format_count(len(names), noun)
    return f" {link} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def describe_task(task: Mapping[str, Any], part: SummaryPart) -> str:
    """Say what a model predicts, and from what.

    `task` is the recipe's table of that name, and `part` is the summary of that task's sites.
    """
    kind = task["kind"]
    if kind not in ("classification", "regression"):
        own = f"The model learns the task {kind.rpartition(':')[2]}, which its author wrote."
        return _PURPOSES.get(kind, own)
    label = list_names(_quoted(task.get("label", "label")), "label")
    outcome = label if kind == "classification" else f"the value of {label}"
    if positive := _quoted(task.get("positive", part.get("diagnostics", {}).get("positive", []))):
        values = list_names(positive, "value", "or")
        if len(positive) > MAX_NAMES:
            values = f"one of {values}"
        outcome = f"whether {label} is {values}"
    inputs = _quoted(task.get("text") or task.get("features") or [])
    source = f", from {list_names(inputs, 'column')}" if inputs else ""
    return f"The model predicts {outcome}{source}."


def _quoted(setting: object) -> list[str]:
    return [f"“{item}”" for item in (setting if isinstance(setting, list) else [setting])]


def is_on_common_test(part: SummaryPart) -> bool:
    """Return whether a part's headline metrics are on test rows that belong to no site."""
    if "evaluated" in part:
        return bool(part["evaluated"]["common_test"])
    return part["split"] == "test" and not any(s.get("test_rows") for s in part["sites"].values())


def whose_rows(part: SummaryPart) -> str:
    """Name the rows of a part's headline metrics, as "the 25 validation rows of north and south".

    A group, and the summary of an earlier release, do not list the sites that were measured. There
    they are taken to be those that have metrics of their own.
    """
    split, evaluated = part["split"], part.get("evaluated")
    if evaluated:
        rows, sites = evaluated["rows"], evaluated["sites"]
    else:
        sizes = {n: s.get(f"{split}_rows", 0) for n, s in part["sites"].items() if s["metrics"]}
        rows, sites = sum(sizes.values()), [name for name in sizes if sizes[name]]
    counted = format_count(rows, f"{split} row") if rows else f"{split} rows"
    if evaluated and "people" in evaluated:
        counted += f" ({evaluated['people']:,} people)"
    if is_on_common_test(part):
        others = f", and of {list_names(sites)}" if sites else ""
        return f"the {counted} of the common test set{others}"
    return f"the {counted} of {list_names(sites) or 'the sites that answered'}"


def missing_sites(part: SummaryPart) -> list[str]:
    """Return sentences that say whose rows are missing from a part's headline metrics, and why."""
    sites = part["sites"]
    if "evaluated" in part:
        reasons = part["evaluated"]["missing"]
    elif any(site["metrics"] for site in sites.values()) and not is_on_common_test(part):
        reasons = {name: why_not_evaluated(s) for name, s in sites.items() if not s["metrics"]}
    else:
        return []
    return [
        f"These figures leave out {names}, because {reason}."
        for names, reason in grouped_by_reason(reasons)
    ]


def grouped_by_reason(reasons: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the names of the sites that share a reason, and that reason worded to fit them.

    `reasons` has a clause for each site, such as "it did not answer".
    """
    sites: dict[str, list[str]] = {}
    for site, reason in reasons.items():
        sites.setdefault(reason, []).append(site)
    return [
        (list_names(names), _of_each(reason) if len(names) > 1 else reason)
        for reason, names in sites.items()
    ]


def _of_each(reason: str) -> str:
    return " ".join("each" if word == "it" else word for word in reason.split(" "))


def why_not_evaluated(site: SummaryPart) -> str:
    """Return a clause that says why a site's entry in a summary has no metrics."""
    if "not_evaluated" in site:
        return str(site["not_evaluated"])
    has_rows = site.get("test_rows") or site.get("validation_rows")
    return "it did not answer the last evaluation" if has_rows else "it has no held-out rows"
