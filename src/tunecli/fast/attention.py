"""Forest attention as a transformers attention implementation, with a kernel for each kind of device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tunecli.fast.forest import Forest
from tunecli.fast.native.ops import NativeOps
from tunecli.fast.ops import Ops
from tunecli.fast.tiled_attention import Tile, plan_tiles, tiled_attention

IMPLEMENTATION = "tunecli_forest"

# "cuda" is variable-length flash attention where nothing is shared, and FlexAttention elsewhere.
Kernel = Literal["tiled", "cuda"]


@dataclass(frozen=True)
class Window:
    """Stands in for the mask that transformers would build, so each layer gets the window that it really has."""

    size: int | None


class ForestAttention:
    """Attention within one forest. Plans are made once and serve every layer."""

    def __init__(self, forest: Forest, kernel: Kernel, ops: Ops) -> None:
        self._native = ops if isinstance(ops, NativeOps) else None
        self.forest = forest
        self.kernel = kernel
        self._tiles: dict[int | None, list[Tile]] = {}
        self._block_masks: dict[int | None, Any] = {}
        self._starts: Tensor | None = None
        self._has_branches = forest.has_branches
        self._longest = int(forest.positions.max()) + 1

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: Window, scale: float, softcap: float | None = None
    ) -> Tensor:
        """[tokens, heads, width] in and out."""
        size = window.size if window.size is not None and window.size < self._longest else None
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary leaves them in fp32
        with torch.autocast(value.device.type, enabled=False):
            if self.kernel == "tiled":
                if self._native and softcap is None and self._native.attends(query, key, value):
                    return self._native.attend(query, key, value, self.forest, size, scale)
                if size not in self._tiles:
                    self._tiles[size] = plan_tiles(self.forest, size, value)
                return tiled_attention(query, key, value, self._tiles[size], scale, softcap)
            if self._has_branches or softcap is not None or value.dtype == torch.float32:
                return self._flex(query, key, value, size, scale, softcap)
            return self._varlen(query, key, value, size, scale)

    def _varlen(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        if self._starts is None:
            self._starts = sequence_starts(self.forest).to(query.device)
        starts, longest, reach = self._starts, self._longest, (-1 if window is None else window - 1, 0)
        output = varlen_attn(
            query, key, value, starts, starts, longest, longest, scale=scale, window_size=reach, enable_gqa=True
        )
        assert isinstance(output, Tensor)
        return output

    def _flex(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, softcap: float | None
    ) -> Tensor:
        if window not in self._block_masks:
            self._block_masks[window] = _block_mask(self.forest, window, query.device)
        output = _flex_kernel(query.is_cuda)(
            *(states.transpose(0, 1)[None] for states in (query, key, value)),
            score_mod=None if softcap is None else lambda score, *_: softcap * torch.tanh(score / softcap),
            block_mask=self._block_masks[window],
            scale=scale,
            enable_gqa=True,
            # Under 128 tokens it would take its decoding kernel, which has no valid block size for grouped heads.
            kernel_options={"BACKEND": "TRITON"},
        )
        return output[0].transpose(0, 1)


def sequence_starts(forest: Forest) -> Tensor:
    """The borders of a forest without branches, as flash attention takes them."""
    return torch.from_numpy(np.r_[np.flatnonzero(forest.positions == 0), len(forest)].astype(np.int32))


def _block_mask(forest: Forest, window: int | None, device: torch.device) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    ends, positions = (torch.from_numpy(array).to(device) for array in (forest.subtree_ends, forest.positions))
    # As a tensor, a new window doesn't recompile the kernel.
    reach = torch.tensor(len(forest) if window is None else window, device=device)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < reach)

    return _compiled(create_block_mask, device.type == "cuda")(visible, None, None, len(forest), len(forest), device)


def _flex_kernel(compiled: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return _compiled(flex_attention, compiled)


@functools.cache
def _compiled(function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    """Uncompiled, FlexAttention holds every score, which serves only to test it on the CPU."""
    return torch.compile(function, dynamic=True) if compiled else function


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    forest: ForestAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Window):
        raise NotImplementedError("it builds its own attention mask")
    if any(extras.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has sinks or a position bias")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return forest(query, key, value, attention_mask, scale, softcap)[None], None


def _mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window:
    if use_vmap or getattr(config, "attention_chunk_size", None):  # use_vmap marks a mask with extra rules
        raise NotImplementedError("its attention mask is more than causal with a sliding window")
    return Window(local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
