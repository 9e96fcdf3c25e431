"""Evaluates a classifier whose rows have any number of labels."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch

from tunecli.data.dataset.store import ExampleSet
from tunecli.errors import UserError
from tunecli.evaluation.labels import confusions, multi_label_metrics
from tunecli.events import Events
from tunecli.inference.trained import TrainedModel
from tunecli.runs.rows import own_splits
from tunecli.scoring.measurements import Measurement
from tunecli.tasks.base import Evaluator, Predictions
from tunecli.tasks.classify.thresholds import choose_thresholds, reaches_threshold
from tunecli.tasks.registry import Task


class MultiLabelEvaluator(Evaluator):
    """Gives labels by the task's thresholds or, with `chooses_thresholds`, by those that suit these rows."""

    def __init__(self, task: Task, examples: ExampleSet, *, chooses_thresholds: bool = False) -> None:
        super().__init__(task, examples)
        self._chooses_thresholds = chooses_thresholds

    def texts(self, index: int) -> dict[str, Any]:
        return super().texts(index) | {"expected": self._expected(index)}

    def deciding_metric(self, names: Sequence[str]) -> str:
        return "micro_f1"

    def choose_thresholds(self, measurements: Sequence[Measurement]) -> tuple[float, ...]:
        logits = torch.stack([each.outputs[0] for each in measurements]).numpy()
        applies = np.zeros(logits.shape, bool)
        for row, each in zip(applies, measurements, strict=True):
            row[list(self.examples[each.index].labels or ())] = True
        return choose_thresholds(logits, applies)

    def evaluate_outputs(self, measurements: Sequence[Measurement]) -> Predictions:
        thresholds = self.choose_thresholds(measurements) if self._chooses_thresholds else self.task.thresholds
        given = reaches_threshold(torch.stack([each.outputs[0] for each in measurements]), thresholds)
        answers = [list(compress(self.task.labels, row.tolist())) for row in given]
        expected = [self._expected(each.index) for each in measurements]
        labels = sorted(set(self.task.labels).union(*expected))
        swaps = [
            (missed, extra)
            for wanted, answer in zip(expected, answers, strict=True)
            for missed in wanted
            if missed not in answer
            for extra in answer
            if extra not in wanted
        ]
        confused = confusions([missed for missed, _ in swaps], [extra for _, extra in swaps], labels)
        return Predictions(dict(enumerate(answers)), multi_label_metrics(expected, answers, labels), confused)

    def _expected(self, index: int) -> list[str]:
        """Returns a row's labels in the model's spelling and order, and then those that the model lacks."""
        store, classes = self.examples.store, self.examples.classes or ()
        numbers = store.label_numbers(store.rows["label"][self.examples.rows[index]])
        known = sorted({found for number in numbers if (found := classes[number]) is not None})
        unknown = [store.report.labels[number] for number in numbers if classes[number] is None]
        return [*(self.task.labels[number] for number in known), *unknown]


def label_priors(train: ExampleSet, size: int) -> tuple[float, ...]:
    """Returns the share of the rows that has each of `size` classes. Smoothing keeps it from 0 and 1."""
    classes, counts = dict(zip(train.store.report.labels, train.classes or (), strict=True)), np.zeros(size)
    for label, rows in train.label_counts().items():
        counts[classes[label]] += rows
    shares = (counts.clip(max=len(train)) + 1) / (len(train) + 2)  # a row may have two spellings of one class
    return tuple(float(f"{share:.9g}") for share in shares)


def count_held_out(trained: TrainedModel, examples: ExampleSet) -> int:
    """Counts the run's held-out rows among these, as far as that can be told."""
    record = trained.target.record
    if not (record and record.status == "finished" and record.data_fingerprints["eval"]):
        return 0  # so no thresholds were chosen
    if examples.fingerprint() == record.data_fingerprints["eval"]:
        return len(examples)
    try:
        held_out = own_splits(trained.target, trained.encoder, Events()).held_out
    except UserError:
        return 0
    return int(np.isin(examples.column("content"), held_out.column("content")).sum()) if held_out else 0
