"""The `[model]` table of a recipe."""

from pydantic import Field, JsonValue

from potluck.core.settings import Count, OneOrMore, Settings


class ModelSettings(Settings):
    name: str = "mlp"
    """"linear", "mlp", "lenet", "resnet18", or your own "file.py:Class"."""
    hidden: OneOrMore[Count] | None = None
    """The widths of an MLP's hidden layers."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The arguments of your own class."""
