"""Next-token logits for a batch of prompts, one token at a time: a fast decoder and its plain twin."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunecli.data.examples import Tokens
from tunecli.kernels.attention import ForestAttention
from tunecli.kernels.forest import Forest, Window, common_prefix
from tunecli.kernels.tiled_attention import BLOCK
from tunecli.scoring.token_scorer import TokenScorer

_CACHE_NAMES = ("past_key_values", "cache_params")  # in transformers 5.17, which ignores `cache`


class PlainDecoder:
    """Decodes with the model's own pass and cache. Prompts are of one length: not every model can ignore padding."""

    def __init__(self, scorer: TokenScorer) -> None:
        self._scorer = scorer
        takes = inspect.signature(scorer.transformer.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        # Bamba doesn't count positions from its cache. M-RoPE does, with offsets of its own.
        self._gives_positions = "position_ids" in takes and not hasattr(scorer.transformer.base_model, "rope_deltas")
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), "cache")
        self._cache: Any = None

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        """Returns the logits after each prompt, as [rows, vocabulary]."""
        inputs = [self._scorer.sequence_inputs(prompt) for prompt in prompts]
        self._ids = torch.cat([each.pop("input_ids") for each in inputs])
        self._pictures = inputs[0]  # a prompt that has any is alone in its batch
        if hasattr(wrapper := self._scorer.transformer.base_model, "rope_deltas"):
            wrapper.rope_deltas = None  # M-RoPE's offsets, which it keeps from an earlier prompt
        return self._forward()

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Returns the logits of these rows after one more token each. A row that is left out is finished."""
        column = self._ids[:, -1:].clone()  # finished rows repeat their last token
        column[rows, 0] = column.new_tensor(tokens)
        self._ids = torch.cat([self._ids, column], dim=1)
        return self._forward()[rows]

    def _forward(self) -> Tensor:
        inputs = self._ids if self._cache is None else self._ids[:, -1:]
        past = self._pictures if self._cache is None else {self._cache_name: self._cache}
        if self._cache is not None and self._gives_positions:
            past["position_ids"] = torch.full_like(inputs, self._ids.shape[1] - 1)
        with self._scorer.own_attention():
            output = self._scorer.transformer(input_ids=inputs, use_cache=True, **past, **self._options)
        self._cache = getattr(output, self._cache_name, None)  # a model without one reads everything again
        return output.logits[:, -1]


@dataclass
class _Cache:
    """Holds one layer's keys or values."""

    shared: Tensor  # [heads, tokens, width]: of the start that every row has
    own: Tensor  # [rows, heads, slots, width]: of each row's later tokens, from slot 0

    def write(self, slots: Tensor, states: Tensor, size: int) -> None:
        if self.own.shape[2] < size:
            self.own = nn.functional.pad(self.own, (0, 0, 0, size - self.own.shape[2]))
        self.own[torch.arange(len(slots), device=slots.device), :, slots] = states


@dataclass
class _Prefill:
    """Runs forest attention on the prompts, and caches each layer's keys and values."""

    attend: ForestAttention
    shared: Tensor  # [tokens] and [rows, slots]: where they lie in the forest
    own: Tensor
    layers: list[list[_Cache]] = field(default_factory=list)

    @property
    def positions(self) -> Tensor:
        return self.attend.positions

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        self.layers.append([self._keep(key.to(value.dtype)), self._keep(value)])
        return self.attend(query, key, value, *options)

    def _keep(self, states: Tensor) -> _Cache:
        return _Cache(states[self.shared].transpose(0, 1).contiguous(), states[self.own].transpose(1, 2).contiguous())


class _DecodeStep:
    """Attends with one new token a row. The shared prefix takes one matmul for all rows, and is never copied."""

    def __init__(self, layers: list[list[_Cache]], positions: Tensor, shared: int, size: int) -> None:
        self._layers, self._slots, self._size = iter(layers), positions - shared, size
        self.positions, self._keys = positions, torch.arange(shared + size, device=positions.device)
        self._masks: dict[Window, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: Window, *options: Any) -> Tensor:
        scale, softcap, sinks = options
        keys, values = next(self._layers)
        keys.write(self._slots, key.to(value.dtype), self._size)
        values.write(self._slots, value, self._size)
        rows, heads, shared = len(query), key.shape[1], keys.shared.shape[1]

        def times_shared(x: Tensor, matrices: Tensor) -> Tensor:
            return torch.bmm(x.transpose(0, 1).flatten(1, 2), matrices).unflatten(1, (rows, -1)).transpose(0, 1)

        query = (query * scale).to(value.dtype).unflatten(1, (heads, -1))  # [rows, key heads, group, width]
        scores = torch.cat([times_shared(query, keys.shared.mT), query @ keys.own.mT], dim=-1).float()
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        weights = scores.add_(self._mask(window)).softmax(-1)
        if sinks is not None:
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks.view(heads, -1, 1)).sigmoid()
        weights = weights.to(value.dtype)
        mixed = weights[..., shared:] @ values.own + times_shared(weights[..., :shared], values.shared)
        return mixed.flatten(1, 2)

    def _mask(self, window: Window) -> Tensor:
        if window not in self._masks:
            hidden = (self._keys > self.positions[:, None]) | (self._keys < window.horizons(self.positions)[:, None])
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[window]


class ForestDecoder:
    """Runs the prompts as one forest, where the scorer allows: nothing is padded, and a shared prefix runs once."""

    def __init__(self, scorer: TokenScorer) -> None:
        self._scorer = scorer

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        scorer, forest = self._scorer, Forest.of(prompts).padded(BLOCK)
        self._shared = min(common_prefix(prompts[0], prompt) for prompt in prompts)
        self._rows = np.arange(len(prompts))
        self._lengths = np.array([len(prompt) for prompt in prompts])
        self._size = self._room()
        own = np.zeros((len(prompts), self._size), np.int64)  # the mask hides the slots that aren't filled
        for slots, path in zip(own, forest.paths, strict=True):
            slots[: len(path) - self._shared] = path[self._shared :]
        shared = scorer.tensor(forest.paths[0][: self._shared])
        attention = _Prefill(ForestAttention(forest, scorer.ops), shared, scorer.tensor(own))
        self._layers = attention.layers
        inputs = scorer.forest_inputs(forest)
        # Under M-RoPE, a picture takes up fewer positions than it has tokens.
        positions = inputs["position_ids"].flatten(0, -2).amax(0).cpu().numpy()
        self._offsets = np.array([positions[path].max() + 1 - len(path) for path in forest.paths])
        return self._logits(inputs, attention, np.array([path[-1] for path in forest.paths]))

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        # Finished rows leave in bulk: each time copies the cache, and gives the CPU's matmuls a new shape to prepare.
        if len(rows) <= 0.75 * len(self._rows):
            kept = np.searchsorted(self._rows, rows)
            self._rows, self._lengths = self._rows[kept], self._lengths[kept]
            for states in (states for layer in self._layers for states in layer):
                states.own = states.own[self._scorer.tensor(kept)]
        active, ids = np.searchsorted(self._rows, rows), np.zeros(len(self._rows), np.int64)
        ids[active] = tokens
        self._lengths[active] += 1
        self._size = max(self._size, self._room())
        positions = self._lengths - 1
        # A finished row writes over its own last slot, or over the first if it has none.
        slots = self._scorer.tensor(np.maximum(positions, self._shared))
        given = {"input_ids": ids, "position_ids": positions + self._offsets[self._rows]}
        inputs = {name: self._scorer.tensor(values)[None] for name, values in given.items()}
        return self._logits(inputs, _DecodeStep(self._layers, slots, self._shared, self._size), active)

    def _room(self) -> int:
        return ((int(self._lengths.max()) - self._shared) // BLOCK + 1) * BLOCK

    def _logits(self, inputs: dict[str, Any], attention: Any, wanted: Any) -> Tensor:
        scorer = self._scorer
        assert scorer.transform is not None
        hidden = scorer.run_backbone(**inputs, forest=attention)
        head = scorer.transformer.get_output_embeddings()
        if len(hidden) == len(self._rows):  # the rows that wait to leave keep the matmul's shape
            return scorer.transform(head(hidden)[scorer.tensor(wanted)].float())
        return scorer.transform(head(hidden[scorer.tensor(wanted)]).float())
