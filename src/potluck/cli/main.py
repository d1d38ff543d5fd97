"""The entry point: the commands, and what errors look like."""

import logging
import sys
import traceback
from contextlib import suppress
from typing import Annotated

import typer

from potluck.cli import (
    chatting,
    coordinating,
    dashboard,
    demanding,
    hub,
    launching,
    local,
    owning,
    pinning,
    reporting,
    scores,
    submitting,
)
from potluck.core.errors import InputError, RunError

app = typer.Typer(
    help="Train one model on data that stays with its owners.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(local.demo, local.init, local.check, local.run, local.predict, chatting.chat, local.export),
    *(coordinating.serve, coordinating.invite, coordinating.revoke),
    *(coordinating.approve, coordinating.audit, owning.join, owning.whoami),
    *(submitting.datasets, submitting.submit, submitting.status),
    *(
        submitting.cancel,
        submitting.resume,
        submitting.pull,
        hub.hub,
        reporting.report,
        scores.scores,
        dashboard.dashboard,
    ),
):
    app.command()(command)
for site_command in (demanding.demand, pinning.pin, pinning.unpin, pinning.pins):
    owning.site.command()(site_command)
app.add_typer(owning.site, name="site")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"potluck {version('potluck')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        with suppress(OSError):  # a log on a full disk must not end a server's thread
            _notify(record.getMessage(), "Warning: " if warning else "", "yellow")


def _notify(message: object, label: str, style: str) -> None:
    from potluck.tracking.terminal import notify

    notify(message, label, style)


def main() -> None:
    logger = logging.getLogger("potluck")
    logger.handlers, logger.propagate = [_Notices()], False
    logger.setLevel(logging.INFO)
    try:
        if launching.has_other_ranks():
            launching.run_on_ranks(lambda: app(prog_name="potluck"))
        else:
            app(prog_name="potluck")
    except InputError as error:
        _notify(error, "Error: ", "bold red")
        sys.exit(2)
    except RunError as error:
        if error.__cause__ and not isinstance(error.__cause__, OSError):  # a fault in some code
            _notify("".join(traceback.format_exception(error.__cause__)), "", "")
        _notify(error, "Error: ", "bold red")
        sys.exit(1)
