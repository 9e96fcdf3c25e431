"""Readers of a row's input side. Each gives a sample with nothing to train, and leaves out any final answer."""

from tunecli.data.layouts import context
from tunecli.data.layouts.cells import Cells
from tunecli.data.layouts.pairs import read_pair
from tunecli.data.records import Completion, Conversation, Message, Sample
from tunecli.data.rows import BadRow


def read_question(cells: Cells) -> tuple[Sample, ...]:
    prompt, history = context.prompt_of(cells), context.history_of(cells)
    if isinstance(prompt, str) and not (history or context.tools_of(cells)):
        return (Completion(prompt, "", context.text_of(cells, "system")),)
    return (_unanswered(context.conversation(cells, history + context.as_question(prompt))),)


def read_open_chat(cells: Cells) -> tuple[Sample, ...]:
    return (_unanswered(context.conversation(cells, context.turns_of(cells, "messages"))),)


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
