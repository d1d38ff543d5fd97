"""The coordinator's commands: `serve`, `invite`, `revoke`, `approve` and `audit`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from potluck.cli.options import (
    AsJson,
    BaseModels,
    CodeDigest,
    RunId,
    StorePath,
    UntilInputEnds,
    exit_when_input_ends,
    fast_imports,
    home_flag,
)
from potluck.cli.output import print_json
from potluck.cli.service import LogFormat, LogFormatOption, stopping_on_sigterm
from potluck.core.errors import InputError

if TYPE_CHECKING:
    from potluck.network.admin import Admin

AdminHome = Annotated[
    Path | None,
    Option(
        "--home",
        metavar="DIR",
        help="Act from another machine, as the administrator whose key and settings are in "
        "this folder.",
    ),
]
MemberName = Annotated[str, Argument(metavar="NAME", help="The member's name.")]


@stopping_on_sigterm()
def serve(
    url: Annotated[
        str | None,
        Option(
            metavar="PUBLIC_URL",
            help="The URL at which members reach the coordinator. It is remembered for later "
            "starts.",
        ),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The port to listen on.  [default: the port in --url, or the one used last time, "
            "or 8443]",
        ),
    ] = None,
    cert: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Your own TLS certificate, in place of one that the coordinator makes.",
        ),
    ] = None,
    key: Annotated[
        Path | None, Option(metavar="FILE", help="The private key of the certificate in --cert.")
    ] = None,
    behind_proxy: Annotated[
        bool,
        Option(
            "--behind-proxy",
            help="Serve plain HTTP, because a proxy in front of the coordinator handles TLS.",
        ),
    ] = False,
    trusted_proxies: Annotated[
        list[str] | None,
        Option(
            "--trusted-proxy",
            metavar="ADDRESS",
            help="The IP address or network of a proxy whose X-Forwarded-For header is believed. "
            "Repeatable.  [default: this machine, with --behind-proxy]",
        ),
    ] = None,
    keep_alive: Annotated[
        int | None,
        Option(
            metavar="SECONDS",
            min=1,
            max=86400,
            help="How long an idle connection stays open. It must be longer than a proxy keeps "
            "its own.  [default: 620 with a proxy, or else 75]",
        ),
    ] = None,
    models: BaseModels = None,
    outside: Annotated[
        list[str] | None,
        Option(
            metavar="URL|NAME=FILE",
            help="Allow runs to use a Hub repository (hf://OWNER/NAME), a Weights & Biases project "
            "(wandb://ENTITY/PROJECT) or a file of held-out rows (NAME=FILE). Repeatable.",
        ),
    ] = None,
    max_runs: Annotated[
        int,
        Option(
            metavar="N",
            min=1,
            help="The most runs that train at the same time. Others wait in a queue.",
        ),
    ] = 4,
    keep_days: Annotated[
        float,
        Option(
            metavar="NUMBER",
            min=0,
            help="The number of days for which a run's checkpoints are kept after it ends.",
        ),
    ] = 30,
    metrics_token_file: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A file with a secret token. Whoever sends it as a bearer token may read "
            "/metrics.",
        ),
    ] = None,
    webhook: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Post a message to this URL when a run waits for members, or has ended.",
        ),
    ] = None,
    log_format: LogFormatOption = LogFormat.TEXT,
    store: StorePath = None,
    until_input_ends: UntilInputEnds = False,
) -> None:
    """Start the coordinator, the server that members connect to.

    If the coordinator stops for any reason, give the same command again. It resumes every run.

    Each option but --store can also be set in the environment, as in POTLUCK_SERVE_MAX_RUNS.
    """
    if until_input_ends:
        exit_when_input_ends()
    with fast_imports():
        from potluck.network.allowlist import parse_models, parse_outside
        from potluck.network.coordinator import app
        from potluck.network.coordinator.store import store_path

    settings = app.ServerSettings(
        url=url,
        host=host,
        port=port,
        cert=cert,
        key=key,
        behind_proxy=behind_proxy,
        trusted_proxies=trusted_proxies or [],
        keep_alive=keep_alive,
        metrics_token_file=metrics_token_file,
        webhook=webhook,
        models=parse_models(models or []),
        outside=parse_outside(outside or []),
        max_runs=max_runs,
        keep_days=keep_days,
    )
    app.serve(store_path(store), settings)


def invite(
    name: MemberName,
    role: Annotated[
        str,
        Option(
            metavar="NAME",
            help="The member's role: owner (has data), submitter (only submits runs) or "
            "administrator.",
        ),
    ] = "owner",
    hours: Annotated[
        float, Option(metavar="NUMBER", help="The number of hours until the invitation expires.")
    ] = 72,
    store: StorePath = None,
    home: AdminHome = None,
) -> None:
    """Print an invitation with which one new member can join.

    The invitation works once. Send it privately, because whoever has it can join under that name.
    """
    from potluck.network.protocol import Invite, validate_input

    print(
        _open_admin(store, home).invite(validate_input(Invite, name=name, role=role, hours=hours))
    )


def revoke(name: MemberName, store: StorePath = None, home: AdminHome = None) -> None:
    """Remove a member at once, or withdraw an unused invitation."""
    from potluck.tracking.terminal import print_result

    _open_admin(store, home).revoke(name)
    print_result(f"{name} is revoked.")


def approve(
    run: RunId,
    code: CodeDigest = None,
    as_json: AsJson = False,
    store: StorePath = None,
    home: AdminHome = None,
) -> None:
    """Review the code of a run, and let it run at the coordinator.

    Only a run that brings its own Python files needs this. Without --code, the command prints those
    files and their digest. With --code, it approves them.
    """
    from potluck.tracking.terminal import print_notice, print_result

    admin = _open_admin(store, home)
    signed = admin.order(run)
    if signed.order.code is None or signed.bundle is None:
        raise InputError(f"Run {signed.id} carries no code. Only its sites' owners approve it.")
    if code:
        admin.approve_code(signed.id, code)
    order, files = signed.order, signed.bundle.files
    if as_json:
        print_json(
            {"id": signed.id, "submitter": order.submitter, "code": order.code, "files": files}
        )
    elif code:
        print_result(f"The code of run {signed.id} may run at the coordinator.")
    else:
        for name, source in files.items():
            print_result(f"# {name}", "bold")
            print_result(source)
        print_notice(
            f"From {order.submitter}. It can do anything that the coordinator's account can."
        )
        place = f" --store {shlex.quote(str(store))}" if store else home_flag(home)
        print_notice(f"To allow that: potluck approve {signed.id} --code {order.code}{place}")


def audit(
    expect: Annotated[
        str | None,
        Option(
            metavar="HASH",
            help="Fail unless the log contains this hash, which you noted from an earlier audit.",
        ),
    ] = None,
    as_json: AsJson = False,
    store: StorePath = None,
    home: AdminHome = None,
) -> None:
    """Print the log of who did what, and verify that it is unaltered."""
    from potluck.network.coordinator.store.audit import verify_audit_log
    from potluck.tracking.terminal import print_notice, print_result

    entries = _open_admin(store, home).audit()
    if as_json:
        print_json(entries)
    else:
        for entry in entries:
            detail = " ".join(
                f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in entry.detail.items()
            )
            print_result(f"{entry.number:4} {entry.time} {entry.actor}: {entry.action} {detail}")
    verify_audit_log(entries, expect)
    last = f" Note its last hash, for --expect: {entries[-1].hash}" if entries else ""
    print_notice(f"The chain of {len(entries)} entries is whole.{last}")


def _open_admin(store: Path | None, home: Path | None) -> "Admin":
    from potluck.network.admin import open_admin

    return open_admin(store, home)
