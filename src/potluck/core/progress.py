"""Where an epoch stands: its goal, each peer's record, and what the records add up to."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from potluck.core.settings import Count, Positive, Settings

EXPIRY_SECONDS = 60.0

_Whole = Annotated[int, Field(ge=0, le=10**15)]
_Amount = Annotated[float, Field(ge=0, le=1e15)]


class Goal(Settings):
    """What ends the training of a call before each site has done all that `[local]` asks."""

    samples: Count | None = None
    """Of all sites together."""
    seconds: Positive | None = None
    """The longest that a site trains."""
    checkpoint_seconds: Positive = 60.0
    """The seconds between a real site's provisional checkpoints."""
    peers: Count = 1
    """Internal. The number of sites in the call, which fills it in."""


class PeerProgress(BaseModel):
    """One peer's work in one epoch. No value is converted from another type."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    peer: Annotated[str, Field(min_length=1, max_length=1000)]
    epoch: _Whole
    """The outer steps that the model had taken when this work began."""
    inner_step: _Whole
    samples: _Whole
    samples_per_second: _Amount
    loss: float | None
    """The mean over this epoch, unless there is none yet or it is private."""
    time: _Amount
    """Seconds since 1970."""
    client_mode: bool
    """Whether the peer takes no inbound connections. No Potluck site does."""


class GlobalProgress(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    epoch: int
    peers: int
    samples: int
    target: int | None
    samples_per_second: float
    seconds_left: float | None
    """Until the next outer step, if that can be estimated."""


def global_progress(
    records: Iterable[PeerProgress],
    now: float,
    *,
    epoch: int | None = None,
    target: int | None = None,
    quota: int | None = None,
    deadline: float | None = None,
) -> GlobalProgress | None:
    """Add up the newest record of each live peer in the current epoch. None means unknown.

    Unless `epoch` is given, it is the highest reported, by peers not in client mode if there are
    any. The epoch ends at `target` samples in all, at `quota` samples each, or at the time
    `deadline`, whichever comes first.
    """
    newest = {record.peer: record for record in sorted(records, key=lambda record: record.time)}
    live = [record for record in newest.values() if abs(now - record.time) <= EXPIRY_SECONDS]
    if epoch is None:
        if not live:
            return None
        epoch = max((not record.client_mode, record.epoch) for record in live)[1]
    current = [record for record in live if record.epoch == epoch]
    speed = sum(record.samples_per_second for record in current)
    waits = [None if deadline is None else max(0.0, deadline - now)]
    if target:
        waits.append(_wait(target - sum(_samples_by(now, record) for record in current), speed))
    if quota:
        each = [_wait(quota - _samples_by(now, r), r.samples_per_second) for r in current]
        waits.append(max((wait for wait in each if wait is not None), default=None))
    return GlobalProgress(
        epoch=epoch,
        peers=len(current),
        samples=sum(record.samples for record in current),
        target=target,
        samples_per_second=speed,
        seconds_left=min((wait for wait in waits if wait is not None), default=None),
    )


def _samples_by(now: float, record: PeerProgress) -> float:
    return record.samples + max(0.0, now - record.time) * record.samples_per_second


def _wait(samples: float, speed: float) -> float | None:
    if samples <= 0:
        return 0.0
    return samples / speed if speed > 1e-9 else None
