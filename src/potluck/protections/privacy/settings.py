"""The `[privacy]` table of a recipe."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from potluck.core.settings import Positive, Settings

Unit: TypeAlias = Literal["record", "site"]
Epsilon = Annotated[Positive, Field(ge=0.05, le=1000)]
Delta = Annotated[Positive, Field(ge=1e-15, lt=1)]

DEFAULT_DELTA = 1e-5
INSTEAD_OF_BATCH_NORM = 'Use "lenet" or a model with GroupNorm, or set privacy.unit = "site".'


class PrivacySettings(Settings):
    unit: Unit = "record"
    """What is hidden: any one record, or all the training rows of any one site."""
    epsilon: Epsilon
    """The most ε that the whole run may spend. A smaller value needs more noise."""
    delta: Delta = DEFAULT_DELTA
    """The δ of (ε, δ)-privacy. Keep it well below one over the number of records, or of sites."""
    clip: Positive = 1.0
    """The L2 norm to which a record's gradient, or a site's update, is clipped."""
    ledger: str | None = None
    """In a simulation: a file that adds up what each site spends, over all runs that name it."""
    budget: Positive | None = None
    """With `ledger`: the total ε at which a site stops."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.budget and not self.ledger:
            raise ValueError('a budget spans runs, so it needs a file: ledger = "privacy.json".')
        if self.budget and self.budget < self.epsilon:
            raise ValueError(
                f"epsilon is {self.epsilon:g}, more than the whole budget of {self.budget:g}. "
                "Lower it."
            )
        return self
