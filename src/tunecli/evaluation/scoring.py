"""A method's figures over a whole set."""

from collections.abc import Sequence

import numpy as np

from tunecli.data.store import ExampleSet
from tunecli.evaluation.outputs import OutputJudge
from tunecli.events import Events, Progress
from tunecli.methods import CoupledMethod, Method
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
    return {name: value.item() for each in tallies for name, value in each.figures(each.rows.sum(0)[None]).items()}
