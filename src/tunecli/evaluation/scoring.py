"""A method's figures over a whole set."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tunecli.data.examples import TokenSequence
from tunecli.data.store import ExampleSet
from tunecli.evaluation.outputs import OutputJudge
from tunecli.events import Events, Progress
from tunecli.methods import CoupledMethod, Method, Scores
from tunecli.models.base import BaseModel
from tunecli.models.objective import Measurement, Objective, means
from tunecli.models.references import References
from tunecli.models.scorer import Scorer
from tunecli.models.task_scorers import TaskScorer

_EXAMPLES_AT_ONCE = 64


def measure_set(
    objective: Objective, examples: ExampleSet, references: References, events: Events, task: str = "Evaluating"
) -> list[Measurement]:
    """One measurement for each example, in the set's order."""
    measurements: list[Measurement] = []
    at_once, order = _EXAMPLES_AT_ONCE * objective.processes.size, np.arange(len(examples))
    if isinstance(objective.method, CoupledMethod):  # in mixed company of a step's size, as in training
        at_once, order = objective.step_size, np.random.default_rng(0).permutation(order)
    for start in range(0, len(examples), at_once):
        events.emit(Progress(task, start, len(examples)))
        indices = order[start : start + at_once]
        measurements += objective.evaluate([examples[index] for index in indices], references)
    events.emit(Progress(task, len(examples), len(examples)))
    return sorted(measurements, key=lambda measurement: measurement.index)


def summarise(method: Method, measurements: Sequence[Measurement]) -> dict[str, float]:
    figures = means(measurements)
    return {"loss": figures["loss"], **method.derive(figures), **figures}


def output_figures(scorer: Scorer, examples: ExampleSet, measurements: Sequence[Measurement]) -> dict[str, float]:
    """Those that take the whole set's logits or vectors, such as macro F1 and MRR."""
    if not isinstance(scorer, TaskScorer):
        return {}
    tallies = OutputJudge(scorer.base.task, examples).mark(measurements).tallies
    return {name: value.item() for each in tallies for name, value in each.figures(each.totals).items()}


def metric_names(method: Method, base: BaseModel, examples: ExampleSet) -> list[str]:
    """What an evaluation in training reports, found by measuring made-up scores, so without any weights."""
    task, examples = base.task, examples.subset(np.arange(min(len(examples), _EXAMPLES_AT_ONCE)))

    def made_up(sequence: TokenSequence) -> Scores | Tensor:
        if task.generates:
            logprobs = -torch.ones(sequence.trained_count)
            return Scores(logprobs, logprobs < 0, logprobs.sum())
        return torch.ones(len(task.labels) or 1 if task.has_head else base.text_config.hidden_size)

    measurements = []
    for example in map(method.prepare, map(examples.__getitem__, range(len(examples)))):
        scores = list(map(made_up, example.sequences))
        parts = {name: mean.parts for name, mean in method.measure(example, scores).items()}
        amounts = {(name, count): float(amount) for name in parts for count, amount in parts[name].items()}
        outputs = tuple(score for score in scores if isinstance(score, Tensor))
        measurements.append(Measurement(example.index, method.counts(example), amounts, outputs))
    tallies = [] if task.generates else OutputJudge(task, examples).mark(measurements).tallies
    return [*summarise(method, measurements), *(name for tally in tallies for name in tally.names)]
