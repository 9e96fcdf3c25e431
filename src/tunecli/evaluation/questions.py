"""What stored examples ask and answer, read back from their tokens."""

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from tunecli.data.encoder import Encoder
from tunecli.data.records import Completion
from tunecli.data.store import ExampleSet
from tunecli.data.template import MARK, OTHER_MARK
from tunecli.errors import UserError
from tunecli.evaluation.labels import closed_set
from tunecli.fast.forest import common_prefix

Decode = Callable[[Iterable[int]], str]

_EMPTY_REASONING = re.compile(r"\A\s*<think>\s*</think>")
_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_CLOSING_TOKENS = re.compile(r"(?:<\|(?![^<>|]*call)\w+\|>)+\Z")  # some templates end a turn with several


@dataclass(frozen=True)
class Question:
    prompt: NDArray[np.int32]
    answer: NDArray[np.int32]  # without its stop token


def find_question(examples: ExampleSet, index: int, *, is_pair: bool) -> Question | None:
    """A row's last whole answer (of a pair, the chosen one) and all before it. Bare text has none."""
    if examples.store.report.kind == "feedback" and not examples.store.label(examples.rows[index]):
        return None  # a bad answer is not one to expect
    sequences = examples.store.sequences(examples.rows[index])
    was_cut = examples.store.rows["trained_lost"][examples.rows[index]] > 0
    for sequence in reversed(sequences[:1] if is_pair else sequences):
        for span in reversed(sequence.spans()):
            is_whole = not was_cut or sequence.ids[span.stop - 1] in examples.store.report.stop_ids
            if is_whole and span.start > 1:
                return Question(sequence.ids[: span.start], sequence.ids[span][:-1])
    return None


def shown(text: str) -> str:
    """An answer without what the template puts around every answer."""
    return _CLOSING_TOKENS.sub("", _EMPTY_REASONING.sub("", text).strip()).strip()


def final_answer(text: str) -> str:
    """The part of an answer that is judged: what follows any reasoning."""
    return shown(_END_OF_REASONING.split(text)[-1])


def closed_labels(examples: ExampleSet, decode: Decode) -> list[str] | None:
    """The answers of these rows, if they are a closed set of labels."""
    # A row's first sequence has a wanted answer, in a pair as in a chat.
    questions = (find_question(examples, index, is_pair=True) for index in range(len(examples)))
    return closed_set(final_answer(decode(question.answer)) for question in questions if question)


def are_transcripts(notes: Iterable[str]) -> bool:
    """Whether these notes on some rows say that their turns were written out, for want of a chat template."""
    return any("turns are written as" in note for note in notes)


def with_system(encoder: Encoder, system: str | None) -> Encoder:
    """The encoder with another system prompt for rows that have none."""
    changed = copy.copy(encoder)
    changed.system = system or None
    return changed


def label_tokens(labels: Iterable[str], encoder: Encoder) -> list[list[int]]:
    """Each label as training would have it, with its stop token. Without a template it may follow a space."""
    spellings = [space + label for label in labels for space in ([""] if encoder.wraps_prompts else ["", " "])]
    passages = [encoder.passages(Completion("Hello\n", text), set())[-1] for text in spellings]
    return [each.ids[each.spans()[-1]].tolist() for each in encoder.vocabulary.tokenize(passages)]


@dataclass(frozen=True)
class Frame:
    """What the prompt format writes around a system prompt and a user's text."""

    opening: str  # before the user's text, when there is no system prompt
    before_system: str
    between: str
    closing: str

    @classmethod
    def of(cls, examples: ExampleSet, encoder: Encoder) -> "Frame":
        trial = (
            [{"role": "user", "content": OTHER_MARK}] if are_transcripts(examples.store.report.notes) else OTHER_MARK
        )

        def parts(system: str) -> tuple[str, str]:
            try:
                text = encoder.vocabulary.decode(with_system(encoder, system).prompt(trial).ids)
            except UserError:
                return "", ""
            return text.partition(OTHER_MARK)[::2]

        opening, closing = parts("")
        before_system, _, between = parts(MARK)[0].partition(MARK)
        return cls(opening, before_system, between, closing)

    def split(self, prompt: str) -> tuple[str | None, str]:
        """The system prompt, where markup sets one apart, and the rest."""
        prompt = prompt.removesuffix(self.closing)
        has_default = len(self.opening) > len(self.before_system) and prompt.startswith(self.opening)
        if self.between.strip() and prompt.startswith(self.before_system) and not has_default:
            system, found, rest = prompt.removeprefix(self.before_system).partition(self.between)
            if found:
                return system, rest
        return None, prompt.removeprefix(self.opening)


def shared_system(examples: ExampleSet, encoder: Encoder) -> str | None:
    """The system prompt that all these rows have, other than the template's own."""
    decode, frame = encoder.vocabulary.decode, Frame.of(examples, encoder)
    first = examples[0].sequences[0]
    prompt = first.ids[: first.trained.argmax()]
    shared = len(prompt)
    for index in range(len(examples)):
        shared = common_prefix(prompt[:shared], examples[index].sequences[0].ids)
        if shared <= 1:
            return None
    # The token after the shared ones may hold the end of the markup, along with the user's first letters.
    borders = {tuple(examples[index].sequences[0].ids[shared : shared + 1]) for index in range(len(examples))}
    start = commonprefix([decode(prompt), *(decode([*prompt[:shared], *border]) for border in borders)])
    if frame.between.strip():
        return frame.split(start)[0]
    # Without markup, a system prompt is the paragraphs that every prompt opens with.
    if not frame.between or shared == len(prompt):
        return None
    return start.removeprefix(frame.before_system).rpartition(frame.between)[0] or None
