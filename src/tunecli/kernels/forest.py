"""A batch as a forest of tokens: sequences that start alike share those tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Window:
    """Says how a layer departs from seeing all of a token's ancestors and nothing else.

    It stands in for the mask that transformers would build, so each layer gets the one that it really has.
    """

    size: int | None = None
    chunked: bool = False  # it doesn't slide, but starts anew at each multiple of its size
    two_way: tuple[int, ...] = ()  # the tokens that are also seen by the one before them, as a picture's may be

    def horizons(self, positions: Any) -> Any:
        """Returns the first position that is seen from each of these, in an array or a tensor."""
        if self.size is None:
            return positions * 0
        return positions - (positions % self.size if self.chunked else self.size - 1)

    def __getitem__(self, index: tuple[slice, ...]) -> "Window":
        """Lets a model take a slice of its mask that leaves nothing out, as Gemma 4 does."""
        if not all(isinstance(part, slice) and not part.start and part.stop is None for part in index):
            raise NotImplementedError("it changes its attention mask")
        return self


@dataclass(frozen=True)
class Forest:
    """Tokens in depth-first order. Token `i` attends to token `j` exactly when `j <= i < subtree_ends[j]`."""

    ids: Indices  # [tokens]
    positions: Indices  # [tokens], the depth of each
    subtree_ends: Indices  # [tokens], one past each token's last descendant
    paths: list[Indices]  # for each sequence, where its tokens lie

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, sequences: Sequence[NDArray[np.integer]], *, shares: bool = True) -> "Forest":
        # In sorted order, a sequence shares the most with the one just before it.
        order = sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index]))
        paths = [np.empty(0, np.int64)] * len(sequences)
        capacity = sum(map(len, sequences))
        ids, positions, ends = (np.empty(capacity, np.int64) for _ in range(3))
        size, previous = 0, np.empty(0, np.int64)
        for index in order:
            sequence = sequences[index]
            shared = common_prefix(ids[previous], sequence) if shares else 0
            new = np.arange(size, size + len(sequence) - shared)
            ids[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
            size += len(new)
            paths[index] = previous = np.concatenate([previous[:shared], new])
            ends[previous] = size
        return cls(ids[:size], positions[:size], ends[:size], paths)

    def padded(self, multiple: int) -> "Forest":
        """Adds lone, unscored tokens, since the CPU's matmul kernels are prepared anew for each shape."""
        extra = -len(self) % multiple
        return Forest(
            np.pad(self.ids, (0, extra), constant_values=max(self.ids[-1], 0)),
            np.pad(self.positions, (0, extra)),
            np.concatenate([self.subtree_ends, len(self) + 1 + np.arange(extra)]),
            self.paths,
        )

    def visible_from(self, window: Window) -> Indices:
        """Returns the first token that sees each one: itself, or the start of its run of two-way tokens."""
        joined = np.array(window.two_way, np.int64)
        joined = joined[self.positions[joined] == self.positions[joined - 1] + 1]
        lasts = [path[-1] for path in self.paths]
        if (self.subtree_ends[joined - 1] != self.subtree_ends[joined]).any() or np.isin(joined - 1, lasts).any():
            raise NotImplementedError("sequences part within a run of tokens that attend in both directions")
        starts = np.arange(len(self))
        starts[joined] = 0
        return np.maximum.accumulate(starts)

    @cached_property
    def has_branches(self) -> bool:
        follows_parent = self.positions[1:] == self.positions[:-1] + 1
        return bool((~follows_parent & (self.positions[1:] > 0)).any())


def sort_key(ids: NDArray[np.integer]) -> bytes:
    """Sorts token sequences as a dictionary sorts words."""
    return (ids.astype(np.int64) ^ np.int64(-(2**63))).astype(">i8").tobytes()  # the sign flipped, as bytes have none


def common_prefix(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def forest_size(sequences: Sequence[NDArray[np.integer]]) -> int:
    """Counts the tokens in the forest of these sequences, without building it."""
    ordered = sorted(sequences, key=sort_key)
    return sum(map(len, ordered)) - sum(map(common_prefix, ordered, ordered[1:]))
