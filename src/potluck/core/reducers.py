"""The reducers that combine a field of many replies: Sum, Mean and Gather."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from potluck.core import messages
from potluck.core.errors import RunError
from potluck.core.messages import Message
from potluck.core.steps import Reducer
from potluck.core.weights import Weights, summing_type

GATHER_MEMORY_BYTES = 256 * 2**20
_NUMBERS = (int, float)


class Sum(Reducer):
    """Adds numbers, tensors, Weights, and dicts of them, one reply at a time.

    A key that a reply lacks counts as zero. Tensors are summed in fp32 or better.
    """

    def add(self, total: Message, value: Message, site: str, weight: float) -> Message:
        return _accumulate(total, value, 1)

    def merge(self, total: Message, part: Message) -> Message:
        return _accumulate(total, part, 1)


class Mean(Sum):
    """Averages the same kinds of value that `Sum` adds, weighted by each reply's `weight`."""

    def add(self, total: Message, value: Message, site: str, weight: float) -> Message:
        _require_same_tensors(total, value)
        return _accumulate(total, value, weight)

    def merge(self, total: Message, part: Message) -> Message:
        _require_same_tensors(total, part)
        return super().merge(total, part)

    def finish(self, total: Message, weight: float) -> Any:
        if weight <= 0:
            raise RunError(
                "A mean cannot be taken, because every site's reply has the weight 0. "
                "Give at least one a weight above 0, as in Reply(..., weight=site.size)."
            )
        return _divide(total, weight)


class Gather(Reducer):
    """Keeps each site's value apart, in a mapping from site to value."""

    def add(self, total: Message, value: Message, site: str, weight: float) -> Message:
        return self.merge(total, {site: value})

    def merge(self, total: Message, part: Message) -> Message:
        gathered = GatheredValues() if total is None else total
        for site, value in part.items():
            gathered.put(site, value)
        return gathered


class GatheredValues(Mapping[str, Message]):
    """The result of `Gather`: values by site. Values beyond a memory budget are kept on disk."""

    def __init__(self) -> None:
        self._values: dict[str, Message | Path] = {}
        self._bytes = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def put(self, site: str, value: Message) -> None:
        self._bytes += messages.size(value)
        if self._bytes <= GATHER_MEMORY_BYTES:
            self._values[site] = messages.copy(value)
            return
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="potluck-")
        path = self._values[site] = Path(self._folder.name, f"{len(self._values)}.safetensors")
        messages.save(value, path)

    def __getitem__(self, site: str) -> Message:
        value = self._values[site]
        return messages.load(value) if isinstance(value, Path) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _require_same_tensors(total: Message, value: Message) -> None:
    """Refuse Weights with other names, since a missing tensor would silently shrink their mean."""
    if isinstance(total, Weights) and isinstance(value, Weights):
        if unmatched := total.keys() ^ value.keys():
            names = ", ".join(sorted(unmatched))
            raise ValueError(f"A mean needs the same tensors in every reply. Some lack: {names}.")
    elif isinstance(total, Mapping) and isinstance(value, Mapping):
        for key, item in value.items():
            _require_same_tensors(total.get(key), item)


def _accumulate(total: Message, value: Message, factor: float) -> Message:
    if type(value) is dict:  # first, as a wide table's sums have a dict for each column
        return _accumulate_by_key(total, value, factor)
    if isinstance(value, _NUMBERS):
        return (total or 0) + value * factor
    if isinstance(value, Tensor):
        if total is None:
            return value.to(summing_type(value)) * factor
        if total.shape != value.shape:
            raise ValueError(f"Cannot add shape {list(value.shape)} to {list(total.shape)}.")
        return total.add_(value, alpha=factor)
    if isinstance(value, Weights):
        total = Weights({}) if total is None else total
        sums = {name: _accumulate(total.get(name), part, factor) for name, part in value.items()}
        return total | Weights(sums, value.buffer_names)
    if isinstance(value, Mapping):
        return _accumulate_by_key(total, value, factor)
    raise TypeError(f"Cannot sum a {type(value).__name__}. Use a tensor, or Gather.")


def _accumulate_by_key(total: Message, value: Mapping[str, Message], factor: float) -> Message:
    total = {} if total is None else total
    for key, item in value.items():
        if type(item) in _NUMBERS:  # spares a call for each of a wide table's million numbers
            total[key] = (total.get(key) or 0) + item * factor
        else:
            total[key] = _accumulate(total.get(key), item, factor)
    return total


def _divide(total: Message, divisor: float) -> Message:
    if isinstance(total, Weights):
        return total.map(lambda tensor: tensor.div_(divisor))
    if isinstance(total, Mapping):
        return {key: _divide(item, divisor) for key, item in total.items()}
    return total / divisor
