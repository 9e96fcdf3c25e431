"""The autograd function around `attention.cpp`."""

import ctypes
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunecli.kernels.cpu.library import address
from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.tiled_attention import BLOCK

MOST_WIDTH = 256
_MOST_SHARES = 8  # each has its own sums for all keys and values


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("tokens", "present", "heads", "key_heads", "width")),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
        *((name, ctypes.c_void_p) for name in ("positions", "horizons", "visible_from", "subtree_ends")),
        *((name, ctypes.c_void_p) for name in ("query", "key", "value", "packed")),
    )


def tree_of(forest: Forest, window: Window, wanted: Tensor | None) -> Tensor:
    """Returns the four rows of `_Attention` that say which token sees which. One that isn't wanted sees no ancestor."""
    forest = forest.padded(BLOCK)
    horizons = window.horizons(forest.positions)
    if wanted is not None:
        horizons = np.where(np.isin(np.arange(len(forest)), wanted.numpy()), horizons, forest.positions)
    rows = forest.positions, horizons, forest.visible_from(window), forest.subtree_ends
    return torch.from_numpy(np.stack(rows).astype(np.int32))


def _run(ctx: Any, kernel: str, states: list[Tensor], *arguments: Tensor | int) -> None:
    query, key, value = states
    library, tree, scale, softcap = ctx.settings
    tokens, dtype = tree.shape[1], torch.float32 if library.target.multiplier == "fp32" else key.dtype
    packed = key.new_empty(3, tokens, *key.shape[1:], dtype=dtype)
    tensors = map(address, (*tree, query, key, value, packed))
    sizes = tokens, *query.shape[:2], *key.shape[1:]
    library.call(kernel, _Attention(*sizes, scale, softcap or 0, *tensors), *arguments)


def _shares(key_heads: int) -> int:
    """Returns into how many tasks each key head's backward pass is cut, to keep the threads evenly busy."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, key_heads), math.ceil(2 * threads / key_heads), _MOST_SHARES)


def _padded(states: Tensor) -> Tensor:
    extra = -states.shape[-1] % BLOCK
    return (nn.functional.pad(states, (0, extra)) if extra else states).contiguous()


class NativeAttention(torch.autograd.Function):
    """Takes and returns [tokens, heads, width]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any) -> Tensor:
        (library, buffers, tree, scale, softcap), (tokens, heads, width) = settings, query.shape
        assert tokens + -tokens % BLOCK == tree.shape[1] and width <= MOST_WIDTH and heads % key.shape[1] == 0
        assert key.shape == value.shape == (tokens, key.shape[1], width)
        ctx.settings = library, tree, scale, softcap
        states = [_padded(each) for each in (query, key, value)]
        output = buffers.empty(states[0].shape, query.dtype, states[0][0].numel())
        log_masses = query.new_empty(heads, tree.shape[1], dtype=torch.float32)
        _run(ctx, "attend", states, output, log_masses)
        sunk = None  # [heads, tokens]: the share of each softmax that goes to its sink
        if sinks is not None:  # the backward kernel needs no more than the output and the denominators that they make
            bits = sinks.float()[:, None] * math.log2(math.e)
            whole = torch.logaddexp2(log_masses, bits)
            output.mul_((log_masses - whole).exp2_().T[:tokens, :, None])
            log_masses, sunk = whole, (bits - whole).exp2_()[:, :tokens]
        output = output[..., :width].contiguous().detach()  # not a view, which a model may not change in place
        ctx.save_for_backward(query, key, value, output, log_masses, sunk)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, log_masses, sunk = ctx.saved_tensors
        states = [_padded(each) for each in inputs]
        key, gradients = states[1], [torch.empty_like(each) for each in states]
        shares = _shares(key.shape[1])
        sums = key.new_empty(shares, 2, log_masses.shape[1], *key.shape[1:], dtype=torch.float32)
        _run(ctx, "attend_backward", states, _padded(output), log_masses, _padded(d_output), shares, sums, *gradients)
        d_sinks = -(sunk.T * (output.float() * d_output).sum(-1)).sum(0) if ctx.needs_input_grad[3] else None
        return *(each[..., : output.shape[-1]].contiguous() for each in gradients), d_sinks, *[None] * 5
