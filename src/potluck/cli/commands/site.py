"""The `potluck site` commands that register data, run the site and show what it has sent."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from potluck.cli.options import (
    AsJson,
    BaseModels,
    Columns,
    DeviceOption,
    HomePath,
    Merge,
    NewFolder,
    ReadOverrides,
    RunId,
    UntilInputEnds,
    exit_when_input_ends,
    fast_imports,
    home_flag,
    split_commas,
)
from potluck.cli.output import print_json
from potluck.cli.service import LogFormat, LogFormatOption, stopping_on_sigterm
from potluck.core.errors import InputError, RunError

if TYPE_CHECKING:
    from potluck.network.home import MemberHome
    from potluck.network.site.owner import SiteOwner
    from potluck.network.site.policy import RegisteredDataset

TrainData = Annotated[
    list[str] | None,
    Option(
        "--data",
        metavar="NAME=PATH",
        help="Register the rows at PATH as the training data of the dataset NAME. PATH may also be "
        "FILE.py:FUNCTION, a function that returns a torch Dataset. Repeatable.",
    ),
]
TestData = Annotated[
    list[str] | None,
    Option(
        "--test",
        metavar="NAME=PATH",
        help="Register the rows at PATH as the test data of the dataset NAME. Repeatable.",
    ),
]
ValidationData = Annotated[
    list[str] | None,
    Option(
        "--validation",
        metavar="NAME=PATH",
        help="Register the rows at PATH as the validation data of the dataset NAME. Without "
        "them, runs hold out a share of the training data. Repeatable.",
    ),
]
Description = Annotated[
    Path | None,
    Option(
        "--description",
        metavar="FILE",
        help="A Markdown file that describes the data. All members can read it.",
    ),
]
KeepColumns = Annotated[
    list[str] | None,
    Option(
        "--keep",
        metavar="A,B,...",
        help="Offer only these columns. No run or member sees any other. '*' offers all again.",
    ),
]
DropColumns = Annotated[
    list[str] | None,
    Option(
        "--drop",
        metavar="A,B,...",
        help="Do not offer these columns. They stay dropped until --keep names them.",
    ),
]
NotIds = Annotated[
    list[str] | None,
    Option(
        "--not-ids",
        metavar="A,B,...",
        help="The columns that look like ids but identify nobody, so that their common values "
        "may be named. This replaces any earlier list, and '' empties it.",
    ),
]
CompanyCa = Annotated[
    Path | None,
    Option(
        "--ca",
        metavar="FILE",
        help="The certificate of your company's certificate authority, to trust when "
        "connecting. It is remembered for later commands.",
    ),
]
Threads = Annotated[
    int | None,
    Option(metavar="N", min=1, max=1024, help="The number of CPU threads to train with."),
]
MovedUrl = Annotated[
    str | None, Option(metavar="PUBLIC_URL", help="The coordinator's new URL, if it has moved.")
]


@stopping_on_sigterm()
def start(
    device: DeviceOption = "auto",
    threads: Threads = None,
    url: MovedUrl = None,
    ca: CompanyCa = None,
    log_format: LogFormatOption = LogFormat.TEXT,
    home: HomePath = None,
    until_input_ends: UntilInputEnds = False,
) -> None:
    """Run the site: train for approved runs until you stop it.

    If the site stops for any reason, give the same command again. It continues where it left off.

    Each option but --home can also be set in the environment, as in POTLUCK_SITE_LOG_FORMAT.
    """
    if until_input_ends:
        exit_when_input_ends()
    from potluck.network.home import MemberHome
    from potluck.network.site.agent import SiteAgent

    folder = MemberHome(home)
    if url or ca:
        folder.redirect(url, ca)
    SiteAgent(folder, device, threads).run()


def add(
    data: TrainData = None,
    test: TestData = None,
    validation: ValidationData = None,
    columns: Columns = None,
    reading: ReadOverrides = None,
    keep: KeepColumns = None,
    drop: DropColumns = None,
    not_ids: NotIds = None,
    description: Description = None,
    models: BaseModels = None,
    outside: Annotated[
        list[str] | None,
        Option(
            metavar="URL|NAME=FILE",
            help="Allow runs to use an address or a file besides the data, such as a judge model's "
            "URL or its file of questions. Repeatable.",
        ),
    ] = None,
    home: HomePath = None,
) -> None:
    """Register or update a dataset, a base model or an outside address.

    Other members can see a dataset's name, description, columns and permissions. Its paths and its
    rows stay on this machine.
    """
    from potluck.network.allowlist import parse_models, parse_outside
    from potluck.network.site.policy import read_policy
    from potluck.tracking.terminal import print_notice, print_result

    owner = open_owner(home)
    changes = column_changes(keep=keep, drop=drop, not_ids=not_ids)
    datasets = read_dataset_options(
        owner.home, data, validation, test, columns, reading, description, changes
    )
    base_models, resources = parse_models(models or []), parse_outside(outside or [])
    names = [*datasets, *base_models, *resources]
    if not names:
        raise InputError("Give something to add: --data, --test, --model or --outside.")
    owner.add(datasets, base_models, resources)
    print_result(f"Registered: {', '.join(names)}")
    for name in datasets:
        current = read_policy(owner.home).history_of(name).current
        old_runs = owner.runs_on_old_versions(name)
        for run, version in old_runs.items():
            print_notice(
                f"Run {run} goes on with version {version} of {name!r}, which it has already "
                "read. It fails here if the site restarts. Only runs that begin from now on use "
                f"version {current}."
            )
        if old_runs:
            command = f"potluck site withdraw {shlex.quote(name)}{home_flag(home)}"
            print_notice(f"To stop all use of the old rows at once: {command}")


def withdraw(
    dataset: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="The dataset's name. The default is the site's only one."),
    ] = None,
    home: HomePath = None,
) -> None:
    """Withdraw the earlier versions of a dataset that you have registered again.

    The site leaves at once every run that uses an earlier version. What the site has already sent
    cannot be taken back.
    """
    from potluck.tracking.terminal import print_notice, print_result

    runs = open_owner(home).withdraw_old_versions(dataset)
    for run, version in runs.items():
        print_result(f"Left run {run}, which used version {version}.")
    if runs:
        print_notice("Its finished rounds have learned from the old rows. Tell its submitter.")
    else:
        print_notice("No unfinished run uses an earlier version.")


def remove(
    name: Annotated[
        str,
        Argument(
            metavar="NAME",
            help="The name of a dataset, a base model, or an outside address or file.",
        ),
    ],
    home: HomePath = None,
) -> None:
    """Unregister a dataset, a base model or an outside address.

    No file is deleted. All rights to a removed dataset end, so nobody can download the models that
    were trained on it any more.
    """
    from potluck.tracking.terminal import print_result

    open_owner(home).remove(name)
    print_result(f"Removed: {name}")


def doctor(as_json: AsJson = False, home: HomePath = None) -> None:
    """Test the site's connection, clock, disk and data.

    The command follows the way to the coordinator: its name, its port, any proxy, its certificate
    and the sign-in. It says what mends each fault, and exits with status 1 if any check fails.
    """
    with fast_imports():
        from potluck.network.home import MemberHome
        from potluck.network.site.doctor import examine_site
        from potluck.tracking.terminal import print_result

    results, styles = [], {"failed": "red", "warning": "yellow"}
    for found in examine_site(MemberHome(home)):
        results.append(found)
        if not as_json:
            line = f"{found.result:<8}{found.check:<13}{found.detail}"
            print_result(line, styles.get(found.result, ""))
    if as_json:
        print_json(results)
    if failed := [found.check for found in results if found.result == "failed"]:
        raise RunError(f"These checks failed: {', '.join(dict.fromkeys(failed))}.")


def sent(as_json: AsJson = False, home: HomePath = None) -> None:
    """List everything that this site has sent, from its own record.

    The entries marked "names" list the column names and category names that were in its replies.
    """
    from potluck.network.home import MemberHome
    from potluck.network.site.storage import read_sent
    from potluck.tracking.terminal import print_result

    folder = MemberHome(home)
    folder.require_owner()
    entries = read_sent(folder)
    if as_json:
        print_json(entries)
        return
    for entry in entries:
        time, what = entry.pop("time"), entry.pop("what")
        show = _whole_json if what == "names" else _shortened_json
        details = [f"{key}={show(value)}" for key, value in entry.items()]
        print_result(" ".join([time, what, *details]))


def export(run: RunId, folder: NewFolder, merge: Merge = False, home: HomePath = None) -> None:
    """Copy the personalised model that a run trained for this site into a folder."""
    from potluck.tracking.terminal import print_notice, print_result

    round = open_owner(home).export(run, folder, merge)
    print_notice(f"This is the site's model after round {round}.")
    print_result(folder)


def open_owner(home: Path | None) -> "SiteOwner":
    """Return the object through which an owner manages the site in the folder `home`."""
    with fast_imports():
        from potluck.network.home import MemberHome
        from potluck.network.site.owner import SiteOwner

    return SiteOwner(MemberHome(home))


def read_dataset_options(
    home: "MemberHome",
    data: list[str] | None,
    validation: list[str] | None,
    test: list[str] | None,
    columns: str | None,
    assignments: list[str] | None,
    description: Path | None,
    changes: dict[str, list[str]],
) -> dict[str, "RegisteredDataset"]:
    """Read the datasets that the options of `join` or `site add` name, ready to be registered.

    `changes` is the result of `column_changes`.
    """
    if not (data or validation or test or columns or assignments or description or changes):
        return {}
    from potluck.engine.recipes.reading import parse_reading
    from potluck.network.site.owner import read_datasets

    reading = parse_reading(assignments or [])
    if columns:
        reading["columns"] = split_commas(columns)
    return read_datasets(
        home,
        {"train": data or [], "validation": validation or [], "test": test or []},
        reading,
        description,
        changes,
    )


def column_changes(**options: list[str] | None) -> dict[str, list[str]]:
    """Return the column names given to `--keep`, `--drop` and `--not-ids`, by option."""
    return {
        option: [name for text in texts for name in split_commas(text) if name]
        for option, texts in options.items()
        if texts
    }


def _whole_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _shortened_json(value: object, limit: int = 120) -> str:
    text = _whole_json(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
