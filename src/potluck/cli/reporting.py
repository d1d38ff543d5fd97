"""`potluck report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="One run's folder, or several.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="[default: RUN/report.html, or comparison.html for several]"),
    ] = None,
) -> None:
    """Write a run's report again, or compare runs, with mean and spread over seeds."""
    from potluck.tracking.pages.comparison import Comparison
    from potluck.tracking.pages.report import write_page, write_report
    from potluck.tracking.pages.results import Results, readable
    from potluck.tracking.terminal import notify, show_table

    runs = list({run.resolve(): run for run in runs}.values())
    if len(runs) == 1:
        out = write_report(runs[0], out)
    else:
        results = [Results.read(run) for run in runs]
        with readable("One of the runs"):
            comparison = Comparison(results)
            table = comparison.table()
            write_page(out := out or Path("comparison.html"), comparison.page())
        show_table(table.title, table.header, table.rows)
    notify(f"The report is {out}.")
