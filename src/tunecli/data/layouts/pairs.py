"""The reader of preference pairs, whose prompt has a column of its own or opens both sides."""

import re
from os.path import commonprefix

from tunecli.data.layouts import context
from tunecli.data.layouts.cells import Cells, is_empty
from tunecli.data.layouts.turns import as_turns, read_transcript, read_turns
from tunecli.data.records import Completion, Conversation, Message, Sample
from tunecli.data.rows import BadRow, Correction, UnusableRow

_SIDES = ("chosen", "rejected")
_NO_PROMPT = "the chosen and rejected sides share no prompt; if a column holds it, name that in data.columns"
_EARLY_FORK = "the two sides differ before their final answers, and only those answers are compared"
_PROMPT_SHARED = Correction("an answer beside a whole conversation replaces its last turn")
_LAST_WORD = re.compile(r"\S*\s*")  # matched on the reversed text


def read_pair(cells: Cells) -> tuple[Sample, ...]:
    chosen, rejected = (_side(cells, role) for role in _SIDES)
    has_prompt = cells.get("prompt") is not None or cells.get("input") is not None
    prompt = context.prompt_of(cells) if has_prompt else []
    history = context.history_of(cells)
    if isinstance(chosen, str) and isinstance(rejected, str):
        if not prompt:
            if "prompt" in cells.columns and not commonprefix([chosen, rejected]):
                raise cells.fault("prompt", "is empty")
            return _split_texts(chosen, rejected, context.text_of(cells, "system"))
        if isinstance(prompt, str):
            if turns := _open_transcript(prompt):
                prompt, chosen, rejected = turns, chosen.removeprefix(" "), rejected.removeprefix(" ")
            elif not (history or context.tools_of(cells)):
                return tuple(Completion(prompt, side, context.text_of(cells, "system")) for side in (chosen, rejected))
    whole = [side for side in (chosen, rejected) if isinstance(side, list) and _has_question(side)]
    if len(whole) == 1 and not prompt and not history:
        prompt = whole[0][:-1]
        cells.notes.append(_PROMPT_SHARED)
        chosen, rejected = (side[-1:] if side in whole else side for side in (chosen, rejected))
    if isinstance(prompt, str):
        prompt = _open_transcript(prompt) or context.as_question(prompt)
    first, second = (
        _final_answer(cells, role, history + context.answered(prompt, _as_answer(side), cells.notes))
        for role, side in zip(_SIDES, (chosen, rejected), strict=True)
    )
    _check_same_prompt(first.messages[:-1], second.messages[:-1], cells.notes)
    return first, second


def _has_question(turns: list[Message]) -> bool:
    return any(turn["role"] == "user" for turn in turns)


def check_answers(cells: Cells, samples: tuple[Sample, ...]) -> None:
    """A transcript may stop at "Assistant:", which would make a lone end token the answer."""
    for role, sample in zip(_SIDES, samples, strict=False):
        if isinstance(sample, Conversation) and context.is_silent(sample.messages[-1]):
            raise BadRow(Correction(cells.fault(role, "ends with an empty answer")))


def _side(cells: Cells, role: str) -> str | list[Message]:
    if items := as_turns(cells.need(role)):
        turns = read_turns(items, cells.notes)
        try:
            context.check_filled(turns)
        except BadRow as error:
            raise BadRow(f"in the column '{cells.columns[role]}', {error}") from None
        return turns
    text = context.answer_text(cells, role)
    # After a prompt of its own, a side is a transcript only if it repeats that prompt: an answer may be a dialogue.
    prompt = cells.get("prompt")
    turns_in_text = read_transcript(text)
    if turns_in_text and (prompt is None or (isinstance(prompt, str) and prompt.strip() in text)):
        return turns_in_text
    return text


def _open_transcript(prompt: str) -> list[Message] | None:
    """The turns of a transcript that stops at "Assistant:"."""
    turns = read_transcript(prompt)
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" and is_empty(turns[-1]["content"]) else None


def _as_answer(side: str | list[Message]) -> list[Message]:
    return [{"role": "assistant", "content": side}] if isinstance(side, str) else side


def _final_answer(cells: Cells, role: str, turns: list[Message]) -> Conversation:
    if not turns or turns[-1]["role"] != "assistant":
        raise cells.fault(role, "must end with the assistant's answer")
    chat = context.conversation(cells, turns)
    return Conversation(chat.messages, (len(chat.messages) - 1,), chat.tools)


def _check_same_prompt(first: list[Message], second: list[Message], notes: list[str]) -> None:
    questions = [next((turn for turn in turns if turn["role"] == "user"), None) for turns in (first, second)]
    if not (first and second) or questions[0] != questions[1]:
        raise BadRow(_NO_PROMPT)
    if first != second:
        notes.append(_EARLY_FORK)


def _split_texts(chosen: str, rejected: str, system: str | None) -> tuple[Sample, ...]:
    """Cuts before the word in which the texts part, so that each side keeps some text, even one that is all shared."""
    if chosen == rejected:
        raise UnusableRow("the chosen and rejected answers are equal")
    shared = commonprefix([chosen, rejected])
    if not shared.strip():
        raise BadRow(_NO_PROMPT)
    rests = chosen[len(shared) :], rejected[len(shared) :]
    cut = len(shared)
    if not all(rest[:1].isspace() for rest in rests):
        word = _LAST_WORD.match(shared[::-1])
        # A script without spaces is cut between characters.
        cut = (cut - word.end() if word else 0) or (cut if all(rests) else max(cut - 1, 1))
    return tuple(Completion(shared[:cut], text[cut:], system, raw=True) for text in (chosen, rejected))
