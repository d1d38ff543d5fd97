"""Turn a recipe's `[model]` into a network for tables or images, check it, and add a head."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from potluck.core.errors import InputError, suggest
from potluck.core.usercode import is_reference, load_reference, reference_path, with_local_imports
from potluck.models.networks import NETWORKS, UNET
from potluck.models.settings import TREES, ModelSettings

NETWORK_FILE = "network.py"
CUSTOM_ENCODER_FEATURES = 512
"""The `outputs` argument that a user's class gets when it serves as an encoder."""


@dataclass(frozen=True)
class ModelSpec:
    """A network's class, arguments and source code: enough to build it, even without Potluck."""

    name: str
    """The name of the class in its source file."""
    factory: Callable[..., object]
    arguments: dict[str, Any]
    sources: dict[str, bytes]
    """The source files by name: `network.py`, and the neighbouring files that it imports."""

    @property
    def constructor_source(self) -> str:
        """The Python expression that builds the network."""
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{self.name}({arguments})"

    def build(self) -> nn.Module:
        """Build the network, and explain any failure in terms of the recipe."""
        try:
            model = self.factory(**self.arguments)
        except Exception as error:
            raise InputError(
                f"{self.constructor_source} failed: {type(error).__name__}: {error}. "
                "Check the [model] table."
            ) from error
        if not isinstance(model, nn.Module):
            raise InputError(
                f"{self.constructor_source} gave a {type(model).__name__}, not a torch.nn.Module."
            )
        return model


def resolve_model(
    settings: ModelSettings,
    root: Path,
    shape: tuple[int, ...],
    outputs: int | None,
    saved: Path | None = None,
) -> ModelSpec:
    """Return the spec of the network that the settings name, for inputs of this shape.

    `outputs` is the network's number of outputs. If it is None, the network is an encoder, which
    returns features: a built-in network then has no last layer. If `saved` names the folder of a
    saved model, the source code is taken from there.
    """
    _check_model_suits(settings, shape)
    if outputs is None and (settings.name == "linear" or settings.hidden == []):
        raise InputError("A linear model has no features to learn. Choose another model.name.")
    known: dict[str, Any] = {
        "inputs": math.prod(shape),
        "outputs": outputs or CUSTOM_ENCODER_FEATURES,
    }
    if not is_reference(settings.name):
        known |= {"hidden": settings.hidden, "outputs": outputs}
        known |= dict(zip(("channels", "height", "width"), shape, strict=False))
    return load_spec(settings, root, known, saved)


def load_spec(
    settings: ModelSettings, root: Path, known: Mapping[str, Any], saved: Path | None
) -> ModelSpec:
    """Load the class that the settings name, from the folder of a `saved` model if one is given.

    The class gets `model.args`, and those of the `known` arguments for which it has no default.
    """
    is_custom = is_reference(settings.name)
    name = settings.name.rpartition(":")[2] if is_custom else NETWORKS[settings.name].__name__
    if saved:
        path, factory = saved / NETWORK_FILE, load_reference(f"{NETWORK_FILE}:{name}", saved)
    elif is_custom:
        path, factory = reference_path(settings.name, root), load_reference(settings.name, root)
    else:
        factory = NETWORKS[settings.name]
        path = Path(inspect.getfile(factory))
    if not callable(factory):
        raise InputError(f"{name} in {path} should be a subclass of torch.nn.Module.")
    arguments = {
        key: known[key] for key in _required_arguments(factory) if key in known
    } | settings.args
    return ModelSpec(name, factory, arguments, _read_sources(path))


def _check_model_suits(settings: ModelSettings, shape: tuple[int, ...]) -> None:
    """Refuse an unknown model, and a model for images when the data is a table."""
    name = settings.name
    if name not in NETWORKS and not is_reference(name):
        raise InputError(
            f"model.name: there is no model {name!r}. {suggest(name, [*NETWORKS, TREES])} "
            'Name a model of your own as "file.py:Class". A Hugging Face model needs task.text, or '
            "images as the input."
        )
    if name == UNET:
        raise InputError(f'{UNET!r} is only for task.kind = "segmentation". Choose another model.')
    if name in ("lenet", "cnn", "resnet18", "resnet50") and len(shape) != 3:
        raise InputError(
            f"The model {name!r} expects images of shape [channels, height, width], but the data "
            f'is a table with {shape[0]} inputs. Set model.name to "mlp" or "linear".'
        )


def _required_arguments(factory: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(factory).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def _read_sources(path: Path) -> dict[str, bytes]:
    neighbors = {file.name: file.read_bytes() for file in with_local_imports(path)[1:]}
    return neighbors | {NETWORK_FILE: path.read_bytes()}


_TRIAL_ROWS = 3


def check_output_shape(
    model: nn.Module, name: str, shape: tuple[int, ...], widths: Sequence[int]
) -> None:
    """Run a dummy batch through a model, so that a mismatch is explained before training.

    For inputs of this `shape`, the number of outputs in each row must be one of `widths`.
    """
    expected_shape = " or ".join(f"[batch, {width}]" for width in widths)
    fitting: list[tuple[int, ...]] = [(_TRIAL_ROWS, width) for width in widths]
    if 1 in widths:
        fitting.append((_TRIAL_ROWS,))
    _run_trial_batch(model, name, shape, expected_shape, fitting.__contains__)


def check_pixel_outputs(model: nn.Module, name: str, shape: tuple[int, ...], classes: int) -> None:
    """Check with a dummy batch that a model gives a logit for each class at each pixel."""
    wanted = (classes, *shape[1:])
    expected_shape = f"[batch, {', '.join(map(str, wanted))}]. task.patch_size sets those sides"
    _run_trial_batch(model, name, shape, expected_shape, lambda found: found[1:] == wanted)


def count_features(model: nn.Module, name: str, shape: tuple[int, ...]) -> int:
    """Return how many features an encoder gives for each row, by running a dummy batch."""
    return _run_trial_batch(
        model, name, shape, "[batch, features]", lambda found: found[:-1] == (_TRIAL_ROWS,)
    )[1]


def _run_trial_batch(
    model: nn.Module,
    name: str,
    shape: tuple[int, ...],
    expected_shape: str,
    fits: Callable[[torch.Size], bool],
) -> torch.Size:
    """Return the shape of the model's output for a batch of zeros, which must pass `fits`."""
    takes = ", ".join(map(str, ["batch", *shape]))
    expected = f"It must take float32 of shape [{takes}] and return {expected_shape}."
    try:
        with _preserve_state(model):
            outputs = model(torch.zeros(_TRIAL_ROWS, *shape))
    except Exception as error:
        raise InputError(
            f"The model {name} failed on a trial batch: {type(error).__name__}: {error}. {expected}"
        ) from error
    if not isinstance(outputs, Tensor):
        raise InputError(f"The model {name} returned a {type(outputs).__name__}. {expected}")
    if not fits(outputs.shape):
        raise InputError(
            f"The model {name} returned shape {list(outputs.shape)} for a batch of {_TRIAL_ROWS}. "
            + expected
        )
    return outputs.shape


@contextmanager
def _preserve_state(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode, without gradients, for the length of a `with` block.

    Afterwards, restore its training modes, its buffers and PyTorch's random generator.
    """
    modes = [(module, module.training) for module in model.modules()]
    buffers = {
        name: buffer.clone()
        for name, buffer in model.named_buffers()
        if not nn.parameter.is_lazy(buffer)
    }
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        model.eval()
        yield
        for name, before in buffers.items():
            model.get_buffer(name).data = before
    for module, training in modes:
        module.training = training


class EncoderWithHead(nn.Sequential):
    """An encoder followed by new linear layers of these `widths`, with ReLUs between them."""

    def __init__(self, encoder: nn.Module, widths: Sequence[int], freeze: bool) -> None:
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        super().__init__(encoder.requires_grad_(False) if freeze else encoder, *layers[:-1])
        self.frozen = freeze

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but leave a frozen encoder in evaluation mode.

        The encoder then keeps its batch-norm statistics, and has no dropout.
        """
        super().train(mode)
        self[0].train(mode and not self.frozen)
        return self

    def constructor_source(self, encoder: str) -> str:
        """Return Python code that builds a plain `Sequential` with the same tensors as this.

        `encoder` is the code that builds the encoder.
        """
        layers = [encoder, *(f"torch.nn.{layer!r}" for layer in list(self)[1:])]
        return "torch.nn.Sequential(\n" + "".join(f"    {layer},\n" for layer in layers) + ")"
