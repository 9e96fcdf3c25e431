"""Reads the prompts and answers of stored examples back from their tokens."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

import numpy as np

from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import Tokens
from tunecli.data.rows import Completion, Conversation, Message
from tunecli.data.tokenize.encoder import TRANSCRIBED, ChatEncoder
from tunecli.data.tokenize.responses import Response, ToolCall
from tunecli.data.tokenize.saved_template import trained_context
from tunecli.data.tokenize.template import MARK, OTHER_MARK, QUESTION
from tunecli.data.tokenize.vocabulary import Passage
from tunecli.errors import UserError
from tunecli.evaluation.labels import closed_set
from tunecli.kernels.forest import common_prefix
from tunecli.tasks.generate.constraints import before_stop

_PROMPT_END = 32  # tokens: enough to hold the opening of a reasoning block


@dataclass(frozen=True)
class Question:
    prompt: Tokens
    answer: Tokens  # without its stop token

    def response(self, encoder: ChatEncoder) -> Response:
        return parse_answer(encoder, self.prompt, self.answer)


def parse_answer(
    encoder: ChatEncoder, prompt: Tokens, ids: Iterable[int], *, finished: bool = True, stops: Sequence[str] = ()
) -> Response:
    decode = encoder.vocabulary.decode
    text = before_stop(decode(ids), stops, finished=finished)
    return encoder.parser.parse(text, decode(prompt[-_PROMPT_END:]), finished=finished)


def parse_turn(encoder: ChatEncoder, turn: Message) -> Response:
    """Reads an answer that a row has as a turn, and not as tokens."""
    response = encoder.parser.parse(turn["content"])
    if calls := [call["function"] for call in turn.get("tool_calls", ())]:
        parsed, text = (
            [ToolCall(call["name"], call["arguments"]) for call in calls],
            json.dumps(calls, ensure_ascii=False),
        )
        return replace(response, answer=text, output=text, calls=parsed)
    return response


def expected_response(examples: ExampleSet, index: int, encoder: ChatEncoder, *, first_only: bool) -> Response | None:
    if not examples.store.kind.has_targets:
        row = examples[index].row
        return parse_turn(encoder, row.expected) if row and row.expected else None
    question = find_question(examples, index, first_only=first_only)
    return question.response(encoder) if question else None


def find_question(examples: ExampleSet, index: int, *, first_only: bool) -> Question | None:
    """Returns a row's last whole answer (of a pair, the chosen one) and its prompt. Bare text has none."""
    kind = examples.store.kind
    if not (kind.has_targets and kind.has_expected_answer(examples.store.label(examples.rows[index]))):
        return None
    sequences = examples.store.sequences(examples.rows[index])
    was_cut = examples.store.rows["trained_lost"][examples.rows[index]] > 0
    for sequence in reversed(sequences[:1] if first_only else sequences):
        for span in reversed(sequence.spans()):
            is_whole = not was_cut or sequence.ids[span.stop - 1] in examples.store.report.stop_ids
            if is_whole and span.start > 1:
                return Question(sequence.ids[: span.start], sequence.ids[span][:-1])
    return None


def closed_labels(examples: ExampleSet, encoder: ChatEncoder) -> list[str] | None:
    """Returns the answers of these rows, if they are a closed set of labels."""
    # A row's first sequence has a wanted answer, in a pair as in a chat.
    responses = (expected_response(examples, index, encoder, first_only=True) for index in range(len(examples)))
    return closed_set(response.answer for response in responses if response)


def answer_tokens(encoder: ChatEncoder, text: str, reasoning: str = "", turn: Message | None = None) -> list[int]:
    """Tokenizes an answer, or a whole `turn`, as training would after the model's prompt, with its stop token."""
    if not encoder.wraps_prompts:
        (sequence,) = encoder.tokenize(encoder.passages(Completion("Hello\n", text), set()))
        return sequence.ids[sequence.spans()[-1]].tolist()
    conversation = Conversation([QUESTION, turn or encoder.chat.answer(text, reasoning)], (1,))
    (sequence,) = encoder.tokenize(encoder.passages(conversation, set()))
    start = common_prefix(encoder.prompt([QUESTION]).ids, sequence.ids)
    return sequence.ids[start : sequence.spans()[-1].stop].tolist()


class PromptEndings:
    """Finds the tokens that end a chat template's prompt, before an answer with reasoning and before one without."""

    def __init__(self, encoder: ChatEncoder) -> None:
        chat = encoder.chat
        texts = [trained_context(chat, [QUESTION], reasoning) for reasoning in (False, True)]
        texts += [
            chat.template.render([QUESTION], prompt=True),
            trained_context(chat, [{**QUESTION, "content": "7"}], False),
        ]
        plain, reasoned, own, other = (each.ids for each in encoder.tokenize([Passage(text, []) for text in texts]))
        asked = encoder.with_system(None).prompt([QUESTION]).ids
        shared = min(common_prefix(plain, each) for each in (reasoned, asked))
        # Each starts with the last tokens of the assistant's header, to be told from other text.
        start = max(shared - 2, len(plain) - common_prefix(plain[::-1], other[::-1]))
        self.depend_on_reasoning = not np.array_equal(plain, reasoned)
        self._asked = asked[start:].tolist()
        # Both sides of a pair start where they part, which may be before either ending.
        self._endings: dict[tuple[int, ...], bool | None] = {tuple(plain[start:shared].tolist()): None}
        self._endings |= {tuple(reasoned[start:].tolist()): True, tuple(plain[start:].tolist()): False}
        self.own_reasoning = self._endings.get(tuple(own[start:].tolist()))  # what the template itself asks for

    def reasoning_after(self, context: Tokens) -> bool | None:
        return self._endings.get(self._ending(context))

    def as_asked(self, context: Tokens) -> Tokens:
        """Gives a row's context the ending of the model's prompt, so that it leaks nothing of the row's answer."""
        ending = self._ending(context)
        return np.array([*context[: -len(ending)], *self._asked], context.dtype) if ending else context

    def _ending(self, context: Tokens) -> tuple[int, ...]:
        return max((each for each in self._endings if tuple(context[-len(each) :]) == each), key=len, default=())


@dataclass(frozen=True)
class PromptMarkup:
    """Holds what the prompt format writes around a system prompt and a user's text."""

    opening: str  # before the user's text, when there is no system prompt
    before_system: str
    between: str
    closing: str

    @classmethod
    def of(cls, examples: ExampleSet, encoder: ChatEncoder) -> "PromptMarkup":
        trial = [{"role": "user", "content": OTHER_MARK}] if TRANSCRIBED in examples.store.report.notes else OTHER_MARK

        def parts(system: str) -> tuple[str, str]:
            try:
                text = encoder.vocabulary.decode(encoder.with_system(system).prompt(trial).ids)
            except UserError:
                return "", ""
            return text.partition(OTHER_MARK)[::2]

        opening, closing = parts("")
        before_system, _, between = parts(MARK)[0].partition(MARK)
        return cls(opening, before_system, between, closing)

    def split(self, prompt: str) -> tuple[str | None, str]:
        """Returns the system prompt, where markup sets one apart, and the rest."""
        prompt = prompt.removesuffix(self.closing)
        has_default = len(self.opening) > len(self.before_system) and prompt.startswith(self.opening)
        if self.between.strip() and prompt.startswith(self.before_system) and not has_default:
            system, found, rest = prompt.removeprefix(self.before_system).partition(self.between)
            if found:
                return system, rest
        # Some templates leave out the last space before a picture.
        return None, prompt.removeprefix(self.opening if prompt.startswith(self.opening) else self.opening.rstrip(" "))


def shared_system(examples: ExampleSet, encoder: ChatEncoder) -> str | None:
    """Returns the system prompt that all these rows have, other than the template's own."""
    decode, markup = encoder.vocabulary.decode, PromptMarkup.of(examples, encoder)
    prompt = examples[0].sequences[0].context
    shared = len(prompt)
    for index in range(len(examples)):
        shared = common_prefix(prompt[:shared], examples[index].sequences[0].ids)
        if shared <= 1:
            return None
    # The token after the shared ones may hold the end of the markup, along with the user's first letters.
    borders = {tuple(examples[index].sequences[0].ids[shared : shared + 1]) for index in range(len(examples))}
    start = commonprefix([decode(prompt), *(decode([*prompt[:shared], *border]) for border in borders)])
    if markup.between.strip():
        return markup.split(start)[0]
    # Without markup, a system prompt is the paragraphs that every prompt opens with.
    if not markup.between or shared == len(prompt):
        return None
    return start.removeprefix(markup.before_system).rpartition(markup.between)[0] or None
