"""A conversation with a trained model."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from tunecli.data.examples import Tokens
from tunecli.data.rows import Message, Prompt
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.inference.engine import Engine
from tunecli.inference.inputs import about_pictures
from tunecli.inference.options import InferenceOptions
from tunecli.inference.request import Request
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.generate.answering import Responder
from tunecli.tasks.generate.prompts import TrainedPrompts

_CHAT_TOKENS = 1024


class Chat:
    """Holds one conversation, in which the tuned model and its base can take turns. One is loaded at a time."""

    def __init__(self, trained: TrainedPrompts, options: InferenceOptions, events: Events) -> None:
        self._trained, self._responder, self._events = trained, Responder(trained, options, _CHAT_TOKENS), events
        self._engine: Engine | None = None  # which keeps the conversation's keys and values between turns
        self._seeds = random.Random(options.seed)
        self.is_tuned = options.tuned
        self.turns: list[Message] = []
        self.images: list[str] = []  # for the next message
        if not self._trained.format.takes_turns:
            events.say("This model takes plain prompts, not conversations, so each message stands alone.")
        if options.images:
            self.attach(options.images)
        self._load()

    def switch(self, *, tuned: bool) -> None:
        if self._trained.model.target.folder is None:
            raise UserError("This is a plain model, so there is no other to switch to.")
        if tuned != self.is_tuned:
            self._engine, self.is_tuned = None, tuned
            self._load()

    def attach(self, images: Sequence[str]) -> None:
        """Adds pictures to the next message."""
        self._trained.model.require(pictures=images)
        self._responder.tokens(Prompt(about_pictures("", images)))  # refuses one that can't be read
        self.images += images
        if self._engine and not self._engine.scorer.pictures:  # it was loaded without its vision tower
            self._engine = None

    def retry(self, write: Callable[[str], None]) -> None:
        """Replaces the last answer."""
        if not self.turns:
            raise UserError("There is no message to answer again.")
        self._answer(self.turns[:-1], write)

    def reply(self, text: str, write: Callable[[str], None]) -> None:
        """Streams the answer to `write`. If it is interrupted, the conversation stays as it was."""
        self._answer([*self.turns, {"role": "user", "content": about_pictures(text, self.images)}], write)
        self.images = []

    def _answer(self, turns: list[Message], write: Callable[[str], None]) -> None:
        turns, tokens = self._fit_context(turns)
        responder, written = self._responder, ""

        def on_token(request: Request) -> None:
            nonlocal written
            text = responder.parse(tokens, request.answer, finished=request.is_over).output
            if not text.startswith(written):  # only its end has shown that it was reasoning
                text = text.removeprefix("<think>").lstrip()
            if len(text) > len(written):
                write(text[len(written) :])
                written = text

        request = Request(tokens, replace(responder.decoding, seed=self._seeds.getrandbits(32)), on_token=on_token)
        try:
            self._load().run([request])
        except BaseException:  # such as Ctrl-C, which may have left a step half done
            self._engine = self._engine and Engine(self._engine.scorer, self._events)
            raise
        answer = request.answer
        self.turns = [*turns, responder.parse(tokens, answer).message]
        write("\n")
        if not answer.stopped:
            self._events.say(f"(The answer was cut off after {len(answer.ids):,} tokens; see --max-new-tokens.)")

    def _fit_context(self, turns: list[Message]) -> tuple[list[Message], Tokens]:
        """Returns the latest turns that leave room for an answer, and their tokens."""
        responder, decoding = self._responder, self._responder.decoding
        wanted = min(decoding.max_new_tokens, (decoding.max_length or 0) // 4)
        kept = turns if self._trained.format.takes_turns else turns[-1:]
        count = len(kept)
        while True:
            tokens = responder.tokens(Prompt(kept if len(kept) > 1 else kept[0]["content"]))
            if len(kept) == 1 or decoding.room(tokens) >= wanted:
                break
            kept = kept[2:]
        if decoding.room(tokens) < 1:
            raise UserError(f"The message is too long: {responder.too_long(tokens)}.")
        if len(kept) < count:
            self._events.say("(The oldest turns are forgotten, since the model's context is full.)")
        return kept, tokens

    def _load(self) -> Engine:
        if self._engine is None:
            model = self._trained.model
            longest = model.base.max_length or model.config.data.max_length
            scorer = cast(TokenScorer, model.load_scorer(longest, self._events, tuned=self.is_tuned))
            self._engine = Engine(scorer, self._events)
        return self._engine
