"""The commands that train on one machine: `demo`, `examples`, `init`, `check` and `run`."""

import json
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from potluck.cli.options import (
    AsJson,
    Columns,
    DeviceOption,
    HomePath,
    RecipeDevice,
    RecipePath,
    SettingOverrides,
    fast_imports,
    keep_pandas_unloaded,
    require_new_path,
    require_path,
    split_commas,
)
from potluck.cli.output import print_json
from potluck.core.errors import InputError

_PACKAGE_FOLDER = Path(__file__).parents[2]
_DEMO_RECIPE = Path(__file__).parents[1] / "demo" / "digits.toml"


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the model and the report in this folder.")
    ] = None,
    device: DeviceOption = "auto",
    as_json: AsJson = False,
) -> None:
    """Simulate a federation on built-in data, with no download.

    Ten sites hold handwritten digits, unevenly divided. The demo compares three ways to train: each
    site alone, all sites together, and all data pooled in one place.
    """
    from potluck.tracking.terminal import print_notice

    print_notice(
        "Ten sites hold 1,797 handwritten digits between them, each mostly of a few kinds."
    )
    logging.getLogger("potluck").setLevel(logging.WARNING)  # a first look needs no details
    with tempfile.TemporaryDirectory(prefix="potluck-") as scratch:
        summary = _simulate(
            _DEMO_RECIPE,
            out or Path(scratch),
            _with_device([], device),
            baselines=True,
            report=bool(out),
        )
    _print_summary(summary, as_json)
    print_notice(
        "\nA site's own rows are mostly of the kinds that it trained on, so they are an easy test "
        "for its lone model."
    )
    if out:
        print_notice(f"The model, its metrics and report.html are in {out}.")
    else:
        print_notice("To keep the model and a report with charts: potluck demo --out runs/demo")
    print_notice("Now with your own files: potluck init a.csv b.csv --label COLUMN")


def examples(
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder to copy them to. It must be new or empty.")
    ] = Path("examples"),
) -> None:
    """Copy the example recipes and scripts into a folder.

    Each file begins with a comment that says what it shows, where its data comes from, and how to
    run it.
    """
    from potluck.tracking.terminal import print_result

    for path, about in _copy_examples(out).items():
        print_result(f"{path}: {about}")


def init(
    files: Annotated[
        list[str],
        Argument(
            metavar="FILE...",
            help="One data file for each site, or a single file to divide among simulated sites.",
        ),
    ],
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The column to predict.  [default: a guess]")
    ] = None,
    columns: Columns = None,
    out: Annotated[
        Path, Option(metavar="FILE", help="The recipe file to write. It must not exist yet.")
    ] = Path("recipe.toml"),
    changes: SettingOverrides = None,
) -> None:
    """Write a first recipe for your data files.

    The command reads the files, guesses the task, the label and the model, and writes a recipe with
    comments for you to edit.
    """
    require_new_path(out)
    from potluck.cli.init import write_recipe
    from potluck.engine.recipes.reading import overlay, parse_assignments

    given = parse_assignments(changes or [])
    if label:
        given = overlay(given, {"task": {"label": label}})
    if columns:
        given = overlay(given, {"data": {"columns": split_commas(columns)}})
    write_recipe(files, given, out)


def check(
    recipe: RecipePath,
    changes: SettingOverrides = None,
    memory: Annotated[
        bool,
        Option(
            "--memory",
            help="Only estimate a language model's memory, without reading weights or data.",
        ),
    ] = False,
    draw: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="For a segmentation: draw a few images with their masks into this new .png file.",
        ),
    ] = None,
    device: RecipeDevice = None,
    as_json: AsJson = False,
    home: HomePath = None,
) -> None:
    """Check a recipe and its data, without training.

    The command reads all the data. It shows how many rows each site has, what the sites agreed
    about the columns, and the size of the model. It warns of columns that differ between sites.

    With --home, or if the recipe names only data.dataset, it checks the recipe against the columns
    that a federation's sites have registered.
    """
    require_path(recipe, "recipe")
    if draw:
        _check_picture_file(draw, memory)
    with fast_imports():
        from potluck.cli.check import check_recipe
        from potluck.cli.check_memory import show_memory
        from potluck.engine.recipes.reading import load_recipe, parse_assignments

    if memory:
        show_memory(load_recipe(recipe, parse_assignments(changes or [])), as_json)
    else:
        check_recipe(recipe, _with_device(changes, device), as_json, home, draw)


def _check_picture_file(draw: Path, memory: bool) -> None:
    if memory:
        raise InputError("--memory reads no data, so it has nothing to --draw. Give one of them.")
    if draw.suffix.lower() != ".png" or draw.exists():
        raise InputError(f"--draw needs the name of a new .png file, which {draw} is not.")


def run(
    recipe: RecipePath,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The folder for the model, the metrics and the report.  [default: runs/RECIPE]",
        ),
    ] = None,
    changes: SettingOverrides = None,
    workers: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The number of processes that train sites.  [default: one for each core, if the "
            "job is big enough]",
        ),
    ] = None,
    baselines: Annotated[
        bool,
        Option(
            "--baselines",
            help="Also train two models to compare with: each site alone, and all data pooled.",
        ),
    ] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help='Train on a Ray cluster: HOST:PORT, or "auto".')
    ] = None,
    rehearse: Annotated[
        bool,
        Option(
            "--rehearse",
            help="Rehearse a real federation: start a coordinator and a process for each site, all "
            "on this machine.",
        ),
    ] = False,
    device: RecipeDevice = None,
    as_json: AsJson = False,
) -> None:
    """Train as a recipe says, with every site simulated.

    To resume a run that was stopped, give the same command again. With --json, the result is the
    content of the run's summary.json.
    """
    from potluck.tracking.terminal import print_notice

    require_path(recipe, "recipe")
    changes = _with_device(changes, device)
    if not rehearse:
        out = out or Path("runs", recipe.stem)
        try:
            summary = _simulate(recipe, out, changes, workers=workers, baselines=baselines, ray=ray)
        except KeyboardInterrupt:
            print_notice("Stopped. The same command goes on from the last finished round.")
            raise
    elif workers is None and ray is None and not baselines:
        out = out or Path("runs", f"{recipe.stem}-rehearsal")
        summary = _rehearse(recipe, out, changes)
    else:
        raise InputError(
            "--workers, --ray and --baselines are for simulations, not for --rehearse."
        )
    _print_summary(summary, as_json)
    kept = "The result's tables" if "analysis" in summary else "The model, its metrics"
    print_notice(f"{kept} and report.html are in {out}.")


def _with_device(changes: list[str] | None, device: str | None) -> list[str]:
    """Return the --set options, with one more for --device if that was given."""
    return [*(changes or []), *([] if device is None else [f"device={json.dumps(device)}"])]


def _simulate(path: Path, out: Path, changes: list[str], **options: Any) -> Mapping[str, Any]:
    """Simulate the recipe at `path`, and return the run's summary."""
    with fast_imports():
        from potluck.engine.recipes.reading import load_recipe, parse_assignments
        from potluck.engine.results.run_folder import RunFolder
        from potluck.simulation.population import read_population
        from potluck.simulation.run import simulate
        from potluck.tracking.progress import progress_bar

    recipe = RunFolder(out).keep_defaults(load_recipe(path, parse_assignments(changes)))
    keep_pandas_unloaded(recipe)
    return simulate(recipe, read_population(recipe), out, progress=progress_bar, **options).values


def _rehearse(path: Path, out: Path, changes: list[str]) -> Mapping[str, Any]:
    """Run the recipe with a real coordinator and sites on loopback, and return the summary."""
    with fast_imports():
        from potluck.engine.recipes.reading import load_recipe, parse_assignments
        from potluck.network.rehearsal import rehearse
        from potluck.simulation.placement import ResourceRequest
        from potluck.simulation.population import read_population
        from potluck.simulation.run import prepare_simulation
        from potluck.tracking.progress import progress_bar

    recipe = load_recipe(path, parse_assignments(changes))
    population = read_population(recipe)
    sites = population.sites  # keep them now, because `prepare_simulation` removes them
    # Preparing reports wrong input before any process starts. The sites get as many threads as
    # in a simulation, because only then are the results the same, bit for bit.
    threads = (
        ResourceRequest(workers=1)
        .placement_for(*prepare_simulation(recipe, population, states=Path()))
        .threads
    )
    return rehearse(recipe, sites, threads, out, progress_bar)


def _print_summary(summary: Mapping[str, Any], as_json: bool) -> None:
    from potluck.tracking.final_tables import show_final_tables

    if as_json:
        print_json(summary)
    else:
        show_final_tables(summary)


def _copy_examples(out: Path) -> dict[Path, str]:
    """Copy the examples, and return each copy's first line, which says what the file shows."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Give another --out.")
    files = sorted(path for path in _examples_folder().iterdir() if path.suffix in (".toml", ".py"))
    try:
        out.mkdir(parents=True, exist_ok=True)
        for path in files:
            shutil.copyfile(path, out / path.name)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
    return {out / path.name: path.read_text("utf-8").split("\n")[0].strip('#" ') for path in files}


def _examples_folder() -> Path:
    """Return where the examples are: inside the package in a wheel, beside `src` in a checkout."""
    installed = _PACKAGE_FOLDER / "examples"
    return installed if installed.is_dir() else _PACKAGE_FOLDER.parents[1] / "examples"
