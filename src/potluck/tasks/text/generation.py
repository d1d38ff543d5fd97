"""The base of objectives whose model writes text: greedy generation and its scores."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from potluck.core.errors import import_extra
from potluck.data.conversations import ChatMessage
from potluck.data.examples import Batch
from potluck.data.rows import Rows
from potluck.models.huggingface.loading import quiet_transformers
from potluck.models.huggingface.padding import padded_inputs
from potluck.models.huggingface.pretrained import PretrainedLoader
from potluck.tasks import metrics
from potluck.tasks.learner import Observer, Tally
from potluck.tasks.text import scores
from potluck.tasks.text.examples import chunks
from potluck.tasks.text.judge import JudgeQuestion, LLMJudge
from potluck.tasks.text.objective import PREDICT_ROWS, TextObjective
from potluck.tasks.text.settings import GenerationTask

ANSWER_FIELDS = {"question": pa.large_string(), "references": pa.large_list(pa.large_string())}
"""The fields by which a written answer is scored: the prompt's text, and the accepted answers."""
_OPENING_TOKENS = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
"""The generation settings that say how a model's every output begins, as with its language."""


class GenerationObjective(TextObjective):
    """A text objective that can write answers, to score them, to predict and to chat."""

    def __init__(self, task: GenerationTask, pretrained: PretrainedLoader, root: Path) -> None:
        super().__init__(pretrained, task.max_length, task.task_traits().verbatim_columns)
        self._scores_generation = task.generate
        self._max_new_tokens = task.max_new_tokens
        self._judge = LLMJudge(task.judge, root) if task.judge else None

    @abstractmethod
    def prompt_tokens(self, conversations: list[list[ChatMessage]]) -> list[Tensor]:
        """Return the tokens from which the model writes each conversation's next message."""

    @abstractmethod
    def prediction_conversations(self, rows: Rows) -> Iterable[list[ChatMessage]]:
        """Return the conversation that each row asks the model to continue."""

    def held_out_prompt_tokens(self, batch: Batch) -> list[Tensor]:
        """Return the tokens that come before each sample's answer."""
        return list(batch.inputs["ids"])

    def stop_tokens(self) -> list[int]:
        return [self.tokenizer.eos_token_id]

    def encode(self, rows: Rows) -> Any:
        if self._judge:
            self._judge.questions  # noqa: B018 - so that a wrong file shows before training
        return super().encode(rows)

    def split_by_tokens(self, batch: Batch) -> list[Batch]:
        """Split a batch into parts that each go through the model in little memory."""
        return [batch]

    def tally_loss(self, model: Any, batch: Batch) -> Tally:
        """Return the sums from which a batch's loss and perplexity are computed."""
        loss = self.loss(model, batch).item() * batch.weight
        return {"loss": loss, "weight": batch.weight, "token_loss": loss, "tokens": batch.weight}

    def tally(self, model: Any, batches: Iterable[Batch], observe: Observer | None) -> Tally:
        """Return sums for the loss, and for the scores of the answers that the model writes.

        The model writes answers only if `task.generate`, a judge or `observe` needs them.
        """
        judges_held_out = self._judge and not self._judge.questions
        tallies: list[Tally] = []
        questions: list[JudgeQuestion] = []
        answers: list[str] = []
        for batch in batches:
            tallies += (self.tally_loss(model, part) for part in self.split_by_tokens(batch))
            if "references" in batch.inputs and (
                self._scores_generation or judges_held_out or observe
            ):
                generated = self.generate(model, self.held_out_prompt_tokens(batch))
                references = batch.inputs["references"]
                tallies.append(scores.tally_generation(generated, references))
                first_references = [accepted[0] for accepted in references]
                questions += map(JudgeQuestion, batch.inputs["question"], first_references)
                answers += generated
                if observe:
                    observe(first_references, generated)
        if self._judge and not judges_held_out and self.is_first_rank:
            questions = self._judge.questions
            answers = self._generate_answers(
                model, ([ChatMessage("user", q.text)] for q in questions)
            )
        if self._judge and questions:
            tallies.append(self._judge.tally(questions, answers))
        return metrics.sum_tallies(tallies)

    def metrics(self, tally: Tally) -> dict[str, float]:
        return scores.compute_metrics(tally)

    def predict(self, model: Any, rows: Rows, device: torch.device) -> pa.Table:
        return pa.table(
            {"prediction": self._generate_answers(model, self.prediction_conversations(rows))}
        )

    def reply(self, model: Any, messages: list[ChatMessage], show: Callable[[str], None]) -> str:
        """Return a conversation's next message, and pass its pieces to `show` as they come."""
        streamer = import_extra("transformers", "text").TextStreamer(
            self.tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        streamer.on_finalized_text = lambda text, stream_end=False: show(text)
        return self.generate(model, self.prompt_tokens([messages]), streamer)[0]

    def warnings(self) -> list[str]:
        return self._judge.warnings() if self._judge else []

    def generate(self, model: Any, prompts: Sequence[Tensor], streamer: Any = None) -> list[str]:
        """Return the greedy continuation of each prompt."""
        decoder_only, stops = not model.config.is_encoder_decoder, self.stop_tokens()
        pad_id = self.tokenizer.pad_token_id
        inputs = padded_inputs(prompts, pad_id, "left" if decoder_only else "right")
        prompt_length = inputs["input_ids"].shape[1] if decoder_only else 1
        room = self.pretrained.token_limit - prompt_length
        if room < self._max_new_tokens and len(prompts) > 1:  # a long prompt must not cut others
            return [self.generate(model, [prompt])[0] for prompt in prompts]
        with quiet_transformers(), _without_decoding_rules(model.generation_config):
            generated = model.generate(
                **{name: tensor.to(model.device) for name, tensor in inputs.items()},
                max_new_tokens=min(self._max_new_tokens, room),
                do_sample=False,
                num_beams=1,
                use_cache=True,
                eos_token_id=stops,
                pad_token_id=pad_id,
                streamer=streamer,
            )
        answers = (
            takewhile(lambda t: t not in stops, row)
            for row in generated[:, prompt_length:].tolist()
        )
        return [self.tokenizer.decode(list(a), skip_special_tokens=True).strip() for a in answers]

    def _generate_answers(
        self, model: Any, conversations: Iterable[list[ChatMessage]]
    ) -> list[str]:
        groups = chunks(conversations, PREDICT_ROWS)
        return [
            answer for group in groups for answer in self.generate(model, self.prompt_tokens(group))
        ]


@contextmanager
def _without_decoding_rules(config: Any) -> Iterator[None]:
    """Clear a model's generation settings for a while, apart from its opening tokens.

    A pretrained model brings rules such as a minimum length or a penalty for repeats, with which
    decoding is not greedy. `generate` takes every setting that it is not given from the model, so
    they have to be cleared there.
    """
    original = dict(vars(config))
    plain = type(config)(**{name: original.get(name) for name in _OPENING_TOKENS})
    config.__dict__ = vars(plain)
    try:
        yield
    finally:
        config.__dict__ = original
