"""Samples each step's examples, and cuts a step into shards and micro-batches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from tunecli.config.schema import TrainSettings
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import Example
from tunecli.kernels.forest import common_prefix, forest_size, sort_key


class StepSampler:
    """Picks a step's examples from the seed and the step number alone, so a position in the data is one integer."""

    def __init__(self, examples: ExampleSet, settings: TrainSettings) -> None:
        self.examples = examples
        self._settings = settings
        self.steps_per_epoch = math.ceil(len(examples) / settings.batch_size)
        self.total_steps = settings.max_steps or max(1, math.ceil(round(settings.epochs * self.steps_per_epoch, 9)))
        self._order: tuple[int, NDArray[np.int64]] | None = None

    def epoch_of(self, step: int) -> int:
        """Returns a step's epoch. Both count from 1."""
        return (step - 1) // self.steps_per_epoch + 1

    def batch(self, step: int) -> list[Example]:
        epoch, size = self.epoch_of(step), self._settings.batch_size
        if self._order is None or self._order[0] != epoch:
            order = np.arange(len(self.examples))
            if self._settings.shuffle:
                np.random.default_rng([self._settings.seed, 0, epoch]).shuffle(order)
            self._order = epoch, order
        start = (step - 1) % self.steps_per_epoch * size
        indices = self._order[1][start : start + size].tolist()
        return [replace(self.examples[index], seed=(self._settings.seed, epoch, index)) for index in indices]


def computed_tokens(examples: Iterable[Example]) -> int:
    """Returns how many tokens these examples come to in one forest."""
    return forest_size([sequence.inputs for example in examples for sequence in example.sequences])


def shard_examples(examples: Sequence[Example], processes: int) -> list[list[Example]]:
    """Splits examples into shards of about equal tokens: the longest first, each to the shard that has the fewest."""
    if processes == 1:
        return [list(examples)]
    shards: list[list[Example]] = [[] for _ in range(processes)]
    tokens = [0] * processes
    rows = rows if len(rows := _by_row(examples)) >= processes else [[example] for example in examples]
    for row in sorted(rows, key=lambda row: -sum(example.tokens for example in row)):
        rank = tokens.index(min(tokens))
        shards[rank] += row
        tokens[rank] += sum(example.tokens for example in row)
    return shards


def micro_batches(examples: Sequence[Example], budget: int, *, shared: bool) -> list[list[Example]]:
    """Groups examples into at most `budget` computed tokens each. A larger example goes alone."""
    groups: list[list[Example]] = []
    size = 0
    for row in _by_row(sorted(examples, key=lambda example: sort_key(example.sequences[0].ids))):  # prefixes adjoin
        stays_whole = shared and len(row) > 1 and computed_tokens(row) <= budget
        for part in [row] if stays_whole else [[example] for example in row]:
            added = alone = computed_tokens(part) if shared else part[0].tokens
            if shared and groups:
                added -= common_prefix(groups[-1][-1].sequences[0].inputs, part[0].sequences[0].inputs)
            if groups and size + added <= budget:
                groups[-1] += part
                size += added
            else:
                groups.append(part)
                size = alone
    return groups


def _by_row(examples: Iterable[Example]) -> list[list[Example]]:
    """Groups the answers that were sampled for one row, whose prompt is computed once if they stay together."""
    return [list(row) for _, row in groupby(examples, lambda example: example.index)]
