"""What the engine asks of built-in strategies, beyond the public contract.

These members are not on `Strategy`, whose other names all belong to users' subclasses.
"""

from typing import Any, ClassVar

from potluck.core.strategy import Strategy


class StrategyInternals:
    exposes: ClassVar[str] = ""
    """How it gives rows away, if it does. Each owner then has to approve each run."""

    def files(self) -> list[str]:
        """The paths that the coordinator reads. A real one's owner registers them."""
        return []

    def calls(self, step: str) -> bool:
        """Whether these settings ever call a step, such as "strategy.train"."""
        return True

    def equip(self, model: Any) -> None:
        """Add the strategy's own parts to a group's model."""


def strategy_internals(strategy: Strategy) -> StrategyInternals:
    """The strategy itself if it has any, and otherwise the defaults."""
    return strategy if isinstance(strategy, StrategyInternals) else StrategyInternals()
