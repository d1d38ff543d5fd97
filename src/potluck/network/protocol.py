"""The JSON messages that members and the coordinator exchange.

Tensors are not in these messages. They are sent as separate files, called blobs.

Without changing the protocol's number, a release may add routes. It may also add a key, if the key
has a default and is safe to ignore. Any other change, even a new value of a `Literal`, needs a new
protocol beside this one. The classes' names are public as well, because they name the schemas in
`/v1/openapi.json`.
"""

from importlib.metadata import version
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from potluck.core.errors import InputError
from potluck.core.progress import GlobalProgress, Goal, PeerProgress

PROTOCOL = 1
API_PREFIX = f"/v{PROTOCOL}"
RELEASE = version("potluck")
"""The version of the installed Potluck.

It is only shown to people. `PROTOCOL` decides which versions can work together.
"""

HEARTBEAT_SECONDS = 5
LONGEST_HEARTBEAT_SECONDS = 20
"""The longest pause between heartbeats for which the coordinator of a large federation asks."""
OFFLINE_SECONDS = 15
"""The silence after which a site counts as offline. It grows with the pause between heartbeats."""
JOB_CHECK_SECONDS = 2.0
"""How often a working site asks whether its job is still wanted."""
POLL_SECONDS = 20
"""How long the coordinator keeps a site's request for work open while it has nothing new to say.

Proxies commonly allow 60 s of silence.
"""

STUCK_PREFIX = "cannot "
"""The start of a heartbeat's activity if the site runs, but cannot get its work done."""

EVERYONE = "*"
"""The name that means "every member" in a list of the members who have a right."""
MAX_NAME_LENGTH = 64


def check_name(name: str) -> str:
    """Return the name of a member or dataset, or raise ValueError if it is not a valid one."""
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or name != name.strip():
        raise ValueError(
            f"a name has 1 to {MAX_NAME_LENGTH} printable characters, and no outer spaces"
        )
    if name.startswith(".") or set(name) & set("/\\*"):
        raise ValueError("a name has no slash or star, and does not start with a dot")
    return name


Name = Annotated[str, AfterValidator(check_name)]
Grantee = Literal["*"] | Name
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
RunId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
WireStateVersion = Annotated[str, Field(pattern=r"^[0-9]{1,12}-[0-9]{1,12}$")]
ShortText = Annotated[str, Field(max_length=1000)]
Role = Literal["administrator", "owner", "submitter"]
Right = Literal["train", "download", "metrics", "logs"]
DatasetPart = Literal["train", "validation", "test"]
VerdictState = Literal["pending", "approved", "declined"]
RunState = Literal["waiting", "queued", "running", "paused", "done", "failed", "cancelled"]

ROLES: tuple[Role, ...] = get_args(Role)
RIGHTS: tuple[Right, ...] = get_args(Right)
DATASET_PARTS: tuple[DatasetPart, ...] = get_args(DatasetPart)
UNFINISHED_STATES: tuple[RunState, ...] = ("waiting", "queued", "running")
"""The states that the coordinator stores for a run that has not ended.

"paused" is never stored. It is shown for a running run that cannot write to the coordinator's store
for now.
"""
ENDED_STATES: tuple[RunState, ...] = ("done", "failed", "cancelled")
RUN_HAS_ENDED = "The run has ended."
"""The reason with which a site declines a run that it has seen end.

The coordinator acts on these exact words, and sites of every release send them.
"""


class WireModel(BaseModel):
    """The base of all messages. It ignores any key that a later release adds."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


W = TypeVar("W", bound=WireModel)


def validate_input(message_type: type[W], **fields: Any) -> W:
    """Build a message from what a user typed, or raise an InputError that names the bad value."""
    try:
        return message_type.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[-1]
        raise InputError(
            f"{problem['loc'][0]} cannot be {problem['input']!r:.80}: {validation_reason(problem)}."
        ) from None


def validation_reason(problem: ErrorDetails) -> str:
    """Return one of pydantic's errors as a short reason for a user."""
    if problem["type"] == "extra_forbidden":
        return "there is no such key"
    return problem["msg"].removeprefix("Value error, ")


class Hello(WireModel):
    """The coordinator's greeting: its protocols, proof of who it is, and a sign-in challenge."""

    release: ShortText
    protocols: list[int]
    """The protocols that the coordinator supports. It sends this greeting under each of them."""
    proof: ShortText
    """The caller's nonce, signed with the key of the coordinator's own CA."""
    challenge: ShortText
    """A text that a member signs with its key, within a minute, to get a session."""


class Enrolment(WireModel):
    """The public key with which an invited member joins."""

    key: ShortText


class Session(WireModel):
    """A bearer token for a member who has signed in."""

    token: ShortText


class Link(WireModel):
    """The single-use secret with which a browser signs in to the dashboard."""

    secret: Annotated[str, Field(pattern="^[A-Za-z0-9_-]{1,100}$")]
    certificate: ShortText | None
    """The SHA-256 fingerprint of the coordinator's certificate, if it made that itself."""


class Member(WireModel):
    """A member of the federation, with its role and public key."""

    name: Name
    role: Role
    key: ShortText
    revoked: bool = False


class Invite(WireModel):
    """An administrator's request for an invitation, which will be valid for `hours`."""

    name: Name
    role: Role = "owner"
    hours: Annotated[float, Field(gt=0, le=24 * 366)] = 72


class Invited(WireModel):
    """A new invitation, as the text to send to the invited member."""

    invitation: str


class Permissions(WireModel):
    """The members who have each right to a dataset, besides its owner."""

    train: list[Grantee] = Field(default_factory=list)
    download: list[Grantee] = Field(default_factory=list)
    metrics: list[Grantee] = Field(default_factory=list)
    logs: list[Grantee] = Field(default_factory=list)

    def grants(self, right: Right, member: str) -> bool:
        holders = getattr(self, right)
        return member in holders or EVERYONE in holders


class Dataset(WireModel):
    """A dataset's public description, which is all that leaves a site when it registers data."""

    name: Name
    description: Annotated[str, Field(max_length=100_000)] = ""
    """The owner's description, in Markdown."""
    parts: Annotated[dict[DatasetPart, dict[ShortText, ShortText]], Field(min_length=1)]
    """For each part of the data (train, validation or test), the type of each column."""
    opener: bool = False
    """Whether the owner's own script reads the data."""
    permissions: Permissions = Permissions()


class Offer(Dataset):
    """A dataset's description, with the site that holds it."""

    site: Name

    def grants(self, right: Right, member: str) -> bool:
        return member == self.site or self.permissions.grants(right, member)


class Verdict(WireModel):
    """A site's decision on a run, and the reason."""

    state: VerdictState = "pending"
    reason: ShortText = ""


class Blob(WireModel):
    """The SHA-256 and the size in bytes of a file that is transferred."""

    digest: Digest
    size: Annotated[int, Field(ge=0)]


class JobGoal(Goal, extra="ignore"):
    """The amount of training after which a site finishes a job.

    Unknown keys are safe to ignore, because the coordinator also tells the site when to finish.
    """


class Job(WireModel):
    """One step for one site to run. The same work always has the same id."""

    id: Digest
    run: RunId
    step: ShortText
    round: Annotated[int, Field(ge=0)]
    number: Annotated[int, Field(ge=0)]
    """The job's position among the coordinator's calls to the sites in this round."""
    base: WireStateVersion | None
    """The version of the site's saved state from which the step starts."""
    committed: WireStateVersion | None
    """The version of the site's saved state after the last round that the coordinator saved."""
    agreed: Blob | None
    """What the sites agreed on before training, such as labels and scaling, once they have."""
    arguments: list[Blob]
    """The step's arguments: first those that all sites get, then any that only this site gets."""
    until: JobGoal | None = None
    enclosed: dict[Digest, Annotated[str, Field(pattern="^([0-9a-f]{2})*$")]] = {}
    """The arguments that are too small to be worth a download, in hexadecimal, by digest."""


class SignedProgress(WireModel):
    """A site's signed report of how far it is with a job."""

    text: Annotated[str, Field(max_length=4000)]
    """A `PeerProgress` as JSON. The site signs the job's id, a space and this text."""
    signature: ShortText


class Question(WireModel):
    """A working site's question whether to go on with its job, with any progress report."""

    run: RunId
    round: int
    number: int
    report: SignedProgress | None = None


class Advice(WireModel):
    """The coordinator's answer to a working site: go on with the job, finish it now, or drop it."""

    action: Literal["go on", "finish", "drop"]
    time: Annotated[float, Field(ge=0, le=1e12)]
    """The time by the coordinator's clock, in seconds since 1970."""
    again: Annotated[float, Field(ge=0.01, le=60)] = JOB_CHECK_SECONDS
    """The seconds after which to ask again."""
    refusal: ShortText = ""
    """Why the site's last report was refused, if it was."""


class Assignment(WireModel):
    """A run that asks a site to take part, with the run's state and the site's decision."""

    run: RunId
    state: RunState
    verdict: Verdict
    """The site's decision, as the coordinator has it."""


class Work(WireModel):
    """The answer to a site's poll: its runs, and its next job if there is one."""

    cursor: ShortText
    """A token to send with the next poll. The coordinator then waits until it has news."""
    runs: list[Assignment] | None
    """The runs that ask the site to take part, or None if nothing changed since its cursor."""
    job: Job | None


class Heartbeat(WireModel):
    """A site's sign of life, with a word on what it is doing."""

    activity: ShortText


class HeartbeatPace(WireModel):
    """The coordinator's answer to a heartbeat. The first release answers with null instead."""

    again: Annotated[float, Field(ge=1, le=60)] = HEARTBEAT_SECONDS
    """The seconds after which to send the next heartbeat."""


class Failure(WireModel):
    """A site's report that it cannot do a job."""

    reason: ShortText
    """Why the job failed. It holds no data, and all who can see the run see it."""
    log: Annotated[str, Field(max_length=100_000)] = ""
    """The traceback, which is sent only if the owner lets somebody else read the dataset's logs."""


class Received(WireModel):
    """How much of a reply that a site is uploading has arrived at the coordinator."""

    offset: Annotated[int, Field(ge=0)]
    complete: bool


class SiteStatus(WireModel):
    """What one site is doing in a run."""

    name: Name
    verdict: VerdictState
    late: bool
    """Whether the run is waiting for this site, or going on without it."""
    doing: str
    """The site's activity in words for people. The wording may change."""
    rounds_missed: int = 0
    log: str = ""
    progress: PeerProgress | None = None


class RunStatus(WireModel):
    """A run's state and progress, as far as the member who asks may know them."""

    id: RunId
    state: RunState
    detail: str
    submitter: Name
    dataset: ShortText
    """The name of the run's dataset, or the names of several, for people to read."""
    created: str
    rounds: int
    """The number of rounds asked for. It is 0 if the run only scores a model, or checks data."""
    rounds_done: int
    loss: float | None
    sites: list[SiteStatus]
    seconds_left: float | None = None
    """The time left at the pace of the last rounds. None means unknown."""
    progress: GlobalProgress | None = None
    """The sites' progress in the current round, or None if that is unknown.

    It is known only if the strategy sets a goal for each round, such as a number of samples.
    """
    warnings: list[str] = []
    """The run's warnings so far that the member may read."""
    is_analysis: bool = False
    """Whether the run goes on until it has converged, so that `rounds` is only a limit."""
    held_up_by: list[Name] = []
    """The sites that a running run cannot go on without, and that are offline or have withdrawn."""

    @property
    def planned_rounds(self) -> int | None:
        """The number of rounds that the run takes in all, or None while that is not known."""
        if self.state == "done":
            return self.rounds_done
        return None if self.is_analysis else self.rounds


class AuditEntry(WireModel):
    """One entry of the audit log. Its hash covers all entries before it."""

    number: int
    time: str
    actor: str
    action: str
    detail: dict[str, Any]
    hash: str
