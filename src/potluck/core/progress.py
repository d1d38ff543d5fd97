"""The progress of an epoch: its goal, each peer's report, and the sum of the reports.

As in DiLoCo, a peer is a site, and an epoch is the local training between two outer steps.
"""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from potluck.core.settings import Count, Positive, Settings

EXPIRY_SECONDS = 60.0
"""A peer whose last report is older than this no longer counts as live."""

_BoundedInt = Annotated[int, Field(ge=0, le=10**15)]
_BoundedFloat = Annotated[float, Field(ge=0, le=1e15)]


class Goal(Settings):
    """A limit in samples or seconds, which ends local training before `[local]` would."""

    samples: Count | None = None
    """The number of samples that all sites together train on."""
    seconds: Positive | None = None
    """The most seconds that a site trains for."""
    checkpoint_seconds: Positive = 60.0
    """The seconds between a real site's provisional checkpoints."""
    peers: Count = 1
    """Internal. The number of sites that train towards the goal. The call fills it in."""


class PeerProgress(BaseModel):
    """One peer's report of its work in one epoch. Values of the wrong type are not converted."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    peer: Annotated[str, Field(min_length=1, max_length=1000)]
    epoch: _BoundedInt
    """The outer steps that the model had taken when this work began."""
    inner_step: _BoundedInt
    samples: _BoundedInt
    samples_per_second: _BoundedFloat
    loss: float | None
    """The mean loss in this epoch, or None if there is none yet or it is private."""
    time: _BoundedFloat
    """When the report was made, in seconds since 1970."""
    client_mode: bool
    """Whether the peer refuses inbound connections. It is true for every Potluck site."""


class GlobalProgress(BaseModel):
    """The progress of all live peers together in the current epoch."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    epoch: int
    peers: int
    samples: int
    target: int | None
    samples_per_second: float
    seconds_left: float | None
    """The seconds until the next outer step, if they can be estimated."""


def global_progress(
    records: Iterable[PeerProgress],
    now: float,
    *,
    epoch: int | None = None,
    target: int | None = None,
    quota: int | None = None,
    deadline: float | None = None,
) -> GlobalProgress | None:
    """Add up the newest report of each live peer in the current epoch.

    The current epoch is `epoch` if that is given. Otherwise it is the highest epoch that a live
    peer reports, where peers in client mode count only if there are no others. With no `epoch` and
    no live peer, the result is None.

    The epoch ends at `target` samples in all, at `quota` samples for each peer, or at the time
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
        waits.append(
            _seconds_for(target - sum(_estimate_samples(now, record) for record in current), speed)
        )
    if quota:
        each = [
            _seconds_for(quota - _estimate_samples(now, r), r.samples_per_second) for r in current
        ]
        waits.append(max((wait for wait in each if wait is not None), default=None))
    return GlobalProgress(
        epoch=epoch,
        peers=len(current),
        samples=sum(record.samples for record in current),
        target=target,
        samples_per_second=speed,
        seconds_left=min((wait for wait in waits if wait is not None), default=None),
    )


def _estimate_samples(now: float, record: PeerProgress) -> float:
    """Estimate how many samples a peer has trained on by now, from its last report."""
    return record.samples + max(0.0, now - record.time) * record.samples_per_second


def _seconds_for(samples: float, speed: float) -> float | None:
    """Return the seconds that so many samples take, or None if nothing is training."""
    if samples <= 0:
        return 0.0
    return samples / speed if speed > 1e-9 else None
