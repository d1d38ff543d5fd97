"""The Federation that coordinator code is given: it samples sites, and makes calls."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from potluck.core import messages
from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.core.seeds import generator
from potluck.core.steps import Outcome, Reply
from potluck.engine.attendance import NoReplies
from potluck.engine.calls import (
    Backend,
    Call,
    Errand,
    Note,
    fold,
    into_blocks,
    reducers_of,
    step_name,
)


class Round:
    """One attempt at one round. What it gathers counts only once the round is committed."""

    def __init__(
        self,
        backend: Backend,
        seed: int,
        round: int = 0,
        sizes: Mapping[str, int] | None = None,
        cohort_size: int | None = None,
        committed: Mapping[str, str] | None = None,
        trainers: Sequence[str] = (),
    ) -> None:
        """`trainers` lists the keys of `sizes`, which takes long for a large population."""
        self._trainers = trainers
        self.round = round
        self.sites = backend.sites
        self.sizes = sizes or {}
        self.stamps: dict[str, str] = {}
        """The state that each site saved last in this round."""
        self.notes: list[tuple[str, Note]] = []
        self.logged: dict[str | None, dict[str, float]] = {}
        """Numbers by site, and under None those of the whole round."""
        self.bytes_down = 0
        self._backend = backend
        self._seed = seed
        self._cohort_size = cohort_size
        self._committed = committed or {}
        self._calls = 0

    def rng(self, purpose: str) -> np.random.Generator:
        return generator(self._seed, self.round, purpose)

    def sample(self) -> list[str]:
        sites = self._trainers or list(self.sizes)
        if self._cohort_size is None or self._cohort_size >= len(sites):
            return list(sites)
        if absent := self._backend.absent:
            present = [site for site in sites if site not in absent]
            sites = present if len(present) >= self._cohort_size else sites
        drawn = self.rng("cohort").choice(len(sites), self._cohort_size, replace=False)
        return [sites[index] for index in sorted(drawn)]

    def log(self, metric: str, value: float, site: str | None = None) -> None:
        if not math.isfinite(value):
            raise RunError(f"{metric!r} is {value} in round {self.round}, so it cannot be logged.")
        self.logged.setdefault(site, {})[metric] = float(value)

    def call(
        self,
        step: Callable[..., Reply],
        sites: Sequence[str],
        *,
        send: Mapping[str, Message] | None = None,
        each: Callable[[str], Mapping[str, Message]] | None = None,
    ) -> Outcome:
        if isinstance(sites, str) or not sites or len(set(sites)) < len(sites):
            raise ValueError(f"A call needs a list of different sites, not {sites!r:.80}.")
        self._calls += 1
        call = Call(step_name(step), self.round, self._calls, messages.plain(send or {}))
        reducers = reducers_of(step)
        shared_bytes = messages.size(call.send)

        def errand(site: str) -> Errand:
            own = messages.plain(each(site)) if each else {}
            self.bytes_down += shared_bytes + messages.size(own)
            committed = self._committed.get(site)
            return Errand(site, self.stamps.get(site, committed), committed, own)

        total = fold(reducers, self._backend.deliver(call, reducers, into_blocks(sites), errand))
        if not total.notes:
            raise NoReplies(f"No site answered in round {self.round}.")
        self.notes += total.notes.items()
        self.stamps |= {site: call.stamp for site, note in total.notes.items() if note["saved"]}
        weights = {site: note["weight"] for site, note in total.notes.items()}
        weight = sum(weights.values())
        fields = {name: r.finish(total.fields[name], weight) for name, r in reducers.items()}
        return Outcome(fields, weights)
