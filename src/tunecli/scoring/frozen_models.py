"""Supplies the scores of the frozen model that a method declares."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tunecli.data.examples import Example
from tunecli.distributed.processes import Processes
from tunecli.distributed.sharding import local_shard
from tunecli.events import Progress
from tunecli.kernels.device import to_device
from tunecli.methods.base import Method, Scores
from tunecli.scoring.batcher import MicroBatcher


class FrozenModel:
    """Scores one set of examples beside the trained model. This base class does nothing, for methods without one."""

    def attach(self, example: Example, outputs: list[Any]) -> list[Any]:
        """Adds its scores to those of the trained model."""
        return outputs

    def precompute(self, batcher: MicroBatcher, batches: Iterable[list[Example]], count: int) -> Iterator[Progress]:
        """Scores `count` batches ahead, while the trained weights are still the starting ones."""
        return iter(())

    def score_step(self, batcher: MicroBatcher, examples: Sequence[Example]) -> None:
        """Scores what a step has collected, before the trained model does."""

    def stop_recording(self, processes: Processes) -> None:
        """Ends the recording of scores, before the trained weights change."""

    def state(self, processes: Processes) -> Tensor | None:
        """Returns what a checkpoint must keep. Every process calls this."""
        return None

    def load_state(self, state: Tensor) -> None:
        pass


class Reference(FrozenModel):
    """Caches each sequence's total log-probability under the starting weights, which spares a second model.

    Until `stop_recording`, the trained weights are the starting ones, so scoring an example also records its reference.
    """

    def __init__(self, method: Method, examples: int) -> None:
        self._method = method
        self._totals = np.full((examples, 0), np.nan, np.float32)  # [examples, sequences]
        self._pending: dict[int, Tensor] = {}  # rows that are still on the device
        self._is_recorded = False

    def attach(self, example: Example, outputs: list[Scores]) -> list[Scores]:
        self._totals = _padded(self._totals, len(outputs))
        if self._is_recorded:
            references = to_device(self._totals[example.index, : len(outputs)], outputs[0].logprobs.device)
        else:
            references = self._pending[example.index] = torch.stack([scores.total.detach() for scores in outputs])
        return [replace(scores, reference=reference) for scores, reference in zip(outputs, references, strict=True)]

    def precompute(self, batcher: MicroBatcher, batches: Iterable[list[Example]], count: int) -> Iterator[Progress]:
        for done, examples in enumerate(batches, start=1):
            if not np.isfinite(self._totals[[example.index for example in examples]]).any(axis=1).all():
                batcher.forward_all(list(map(self._method.prepare, examples)), self.attach)
                self._fetch()
            yield Progress("Reference scores", done, count)

    def stop_recording(self, processes: Processes) -> None:
        self._gather(processes)
        self._is_recorded = True

    def state(self, processes: Processes) -> Tensor:
        self._gather(processes)
        return torch.from_numpy(self._totals.copy())

    def load_state(self, state: Tensor) -> None:
        if not self._is_recorded:
            self._totals = state.numpy().copy()

    def _fetch(self) -> None:
        totals = iter(torch.cat(list(self._pending.values())).tolist() if self._pending else ())
        for index, row in self._pending.items():
            self._totals[index, : len(row)] = list(islice(totals, len(row)))
        self._pending.clear()

    def _gather(self, processes: Processes) -> None:
        """Gives every process the scores that any of them has recorded."""
        if not self._is_recorded:
            self._fetch()
            tables = processes.gather(self._totals)
            self._totals = np.fmax.reduce([_padded(each, max(each.shape[1] for each in tables)) for each in tables])


class StartingWeights(FrozenModel):
    """Scores sampled tokens under the starting weights. It keeps only those that train, and swaps them in."""

    def __init__(self, model: nn.Module) -> None:
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._others = [local_shard(each.detach()).to("cpu", copy=True) for each in self._trained]
        self._logprobs: dict[int, Tensor] = {}  # by example

    @torch.no_grad()
    def score_step(self, batcher: MicroBatcher, examples: Sequence[Example]) -> None:
        self._swap(batcher)
        try:
            scored = (
                pair for batch in batcher.forward(examples) for pair in zip(batch.examples, batch.outputs, strict=True)
            )
            self._logprobs = {id(example): scores.logprobs for example, (scores,) in scored}
        finally:
            self._swap(batcher)

    def attach(self, example: Example, outputs: list[Scores]) -> list[Scores]:
        return [replace(outputs[0], reference_logprobs=self._logprobs[id(example)])]

    def _swap(self, batcher: MicroBatcher) -> None:
        for place, parameter in enumerate(self._trained):
            weight, other = local_shard(parameter.detach()), self._others[place]
            self._others[place] = weight.to("cpu", copy=True)
            weight.copy_(other)
        batcher.scorer.weights_changed()


def create_frozen_model(method: Method, examples: int, model: nn.Module | None = None) -> FrozenModel:
    """`model` is the one that is about to be trained, if these are its training examples."""
    if method.frozen_model == "reference":
        return Reference(method, examples)
    return StartingWeights(model) if method.frozen_model == "start" and model else FrozenModel()


def _padded(table: NDArray[np.float32], columns: int) -> NDArray[np.float32]:
    missing = columns - table.shape[1]
    return np.pad(table, ((0, 0), (0, missing)), constant_values=np.nan) if missing > 0 else table
