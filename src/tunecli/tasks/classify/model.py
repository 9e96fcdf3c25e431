"""A text classifier: transformers' own, or a head on a sentence-embedding model's pooling."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from tunecli.config.schema import Config, ModelSettings
from tunecli.data.dataset.splits import Splits
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import BadRow, Prompt
from tunecli.data.tokenize.text_encoder import TextEncoder
from tunecli.data.tokenize.vocabulary import Passage
from tunecli.events import Events
from tunecli.inference.options import InferenceOptions
from tunecli.methods.base import Method
from tunecli.models.base import is_decoder
from tunecli.models.pooling import Dense, Pooling, read_pooling
from tunecli.models.structure import is_wrapper
from tunecli.runs.record import RunRecord
from tunecli.scoring.scorer import Scorer
from tunecli.scoring.sequence_scorer import TextScorer
from tunecli.tasks.base import Usage
from tunecli.tasks.classify.classifier import POOLED_HEAD, Classifier
from tunecli.tasks.classify.rows import SingleTexts, Texts
from tunecli.tasks.registry import Task
from tunecli.tasks.sequence_model import TextModel

_POOLED_ADVICE = (
    "Load this classifier with `SentenceTransformer(FOLDER)`, whose `encode` gives the logits. Its head is on the "
    "base's own pooling, so `AutoModelForSequenceClassification` would give it a random one; for a classifier "
    "that loads there, train with `method.keep_pooling: false`."
)


@dataclass(frozen=True)
class TextClassifier(TextModel, Classifier):
    separate_modules = (POOLED_HEAD,)

    @classmethod
    def open(cls, settings: ModelSettings, config: Any, task: Task, own_task: Task, trained_in: Path | None) -> Self:
        pooling = read_pooling(settings) if task.pooled else None
        base = super().open(settings, config, replace(task, pooled=pooling is not None), own_task, trained_in)
        return replace(base, pooling=pooling).with_labels(task.labels)

    @property
    def auto_class(self) -> Any:
        return super().auto_class if self.pooling else transformers.AutoModelForSequenceClassification

    @property
    def peft_task_type(self) -> str:
        return super().peft_task_type if self.pooling else "SEQ_CLS"

    @property
    def load_options(self) -> dict[str, Any]:
        pad = {"pad_token_id": self.text_config.pad_token_id}
        return super().load_options | ({"text_config": pad} if is_wrapper(self.config) else pad)

    def create_scorer(self, model: Any, dtype: torch.dtype) -> Scorer:
        # Unnormalised, since vectors of length 1 would keep the logits small.
        pooling = replace(self.pooling, dense=(), normalises=False) if self.pooling else None
        scorer = _PooledHeadScorer(model, dtype, self, pooling)
        scorer.keeps_only_class = self.has_one_label
        return scorer

    def fit_data(
        self, config: Config, method: Method, splits: Splits, resumed: RunRecord | None, events: Events
    ) -> tuple[Self, Splits]:
        base, splits = super().fit_data(config, method, splits, resumed, events)
        return replace(base, task=replace(base.task, paired=splits.train.store.report.has_text_pairs)), splits

    def learning_rates(self, config: Config, method: Method) -> dict[str, Any]:
        """Raises an encoder's rates for several labels, since each is learnt from the few rows that have it."""
        rates, train = super().learning_rates(config, method), config.train
        if not self.task.multi_label or is_decoder(self.config) or config.adapter.type in ("head", "full"):
            return rates
        if train.learning_rate == "auto":
            rates["train.learning_rate"] *= 2
        if train.head_learning_rate == "auto":
            rates["train.head_learning_rate"] = rates["train.learning_rate"] * (20 if self.task.pooled else 10)
        return rates

    @property
    def input_kind(self) -> RowKind:
        return SingleTexts() if self.task.paired is False else Texts()

    def render_input(self, encoder: TextEncoder, prompt: Prompt, options: InferenceOptions) -> Passage:
        if self.task.paired and prompt.second is None:
            raise BadRow("it is one text, and the model was trained on pairs; give --data a file with both columns")
        return super().render_input(encoder, prompt, options)

    @property
    def usage(self) -> Usage:
        usage = Usage("text-classification", '"Your text"', "`AutoModelForSequenceClassification`")
        pooled = replace(usage, loader="sentence-transformers", advice=_POOLED_ADVICE)
        return self.with_advice(pooled if self.pooling else usage)

    def saved_pooling(self, read: Callable[[str], Tensor]) -> Pooling | None:
        if not self.pooling:
            return None
        head = Dense(read(f"{POOLED_HEAD}.weight"), read(f"{POOLED_HEAD}.bias"))
        return replace(self.pooling, dense=(head,), normalises=False)


class _PooledHeadScorer(TextScorer):
    def pool(self, hidden: Tensor, pooled: Tensor) -> Tensor:
        return getattr(self.transformer, POOLED_HEAD)(super().pool(hidden, pooled))
