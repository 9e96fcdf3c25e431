"""Measures a method's metrics over a whole set of examples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import Example
from tunecli.evaluation.intervals import MetricStats, Numbers, ratio
from tunecli.events import Events, Progress
from tunecli.inference.rollouts import Rollouts
from tunecli.methods.base import CoupledMethod, Method, StepContext, metric_direction
from tunecli.scoring.batcher import MicroBatcher
from tunecli.scoring.frozen_models import FrozenModel
from tunecli.scoring.measurements import Measurement, means, measure_all, to_measurements
from tunecli.scoring.scorer import Output
from tunecli.tasks.base import TaskModel

_EXAMPLES_AT_ONCE = 64


@torch.no_grad()
def measure_examples(
    method: Method,
    batcher: MicroBatcher,
    examples: ExampleSet,
    frozen: FrozenModel,
    step_size: int,
    events: Events,
    task: str = "Evaluating",
    context: StepContext | None = None,
) -> list[Measurement]:
    """Returns one measurement for each example, in the set's order, on every process.

    Rows that are only prompts are answered first, through the `context`.
    """
    batcher.scorer.set_dropout(False)

    def measure(scored: list[Example], outputs: list[list[Output]]) -> Iterator[Measurement]:
        metrics = measure_all(method, scored, outputs)
        for each, own in zip(to_measurements(method, scored, metrics), outputs, strict=True):
            yield replace(each, outputs=tuple(batcher.scorer.prediction(one) for one in own if isinstance(one, Tensor)))

    measurements: list[Measurement] = []
    at_once, order = _EXAMPLES_AT_ONCE * batcher.processes.size, np.arange(len(examples))
    if is_coupled := isinstance(method, CoupledMethod):  # in shuffled batches of a step's size, as in training
        at_once, order = step_size, np.random.default_rng(0).permutation(order)
    for start in range(0, len(examples), at_once):
        events.emit(Progress(task, start, len(examples)))
        rows: Sequence[Example] = [examples[index] for index in order[start : start + at_once]]
        prepared = list(map(method.prepare, method.collect(rows, context) if context and rows[0].row else rows))
        if is_coupled:
            measurements += measure(prepared, batcher.forward_all(prepared, frozen.attach))
        else:
            batches = batcher.forward(prepared, frozen.attach)
            own = [each for batch in batches for each in measure(batch.examples, batch.outputs)]
            measurements += chain.from_iterable(batcher.processes.gather_or_stop(own))
    events.emit(Progress(task, len(examples), len(examples)))
    return sorted(measurements, key=lambda measurement: measurement.index)


def measure_rewards(method: Method, examples: ExampleSet, context: Rollouts) -> dict[str, float]:
    """Returns the rewards of each row's likeliest answer, as `eval` computes them."""
    rows = [examples[index] for index in range(len(examples))]
    context.reward(rows, context.sample([row.sequences[0].ids for row in rows], method.sampled_size[1], 0.0))
    return {"reward": 0.0} | context.metrics


def summarise(method: Method, measurements: Sequence[Measurement]) -> dict[str, float]:
    metrics = means(measurements)
    return {"loss": metrics["loss"], **method.derive(metrics), **metrics}


def output_metrics(base: TaskModel, examples: ExampleSet, measurements: Sequence[Measurement]) -> dict[str, float]:
    """Returns the metrics that take the whole set's logits or vectors, such as macro F1 and MRR."""
    stats = base.output_evaluator(examples).evaluate_outputs(measurements).stats
    return {name: value.item() for each in stats for name, value in each.compute(each.totals).items()}


def metric_names(method: Method, base: TaskModel, examples: ExampleSet) -> list[str]:
    """Returns what an evaluation in training reports."""
    if method.reward_settings:
        return ["reward", *(f"rewards/{each.label}" for each in method.reward_settings)]
    measurements = trial_measurements(method, base, examples := first_rows(examples))
    return [*summarise(method, measurements), *output_metrics(base, examples, measurements)]


def first_rows(examples: ExampleSet) -> ExampleSet:
    return examples.subset(np.arange(min(len(examples), _EXAMPLES_AT_ONCE)))


def trial_measurements(method: Method, base: TaskModel, examples: ExampleSet) -> list[Measurement]:
    """Measures made-up scores, which tells a method's metrics without any weights."""
    measurements = []
    for example in (method.prepare(examples[index]) for index in range(0 if method.reward_settings else len(examples))):
        outputs = list(map(base.dummy_output, example.sequences))
        (measurement,) = to_measurements(method, [example], [method.measure(example, outputs)])
        measurements.append(replace(measurement, outputs=tuple(each for each in outputs if isinstance(each, Tensor))))
    return measurements


def method_stats(method: Method, *sides: Sequence[Measurement]) -> list[MetricStats]:
    """Returns the metrics of `summarise` in a form that can be resampled, for each model that was measured."""
    if not any(sides):
        return []
    amounts = list(dict.fromkeys(key for side in sides for each in side for key in each.amounts))
    counts = list(dict.fromkeys(count for _, count in amounts))

    def compute(sums: Numbers) -> dict[str, Numbers]:
        means: dict[str, Numbers] = {}
        for column, (name, count) in enumerate(amounts):
            means[name] = means.get(name, 0.0) + ratio(sums[:, column], sums[:, len(amounts) + counts.index(count)])
        if type(method).derive is Method.derive:
            return {"loss": means["loss"]} | means
        samples = np.stack(list(means.values()), axis=1).tolist()
        derived = [method.derive(dict(zip(means, sample, strict=True))) for sample in samples]
        columns = {name: np.array([each[name] for each in derived]) for name in derived[0]}
        return {"loss": means["loss"], **columns, **means}

    def numbers(each: Measurement) -> list[float]:
        return [*(each.amounts.get(key, 0) for key in amounts), *(each.counts.get(count, 0) for count in counts)]

    return [
        MetricStats(np.array(list(map(numbers, side)), np.float64), compute, partial(metric_direction, method))
        for side in sides
    ]


def row_loss(measurement: Measurement) -> float:
    """Returns the loss of this example alone, or NaN if it has none, as with a label that was never seen."""
    counts = measurement.counts
    parts = [(amount, counts[count]) for (name, count), amount in measurement.amounts.items() if name == "loss"]
    return sum(amount / count for amount, count in parts if count) if any(count for _, count in parts) else math.nan
