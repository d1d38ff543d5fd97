"""The `potluck site` commands that decide who may use the data, and on what terms."""

from typing import Annotated, get_args

from typer import Argument, Option

from potluck.cli.commands.site import open_owner
from potluck.cli.options import (
    AsJson,
    CodeDigest,
    HomePath,
    RunId,
    fast_imports,
    home_flag,
    split_commas,
)
from potluck.cli.output import print_json
from potluck.core.disclosure_rules import DisclosureRules
from potluck.core.errors import InputError, suggest

DEFAULT_RIGHTS = "train,download,metrics"
_PIN_STATES = {
    "pinned": "pinned by you",
    "first-seen": "as first seen",
    "unpinned": "not pinned: this is the coordinator's word",
}

DatasetName = Annotated[
    str | None,
    Option(
        "--dataset",
        metavar="NAME",
        help="The dataset that this is about. It is needed if the site has several.",
    ),
]
MemberName = Annotated[
    str, Argument(metavar="MEMBER", help="The name of another site, or of a submitter.")
]


def allow(
    member: Annotated[
        str, Argument(metavar="MEMBER", help="A member's name, or '*' for every member.")
    ],
    to: Annotated[
        str,
        Option(
            metavar="RIGHTS",
            help="The rights, with commas between them: train (submit runs), download (get the "
            "models), metrics (see the scores) and logs (read this site's tracebacks, which "
            'can hold data). "nothing" takes all rights away.',
        ),
    ] = DEFAULT_RIGHTS,
    dataset: DatasetName = None,
    standing: Annotated[
        bool,
        Option(
            "--standing",
            help="Approve this member's runs in advance. Some still wait for you, such as a run "
            "that brings new code.",
        ),
    ] = False,
    key: Annotated[
        str | None,
        Option(
            metavar="FINGERPRINT",
            help="Accept only the key with this fingerprint for the member, as `potluck site pin` "
            "does.",
        ),
    ] = None,
    home: HomePath = None,
) -> None:
    """Set what a member may do with a dataset.

    The rights that you give replace the member's earlier rights.
    """
    from potluck.tracking.terminal import print_result

    rights = [] if to == "nothing" else split_commas(to)
    registered = open_owner(home).allow(member, dataset, rights, standing, key)
    for right, names in [*registered.public.permissions, ("standing", registered.standing)]:
        print_result(f"{registered.public.name}, {right}: {', '.join(names) or 'nobody else'}")


def demand(
    min_cohort: Annotated[
        int | None, Option(metavar="N", help="Require at least this many sites in each round.")
    ] = None,
    secure: Annotated[
        bool,
        Option(
            "--secure",
            help="Require secure aggregation, under which the coordinator sees only sums over "
            "sites.",
        ),
    ] = False,
    epsilon: Annotated[
        float | None,
        Option(
            metavar="NUMBER", help="Require differential privacy, with at most this ε for each run."
        ),
    ] = None,
    budget: Annotated[
        float | None,
        Option(
            metavar="NUMBER",
            help="Require differential privacy, and stop training when all runs together have "
            "spent this ε.",
        ),
    ] = None,
    delta: Annotated[
        float | None,
        Option(
            metavar="NUMBER",
            help="The largest δ that goes with --epsilon and --budget.  [default: 1e-5]",
        ),
    ] = None,
    unit: Annotated[
        str | None,
        Option(
            metavar="record|site",
            help="What --epsilon and --budget protect: each record, or the site as a whole.  "
            "[default: record]",
        ),
    ] = None,
    min_count: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Never name a category, report a metric or train if fewer rows than this are "
            "behind it. If a run sets data.group, people are counted in place of rows.",
        ),
    ] = None,
    min_cell: Annotated[
        int | None,
        Option(
            metavar="N",
            help="In an analysis, withhold a count that covers fewer people than this.  "
            f"[default: {DisclosureRules.min_cell}]",
        ),
    ] = None,
    min_subset: Annotated[
        int | None,
        Option(
            metavar="N",
            help="In an analysis, compute no mean, fit or curve from fewer people than this.  "
            f"[default: {DisclosureRules.min_subset}]",
        ),
    ] = None,
    min_leaf: Annotated[
        int | None,
        Option(
            metavar="N",
            help="In boosted trees, allow no leaf with fewer people than this.  "
            f"[default: {DisclosureRules.min_leaf}]",
        ),
    ] = None,
    max_parameters: Annotated[
        float | None,
        Option(
            metavar="NUMBER",
            help="Refuse a regression with more parameters than this for each person.  "
            f"[default: {DisclosureRules.max_parameters}]",
        ),
    ] = None,
    drop: Annotated[
        list[str] | None,
        Option(
            metavar="DEMAND",
            help="Withdraw an earlier demand, as in --drop min-cohort. A disclosure rule "
            "returns to its default. Repeatable.",
        ),
    ] = None,
    dataset: DatasetName = None,
    as_json: AsJson = False,
    home: HomePath = None,
) -> None:
    """Require protections of every run that uses a dataset.

    The site declines a run that lacks one. Earlier demands stay in force. The command then shows
    all demands, and how much of the privacy budget has been spent.
    """
    with fast_imports():
        from potluck.network.site.privacy_budget import describe_spending, open_ledger
        from potluck.protections.privacy.settings import Unit
        from potluck.tracking.terminal import print_result

    given = {
        "min_cohort": min_cohort,
        "secure": secure or None,
        "epsilon": epsilon,
        "budget": budget,
        "delta": delta,
        "unit": unit,
        "min_count": min_count,
        "min_cell": min_cell,
        "min_subset": min_subset,
        "min_leaf": min_leaf,
        "max_parameters": max_parameters,
    }
    changes = {key: value for key, value in given.items() if value is not None}
    keys = {key.replace("_", "-"): key for key in given}
    for flag in drop or []:
        if flag not in keys:
            raise InputError(f"{flag!r} is no demand. {suggest(flag, keys)}")
        if keys[flag] in changes:
            raise InputError(f"Give --{flag} or --drop {flag}, not both.")
    owner = open_owner(home)
    registered = owner.demand(dataset, changes, [keys[flag] for flag in drop or []])
    name, demands = registered.public.name, registered.demands
    if as_json:
        spent = {unit: open_ledger(owner.home, name, unit).total(name) for unit in get_args(Unit)}
        print_json({"dataset": name, "demands": demands, "epsilon_spent": spent})
        return
    print_result(f"Demands of runs on {name}", "bold")
    for line in [*(demands.describe() or ["None."]), *describe_spending(owner.home, name)]:
        print_result(f"  {line}")
    print_result("Disclosure rules for analyses and trees", "bold")
    for line in demands.disclosure_rules.describe():
        print_result(f"  {line}")


@fast_imports()
def pending(as_json: AsJson = False, home: HomePath = None) -> None:
    """Show the runs that wait for your approval.

    For each run, the command explains what would run here, and what would leave the site.
    """
    from potluck.network.site.policy import read_policy
    from potluck.tracking.terminal import print_notice, print_result

    owner = open_owner(home)
    requests, policy = owner.pending(), read_policy(owner.home)
    if requests:
        from potluck.network.site.consent import explain_run  # loads PyTorch

    for request in requests:
        if bundle := request.signed.bundle:
            bundle.unpack(request.folder / "to-read")
    if as_json:
        print_json(
            [
                {
                    "id": request.id,
                    "submitter": request.signed.order.submitter,
                    "dataset": request.dataset,
                    "code": request.signed.order.code,
                    "obstacle": request.obstacle(policy) or None,
                    "explanation": explain_run(request, policy),
                }
                for request in requests
            ]
        )
        return
    for request in requests:
        print_result(f"Run {request.id}", "bold underline")
        for heading, lines in explain_run(request, policy).items():
            print_result(heading, "bold")
            for line in lines:
                print_result(f"  - {line}".replace("\n", " "))
        if obstacle := request.obstacle(policy):
            print_result(f"Something must be done before you can approve. {obstacle}", "yellow")
        code = f" --code {request.signed.bundle.digest}" if request.signed.bundle else ""
        print_result("To decide, give one of these commands:", "bold")
        print_result(f"potluck site approve {request.id}{code}{home_flag(home)}")
        print_result(f"potluck site decline {request.id}{home_flag(home)}\n")
    if not requests:
        print_notice("No run is waiting for you.")


@fast_imports()
def approve(run: RunId, code: CodeDigest = None, home: HomePath = None) -> None:
    """Let a waiting run use your data."""
    from potluck.tracking.terminal import print_notice, print_result

    owner = open_owner(home)
    print_result(f"Run {owner.approve(run, code).id} is approved.")
    if not owner.is_running:
        print_notice(f"The site is not running. Start it: potluck site start{home_flag(home)}")


@fast_imports()
def decline(run: RunId, home: HomePath = None) -> None:
    """Refuse a run, or withdraw from one that you approved."""
    from potluck.tracking.terminal import print_result

    print_result(f"Run {open_owner(home).decline(run).id} is declined.")


def pin(
    member: MemberName,
    fingerprint: Annotated[
        str,
        Argument(
            metavar="FINGERPRINT",
            help="The fingerprint that `potluck whoami` shows to that member. Get it from them "
            "directly.",
        ),
    ],
    home: HomePath = None,
) -> None:
    """Pin a member's key, so that the site accepts no other.

    The pin applies to the runs that the member submits, and to secure aggregation with their site.
    """
    from potluck.tracking.terminal import print_result

    print_result(f"The key of {member} is pinned: {open_owner(home).pin(member, fingerprint)}")


def unpin(member: MemberName, home: HomePath = None) -> None:
    """Forget the key that is pinned for a member."""
    from potluck.tracking.terminal import print_result

    open_owner(home).unpin(member)
    print_result(f"The key of {member} is no longer pinned.")


def pins(
    require: Annotated[
        bool | None,
        Option(
            "--require/--no-require",
            help="Whether to take part in secure aggregation only with sites whose keys you have "
            "pinned.",
        ),
    ] = None,
    as_json: AsJson = False,
    home: HomePath = None,
) -> None:
    """List the other members' keys, and show which you have pinned."""
    with fast_imports():
        from potluck.network.site.owner import list_pins
        from potluck.tracking.terminal import print_result

    owner = open_owner(home)
    if require is not None:
        owner.require_pins(require)
    listed = list_pins(owner)
    if as_json:
        print_json(listed)
        return
    for name, key in listed["members"].items():
        differs = ", but the coordinator has another key" if key["differs"] else ""
        print_result(f"{name}  {key['fingerprint']}  {_PIN_STATES[key['state']]}{differs}")
    takes = "only keys that you pinned" if listed["require"] else "a site's key as first seen"
    print_result(f"Secure sums take {takes}.")
