"""The losses of the tasks that Assign hands out. They need a site's text, and no labels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from potluck.core.strategy import Iteration
from potluck.models.padding import pad, padded_inputs
from potluck.strategies.atc.corruption import IGNORED, Corruption
from potluck.strategies.atc.settings import Pretext

PARTS: dict[Pretext, tuple[str, ...]] = {
    "masked-lm": ("mlm.",),
    "denoising": ("decoder.", "output."),
}
"""What each task trains besides the encoder. Assign shares these parts too."""


class PretextLoss:
    """Takes the place of the task's loss in one fit."""

    def __init__(self, task: Pretext, max_length: int) -> None:
        self._loss = {"masked-lm": _masked_lm, "denoising": _denoising}[task]
        self._max_length = max_length
        self._corruption: Corruption | None = None

    def __call__(self, now: Iteration) -> Tensor:
        model: Any = now.model
        corruption = self._corruption = self._corruption or Corruption.of(model.tokenizer)
        length = min(self._max_length, model.longest)
        texts = [corruption.crop(ids.cpu(), length) for ids in now.batch.inputs["ids"]]
        return self._loss(model, corruption, texts)


def read(model: Any, texts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The encoder's states for rows of tokens, and a mask that is 0 at padding."""
    inputs, device = padded_inputs(texts, model.tokenizer.pad_token_id), model.encoder.device
    mask = inputs["attention_mask"].to(device)
    return model.encode(inputs["input_ids"].to(device), mask), mask


def _masked_lm(model: Any, corruption: Corruption, texts: list[Tensor]) -> Tensor:
    damaged, wanted = zip(*map(corruption.masked, texts), strict=True)
    hidden, _ = read(model, list(damaged))
    return _cross_entropy(model.mlm, hidden, pad(wanted, IGNORED).to(hidden.device))


def _denoising(model: Any, corruption: Corruption, texts: list[Tensor]) -> Tensor:
    hidden, mask = read(model, [corruption.noised(text) for text in texts])
    labels = pad([corruption.unopened(text) for text in texts], IGNORED).to(hidden.device)
    return _cross_entropy(model.logits, model.decode(model.shift(labels), hidden, mask), labels)


def _cross_entropy(head: Any, states: Tensor, labels: Tensor) -> Tensor:
    """The head spans the vocabulary, so it runs only where there is a label."""
    labelled = torch.ne(labels, IGNORED)
    return functional.cross_entropy(head(states[labelled]).float(), labels[labelled])
