"""What a recipe makes sites send, in words: for an owner who approves, and for the report."""

import inspect

from potluck.engine.recipe import Recipe


def sent_by(recipe: Recipe, part: str) -> list[str]:
    """A line for each step of the "task" or the "strategy": the start of its docstring."""
    steps = inspect.getmembers(type(getattr(recipe, part)), lambda m: hasattr(m, "reducers"))
    lines = [
        " ".join((inspect.getdoc(step) or ", ".join(step.reducers)).split("\n\n")[0].split())
        for name, step in steps
        if recipe.strategy.calls(f"{part}.{name}")
    ]
    outside = recipe.task.outside() if part == "task" else []
    return lines + [f"Rows or generated text may go to {url}." for url in outside if "://" in url]


def always_sent(recipe: Recipe) -> list[str]:
    return [
        *([] if recipe.privacy else ["The training loss."]),
        "The number of rows, and a digest by which the run knows the data again.",
        "Metrics on held-out rows, with the sums and histograms of scores behind them.",
    ]


def all_sent(recipe: Recipe) -> list[str]:
    tasks = [recipe.of(group) for group in recipe.groups] or [recipe]
    lines = sent_by(recipe, "strategy") + [line for own in tasks for line in sent_by(own, "task")]
    return list(dict.fromkeys(lines + always_sent(recipe)))
