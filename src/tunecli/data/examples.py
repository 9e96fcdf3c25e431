"""Defines the tokenised examples that the loop and the methods see."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32 | np.int64]  # the wider where there are pictures, whose tokens have negative ids


@dataclass(frozen=True, slots=True)
class TokenSequence:
    ids: Tokens
    trained: NDArray[np.bool_]  # which tokens are targets; never the first, which nothing predicts
    whole: bool = field(default=False, kw_only=True)  # whether every token must be computed, as for a router's loss

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def inputs(self) -> Tokens:
        """Returns the tokens that must be computed: those before the last target."""
        return self.ids if self.whole else self.ids[: np.flatnonzero(self.trained)[-1]]

    @property
    def context(self) -> Tokens:
        """Returns what the model is given: the tokens before the first target."""
        return self.ids[: self.trained.argmax()]

    def spans(self) -> list[slice]:
        """Returns each unbroken run of trained tokens."""
        mask, spans, stop = self.trained.tobytes() + b"\0", [], 0
        while (start := mask.find(1, stop)) >= 0:
            stop = mask.find(0, start)
            spans.append(slice(start, stop))
        return spans

    def truncated(self, length: int) -> "TokenSequence":
        return TokenSequence(self.ids[:length], self.trained[:length])

    def with_context_trained(self) -> "TokenSequence":
        positions = np.arange(len(self))
        return TokenSequence(self.ids, (positions > 0) & (positions <= len(self.inputs)) & (self.ids >= 0))


@dataclass(frozen=True, slots=True)
class SampledSequence(TokenSequence):
    """A prompt and the model's own answer, whose tokens are the trained ones."""

    stopped: bool = True  # at a stop token, which is its last, and not at a limit
    entropy: float = 0.0  # of the distributions that its tokens were drawn from, summed


@dataclass(frozen=True, slots=True)
class InputSequence(TokenSequence):
    """A sequence that has one output instead of targets. `trained` marks the tokens that are pooled."""

    second: int = 0  # where the second text of a pair starts, if the model tells them apart

    @property
    def inputs(self) -> Tokens:
        return self.ids

    @property
    def context(self) -> Tokens:
        return self.ids


@dataclass(frozen=True, slots=True)
class Picture(InputSequence):
    """Stands for a picture, with a placeholder id for each patch that is derived from its file's hash."""

    path: str = ""  # without one, it is noise
    augment: tuple[str, ...] = ()
    seed: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class PromptRow:
    """Holds a row that is to be answered, as a reward reads it."""

    source: str
    line: int
    prompt: str | list[dict[str, Any]]
    expected: dict[str, Any] | None  # its own answer, as an assistant's turn


@dataclass(frozen=True, slots=True)
class Example:
    """Holds one row's sequences: two for a pair, chosen first; several for a chat whose template rewrites turns."""

    sequences: tuple[TokenSequence, ...]
    index: int = 0  # its place in its set
    label: float | None = None  # a class's or a group's number, a number to predict, or 1 for a good answer
    texts: tuple[str, ...] = ()  # of whole inputs, as the file has them
    mismatched: TokenSequence | None = None  # for feedback: its prompt with another row's answer
    seed: tuple[int, ...] | None = None  # for its own random draws; None outside training
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's unused ones, if its kind keeps them
    row: PromptRow | None = None
    labels: tuple[int, ...] | None = None  # in place of `label` where a row may have several: its classes' numbers

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))
