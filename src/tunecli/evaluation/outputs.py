"""What a model made of some rows, beside its loss: its answers, and figures for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tunecli.data.store import ExampleSet
from tunecli.evaluation.intervals import Tally, mean_of
from tunecli.evaluation.labels import confusions, macro_f1
from tunecli.methods import Task
from tunecli.models.objective import Measurement

_RECALL_AT = (1, 5, 10)
_SCORES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Marks:
    answers: dict[int, Any] = field(default_factory=dict)  # by the row's index
    tallies: list[Tally] = field(default_factory=list)
    confusions: list[dict[str, Any]] | None = None


class OutputJudge:
    """For the logits of a classifier, or the vectors of an embedding model."""

    def __init__(self, task: Task, examples: ExampleSet) -> None:
        self._task, self._examples = task, examples

    @property
    def deciding_metric(self) -> str:
        return "accuracy" if self._task.has_labels else "mean_squared_error" if self._task.regression else "mrr"

    def texts(self, index: int) -> dict[str, Any]:
        """The row's input and its expected answer."""
        example = self._examples[index]
        if not self._task.has_head:
            return {"input": example.texts[0], "expected": example.texts[1]}
        expected = self._examples.store.label(self._examples.rows[index])
        if self._task.has_labels and example.label is not None:
            expected = self._task.labels[int(example.label)]
        return {"input": "\n".join(example.texts), "expected": expected}

    def mark(self, measurements: Sequence[Measurement]) -> Marks:
        if self._task.regression:
            return Marks({each.index: each.outputs[0].item() for each in measurements})
        if not self._task.has_head:
            return self._search(measurements)
        answers = [self._task.labels[int(each.outputs[0][0])] for each in measurements]
        expected = [self.texts(each.index)["expected"] for each in measurements]
        labels = sorted({*self._task.labels, *expected})
        return Marks(
            dict(enumerate(answers)), [macro_f1(expected, answers, labels)], confusions(expected, answers, labels)
        )

    def _search(self, measurements: Sequence[Measurement]) -> Marks:
        """Each anchor searches all the distinct positives and negatives, other than its own text."""
        examples = [self._examples[each.index] for each in measurements]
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
        return Marks(answers, [*recalls, mean_of("mrr", (1 / ranks).tolist())])
