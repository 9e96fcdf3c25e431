"""`predict` and `chat`: answers in the prompt format, and under the system prompt, that were trained."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from tunecli.api.inputs import Input
from tunecli.api.options import AnswerOptions
from tunecli.api.responding import Responder
from tunecli.api.serving import TargetModels
from tunecli.api.targets import Target
from tunecli.api.training_data import TrainingData
from tunecli.data.findings import plural
from tunecli.data.records import Message, Prompt
from tunecli.errors import UserError
from tunecli.evaluation.decoders import Tokens
from tunecli.evaluation.generation import Answer, stream
from tunecli.evaluation.questions import parse_answer, with_system
from tunecli.events import Events
from tunecli.models.scorer import Scorer

_PREDICT_TOKENS, _CHAT_TOKENS = 256, 1024


class _Prompter:
    def __init__(self, models: TargetModels, options: AnswerOptions, default_tokens: int) -> None:
        self.models = models
        trained = TrainingData(models)
        self.format = trained.prompts
        self.responder = Responder(models, trained, options, default_tokens)
        self.decoding = self.responder.decoding
        self._encoder = with_system(self.models.encoder, None)
        self._system = trained.system if options.system is None else options.system
        # Without markup, what all training prompts opened with can't be told from a system prompt.
        self._may_be_included = options.system is None and not models.target.config.data.system

    def tokens(self, prompt: Prompt) -> Tokens:
        given, system = prompt.input, prompt.system or self._system
        first = given if isinstance(given, str) else given[0]["content"]
        if self._may_be_included and not prompt.system and first.startswith(f"{system}\n\n"):
            system = None
        if isinstance(given, str) and self.format.takes_turns:
            given = [{"role": "user", "content": given}]
        return self._encoder.prompt(given, system=system, tools=prompt.tools).ids

    def too_long(self, tokens: Tokens) -> str:
        return f"it has {len(tokens):,} tokens, which leaves no room in the model's {self.decoding.max_length:,}"


def run_prediction(
    models: TargetModels, inputs: Sequence[Input], options: AnswerOptions, tuned: bool, events: Events
) -> list[dict[str, Any]]:
    """The result of each input, whose values are all None if it has no prompt."""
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
    scorer = models.load_scorer(longest, events, tuned=tuned)
    answers, responses = zip(*prompter.responder.respond(scorer, [*prompts.values()], events), strict=True)
    if cut := [answer for answer in answers if not answer.stopped]:
        is_full = max(len(answer.ids) for answer in cut) < decoding.max_new_tokens
        limit = "the model's own limit" if is_full else f"--max-new-tokens ({decoding.max_new_tokens})"
        events.warn(f"{len(cut):,} of {plural(len(answers), 'answer')} ended at {limit}, unfinished.")
    reasons = prompter.format.reasoning or any(response.reasoning for response in responses)
    has_calls = any(response.calls for response in responses)
    results: dict[int, dict[str, Any]] = {}
    for index, answer, response in zip(prompts, answers, responses, strict=True):
        result: dict[str, Any] = {"output": response.answer if options.only_labels else response.output}
        result |= {"reasoning": response.reasoning, "answer": response.answer} if reasons else {}
        result |= {"tool_calls": [asdict(call) for call in response.calls]} if has_calls else {}
        results[index] = result | {"confidence": answer.probability, "stopped": answer.stopped}
    blank = dict.fromkeys(results[min(results)])
    return [results.get(index, blank) for index in range(len(inputs))]


class Chat:
    """One conversation, which the tuned model and its base can take turns in. One of them is loaded at a time."""

    def __init__(self, target: Target, options: AnswerOptions, tuned: bool, events: Events) -> None:
        self._prompter, self._events = _Prompter(TargetModels(target), options, _CHAT_TOKENS), events
        self._scorer: Scorer | None = None
        self.is_tuned = tuned
        self.turns: list[Message] = []
        if not self._prompter.format.takes_turns:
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
        encoder, written = self._prompter.models.encoder, ""

        def on_token(answer: Answer, is_last: bool) -> None:
            nonlocal written
            text = parse_answer(encoder, tokens, answer.ids, finished=is_last).output
            if not text.startswith(written):  # only its end has shown that it was reasoning
                text = text.removeprefix("<think>").lstrip()
            text = text if is_last else text.rstrip("\ufffd")  # a character may take several tokens
            if len(text) > len(written):
                write(text[len(written) :])
                written = text

        decoding = replace(self._prompter.decoding, seed=random.getrandbits(32))
        answer = stream(self._loaded(), tokens, decoding, on_token)
        self.turns = [*turns, parse_answer(encoder, tokens, answer.ids).message]
        write("\n")
        if not answer.stopped:
            self._events.say(f"(The answer was cut off after {len(answer.ids):,} tokens; see --max-new-tokens.)")

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], Tokens]:
        """The latest turns that leave room for an answer, and their tokens."""
        prompter, decoding = self._prompter, self._prompter.decoding
        wanted = min(decoding.max_new_tokens, (decoding.max_length or 0) // 4)
        kept = turns if prompter.format.takes_turns else turns[-1:]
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
