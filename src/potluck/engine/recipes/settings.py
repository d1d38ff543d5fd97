"""The recipe's small tables: `[federation]`, `[personal]` and `[tracking]`."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from potluck.core.sampling import min_replies
from potluck.core.settings import Count, OneOrMore, Positive, Settings

EarlierRunId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]

TRAINING_TABLES = ("local", "strategy")
"""The tables that the recipe of boosted trees does not have."""
NETWORK_TABLES = ("model", *TRAINING_TABLES)
"""The tables that the recipe of an analysis does not have."""


class FederationSettings(Settings):
    """Which real sites a run asks, and how long it waits. Simulated sites always answer."""

    sites: OneOrMore[str] | None = Field(default=None, min_length=1)
    """The sites to ask. The default is all that let the submitter train on `data.dataset`."""
    quorum: Count | None = None
    """The fewest sites with which a round may go on. The default is to wait for all."""
    deadline: Positive | None = None
    """With a quorum: the seconds after which a site that is still working is left out."""
    checks_only: bool | None = None
    """Whether real sites only check their data, and train nothing. `submit --check` sets it."""
    evaluates: EarlierRunId | None = None
    """The finished run whose model real sites only score. `evaluate --dataset` sets it."""
    continues: EarlierRunId | None = None
    """The finished real run that this one gives more rounds. `resume --rounds` sets it."""
    fold_runs: dict[str, EarlierRunId] | None = None
    """The real run for each fold. `submit` puts them in place of `evaluate.folds`."""
    baselines: bool | None = None
    """Whether each real site also trains alone, for comparison. `submit --baselines` sets it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.checks_only, self.evaluates, self.continues))) > 1:
            raise ValueError("give only one of checks_only, evaluates and continues.")
        if self.deadline and not self.quorum:
            raise ValueError("a deadline needs a quorum: how many sites are enough when it passes?")
        if self.sites and len(set(self.sites)) < len(self.sites):
            raise ValueError("sites names a site twice.")
        if self.sites and (self.quorum or 0) > len(self.sites):
            raise ValueError(f"quorum is {self.quorum}, but sites names only {len(self.sites)}.")
        return self

    def needed(self, asked: int) -> int:
        """Return the fewest replies that a call needs, when `asked` sites were called."""
        return min_replies(self.quorum, asked)

    def tolerates_bad_data(self, others: int) -> bool:
        """Return whether the run does without sites whose data does not fit, if `others` remain.

        A run that only checks the data never does, since its purpose is to refuse such data.
        """
        return self.quorum is not None and others >= self.quorum and not self.checks_only

    def is_over(self, expected: int, seconds: float) -> bool:
        """Say whether a call that already has its quorum should stop waiting for more replies.

        `expected` is the number of replies that may still come, and `seconds` is the time so far.
        """
        return expected == 0 or (self.deadline is not None and seconds >= self.deadline)


class PersonalSettings(Settings):
    """How each site gets a model of its own."""

    private: OneOrMore[str] = Field(default_factory=list)
    """The parts of the model that never leave a site: modules by name, "head" or "norms"."""
    finetune: dict[str, Any] | None = None
    """After the last round each site trains its model once more, with these changes to [local]."""


WANDB = "wandb://"


class TrackingSettings(Settings):
    """Where the metrics are copied to, besides the run's folder."""

    tensorboard: bool = False
    """Write TensorBoard's event files to RUN/tensorboard."""
    wandb: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+$")] | None = None
    """A Weights & Biases project to log to: "ENTITY/PROJECT"."""

    @property
    def wandb_address(self) -> str | None:
        """The W&B project as a `wandb://` address, by which a machine's owner can allow it."""
        return self.wandb and WANDB + self.wandb
