"""Variable-length flash attention over a forest, on sm80 and later.

A chain that branches off gets a copy of its ancestors' keys before its own. The kernel aligns its causal mask and its
window with the last key, so it needs no more than that.

These are the two operators under `torch.nn.attention.varlen`, which itself takes no grouped heads before torch 2.13,
and would keep the copies for the backward pass.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunecli.kernels.device import to_device
from tunecli.kernels.gpu.chains import Chain, chains
from tunecli.kernels.ops import AttentionSpec

_MOST_WIDTH = 256
_MOST_KEYS = 2**14  # in one call, or twice the forest's tokens if that is more


@dataclass(frozen=True)
class _Call:
    queries: slice
    keys: Tensor | None  # None if they are the whole forest's, as they lie
    layout: tuple[Tensor, Tensor, int, int]  # the borders of the chains' queries and keys, and the longest of each

    @classmethod
    def of(cls, group: list[Chain], size: int, device: torch.device) -> "_Call":
        queries, keys = [len(chain.tokens) for chain in group], [len(chain.keys) for chain in group]
        borders = to_device(np.pad(np.cumsum([queries, keys], 1), ((0, 0), (1, 0))).astype(np.int32), device)
        is_in_place = sum(queries) == sum(keys) == size
        return cls(
            slice(group[0].tokens[0], group[-1].tokens[-1] + 1),
            None if is_in_place else to_device(np.concatenate([chain.keys for chain in group]), device),
            (borders[0], borders[1], max(queries), max(keys)),
        )

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query[self.queries], *(each if self.keys is None else each[self.keys] for each in (key, value))]


class FlashAttention:
    def __init__(self, *, shared: bool) -> None:
        """With `shared` it takes the forests that have branches, and else the others."""
        self.name = "Flash attention on shared prefixes" if shared else "Flash attention"
        self._shared = shared

    def takes(self, query: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
        width = query.shape[-1]
        fits = query.dtype != torch.float32 and width == value.shape[-1] <= _MOST_WIDTH and width % 8 == 0
        return fits and spec.softcap is None and not spec.window.two_way and spec.forest.has_branches == self._shared

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
        is_causal, options = _options(spec)
        results = [
            torch.ops.aten._flash_attention_forward(
                *call.gather(query, key, value), *call.layout, 0.0, is_causal, False, **options
            )
            for call in _calls(spec, query.device)
        ]
        output, log_masses = (_joined([result[place] for result in results], place) for place in (0, 1))
        if spec.sinks is None:
            return output, log_masses
        # The backward kernel needs no more than the output and the denominators that the sinks make.
        whole = torch.logaddexp(log_masses, spec.sinks.float()[:, None])
        return output.mul_((log_masses - whole).exp_().T[..., None]), whole

    def backward(self, d_output: Tensor, saved: tuple[Tensor, ...], spec: AttentionSpec) -> list[Tensor | None]:
        query, key, value, output, log_masses = saved
        (is_causal, options), calls = _options(spec), _calls(spec, query.device)
        no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
        # A shared key collects from many chains, so its gradient is summed in fp32.
        d_queries, sums = [], None if calls[0].keys is None else key.new_zeros(2, *key.shape, dtype=torch.float32)
        for call in calls:
            d_query, *d_states = torch.ops.aten._flash_attention_backward(
                d_output[call.queries].contiguous(),
                *call.gather(query, key, value),
                output[call.queries],
                log_masses[:, call.queries].contiguous(),
                *call.layout,
                *(0.0, is_causal, *no_dropout),
                **options,
            )
            d_queries.append(d_query)
            if sums is not None and call.keys is not None:
                for total, part in zip(sums, d_states, strict=True):
                    total.index_add_(0, call.keys, part.float())
        d_sinks = None
        if spec.sinks is not None and spec.sinks.requires_grad:
            shares = (spec.sinks.float() - log_masses.T).exp_()
            d_sinks = -(shares * (output.float() * d_output).sum(-1)).sum(0)
        return [_joined(d_queries, 0), *(d_states if sums is None else sums.to(key.dtype)), d_sinks]


def _options(spec: AttentionSpec) -> tuple[bool, dict[str, Any]]:
    reach = spec.window.size - 1 if spec.window.size and not spec.window.chunked else -1
    return reach < 0, {"scale": spec.scale, "window_size_left": reach, "window_size_right": 0}


def _calls(spec: AttentionSpec, device: torch.device) -> list[_Call]:
    if (name := (_Call, spec.window)) not in spec.plans:
        groups: list[list[Chain]] = []
        room = 0
        for chain in chains(spec.forest, spec.window):
            if len(chain.keys) > room:
                groups.append([])
                room = max(_MOST_KEYS, 2 * len(spec.forest))
            groups[-1].append(chain)
            room -= len(chain.keys)
        spec.plans[name] = [_Call.of(group, len(spec.forest), device) for group in groups]
    return spec.plans[name]


def _joined(parts: list[Tensor], dimension: int) -> Tensor:
    return torch.cat(parts, dimension) if len(parts) > 1 else parts[0]
