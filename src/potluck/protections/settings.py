"""The tables of a recipe that say how updates travel, and how they are combined."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from potluck.core.settings import Count, Positive, Settings, Share

CompressionMethod: TypeAlias = Literal["bf16", "int8", "int4", "int2", "sparse"]


class AggregationSettings(Settings):
    rule: Literal["mean", "median", "trimmed-mean", "krum", "norm-bound"] = "mean"
    """The rule that combines the sites' updates into one."""
    faulty: Count | None = None
    """How many bad sites in a round the rule withstands.

    The default is a fifth of the round's sites, and at least 1. For "median", it is the number of
    outliers in the round, if that is larger.
    """
    mix: bool | None = None
    """Whether a robust rule first averages each update with the updates near it.

    This keeps what honest sites with unusual data have learned. The `faulty` furthest updates count
    for less, or for nothing if they are far away. The default is true.
    """
    bound: Positive | None = None
    """The L2 norm to which "norm-bound" limits an update. The default is the round's median."""
    exclude_outliers: bool = False
    """Whether updates that stand out are left out, before the rule combines the others."""
    secure: bool = False
    """Whether sites mask what they send, so that the coordinator learns only sums."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mix is not None and self.rule == "mean":
            raise ValueError('mix is only for a robust rule. Remove it, or set rule = "median".')
        if self.faulty and not self.mixes and self.rule not in ("trimmed-mean", "krum"):
            raise ValueError(
                'faulty is only for "trimmed-mean", "krum" and a robust rule that mixes. Remove it.'
            )
        if self.exclude_outliers and self.rule == "mean":
            raise ValueError('exclude_outliers needs a robust rule. Set rule = "trimmed-mean".')
        if self.bound and self.rule != "norm-bound":
            raise ValueError('bound is only for the rule "norm-bound". Remove it.')
        return self

    @property
    def mixes(self) -> bool:
        """Whether updates are mixed before the rule: `mix`, or else its default."""
        return self.rule != "mean" and self.mix is not False


class CompressionSettings(Settings):
    method: CompressionMethod
    """How updates are encoded on their way from the sites to the coordinator."""
    down: CompressionMethod | Literal["none"] | None = None
    """How the model's changes are encoded on their way to the sites. The default is `method`."""
    density: Annotated[Positive, Field(le=0.25)] | None = None
    """The share of values that "sparse" keeps. The default is 1/32."""
    error_feedback: Annotated[Positive, Field(le=1)] = 1.0
    """The share of one update's compression error that a site adds to its next update."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.density and "sparse" not in (self.method, self.down):
            raise ValueError('density is only for the method "sparse". Remove it.')
        return self


class ContributionSettings(Settings):
    validator: str | None = None
    """The site that scores the updates, on its validation rows or else its test rows."""
    held_out: str | None = None
    """A file of rows on which the coordinator scores the updates itself, in place of `validator`.

    It cannot be `data.test`. A real coordinator's owner registers it with `serve --outside`.
    """
    smoothing: Share = 0.6
    """The share of a site's score that carries over from its last round."""
    exclude_below: Share = 0.0
    """Leave out the update of a site whose score is below this share of the average. It is still
    scored, so it can return."""
    rows: Count = 1024
    """The most held-out rows that are drawn for a round."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.validator) == bool(self.held_out):
            raise ValueError("give one of validator (a site) and held_out (a file).")
        return self
