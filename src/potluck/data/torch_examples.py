"""A user's own torch dataset or DataLoader as examples, and the batches that its items make."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from potluck.core.errors import InputError
from potluck.data.examples import Batch

Collate = Callable[[list[Any]], Any]
"""A function that joins a list of a dataset's items into a batch."""

TARGET_KEYS = ("label", "labels")
"""The entries of a dict item that hold its target."""
IGNORED_LABEL = -100
"""The label that PyTorch's cross-entropy leaves out."""


@dataclass(frozen=True)
class DatasetExamples:
    """A user's torch dataset as examples."""

    dataset: Any
    """A dataset with a length and indexing. Its items are (inputs, target) pairs, or dicts."""
    collate_fn: Collate | None = None
    loader: DataLoader[Any] | None = None
    """The DataLoader in which the user gave the dataset, if they gave one."""

    @classmethod
    def of(cls, given: Any, owner: str, collate_fn: Collate | None = None) -> Self:
        """Make examples of a dataset or a DataLoader, or raise `InputError` if it is neither.

        `owner` is what an error message calls the dataset, such as "test".
        """
        if not isinstance(given, DataLoader):
            _check_dataset(given, owner)
            return cls(given, collate_fn)
        _check_dataset(dataset := given.dataset, owner)
        if type(given.sampler) is SubsetRandomSampler:
            dataset = Subset(dataset, given.sampler.indices)
            _check_dataset(dataset, owner)
        own = None if given.collate_fn is default_collate else given.collate_fn
        return cls(dataset, own or collate_fn, given)

    def __len__(self) -> int:
        return len(self.dataset)

    def count_people(self) -> int:
        """Return the number of items. A dataset does not say which of them share a person."""
        return len(self)

    def batch(self, indices: Tensor) -> Batch:
        return _as_batch(self._collate(self.dataset, indices), len(indices))

    def batches_from_workers(self, order: Sequence[Tensor]) -> Iterator[Batch]:
        """Yield the batches whose indices `order` lists, as the DataLoader's workers load them."""
        loader = DataLoader(
            self.dataset,
            batch_sampler=(indices.tolist() for indices in order),
            collate_fn=self.collate_fn or collate_items,
            **self._worker_options(),
        )
        return map(_as_batch, loader, map(len, order))

    def _collate(self, dataset: Any, indices: Tensor) -> Any:
        # Exact types only: a subclass may transform its items.
        if type(dataset) is TensorDataset and not self.collate_fn:
            return [tensor.index_select(0, indices) for tensor in dataset.tensors]
        if type(dataset) is Subset:
            chosen = [int(dataset.indices[index]) for index in indices.tolist()]
            whole: Any = dataset.dataset
            return self._collate(whole, torch.tensor(chosen) % len(whole))
        return (self.collate_fn or collate_items)([dataset[index] for index in indices.tolist()])

    @property
    def has_own_sampler(self) -> bool:
        """Whether the DataLoader chooses its rows in some other way than by one pass over them."""
        if (loader := self.loader) is None:
            return False
        sampler = loader.sampler
        is_one_pass = type(sampler) in (SequentialSampler, SubsetRandomSampler) or (
            type(sampler) is RandomSampler
            and not sampler.replacement
            and len(sampler) == len(sampler.data_source)
        )
        has_plain_batches = type(loader.batch_sampler) is BatchSampler and loader.batch_size
        return not (type(loader) is DataLoader and is_one_pass and has_plain_batches)

    def take(self, rows: Sequence[int]) -> Self:
        """Return the examples at these positions, which are in rising order and do not repeat."""
        if len(rows) == len(self):
            return self
        # The Hugging Face Trainer treats its own datasets differently, so one has to stay one.
        is_hugging_face = type(self.dataset).__module__.startswith("datasets.")
        part = self.dataset.select(rows) if is_hugging_face else Subset(self.dataset, rows)
        return self._with_dataset(part)

    def joined(self, others: Sequence["DatasetExamples"]) -> Self:
        """Return these examples followed by the others, all loaded in the way that these are."""
        if not others:
            return self
        return self._with_dataset(ConcatDataset([self.dataset, *(part.dataset for part in others)]))

    def _with_dataset(self, dataset: Any) -> Self:
        if self.has_own_sampler:
            raise InputError(
                "A DataLoader with a sampler of its own cannot be divided or joined. Give each "
                'site a loader, and either validation=... or data={"validation": 0}.'
            )
        return replace(self, dataset=dataset)

    def as_given(self) -> Any:
        """Return the examples in the form that the user gave: a dataset, or a DataLoader."""
        if (loader := self.loader) is None:
            return self.dataset
        if self.has_own_sampler:
            return loader
        # A new loader has no persistent workers, whose random state would outlast a round.
        return DataLoader(
            self.dataset,
            batch_size=loader.batch_size,
            shuffle=type(loader.sampler) is not SequentialSampler,
            collate_fn=self.collate_fn,
            drop_last=loader.drop_last,
            generator=loader.generator,
            **self._worker_options(),
        )

    def _worker_options(self) -> dict[str, Any]:
        names = ("num_workers", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
        return {name: getattr(self.loader, name) for name in (*names, "multiprocessing_context")}


def _check_dataset(dataset: Any, owner: str) -> None:
    """Raise `InputError` unless `dataset` has a length, indexing and at least one item."""
    if isinstance(dataset, tuple) and dataset and all(hasattr(part, "shape") for part in dataset):
        raise InputError(
            f"{owner} is a tuple of arrays. Give torch.utils.data.TensorDataset(inputs, targets)."
        )
    if isinstance(dataset, str | os.PathLike):
        raise InputError(
            f"{owner} is a path, but a module trains on torch datasets. To train it on files, "
            'name its class in a recipe: model.name = "net.py:Net".'
        )
    if type(dataset).__name__ == "DataFrame" or isinstance(dataset, pa.Table):
        raise InputError(
            f"{owner} is a table. Give torch.utils.data.TensorDataset(inputs, targets), or give "
            "the table to a recipe in place of the module."
        )
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if not (indexed and hasattr(dataset, "__len__")):
        raise InputError(
            f"{owner} is a {type(dataset).__name__}. Give a dataset with a length and indexing."
        )
    if len(dataset) == 0:
        raise InputError(f"{owner} has an empty dataset.")


def collate_items(items: list[Any]) -> Any:
    """Join items into a batch as PyTorch does, but with a dict's lists of numbers as tensors.

    Dict items with an `attention_mask` are padded to one length, since that mask hides the padding.
    """
    try:
        if not isinstance(items[0], Mapping):
            return default_collate(items)
        is_masked = "attention_mask" in items[0]
        return {
            key: _collate_entry(key, [item[key] for item in items], is_masked) for key in items[0]
        }
    except (RuntimeError, TypeError, KeyError) as error:
        raise InputError(
            f"The dataset's items cannot be joined into a batch ({error}). If they differ in "
            "length, or hold other things than tensors, give a collate_fn that joins them."
        ) from error


def _collate_entry(key: str, values: list[Any], is_masked: bool) -> Any:
    if _is_list_of_numbers(values[0]):
        values = [torch.tensor(value) for value in values]
    if is_masked and getattr(values[0], "ndim", 0) > 0:
        padding = IGNORED_LABEL if key in TARGET_KEYS else 0
        return pad_sequence(list(map(torch.as_tensor, values)), True, padding)
    return values if values[0] is None else default_collate(values)


def _is_list_of_numbers(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return isinstance(value[0], int | float | np.number) or _is_list_of_numbers(value[0])


class NamedBatch(Batch):
    """A batch of dict items. Its `inputs` are all their entries but the target."""

    __slots__ = ()


def _as_batch(fields: Any, rows: int) -> Batch:
    """Split joined items into inputs and targets."""
    if isinstance(fields, Mapping):
        inputs = dict(fields)
        key = next((key for key in reversed(TARGET_KEYS) if key in inputs), None)
        return NamedBatch(inputs, inputs.pop(key, None), rows)
    if not isinstance(fields, list | tuple) or len(fields) < 2:
        raise InputError(
            'Each item of a dataset must be a pair: (inputs, target), or a dict with a "label".'
        )
    *listed, targets = fields
    return Batch(listed[0] if len(listed) == 1 else listed, targets, rows)
