"""The inputs on which a written model is checked."""

from dataclasses import dataclass

import numpy as np

from tunecli.data.encoder import Encoder
from tunecli.data.examples import Picture, TokenSequence, WholeInput
from tunecli.data.row_encoder import RowEncoder
from tunecli.data.store import ExampleSet
from tunecli.data.text_encoder import TextEncoder

PROMPTS = (
    "What is the capital of France?",
    "My card hasn't arrived yet. When should I expect it?",
    "Write a Python function that adds two numbers.",
)
_ROWS_READ = 32
_TARGETS = 64  # of each sequence
_TOKENS = 1024  # of all of them, unless the fewest have more
_FEWEST = 3


@dataclass(frozen=True)
class Inputs:
    samples: list[TokenSequence]  # the same for every run
    rows: list[TokenSequence]  # some of the run's own, if it has them


def sample_inputs(encoder: RowEncoder, max_length: int) -> list[TokenSequence]:
    if isinstance(encoder, Encoder):
        return [encoder.prompt(text).truncated(max_length) for text in PROMPTS]
    if isinstance(encoder, TextEncoder):
        passages = [encoder.passage(text) for text in PROMPTS]
        return [encoder.shorten(*pair, max_length) for pair in zip(passages, encoder.tokenize(passages), strict=True)]
    return [Picture(np.array([seed], np.int32), np.ones(1, np.bool_)) for seed in range(len(PROMPTS))]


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
    if isinstance(sequence, WholeInput):
        return sequence
    return sequence.truncated(np.flatnonzero(sequence.trained)[:_TARGETS][-1] + 1)
