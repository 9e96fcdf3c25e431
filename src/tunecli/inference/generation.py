"""Generates answers to prompts. An answer doesn't depend on the others in its batch."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tunecli.data.examples import Tokens
from tunecli.events import Events, Progress
from tunecli.inference.decoders import ForestDecoder, PlainDecoder
from tunecli.kernels.forest import common_prefix
from tunecli.models.devices import free_memory
from tunecli.models.structure import repeated_layers
from tunecli.scoring.token_scorer import TokenScorer

_MOST_ROWS = 128
_PROMPT_TOKENS = 4096  # in one pass, after sharing
_CPU_CACHE_BYTES = 2**30

# For each start of an allowed answer, the tokens that may follow it.
Trie = dict[tuple[int, ...], list[int]]


def build_trie(answers: Iterable[Sequence[int]]) -> Trie:
    """Builds the trie of the allowed answers, each of which ends in a stop token."""
    following: dict[tuple[int, ...], set[int]] = {}
    for answer in answers:
        for length, token in enumerate(answer):
            following.setdefault(tuple(answer[:length]), set()).add(token)
    return {start: sorted(tokens) for start, tokens in following.items()}


@dataclass(frozen=True)
class Decoding:
    stop_ids: Collection[int]
    max_new_tokens: int
    max_length: int | None = None  # the model's limit, for prompt and answer together
    temperature: float = 0.0  # at 0 the likeliest token is taken, and the settings for sampling do nothing
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    allowed: Trie | None = None

    def room(self, prompt: Tokens) -> int:
        return min(self.max_new_tokens, self.max_length - len(prompt)) if self.max_length else self.max_new_tokens


@dataclass
class Answer:
    ids: list[int] = field(default_factory=list)  # without the stop token
    stop_id: int | None = None  # None if it ended at a limit
    logprob: float = 0.0  # the model's own, stop token included: before temperature, and among all answers

    @property
    def stopped(self) -> bool:
        return self.stop_id is not None


def generate(
    scorer: TokenScorer, prompts: Sequence[Tokens], decoding: Decoding, events: Events, task: str = "Answering"
) -> list[Answer]:
    answers, done = [Answer() for _ in prompts], 0

    def count(answer: Answer, is_last: bool) -> None:
        nonlocal done
        done += is_last
        if is_last:
            events.emit(Progress(task, done, len(prompts)))

    events.emit(Progress(task, 0, len(prompts)))
    for batch in _batches(scorer, prompts, decoding):
        _decode(scorer, {index: (prompts[index], answers[index]) for index in batch}, decoding, count)
    return answers


def stream(scorer: TokenScorer, prompt: Tokens, decoding: Decoding, on_token: Callable[[Answer, bool], None]) -> Answer:
    """Generates one answer. `on_token` gets the answer so far, and whether it is over."""
    answer = Answer()
    _decode(scorer, {0: (prompt, answer)}, decoding, on_token)
    return answer


@torch.no_grad()
def _decode(
    scorer: TokenScorer,
    batch: dict[int, tuple[Tokens, Answer]],
    decoding: Decoding,
    on_token: Callable[[Answer, bool], None],
) -> None:
    prompts, answers = zip(*batch.values(), strict=True)
    draws = [np.random.default_rng([decoding.seed, index]) for index in batch]  # a row's own, whatever its batch
    decoder = ForestDecoder(scorer) if scorer.decodes_forests else PlainDecoder(scorer)
    rows = list(range(len(batch)))
    with scorer.autocast():
        logits = decoder.start(prompts)
    while True:
        logprobs = logits.float().log_softmax(-1)
        chosen = sample_tokens(logprobs, [answers[row] for row in rows], [draws[row] for row in rows], decoding)
        scores, going_on = logprobs.gather(1, chosen[:, None])[:, 0].tolist(), {}
        for row, token, score in zip(rows, chosen.tolist(), scores, strict=True):
            answer = answers[row]
            answer.logprob += score
            answer.stop_id = token if token in decoding.stop_ids else None
            if not answer.stopped:
                answer.ids.append(token)
                if len(answer.ids) < decoding.room(prompts[row]):
                    going_on[row] = token
            on_token(answer, row not in going_on)
        if not (rows := list(going_on)):
            return
        with scorer.autocast():
            logits = decoder.advance(rows, list(going_on.values()))


def sample_tokens(
    logprobs: Tensor, answers: list[Answer], draws: list[np.random.Generator], decoding: Decoding
) -> Tensor:
    if decoding.allowed is not None:
        is_allowed = np.zeros(logprobs.shape, np.bool_)
        for row, answer in zip(is_allowed, answers, strict=True):
            row[decoding.allowed[tuple(answer.ids)]] = True
        logprobs = logprobs.where(torch.from_numpy(is_allowed).to(logprobs.device), -torch.inf)
    if not decoding.temperature:
        return logprobs.argmax(-1)
    scores = (logprobs - logprobs.amax(-1, keepdim=True)) / max(decoding.temperature, 1e-30)
    if decoding.top_k:
        scores = TopKLogitsWarper(decoding.top_k)(None, scores)
    if decoding.top_p and decoding.top_p < 1:
        scores = TopPLogitsWarper(decoding.top_p)(None, scores)
    cumulative = scores.softmax(-1).cpu().double().cumsum(-1)
    thresholds = cumulative.new_tensor([[1 - draw.random()] for draw in draws]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds)[:, 0].to(logprobs.device)


def _batches(scorer: TokenScorer, prompts: Sequence[Tokens], decoding: Decoding) -> Iterator[list[int]]:
    """Yields batches of prompts of like length, the longest first, so that memory runs out at once or never."""
    batch: list[int] = []
    shared, cached_tokens = 0, _cached_tokens(scorer)
    for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
        if batch:
            longest, rows = prompts[batch[0]], len(batch) + 1
            shared = min(shared, common_prefix(longest, prompts[index])) if scorer.decodes_forests else 0
            own = len(longest) - shared
            if (
                rows > _MOST_ROWS
                or rows * own > _PROMPT_TOKENS
                or rows * (own + decoding.max_new_tokens) > cached_tokens
                or not (scorer.decodes_forests or _are_alike(longest, prompts[index]))
            ):
                yield batch
                batch = []
        if not batch:
            shared = len(prompts[index])
        batch.append(index)
    if batch:
        yield batch


def _are_alike(first: Tokens, second: Tokens) -> bool:
    """Tells whether the plain decoder can take both prompts at once: as long as each other, and without pictures."""
    return len(first) == len(second) and min(first.min(), second.min()) >= 0


def _cached_tokens(scorer: TokenScorer) -> int:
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
