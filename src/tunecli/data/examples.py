"""Tokenised examples: what the loop and the methods see."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TokenSequence:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # which tokens are targets; never the first, which nothing predicts

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def inputs(self) -> NDArray[np.int32]:
        """The tokens that must be computed: those before the last target."""
        return self.ids[: np.flatnonzero(self.trained)[-1]]

    def spans(self) -> list[slice]:
        """Each unbroken run of trained tokens."""
        mask, spans, stop = self.trained.tobytes() + b"\0", [], 0
        while (start := mask.find(1, stop)) >= 0:
            stop = mask.find(0, start)
            spans.append(slice(start, stop))
        return spans

    def truncated(self, length: int) -> "TokenSequence":
        return TokenSequence(self.ids[:length], self.trained[:length])

    def with_context_trained(self) -> "TokenSequence":
        positions = np.arange(len(self))
        return TokenSequence(self.ids, (positions > 0) & (positions <= len(self.inputs)))


@dataclass(frozen=True, slots=True)
class Example:
    """One row. A pair has two sequences, chosen first; a chat has several if its template rewrites earlier turns."""

    sequences: tuple[TokenSequence, ...]
    index: int = 0  # its place in its set

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))
