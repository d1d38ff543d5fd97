"""The `[model]` table of a recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from potluck.core.settings import Count, NonNegative, OneOrMore, Positive, Settings, Share
from potluck.core.usercode import is_reference
from potluck.core.validation import validate
from potluck.models import TREES as TREES
from potluck.models.networks import NETWORKS, NETWORKS_WITH_BATCH_NORM, UNET

DEFAULT_HIDDEN = [200, 200]
DEFAULT_BACKBONE = "facebook/dinov2-small"
"""The pretrained model that `init` and error messages suggest for photographs."""
BASE_PIN_KEY = "(frozen base)"
"""The key of a `BasePin` in what the sites agreed. It is stored, so it never changes."""

Quantization = Literal["nf4", "int8"]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class TreeSettings(NamedTuple):
    """The keys of `[model]` that boosted trees have, with their defaults."""

    depth: int = 6
    lr: float = 0.1
    bins: int = 256
    min_rows: int = 20
    l2: float = 1.0


def is_base_model(name: str) -> bool:
    """Return whether `model.name` is a pretrained model, and not a built-in one or code."""
    return name not in (*NETWORKS, TREES) and not is_reference(name)


def _path_to_text(path: Any) -> Any:
    return str(path) if isinstance(path, Path) else path


class LoraSettings(Settings):
    """Low-rank adapters (LoRA), which are trained while the model's own weights stay frozen."""

    rank: Count = 8
    """The rank of each adapter."""
    site_ranks: dict[str, Count] | None = None
    """Lower ranks for some sites, by name. Such a site trains and sends only its own rank."""
    alpha: Positive | None = None
    """The adapters' scale: each one's output is multiplied by alpha / rank.

    The default is twice the rank.
    """
    dropout: Share = 0.0
    """The dropout rate on the adapters' inputs."""
    targets: OneOrMore[str] | None = Field(default=None, min_length=1)
    """The names of the linear layers to adapt. The default is all but the output layer."""
    average: Literal["factors", "products"] = "products"
    """How the sites' adapters, each a pair of matrices A and B, are averaged.

    "factors" averages A and B separately. "products" averages the products B·A, and reduces the
    result to the rank by SVD. The default becomes "factors" where a protection or the strategy
    rules out "products".
    """

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        rank = given.get("rank", cls.model_fields["rank"].default)
        return {"alpha": 2 * rank} | given if type(rank) is int else given

    @model_validator(mode="after")
    def _check_site_ranks(self) -> Self:
        for site, rank in (self.site_ranks or {}).items():
            if rank > self.rank:
                raise ValueError(
                    f"site_ranks gives {site!r} rank {rank}, but the shared adapter has rank "
                    f"{self.rank}. Raise rank to the highest of any site."
                )
        return self


class BasePin(Settings):
    """What identifies the frozen base model of a run, as the coordinator found it at the start."""

    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None
    """The model's commit on the Hub, or None if the model is a folder."""
    sha256: Sha256
    """The digest of the model's weights."""


class ModelSettings(Settings):
    """Which model is trained, and what it starts from."""

    name: str = "mlp"
    """The model: linear, mlp, lenet, cnn, resnet18, resnet50, or your own as "file.py:Class".

    For a segmentation, give "unet". For boosted trees on a table, give "trees". For a pretrained
    model of images or text, give a Hugging Face id or folder. Each text task has its own default.
    """
    hidden: OneOrMore[Count] | None = None
    """The widths of an MLP's hidden layers, or the channels of a U-Net's levels.

    An MLP's default is [200, 200]. A U-Net's is 16, 32, 64 and so on, as deep as its patches allow.
    """
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The arguments of your own class, or changes to a Hugging Face model's configuration."""
    init: Annotated[str, BeforeValidator(_path_to_text)] | None = None
    """The folder of an earlier run, whose weights this run starts from.

    Unless `name` is set, the network is the same as in that run.
    """
    init_sha256: str | None = None
    """The digest of the weights in `init`. Potluck fills it in, so that all parties agree."""
    head: OneOrMore[Count] | None = None
    """New layers that replace the network's last layer.

    Give the widths of their hidden layers, or [] for a single linear layer.
    """
    freeze: bool | None = None
    """Train only the head. A pretrained model of images, or the network of `init`, stays fixed."""
    lora: LoraSettings | None = None
    """For Hugging Face models: freeze the model, and train low-rank adapters instead."""
    quantize: Quantization | None = None
    """With `lora`: hold the frozen model in 4 bits ("nf4") or 8 bits ("int8"), to save memory."""
    revision: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    """For a Hugging Face id: the branch, tag or commit to use. The default is "main"."""
    base_sha256: Sha256 | None = None
    """With `lora` or `freeze`: the digest that a Hugging Face model's frozen weights must have.

    The default is the digest of the coordinator's copy.
    """
    pretrained: bool | None = None
    """For Hugging Face models: set it to false to start from random weights."""
    gradient_checkpointing: bool | None = None
    """For Hugging Face models: save memory by recomputing activations in the backward pass."""
    depth: Annotated[Count, Field(le=16)] | None = None
    """For trees: the most splits between a tree's root and a leaf. The default is 6."""
    lr: Annotated[Positive, Field(le=1)] | None = None
    """For trees: the learning rate, by which each tree is shrunk. The default is 0.1."""
    bins: Annotated[Count, Field(ge=2, le=4096)] | None = None
    """For trees: the most ranges that a column of numbers is divided into. The default is 256."""
    min_rows: Count | None = None
    """For trees: the fewest training rows in a leaf, over all sites. The default is 20.

    With `data.group`, all the rows of one person count as one.
    """
    l2: NonNegative | None = None
    """For trees: the penalty on the square of a leaf's value. The default is 1."""

    @property
    def tree_settings(self) -> TreeSettings:
        """Internal. The settings of boosted trees."""
        return TreeSettings._make(getattr(self, key) for key in TreeSettings._fields)

    @property
    def has_frozen_base(self) -> bool:
        """Internal. Whether each party reads frozen weights from its own copy of a base model."""
        return bool(self.lora or (self.freeze and not self.init))

    def pinned(self, agreed: Mapping[str, Any]) -> Self:
        """Internal. Return the settings with the commit and digest that the sites agreed on."""
        if not (self.has_frozen_base and BASE_PIN_KEY in agreed):
            return self
        pin = validate(BasePin, agreed[BASE_PIN_KEY], BASE_PIN_KEY)
        digest = self.base_sha256 or pin.sha256
        return self.model_copy(
            update={"revision": pin.commit or self.revision, "base_sha256": digest}
        )

    @property
    def has_batch_norm(self) -> bool:
        """Internal. Whether the network is known to have batch norm before it is built."""
        return self.name in NETWORKS_WITH_BATCH_NORM

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("name", "mlp") == "mlp":
            return {"hidden": DEFAULT_HIDDEN} | given
        if isinstance(given, dict) and given["name"] == TREES:
            return given | {
                key: default
                for key, default in TreeSettings()._asdict().items()
                if given.get(key) is None
            }
        return given

    @model_validator(mode="after")
    def _check_init(self) -> Self:
        if self.init == "" or (self.init_sha256 and not self.init):
            raise ValueError("set init to the folder of a finished run, or remove its settings.")
        if self.freeze and not (self.init or is_base_model(self.name)):
            raise ValueError(
                "freeze needs trained weights, so set init to the folder of a finished run, or "
                f'name a pretrained model such as "{DEFAULT_BACKBONE}".'
            )
        return self

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        name = self.name
        for key in TreeSettings._fields:
            if name != TREES and getattr(self, key) is not None:
                instead = "Set local.lr instead." if key == "lr" else "Remove it."
                raise ValueError(f'model.{key} is only for "trees", not {name!r}. {instead}')
        if name in NETWORKS or is_reference(name):
            for key in ("lora", "quantize", "revision", "pretrained", "gradient_checkpointing"):
                if getattr(self, key) is not None:
                    raise ValueError(
                        f"model.{key} is only for Hugging Face models, not {name!r}. Remove it."
                    )
        if self.hidden is not None and name not in ("mlp", UNET):
            raise ValueError(f'model.hidden is only for "mlp" and "unet", not {name!r}. Remove it.')
        if name == UNET and self.hidden is not None and len(self.hidden) < 2:
            raise ValueError("a U-Net needs two levels or more, as in model.hidden = [16, 32].")
        if self.args and name in NETWORKS:
            raise ValueError(f"{name!r} takes no model.args. Remove them.")
        for key, is_frozen in (("quantize", self.lora), ("base_sha256", self.has_frozen_base)):
            if getattr(self, key) and not is_frozen:
                raise ValueError(
                    f"model.{key} is for a frozen model. Set model.lora = {{ rank = 8 }} too."
                )
        if self.lora and self.freeze:
            raise ValueError("model.lora freezes the model already. Remove one of lora and freeze.")
        if self.has_frozen_base and self.pretrained is False:
            key = "lora" if self.lora else "freeze"
            raise ValueError(f"model.{key} would freeze random weights. Remove it.")
        return self
