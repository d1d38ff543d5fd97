"""Messages: JSON values that may also hold tensors and `Weights`.

They are the only form in which values travel between parties, or are saved as state. A message is
stored as a safetensors file. Its metadata holds the outline, which is the message as JSON with a
number in place of each tensor.
"""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from potluck.core.weights import Weights

Message: TypeAlias = Any
"""`Weights`, a tensor, a number, a text or None, or a list or text-keyed dict of messages.

A NumPy array of numbers may be sent too, and arrives as a tensor.
"""

_PLAIN = (str, int, float, type(None))
_NUMBER_TYPES = frozenset({int, float})
_TEXT_TYPES = frozenset({str})
_PLAIN_TYPES = frozenset({*_PLAIN, bool})


class DamagedMessage(ValueError):
    """A file cannot be read as a message."""


def pack(message: Message) -> tuple[Any, list[Tensor]]:
    """Split a message into a JSON outline and the tensors that the outline refers to."""
    tensors: list[Tensor] = []
    return _outline(message, tensors), tensors


def _is_flat(value: Any) -> bool:
    """Return whether a value is a dict of only texts, numbers and None, which is copied at once.

    A reply about a wide table has such a dict for each of its many thousand columns.
    """
    return type(value) is dict and _PLAIN_TYPES.issuperset(map(type, value.values()))


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    if type(value) in _PLAIN_TYPES:
        return value
    if _is_flat(value) and _TEXT_TYPES.issuperset(map(type, value)):
        return {"map": dict(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        value = value.item() if isinstance(value, np.generic) else torch.from_numpy(value.copy())
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, Weights):
        slots = {name: slot for slot, name in enumerate(value, len(tensors))}
        tensors.extend(value.values())
        return {"weights": slots, "buffers": sorted(value.buffer_names)}
    if isinstance(value, list | tuple):
        return [_outline(item, tensors) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"map": {key: _outline(item, tensors) for key, item in value.items()}}
    raise TypeError(
        "A message holds Weights, tensors, numbers, text, lists, and dicts with text keys. "
        f"This {type(value).__name__} is none of them."
    )


def unpack(outline: Any, tensors: Sequence[Tensor]) -> Message:
    """Rebuild a message from the outline and the tensors that `pack` returned."""
    if type(outline) is dict and len(outline) == 1 and _is_flat(outline.get("map")):
        return dict(outline["map"])
    match outline:
        case list():
            return [unpack(item, tensors) for item in outline]
        case {"tensor": slot}:
            return tensors[slot]
        case {"weights": slots, "buffers": buffers}:
            return Weights({name: tensors[slot] for name, slot in slots.items()}, buffers)
        case dict():
            return {key: unpack(item, tensors) for key, item in outline["map"].items()}
    return outline


def map_tensors(message: Message, function: Callable[[Tensor], Tensor]) -> Message:
    """Return the message with `function` applied to each of its tensors."""
    outline, tensors = pack(message)
    return unpack(outline, [function(tensor) for tensor in tensors])


def plain(message: Message) -> Message:
    """Return a message as its receiver would get it: tuples become lists. Tensors are not copied.

    A value that a message cannot hold raises `TypeError`.
    """
    if type(message) is dict and _TEXT_TYPES.issuperset(map(type, message)):
        return message.copy() if _is_flat(message) else {k: plain(v) for k, v in message.items()}
    return unpack(*pack(message))


def copy(message: Message) -> Message:
    """Return a copy of a message that shares no tensor with it."""
    return map_tensors(message, torch.clone)


def size(message: Message) -> int:
    """Return about how many bytes a message's values take, not counting its keys and structure."""
    if isinstance(message, str):
        return len(message)
    if type(message) is dict or isinstance(message, Mapping):  # the first test is much faster
        items: Collection[Message] = message.values()
    elif isinstance(message, list | tuple):
        items = message
    else:
        return message.nbytes if isinstance(message, Tensor) else 8
    kinds = set(map(type, items))
    if kinds == {dict}:  # one call for all of a wide table's columns, which have a dict each
        return size(list(chain.from_iterable(map(dict.values, items))))
    return 8 * len(items) if kinds <= _NUMBER_TYPES else sum(map(size, items))


def leaves(message: Message) -> Iterator[Any]:
    """Yield every tensor and plain value in a message."""
    if _is_flat(message):
        yield from message.values()
    elif isinstance(message, Mapping | list | tuple):
        for item in message.values() if isinstance(message, Mapping) else message:
            yield from leaves(item)
    else:
        yield message


def is_finite(message: Message) -> bool:
    """Return whether a message, or a single tensor, is free of NaNs and infinities."""
    return all(
        _is_finite_tensor(leaf) if isinstance(leaf, Tensor) else math.isfinite(leaf)
        for leaf in leaves(message)
        if isinstance(leaf, Tensor | float)
    )


def _is_finite_tensor(tensor: Tensor) -> bool:
    # If the sum is finite, so is every value, and no mask as large as the tensor is needed. PyTorch
    # cannot sum fp8.
    if tensor.itemsize > 1 and tensor.sum().isfinite():
        return True
    return bool(tensor.isfinite().all())  # the sum of finite values may have overflowed


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's values as bytes, in row-major order. A dense CPU tensor is not copied."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A tensor of one value counts as contiguous with any stride, but a view of bytes needs 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def save(message: Message, path: Path) -> None:
    """Write a message to a safetensors file."""
    outline, tensors = pack(message)
    named = {str(slot): tensor for slot, tensor in enumerate(tensors)}
    save_tensors(named, path, {"outline": json.dumps(outline)})


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write a safetensors file. That format needs dense tensors that share no memory."""
    dense, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        dense[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    try:
        save_file(dense, path, metadata)
    except SafetensorError as error:  # how the library reports a full disk
        raise OSError(f"cannot write {path}: {error}") from error


def load(path: Path) -> Message:
    """Read the message that `save` wrote, or raise `DamagedMessage`."""
    try:
        with safe_open(path, "pt") as file:
            tensors = [file.get_tensor(str(slot)) for slot in range(len(file.keys()))]
            return unpack(json.loads(file.metadata()["outline"]), tensors)
    except (
        SafetensorError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise DamagedMessage(str(error)) from error
