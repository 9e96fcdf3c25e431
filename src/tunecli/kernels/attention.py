"""Registers forest attention as one of transformers' attention implementations."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tunecli.kernels.device import to_device, without_autocast
from tunecli.kernels.forest import Forest, Window
from tunecli.kernels.ops import AttentionSpec, Ops

IMPLEMENTATION = "tunecli_forest"
_CHECKED_QUERIES = 32


class ForestAttention:
    """Runs attention within one forest, for every layer of a pass."""

    def __init__(self, forest: Forest, ops: Ops, wanted: Tensor | None = None) -> None:
        self.forest, self._ops = forest, ops
        self._wanted, self._skips = wanted, 0  # the tokens that the last layer must compute, if not all
        self.ran_after_skip = False  # as when layers are looped, and then it has read tokens that were left out
        self.positions = torch.from_numpy(forest.positions)
        self.plans: dict[Any, Any] = {}
        self._longest = int(forest.positions.max()) + 1

    def skip_to_wanted(self) -> Tensor | None:
        self._skips += self._wanted is not None
        return self._wanted

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        """Takes and returns [tokens, heads, width]. `options` are those of `spec`."""
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary leaves them in fp32
        with without_autocast(value.device):
            return self._ops.attend(query, key, value, self.spec(*options))

    def spec(
        self,
        window: Window,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> AttentionSpec:
        """Starts a layer's attention. `wanted` is what `skip_to_wanted` has just given the caller."""
        self.ran_after_skip |= self._skips > (wanted is not None)
        if window.size is not None and window.size >= self._longest:
            window = replace(window, size=None, chunked=False)
        return AttentionSpec(self.forest, self.plans, window, scale, softcap, sinks, wanted)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    forest: ForestAttention | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Window):
        raise NotImplementedError("it builds its own attention mask")
    if forest is None:
        raise NotImplementedError("its layers don't hand their arguments on to attention")
    if position_bias is not None:
        raise NotImplementedError("its attention has a position bias")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _retempered(module, query, to_device(forest.positions, query.device))
    return forest(query, key, value, attention_mask, scale, softcap, s_aux)[None], None


def _retempered(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Returns the queries at their positions' temperatures. Llama 4 has taken their places in the row for those."""
    places = torch.stack([positions, torch.arange(len(query), device=query.device)])
    wanted, applied = torch.log1p(torch.floor((places + 1.0) / module.floor_scale)) * module.attn_scale + 1
    return (query * (wanted / applied)[:, None, None]).to(query.dtype)


def placeholder_mask(input_ids: Tensor) -> Tensor:
    """Returns a mask that hides nothing. Without one, transformers waits for the device to look for packed rows."""
    mask = torch.ones_like(input_ids, dtype=torch.bool)
    vars(mask)["is_placeholder"] = True
    return mask


def _mask(
    *,
    config: Any,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Window:
    window = Window(local_size, local_size is not None and local_size == getattr(config, "attention_chunk_size", None))
    if attention_mask is not None and not hasattr(attention_mask, "is_placeholder"):
        return _read_window(mask_function, window, torch.arange(attention_mask.shape[1], device=attention_mask.device))
    if use_vmap or (window.chunked and local_size == getattr(config, "sliding_window", None)):  # it has extra rules
        raise NotImplementedError("its attention mask is more than causal with a window")
    return window


def _read_window(mask_function: Callable[..., Tensor], window: Window, tokens: Tensor) -> Window:
    """Returns the window that the model's own rule amounts to, in a pass whose tokens have types."""

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return mask_function(tokens[0], tokens[0], queries, keys)

    if window.size is None and (reach := int(sees(tokens[-1], tokens).sum())) < len(tokens):
        window = Window(reach)
    joined = nn.functional.pad(sees(tokens[:-1], tokens[1:]), (1, 0))
    starts = tokens.masked_fill(joined, 0).cummax(0).values
    queries = torch.cat([tokens[:: -(-len(tokens) // _CHECKED_QUERIES)], tokens[joined.roll(-1) != joined]])[:, None]
    if (sees(queries, tokens) != ((starts <= queries) & (tokens >= window.horizons(queries)))).any():
        raise NotImplementedError("its attention mask is more than a window and runs of two-way tokens")
    return replace(window, two_way=tuple(tokens[joined].tolist()))


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
