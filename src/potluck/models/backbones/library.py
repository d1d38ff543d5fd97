"""The interface to a backbone's files, which each library stores in its own way."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from potluck.models.backbones.preprocessing import Preprocessing
from potluck.models.settings import ModelSettings


@dataclass(frozen=True)
class HeadLabels:
    """The labels that a backbone's head, or last layer, predicts. Without names, it has none."""

    names: list[str] = field(default_factory=list)
    """The class, label or quantity that each output stands for."""
    problem_type: str | None = None
    """The kind of target, as transformers calls it."""


@dataclass(frozen=True)
class UsageCode:
    """The Python code with which a saved backbone runs without Potluck."""

    packages: list[str]
    imports: str
    loading: str
    """The statements that load the network, or an adapter's base, as `model`."""
    running: str
    """The statements that compute `outputs` from `model` and from a Pillow image `image`."""


class BackboneLibrary(ABC):
    """Reads and writes one backbone, in the format of the library that it was published with.

    `source` is the backbone's folder or its id on the Hub.
    """

    def __init__(self, source: str, settings: ModelSettings, labels: HeadLabels) -> None:
        self.source = source
        self.settings = settings
        self.labels = labels

    @abstractmethod
    def preprocessing(self) -> Preprocessing:
        """Return the steps with which the backbone's makers prepare its images."""

    @abstractmethod
    def stored_labels(self) -> list[str]:
        """Name the outputs of the head that the backbone's files hold."""

    @abstractmethod
    def read(self) -> nn.Module:
        """Return the network in float32, with a head for `labels` in place of its own.

        The head gets the stored weights if they have its shape.
        """

    @abstractmethod
    def head_name(self, model: nn.Module) -> str:
        """Return the name of the linear layer that is the head of a network from `read`."""

    @abstractmethod
    def run(self, model: nn.Module, pixels: Tensor) -> Tensor:
        """Return the network's outputs for normalised pixels."""

    @abstractmethod
    def write(self, model: Any, folder: Path, preprocessing: Preprocessing) -> None:
        """Write a whole network's configuration and weights into a folder."""

    @abstractmethod
    def write_companions(self, folder: Path, preprocessing: Preprocessing) -> None:
        """Write the files that `usage` needs besides a whole network's or an adapter's own."""

    @abstractmethod
    def usage(self, preprocessing: Preprocessing, base: bool) -> UsageCode:
        """Return code that runs the network in the current folder, or else an adapter's `base`."""
