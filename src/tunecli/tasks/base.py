"""What a task provides. The rest of the package calls these hooks, and never asks which task it has."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from tunecli.config.schema import Config, DataSettings, MethodSettings, ModelSettings
from tunecli.data.dataset.splits import Splits
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import Example, SampledSequence, TokenSequence
from tunecli.data.row_kind import RowEncoder, RowKind
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.methods.base import Method
from tunecli.models.base import BaseModel, open_tokenizer
from tunecli.runs.record import ModelDescription, RunRecord
from tunecli.scoring.feature_cache import FeatureCache
from tunecli.scoring.measurements import Measurement
from tunecli.scoring.scorer import Output, Scorer
from tunecli.tasks.registry import Task, write_task

if TYPE_CHECKING:
    from tunecli.data.rows import Prompt
    from tunecli.data.tokenize.responses import ToolCall
    from tunecli.evaluation.asked_metrics import Answered
    from tunecli.evaluation.intervals import MetricStats
    from tunecli.inference.engine import Engine
    from tunecli.inference.inputs import Input
    from tunecli.inference.options import EvalOptions, InferenceOptions
    from tunecli.inference.request import Request
    from tunecli.inference.trained import TrainedModel
    from tunecli.runs.targets import Target

SAMPLE_TEXTS = (
    "What is the capital of France?",
    "My card hasn't arrived yet. When should I expect it?",
    "Write a Python function that adds two numbers.",
)


@dataclass(frozen=True)
class Usage:
    """Holds what the model card says about using the result."""

    pipeline_tag: str  # the Hub's name for the task
    example: str  # an argument for `predict`
    loader: str  # what loads a merged model
    code: str | None = None
    advice: str | None = None  # where the usual way to load it would go wrong without failing


@dataclass(frozen=True)
class Predictions:
    """Holds a model's answers for some rows, and the task's metrics of them."""

    answers: dict[int, Any] = field(default_factory=dict)  # by the row's index
    stats: list[MetricStats] = field(default_factory=list)
    confusions: list[dict[str, Any]] | None = None
    rewards: list[float | None] = field(default_factory=list)
    generated: Answered | None = None  # by prompt


class Evaluator:
    """Says what some rows ask and expect, and computes the task's metrics on them."""

    max_new_tokens = 0  # of generated answers

    def __init__(self, task: Task, examples: ExampleSet) -> None:
        self.task, self.examples = task, examples

    def texts(self, index: int) -> dict[str, Any]:
        """Returns a row's `input` and `expected` answer."""
        examples = self.examples
        return {"input": "\n".join(examples[index].texts), "expected": examples.store.label(examples.rows[index])}

    def deciding_metric(self, names: Sequence[str]) -> str:
        return "loss"

    def evaluate_outputs(self, measurements: Sequence[Measurement]) -> Predictions:
        """Computes the metrics of the scorer's outputs. Training's evaluations do only this."""
        return Predictions()

    def evaluate(self, scorer: Any, measurements: Sequence[Measurement], who: str) -> Predictions:
        return self.evaluate_outputs(measurements)

    def prompt_keys(self) -> Sequence[Hashable]:
        """Returns, for each row, what it has in common with the other rows that ask the same."""
        return self.examples.column("prompt").tolist()

    def trial_predictions(self, measurements: Sequence[Measurement]) -> Predictions:
        """Returns what `evaluate` would for made-up outputs, which tells the metrics before any weights are loaded."""
        return self.evaluate_outputs(measurements)

    def answer_later(self, indices: Iterable[int], load: Callable[[], Any], who: str) -> Predictions | None:
        """Answers some rows for a report, if `evaluate` gave no answers."""
        return None


@dataclass(frozen=True)
class Rewarded:
    totals: list[float | None]  # for each answer; None where no reward applies
    each: dict[str, list[float | None]]  # by the name of each reward's metric
    metrics: dict[str, float]
    samples: list[dict[str, Any]]  # the answers to one of the prompts, to be shown


class Rewards:
    """Scores sampled answers by a method's rewards."""

    models: Sequence[TrainedModel] = ()
    names: Sequence[str] = ()  # of their metrics

    def score(
        self, examples: Sequence[Example], answers: Sequence[SampledSequence], trainer_state: Mapping[str, float]
    ) -> Rewarded:
        """Takes an example for each answer. Raises RewardError."""
        raise NotImplementedError

    def try_out(self, examples: ExampleSet, steps: int, events: Events) -> list[dict[str, Any]]:
        """Tries the functions on some rows' own answers, for `check`."""
        raise NotImplementedError


class TooLong(UserError):
    """A prompt that leaves no room for an answer."""


@dataclass(frozen=True)
class Reply:
    """Holds all of an answer that can be shown so far."""

    reasoning: str
    content: str
    calls: list[ToolCall]
    stopped: bool | None  # None while it goes on, and False if it ended at a limit
    tokens: int


class Completer:
    """Turns a server's prompts into requests for its engine."""

    engine: Engine

    def restart(self) -> None:
        """Replaces the engine, after one of its steps has failed."""
        raise NotImplementedError

    def requests(
        self,
        prompt: Prompt | str | Sequence[int],
        options: InferenceOptions,
        on_reply: Callable[[int, Reply], None],
        *,
        first: int,
        streams: bool,
    ) -> list[Request]:
        """Returns a request for each sample, of a conversation or of a bare text, numbered from `first`."""
        raise NotImplementedError


@dataclass(frozen=True)
class TaskModel(BaseModel):
    """A base model that was opened for a task. A task's folder has a subclass, which its `TaskSpec` names."""

    export_format: ClassVar[str | None] = None
    route: ClassVar[str] = "/v1/classify"  # where a server answers for it

    # Opening

    @classmethod
    def open(cls, settings: ModelSettings, config: Any, task: Task, own_task: Task, trained_in: Path | None) -> Self:
        """Opens all but the weights. `trained_in` is a run or adapter folder, whose files override the base's."""
        tokenizer, added_ids = open_tokenizer(settings, config, trained_in)
        return cls(settings, config, tokenizer, task, own_task, added_ids)

    def resolve_data(self, data: DataSettings) -> DataSettings:
        """Returns the data settings with those that depend on the model filled in."""
        return data.model_copy(update={"max_length": min(data.max_length, self.max_length or data.max_length)})

    def create_encoder(self, config: Config, today: date) -> RowEncoder:
        raise NotImplementedError

    def for_inputs(self, encoder: RowEncoder, cache: FeatureCache | None = None) -> Self:
        """Returns the model with what it needs for all that the encoder has read, such as a vision tower."""
        return self

    def create_scorer(self, model: Any, dtype: torch.dtype) -> Scorer:
        raise NotImplementedError

    def restore(self, target: Target) -> tuple[Self, RowEncoder]:
        """Returns the model and its encoder as the target was trained with them."""
        return self, self.create_encoder(target.config, target.today)

    # Training

    def resolve_method(self, method: Method, data: DataSettings, resumed: Mapping[str, Any] | None = None) -> Method:
        """Returns the method with the options that depend on the data filled in. `resumed` are a resumed run's."""
        return method

    def suggest_epochs(self, train: ExampleSet) -> int:
        return 3 if len(train) < 1_000 else 2 if len(train) < 5_000 else 1

    def check_examples(self, examples: ExampleSet, events: Events) -> None:
        """Tells `init` what training would say of these rows."""

    def fit_data(
        self, config: Config, method: Method, splits: Splits, resumed: RunRecord | None, events: Events
    ) -> tuple[Self, Splits]:
        """Takes from the data what the model depends on, such as its labels, and warns of a poor fit."""
        return self, splits

    def adapter_warnings(self, skeleton: Any) -> Iterator[str]:
        return iter(())

    def learning_rates(self, config: Config, method: Method) -> dict[str, Any]:
        """Returns the config's rates, by key, with `auto` resolved."""
        default = method.full_learning_rate if config.adapter.type == "full" else method.adapter_learning_rate
        return {"train.learning_rate": default if config.train.learning_rate == "auto" else config.train.learning_rate}

    def calibrate(self, held_out: ExampleSet, measure: Callable[[], Sequence[Measurement]], events: Events) -> Self:
        """Takes from the held-out rows what is chosen after training. `measure` scores them with the final weights."""
        return self

    def describe(self, train: ExampleSet, encoder: Any) -> dict[str, Any]:
        """Returns the task's own fields of a `ModelDescription`."""
        return {"labels": list(self.task.labels) or None}

    @property
    def stop_ids(self) -> list[int]:
        return []

    def open_rewards(self, config: Config, method: Method, encoder: Any, sets: Sequence[ExampleSet]) -> Rewards:
        """Finds the method's rewards, and checks that these rows have what they need. It loads no weights."""
        raise UserError(f"Rewards are for a model that generates text, and this one is for {self.task.name}.")

    # Evaluating and predicting

    @property
    def features(self) -> set[str]:
        """Lists what it takes of these options: `generation`, `pictures`, `prompt_name`, `top_labels`."""
        return set()

    @property
    def default_method(self) -> MethodSettings:
        """Names the method that measures a model which has no run."""
        return MethodSettings(name=self.task.name)

    def dummy_output(self, sequence: TokenSequence) -> Output:
        """Returns a placeholder with the shape of the scorer's output."""
        raise NotImplementedError

    def output_evaluator(self, examples: ExampleSet) -> Evaluator:
        return Evaluator(self.task, examples)

    def create_evaluator(
        self, trained: TrainedModel, examples: ExampleSet, options: EvalOptions, events: Events
    ) -> Evaluator:
        """Returns the evaluator for `eval`, whose rows may be new to the model."""
        return self.output_evaluator(examples)

    @property
    def input_kind(self) -> RowKind:
        """Gives the kind of row that `predict` reads."""
        raise NotImplementedError

    def predict(
        self, trained: TrainedModel, inputs: Sequence[Input], options: InferenceOptions, events: Events
    ) -> dict[int, dict[str, Any]]:
        """Returns the result of each input that has a prompt, by its index."""
        raise NotImplementedError

    def start_chat(self, trained: TrainedModel, options: InferenceOptions, events: Events) -> Any:
        raise NotImplementedError

    def start_serving(
        self, trained: TrainedModel, limit: int, share: float, scratch: Path, events: Events
    ) -> Completer:
        """Loads a model that generates, for rows of up to `limit` tokens and with a `share` of the cache's memory."""
        raise NotImplementedError

    # Exporting

    @property
    def usage(self) -> Usage:
        raise NotImplementedError

    @property
    def gives_logits(self) -> bool:
        """Tells whether its outputs are compared as probabilities."""
        return False

    def sample_inputs(self, encoder: Any, max_length: int) -> list[TokenSequence]:
        """Returns a few fixed inputs, on which a written model is checked."""
        raise NotImplementedError

    def complete_description(self, target: Target) -> ModelDescription:
        """Adds what a run of the first release didn't record, since a merged folder has no rows to tell it from."""
        return target.description

    def adjust_merged_config(self, config: Any, origin: ModelSettings) -> None:
        pass

    def check_export(self, name: str) -> None:
        """Refuses a model that its `export_format` would get wrong."""

    def save_other_files(self, folder: Path, origins: Sequence[ModelSettings], read: Callable[[str], Tensor]) -> None:
        super().save_other_files(folder, origins, read)
        write_task(self.task, folder)
