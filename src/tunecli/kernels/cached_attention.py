"""Attention for generation: new tokens attend to keys and values that lie in a pool, one slot for each token.

A row of the batch is a list of slots, so rows that start alike hold that start once, and come and go without a copy.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from tunecli.kernels.device import to_device
from tunecli.kernels.forest import Indices, Window

if TYPE_CHECKING:
    from tunecli.kernels.ops import Ops

_MOST_GATHERED = 2**27  # numbers at once, of the keys and values that rows copy and of their scores


class Pool:
    """Holds each layer's keys and values, as [slots, heads, width]. They grow to `size` when they are next used."""

    def __init__(self) -> None:
        self.size = 0
        self._layers: list[list[Tensor]] = []

    def layer(self, index: int, like: Tensor, *shapes: Sequence[int]) -> list[Tensor]:
        if index == len(self._layers):
            self._layers.append([like.new_zeros(self.size, *shape) for shape in shapes])
        if extra := self.size - len(self._layers[index][0]):
            self._layers[index] = [nn.functional.pad(each, (0, 0, 0, 0, 0, extra)) for each in self._layers[index]]
        return self._layers[index]


class CachedPass:
    """Stands where `ForestAttention` does, for one pass. Layers are told apart by the order of their calls."""

    def __init__(
        self, pool: Pool, ops: "Ops", table: Indices, owners: Indices, positions: Indices, device: torch.device
    ) -> None:
        """`table` is [rows, positions] of slots. Each new token has a row in `owners`, and its position there."""
        self.positions = torch.from_numpy(positions)
        self.plans: dict[Any, Any] = {}
        self._pool, self._ops, self._calls, self._owners = pool, ops, 0, owners
        self.table = to_device(table, device)
        self.tokens = to_device(np.stack([owners, positions, table[owners, positions]]), device)  # row, position, slot

    def next_layer(self, like: Tensor, *shapes: Sequence[int]) -> list[Tensor]:
        self._calls += 1
        return self._pool.layer(self._calls - 1, like, *shapes)

    def rewind(self) -> None:
        self._calls = 0

    def write(self, key: Tensor, value: Tensor) -> list[Tensor]:
        keys, values = layer = self.next_layer(value, key.shape[1:], value.shape[1:])
        keys[self.tokens[2]], values[self.tokens[2]] = key.to(value.dtype), value
        return layer

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: Window,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        keys, values = self.write(key, value)
        return self._ops.attend_cached(query.to(value.dtype), keys, values, self, window, scale, softcap, sinks)

    @cached_property
    def by_row(self) -> tuple[Tensor, Tensor]:
        """Returns the tokens as [rows, places], padded with any token, and each token's place among all of those."""
        order, counts = np.argsort(self._owners, kind="stable"), np.bincount(self._owners, minlength=len(self.table))
        places = np.empty_like(order)
        shifts = np.arange(len(counts)) * counts.max() - (counts.cumsum() - counts)
        places[order] = np.arange(len(order)) + np.repeat(shifts, counts)
        tokens = np.zeros((len(counts), counts.max()), np.int64)
        tokens.flat[places] = np.arange(len(order))
        return to_device(tokens, self.table.device), to_device(places, self.table.device)


def gathered_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    step: CachedPass,
    window: Window,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attends by gathering each row's keys and values. It takes and returns [tokens, heads, width]."""
    (tokens, places), width = step.by_row, step.table.shape[1]
    query = query[tokens].unflatten(2, (keys.shape[1], -1)).transpose(1, 2)  # [rows, key heads, places, group, width]
    if window not in step.plans:
        positions, seen = step.tokens[1][tokens][..., None], torch.arange(width, device=query.device)
        step.plans[window] = ((seen <= positions) & (seen >= window.horizons(positions)))[:, None]
    sees, parts = step.plans[window].repeat_interleave(query.shape[3], 2), []
    at_once = max(1, _MOST_GATHERED // (width * (2 * keys[0].numel() + query[0, ..., 0].numel())))
    for rows in (slice(start, start + at_once) for start in range(0, len(query), at_once)):
        own, (key, value) = query[rows], (each[step.table[rows]].transpose(1, 2) for each in (keys, values))
        if softcap is None and sinks is None:
            parts.append(
                nn.functional.scaled_dot_product_attention(own.flatten(2, 3), key, value, sees[rows], scale=scale)
            )
            continue
        scores = scale * own.flatten(2, 3).float() @ key.mT.float()
        scores = (scores if softcap is None else softcap * (scores / softcap).tanh()).where(sees[rows], -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:
            each_sink = sinks.view(keys.shape[1], -1, 1).repeat(1, own.shape[2], 1)
            weights *= (scores.logsumexp(-1, keepdim=True) - each_sink).sigmoid()
        parts.append(weights.to(value.dtype) @ value)
    return torch.cat(parts).unflatten(2, query.shape[2:4]).transpose(1, 2).flatten(2, 3).flatten(0, 1)[places]
