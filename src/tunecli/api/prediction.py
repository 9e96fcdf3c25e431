"""`predict` and `chat`: answers in the prompt format, and under the system prompt, that were trained."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tunecli.api.inputs import Input
from tunecli.api.lessons import Lessons
from tunecli.api.options import AnswerOptions
from tunecli.api.serving import TargetModels
from tunecli.api.targets import Target
from tunecli.data.findings import plural
from tunecli.data.records import Message, Prompt
from tunecli.errors import UserError
from tunecli.evaluation.decoders import Tokens
from tunecli.evaluation.generation import Answer, generate, stream
from tunecli.evaluation.questions import final_answer, shown, with_system
from tunecli.events import Events
from tunecli.models.scorer import Scorer

_PREDICT_TOKENS, _CHAT_TOKENS = 256, 1024


class _Prompter:
    def __init__(self, models: TargetModels, options: AnswerOptions, default_tokens: int) -> None:
        self.models = models
        self.lessons = Lessons(self.models)
        labels = self.lessons.required_labels() if options.only_labels else None
        self.decoding = self.models.decoding(options.max_new_tokens or default_tokens, options.temperature, labels)
        self._encoder = with_system(self.models.encoder, None)
        self._system = self.lessons.system if options.system is None else options.system
        # Without markup, what all training prompts opened with can't be told from a system prompt.
        self._may_be_included = options.system is None and not models.target.config.data.system

    def tokens(self, prompt: Prompt) -> Tokens:
        given, system = prompt.input, prompt.system or self._system
        first = given if isinstance(given, str) else given[0]["content"]
        if self._may_be_included and not prompt.system and first.startswith(f"{system}\n\n"):
            system = None
        if isinstance(given, str) and self.lessons.takes_turns:
            given = [{"role": "user", "content": given}]
        return self._encoder.prompt(given, system=system, tools=prompt.tools).ids

    def text(self, answer: Answer) -> str:
        return self._encoder.vocabulary.decode(answer.ids)

    def too_long(self, tokens: Tokens) -> str:
        return f"it has {len(tokens):,} tokens, which leaves no room in the model's {self.decoding.max_length:,}"


def run_prediction(
    models: TargetModels, inputs: Sequence[Input], options: AnswerOptions, tuned: bool, events: Events
) -> list[dict[str, Any]]:
    """The output, confidence and `stopped` of each input; all None for one that has no prompt."""
    prompter, prompts = _Prompter(models, options, _PREDICT_TOKENS), {}
    decoding = prompter.decoding
    for index, item in enumerate(inputs):
        if item.prompt:
            try:
                prompts[index] = prompter.tokens(item.prompt)
            except UserError as error:
                raise UserError(f"{item.place}: {error}") from error
            if decoding.room(prompts[index]) < 1:
                raise UserError(f"{item.place}: {prompter.too_long(prompts[index])}. Shorten it.")
    longest = max(map(len, prompts.values())) + decoding.max_new_tokens
    answers = generate(prompter.models.load_scorer(longest, events, tuned=tuned), [*prompts.values()], decoding, events)
    if cut := [answer for answer in answers if not answer.stopped]:
        is_full = max(len(answer.ids) for answer in cut) < decoding.max_new_tokens
        limit = "the model's own limit" if is_full else f"--max-new-tokens ({decoding.max_new_tokens})"
        events.warn(f"{len(cut):,} of {plural(len(answers), 'answer')} ended at {limit}, unfinished.")
    results: list[dict[str, Any]] = [dict.fromkeys(("output", "confidence", "stopped")) for _ in inputs]
    for index, answer in zip(prompts, answers, strict=True):
        text = (final_answer if options.only_labels else shown)(prompter.text(answer))
        results[index] = {"output": text, "confidence": answer.probability, "stopped": answer.stopped}
    return results


class Chat:
    """One conversation, which the tuned model and its base can take turns in. One of them is loaded at a time."""

    def __init__(self, target: Target, options: AnswerOptions, tuned: bool, events: Events) -> None:
        self._prompter, self._events = _Prompter(TargetModels(target), options, _CHAT_TOKENS), events
        self._scorer: Scorer | None = None
        self.is_tuned = tuned
        self.turns: list[Message] = []
        if not self._prompter.lessons.takes_turns:
            events.say("This model takes plain prompts, not conversations, so each message stands alone.")
        self._loaded()

    def switch(self, *, tuned: bool) -> None:
        if self._prompter.models.target.folder is None:
            raise UserError("This is a plain model, so there is no other to switch to.")
        if tuned != self.is_tuned:
            self._scorer, self.is_tuned = None, tuned
            self._loaded()

    def retry(self, write: Callable[[str], None]) -> None:
        """Replace the last answer."""
        if not self.turns:
            raise UserError("There is no message to answer again.")
        self._answer(self.turns[:-1], write)

    def reply(self, text: str, write: Callable[[str], None]) -> None:
        """`write` gets the answer piece by piece. If it is interrupted, the conversation stays as it was."""
        self._answer([*self.turns, {"role": "user", "content": text}], write)

    def _answer(self, turns: list[Message], write: Callable[[str], None]) -> None:
        turns, tokens = self._fitted(turns)
        written = ""

        def on_token(answer: Answer, is_last: bool) -> None:
            nonlocal written
            text = shown(self._prompter.text(answer))
            text = text if is_last else text.rstrip("\ufffd")  # a character may take several tokens
            if len(text) > len(written):
                write(text[len(written) :])
                written = text

        decoding = replace(self._prompter.decoding, seed=random.getrandbits(32))
        answer = stream(self._loaded(), tokens, decoding, on_token)
        self.turns = [*turns, {"role": "assistant", "content": shown(self._prompter.text(answer))}]
        write("\n")
        if not answer.stopped:
            self._events.say(f"(The answer was cut off after {len(answer.ids):,} tokens; see --max-new-tokens.)")

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], Tokens]:
        """The latest turns that leave room for an answer, and their tokens."""
        prompter, decoding = self._prompter, self._prompter.decoding
        wanted = min(decoding.max_new_tokens, (decoding.max_length or 0) // 4)
        kept = turns if prompter.lessons.takes_turns else turns[-1:]
        count = len(kept)
        while True:
            tokens = prompter.tokens(Prompt(kept if len(kept) > 1 else kept[0]["content"]))
            if len(kept) == 1 or decoding.room(tokens) >= wanted:
                break
            kept = kept[2:]
        if decoding.room(tokens) < 1:
            raise UserError(f"The message is too long: {prompter.too_long(tokens)}.")
        if len(kept) < count:
            self._events.say("(The oldest turns are forgotten, since the model's context is full.)")
        return kept, tokens

    def _loaded(self) -> Scorer:
        if self._scorer is None:
            models = self._prompter.models
            longest = models.base.max_length or models.target.config.data.max_length
            self._scorer = models.load_scorer(longest, self._events, tuned=self.is_tuned)
        return self._scorer
