"""An embedding model, and its retrieval metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tunecli.config.schema import Config, ModelSettings
from tunecli.data.dataset.splits import Splits
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import TokenSequence
from tunecli.errors import UserError
from tunecli.evaluation.intervals import mean_of
from tunecli.events import Events
from tunecli.methods.base import Method
from tunecli.models.base import is_decoder
from tunecli.models.pooling import Pooling, read_pooling
from tunecli.runs.record import RunRecord
from tunecli.scoring.measurements import Measurement
from tunecli.tasks.base import Evaluator, Predictions, Usage
from tunecli.tasks.registry import Task
from tunecli.tasks.sequence_model import TextModel

_RECALL_AT = (1, 5, 10)
_SCORES_AT_ONCE = 2**24


@dataclass(frozen=True)
class EmbeddingModel(TextModel):
    output_name = "sentence_embedding"
    route = "/v1/embeddings"
    features = {"prompt_name"}
    usage = Usage("sentence-similarity", '"Your text"', "sentence-transformers")

    @classmethod
    def open(cls, settings: ModelSettings, config: Any, task: Task, own_task: Task, trained_in: Path | None) -> Self:
        pooling = read_pooling(settings) or Pooling(("lasttoken" if is_decoder(config) else "mean",), normalises=True)
        return replace(super().open(settings, config, task, own_task, trained_in), pooling=pooling)

    def fit_data(
        self, config: Config, method: Method, splits: Splits, resumed: RunRecord | None, events: Events
    ) -> tuple[Self, Splits]:
        if config.train.batch_size == 1 and splits.train.column("sequences").max() < 3:
            raise UserError(
                "With train.batch_size 1 and no negatives, an anchor has no wrong choice. Set it to 32 or more."
            )
        return super().fit_data(config, method, splits, resumed, events)

    def dummy_output(self, sequence: TokenSequence) -> Tensor:
        return torch.ones(self.text_config.hidden_size)

    def output_evaluator(self, examples: ExampleSet) -> Evaluator:
        return RetrievalEvaluator(self.task, examples)


class RetrievalEvaluator(Evaluator):
    def texts(self, index: int) -> dict[str, Any]:
        return dict(zip(("input", "expected"), self.examples[index].texts, strict=False))

    def deciding_metric(self, names: Sequence[str]) -> str:
        return "mrr"

    def evaluate_outputs(self, measurements: Sequence[Measurement]) -> Predictions:
        """Ranks all the distinct positives and negatives for each anchor, leaving out its own text."""
        examples = [self.examples[each.index] for each in measurements]
        documents = {
            text: vector
            for example, measurement in zip(examples, measurements, strict=True)
            for text, vector in zip(example.texts[1:], measurement.outputs[1:], strict=True)
        }
        texts, numbers = list(documents), {text: number for number, text in enumerate(documents)}
        relevant: dict[Any, set[int]] = {}
        for example in examples:
            for key in {example.texts[0], example.label} - {None}:
                relevant.setdefault(key, set()).add(numbers[example.texts[1]])
        corpus = torch.nn.functional.normalize(torch.stack(list(documents.values())))
        anchors = torch.stack([each.outputs[0] for each in measurements])
        blocks = anchors.split(max(1, _SCORES_AT_ONCE // len(texts)))
        ranks, answers = np.empty(len(examples)), {}
        for example, scores in zip(examples, (row for block in blocks for row in block @ corpus.T), strict=True):
            anchor, positive = example.texts[:2]
            if anchor in numbers and anchor != positive:
                scores[numbers[anchor]] = -torch.inf
            wanted = list(relevant[anchor] | relevant.get(example.label, set()))
            answers[example.index], best = texts[int(scores.argmax())], scores[wanted].max()
            scores[wanted] = -torch.inf
            ranks[example.index] = 1 + int((~(scores < best)).sum())  # a tie counts against it
        recalls = [mean_of(f"recall_at_{count}", (ranks <= count).tolist()) for count in _RECALL_AT]
        return Predictions(answers, [*recalls, mean_of("mrr", (1 / ranks).tolist())])
