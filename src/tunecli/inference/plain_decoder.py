"""Next-token logits by the model's own pass and cache: the plain twin, and the way for hybrids."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tunecli.data.examples import Tokens
from tunecli.inference.request import Request
from tunecli.scoring.token_scorer import TokenScorer

_CACHE_NAMES = ("past_key_values", "cache_params")  # in transformers 5.17, which ignores `cache`


class PlainDecoder:
    """Batches the prompts that come together and are of one length, since not every model can ignore padding."""

    def __init__(self, scorer: TokenScorer) -> None:
        self._scorer = scorer
        self._places: dict[Request, tuple[_Batch, int]] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(batch.ids.numel() for batch in {batch for batch, _ in self._places.values()})

    def known_tokens(self, prompt: Tokens) -> int:
        return 0

    def start(self, requests: Sequence[Request]) -> Tensor:
        groups, logits = defaultdict(list), dict[Request, Tensor]()
        for request in requests:
            groups[request if request.tokens.min() < 0 else len(request.tokens)].append(request)  # pictures go alone
        for group in groups.values():
            batch = _Batch(self._scorer)
            self._places |= {request: (batch, row) for row, request in enumerate(group)}
            logits |= zip(group, batch.start([request.tokens for request in group]), strict=True)
        return torch.stack([logits[request] for request in requests])

    def advance(self, requests: Sequence[Request]) -> Tensor:
        groups, logits = defaultdict(list), dict[Request, Tensor]()
        for request in requests:
            groups[self._places[request][0]].append(request)
        for batch, group in groups.items():
            rows, tokens = [self._places[each][1] for each in group], [each.answer.ids[-1] for each in group]
            logits |= zip(group, batch.advance(rows, tokens), strict=True)
        return torch.stack([logits[request] for request in requests])

    def release(self, request: Request) -> None:
        del self._places[request]


class _Batch:
    def __init__(self, scorer: TokenScorer) -> None:
        self._scorer = scorer
        takes = inspect.signature(scorer.transformer.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        # Bamba doesn't count positions from its cache. M-RoPE does, with offsets of its own.
        self._gives_positions = "position_ids" in takes and not hasattr(scorer.transformer.base_model, "rope_deltas")
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), "cache")
        self._cache: Any = None
        self._rope_deltas: Any = None  # M-RoPE's offsets, which the model keeps from its latest prompt

    def start(self, prompts: Sequence[Tokens]) -> Tensor:
        """Returns the logits after each prompt, as [rows, vocabulary]."""
        inputs = [self._scorer.sequence_inputs(prompt) for prompt in prompts]
        self.ids = torch.cat([each.pop("input_ids") for each in inputs])
        self._pictures = inputs[0]  # a prompt that has any is alone in its batch
        return self._forward()

    def advance(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Returns the logits of these rows after one more token each. A row that is left out is finished."""
        column = self.ids[:, -1:].clone()  # finished rows repeat their last token
        column[rows, 0] = column.new_tensor(tokens)
        self.ids = torch.cat([self.ids, column], dim=1)
        return self._forward()[rows]

    def _forward(self) -> Tensor:
        inputs = self.ids if self._cache is None else self.ids[:, -1:]
        past = self._pictures if self._cache is None else {self._cache_name: self._cache}
        if self._cache is not None and self._gives_positions:
            past["position_ids"] = torch.full_like(inputs, self.ids.shape[1] - 1)
        if hasattr(wrapper := self._scorer.transformer.base_model, "rope_deltas"):
            wrapper.rope_deltas = self._rope_deltas
        with self._scorer.own_attention():
            output = self._scorer.transformer(input_ids=inputs, use_cache=True, **past, **self._options)
        self._cache = getattr(output, self._cache_name, None)  # a model without one reads everything again
        self._rope_deltas = getattr(wrapper, "rope_deltas", None)
        return output.logits[:, -1]
