"""The autograd function around `attention.cpp`."""

import ctypes
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.kernels.cpu.library import Library, address, fields
from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.ops import AttentionSpec
from tunecli.kernels.tiled_attention import BLOCK

_MOST_WIDTH = 256
_MOST_SHARES = 8  # each has its own sums for all keys and values


class _Attention(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int64, "tokens present heads key_heads width stored"),
        *fields(ctypes.c_float, "scale softcap"),
        *fields(ctypes.c_void_p, "positions horizons visible_from subtree_ends query key value packed"),
    )


def suits(width: int, spec: AttentionSpec) -> bool:
    return width <= _MOST_WIDTH and spec.scale > 0


def _tree(forest: Forest, window: Window, wanted: Tensor | None) -> Tensor:
    """Returns the four rows of `_Attention` that say which token sees which. One that isn't wanted sees no ancestor."""
    forest = forest.padded(BLOCK)
    horizons = window.horizons(forest.positions)
    if wanted is not None:
        horizons = np.where(np.isin(np.arange(len(forest)), wanted.numpy()), horizons, forest.positions)
    rows = forest.positions, horizons, forest.visible_from(window), forest.subtree_ends
    return torch.from_numpy(np.stack(rows).astype(np.int32))


def described(spec: AttentionSpec, tokens: int, heads: int, key_heads: int, width: int) -> _Attention:
    """Returns all but the states and the room. It points into the spec's plans."""
    if (name := ("tree", spec.window, spec.wanted is None)) not in spec.plans:
        tree = _tree(spec.forest, spec.window, spec.wanted)
        spec.plans[name] = tree, tree.shape[1], list(map(address, tree))
    _, padded, rows = spec.plans[name]
    assert tokens + -tokens % BLOCK == padded and width <= _MOST_WIDTH and heads % key_heads == 0
    sizes = padded, tokens, heads, key_heads, width + -width % BLOCK, width
    return _Attention(*sizes, spec.scale, spec.softcap or 0, *rows)


def _run(library: Library, kernel: str, forest: _Attention, states: list[Tensor], *arguments: Tensor | int) -> None:
    dtype = torch.float32 if library.target.multiplier == "fp32" else library.dtype
    packed = states[0].new_empty(3, forest.tokens, forest.key_heads, forest.width, dtype=dtype)
    forest.query, forest.key, forest.value, forest.packed = map(address, (*states, packed))
    library.call(kernel, forest, *arguments)


def shares(key_heads: int) -> int:
    """Returns into how many tasks each key head's backward pass is cut, to keep the threads evenly busy."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, key_heads), math.ceil(2 * threads / key_heads), _MOST_SHARES)


class NativeAttention(torch.autograd.Function):
    """Takes and returns [tokens, heads, width]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any) -> Tensor:
        (library, buffers, spec), (tokens, heads, width) = settings, query.shape
        assert key.shape == value.shape == (tokens, key.shape[1], width)
        forest = described(spec, tokens, heads, key.shape[1], width)
        ctx.settings = library, forest, spec
        states = [each.contiguous() for each in (query, key, value)]
        output = buffers.empty(query.shape, query.dtype, heads * width)
        log_masses = query.new_empty(heads, forest.tokens, dtype=torch.float32)
        _run(library, "attend", forest, states, output, log_masses)
        sunk = None  # [heads, tokens]: the share of each softmax that goes to its sink
        if sinks is not None:  # the backward kernel needs no more than the output and the denominators that they make
            bits = sinks.float()[:, None] * math.log2(math.e)
            whole = torch.logaddexp2(log_masses, bits)
            output.mul_((log_masses - whole).exp2_().T[:tokens, :, None])
            log_masses, sunk = whole, (bits - whole).exp2_()[:, :tokens]
        ctx.save_for_backward(*states, output, log_masses, sunk)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (*states, output, log_masses, sunk), (library, forest, _) = ctx.saved_tensors, ctx.settings
        gradients, count = [torch.empty_like(each) for each in states], shares(forest.key_heads)
        sums = output.new_empty(count, 2, forest.tokens, forest.key_heads, forest.width, dtype=torch.float32)
        _run(
            library,
            "attend_backward",
            forest,
            states,
            output,
            log_masses,
            d_output.contiguous(),
            count,
            sums,
            *gradients,
        )
        d_sinks = -(sunk.T * (output.float() * d_output).sum(-1)).sum(0) if ctx.needs_input_grad[3] else None
        return *gradients, d_sinks, None, None, None
