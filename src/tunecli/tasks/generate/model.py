"""The task hooks of a causal language model."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig

from tunecli.config.schema import Config, DataSettings, MethodSettings, ModelSettings
from tunecli.data.dataset.splits import Splits
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import TokenSequence
from tunecli.data.row_kind import RowEncoder
from tunecli.data.tokenize.catalog import PictureCatalog
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.inference.inputs import Input
from tunecli.inference.options import EvalOptions, InferenceOptions
from tunecli.inference.trained import TrainedModel
from tunecli.methods.base import Method, Scores
from tunecli.models.added_tokens import frozen_rows
from tunecli.models.base import BaseModel, generating_class, is_encoder
from tunecli.models.config_files import save_generation_config
from tunecli.models.hub import read_json
from tunecli.models.processor import PictureProcessor, processor_fingerprint, save_size_limit
from tunecli.runs.record import ModelDescription, RunRecord
from tunecli.runs.targets import Target
from tunecli.scoring.feature_cache import FeatureCache
from tunecli.scoring.pictures import PictureInputs
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.base import SAMPLE_TEXTS, Completer, Evaluator, Rewards, TaskModel, Usage
from tunecli.tasks.generate.answering import answer_inputs
from tunecli.tasks.generate.chat import Chat
from tunecli.tasks.generate.completions import ChatCompleter
from tunecli.tasks.generate.evaluator import AnswerEvaluator, PromptEvaluator
from tunecli.tasks.generate.prompts import TrainedPrompts, describe_prompts, restore_prompts
from tunecli.tasks.generate.rewards import AnswerRewards
from tunecli.tasks.generate.rows import PROMPTS
from tunecli.tasks.registry import Task

_LOADING_CODE = """\
```python
from transformers import {auto_class}, AutoTokenizer, GenerationConfig

folder = "."  # this folder, or its id on the Hub
tokenizer = AutoTokenizer.from_pretrained(folder)
model = {auto_class}.from_pretrained(folder)
model.generation_config = GenerationConfig.from_pretrained(folder)  # the stop tokens as trained
```"""


def usage_of(auto_class: str, pipeline_tag: str) -> Usage:
    return Usage(pipeline_tag, '"Your prompt"', f"`{auto_class}`", _LOADING_CODE.format(auto_class=auto_class))


def chat_encoder(
    tokenizer: Any, config: Config, stop_ids: Sequence[int], today: date, pictures: PictureCatalog | None = None
) -> ChatEncoder:
    encoder = ChatEncoder(tokenizer, config.data, stop_ids, today, config.model.add_tokens, pictures)
    if variables := config.model.chat_template_kwargs:
        try:
            encoder.set_variables(variables)
        except UserError as error:
            place = config.where("model", "chat_template_kwargs")
            raise UserError(f"{place}: model.chat_template_kwargs: {error}") from None
    return encoder


@dataclass(frozen=True)
class CausalLM(TaskModel):
    generation: Any = None  # transformers' GenerationConfig
    trained_stop_ids: tuple[int, ...] = ()  # those that end the trained answers, which the base may not stop at
    pictures: tuple[PictureCatalog, FeatureCache] | None = None  # of the inputs, if they have any

    suitable_models = "a causal language model"
    export_format = "gguf"
    route = "/v1/chat/completions"
    peft_task_type = "CAUSAL_LM"
    default_method = MethodSettings()
    input_kind = PROMPTS
    gives_logits = True

    @classmethod
    def open(cls, settings: ModelSettings, config: Any, task: Task, own_task: Task, trained_in: Path | None) -> Self:
        if is_encoder(config):
            raise UserError(
                f"{settings.name} is an encoder, which sees the tokens that it would have to predict. Use `method: "
                "classify` or `method: embed`, or choose a causal language model."
            )
        base = super().open(settings, config, task, own_task, trained_in)
        if settings.max_image_size and not base.takes_pictures:
            raise UserError(f"model.max_image_size has no effect, since {settings.name} takes no pictures. Remove it.")
        has_template = settings.chat_template or settings.tokenizer or base.tokenizer.name_or_path != settings.name
        if base.takes_pictures and not has_template and (older := read_json(settings, "chat_template.json")):
            base.tokenizer.chat_template = older.get("chat_template")  # the processor's, which knows of pictures
        has_stops = trained_in is not None and (trained_in / "generation_config.json").exists()
        try:
            generation = GenerationConfig.from_pretrained(
                trained_in if has_stops else settings.name, revision=settings.revision
            )
        except OSError:
            generation = GenerationConfig.from_model_config(config)
        return replace(base, generation=generation)

    @property
    def auto_class(self) -> Any:
        return generating_class(self.config)

    @property
    def features(self) -> set[str]:
        return {"generation", "pictures"} if self.takes_pictures else {"generation"}

    @property
    def usage(self) -> Usage:
        return usage_of(self.auto_class.__name__, "image-text-to-text" if self.takes_pictures else "text-generation")

    @property
    def stop_ids(self) -> list[int]:
        return _ids(*self.trained_stop_ids, self.generation.eos_token_id, self.tokenizer.eos_token_id)

    def resolve_data(self, data: DataSettings) -> DataSettings:
        chat = bool(self.tokenizer.chat_template) if data.chat == "auto" else data.chat
        return super().resolve_data(data).model_copy(update={"chat": chat})

    def create_encoder(self, config: Config, today: date) -> ChatEncoder:
        pictures = None
        if self.takes_pictures:
            open_processor = partial(PictureProcessor, self.settings, self.config, self.tokenizer)
            token_id = getattr(self.config, "image_token_id", 0)
            pictures = PictureCatalog(open_processor, token_id, processor_fingerprint(self.settings))
        return chat_encoder(self.tokenizer, config, self.stop_ids, today, pictures)

    def for_inputs(self, encoder: RowEncoder, cache: FeatureCache | None = None) -> Self:
        if not (encoder.pictures and encoder.pictures.known):
            return self
        return replace(self, uses_pictures=True, pictures=(encoder.pictures, cache or FeatureCache()))

    def create_scorer(self, model: Any, dtype: torch.dtype) -> TokenScorer:
        return TokenScorer(model, dtype, self.pictures and PictureInputs(model, *self.pictures, dtype))

    def restore(self, target: Target) -> tuple[Self, RowEncoder]:
        """Restores the prompt format. Without a run's saved stop tokens, it adds the template's end of turn."""
        encoder = self.create_encoder(target.config, target.today)
        restore_prompts(target, encoder)
        end_of_turn = [] if target.record else encoder.end_of_turn_ids
        return replace(self, trained_stop_ids=tuple(set(end_of_turn) - set(self.stop_ids))), encoder

    def fit_data(
        self, config: Config, method: Method, splits: Splits, resumed: RunRecord | None, events: Events
    ) -> tuple[Self, Splits]:
        return replace(self, trained_stop_ids=tuple(splits.train.store.report.stop_ids)), splits

    def adapter_warnings(self, skeleton: Any) -> Iterator[str]:
        """Warns of frozen stop tokens that the base never produced, whose embeddings are often untrained."""
        own = _ids(self.generation.eos_token_id)
        if not (own and self.settings.tokenizer):  # another tokenizer's EOS says nothing about these weights
            own += _ids(self.tokenizer.eos_token_id)
        unfamiliar = [number for number in self.trained_stop_ids if number not in own]
        if frozen := frozen_rows(skeleton.get_output_embeddings(), unfamiliar):
            tokens = [self.tokenizer.decode([number]) for number in frozen]
            setting = json.dumps([*self.settings.add_tokens, *tokens], ensure_ascii=False)
            yield (
                f"Answers end in {' or '.join(tokens)}, which {self.settings.name} doesn't stop at and may never have "
                f"learnt, so the tuned model may not stop. Set `model.add_tokens: {setting}` to train its embeddings."
            )

    def describe(self, train: ExampleSet, encoder: ChatEncoder) -> dict[str, Any]:
        return describe_prompts(train, encoder, self.tokenizer) | {"pictures": self.uses_pictures}

    def open_rewards(self, config: Config, method: Method, encoder: Any, sets: Sequence[ExampleSet]) -> Rewards:
        return AnswerRewards(config, method, encoder, self.tokenizer, sets)

    def dummy_output(self, sequence: TokenSequence) -> Scores:
        logprobs = -torch.ones(sequence.trained_count)
        return Scores(logprobs, logprobs < 0, logprobs.sum(), divergence=-logprobs)

    def create_evaluator(
        self, trained: TrainedModel, examples: ExampleSet, options: EvalOptions, events: Events
    ) -> Evaluator:
        evaluator = AnswerEvaluator if examples.store.kind.has_targets else PromptEvaluator
        return evaluator(TrainedPrompts(trained), examples, options, events)

    def predict(
        self, trained: TrainedModel, inputs: Sequence[Input], options: InferenceOptions, events: Events
    ) -> dict[int, dict[str, Any]]:
        return answer_inputs(TrainedPrompts(trained), inputs, options, events)

    def start_chat(self, trained: TrainedModel, options: InferenceOptions, events: Events) -> Chat:
        return Chat(TrainedPrompts(trained), options, events)

    def start_serving(
        self, trained: TrainedModel, limit: int, share: float, scratch: Path, events: Events
    ) -> Completer:
        return ChatCompleter(TrainedPrompts(trained), limit, share, scratch, events)

    def sample_inputs(self, encoder: ChatEncoder, max_length: int) -> list[TokenSequence]:
        return [encoder.prompt(text).truncated(max_length) for text in SAMPLE_TEXTS]

    def complete_description(self, target: Target) -> ModelDescription:
        if not target.description.prompts:
            with suppress(UserError):  # a merge needs neither the run's plug-in nor a whole model's base
                known = TrainedPrompts(TrainedModel(target))
                return target.description.model_copy(update={"prompts": known.format, "labels": known.labels})
        return target.description

    def adjust_merged_config(self, config: Any, origin: ModelSettings) -> None:
        stored, stops = read_json(origin, "generation_config.json") or {}, self.stop_ids
        if not set(stops) <= set(_ids(config.get_text_config().eos_token_id, stored.get("eos_token_id"))):
            config.get_text_config().eos_token_id = stops[0] if len(stops) == 1 else stops

    def save_other_files(self, folder: Path, origins: Sequence[ModelSettings], read: Callable[[str], Tensor]) -> None:
        BaseModel.save_other_files(self, folder, origins, read)  # no task.json: this task is the default
        if self.settings.max_image_size:
            save_size_limit(self.settings.max_image_size, folder)
        generation, stops = copy.deepcopy(self.generation), self.stop_ids
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops
        if generation.pad_token_id is None:
            generation.pad_token_id = stops[0] if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        generation._from_model_config = False  # or transformers would rebuild it from the model's config
        save_generation_config(generation, origins or [self.settings], folder)


def _ids(*values: int | list[int] | None) -> list[int]:
    """Flattens the ways in which configs name tokens, without repeats."""
    listed = (number for value in values for number in (value if isinstance(value, list) else [value]))
    return [number for number in dict.fromkeys(listed) if number is not None]
