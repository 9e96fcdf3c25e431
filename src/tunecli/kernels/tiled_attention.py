"""Attention over a forest from matmuls and softmax, on any device, in memory linear in the tokens.

Queries go in tiles. Each tile meets only the blocks of keys that hold one of its ancestors, and the backward pass
recomputes its probabilities. PyTorch's own CPU kernel has no way to skip blocks, and a slow backward pass.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.kernels.forest import Forest, Indices, Window

BLOCK = 32  # tiles and runs of keys are multiples of this, which keeps the number of matmul shapes small
TILE = 128


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: list[slice]  # first the runs that every query sees in full, then those that need the mask
    mask: Tensor  # [queries, 1, the last keys], 0 or -inf

    def gather(self, states: Tensor) -> Tensor:
        runs = [states[:, run] for run in self.keys]
        return torch.cat(runs, dim=1) if len(runs) > 1 else runs[0].contiguous()

    def scatter_add(self, total: Tensor, part: Tensor) -> None:
        for run, piece in zip(self.keys, part.split([run.stop - run.start for run in self.keys], 1), strict=True):
            total[:, run].add_(piece)


def plan_tiles(forest: Forest, window: Window, like: Tensor) -> list[Tile]:
    """Returns the tiles of a forest whose size is a multiple of BLOCK. Every layer with this window reuses them."""
    tiles, start = [], 0
    firsts, horizons = forest.visible_from(window), window.horizons(forest.positions)
    while start < len(forest):
        stop = _tile_end(forest, start)
        queries = np.arange(start, stop)[:, None]
        keys = slice(-(-int(np.searchsorted(firsts, stop)) // BLOCK) * BLOCK)
        visible = (firsts[keys] <= queries) & (queries < forest.subtree_ends[keys])  # [queries, keys]
        if window.size is not None:
            visible &= forest.positions[keys] >= horizons[queries]
        by_block = visible.reshape(stop - start, -1, BLOCK)
        full = by_block.all(axis=(0, 2))
        partial = by_block.any(axis=(0, 2)) & ~full
        hidden = torch.from_numpy(~by_block[:, partial].reshape(stop - start, 1, partial.sum() * BLOCK)).to(like.device)
        mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        tiles.append(Tile(slice(start, stop), _runs(np.r_[np.flatnonzero(full), np.flatnonzero(partial)]), mask))
        start = stop
    return tiles


def _tile_end(forest: Forest, start: int) -> int:
    """Ends a tile early where it leaves a long branch, whose keys the later queries would meet in vain."""
    for stop in range(start + BLOCK, min(start + TILE, len(forest)), BLOCK):
        if forest.positions[start] - forest.positions[stop] > TILE:
            return stop
    return min(start + TILE, len(forest))


def _runs(blocks: Indices) -> list[slice]:
    groups = np.split(blocks, np.flatnonzero(np.diff(blocks) != 1) + 1)
    return [slice(int(group[0]) * BLOCK, (int(group[-1]) + 1) * BLOCK) for group in groups]


def _probabilities(
    query: Tensor, keys: Tensor, tile: Tile, softcap: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the tile's attention weights, those of any sinks, and the slope of the soft cap at each score."""
    scores = torch.bmm(query, keys.mT)  # [key heads, queries * group, keys]
    slope = None
    if softcap is not None:
        scores.div_(softcap).tanh_()
        slope = 1 - scores.square()
        scores.mul_(softcap)
    by_query = scores.view(len(scores), len(tile.mask), -1, scores.shape[-1])
    by_query[..., scores.shape[-1] - tile.mask.shape[-1] :].add_(tile.mask)
    if sinks is not None:
        column = sinks.to(scores.dtype).view(len(scores), -1, 1).repeat(1, len(tile.mask), 1)
        scores = torch.cat([scores, column], -1)
    weights = scores.softmax(-1)
    return weights[..., : keys.shape[1]].contiguous(), weights[..., keys.shape[1] :], slope


def _tile_rows(states: Tensor, tile: Tile) -> Tensor:
    """Reshapes [tokens, key heads, group, width] to [key heads, queries * group, width], for one matmul a head."""
    return states[tile.queries].transpose(0, 1).flatten(1, 2)


def _put_rows(states: Tensor, tile: Tile, rows: Tensor) -> None:
    states[tile.queries] = rows.unflatten(1, (len(tile.mask), -1)).transpose(0, 1)


class TiledAttention(torch.autograd.Function):
    """Takes and returns [tokens, heads, width]. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any) -> Tensor:
        tiles, scale, softcap = ctx.settings = settings
        query = query.unflatten(1, (key.shape[1], -1))
        key, value = key.transpose(0, 1) * scale, value.transpose(0, 1)  # [key heads, tokens, width]
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        for tile in tiles:
            weights, *_ = _probabilities(_tile_rows(query, tile), tile.gather(key), tile, softcap, sinks)
            _put_rows(output, tile, torch.bmm(weights, tile.gather(value)))
        ctx.save_for_backward(query, key, value, sinks)
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        tiles, scale, softcap = ctx.settings
        d_output = d_output.unflatten(1, query.shape[1:3])
        d_query = query.new_empty(query.shape)
        # A shared key collects from many tiles, so its gradient is summed in fp32.
        d_key, d_value = (states.new_zeros(states.shape, dtype=torch.float32) for states in (key, value))
        d_sinks = query.new_zeros(query.shape[1:3], dtype=torch.float32) if ctx.needs_input_grad[3] else None
        for tile in tiles:
            rows, d_rows, keys = _tile_rows(query, tile), _tile_rows(d_output, tile), tile.gather(key)
            weights, sunk, slope = _probabilities(rows, keys, tile, softcap, sinks)
            tile.scatter_add(d_value, torch.bmm(weights.mT, d_rows))
            d_weights = torch.bmm(d_rows, tile.gather(value).mT)
            d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            if d_sinks is not None:
                mean = (weights.float() * d_weights).sum(-1, keepdim=True)
                d_sinks -= (sunk * mean).view(len(keys), len(tile.mask), -1).sum(1)
            if slope is not None:
                d_scores.mul_(slope)
            _put_rows(d_query, tile, torch.bmm(d_scores, keys))
            tile.scatter_add(d_key, torch.bmm(d_scores.mT, rows))
        d_key, d_value = (total.transpose(0, 1).to(query.dtype) for total in (d_key.mul_(scale), d_value))
        return (
            d_query.flatten(1, 2),
            d_key,
            d_value,
            d_sinks if d_sinks is None else d_sinks.flatten(),
            None,
            None,
            None,
        )
