"""Attention over a forest's chains as the rows of a few padded batches: by SDPA, or else by matmuls.

The backward pass gathers and computes each batch again, so neither copies nor scores are kept.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunecli.kernels.device import to_device
from tunecli.kernels.forest import Indices
from tunecli.kernels.gpu.chains import Chain, chains
from tunecli.kernels.ops import AttentionSpec

_ALIGNMENT = 16  # SDPA copies a mask whose rows aren't a multiple of this
_MOST_SCORES = 2**26  # in a batch, for a kernel that holds them all
_FEWEST_PAIRS = 2**20  # of a query and a key; below this, a batch's launches cost more than its padding
_MOST_KEYS = 2**13  # in a batch, or twice the forest's tokens if that is more
_SHORTEST_CUT = 256


@dataclass(frozen=True)
class _Row:
    chain: Chain
    is_causal: bool  # its ancestors ask too, so that it is an ordinary sequence, which needs no mask

    @property
    def queries(self) -> Indices:
        return self.chain.keys if self.is_causal else self.chain.tokens


@dataclass(frozen=True)
class _Batch:
    queries: Tensor  # [rows, slots]: the token in each
    keys: Tensor
    targets: Tensor  # [rows * slots]: whose output each query's is; one past the forest's end for nobody's
    mask: Tensor | None  # [rows, 1, queries, keys], 0 or -inf; None is causal

    @classmethod
    def of(cls, rows: list[_Row], spec: AttentionSpec, like: Tensor) -> "_Batch":
        forest, device = spec.forest, like.device
        queries, keys = _table([row.queries for row in rows]), _table([row.chain.keys for row in rows])
        is_own = _is_new(queries) & (queries >= np.array([row.chain.tokens[:1] for row in rows]))
        targets, mask = np.where(is_own, queries, len(forest)).ravel(), None
        if not rows[0].is_causal:
            firsts = np.where(_is_new(keys), forest.visible_from(spec.window)[keys], len(forest))
            of_keys = to_device(np.stack([firsts, forest.positions[keys]]), device)[:, :, None, None]
            horizons = spec.window.horizons(forest.positions[queries])
            of_queries = to_device(np.stack([queries, horizons]), device)[:, :, None, :, None]
            is_hidden = (of_queries[0] < of_keys[0]) | (of_keys[1] < of_queries[1])
            mask = like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        return cls(to_device(queries, device), to_device(keys, device), to_device(targets, device), mask)

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [query[self.queries], key[self.keys], value[self.keys]]


def _table(rows: list[Indices]) -> Indices:
    """Pads rows by repeating their last tokens."""
    width = -(-max(map(len, rows)) // _ALIGNMENT) * _ALIGNMENT
    return np.stack([row[np.minimum(np.arange(width), len(row) - 1)] for row in rows])


def _is_new(table: Indices) -> Any:
    return np.diff(table, prepend=-1) > 0


class MatmulAttention:
    """The last resort, which takes everything: soft caps and sinks too."""

    name = "Attention by matmuls"
    holds_scores = True

    def takes(self, query: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
        return True

    def forward(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
        tokens, heads = query.shape[:2]
        output = query.new_empty(tokens + 1, heads, value.shape[-1])
        for batch in self._batches(query, spec):
            output.index_copy_(0, batch.targets, self._run(batch.gather(query, key, value), batch, spec))
        return output[:-1], query.new_empty(heads, tokens, dtype=torch.float32)

    def backward(self, d_output: Tensor, saved: tuple[Tensor, ...], spec: AttentionSpec) -> list[Tensor | None]:
        query, key, value = (each.detach() for each in saved[:3])
        sinks = [spec.sinks] if spec.sinks is not None and spec.sinks.requires_grad else []
        d_output, d_query = (
            nn.functional.pad(d_output, (0, 0, 0, 0, 0, 1)),
            query.new_empty(len(query) + 1, *query.shape[1:]),
        )
        # A shared key collects from many chains, so its gradient is summed in fp32.
        d_key, d_value, *d_sinks = (each.new_zeros(each.shape, dtype=torch.float32) for each in (key, value, *sinks))
        for batch in self._batches(query, spec):
            states = [each.requires_grad_() for each in batch.gather(query, key, value)]
            with torch.enable_grad():
                parts = torch.autograd.grad(self._run(states, batch, spec), states + sinks, d_output[batch.targets])
            d_query.index_copy_(0, batch.targets, parts[0].flatten(0, 1))
            for total, part in zip((d_key, d_value), parts[1:3], strict=True):
                total.index_add_(0, batch.keys.flatten(), part.flatten(0, 1).float())
            if sinks:
                d_sinks[0] += parts[3]
        return [d_query[:-1], d_key.to(key.dtype), d_value.to(value.dtype), d_sinks[0] if sinks else None]

    def _run(self, states: list[Tensor], batch: _Batch, spec: AttentionSpec) -> Tensor:
        query, key, value = (each.transpose(1, 2) for each in states)
        if (group := query.shape[1] // key.shape[1]) > 1:  # or SDPA would leave its memory-efficient kernel
            key, value = (each.repeat_interleave(group, 1) for each in (key, value))
        return self._attend(query, key, value, batch.mask, spec).transpose(1, 2).flatten(0, 1)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, spec: AttentionSpec) -> Tensor:
        """Takes and returns [rows, heads, slots, width]."""
        scores = (query * spec.scale @ key.mT).float()
        if spec.softcap is not None:
            scores = spec.softcap * (scores / spec.softcap).tanh()
        scores = scores + mask
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
        return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value

    def _batches(self, query: Tensor, spec: AttentionSpec) -> list[_Batch]:
        if (name := (_Batch, self.holds_scores, query.shape[1], spec.window)) not in spec.plans:
            most_pairs = _MOST_SCORES // query.shape[1] if self.holds_scores else None
            groups = _group(self._rows(spec, most_pairs), len(spec.forest), most_pairs)
            spec.plans[name] = [_Batch.of(rows, spec, query) for rows in groups]
        return spec.plans[name]

    def _rows(self, spec: AttentionSpec, most_pairs: int | None) -> list[_Row]:
        window, depth = spec.window, int(spec.forest.positions.max()) + 1
        slides = window.size is not None and not window.chunked
        # A masked score is computed like any other, so a long chain is cut where that leaves many out.
        cuts = [window.size] * slides + ([most_pairs // min(depth, 2 * (window.size or depth))] if most_pairs else [])
        longest = max(_SHORTEST_CUT, min(filter(None, cuts), default=0)) if cuts else None
        skips_later_keys = not (self.holds_scores or slides or window.two_way)
        return [
            _Row(chain, skips_later_keys and len(chain.keys) <= 2 * len(chain.tokens))
            for chain in chains(spec.forest, window, longest)
        ]


class SdpaAttention(MatmulAttention):
    """For cards without flash attention, for fp32, for wide heads, and for tokens that see ahead."""

    name = "SDPA"

    def __init__(self, *, holds_scores: bool) -> None:
        self.holds_scores = holds_scores

    def takes(self, query: Tensor, value: Tensor, spec: AttentionSpec) -> bool:
        return spec.softcap is None and spec.sinks is None

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, spec: AttentionSpec) -> Tensor:
        options: dict[str, Any] = {"is_causal": mask is None, "scale": spec.scale}
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)


def _group(rows: list[_Row], tokens: int, most_pairs: int | None) -> list[list[_Row]]:
    """Groups rows of like size. A batch is at most half padding."""
    groups: list[list[_Row]] = []
    queries = keys = needed = 0
    for row in sorted(rows, key=lambda row: (row.is_causal, len(row.queries), len(row.chain.keys)), reverse=True):
        own = len(row.queries) * len(row.chain.keys)
        keys, needed, count = max(keys, len(row.chain.keys)), needed + own, len(groups[-1]) + 1 if groups else 0
        pairs = count * queries * keys
        if (
            not groups
            or row.is_causal != groups[-1][0].is_causal
            or pairs > max(2 * needed, _FEWEST_PAIRS)
            or (most_pairs and pairs > most_pairs)
            or count * keys > max(2 * tokens, _MOST_KEYS)
        ):
            groups.append([])
            queries, keys, needed = len(row.queries), len(row.chain.keys), own
        groups[-1].append(row)
    return groups
