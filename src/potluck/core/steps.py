"""Steps: the work that the coordinator asks of sites, and how the replies are combined."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Never, Protocol, TypeVar

import numpy as np

from potluck.core.messages import Message
from potluck.core.progress import Goal
from potluck.core.setup import Setup


class Reducer(ABC):
    """Internal. Combines one field of many replies into a total.

    A total starts as None and may be changed in place. It never keeps a tensor that it was given,
    whose memory the caller may reuse.
    """

    @abstractmethod
    def add(self, total: Message, value: Message, site: str, weight: float) -> Message:
        """Take in one site's value."""

    @abstractmethod
    def merge(self, total: Message, part: Message) -> Message:
        """Take in the total of some other sites."""

    def finish(self, total: Message, weight: float) -> Any:
        return total

    def opened(self, value: Message) -> tuple["Reducer", Message]:
        """A stranger's value as it will be used, and by which reducer. It may raise ValueError."""
        return self, value


class Reply:
    """What a step returns: a value for each of its fields, and the site's weight in a mean."""

    def __init__(self, *, weight: float = 1.0, **fields: Message) -> None:
        self.weight = weight
        """How much the reply counts in each `Mean`, such as the site's number of rows."""
        self.fields = fields
        """Internal."""


Step = TypeVar("Step", bound=Callable[..., Reply])


def step(*_: Never, **reducers: Reducer) -> Callable[[Step], Step]:
    """Mark a method as one that runs at sites, and name a reducer for each field of its reply.

    The declaration is all that may leave a site, so it can be read before anything runs.
    """
    if _ or not all(isinstance(reducer, Reducer) for reducer in reducers.values()):
        raise TypeError("Name a reducer for each field of the reply, as in @step(delta=Mean()).")

    def mark(method: Step) -> Step:
        vars(method)["reducers"] = reducers
        return method

    return mark


@dataclass(frozen=True)
class Outcome:
    """The combined replies to one call. Index it by field."""

    fields: Mapping[str, Any]
    """Internal."""
    weights: Mapping[str, float]
    """By site, the number that each used reply gave as its `weight`. It holds no tensors."""

    @property
    def sites(self) -> list[str]:
        """Those whose replies were used. Under a quorum or a rule, they may not be all."""
        return list(self.weights)

    @property
    def weight(self) -> float:
        """The sum of `weights`."""
        return sum(self.weights.values())

    def __getitem__(self, field: str) -> Any:
        return self.fields[field]


class Federation(Protocol):
    """The sites, as the coordinator's code sees them during one round."""

    @property
    def setup(self) -> Setup:
        """It exists once the sites have agreed on their data."""

    @property
    def round(self) -> int:
        """Counts from 1. It is 0 while the sites agree on their data."""

    @property
    def sites(self) -> Sequence[str]:
        """Every site, those that only test included."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """The number of training rows at each site that trains."""

    @property
    def groups(self) -> Mapping[str, str]:
        """Each site's group, if the recipe has `[groups]`."""

    def rng(self, purpose: str) -> np.random.Generator:
        """Randomness that depends only on the seed, the round and the purpose."""

    def sample(self) -> list[str]:
        """This round's cohort. It is the same however often it is asked for."""

    def log(self, metric: str, value: float, site: str | None = None) -> None:
        """Add a number about this round, or about one site in it, to `metrics.jsonl`."""

    def call(
        self,
        step: Callable[..., Reply],
        sites: Sequence[str],
        *,
        send: Mapping[str, Message] | None = None,
        each: Callable[[str], Mapping[str, Message]] | None = None,
        until: Goal | None = None,
    ) -> Outcome:
        """Run a step at some sites and combine their replies.

        `send` holds the arguments that all of them get. `each` makes one site's own arguments
        when they are needed, so that they are never all in memory. With `until`, the step's
        training reports its progress, survives a restart, and ends once that goal is reached.
        """
