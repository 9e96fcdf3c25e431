"""A method on a model: examples in, the method's figures out. Training and evaluation both go through here."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from tunecli.data.examples import Example
from tunecli.data.steps import computed_tokens, deal, micro_batches
from tunecli.errors import TunecliError
from tunecli.methods import CoupledMethod, Mean, Method
from tunecli.models.coupling import Output, differentiable, moved
from tunecli.models.processes import Processes
from tunecli.models.references import References
from tunecli.models.scorer import Scorer
from tunecli.models.sharding import is_sharded


@dataclass(frozen=True)
class Measurement:
    """One example's figures as plain numbers."""

    index: int
    counts: dict[str, int]
    amounts: dict[tuple[str, str], float]  # by figure and by the count that divides it
    outputs: tuple[Tensor, ...] = ()  # in an evaluation, each sequence's class, number or vector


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
            figures[figure] = figures.get(figure, 0.0) + amount / (totals[count] or 1)
    return figures


@dataclass
class Objective:
    """Each process is handed all the examples, and computes its own share."""

    method: Method
    scorer: Scorer
    micro_batch_tokens: int
    processes: Processes = field(default_factory=Processes)
    step_size: int = 8  # how many examples a coupled method is evaluated on together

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

        def terms(measures: Sequence[dict[str, Mean]]) -> list[Tensor]:
            return [
                amount * (scale / counts[count]) for each in measures for count, amount in each["loss"].parts.items()
            ]

        if isinstance(self.method, CoupledMethod) and (
            self.processes.size > 1 or len(self.micro_batches(prepared)) > 1
        ):
            with torch.random.fork_rng([self.scorer.device] if self.scorer.device.type == "cuda" else []):
                leaves = self._survey(prepared, references)  # the second pass draws the same dropout
            for leaf in chain.from_iterable(leaves):
                differentiable(leaf).requires_grad_()
            measures = self._measure(prepared, leaves)
            torch.stack(terms(measures)).sum().backward()
            self._carry_back(prepared, leaves)
            return self._as_numbers(prepared, measures) if self.processes.is_main else []

        measurements = []
        for group, fillers in self._passes(prepared):
            outputs, zeros = self._score(group, fillers, references)
            measures = self._measure(group, outputs)
            torch.stack(terms(measures) + zeros).sum().backward()
            measurements += self._as_numbers(group, measures)
        return measurements

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example], references: References) -> list[Measurement]:
        """A measurement for each example, on every process."""
        self.scorer.set_dropout(False)
        prepared, own = [self.method.prepare(example) for example in examples], []
        if isinstance(self.method, CoupledMethod):
            return self._evaluated(prepared, self._survey(prepared, references))
        for group, fillers in self._passes(prepared):
            own += self._evaluated(group, self._score(group, fillers, references)[0])
        return [each for share in self.processes.gather_or_stop(own) for each in share]

    def _evaluated(self, prepared: Sequence[Example], outputs: Sequence[Sequence[Output]]) -> list[Measurement]:
        measurements = self._as_numbers(prepared, self._measure(prepared, outputs))
        return [
            replace(
                measurement, outputs=tuple(self.scorer.prediction(each) for each in own if isinstance(each, Tensor))
            )
            for measurement, own in zip(measurements, outputs, strict=True)
        ]

    @torch.no_grad()
    def _survey(self, prepared: Sequence[Example], references: References) -> list[list[Output]]:
        """Every example's outputs, on every process."""
        own = {}
        for group, fillers in self._passes(prepared):
            for example, outputs in zip(group, self._score(group, fillers, references)[0], strict=True):
                own[example.index] = [moved(output, "cpu") for output in outputs]
        found = {index: outputs for share in self.processes.gather_or_stop(own) for index, outputs in share.items()}
        return [[moved(output, self.scorer.device) for output in found[example.index]] for example in prepared]

    def _carry_back(self, prepared: Sequence[Example], leaves: list[list[Output]]) -> None:
        """Take the gradients of the surveyed outputs on into the weights."""
        needed, gradients = [], {}
        for example, outputs in zip(prepared, leaves, strict=True):
            found = [differentiable(output).grad for output in outputs]
            # Sequences without a gradient are left out, unless that would change dropout's draws.
            kept = [place for place, each in enumerate(found) if each is not None or self.method.allows_dropout]
            needed.append(replace(example, sequences=tuple(example.sequences[place] for place in kept)))
            gradients[example.index] = [found[place] for place in kept]
        self.scorer.computed_tokens = 0
        for group, fillers in self._passes([example for example in needed if example.sequences]):
            scored, terms = self._score(group, fillers, None)
            for example, outputs in zip(group, scored, strict=True):
                for output, gradient in zip(outputs, gradients[example.index], strict=True):
                    terms.append((differentiable(output) * (0 if gradient is None else gradient)).sum())
            torch.stack(terms).sum().backward()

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
            if self.scorer.batches:
                calls = [min(count, 1) for count in calls]
            yield groups[self.processes.rank], max(calls) - calls[self.processes.rank]

    def _score(
        self, prepared: Sequence[Example], fillers: int, references: References | None
    ) -> tuple[list[list[Any]], list[Tensor]]:
        """One forward pass: each example's outputs, and for each filler a zero that the backward pass goes through."""
        sequences = [sequence for example in prepared for sequence in example.sequences]
        stream = iter(self.scorer(sequences + [self.scorer.filler] * fillers))
        outputs = [[next(stream) for _ in example.sequences] for example in prepared]
        if references and self.method.needs_reference:
            outputs = list(map(references.attach, prepared, outputs))
        return outputs, [0 * differentiable(filler).sum() for filler in stream]

    def _measure(self, prepared: Sequence[Example], outputs: Sequence[Sequence[Output]]) -> list[dict[str, Mean]]:
        if isinstance(self.method, CoupledMethod):
            return self.method.measure_together(prepared, outputs)
        return list(map(self.method.measure, prepared, outputs))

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
