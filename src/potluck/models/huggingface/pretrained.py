"""Load a Hugging Face model of text, and its tokenizer, by id or folder."""

import json
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from potluck.core.errors import InputError, abbreviate
from potluck.core.usercode import is_reference
from potluck.models.huggingface import adapters, encoder_decoder, loading, memory, quantization
from potluck.models.networks import NETWORKS
from potluck.models.settings import BasePin, ModelSettings

TaskHead = Literal["CausalLM", "Seq2SeqLM", "SequenceClassification", "QuestionAnswering"]

DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ENCODER = "distilbert/distilbert-base-uncased"
DEFAULT_SEQ2SEQ_MODEL = "google/flan-t5-small"

_SUITABLE_MODELS: dict[TaskHead, tuple[str, str, str]] = {
    "CausalLM": ("CAUSAL_LM", "a decoder", DEFAULT_CHAT_MODEL),
    "Seq2SeqLM": ("SEQ_TO_SEQ_CAUSAL_LM", "an encoder-decoder", DEFAULT_SEQ2SEQ_MODEL),
    "SequenceClassification": ("SEQUENCE_CLASSIFICATION", "a text encoder", DEFAULT_ENCODER),
    "QuestionAnswering": ("QUESTION_ANSWERING", "a text encoder", DEFAULT_ENCODER),
}
"""For each head: the name of transformers' list of models with it, their kind, and an example."""
_NO_LIMIT = 10**9


class PretrainedLoader:
    """Reads a Hugging Face model, its configuration and its tokenizer, each when first needed.

    `head` is the kind of output layer that the task needs, such as "CausalLM". `changes` are the
    values that the task sets in the model's configuration, such as its labels.
    """

    def __init__(self, settings: ModelSettings, root: Path, head: TaskHead, **changes: Any) -> None:
        self.settings = settings
        self.head = head
        self._root = root
        self._config_changes = changes
        self._weights_source = loading.resolve_source(settings.name, root)
        self._tokenizer_source = self._weights_source
        self._check_settings()

    @cached_property
    def config(self) -> Any:
        """The model's configuration, with `model.args` and the task's changes applied."""
        config = loading.read_config(self._weights_source, self.settings)
        with self._explain_load_errors() as transformers:
            self._check_architecture(config, transformers)
        config.update(self._config_changes)
        return config

    @cached_property
    def tokenizer(self) -> Any:
        """The model's fast tokenizer, which is given a padding token if it has none."""
        self.config  # noqa: B018 - read first, because its errors explain more
        with self._explain_load_errors() as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._tokenizer_source, revision=self.settings.revision, trust_remote_code=False
            )
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(
                f"model.name: {self.settings.name} has no usable tokenizer. It needs a "
                "tokenizer.json, which tokenizer.save_pretrained(folder) writes."
            )
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.unk_token or tokenizer.eos_token
        return tokenizer

    @property
    def is_paired(self) -> bool:
        """Whether the model lacks the decoder that the task needs, so its encoder is copied."""
        return self.head == "Seq2SeqLM" and not self.config.is_encoder_decoder

    def with_head(self, head: TaskHead) -> "PretrainedLoader":
        """Return a loader that reads the same files, but gives the model another head."""
        return PretrainedLoader(self.settings, self._root, head)

    @cached_property
    def token_limit(self) -> int:
        """The most tokens that the model takes."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if positions is None or positions < 1:
            return _NO_LIMIT
        stated = self.tokenizer.model_max_length  # RoBERTa keeps two positions for itself
        return int(stated if positions - 2 <= stated < positions else positions)

    def check_token(self, token: int, origin: str) -> None:
        """Refuse a token id that the model has no embedding for. `origin` names the data."""
        if token >= getattr(self.config.get_text_config(), "vocab_size", _NO_LIMIT):
            raise InputError(
                f"The samples of {origin} need the token "
                f"{self.tokenizer.convert_ids_to_tokens(token)!r}, which {self.settings.name} has "
                "in its tokenizer but not in its weights. Remove it, or choose another model."
            )

    def pin(self) -> BasePin:
        """Return the commit that `model.revision` stands for now, and the digest of its weights."""
        memory.check_weights_fit(self.outline(), self.settings)  # before they are downloaded
        return loading.pin_weights(self._weights_source, self.settings)

    def outline(self, auto_class: str | None = None, **changes: Any) -> Any:
        """Return the model on PyTorch's meta device: with its shapes, but without any weights.

        The arguments are those of `read`. By default the model has the task's head.
        """
        auto_class = auto_class or ("AutoModel" if self.is_paired else f"AutoModelFor{self.head}")
        config = self._changed_config(changes)
        with self._explain_load_errors() as transformers, torch.device("meta"):
            return getattr(transformers, auto_class).from_config(config, trust_remote_code=False)

    def move(self, model: Any, device: torch.device) -> Any:
        """Return a model from `build` or `load` on a device, and quantised if that is set."""
        if self.settings.quantize:
            quantization.quantize(model, self.settings.quantize, device)
        return model.to(device)

    def build(self) -> Any:
        """Return the model to train, with LoRA and gradient checkpointing if they are set."""
        settings = self.settings
        # A frozen base stays in its file's type until it is known what it will compute in.
        model, untrained = self._build_base("auto" if settings.lora else torch.float32)
        if settings.lora and self.is_paired:
            raise InputError(
                f"{settings.name} has no decoder, and the one that it is given must train in "
                f'full. Remove model.lora, or choose a model such as "{DEFAULT_SEQ2SEQ_MODEL}".'
            )
        if settings.gradient_checkpointing:
            loading.enable_gradient_checkpointing(model, settings.name)
        if not settings.lora:
            return model
        return adapters.attach_lora(model, settings.lora, self.head, untrained, self._hub_revision)

    def save(self, model: Any, folder: Path) -> None:
        """Write the model, or only its adapter if it has one, and the tokenizer to a folder."""
        with loading.quiet_transformers():
            if adapters.has_adapter(model):
                model.save_pretrained(folder, save_embedding_layers=False)
            else:
                model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    def load(self, folder: Path) -> Any:
        """Read the model that `save` wrote, in the number type of its files, or of its base's.

        Call this before using `config`, `tokenizer` or anything else that reads the model's files.
        """
        adapter = folder / adapters.CONFIG_FILE
        self._tokenizer_source = self._weights_source = str(folder)
        self.settings = self.settings.model_copy(update={"pretrained": None})
        dtype: Any = "auto"
        if adapter.exists():
            saved = json.loads(adapter.read_bytes())
            self._weights_source = saved["base_model_name_or_path"]
            self.settings = self.settings.model_copy(update={"revision": saved.get("revision")})
            if not self.settings.base_sha256:  # from before bases were pinned: it predicts as then
                dtype = torch.float32
        else:  # the saved configuration includes model.args, and may include an added decoder
            self.settings = self.settings.model_copy(update={"args": {}})
            vars(self).pop("config", None)
        model, _ = self._build_base(dtype)
        return adapters.load_adapter(model, folder) if adapter.exists() else model

    def arguments_as_source(self) -> str:
        """Return the arguments of `from_pretrained` that load an adapter's base model, as code."""
        named = self.settings.args | self._config_changes | {"dtype": "auto"}
        if self._hub_revision:
            named["revision"] = self._hub_revision
        if self._config_changes:
            named |= {"ignore_mismatched_sizes": True, "pad_token_id": self.config.pad_token_id}
        named.pop("label2id", None)
        return ", ".join([repr(self._weights_source), *(f"{k}={v!r}" for k, v in named.items())])

    @property
    def _hub_revision(self) -> str | None:
        """`model.revision`, or None if the model is a folder, which has only one version."""
        return None if Path(self._weights_source).is_dir() else self.settings.revision

    def _build_base(self, dtype: Any) -> tuple[Any, list[str]]:
        """Return the model, and the names of the parameters that its files did not supply."""
        if getattr(self.config, "pad_token_id", None) is None:
            self.config.pad_token_id = self.tokenizer.pad_token_id
        if not self.is_paired:
            model, untrained = self.read(f"AutoModelFor{self.head}", dtype)
            self._check_untrained(model, untrained)
            return model, untrained
        encoder, untrained = self.read("AutoModel", dtype)
        self._check_untrained(encoder, [name for name in untrained if "pooler" not in name])
        decoder, _ = self.read("AutoModelForCausalLM", dtype, **encoder_decoder.AS_DECODER)
        with self._explain_load_errors() as transformers:
            return encoder_decoder.build_encoder_decoder(
                transformers, encoder, decoder, self.tokenizer
            ), []

    def read(self, auto_class: str, dtype: Any, **changes: Any) -> tuple[Any, list[str]]:
        """Load the files as one of transformers' auto classes, such as "AutoModel".

        Return the model, and the names of the parameters that the files did not supply.
        """
        outline, config = self.outline(auto_class, **changes), self._changed_config(changes)
        memory.check_weights_fit(outline, self.settings)
        with self._explain_load_errors() as transformers:
            auto = getattr(transformers, auto_class)
            self._check_vocabulary(outline)
            loading.check_digest(self._weights_source, self.settings)
            return loading.read_weights(auto, self._weights_source, config, dtype, self.settings)

    def _changed_config(self, changes: dict[str, Any]) -> Any:
        config = deepcopy(self.config)  # a model keeps its configuration, and changes it
        config.update(changes)
        return config

    def _check_settings(self) -> None:
        settings = self.settings
        if self._weights_source in NETWORKS or is_reference(settings.name):
            raise InputError(
                f"model.name is {settings.name!r}, but text needs a Hugging Face id or folder, "
                f'such as "{_SUITABLE_MODELS[self.head][2]}".'
            )
        if settings.freeze and not settings.init:
            raise InputError("model.freeze is not for text. Set model.lora = { rank = 8 } instead.")
        if settings.init or settings.head is not None:
            raise InputError(
                "model.init and model.head are for tables and images. To go on from a run on text, "
                'set model.name to its folder, as in "RUN/model".'
            )

    def _check_architecture(self, config: Any, transformers: Any) -> None:
        """Refuse a model that cannot have the task's head, or that is quantised."""
        mapping, kind, example = _SUITABLE_MODELS[self.head]
        suits = type(config) in getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING")
        if self.head == "CausalLM":  # an encoder would see the tokens that it has to predict
            masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            suits &= not config.is_encoder_decoder
            suits &= not masked or getattr(config, "is_decoder", False)
        if self.head == "Seq2SeqLM":
            suits |= encoder_decoder.can_add_decoder(transformers, config)
        if not suits:
            raise InputError(
                f"model.name: {self.settings.name} is a {config.model_type} model, but this task "
                f'needs {kind}, such as "{example}".'
            )
        if getattr(config, "quantization_config", None):
            raise InputError(
                f"model.name: {self.settings.name} is quantised. Name its original, and set "
                "model.quantize."
            )

    def _check_vocabulary(self, model: Any) -> None:
        """Refuse a tokenizer with more tokens than the model has embeddings.

        Tokens that were added to the base vocabulary are not counted, since Gemma 3's tokenizer has
        one that its text models lack. `check_token` refuses such a token if the data uses it.
        """
        if (known := len(model.get_input_embeddings().weight)) < self.tokenizer.vocab_size:
            raise InputError(
                f"The tokenizer of {self.settings.name} has {self.tokenizer.vocab_size:,} tokens, "
                f"but the model only {known:,}. Choose another model, or correct model.args."
            )

    def _check_untrained(self, model: Any, untrained: list[str]) -> None:
        """Refuse parameters that would start at random, except in a new head or its pooler."""
        if not self.head.endswith("LM"):
            body = f"{model.base_model_prefix}."
            untrained = [
                name for name in untrained if name.startswith(body) and "pooler" not in name
            ]
        if untrained:
            raise InputError(
                f"model.name: {self.settings.name} has no weights that fit "
                f"{abbreviate(untrained, 4)}. Choose another model, or set model.pretrained = "
                "false to start from scratch."
            )

    def _explain_load_errors(self) -> AbstractContextManager[Any]:
        return loading.explain_load_errors(self._weights_source)
