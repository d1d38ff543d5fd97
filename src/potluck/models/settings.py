"""The `[model]` table of a recipe."""

from typing import Any, Literal

from pydantic import Field, JsonValue, model_validator

from potluck.core.settings import Count, OneOrMore, Positive, Settings, Share

DEFAULT_HIDDEN = [200, 200]


class LoraSettings(Settings):
    rank: Count = 8
    """The rank of each adapter."""
    alpha: Positive | None = None
    """An adapter's product is scaled by alpha / rank. The default is twice the rank."""
    dropout: Share = 0.0
    """On the adapters' inputs."""
    targets: OneOrMore[str] | None = Field(default=None, min_length=1)
    """The names of the linear layers to adapt. The default is all but the output layer."""
    average: Literal["factors", "products"] = "products"
    """Average A and B apart, or average the products B·A and return to the rank by SVD."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        rank = given.get("rank", cls.model_fields["rank"].default)
        return {"alpha": 2 * rank} | given if type(rank) is int else given


class ModelSettings(Settings):
    name: str = "mlp"
    """"linear", "mlp", "lenet", "resnet18", "file.py:Class", or a Hugging Face id or folder."""
    hidden: OneOrMore[Count] | None = None
    """The widths of an MLP's hidden layers. The default is [200, 200]."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The arguments of your own class, or changes to a Hugging Face model's configuration."""
    lora: LoraSettings | None = None
    """Hugging Face models: freeze the model, and train adapters."""
    pretrained: bool | None = None
    """Hugging Face models: false starts from random weights."""
    gradient_checkpointing: bool | None = None
    """Hugging Face models: save memory by computing activations again in the backward pass."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("name", "mlp") == "mlp":
            return {"hidden": DEFAULT_HIDDEN} | given
        return given
