"""The CUDA back end: variable-length flash attention where nothing is shared, and FlexAttention elsewhere."""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.ops import AttentionSpec, Ops


class CudaOps(Ops):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        forest, plans, window, scale, softcap, sinks = spec
        if "starts" not in plans:
            plans["starts"] = None if forest.has_branches else sequence_starts(forest).to(query.device)
            plans["longest"] = int(forest.positions.max()) + 1
        is_plain = softcap is None and sinks is None and not window.chunked and not window.two_way
        if plans["starts"] is not None and is_plain and value.dtype != torch.float32:
            from torch.nn.attention.varlen import varlen_attn

            starts, longest, reach = plans["starts"], plans["longest"], ((window.size or 0) - 1, 0)
            options: dict[str, Any] = {"scale": scale, "window_size": reach, "enable_gqa": True}
            return cast(Tensor, varlen_attn(query, key, value, starts, starts, longest, longest, **options))
        from torch.nn.attention.flex_attention import AuxRequest

        if window not in plans:
            plans[window] = _block_mask(forest, window, query.device)
        output = _flex_kernel(query.is_cuda)(
            *(states.transpose(0, 1)[None] for states in (query, key, value)),
            score_mod=None if softcap is None else lambda score, *_: softcap * torch.tanh(score / softcap),
            block_mask=plans[window],
            scale=scale,
            enable_gqa=True,
            # Under 128 tokens it would take its decoding kernel, which has no valid block size for grouped heads.
            kernel_options={"BACKEND": "TRITON"},
            return_aux=None if sinks is None else AuxRequest(lse=True),
        )
        if sinks is not None:
            output, extras = output
            output = (output * (extras.lse - sinks[:, None]).sigmoid()[..., None]).to(value.dtype)
        return output[0].transpose(0, 1)


def sequence_starts(forest: Forest) -> Tensor:
    """Returns the sequence borders of a forest without branches, as flash attention takes them."""
    return torch.from_numpy(np.r_[np.flatnonzero(forest.positions == 0), len(forest)].astype(np.int32))


def _block_mask(forest: Forest, window: Window, device: torch.device) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    # As tensors, a new window doesn't recompile the kernel.
    arrays = forest.visible_from(window), forest.subtree_ends, forest.positions, window.horizons(forest.positions)
    firsts, ends, positions, horizons = (torch.from_numpy(array).to(device) for array in arrays)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (firsts[key] <= query) & (query < ends[key]) & (positions[key] >= horizons[query])

    return _compiled(create_block_mask, device.type == "cuda")(visible, None, None, len(forest), len(forest), device)


def _flex_kernel(compiled: bool) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return _compiled(flex_attention, compiled)


@functools.cache
def _compiled(function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    """Compiles a function once. Uncompiled, FlexAttention holds every score, which serves only tests on the CPU."""
    return torch.compile(function, dynamic=True) if compiled else function
