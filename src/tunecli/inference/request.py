"""What is asked of the engine, and what it answers."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunecli.data.examples import Tokens

# For each start of an allowed answer, the tokens that may follow it.
Trie = dict[tuple[int, ...], list[int]]
Condition = Callable[[list[int]], bool]  # on the tokens of an answer so far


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
    has_stop_string: Condition | None = None
    grammar: Any = None  # an llguidance matcher at its start, which each answer copies
    ends_reasoning: Condition | None = None  # if the grammar holds only from then on
    measures_entropy: bool = False

    def room(self, prompt: Tokens) -> int:
        return min(self.max_new_tokens, self.max_length - len(prompt)) if self.max_length else self.max_new_tokens


@dataclass
class Answer:
    ids: list[int] = field(default_factory=list)  # without the stop token
    stop_id: int | None = None
    stopped: bool = False  # at a stop token or string, and not at a limit
    logprob: float = 0.0  # the model's own, stop token included: before temperature, and among all answers
    entropy: float = 0.0  # summed over its tokens, at the temperature

    @property
    def tokens(self) -> int:
        return len(self.ids) + (self.stop_id is not None)


class Request:
    """One answer to one prompt. Its draws follow from the seed and its `number`, whatever else is in the batch."""

    def __init__(
        self, prompt: Tokens, decoding: Decoding, number: int = 0, on_token: Callable[["Request"], None] | None = None
    ) -> None:
        self.prompt, self.decoding, self.on_token = np.asarray(prompt), decoding, on_token
        self.answer, self.is_over = Answer(), False
        self.draws = np.random.default_rng([decoding.seed, number])
        self._matcher = decoding.grammar.deep_copy() if decoding.grammar and not decoding.ends_reasoning else None

    @property
    def tokens(self) -> Tokens:
        """Returns the prompt, and the answer so far."""
        return np.r_[self.prompt, self.answer.ids] if self.answer.ids else self.prompt

    @property
    def tokens_left(self) -> int:
        return self.decoding.room(self.prompt) - len(self.answer.ids)

    def allowed_tokens(self, vocabulary: int) -> Any:
        """Returns which tokens may come next, or None for all."""
        decoding = self.decoding
        if self._matcher:
            known = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:vocabulary] > 0
            return np.pad(known, (0, vocabulary - len(known)))  # a head may have more rows than there are tokens
        if decoding.allowed is None and not decoding.grammar:
            return None
        is_allowed = np.full(vocabulary, decoding.allowed is None)
        if decoding.allowed is None:  # it is still reasoning, and its answer is yet to come
            is_allowed[list(decoding.stop_ids)] = False
        else:
            is_allowed[decoding.allowed[tuple(self.answer.ids)]] = True
        return is_allowed

    def add(self, token: int, logprob: float, entropy: float = 0.0) -> None:
        answer, decoding = self.answer, self.decoding
        answer.logprob += logprob
        answer.entropy += entropy
        if self._matcher and self._matcher.is_error():  # it has met a limit of its own, and the answer is unfinished
            self.is_over = True
        elif token in decoding.stop_ids:
            answer.stop_id, answer.stopped, self.is_over = token, True, True
        else:
            answer.ids.append(token)
            if self._matcher:
                self._matcher.consume_token(token)
            elif decoding.ends_reasoning and decoding.ends_reasoning(answer.ids):
                self._matcher = decoding.grammar.deep_copy()
            answer.stopped = bool(decoding.has_stop_string and decoding.has_stop_string(answer.ids))
            self.is_over = answer.stopped or self.tokens_left < 1
