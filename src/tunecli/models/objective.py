"""A method on a model: examples in, the method's figures out. Training and evaluation both go through here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tunecli.data.examples import Example
from tunecli.data.steps import computed_tokens, micro_batches
from tunecli.errors import TunecliError
from tunecli.methods import Mean, Method, Scores
from tunecli.models.scorer import Scorer


@dataclass(frozen=True)
class Measurement:
    """One example's figures as plain numbers."""

    index: int
    counts: dict[str, int]
    amounts: dict[tuple[str, str], float]  # by figure and by the count that divides it


def total_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for each in counts:
        for name, count in each.items():
            totals[name] = totals.get(name, 0) + count
    return totals


def means(measurements: Sequence[Measurement]) -> dict[str, float]:
    totals = total_counts(measurement.counts for measurement in measurements)
    figures: dict[str, float] = {}
    for measurement in sorted(measurements, key=lambda measurement: measurement.index):
        for (figure, count), amount in measurement.amounts.items():
            figures[figure] = figures.get(figure, 0.0) + amount / totals[count]
    return figures


class References:
    """Each sequence's total log-probability under the starting weights, for one set of examples.

    Until it is sealed, the weights are still the starting ones, so scoring an example records its reference.
    """

    def __init__(self, examples: int) -> None:
        self.totals = np.full((examples, 0), np.nan, np.float32)
        self.sealed = False

    def attach(self, example: Example, scores: list[Scores]) -> list[Scores]:
        if (missing := len(scores) - self.totals.shape[1]) > 0:
            self.totals = np.pad(self.totals, ((0, 0), (0, missing)), constant_values=np.nan)
        row = self.totals[example.index, : len(scores)]
        if not self.sealed:
            row[:] = torch.stack([score.total.detach() for score in scores]).tolist()
        references = scores[0].logprobs.new_tensor(row)
        return [replace(score, reference=reference) for score, reference in zip(scores, references, strict=True)]


@dataclass
class Objective:
    method: Method
    scorer: Scorer
    micro_batch_tokens: int

    def micro_batches(self, prepared: Sequence[Example]) -> list[list[Example]]:
        return micro_batches(prepared, self.micro_batch_tokens, shared=self.scorer.kernel is not None)

    def shrink(self, prepared: Sequence[Example]) -> str:
        """Make these examples need less memory from now on. Returns what was done."""
        if groups := [group for group in self.micro_batches(prepared) if len(group) > 1]:
            self.micro_batch_tokens = min(self.micro_batch_tokens, max(map(computed_tokens, groups))) // 2
            return f"{self.micro_batch_tokens:,} tokens at a time"
        if not self.scorer.checkpoints_activations:
            self.scorer.checkpoint_activations()
            return "activation checkpointing"
        raise TunecliError("One example alone runs out of memory. Lower data.max_length, or use adapter.type: qlora.")

    def measure(self, prepared: Sequence[Example], references: References) -> list[dict[str, Mean]]:
        """One forward pass over a micro-batch."""
        scores = iter(self.scorer([sequence for example in prepared for sequence in example.sequences]))
        measures = []
        for example in prepared:
            own = [next(scores) for _ in example.sequences]
            if self.method.needs_reference:
                own = references.attach(example, own)
            measures.append(self.method.measure(example, own))
        return measures

    def as_numbers(self, prepared: Sequence[Example], measures: Sequence[dict[str, Mean]]) -> list[Measurement]:
        amounts: list[dict[tuple[str, str], Tensor]] = [
            {(figure, count): amount for figure, mean in each.items() for count, amount in mean.parts.items()}
            for each in measures
        ]
        # One transfer from the device, instead of one for each number.
        numbers = iter(torch.stack([amount.detach().float() for each in amounts for amount in each.values()]).tolist())
        return [
            Measurement(example.index, self.method.counts(example), {key: next(numbers) for key in each})
            for example, each in zip(prepared, amounts, strict=True)
        ]

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example], references: References) -> list[Measurement]:
        self.scorer.set_dropout(False)
        groups = self.micro_batches([self.method.prepare(example) for example in examples])
        return [each for group in groups for each in self.as_numbers(group, self.measure(group, references))]
