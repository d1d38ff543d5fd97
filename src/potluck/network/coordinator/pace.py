"""How long a run has yet to go."""

import time

RECENT_ROUNDS = 20


class Pace:
    """By the clock, so that waiting for sites and for other runs counts too."""

    def __init__(self) -> None:
        self._ends: list[float] = []
        self._rounds_left = 0

    def note(self, rounds_left: int) -> None:
        """A round has just ended."""
        self._ends = [*self._ends[-RECENT_ROUNDS:], time.monotonic()]
        self._rounds_left = rounds_left

    def seconds_left(self) -> float | None:
        """A round that is overdue may end at any moment, but the later ones are still to come."""
        if len(ends := self._ends) < 2:
            return None
        each = (ends[-1] - ends[0]) / (len(ends) - 1)
        return max(0.0, each * self._rounds_left - min(each, time.monotonic() - ends[-1]))
