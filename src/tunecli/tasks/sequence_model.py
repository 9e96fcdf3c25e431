"""Base classes for the tasks that map a whole input to one tensor: classification and embedding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import transformers
from torch import Tensor

from tunecli.config.schema import Config, ModelSettings
from tunecli.data.dataset.splits import Splits
from tunecli.data.examples import Example, TokenSequence
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import BadRow, Prompt
from tunecli.data.tokenize.text_encoder import TextEncoder, TextFormat
from tunecli.data.tokenize.vocabulary import Passage
from tunecli.errors import UserError, suggest
from tunecli.events import Events, Progress
from tunecli.inference.inputs import Input
from tunecli.inference.options import InferenceOptions
from tunecli.inference.trained import TrainedModel
from tunecli.methods.base import Method
from tunecli.models.base import is_decoder
from tunecli.models.pooling import Pooling, write_pooling
from tunecli.runs.record import RunRecord
from tunecli.scoring.batcher import MicroBatcher
from tunecli.scoring.scorer import Scorer
from tunecli.scoring.sequence_scorer import TextScorer
from tunecli.tasks.base import SAMPLE_TEXTS, TaskModel
from tunecli.tasks.classify.rows import SingleTexts
from tunecli.tasks.registry import Task
from tunecli.terminal import plural

_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class SequenceModel(TaskModel):
    pooling: Pooling | None = None  # of a text model, as sentence-transformers' files have it

    export_format = "onnx"
    output_name: ClassVar[str] = "logits"  # in an exported graph

    def predict(
        self, trained: TrainedModel, inputs: Sequence[Input], options: InferenceOptions, events: Events
    ) -> dict[int, dict[str, Any]]:
        encoder, limit = trained.encoder, trained.config.data.max_length
        passages: dict[int, Passage] = {}
        for index, item in enumerate(inputs):
            try:
                passages |= {index: self.render_input(encoder, item.prompt, options)} if item.prompt else {}
            except BadRow as error:
                raise UserError(f"{item.place}: {error}.") from error
        sequences = dict(zip(passages, encoder.tokenize(list(passages.values())), strict=True))
        if not self.input_kind.has_pictures and (long := [key for key in sequences if len(sequences[key]) > limit]):
            first = inputs[long[0]].place
            events.warn(f"{plural(len(long), 'text')} had to be cut to {limit:,} tokens. The first is {first}.")
            sequences |= {index: encoder.shorten(passages[index], sequences[index], limit) for index in long}

        scorer, results = trained.load_scorer(limit, events, tuned=options.tuned), {}
        for index, (output,) in self.run_inputs(scorer, {index: (each,) for index, each in sequences.items()}, events):
            results[index] = self.format_output(output.cpu(), options)
            results[index] |= {"tokens": len(sequences[index])} if options.counts_tokens else {}
        return results

    @torch.no_grad()
    def run_inputs(
        self, scorer: Scorer, rows: Mapping[int, tuple[TokenSequence, ...]], events: Events
    ) -> Iterator[tuple[int, list[Tensor]]]:
        done = 0
        for batch in MicroBatcher(scorer, _TOKENS_AT_ONCE).forward(
            [Example(row, index) for index, row in rows.items()]
        ):
            yield from zip((example.index for example in batch.examples), batch.outputs, strict=True)
            events.emit(Progress("Predicting", done := done + len(batch.examples), len(rows)))

    def render_input(self, encoder: Any, prompt: Prompt, options: InferenceOptions) -> Passage:
        raise NotImplementedError

    def format_output(self, output: Tensor, options: InferenceOptions) -> dict[str, Any]:
        return {"output": output.tolist()}


@dataclass(frozen=True)
class TextModel(SequenceModel):
    """Reads texts, and gives its pooled vector unless a subclass puts a head on it."""

    suitable_models = "a text encoder or decoder, such as BERT or Llama"

    @classmethod
    def open(cls, settings: ModelSettings, config: Any, task: Task, own_task: Task, trained_in: Path | None) -> Self:
        base = super().open(settings, config, task, own_task, trained_in)
        # A decoder's head reads the last token that isn't padding, so the model and its tokenizer must agree on that.
        tokenizer, text_config = base.tokenizer, base.text_config
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        lacks_pad = getattr(text_config, "pad_token_id", None) is None
        if tokenizer.pad_token is not None and (is_decoder(config) or lacks_pad):
            text_config.pad_token_id = tokenizer.pad_token_id
        tokenizer.padding_side = "right"  # or a model with absolute positions would answer otherwise in a batch
        return base

    @property
    def auto_class(self) -> Any:
        return transformers.AutoModel

    @property
    def peft_task_type(self) -> str:
        return "FEATURE_EXTRACTION"

    @property
    def max_length(self) -> int | None:
        limits = super().max_length, self.tokenizer.model_max_length, self.pooling.max_length if self.pooling else None
        return min(filter(None, limits), default=None)

    def create_encoder(self, config: Config, today: date) -> TextEncoder:
        # It is saved, so other programs cut texts as training did.
        self.tokenizer.model_max_length = self.resolve_data(config.data).max_length
        return TextEncoder(self.tokenizer, self.pooling.text_format if self.pooling else TextFormat())

    def create_scorer(self, model: Any, dtype: torch.dtype) -> Scorer:
        return TextScorer(model, dtype, self, self.pooling)

    def fit_data(
        self, config: Config, method: Method, splits: Splits, resumed: RunRecord | None, events: Events
    ) -> tuple[Self, Splits]:
        length = self.resolve_data(config.data).max_length
        if config.adapter.start and "max_length" in config.data.model_fields_set and config.data.max_length > length:
            events.warn(f"data.max_length is {length:,}, the limit that was saved with adapter.from.")
        if self.pooling and self.pooling.has_template:
            events.warn(
                f"sentence-transformers puts texts for {config.model.name} in its chat template. They are trained "
                "bare, and the merged model reads them bare too."
            )
        return super().fit_data(config, method, splits, resumed, events)

    @property
    def input_kind(self) -> RowKind:
        return SingleTexts()

    def render_input(self, encoder: TextEncoder, prompt: Prompt, options: InferenceOptions) -> Passage:
        prompts, name = encoder.format.prompts, options.prompt_name
        if name and name not in prompts:
            raise UserError(f"--prompt-name: the model has no prompt '{name}'. {suggest(name, prompts)}")
        return encoder.passage(str(prompt.input), prompt.second, prompts[name] if name else None)

    def sample_inputs(self, encoder: TextEncoder, max_length: int) -> list[TokenSequence]:
        passages = list(map(encoder.passage, SAMPLE_TEXTS))
        return [encoder.shorten(*pair, max_length) for pair in zip(passages, encoder.tokenize(passages), strict=True)]

    def check_export(self, name: str) -> None:
        if self.pooling and not self.pooling.text_format.pools_prompt:
            raise UserError(
                f"{name} leaves its prompt out of the pooling, which a graph can't tell from the text. "
                "Use `tunecli merge-adapter` and sentence-transformers."
            )

    def save_other_files(self, folder: Path, origins: Sequence[ModelSettings], read: Callable[[str], Tensor]) -> None:
        super().save_other_files(folder, origins, read)
        if pooling := self.saved_pooling(read):
            write_pooling(pooling, self.text_config.hidden_size, self.tokenizer.model_max_length, folder)

    def saved_pooling(self, read: Callable[[str], Tensor]) -> Pooling | None:
        return self.pooling
