"""Cuts a forest into chains, on which kernels for ordinary sequences can run."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
from torch import Tensor

from tunecli.kernels.forest import Forest, Indices, Window
from tunecli.kernels.ops import AttentionSpec


@dataclass(frozen=True)
class Chain:
    """Consecutive tokens, each the child of the one before."""

    tokens: Indices
    keys: Indices  # the ancestors that the first token sees, and then the tokens themselves


def chains(forest: Forest, window: Window, longest: int | None = None) -> Iterator[Chain]:
    """Yields the chains in the forest's order. None crosses the border of a chunk, unless tokens see ahead."""
    positions = forest.positions
    is_start = np.r_[True, positions[1:] != positions[:-1] + 1]
    for period in () if window.two_way else (longest, window.size if window.chunked else None):
        if period:
            is_start |= positions % period == 0
    path = np.empty(positions.max() + 1, np.int64)  # from a root to the latest token
    for start, stop in pairwise([*np.flatnonzero(is_start), len(forest)]):
        depth, tokens = positions[start], np.arange(start, stop)
        path[depth : depth + len(tokens)] = tokens
        yield Chain(tokens, path[max(0, window.horizons(depth)) : depth + len(tokens)].copy())


class AttentionPath(Protocol):
    """One way to attend over a forest. States are [tokens, heads, width], and nothing here is differentiable."""

    name: str

    def takes(self, query: Tensor, value: Tensor, spec: AttentionSpec) -> bool: ...

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
        """Returns the output, and fp32 of [heads, tokens] that it may fill for its own backward pass."""

    def backward(self, d_output: Tensor, saved: tuple[Tensor, ...], spec: AttentionSpec) -> list[Tensor | None]:
        """Returns the gradients of queries, keys, values and sinks. `saved` has `forward`'s inputs and outputs."""
