"""The base of all objectives on a Hugging Face model."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from potluck.core.errors import InputError
from potluck.data.arrow_cache import ArrowCache
from potluck.data.examples import Batch, Examples
from potluck.data.fingerprints import table_fingerprint
from potluck.data.rows import Indices, Rows, normalize_name
from potluck.models.huggingface import adapters, memory
from potluck.models.huggingface.pretrained import PretrainedLoader
from potluck.tasks.base import Objective
from potluck.tasks.text.examples import COMMON_FIELDS, Sample, TextExamples, chunks, to_record_batch

DEFAULT_MAX_LENGTH = 512
PREDICT_ROWS = 16
BF16_MIN_HIDDEN_SIZE = 384
"""The hidden size from which a model's time goes into matrix products, which bf16 speeds up."""

_README = """\
# A model trained with Potluck

It needs only {libraries}. In this folder:

```python
{imports}from transformers import {auto}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
{loading}
```

{instructions}
"""


class TextObjective(Objective):
    """An objective that tokenises rows into cached samples, and saves a Hugging Face model."""

    def __init__(
        self, pretrained: PretrainedLoader, max_length: int | None, columns: Sequence[str]
    ) -> None:
        self.pretrained = pretrained
        self._max_length = max_length
        self._columns = list(columns)

    @abstractmethod
    def sample_fields(self) -> dict[str, pa.DataType]:
        """Return the fields that a sample has besides `COMMON_FIELDS`, with their types."""

    @abstractmethod
    def samples(self, rows: Rows) -> Iterable[Sample]:
        """Tokenise the rows."""

    @abstractmethod
    def cache_settings(self) -> object:
        """Return the settings that affect tokenisation, as JSON for the token cache's key."""

    @abstractmethod
    def instructions(self) -> str:
        """Explain how to use the model without Potluck, in Markdown."""

    def tokens_and_mask(self, sample: Sample) -> tuple[list[int], list[bool]]:
        """Return a sample's tokens, and whether the model learns to produce each."""
        return sample["ids"], [False] * len(sample["ids"])

    @property
    def tokenizer(self) -> Any:
        return self.pretrained.tokenizer

    @cached_property
    def max_length(self) -> int:
        """The most tokens in a sample, checked against the model's limit."""
        longest = self.pretrained.token_limit
        if (self._max_length or 0) > longest:
            raise InputError(
                f"task.max_length is {self._max_length}, but {self.pretrained.settings.name} "
                f"takes at most {longest} tokens. Lower it."
            )
        return self._max_length or min(DEFAULT_MAX_LENGTH, longest)

    @property
    def gains_from_bf16(self) -> bool:
        hidden_size: int = getattr(self.pretrained.config.get_text_config(), "hidden_size", 0)
        return hidden_size >= BF16_MIN_HIDDEN_SIZE

    def build(self) -> Any:
        return self.pretrained.build()

    def place_network_on_device(self, model: Any, device: torch.device) -> Any:
        return self.pretrained.move(model, device)

    def prepare_for_precision(self, model: Any, half: torch.dtype | None) -> None:
        adapters.cast_frozen_weights(model, half)

    def check_training_memory(self, model: Any, examples: Any, batch_size: int) -> float:
        rows, (tokens, predicted) = min(batch_size, len(examples)), self.token_counts(examples)
        at_once = self.tokens_at_once(_large_batch_total(tokens, rows), tokens.max())
        context_length = min(np.average(tokens, weights=tokens), self.max_length)
        shape = memory.BatchShape(
            at_once, context_length, min(_large_batch_total(predicted, rows), at_once)
        )
        return memory.check_training_fits(model, self.pretrained.settings, shape)

    def token_counts(self, examples: TextExamples) -> tuple[Indices, Indices]:
        """Return each sample's number of tokens, and how many get logits over the vocabulary."""
        return examples.lengths(), np.zeros(len(examples), np.int64)

    def tokens_at_once(self, batch_tokens: float, longest: int) -> float:
        """Return how many of a training batch's tokens go through the model together."""
        return batch_tokens

    def encode(self, rows: Rows) -> TextExamples:
        table = rows.table.select([n for n in rows.table.column_names if self._reads_column(n)])
        key = json.dumps([self._tokenization_digest, table_fingerprint(table)])
        fields = COMMON_FIELDS | self.sample_fields()
        examples = TextExamples(
            ArrowCache("tokens").get(key, lambda: to_record_batch(self.samples(rows), fields))
        )
        if not examples.total("weight"):
            raise InputError(
                f"No token of {rows.origin} would be trained. Check the columns that [task] "
                "names, or raise task.max_length."
            )
        self.pretrained.check_token(examples.highest_token(), rows.origin)
        return examples

    def prediction_batches(
        self, samples: Iterable[Sample], device: torch.device
    ) -> Iterator[Batch]:
        """Yield batches of samples that may lack their labels' fields. They are not cached."""
        all_fields = COMMON_FIELDS | self.sample_fields()
        for chunk in chunks(samples, PREDICT_ROWS):
            fields = {name: kind for name, kind in all_fields.items() if name in chunk[0]}
            examples = TextExamples(to_record_batch(chunk, fields))
            yield examples.batch(torch.arange(len(chunk))).to(device)

    def tokenize(self, *texts: list[str], **named: list[str]) -> list[Any]:
        """Return the texts' encodings, cut to `max_length`. The rest is in their `overflowing`."""
        limits = {"truncation": True, "max_length": self.max_length}
        return list(self.tokenizer(*texts, **named, **limits).encodings)

    def concatenate_examples(self, parts: Sequence[Examples]) -> TextExamples:
        return TextExamples.concatenate(parts)

    def length_statistics(self, parts: Sequence[Any]) -> dict[str, int]:
        """Summarise the lengths of some sites' samples, for `potluck check`."""
        lengths = np.concatenate([part.lengths() for part in parts])
        figures = {"samples": len(lengths), "median": np.median(lengths)}
        figures |= {"95%": np.quantile(lengths, 0.95), "longest": lengths.max()}
        figures["truncated"] = sum(part.total("truncated") for part in parts)
        return {name: round(value) for name, value in figures.items()}

    def sample_preview(self, examples: Any) -> list[tuple[str, bool]]:
        """Return a fairly short sample as pieces of text, with whether each counts in the loss."""
        row = int(np.argsort(examples.lengths())[len(examples) // 4])
        pairs = zip(
            *self.tokens_and_mask(examples.samples.slice(row, 1).to_pylist()[0]), strict=True
        )
        return [
            (self.tokenizer.decode([token for token, _ in run]), trained)
            for trained, run in groupby(pairs, key=lambda pair: pair[1])
        ]

    def verbatim_input_columns(self) -> list[str]:
        return self._columns

    def save(self, model: Any, folder: Path) -> None:
        self.pretrained.save(model, folder)
        (folder / "README.md").write_text(self._readme(model), encoding="utf-8")

    def load(self, folder: Path) -> Any:
        return self.pretrained.load(folder)

    def merge_adapter_weights(self, model: Any) -> Any:
        return model.merge_and_unload() if adapters.has_adapter(model) else model

    def _reads_column(self, column: str) -> bool:
        return normalize_name(column) in map(normalize_name, self._columns)

    @cached_property
    def _tokenization_digest(self) -> str:
        """A digest of the tokenizer and all settings that affect how rows become samples."""
        tokenizer = self.tokenizer
        backend = json.loads(tokenizer.backend_tokenizer.to_str())
        backend |= {"truncation": None, "padding": None}  # which each call sets anew
        parts = [version("potluck"), type(self).__name__, self.cache_settings(), self.max_length]
        parts += [backend, tokenizer.special_tokens_map, tokenizer.chat_template]
        parts += [tokenizer.truncation_side]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def _readme(self, model: Any) -> str:
        auto, lora = f"AutoModelFor{self.pretrained.head}", adapters.has_adapter(model)
        loading = f'model = {auto}.from_pretrained(".")'
        if lora:
            base = self.pretrained.arguments_as_source()
            loading = f"base = {auto}.from_pretrained({base})\n"
            loading += 'model = PeftModel.from_pretrained(base, ".")'
        return _README.format(
            libraries="transformers and peft" if lora else "transformers",
            imports="from peft import PeftModel\n" if lora else "",
            auto=auto,
            loading=loading,
            instructions=self.instructions(),
        )


def _large_batch_total(sizes: Indices, rows: int) -> float:
    """Estimate the total size of an unusually large batch of `rows` samples.

    `sizes` holds every sample's size. The estimate is two standard deviations above the mean total,
    but no more than `rows` times the largest size.
    """
    return float(min(rows * sizes.max(), rows * sizes.mean() + 2 * rows**0.5 * sizes.std()))
