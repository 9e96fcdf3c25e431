"""The task hooks of a reward model, which is transformers' classifier with one output, on rendered chats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Self, cast

from tunecli.config.schema import Config, DataSettings, MethodSettings, ModelSettings
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import InputSequence, TokenSequence
from tunecli.data.rows import BadRow, Document
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.inference.inputs import Input
from tunecli.inference.options import EvalOptions, InferenceOptions
from tunecli.inference.trained import TrainedModel
from tunecli.models.base import is_decoder
from tunecli.tasks.base import SAMPLE_TEXTS, Evaluator, Usage
from tunecli.tasks.classify.model import TextClassifier
from tunecli.tasks.generate.model import chat_encoder
from tunecli.tasks.generate.questions import PromptMarkup
from tunecli.tasks.registry import Task
from tunecli.tasks.reward import ScoredRows
from tunecli.terminal import plural


@dataclass(frozen=True)
class RewardModel(TextClassifier):
    suitable_models = "a causal language model"
    input_kind = ScoredRows()
    default_method = MethodSettings(name="reward")

    @classmethod
    def open(cls, settings: ModelSettings, config: Any, task: Task, own_task: Task, trained_in: Path | None) -> Self:
        if not is_decoder(config):
            raise UserError(
                f"{settings.name} can't be a reward model, which reads a chat. Choose {cls.suitable_models}."
            )
        own_pad = getattr(config.get_text_config(), "pad_token_id", None)
        base = super().open(settings, config, task, own_task, trained_in)
        # The head reads the last token that isn't padding. That must be the same one where the base is loaded as it is:
        # with its config's pad, or without any, and then the pad must be a token that no chat ends in.
        tokenizer = base.tokenizer
        if not (isinstance(own_pad, int) and 0 <= own_pad < len(tokenizer)):
            ends = {tokenizer.eos_token_id, None}
            spare = tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id
            own_pad = next((number for number in spare if number not in ends), None)
        if own_pad is not None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(own_pad)
        base.text_config.pad_token_id = own_pad
        return base

    @property
    def own_labels(self) -> tuple[str, ...] | None:
        return () if self.own_task.regression and not self.own_task.pooled else None

    def resolve_data(self, data: DataSettings) -> DataSettings:
        chat = bool(self.tokenizer.chat_template) if data.chat == "auto" else data.chat
        return super().resolve_data(data).model_copy(update={"chat": chat})

    def create_encoder(self, config: Config, today: date) -> Any:
        return chat_encoder(self.tokenizer, config, [self.tokenizer.eos_token_id], today)

    def describe(self, train: ExampleSet, encoder: ChatEncoder) -> dict[str, Any]:
        return {"system": encoder.system, "chat": encoder.wraps_prompts}

    def output_evaluator(self, examples: ExampleSet) -> Evaluator:
        return Evaluator(self.task, examples)

    def create_evaluator(
        self, trained: TrainedModel, examples: ExampleSet, options: EvalOptions, events: Events
    ) -> Evaluator:
        return _PairEvaluator(self.task, examples, cast(ChatEncoder, trained.encoder))

    def predict(
        self, trained: TrainedModel, inputs: Sequence[Input], options: InferenceOptions, events: Events
    ) -> dict[int, dict[str, Any]]:
        encoder = cast(ChatEncoder, trained.encoder).with_system(trained.target.description.system)
        rows: dict[int, list[TokenSequence]] = {}
        for index, item in enumerate(inputs):
            try:
                if item.prompt:
                    samples = item.prompt.samples or [Document(str(item.prompt.input))]
                    rows[index] = encoder.tokenize(self.input_kind.render(encoder, samples, set()))
            except BadRow as error:
                raise UserError(f"{item.place}: {error}.") from error
        limit = self.max_length or trained.config.data.max_length  # not the trained one: an answer's end counts
        if long := [index for index, row in rows.items() if max(map(len, row)) > limit]:
            events.warn(
                f"{plural(len(long), 'row')} had to be cut to {limit:,} tokens. The first is {inputs[long[0]].place}."
            )
        sequences = {index: tuple(_whole(each, limit) for each in row) for index, row in rows.items()}
        outputs = self.run_inputs(trained.load_scorer(limit, events, tuned=options.tuned), sequences, events)
        scores = {index: [score.item() for score in own] for index, own in outputs}
        names = ["output", "rejected_output"][: max(map(len, scores.values()))]
        results: dict[int, dict[str, Any]] = {}
        for index, own in scores.items():
            results[index] = dict(zip(names, [*own, None], strict=False))
            results[index] |= {"tokens": sum(map(len, sequences[index]))} if options.counts_tokens else {}
        return results

    def sample_inputs(self, encoder: Any, max_length: int) -> list[TokenSequence]:
        return [_whole(encoder.prompt(text), max_length) for text in SAMPLE_TEXTS]

    @property
    def usage(self) -> Usage:
        return replace(super().usage, example="--data answers.jsonl")


def _whole(sequence: TokenSequence, limit: int) -> InputSequence:
    return InputSequence(sequence.ids[:limit], sequence.trained[:limit])


class _PairEvaluator(Evaluator):
    def __init__(self, task: Task, examples: ExampleSet, encoder: ChatEncoder) -> None:
        super().__init__(task, examples)
        self._decode, self._markup = encoder.vocabulary.decode, PromptMarkup.of(examples, encoder)

    def texts(self, index: int) -> dict[str, Any]:
        chosen = self.examples[index].sequences[0]
        prompt = self._decode(chosen.ids[: chosen.trained.argmax()])
        return {"input": self._markup.split(prompt)[1], "expected": self._decode(chosen.ids[chosen.trained][:-1])}

    def deciding_metric(self, names: Sequence[str]) -> str:
        return "preference_accuracy"
