"""Cuts examples into micro-batches, and runs this process's share of them through the scorer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from tunecli.data.dataset.steps import computed_tokens, micro_batches, shard_examples
from tunecli.data.examples import Example
from tunecli.distributed.processes import Processes
from tunecli.distributed.sharding import is_sharded
from tunecli.errors import TunecliError
from tunecli.scoring.router_loss import RouterLoss
from tunecli.scoring.scorer import Output, Scorer, detached_copy, output_tensor

Attach = Callable[[Example, list[Any]], list[Any]]  # adds a frozen model's scores to an example's outputs


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    outputs: list[list[Any]]  # for each example, an `Output` for each sequence
    other_losses: list[Tensor]  # the router's, and the zeros of filler sequences, which keep sharded processes in step


@dataclass
class MicroBatcher:
    """Runs examples in micro-batches. Every process is handed all of them, and computes its own shard."""

    scorer: Scorer
    max_tokens: int
    processes: Processes = field(default_factory=Processes)
    _last_split: tuple[list[int], list[list[Example]]] = field(default=([], []), init=False)

    def prefetch(self, examples: Sequence[Example]) -> None:
        """Prepares the first micro-batch. Each later one is prepared while the device runs the one before."""
        for group in self._split(shard_examples(examples, self.processes.size)[self.processes.rank])[:1]:
            self.scorer.prefetch([sequence for example in group for sequence in example.sequences])

    def forward(
        self, examples: Sequence[Example], attach: Attach | None = None, router: RouterLoss | None = None
    ) -> Iterator[MicroBatch]:
        for group, fillers in self._groups(examples):
            sequences = [sequence for example in group for sequence in example.sequences]
            sequences += [self.scorer.filler] * fillers
            scored, losses = router.score(sequences) if router else (self.scorer(sequences), [])
            stream = iter(scored)
            outputs = [[next(stream) for _ in example.sequences] for example in group]
            outputs = list(map(attach, group, outputs)) if attach else outputs
            yield MicroBatch(group, outputs, losses + [0 * output_tensor(filler).sum() for filler in stream])

    @torch.no_grad()
    def forward_all(
        self, examples: Sequence[Example], attach: Attach, router: RouterLoss | None = None
    ) -> list[list[Output]]:
        """Returns every example's outputs, without gradients, on every process."""
        places, own = {id(example): place for place, example in enumerate(examples)}, {}
        waits_on = "cpu" if self.processes.size > 1 else self.scorer.device
        for batch in self.forward(examples, attach, router):
            for example, outputs in zip(batch.examples, batch.outputs, strict=True):
                own[places[id(example)]] = [detached_copy(output, waits_on) for output in outputs]
        found = {place: outputs for shard in self.processes.gather_or_stop(own) for place, outputs in shard.items()}
        ordered = (found[places[id(example)]] for example in examples)
        return [[detached_copy(each, self.scorer.device) for each in outputs] for outputs in ordered]

    def fits_one_pass(self, examples: Sequence[Example]) -> bool:
        return self.processes.size == 1 and len(self._split(examples)) == 1

    def shrink(self, examples: Sequence[Example]) -> str:
        """Makes these examples need less memory from now on, and says how."""
        if is_sharded(self.scorer):  # the other processes are in the middle of the pass
            raise TunecliError("Memory ran out. Resume with a lower train.micro_batch_tokens.")
        if groups := [group for group, _ in self._groups(examples) if len(group) > 1]:
            self.max_tokens = min(self.max_tokens, max(map(computed_tokens, groups))) // 2
            return f"{self.max_tokens:,} tokens at a time"
        if not self.scorer.checkpoints_activations:
            self.scorer.checkpoint_activations()
            return "activation checkpointing"
        if not self.scorer.offloads_activations and self.scorer.device.type == "cuda":
            self.scorer.checkpoint_activations(offload=True)
            return "activations in the host's memory"
        raise TunecliError("One example alone runs out of memory. Lower data.max_length, or use adapter.type: qlora.")

    def _split(self, examples: Sequence[Example]) -> list[list[Example]]:
        if (key := [self.max_tokens, *map(id, examples)]) != self._last_split[0]:  # the groups keep the ids taken
            self._last_split = key, micro_batches(examples, self.max_tokens, shared=self.scorer.packs)
        return self._last_split[1]

    def _groups(self, examples: Sequence[Example]) -> Iterator[tuple[list[Example], int]]:
        """Yields this process's micro-batches, each with a number of filler sequences.

        Sharded layers are gathered by all processes together, so all must call the model equally often.
        """
        shards, rank = shard_examples(examples, self.processes.size), self.processes.rank
        if self.processes.size == 1 or not is_sharded(self.scorer):
            yield from ((group, 0) for group in self._split(shards[rank]) if self.processes.signal is None)
            return
        for groups in zip_longest(*map(self._split, shards), fillvalue=list[Example]()):
            calls = [sum(len(example.sequences) for example in group) for group in groups]
            if self.scorer.batches:
                calls = [min(count, 1) for count in calls]
            yield groups[rank], max(calls) - calls[rank]
