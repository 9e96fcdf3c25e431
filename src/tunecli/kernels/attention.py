"""Registers forest attention as one of transformers' attention implementations."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tunecli.kernels.forest import Forest
from tunecli.kernels.ops import AttentionSpec, Ops

IMPLEMENTATION = "tunecli_forest"


@dataclass(frozen=True)
class Window:
    """Stands in for the mask that transformers would build, so each layer gets the window that it really has."""

    size: int | None


class ForestAttention:
    """Runs attention within one forest, for every layer of a pass."""

    def __init__(self, forest: Forest, ops: Ops) -> None:
        self._forest, self._ops = forest, ops
        self._plans: dict[Any, Any] = {}
        self._longest = int(forest.positions.max()) + 1

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: Window, scale: float, softcap: float | None = None
    ) -> Tensor:
        """Takes and returns [tokens, heads, width]."""
        size = window.size if window.size is not None and window.size < self._longest else None
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary leaves them in fp32
        with torch.autocast(value.device.type, enabled=False):
            return self._ops.attend(query, key, value, AttentionSpec(self._forest, self._plans, size, scale, softcap))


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
