"""Checks of a site's reply, which the coordinator makes before it uses any of it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from torch import Tensor

from potluck.core import messages
from potluck.core.messages import Message
from potluck.core.reducers import Mean, Sum
from potluck.core.run_warnings import MAX_WARNING_LENGTH, MAX_WARNINGS_PER_SITE
from potluck.core.steps import Reducer
from potluck.core.transport import (
    PartialAggregate,
    ReplyMetadata,
)
from potluck.core.weights import Weights
from potluck.engine.rounds.plan import RunPlan
from potluck.network.protocol import DatasetPart, Digest, ShortText, WireModel
from potluck.protections.privacy.ledger import StoredSpend

MAX_HEADER_BYTES = 32 * 2**20
MAX_DEPTH = 32
MAX_ROWS = 10**9
MAX_WEIGHT = 10**12
ABSURD_UPDATE_RATIO = 1e6
"""How many times larger than most sites' an update must be to count as absurd."""
ABSURD_NUMBER_RATIO = 1e30
"""The same for a statistic. It is far higher, because a task copes with a few wild cells."""
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
"""The smallest number that is rounded to infinity in float32."""
_ALLOWED_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}

FieldPath = tuple[str, ...]
FieldCheck = Callable[[Mapping[str, Any]], None]
"""A function that uses one reply's fields as the run will later use their totals over all sites.

It raises `InvalidReply` if that fails.
"""
RowCount = Annotated[int, Field(ge=0, le=MAX_ROWS)]

_validation_lock = threading.Lock()
"""Lets one reply be checked at a time: each is mapped into memory, and may be the model's size."""


class InvalidReply(Exception):
    """A reply is refused. The message says why, and never quotes the reply's values."""


class _MetadataSchema(WireModel):
    """The schema of a reply's metadata, which a site sends together with the step's results."""

    weight: Annotated[float, Field(ge=0, le=MAX_WEIGHT)]
    saved: bool
    examples: Annotated[int, Field(ge=0, le=MAX_WEIGHT)]
    loss: float
    spent: Annotated[list[StoredSpend], Field(max_length=16)] = Field(default_factory=list)
    checks_data: bool = False
    warnings: Annotated[
        list[Annotated[str, Field(max_length=MAX_WARNING_LENGTH)]],
        Field(max_length=MAX_WARNINGS_PER_SITE),
    ] = Field(default_factory=list)


class _ReplySchema(WireModel):
    """The schema of a whole reply, as a site sends it."""

    note: _MetadataSchema  # "note" is the metadata's name on the wire
    fields: dict[str, Any]
    fingerprint: Digest


class _StepRowsSchema(WireModel, extra="forbid"):
    """The schema of a site's rows in and out at one step of `[prepare]`."""

    step: ShortText
    rows_in: RowCount
    rows_out: RowCount


class _RowCountsSchema(WireModel, extra="forbid"):
    """The schema of a site's row counts."""

    train_rows: RowCount
    validation_rows: RowCount
    test_rows: RowCount
    dropped_rows: RowCount
    group: ShortText | None = None
    prepared: dict[DatasetPart, Annotated[list[_StepRowsSchema], Field(max_length=20)]] | None = (
        None
    )


class _CustomMetricSchema(WireModel):
    """The schema of a site's totals for one of the user's own metrics."""

    sum: float
    rows: RowCount
    wholes: RowCount


class _LoneModelSchema(WireModel):
    """The schema of what a site says of the model that it has trained alone."""

    metrics: dict[ShortText, float]
    sums: dict[ShortText, dict[ShortText, float | dict[ShortText, float]]]


_OneVote = Annotated[int, Field(ge=1, le=1)]
_SizeVote = Annotated[
    dict[Annotated[str, Field(pattern=r"^step -?[0-9]{1,4}$")], _OneVote], Field(max_length=1)
]


class _VotesSchema(WireModel):
    """The schema of a site's votes on one column, in the checks across sites."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, dict[str, _OneVote]]

    low: _SizeVote | None = None
    median: _SizeVote | None = None
    high: _SizeVote | None = None
    places: dict[str, Annotated[int, Field(ge=0, le=10**4)]] | None = None


_ENGINE_FIELD_SCHEMAS: dict[tuple[str, str], TypeAdapter[Any]] = {
    ("census.count", "counts"): TypeAdapter(_RowCountsSchema),
    ("checks.profile", "headers"): TypeAdapter(dict[ShortText, dict[ShortText, ShortText]]),
    ("checks.profile", "votes"): TypeAdapter(dict[str, _VotesSchema]),
    ("checks.compare", "refusals"): TypeAdapter(list[Annotated[str, Field(max_length=100_000)]]),
    ("evaluation.measure", "metrics"): TypeAdapter(dict[str, float]),
    ("evaluation.assess", "estimates"): TypeAdapter(
        dict[ShortText, Annotated[list[float], Field(min_length=1, max_length=3)]]
    ),
    ("baselines.alone", "own"): TypeAdapter(_LoneModelSchema),
    ("evaluation.measure", "own"): TypeAdapter(dict[str, _CustomMetricSchema]),
}


@dataclass(frozen=True)
class ValidatedReply:
    """A reply that has passed its checks. Its fields stay on disk until they are read."""

    path: Path
    metadata: ReplyMetadata
    fingerprint: str
    shapes: dict[FieldPath, object]
    """The shape of each value inside the fields that are summed, by its path."""
    magnitudes: dict[FieldPath, float]
    """The size of each summed number, and of the largest parameter in each averaged `Weights`."""

    def read(self, site: str) -> PartialAggregate:
        """Load the reply's fields, as an aggregate of this one site."""
        return PartialAggregate({site: self.metadata}, messages.load(self.path)["fields"])


@dataclass(frozen=True)
class ReplyValidator:
    """Checks a reply against what its job asked for."""

    step: str
    reducers: Mapping[str, Reducer]
    layouts: frozenset[object]
    """The sets of tensor names and shapes that are allowed for `Weights` in the reply.

    Each is a result of `weights_layout`. If there are none, any names and shapes are allowed.
    """
    max_weight: float
    field_check: FieldCheck | None = None

    def inspect(self, path: Path) -> ValidatedReply:
        """Check the reply in a file, and return it or raise `InvalidReply`."""
        with path.open("rb") as file:
            if int.from_bytes(file.read(8), "little") > MAX_HEADER_BYTES:
                raise InvalidReply("it is not a safetensors file, or its header is too large")
        with _validation_lock:
            try:
                return self._inspect(path, messages.load(path))
            except (messages.DamagedMessage, NotImplementedError, RuntimeError):
                raise InvalidReply("it is not a well-formed message") from None
            except ValidationError as error:
                problem = error.errors()[0]
                field_path = ".".join(map(str, problem["loc"]))
                raise InvalidReply(f"{field_path!r:.80} is wrong: {problem['msg']}") from None

    def _inspect(self, path: Path, message: Message) -> ValidatedReply:
        seen: dict[int, float] = {}
        for field_path, value in _walk(message):
            self._check_value(field_path, value, seen)
        envelope = _ReplySchema.model_validate(message, strict=True)
        metadata, fields = envelope.note, envelope.fields
        if fields.keys() != self.reducers.keys():
            raise InvalidReply(f"its fields should be: {', '.join(self.reducers)}")
        if metadata.weight > self.max_weight:
            raise InvalidReply(
                f"its weight is {metadata.weight:g}, above the site's {self.max_weight:g}"
            )
        for name, value in fields.items():
            if schema := _ENGINE_FIELD_SCHEMAS.get((self.step, name)):
                schema.validate_python(value, strict=True)
        decoded = {name: self._decode(name, value, seen) for name, value in fields.items()}
        summed = {name: value for name, (r, value) in decoded.items() if isinstance(r, Sum)}
        shapes: dict[FieldPath, object] = {}
        for field_path, value in _walk(summed):
            # Sites may send different tensor names to one sum, so compare each tensor alone.
            if isinstance(value, Weights) and not self.layouts:
                shapes |= {(*field_path, name): tensor.shape for name, tensor in value.items()}
                shapes[field_path] = "weights"
            else:
                shapes[field_path] = _shape_of(field_path, value)
        if self.field_check:
            self.field_check(fields)
        size = messages.size(fields)
        sized = ReplyMetadata(**metadata.model_dump(), bytes=size)  # type: ignore[typeddict-item]
        magnitudes = {at: abs(n) for at, n in _walk(summed) if isinstance(n, int | float)}
        for name, (reducer, value) in decoded.items():
            if isinstance(reducer, Mean) and isinstance(value, Weights):
                magnitudes[name,] = max((seen[id(t)] for t in value.parameters.values()), default=0)
        return ValidatedReply(path, sized, envelope.fingerprint, shapes, magnitudes)

    def _decode(
        self, field: str, value: Message, seen: dict[int, float]
    ) -> tuple[Reducer, Message]:
        """Decode a field, such as a compressed one, and return a reducer and the decoded value.

        The reducer is the one that combines the decoded values of all sites.
        """
        try:
            reducer, decoded = self.reducers[field].validate(value)
        except ValueError as error:
            raise InvalidReply(f"{_format_path((field,))} cannot be used: {error}") from None
        if decoded is not value:
            for field_path, part in _walk(decoded, (field,)):
                own: dict[int, float] = {}  # a decoded tensor may be one that was sent
                self._check_value(field_path, part, own)
                seen |= own
        return reducer, decoded

    def _check_value(self, field_path: FieldPath, value: Message, seen: dict[int, float]) -> None:
        """Check one value. `seen` gets the magnitude of each of its tensors, by the tensor's id."""
        if isinstance(value, Weights):
            if self.layouts and weights_layout(value) not in self.layouts:
                raise InvalidReply(
                    f"{_format_path(field_path)} does not have the model's names and shapes"
                )
            for name, tensor in value.items():
                self._check_value((*field_path, name), tensor, seen)
        elif isinstance(value, Tensor):
            if value.dtype not in _ALLOWED_DTYPES or id(value) in seen:
                raise InvalidReply(
                    f"{_format_path(field_path)} has an odd type, or repeats another tensor"
                )
            seen[id(value)] = magnitude = _magnitude(value)
            # A model converts the values to float32, in which they must stay finite.
            if not magnitude < _FLOAT32_OVERFLOW:
                raise InvalidReply(f"{_format_path(field_path)} is not finite")
        elif isinstance(value, int | float) and not abs(value) < 1e300:
            raise InvalidReply(f"{_format_path(field_path)} is not finite")


def evaluation_check(plan: RunPlan) -> FieldCheck:
    """Return a check that a site's evaluation gives exactly the recipe's metrics."""
    learner, own = plan.learner, plan.recipe.evaluate.metrics.keys()

    def check(fields: Mapping[str, Any]) -> None:
        try:
            (group,) = fields["tally"] if plan.recipe.groups else [None]
            metrics = learner.for_group(group).metrics(fields["tally"])
            names = {name: float(value) for name, value in metrics.items()}.keys()  # none complex
        except Exception:
            raise InvalidReply("its tally is not one of this task") from None
        if fields["own"].keys() != own or fields["metrics"].keys() - own != names:
            raise InvalidReply("its metrics are not those of this recipe")

    return check


def layouts_in(message: Message) -> frozenset[object]:
    """Return the layouts (tensor names and shapes) of every `Weights` in a message.

    Each `Weights` gives three layouts: that of all its tensors, that of its parameters alone, and
    that of its buffers alone.
    """
    sent = [value for _, value in _walk(message) if isinstance(value, Weights)]
    return frozenset(weights_layout(part) for w in sent for part in (w, w.parameters, w.buffers))


def weights_layout(weights: Weights) -> frozenset[object]:
    """Return each tensor's name and shape, and whether it holds floats and is a buffer."""
    return frozenset(
        (name, tensor.shape, tensor.is_floating_point(), name in weights.buffer_names)
        for name, tensor in weights.items()
    )


def shape_mismatches(replies: Mapping[str, ValidatedReply]) -> dict[str, str]:
    """Return the sites whose replies differ in shape from the majority, each with the reason.

    Such a reply cannot be summed with the others.
    """
    votes: dict[FieldPath, Counter[object]] = {}
    for reply in replies.values():
        for field_path, shape in reply.shapes.items():
            votes.setdefault(field_path, Counter())[shape] += 1
    usual = {field_path: _majority_shape(count) for field_path, count in votes.items()}
    return {
        site: f"{_format_path(field_path)} has another shape than in the other replies"
        for site, reply in replies.items()
        for field_path, shape in reply.shapes.items()
        if shape != usual[field_path]
    }


def absurd_replies(replies: Mapping[str, ValidatedReply]) -> dict[str, str]:
    """Return the sites whose replies would drown those of the others, each with the reason.

    A value is compared with the median of the sites at which it is not zero, or with 1 if that is
    larger. So this finds faults, and is no defence against a site that lies with care.
    """
    usual: dict[FieldPath, float] = {}
    reasons = {}
    for site, reply in replies.items():
        for field_path, size in reply.magnitudes.items():
            is_number = reply.shapes[field_path] == "number"
            ratio = ABSURD_NUMBER_RATIO if is_number else ABSURD_UPDATE_RATIO
            if size <= ratio:
                continue
            if field_path not in usual:
                sizes = (other.magnitudes.get(field_path) for other in replies.values())
                usual[field_path] = median_low(filter(None, sizes))
            if size > ratio * usual[field_path]:
                reasons[site] = (
                    f"{_format_path(field_path)} is absurd, at over {ratio:.0e} times that of "
                    "other sites"
                )
                break
    return reasons


def _magnitude(tensor: Tensor) -> float:
    """Return the largest absolute value of a tensor of floats, or NaN if it holds one."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return 0.0
    return max(abs(float(extreme)) for extreme in tensor.aminmax())


def _majority_shape(shapes: Counter[object]) -> object:
    """Return the most common shape.

    In a tie, the shape of the `Weights` with more tensors wins, because those tensors were checked
    against the model.
    """
    return max(
        shapes, key=lambda shape: (shapes[shape], isinstance(shape, frozenset) and len(shape))
    )


def _walk(value: Message, field_path: FieldPath = ()) -> Iterator[tuple[FieldPath, Message]]:
    """Yield a message and every value inside it, each with its path."""
    if len(field_path) > MAX_DEPTH:
        raise InvalidReply(f"it nests more than {MAX_DEPTH} deep")
    yield field_path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*field_path, str(key)))


def _shape_of(field_path: FieldPath, value: Message) -> object:
    if isinstance(value, Weights):
        return weights_layout(value)
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, dict | int | float):
        return "table" if isinstance(value, dict) else "number"
    raise InvalidReply(f"{_format_path(field_path)} cannot be summed")


def _format_path(field_path: FieldPath) -> str:
    return f"{'.'.join(field_path).removeprefix('fields.')!r:.120}"
