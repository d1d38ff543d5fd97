"""What another protection may ask of the secure sum that a reply goes into."""

from potluck.core.messages import Message
from potluck.core.steps import Reply


class Demanding(Reply):
    """A reply that may only be unmasked together with `fewest` replies in all.

    When the range is chosen, `ceiling` stands in for the largest value of each of its tensors, so
    that the range says nothing of the data. A value above it still widens the range.
    """

    def __init__(
        self, *, fewest: int, ceiling: float = 0.0, weight: float = 1.0, **fields: Message
    ) -> None:
        super().__init__(weight=weight, **fields)
        self.fewest = fewest
        self.ceiling = ceiling
