"""A method on a model: examples in, the method's figures out. Training and evaluation both go through here."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunecli.data.examples import Example, TokenSequence
from tunecli.data.steps import computed_tokens, deal, micro_batches
from tunecli.errors import TunecliError
from tunecli.methods import Mean, Method, Scores
from tunecli.models.processes import Processes
from tunecli.models.scorer import Scorer
from tunecli.models.sharding import is_sharded

_FILLER = TokenSequence(np.zeros(2, np.int32), np.array([False, True]))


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
        self.totals = _widened(self.totals, len(scores))
        row = self.totals[example.index, : len(scores)]
        if not self.sealed:
            row[:] = torch.stack([score.total.detach() for score in scores]).tolist()
        references = scores[0].logprobs.new_tensor(row)
        return [replace(score, reference=reference) for score, reference in zip(scores, references, strict=True)]

    def cover(self, examples: Sequence[Example]) -> bool:
        return bool(np.isfinite(self.totals[[example.index for example in examples]]).any(axis=1).all())

    def share(self, processes: Processes) -> None:
        """Give every process the scores that any of them has recorded."""
        if not self.sealed:
            tables = processes.gather(self.totals)
            self.totals = np.fmax.reduce([_widened(each, max(each.shape[1] for each in tables)) for each in tables])

    def seal(self, processes: Processes) -> None:
        self.share(processes)
        self.sealed = True


def _widened(table: NDArray[np.float32], columns: int) -> NDArray[np.float32]:
    missing = columns - table.shape[1]
    return np.pad(table, ((0, 0), (0, missing)), constant_values=np.nan) if missing > 0 else table


@dataclass
class Objective:
    """Each process is handed all the examples, and computes its own share."""

    method: Method
    scorer: Scorer
    micro_batch_tokens: int
    processes: Processes = field(default_factory=Processes)

    def micro_batches(self, prepared: Sequence[Example]) -> list[list[Example]]:
        return micro_batches(prepared, self.micro_batch_tokens, shared=self.scorer.kernel is not None)

    def shrink(self, prepared: Sequence[Example]) -> str:
        """Make these examples need less memory from now on. Returns what was done."""
        if is_sharded(self.scorer):  # the other processes are in the middle of the pass
            raise TunecliError("Memory ran out. Resume with a lower train.micro_batch_tokens.")
        if groups := [group for group, _ in self._passes(prepared) if len(group) > 1]:
            self.micro_batch_tokens = min(self.micro_batch_tokens, max(map(computed_tokens, groups))) // 2
            return f"{self.micro_batch_tokens:,} tokens at a time"
        if not self.scorer.checkpoints_activations:
            self.scorer.checkpoint_activations()
            return "activation checkpointing"
        raise TunecliError("One example alone runs out of memory. Lower data.max_length, or use adapter.type: qlora.")

    def backward(self, prepared: Sequence[Example], references: References, scale: float) -> list[Measurement]:
        """Add this process's part of the gradient of `scale` times the step's loss."""
        counts = total_counts(map(self.method.counts, prepared))
        measurements = []
        for group, fillers in self._passes(prepared):
            measures, terms = self._measure(group, fillers, references)
            terms += [amount / counts[count] for each in measures for count, amount in each["loss"].parts.items()]
            (torch.stack(terms).sum() * scale).backward()
            measurements += self._as_numbers(group, measures)
        return measurements

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example], references: References) -> list[Measurement]:
        """A measurement for each example, on every process."""
        self.scorer.set_dropout(False)
        own = []
        for group, fillers in self._passes([self.method.prepare(example) for example in examples]):
            own += self._as_numbers(group, self._measure(group, fillers, references)[0])
        return [each for share in self.processes.gather_or_stop(own) for each in share]

    def _passes(self, prepared: Sequence[Example]) -> Iterator[tuple[list[Example], int]]:
        """This process's micro-batches, each with a number of filler sequences.

        Sharded layers are gathered by all processes together, so all must call the model equally often.
        """
        shares = deal(prepared, self.processes.size)
        if self.processes.size == 1 or not is_sharded(self.scorer):
            for group in self.micro_batches(shares[self.processes.rank]):
                if self.processes.signal is None:
                    yield group, 0
            return
        for groups in zip_longest(*map(self.micro_batches, shares), fillvalue=list[Example]()):
            calls = [sum(len(example.sequences) for example in group) for group in groups]
            if self.scorer.kernel:
                calls = [min(count, 1) for count in calls]
            yield groups[self.processes.rank], max(calls) - calls[self.processes.rank]

    def _measure(
        self, prepared: Sequence[Example], fillers: int, references: References
    ) -> tuple[list[dict[str, Mean]], list[Tensor]]:
        """One forward pass: each example's figures, and for each filler a zero that the backward pass goes through."""
        sequences = [sequence for example in prepared for sequence in example.sequences]
        scores = iter(self.scorer(sequences + [_FILLER] * fillers))
        measures = []
        for example in prepared:
            own = [next(scores) for _ in example.sequences]
            if self.method.needs_reference:
                own = references.attach(example, own)
            measures.append(self.method.measure(example, own))
        return measures, [0 * filler.total for filler in scores]

    def _as_numbers(self, prepared: Sequence[Example], measures: Sequence[dict[str, Mean]]) -> list[Measurement]:
        if not prepared:
            return []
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
