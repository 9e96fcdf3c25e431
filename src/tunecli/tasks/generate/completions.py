"""Answers a server's requests, in the prompt format that was trained."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from tunecli.data.examples import Tokens
from tunecli.data.rows import BadRow, Prompt
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.inference.engine import Engine, cache_capacity
from tunecli.inference.options import InferenceOptions
from tunecli.inference.request import Request
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.base import Completer, Reply, TooLong
from tunecli.tasks.generate.answering import Responder
from tunecli.tasks.generate.constraints import before_stop
from tunecli.tasks.generate.prompts import TrainedPrompts

_DEFAULT_TOKENS = 1024


class ChatCompleter(Completer):
    def __init__(self, trained: TrainedPrompts, limit: int, share: float, scratch: Path, events: Events) -> None:
        model, self._trained, self._catalog = trained.model, trained, trained.encoder.pictures
        self._limit, self._share, self._events = min(limit, model.base.max_length or limit), share, events
        if self._catalog:
            self._catalog.folder = scratch
            with suppress(UserError):  # without a working processor it still answers text
                self._catalog.smallest()  # which has the vision tower loaded
        self._scorer = cast(TokenScorer, model.load_scorer(self._limit, events, tuned=True))
        self.restart()

    def restart(self) -> None:
        capacity = int(cache_capacity(self._scorer) * self._share)
        self.engine = Engine(self._scorer, self._events, capacity, is_shared=True)

    def requests(
        self,
        prompt: Prompt | str | Sequence[int],
        options: InferenceOptions,
        on_reply: Callable[[int, Reply], None],
        *,
        first: int,
        streams: bool,
    ) -> list[Request]:
        if self._catalog:
            self._catalog.keep_only([each.prompt for each in (*self.engine.waiting, *self.engine.running)])
        responder = Responder(self._trained, options, _DEFAULT_TOKENS)
        decoding, tokens = replace(responder.decoding, max_length=self._limit), self._tokens(prompt, responder)
        if not isinstance(prompt, Prompt):  # a bare text has no reasoning to wait for
            decoding = replace(decoding, ends_reasoning=None)
        if tokens.max() >= (vocabulary := len(self._scorer.transformer.get_input_embeddings().weight)):
            raise BadRow(f"the prompt has a token that the model lacks; its ids go up to {vocabulary - 1}")
        if decoding.room(tokens) < 1:
            raise TooLong(f"The prompt has {len(tokens):,} tokens, and with its answer it may have {self._limit:,}.")

        def reply(request: Request) -> Reply:
            answer, is_over = request.answer, request.is_over
            state = answer.stopped if is_over else None, answer.tokens
            if not isinstance(prompt, Prompt):
                text = self._continuation(tokens, answer.ids)
                return Reply("", before_stop(text, options.stop, finished=is_over), [], *state)
            response = responder.parse(tokens, answer, finished=is_over)
            if not (prompt.tools and response.calls):  # until its end, any text may turn out to be a call
                return Reply(response.reasoning, "" if prompt.tools and not is_over else response.answer, [], *state)
            content = response.message["content"].removeprefix(response.output.removesuffix(response.answer))
            return Reply(response.reasoning, content if is_over else "", response.calls * is_over, *state)

        def on_token(number: int, request: Request) -> None:  # it names no request, which would make a cycle
            if streams or request.is_over:
                on_reply(number, reply(request))

        numbers = range(first, first + options.samples)
        return [Request(tokens, decoding, number, partial(on_token, number)) for number in numbers]

    def _tokens(self, prompt: Prompt | str | Sequence[int], responder: Responder) -> Tokens:
        encoder, base = self._trained.encoder, self._trained.model.base
        if isinstance(prompt, Prompt):
            return responder.tokens(prompt)
        if isinstance(prompt, str) and not encoder.wraps_prompts:
            return responder.tokens(Prompt(prompt))
        ids = base.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt
        if not (ids and min(ids) >= 0):
            raise BadRow("the prompt must have tokens, and none with a negative id")
        return np.array([min(each, 2**62) for each in ids])

    def _continuation(self, prompt: Tokens, ids: list[int]) -> str:
        """Decodes after the prompt's last tokens, since some tokenizers drop the space that a text starts with."""
        decode = self._trained.encoder.vocabulary.decode
        start, whole = decode(prompt[-4:]), decode([*prompt[-4:], *ids])
        return whole.removeprefix(start) if whole.startswith(start) else decode(ids)
