"""The `[model]` table of a recipe."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from potluck.core.settings import Count, OneOrMore, Positive, Settings, Share
from potluck.core.usercode import is_reference
from potluck.models.networks import NETWORKS

DEFAULT_HIDDEN = [200, 200]


def _as_text(path: Any) -> Any:
    return str(path) if isinstance(path, Path) else path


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
    """Average A and B apart, or average the products B·A and return to the rank by SVD.

    The default is "factors" where a protection or the strategy rules out "products".
    """

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        rank = given.get("rank", cls.model_fields["rank"].default)
        return {"alpha": 2 * rank} | given if type(rank) is int else given


class ModelSettings(Settings):
    name: str = "mlp"
    """One of linear, mlp, lenet, cnn, resnet18 and resnet50, or your own "file.py:Class".

    For text, a Hugging Face id or folder, and each task has its own default.
    """
    hidden: OneOrMore[Count] | None = None
    """The widths of an MLP's hidden layers. The default is [200, 200]."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The arguments of your own class, or changes to a Hugging Face model's configuration."""
    init: Annotated[str, BeforeValidator(_as_text)] | None = None
    """An earlier run's folder. The network starts from that run's, and is by default the same."""
    init_sha256: str | None = None
    """The digest of those weights, which is filled in so that every party has the same."""
    head: OneOrMore[Count] | None = None
    """New layers on the network's features, in place of its last: [] for one, or hidden widths."""
    freeze: bool | None = None
    """Train only the head, which makes a probe of the features of `init`."""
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

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.init == "" or (not self.init and (self.freeze or self.init_sha256)):
            raise ValueError("set init to the folder of a finished run, or remove its settings.")
        return self

    @model_validator(mode="after")
    def _check_none_is_ignored(self) -> Self:
        name = self.name
        if name in NETWORKS or is_reference(name):
            for key in ("lora", "pretrained", "gradient_checkpointing"):
                if getattr(self, key) is not None:
                    raise ValueError(
                        f"model.{key} is only for Hugging Face models, not {name!r}. Remove it."
                    )
        if self.hidden is not None and name != "mlp":
            raise ValueError(f'model.hidden is only for "mlp", not {name!r}. Remove it.')
        if self.args and name in NETWORKS:
            raise ValueError(f"{name!r} takes no model.args. Remove them.")
        if self.lora and self.pretrained is False:
            raise ValueError("model.lora would freeze random weights. Remove it.")
        return self
