"""`potluck site demand`."""

from typing import Annotated

from typer import Option

from potluck.cli.options import HomePath
from potluck.core.errors import InputError, suggest


def demand(
    min_cohort: Annotated[int | None, Option(help="The fewest sites in a round.")] = None,
    secure: Annotated[bool, Option("--secure", help="Sums must be secure.")] = False,
    epsilon: Annotated[float | None, Option(help="The largest ε of one run.")] = None,
    budget: Annotated[float | None, Option(help="The total ε of all runs.")] = None,
    delta: Annotated[float | None, Option(help="The largest δ. The default is 1e-5.")] = None,
    unit: Annotated[str | None, Option(help="What ε protects: record (default) or site.")] = None,
    min_count: Annotated[
        int | None, Option(help="The fewest rows behind a category's name or a metric.")
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="DEMAND", help="Stop demanding it. Repeatable.")
    ] = None,
    dataset: Annotated[str | None, Option(metavar="NAME", help="If there are several.")] = None,
    home: HomePath = None,
) -> None:
    """Add to what runs on a dataset must offer. Then show it all, and the privacy spent."""
    from potluck.network.home import Home
    from potluck.network.site.demands import Demands
    from potluck.network.site.owner import Owner
    from potluck.network.site.spending import describe_spending
    from potluck.tracking.terminal import say

    given = {"min_cohort": min_cohort, "secure": secure or None, "min_count": min_count}
    changes = given | {"epsilon": epsilon, "budget": budget, "delta": delta, "unit": unit}
    changes = {key: value for key, value in changes.items() if value is not None}
    known = [key.replace("_", "-") for key in Demands.model_fields]
    for name in drop or []:
        if name not in known:
            raise InputError(f"{name!r} is no demand. {suggest(name, known)}")
        if name.replace("-", "_") in changes:
            raise InputError(f"Give --{name} or --drop {name}, not both.")
    owner = Owner(Home(home))
    registered = owner.demand(dataset, changes, [name.replace("-", "_") for name in drop or []])
    name = registered.public.name
    say(f"Demands of runs on {name}", "bold")
    for line in [
        *(registered.demands.describe() or ["None."]),
        *describe_spending(owner.home, name),
    ]:
        say(f"  {line}")
