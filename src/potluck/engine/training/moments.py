"""An optimiser's state as a message, by parameter name, so that it can outlast a fit."""

from typing import Any

from potluck.core import messages
from potluck.core.messages import Message
from potluck.core.weights import Weights
from potluck.engine.devices import CPU


def read(optimizer: Any, parameters: Weights) -> dict[str, Message]:
    """A parameter that has had no gradient yet has no entry."""
    names = _names(optimizer, parameters)
    state = {names[number]: entry for number, entry in optimizer.state_dict()["state"].items()}
    return dict(messages.map_tensors(state, lambda tensor: tensor.to(CPU)))


def write(optimizer: Any, parameters: Weights, moments: dict[str, Message]) -> None:
    names = enumerate(_names(optimizer, parameters))
    state = {number: messages.copy(moments[name]) for number, name in names if name in moments}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _names(optimizer: Any, parameters: Weights) -> list[str]:
    names = {parameter: name for name, parameter in parameters.items()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
