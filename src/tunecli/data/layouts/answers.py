"""Readers of rows that hold one thing to learn."""

from tunecli.data.layouts import context
from tunecli.data.layouts.cells import Cells
from tunecli.data.layouts.turns import as_turns, read_turns
from tunecli.data.records import Completion, Conversation, Document, Message, Sample
from tunecli.data.rows import BadRow, UnusableRow

_TRAILING = "the turns after the last trained answer are not used"


def read_text(cells: Cells) -> tuple[Sample, ...]:
    if isinstance(cells.need("text"), list | dict):
        raise cells.fault("text", "must hold text; name a list of turns as `messages` in data.columns")
    return (Document(context.answer_text(cells, "text")),)


def read_messages(cells: Cells) -> tuple[Sample, ...]:
    turns = context.turns_of(cells, "messages")
    context.check_filled(turns)
    return (_chat(cells, turns),)


def read_completion(cells: Cells) -> tuple[Sample, ...]:
    prompt, cell = context.prompt_of(cells), cells.need("completion")
    # After a plain prompt, a string is the answer as it stands, even one that spells a list of turns.
    is_plain = isinstance(prompt, str) and isinstance(cell, str)
    items = None if is_plain else as_turns(cell)
    history, reasoning = context.history_of(cells), context.text_of(cells, "reasoning")
    if items:
        answer = read_turns(items, cells.notes)
    else:
        text = context.answer_text(cells, "completion")
        if isinstance(prompt, str) and not (history or reasoning or context.tools_of(cells)):
            return (Completion(prompt, text, context.text_of(cells, "system")),)
        answer = [{"role": "assistant", "content": text}]
    if reasoning and answer:
        answer[-1] = {"reasoning_content": reasoning, **answer[-1]}
    turns = history + context.answered(context.untrained(context.as_question(prompt)), answer, cells.notes)
    context.check_filled(turns)
    if not any(turn["role"] == "assistant" for turn in answer):
        raise cells.fault("completion", "has no assistant turn to train")
    return (_chat(cells, turns),)


def awaits_answer(cells: Cells) -> bool:
    """Whether the prompt is turns that stop before the answer, which another column then holds."""
    try:
        items = as_turns(cells.get("prompt")) or []
        return any(turn["role"] != "assistant" for turn in read_turns(items, [])[-1:])
    except BadRow:
        return False


def is_plain_prompt(cells: Cells) -> bool:
    return not as_turns(cells.get("prompt"))


def _chat(cells: Cells, turns: list[Message]) -> Conversation:
    chat = context.conversation(cells, turns)
    if not chat.trained:
        if any(turn["role"] == "assistant" for turn in turns):
            raise UnusableRow("every answer has weight 0")
        raise BadRow("it has no assistant turn to train")
    if chat.trained[-1] + 1 < len(chat.messages):
        cells.notes.append(_TRAILING)
    return chat
