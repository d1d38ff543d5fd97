"""Models for different tasks that share one text encoder."""

import hashlib
import json
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from potluck.models.huggingface import adapters, encoder_decoder
from potluck.models.huggingface.loading import quiet_transformers
from potluck.models.huggingface.pretrained import PretrainedLoader

_TOKENIZER_PROBE = "Ünder 20 “Words”,  it's\nSPLIT 東京."


class SharedEncoderModel(nn.Module):
    """A task's Hugging Face model, with its parts under names that are the same for every task.

    The parts are `encoder`, `decoder`, `output` and `task`, which is the whole model. A tensor that
    is in several parts takes its name from the first of them in that order. So the only tensors
    whose names start with `task` are those of the task's head.
    """

    encoder: Any
    decoder: Any
    """The decoder, or None for an encoder with a head."""
    output: Any
    """The layers from the decoder's states to logits, or None for an encoder with a head."""
    task: Any
    """The whole model, as it is exported."""

    def __init__(self, pretrained: PretrainedLoader, task: Any) -> None:
        super().__init__()
        unwrapped = task.get_base_model() if adapters.has_adapter(task) else task
        self.pretrained = pretrained
        self.shared = {"encoder"}
        """The names of the parts whose weights the site sends to the coordinator."""
        self.encoder = (
            unwrapped.get_encoder() if unwrapped.config.is_encoder_decoder else unwrapped.base_model
        )
        self.add_module("decoder", None)
        self.add_module("output", None)
        self.task = task
        self._seed = torch.initial_seed()
        if pretrained.head == "Seq2SeqLM":
            self._use_decoder_of(unwrapped)
        elif unwrapped.config.is_encoder_decoder:  # T5 classifies and extracts with its decoder
            self.decoder = unwrapped.get_decoder()

    @property
    def tokenizer(self) -> Any:
        return self.pretrained.tokenizer

    @property
    def width(self) -> int:
        """The size of the encoder's hidden states."""
        return int(self.encoder.config.hidden_size)

    @property
    def token_limit(self) -> int:
        """The most tokens that the model takes."""
        return self.pretrained.token_limit

    def private_parts(self) -> list[str]:
        """Return the names of the parts that stay at the site.

        BERT's pooler is among them: it lies inside the encoder, but belongs to the classifier.
        """
        return ["encoder.pooler", *(n for n, _ in self.named_children() if n not in self.shared)]

    def encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return the encoder's last hidden states for these tokens."""
        hidden: Tensor = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return hidden

    def decode(self, ids: Tensor, hidden: Tensor, mask: Tensor) -> Tensor:
        """Return the decoder's states for `ids`, attending to `hidden` where `mask` is 1."""
        states: Tensor = self.decoder(
            input_ids=ids,
            encoder_hidden_states=hidden,
            encoder_attention_mask=mask,
            use_cache=False,
        ).last_hidden_state
        return states

    def shift(self, labels: Tensor) -> Tensor:
        """Return the decoder's inputs: `labels` shifted right by one, after the start token.

        Negative labels mark padding, and are replaced by the padding token.
        """
        ids = labels.roll(1, dims=1)
        ids[:, 0] = self._start_token
        return ids.masked_fill(ids < 0, self.tokenizer.pad_token_id)

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits over the vocabulary for the decoder's states."""
        logits: Tensor = self.output(states * self._output_scale)
        return logits

    def add_decoder(self) -> None:
        """Add the initial decoder of a seq2seq task, unless the model can already write text."""
        if self.output is not None:
            return
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed)
            seq2seq = self.pretrained.with_head("Seq2SeqLM").build()
        embedding = seq2seq.get_encoder().get_input_embeddings().weight
        _replace_weight(seq2seq, embedding, self.encoder.get_input_embeddings().weight)
        self._use_decoder_of(seq2seq.get_base_model() if adapters.has_adapter(seq2seq) else seq2seq)

    def masked_lm_head(self) -> nn.Module:
        """Return a head from the encoder's states to logits: the pretrained one, or a new one."""
        embedding = self.encoder.get_input_embeddings().weight
        if not self.pretrained.config.is_encoder_decoder:
            model, _ = self.pretrained.read("AutoModelForMaskedLM", torch.float32)
            if len(heads := _head_modules(model)) == 1:
                _replace_weight(heads[0], model.get_input_embeddings().weight, embedding)
                return heads[0]
        tokens = nn.Linear(embedding.shape[1], len(embedding), bias=False, device="meta")
        tokens.weight = embedding
        states = nn.Linear(self.width, embedding.shape[1])
        nn.init.zeros_(states.weight)  # or T5's large embeddings would give large first logits
        nn.init.zeros_(states.bias)
        return nn.Sequential(states, tokens)

    def _use_decoder_of(self, seq2seq: Any) -> None:
        """Take a seq2seq model's output layers, and its decoder unless this model has one."""
        decoder, config = seq2seq.get_decoder(), seq2seq.config
        if encoder_decoder.is_paired_model(config):
            self.decoder, self.output = decoder.base_model, nn.Sequential(*_head_modules(decoder))
        else:
            self.decoder = decoder if self.decoder is None else self.decoder
            self.output = seq2seq.get_output_embeddings()
        self._start_token: int = config.decoder_start_token_id
        self._output_scale = (
            self.width**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
        )


def model_fingerprints(pretrained: PretrainedLoader) -> dict[str, str]:
    """Return digests of a model's tokenizer and parameter shapes.

    One model name may lead to different files on different machines. The digests must be equal on
    all machines that share the encoder.
    """
    tokenizer = pretrained.tokenizer
    with quiet_transformers() as transformers, torch.device("meta"):
        body = transformers.AutoModel.from_config(deepcopy(pretrained.config))
    parts = {
        "tokenizer": [
            sorted(tokenizer.get_vocab().items()),
            tokenizer(_TOKENIZER_PROBE, _TOKENIZER_PROBE).input_ids,
        ],
        "shapes": [[name, *tensor.shape] for name, tensor in body.named_parameters()],
    }
    return {k: hashlib.sha256(json.dumps(v).encode()).hexdigest() for k, v in parts.items()}


def _head_modules(model: Any) -> list[nn.Module]:
    return [child for child in model.children() if child is not model.base_model]


def _replace_weight(module: nn.Module, old: nn.Parameter, new: nn.Parameter) -> None:
    """Make every layer whose weight is `old` use `new`, which ties them to it."""
    for layer in module.modules():
        if getattr(layer, "weight", None) is old:
            layer.weight = new
