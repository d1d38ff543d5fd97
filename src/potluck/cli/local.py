"""The commands for one machine."""

import gc
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from potluck.core.errors import InputError

RecipePath = Annotated[Path, Argument(metavar="RECIPE", help="A recipe's TOML file.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run's folder, or an exported model's.")]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, as in local.lr=0.1. Repeatable."),
]
Best = Annotated[bool, Option("--best", help="Use the best round by validation, not the last.")]
Merge = Annotated[
    bool, Option("--merge", help="Fold a LoRA adapter into its base, to make a whole model.")
]
NewFolder = Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")]
OwnSite = Annotated[
    str | None, Option("--site", metavar="NAME", help="Use this site's own model, not the global.")
]


def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the run in this folder.")] = None,
) -> None:
    """Run a whole federation on built-in data: handwritten digits, unevenly divided."""
    from potluck.tracking.terminal import notify

    notify("Ten sites hold 1,797 handwritten digits between them, each mostly of a few kinds.")
    with tempfile.TemporaryDirectory(prefix="potluck-") as scratch:
        recipe = Path(__file__).with_name("demo") / "digits.toml"
        _simulate(recipe, out or Path(scratch), [], baselines=True, report=out is not None)
    notify("\nNow with your own files: potluck init a.csv b.csv --label COLUMN")


def init(
    files: Annotated[list[str], Argument(metavar="FILE...", help="One a site, or one to divide.")],
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column to predict.")] = None,
    columns: Annotated[
        str | None, Option(metavar="A,B,...", help="Column names, for files with no header.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The recipe to write.")] = Path("recipe.toml"),
    changes: Changes = None,
) -> None:
    """Look at data files, and write a commented recipe for them."""
    from potluck.cli.drafting import write_recipe
    from potluck.engine.recipes.reading import overlay, parse_assignments

    given = parse_assignments(changes or [])
    if label:
        given = overlay(given, {"task": {"label": label}})
    if columns:
        given = overlay(given, {"data": {"columns": [name.strip() for name in columns.split(",")]}})
    write_recipe(files, given, out)


def check(
    recipe: RecipePath,
    changes: Changes = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Read all of a recipe's data and report on it, without training."""
    from potluck.cli.checking import check_recipe
    from potluck.engine.recipes.reading import load_recipe, parse_assignments

    check_recipe(load_recipe(recipe, parse_assignments(changes or [])), as_json)


def run(
    recipe: RecipePath,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder.  [default: runs/RECIPE]")
    ] = None,
    changes: Changes = None,
    workers: Annotated[
        int | None,
        Option(metavar="N", help="Processes that train.  [default: one a core, for a big job]"),
    ] = None,
    baselines: Annotated[
        bool, Option("--baselines", help="Also train each site alone, and all data pooled.")
    ] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help='Train on a Ray cluster: HOST:PORT, or "auto".')
    ] = None,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Use a real coordinator and site processes, on loopback.")
    ] = False,
) -> None:
    """Simulate a recipe. The same command again resumes it."""
    from potluck.tracking.terminal import notify

    if not rehearse:
        out = out or Path("runs", recipe.stem)
        _simulate(recipe, out, changes or [], workers=workers, baselines=baselines, ray=ray)
    elif workers is None and ray is None and not baselines:
        out = out or Path("runs", f"{recipe.stem}-rehearsal")
        _rehearse(recipe, out, changes or [])
    else:
        raise InputError(
            "--workers, --ray and --baselines are for simulations, not for --rehearse."
        )
    notify(f"The model, its metrics and report.html are in {out}.")


def predict(
    run: RunPath,
    file: Annotated[str, Argument(metavar="FILE", help="Rows or images. They need no labels.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A new .csv or .parquet file.  [default: print]")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy a column, such as an id. Repeatable.")
    ] = None,
    best: Best = False,
    site: OwnSite = None,
    changes: Changes = None,
) -> None:
    """Predict for each row of a file."""
    from potluck.cli.predicting import predict_file

    predict_file(run, file, out, keep or [], best, site, changes or [])


def export(
    run: RunPath,
    folder: NewFolder,
    best: Best = False,
    site: OwnSite = None,
    merge: Merge = False,
) -> None:
    """Copy a run's model, with all that is needed to use it without Potluck."""
    from potluck.engine.results.site_models import open_model
    from potluck.tracking.terminal import say

    open_model(run, best, site).export(folder, merge)
    say(folder)


@contextmanager
def _importing() -> Iterator[None]:
    """PyTorch's import makes many objects that last. Searching them for garbage takes a second."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _simulate(path: Path, out: Path, changes: list[str], **options: Any) -> None:
    with _importing():
        from potluck.engine.recipes.reading import load_recipe, parse_assignments
        from potluck.simulation.population import read_population
        from potluck.simulation.simulate import simulate
        from potluck.tracking.outcome import show_outcome
        from potluck.tracking.progress import progress_bar

    recipe = load_recipe(path, parse_assignments(changes))
    population = read_population(recipe)
    summary = simulate(recipe, population, out, progress=progress_bar, **options)
    show_outcome(summary.values)


def _rehearse(path: Path, out: Path, changes: list[str]) -> None:
    from potluck.engine.recipes.reading import load_recipe, parse_assignments
    from potluck.network.rehearsal import rehearse
    from potluck.simulation.machine import Machines
    from potluck.simulation.population import read_population
    from potluck.simulation.simulate import prepare
    from potluck.tracking.outcome import show_outcome
    from potluck.tracking.progress import progress_bar

    recipe = load_recipe(path, parse_assignments(changes))
    population = read_population(recipe)
    sites = population.sites
    # Wrong input shows here, before any process starts. Equal threads give equal bits.
    threads = Machines(workers=1).share(*prepare(recipe, population, states=Path())).threads
    show_outcome(rehearse(recipe, sites, threads, out, progress_bar))
