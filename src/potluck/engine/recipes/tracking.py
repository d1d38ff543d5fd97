"""The recipe's `[tracking]` table. The trackers themselves are in `potluck.tracking`."""

from typing import Annotated

from pydantic import Field

from potluck.core.settings import Settings

WANDB = "wandb://"


class TrackingSettings(Settings):
    tensorboard: bool = False
    """Write TensorBoard's event files to RUN/tensorboard."""
    wandb: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+$")] | None = None
    """A Weights & Biases project to log to: "ENTITY/PROJECT"."""

    @property
    def wandb_address(self) -> str | None:
        """The project, as a machine's owner allows it."""
        return self.wandb and WANDB + self.wandb
