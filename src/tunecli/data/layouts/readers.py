"""Readers turn a row's cells into samples: a text, a chat, a prompt with its answer, a pair, or a prompt alone."""

import re
from collections.abc import Iterable
from os.path import commonprefix
from typing import Any

from tunecli.data.layouts.cells import Cells, is_empty, parse_nested
from tunecli.data.layouts.turns import (
    PART_READ,
    UNTRAINED,
    as_turns,
    read_content,
    read_tools,
    read_transcript,
    read_turns,
)
from tunecli.data.rows import BadRow, Completion, Conversation, Correction, Document, Message, Sample, UnusableRow

_SIDES = ("chosen", "rejected")
_NO_PROMPT = "the chosen and rejected sides share no prompt; if a column holds it, name that in data.columns"
_PROMPT_SHARED = Correction("an answer beside a whole conversation replaces its last turn")
_LAST_WORD = re.compile(r"\S*\s*")  # matched on the reversed text


def read_text(cells: Cells) -> tuple[Sample, ...]:
    if isinstance(cells.need("text"), list | dict):
        raise cells.fault("text", "must hold text; name a list of turns as `messages` in data.columns")
    return (Document(_answer_text(cells, "text")),)


def read_messages(cells: Cells) -> tuple[Sample, ...]:
    turns = _turns_of(cells, "messages")
    _check_filled(turns)
    return (_chat(cells, turns),)


def read_completion(cells: Cells) -> tuple[Sample, ...]:
    prompt, cell = _prompt_of(cells), cells.need("completion")
    # After a plain prompt, a string is the answer as it stands, even one that spells a list of turns.
    is_plain = isinstance(prompt, str) and isinstance(cell, str)
    items = None if is_plain else as_turns(cell)
    history, reasoning = _history_of(cells), _text_of(cells, "reasoning")
    if items:
        answer = read_turns(items, cells.notes)
    else:
        text = _answer_text(cells, "completion")
        if isinstance(prompt, str) and not (history or reasoning or _tools_of(cells)):
            return (Completion(prompt, text, _text_of(cells, "system")),)
        answer = [{"role": "assistant", "content": text}]
    if reasoning and answer:
        answer[-1] = {"reasoning_content": reasoning, **answer[-1]}
    turns = history + _join_turns(_as_context(_with_role("user", prompt)), answer, cells.notes)
    _check_filled(turns)
    if not _has_role(answer, "assistant"):
        raise cells.fault("completion", "has no assistant turn to train")
    return (_chat(cells, turns),)


def awaits_answer(cells: Cells) -> bool:
    """Returns whether the prompt is turns that stop before the answer, which another column then holds."""
    try:
        items = as_turns(cells.get("prompt")) or []
        return any(turn["role"] != "assistant" for turn in read_turns(items, [])[-1:])
    except BadRow:
        return False


def is_plain_prompt(cells: Cells) -> bool:
    return not as_turns(cells.get("prompt"))


def _chat(cells: Cells, turns: list[Message]) -> Conversation:
    chat = _conversation(cells, turns)
    if not chat.trained:
        if _has_role(turns, "assistant"):
            raise UnusableRow("every answer has weight 0")
        raise BadRow("it has no assistant turn to train")
    if chat.trained[-1] + 1 < len(chat.messages):
        cells.notes.append("the turns after the last trained answer are not used")
    return chat


def read_pair(cells: Cells) -> tuple[Sample, ...]:
    chosen, rejected = (_side(cells, role) for role in _SIDES)
    has_prompt = cells.get("prompt") is not None or cells.get("input") is not None
    prompt = _prompt_of(cells) if has_prompt else []
    history = _history_of(cells)
    if isinstance(chosen, str) and isinstance(rejected, str):
        if not prompt:
            if "prompt" in cells.columns and not commonprefix([chosen, rejected]):
                raise cells.fault("prompt", "is empty")
            return _split_texts(chosen, rejected, _text_of(cells, "system"))
        if isinstance(prompt, str):
            if turns := _open_transcript(prompt):
                prompt, chosen, rejected = turns, chosen.removeprefix(" "), rejected.removeprefix(" ")
            elif not (history or _tools_of(cells)):
                return tuple(Completion(prompt, side, _text_of(cells, "system")) for side in (chosen, rejected))
    whole = [side for side in (chosen, rejected) if isinstance(side, list) and _has_role(side, "user")]
    if len(whole) == 1 and not prompt and not history:
        prompt = whole[0][:-1]
        cells.notes.append(_PROMPT_SHARED)
        chosen, rejected = (side[-1:] if side in whole else side for side in (chosen, rejected))
    if isinstance(prompt, str):
        prompt = _open_transcript(prompt) or _with_role("user", prompt)
    first, second = (
        _final_answer(cells, role, history + _join_turns(prompt, _with_role("assistant", side), cells.notes))
        for role, side in zip(_SIDES, (chosen, rejected), strict=True)
    )
    contexts = first.messages[:-1], second.messages[:-1]
    questions = [next((turn for turn in turns if turn["role"] == "user"), None) for turns in contexts]
    if not all(contexts) or questions[0] != questions[1]:
        raise BadRow(_NO_PROMPT)
    if contexts[0] != contexts[1]:
        cells.notes.append("the two sides differ before their final answers, and only those answers are compared")
    return first, second


def _has_role(turns: list[Message], role: str) -> bool:
    return any(turn["role"] == role for turn in turns)


def check_answers(cells: Cells, samples: tuple[Sample, ...]) -> None:
    """Refuses an empty answer: a transcript may stop at "Assistant:", which would train a lone end token."""
    for role, sample in zip(_SIDES, samples, strict=False):
        if isinstance(sample, Conversation) and _is_empty_turn(sample.messages[-1]):
            raise BadRow(Correction(cells.fault(role, "ends with an empty answer")))


def _side(cells: Cells, role: str) -> str | list[Message]:
    if items := as_turns(cells.need(role)):
        turns = read_turns(items, cells.notes)
        try:
            _check_filled(turns)
        except BadRow as error:
            raise BadRow(f"in the column '{cells.columns[role]}', {error}") from None
        return turns
    text = _answer_text(cells, role)
    # After a prompt of its own, a side is a transcript only if it repeats that prompt: an answer may be a dialogue.
    prompt = cells.get("prompt")
    turns_in_text = read_transcript(text)
    if turns_in_text and (prompt is None or (isinstance(prompt, str) and prompt.strip() in text)):
        return turns_in_text
    return text


def _open_transcript(prompt: str) -> list[Message] | None:
    """Returns the turns of a transcript that stops at "Assistant:"."""
    turns = read_transcript(prompt)
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" and is_empty(turns[-1]["content"]) else None


def _final_answer(cells: Cells, role: str, turns: list[Message]) -> Conversation:
    if not turns or turns[-1]["role"] != "assistant":
        raise cells.fault(role, "must end with the assistant's answer")
    chat = _conversation(cells, turns)
    return Conversation(chat.messages, (len(chat.messages) - 1,), chat.tools)


def _split_texts(chosen: str, rejected: str, system: str | None) -> tuple[Sample, ...]:
    """Splits chosen and rejected into a shared prompt and two answers that are not empty, at a word border."""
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


def read_question(cells: Cells) -> tuple[Sample, ...]:
    prompt, history = _prompt_of(cells), _history_of(cells)
    if isinstance(prompt, str) and not (history or _tools_of(cells)):
        return (Completion(prompt, "", _text_of(cells, "system")),)
    return (_unanswered(_conversation(cells, history + _with_role("user", prompt))),)


def read_open_chat(cells: Cells) -> tuple[Sample, ...]:
    return (_unanswered(_conversation(cells, _turns_of(cells, "messages"))),)


def read_shared_prompt(cells: Cells) -> tuple[Sample, ...]:
    if cells.get("prompt") is not None and (cells.get("chosen") is None or cells.get("rejected") is None):
        return read_question(cells)
    chosen = read_pair(cells)[0]
    return (_unanswered(chosen) if isinstance(chosen, Conversation) else chosen,)


def _unanswered(chat: Conversation) -> Conversation:
    turns: list[Message] = list(chat.messages)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not any(turn["role"] != "system" for turn in turns):
        raise BadRow("it has no turn to answer")
    return Conversation(turns, (), chat.tools)


def _text_of(cells: Cells, role: str) -> str | None:
    cell = cells.get(role)
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, dict) and "parts" in cell:  # Gemini's system instruction
        cell = cell["parts"]
    content = read_content(cell, cells.notes)
    if content.calls or content.results or content.reasoning:
        reason = str(cells.fault(role, "has more than text, so it must be written as turns"))
        raise BadRow(Correction(reason) if PART_READ in cells.notes else reason)
    return content.text


def _prompt_of(cells: Cells) -> str | list[Message]:
    if items := as_turns(cells.get("prompt")):
        if cells.get("input") is not None:
            raise cells.fault("input", "can't be added to a prompt that is a list of turns")
        return read_turns(items, cells.notes)
    prompt, rest = _text_of(cells, "prompt"), _text_of(cells, "input")
    if prompt and rest:
        return f"{prompt}\n\n{rest}"
    if text := prompt or rest:
        return text
    raise cells.fault("prompt", "is empty")


def _turns_of(cells: Cells, role: str) -> list[Message]:
    """Reads a column that can only hold turns."""
    cell = parse_nested(cells.need(role))
    if isinstance(cell, str) and (turns := read_transcript(cell)):
        return turns
    items = cell if isinstance(cell, list) else as_turns(cell)
    if items is None:
        raise cells.fault(role, f"must hold a list of turns{_advice(role)}")
    return read_turns(items, cells.notes)


def _history_of(cells: Cells) -> list[Message]:
    return [] if cells.get("history") is None else _turns_of(cells, "history")


def _tools_of(cells: Cells) -> list[dict[str, Any]] | None:
    if (cell := cells.get("tools")) is not None:
        try:
            return read_tools(cell)
        except BadRow as error:
            raise BadRow(f"{error}{_advice('tools')}") from None
    # OpenAI's pairs keep the tools beside the turns, inside one cell.
    holder = cells.get("prompt") or cells.get("messages")
    if isinstance(holder, str) and holder.startswith("{"):
        holder = parse_nested(holder)
    return read_tools(holder.get("tools")) if isinstance(holder, dict) and "messages" in holder else None


def _advice(role: str) -> str:
    return "" if role == "messages" else f" (`{role}: none` in data.columns leaves the column out)"


def _with_role(role: str, content: str | list[Message]) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _as_context(turns: Iterable[Message]) -> list[Message]:
    return [{**turn, UNTRAINED: True} if turn["role"] == "assistant" else turn for turn in turns]


def _conversation(cells: Cells, turns: list[Message]) -> Conversation:
    """Adds the row's system prompt and tools to the turns. Opening system turns are joined: templates expect one."""
    opening = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    systems = [_text_of(cells, "system"), *(turn["content"] for turn in turns[:opening])]
    system = "\n\n".join(dict.fromkeys(text for text in systems if text and not is_empty(text)))
    messages = [{"role": "system", "content": system}] if system else []
    trained = []
    for turn in turns[opening:]:
        if UNTRAINED in turn:
            turn = {key: value for key, value in turn.items() if key != UNTRAINED}
        elif turn["role"] == "assistant":
            trained.append(len(messages))
        messages.append(turn)
    return Conversation(messages, tuple(trained), _tools_of(cells))


def _is_empty_turn(turn: Message) -> bool:
    return is_empty(turn["content"]) and "tool_calls" not in turn and "reasoning_content" not in turn


def _check_filled(turns: list[Message]) -> None:
    """Refuses an empty question or answer, which is a gap in the data. A tool may return nothing."""
    for number, turn in enumerate(turns, start=1):
        if _is_empty_turn(turn) and turn["role"] in ("user", "assistant") and UNTRAINED not in turn:
            raise BadRow(f"turn {number} ({turn['role']}) is empty")


def _answer_text(cells: Cells, role: str) -> str:
    if text := _text_of(cells, role):
        return text
    raise cells.fault(role, "is empty")


def _join_turns(prompt: list[Message], answer: list[Message], notes: list[str]) -> list[Message]:
    """Joins the prompt's turns and the answer's. Many data sets repeat the prompt in the answer; it counts once."""
    if not prompt or not answer or answer[0]["role"] not in ("system", "user"):
        return prompt + answer
    said = [(turn["role"], turn["content"].strip()) for turn in answer]
    missing = [turn for turn in prompt if (turn["role"], turn["content"].strip()) not in said]
    if prompt[-1]["role"] != "user" and missing and missing[-1] is prompt[-1]:
        is_other_side = len(missing) == 1 and _has_role(prompt, "user")
        return answer if is_other_side else prompt + answer  # in the second case, it carries the conversation on
    if any(turn["role"] != "system" for turn in missing):
        notes.append("the answer is a whole conversation that differs from the prompt's column, which is not used")
    # The repeated turns are still the prompt's, so they stay context.
    repeated = len(prompt) - len(missing)
    return [turn for turn in missing if turn["role"] == "system"] + _as_context(answer[:repeated]) + answer[repeated:]
