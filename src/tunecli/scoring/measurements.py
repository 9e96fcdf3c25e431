"""Computes a method's metrics for each example, and averages them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunecli.data.examples import Example
from tunecli.methods import CoupledMethod, Mean, Method

PendingMeasurement = tuple[Example, dict[tuple[str, str], Tensor]]  # with its amounts still on the device


@dataclass(frozen=True)
class Measurement:
    """Holds one example's metrics as plain numbers."""

    index: int
    counts: dict[str, int]
    amounts: dict[tuple[str, str], float]  # by metric and by the count that divides it
    outputs: tuple[Tensor, ...] = ()  # in an evaluation, each sequence's class, number or vector


def sum_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for each in counts:
        for name, count in each.items():
            totals[name] = totals.get(name, 0) + count
    return totals


def means(measurements: Sequence[Measurement]) -> dict[str, float]:
    totals = sum_counts(measurement.counts for measurement in measurements)
    metrics: dict[str, float] = {}
    for measurement in sorted(measurements, key=lambda measurement: measurement.index):
        for (metric, count), amount in measurement.amounts.items():
            metrics[metric] = metrics.get(metric, 0.0) + amount / (totals[count] or 1)
    return metrics


def measure_all(method: Method, examples: Sequence[Example], outputs: Sequence[Sequence[Any]]) -> list[dict[str, Mean]]:
    if isinstance(method, CoupledMethod):
        return method.measure_together(examples, outputs)
    return list(map(method.measure, examples, outputs))


def to_measurements(
    method: Method, examples: Sequence[Example], metrics: Sequence[dict[str, Mean]]
) -> list[Measurement]:
    return fetch(method, detach(examples, metrics))[0]


def detach(examples: Sequence[Example], metrics: Sequence[dict[str, Mean]]) -> list[PendingMeasurement]:
    return [
        (example, {(name, unit): part.detach() for name, mean in own.items() for unit, part in mean.parts.items()})
        for example, own in zip(examples, metrics, strict=True)
    ]


def fetch(
    method: Method, pending: Sequence[PendingMeasurement], others: Sequence[Tensor] = ()
) -> tuple[list[Measurement], list[float]]:
    """Brings the measurements and some other numbers to the host in one transfer, which waits for the device."""
    tensors = [*(amount for _, amounts in pending for amount in amounts.values()), *others]
    numbers = iter(torch.stack([each.float() for each in tensors]).tolist() if tensors else ())
    measurements = [
        Measurement(example.index, method.counts(example), {key: next(numbers) for key in amounts})
        for example, amounts in pending
    ]
    return measurements, list(numbers)
