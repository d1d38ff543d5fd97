"""`potluck hub`."""

import json
from itertools import groupby
from typing import Annotated

from typer import Argument, Option

from potluck.cli.options import AsJson


def hub(
    address: Annotated[str, Argument(metavar="ADDRESS", help="hf://OWNER/NAME, or a folder.")],
    run: Annotated[str, Option(metavar="NAME", help="The first part of the tags.")] = "1",
    as_json: AsJson = False,
) -> None:
    """Show the published checkpoints of a run, or of one peer."""
    from potluck.api.hub import Hub
    from potluck.tracking.terminal import say, show_table

    epochs = []
    for epoch, tags in groupby(Hub(address, run).tags(), lambda tag: tag[0]):
        steps = [step for _, step in tags]
        epochs.append({"epoch": epoch, "lowest_step": steps[0], "highest_step": steps[-1]})
    latest = epochs[-1]["epoch"] if epochs else None
    if as_json:
        print(json.dumps({"run": run, "latest_epoch": latest, "epochs": epochs}, indent=2))
    elif epochs:
        header = "epoch", "lowest inner step", "highest inner step"
        rows = (list(entry.values()) for entry in epochs[-10:])
        show_table(f"Run {run} is at epoch {latest}", header, rows)
    else:
        say(f"{address} has no checkpoint of run {run}.")
