"""The entry point of the `potluck` command: its list of commands, its help and its errors."""

import inspect
import logging
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand, TyperGroup

from potluck.cli import service
from potluck.cli.commands import (
    evaluate,
    join,
    predict,
    report,
    run,
    serve,
    site,
    site_allow,
    submit,
    sweep,
    upkeep,
)
from potluck.core.errors import InputError, RunError

log = logging.getLogger(__name__)


class SectionedGroup(TyperGroup):
    """A group of commands whose help lists them under headings.

    Typer's own way to do this needs Rich, which is slow to import.
    """

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: Mapping[str, Any] = self.commands
        width = max(map(len, commands))
        for heading, names in groupby(commands, lambda name: commands[name].rich_help_panel):
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(width), _first_line(commands[name].help)) for name in names]
                )


class PlainHelpCommand(TyperCommand):
    """A command whose help shows arguments as the manual does, without braces or Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [
            *(argument.metavar for argument in self._visible_parameters(ctx, "argument")),
            "[OPTIONS]",
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if arguments := self._visible_parameters(ctx, "argument"):
            with formatter.section("Arguments"):
                formatter.write_dl([(argument.metavar, argument.help) for argument in arguments])
        with formatter.section("Options"):
            formatter.write_dl(
                [option.get_help_record(ctx) for option in self._visible_parameters(ctx, "option")]
            )

    def _visible_parameters(self, ctx: Any, kind: str) -> list[Any]:
        parameters: list[Any] = self.get_params(ctx)
        return [p for p in parameters if p.param_type_name == kind and not p.hidden]


class ServiceCommand(PlainHelpCommand):
    """A command that runs as a service. Each of its options has an environment variable too."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._prefix = "POTLUCK_SERVE" if self.name == "serve" else "POTLUCK_SITE"
        self._parameters = cast(list[Any], self.params)
        for parameter in self._parameters:
            parameter.envvar = service.environment_variable(self._prefix, parameter)
            parameter.show_envvar = True  # in the help, and in an error about the value

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # Typer would split the variable of a repeatable option at every space, even in a path.
        repeatable = {p.opts[0]: p.envvar for p in self._parameters if p.multiple}
        return super().parse_args(ctx, [*service.repeated_options(repeatable, args), *args])

    def invoke(self, ctx: Any) -> Any:
        if ctx.params["log_format"] == service.LogFormat.JSON:
            service.log_as_json()
        # `site start` shares its prefix with `join`, which has all its options and more.
        widest = ctx.find_root().command.commands["serve" if self.name == "serve" else "join"]
        known = [parameter.envvar for parameter in widest.params if parameter.envvar]
        service.warn_of_unknown_variables(self._prefix, known)
        return super().invoke(ctx)


def _first_line(text: str) -> str:
    return inspect.cleandoc(text).splitlines()[0]


def _command_group(
    description: str, sections: Mapping[str, Sequence[Callable[..., None]]]
) -> typer.Typer:
    """Build a Typer group from its commands, which `sections` lists by heading."""
    group = typer.Typer(
        cls=SectionedGroup,
        help=description,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for heading, commands in sections.items():
        for command in commands:
            is_service = command in (serve.serve, join.join, site.start)
            kind = ServiceCommand if is_service else PlainHelpCommand
            group.command(cls=kind, rich_help_panel=heading)(command)
    return group


app = _command_group(
    "Train one model on data that stays with its owners.",
    {
        "Train on one machine": [
            run.demo,
            run.examples,
            run.init,
            run.check,
            run.run,
            sweep.sweep,
        ],
        "Use the results of a run": [
            predict.predict,
            evaluate.evaluate,
            predict.chat,
            predict.export,
            report.report,
            report.scores,
            report.hub,
        ],
        "Coordinate a real federation": [
            serve.serve,
            serve.invite,
            serve.revoke,
            serve.approve,
            serve.audit,
            upkeep.backup,
            upkeep.restore,
            upkeep.retention,
        ],
        "Join a real federation": [join.join, join.whoami, join.dashboard, upkeep.replace_key],
        "Train in a real federation": [
            submit.datasets,
            submit.submit,
            submit.status,
            submit.cancel,
            submit.resume,
            submit.pull,
            upkeep.delete,
        ],
    },
)
_site_app = _command_group(
    "Offer your data to a federation, and decide who may use it.",
    {
        "Offer data": [site.add, site.withdraw, site.remove, site.start, site.doctor],
        "Set conditions for its use": [site_allow.allow, site_allow.demand],
        "Decide on runs": [site_allow.pending, site_allow.approve, site_allow.decline],
        "Verify other members' keys": [site_allow.pins, site_allow.pin, site_allow.unpin],
        "Review the results": [site.sent, site.export],
    },
)
app.add_typer(_site_app, name="site", rich_help_panel="Run a site")


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"potluck {version('potluck')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


class _StderrLogHandler(logging.Handler):
    """A log handler that prints Potluck's messages on standard error, and labels warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        label, style = "Warning: " if record.levelno >= logging.WARNING else "", "yellow"
        if record.levelno >= logging.CRITICAL:  # the error with which the command ends
            label, style = "Error: ", "bold red"
        with suppress(OSError):  # a log on a full disk must not end a server's thread
            _print_notice(record.getMessage(), label, style)


def _print_notice(message: object, label: str, style: str) -> None:
    from potluck.tracking.terminal import print_notice

    print_notice(message, label, style)


def main() -> None:
    """Run the command line. Wrong input exits with status 2, and a failed run with status 1."""
    logger = logging.getLogger("potluck")
    logger.handlers, logger.propagate = [_StderrLogHandler()], False
    logger.setLevel(logging.INFO)
    try:
        if launched_by_torchrun():
            run_on_ranks(_run_command)
        else:
            _run_command()
    except service.Terminated:
        log.info("Stopped on SIGTERM. Start it again to go on.")
        sys.exit(0)
    except InputError as error:
        log.critical("%s", error)
        sys.exit(2)
    except RunError as error:
        if error.__cause__ and not isinstance(error.__cause__, OSError):  # a bug in some code
            log.info("%s", "".join(traceback.format_exception(error.__cause__)))
        log.critical("%s", error)
        sys.exit(1)


def _run_command() -> None:
    """Run the command that the arguments name, and turn a full disk into a plain error."""
    try:
        try:
            app(prog_name="potluck")
        finally:
            if sys.stdout:
                sys.stdout.flush()  # now, because a failure at exit could no longer be handled
    except OSError as error:
        from potluck.core.retry import is_full_disk
        from potluck.tracking.terminal import discard_output

        if not (isinstance(error, BrokenPipeError) or is_full_disk(error)):
            raise
        discard_output(sys.stdout)
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has seen enough
            sys.exit(1)
        target = error.filename or "the output"
        raise RunError(f"Cannot write {target}: {error.strerror or error}.") from error


def launched_by_torchrun() -> bool:
    """Return whether `torchrun` started this process as one of several ranks."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def run_on_ranks(command: Callable[[], Any]) -> None:
    """Run a command in the processes (ranks) that `torchrun` started.

    Rank 0 carries out the command, and the other ranks only help it to train.
    """
    from potluck.engine.sites.torchrun import follow, leading
    from potluck.network.site.session import read_site_data as read_site
    from potluck.simulation.run import read_sites_at_rank as read_population
    from potluck.training.ranks import Ranks

    ranks = Ranks.join()
    if ranks.rank > 0:
        follow(ranks, {"site": read_site, "population": read_population})
        return
    with leading(ranks):
        try:
            command()
        except SystemExit as end:  # a command that succeeds also ends this way
            if end.code:
                raise
