"""The one engine that generates, for every command and for training's samples. Requests join and leave at any step."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from tunecli.data.examples import Tokens
from tunecli.events import Events, Progress
from tunecli.inference.cached_decoder import CachedDecoder
from tunecli.inference.plain_decoder import PlainDecoder
from tunecli.inference.request import Answer, Decoding, Request
from tunecli.inference.sampling import sample
from tunecli.kernels.forest import common_prefix
from tunecli.models.devices import free_memory
from tunecli.models.structure import repeated_layers
from tunecli.scoring.token_scorer import TokenScorer

MOST_ROWS = 128
_PROMPT_TOKENS = 4096  # in one pass, after sharing
_SHARED_CPU_TOKENS = 256
_RESERVED_TOKENS = 128  # of an answer, most of which end long before their limit
_CPU_CACHE_BYTES = 2**30


class Engine:
    """Keeps keys and values between requests, so it must not outlive a change of the weights."""

    def __init__(
        self, scorer: TokenScorer, events: Events, capacity: int | None = None, *, is_shared: bool = False
    ) -> None:
        """`capacity` is in tokens. If it `is_shared` by clients, prompts are read in short passes between answers."""
        self.scorer, self._capacity = scorer, cache_capacity(scorer) if capacity is None else capacity
        self._is_shared, self._has_just_read = is_shared, False
        self._pass_tokens = _SHARED_CPU_TOKENS if is_shared and scorer.device.type == "cpu" else _PROMPT_TOKENS
        self._read_so_far: dict[Request, Request] = {}  # for the first that waits, a stand-in that holds its start
        is_fast = scorer.decodes_forests
        self._decoder = CachedDecoder(scorer, self._capacity // 4, events) if is_fast else PlainDecoder(scorer)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self._release(request)

    @torch.no_grad()
    def step(self) -> None:
        """Gives a first token to the waiting requests that fit, or else one more to those that run."""
        while len(self.running) > 1 and self._decoder.cached_tokens + len(self.running) > self._capacity:
            self.waiting.appendleft(self.running[-1])  # it goes on from its answer so far, once there is room
            self._release(self.running[-1])
        for request in self._read_so_far.keys() - set(islice(self.waiting, 1)):
            self._decoder.release(self._read_so_far.pop(request))
        may_read = not (self._is_shared and self._has_just_read and self.running)
        self._has_just_read = may_read and self._read_ahead()
        if self._has_just_read:
            return
        requests = self._admit() if may_read else []
        self._has_just_read = bool(requests)
        self.running += requests
        with self.scorer.autocast(), self.scorer.in_int8():
            logits = self._decoder.start(requests) if requests else self._decoder.advance(self.running)
        requests = requests or list(self.running)
        logits = logits[:, : self.scorer.vocabulary] if self.scorer.teacher else logits
        for request, drawn in zip(requests, sample(logits.float(), requests), strict=True):
            request.add(*drawn)
            if request.on_token:
                request.on_token(request)
            if request.is_over:
                self._release(request)

    def run(self, requests: Sequence[Request]) -> None:
        self.waiting += requests
        while not self.is_idle:
            self.step()

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self._decoder.release(request)

    def _read_ahead(self) -> bool:
        """Reads the next piece of a prompt that is too long for one pass, unless it has pictures."""
        if not (self._is_shared and self.waiting and self.scorer.decodes_forests):
            return False
        request, tokens = self.waiting[0], self.waiting[0].tokens
        known = self._decoder.known_tokens(tokens)
        is_full = self.running and self._decoder.cached_tokens + len(tokens) - known > self._capacity
        if len(tokens) - known <= self._pass_tokens or tokens.min() < 0 or is_full:
            return False
        with self.scorer.autocast(), self.scorer.in_int8():
            self._decoder.start([piece := Request(tokens[: known + self._pass_tokens], request.decoding)])
        if request in self._read_so_far:
            self._decoder.release(self._read_so_far[request])
        self._read_so_far[request] = piece
        return True

    def _admit(self) -> list[Request]:
        """Takes requests in their order, while the cache has room for some of their answers. One always runs."""
        admitted: list[Request] = []
        if not self.waiting or len(self.running) > MOST_ROWS * 3 // 4:  # a pass for one prompt would be mostly overhead
            return admitted
        room = self._capacity - self._decoder.cached_tokens - sum(map(_reserved, self.running))
        new_tokens = 0
        while self.waiting and len(self.running) + len(admitted) < MOST_ROWS:
            prompt = self.waiting[0].tokens
            shared = self._decoder.known_tokens(prompt)
            if admitted and self.scorer.decodes_forests:
                shared = max(shared, common_prefix(admitted[-1].tokens, prompt))
            new_tokens += len(prompt) - shared
            room -= len(prompt) - shared + _reserved(self.waiting[0])
            if (room < 0 and (admitted or self.running)) or (new_tokens > self._pass_tokens and admitted):
                break
            admitted.append(self.waiting.popleft())
        return admitted


def _reserved(request: Request) -> int:
    return min(request.tokens_left, _RESERVED_TOKENS)


def generate(
    scorer: TokenScorer, prompts: Sequence[Tokens], decoding: Decoding, events: Events, task: str = "Answering"
) -> list[Answer]:
    done = 0

    def count(request: Request) -> None:
        nonlocal done
        if request.is_over:
            events.emit(Progress(task, done := done + 1, len(prompts)))

    events.emit(Progress(task, 0, len(prompts)))
    requests = [Request(prompt, decoding, number, count) for number, prompt in enumerate(prompts)]
    # The longest first, so that memory runs out at once or never, and equal prompts together.
    ordered = sorted(requests, key=lambda request: (-len(request.prompt), request.prompt.tobytes()))
    Engine(scorer, events).run(ordered)
    return [request.answer for request in requests]


def cache_capacity(scorer: TokenScorer) -> int:
    """Estimates how many tokens fit in the key-value cache."""
    hidden = scorer.transformer.get_input_embeddings().weight.shape[1]

    def width(config: Any) -> int:
        heads, key_heads = (getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
        if isinstance(heads, int) and isinstance(key_heads, int):
            return key_heads * (getattr(config, "head_dim", None) or hidden // heads)
        return hidden

    per_layer = 2 * max(map(width, scorer.layer_configs)) * scorer.dtype.itemsize
    budget = _CPU_CACHE_BYTES if scorer.device.type == "cpu" else free_memory(scorer.device) // 3
    return budget // (max(len(repeated_layers(scorer.transformer)), 1) * per_layer)
