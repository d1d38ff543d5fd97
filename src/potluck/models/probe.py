"""Try a user's model on a dummy batch, so that a mismatch is explained before training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from potluck.core.errors import InputError

_ROWS = 3


def probe(model: nn.Module, name: str, shape: tuple[int, ...], widths: Sequence[int]) -> None:
    """Require that inputs of this shape give one of these numbers of outputs for each row."""
    gives = " or ".join(f"[batch, {width}]" for width in widths)
    fitting = [(_ROWS, width) for width in widths] + [(_ROWS,)] * (1 in widths)
    _try(model, name, shape, gives, fitting.__contains__)


def count_features(model: nn.Module, name: str, shape: tuple[int, ...]) -> int:
    """How many features an encoder gives for each row."""
    return _try(model, name, shape, "[batch, features]", lambda found: found[:-1] == (_ROWS,))[1]


def _try(
    model: nn.Module,
    name: str,
    shape: tuple[int, ...],
    gives: str,
    fits: Callable[[torch.Size], bool],
) -> torch.Size:
    takes = ", ".join(map(str, ["batch", *shape]))
    expected = f"It must take float32 of shape [{takes}] and return {gives}."
    try:
        with _undisturbed(model):
            outputs = model(torch.zeros(_ROWS, *shape))
    except Exception as error:
        raise InputError(
            f"The model {name} failed on a trial batch: {type(error).__name__}: {error}. {expected}"
        ) from error
    if not isinstance(outputs, Tensor):
        raise InputError(f"The model {name} returned a {type(outputs).__name__}. {expected}")
    if not fits(outputs.shape):
        raise InputError(
            f"The model {name} returned shape {list(outputs.shape)} for a batch of {_ROWS}. "
            + expected
        )
    return outputs.shape


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which modes, buffers and the random generator are as they were."""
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
