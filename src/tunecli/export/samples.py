"""The inputs on which a written model is checked."""

from dataclasses import dataclass

import numpy as np

from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import InputSequence, TokenSequence

_ROWS_READ = 32
_TARGETS = 64  # of each sequence
_TOKENS = 1024  # of all of them, unless the fewest have more
_FEWEST = 3


@dataclass(frozen=True)
class Inputs:
    samples: list[TokenSequence]  # the same for every run
    rows: list[TokenSequence]  # some of the run's own, if it has them


def some_rows(examples: ExampleSet) -> list[TokenSequence]:
    """The sequences of the shortest among evenly spread rows, each up to the start of its answer."""
    spread = np.linspace(0, len(examples) - 1, min(_ROWS_READ, len(examples))).astype(int)
    rows = [[_start(each) for each in examples[index].sequences if each.trained.any()] for index in spread]
    taken: list[TokenSequence] = []
    for row in sorted(rows, key=lambda row: sum(map(len, row))):
        for sequence in row:
            if len(taken) >= _FEWEST and sum(map(len, taken)) + len(sequence) > _TOKENS:
                return taken
            taken.append(sequence)
    return taken


def _start(sequence: TokenSequence) -> TokenSequence:
    if isinstance(sequence, InputSequence):
        return sequence
    return sequence.truncated(np.flatnonzero(sequence.trained)[:_TARGETS][-1] + 1)
