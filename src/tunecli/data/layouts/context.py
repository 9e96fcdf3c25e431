"""The parts that every shape shares: the prompt, the system prompt, earlier turns and tools."""

from collections.abc import Iterable
from typing import Any

from tunecli.data.layouts.cells import Cells, is_empty, unpacked
from tunecli.data.layouts.content import PART_READ, read_content
from tunecli.data.layouts.tools import read_tools
from tunecli.data.layouts.turns import UNTRAINED, as_turns, read_transcript, read_turns
from tunecli.data.records import Conversation, Message
from tunecli.data.rows import BadRow, Correction


def text_of(cells: Cells, role: str) -> str | None:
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


def prompt_of(cells: Cells) -> str | list[Message]:
    if items := as_turns(cells.get("prompt")):
        if cells.get("input") is not None:
            raise cells.fault("input", "can't be added to a prompt that is a list of turns")
        return read_turns(items, cells.notes)
    prompt, rest = text_of(cells, "prompt"), text_of(cells, "input")
    if prompt and rest:
        return f"{prompt}\n\n{rest}"
    if text := prompt or rest:
        return text
    raise cells.fault("prompt", "is empty")


def turns_of(cells: Cells, role: str) -> list[Message]:
    """For a column that can only hold turns."""
    cell = unpacked(cells.need(role))
    if isinstance(cell, str) and (turns := read_transcript(cell)):
        return turns
    items = cell if isinstance(cell, list) else as_turns(cell)
    if items is None:
        raise cells.fault(role, f"must hold a list of turns{_way_out(role)}")
    return read_turns(items, cells.notes)


def history_of(cells: Cells) -> list[Message]:
    return [] if cells.get("history") is None else turns_of(cells, "history")


def tools_of(cells: Cells) -> list[dict[str, Any]] | None:
    if (cell := cells.get("tools")) is not None:
        try:
            return read_tools(cell)
        except BadRow as error:
            raise BadRow(f"{error}{_way_out('tools')}") from None
    # OpenAI's pairs keep the tools beside the turns, inside one cell.
    holder = cells.get("prompt") or cells.get("messages")
    if isinstance(holder, str) and holder.startswith("{"):
        holder = unpacked(holder)
    return read_tools(holder.get("tools")) if isinstance(holder, dict) and "messages" in holder else None


def _way_out(role: str) -> str:
    return "" if role == "messages" else f" (`{role}: none` in data.columns leaves the column out)"


def as_question(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def untrained(turns: Iterable[Message]) -> list[Message]:
    return [{**turn, UNTRAINED: True} if turn["role"] == "assistant" else turn for turn in turns]


def conversation(cells: Cells, turns: list[Message]) -> Conversation:
    """The turns with the row's system prompt and tools. Opening system turns are joined, as templates expect one."""
    opening = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    systems = [text_of(cells, "system"), *(turn["content"] for turn in turns[:opening])]
    system = "\n\n".join(dict.fromkeys(text for text in systems if text and not is_empty(text)))
    messages = [{"role": "system", "content": system}] if system else []
    trained = []
    for turn in turns[opening:]:
        if UNTRAINED in turn:
            turn = {key: value for key, value in turn.items() if key != UNTRAINED}
        elif turn["role"] == "assistant":
            trained.append(len(messages))
        messages.append(turn)
    return Conversation(messages, tuple(trained), tools_of(cells))


def is_silent(turn: Message) -> bool:
    return is_empty(turn["content"]) and "tool_calls" not in turn and "reasoning_content" not in turn


def check_filled(turns: list[Message]) -> None:
    """A tool may return nothing, but an empty question or answer is a gap in the data."""
    for number, turn in enumerate(turns, start=1):
        if is_silent(turn) and turn["role"] in ("user", "assistant") and UNTRAINED not in turn:
            raise BadRow(f"turn {number} ({turn['role']}) is empty")


def answer_text(cells: Cells, role: str) -> str:
    if text := text_of(cells, role):
        return text
    raise cells.fault(role, "is empty")


def answered(prompt: list[Message], answer: list[Message], notes: list[str]) -> list[Message]:
    """The prompt's turns and the answer's. Many data sets repeat the prompt inside the answer, and it counts once."""
    if not prompt or not answer or answer[0]["role"] not in ("system", "user"):
        return prompt + answer
    said = [(turn["role"], turn["content"].strip()) for turn in answer]
    missing = [turn for turn in prompt if (turn["role"], turn["content"].strip()) not in said]
    if prompt[-1]["role"] != "user" and missing and missing[-1] is prompt[-1]:
        is_other_side = len(missing) == 1 and any(turn["role"] == "user" for turn in prompt)
        return answer if is_other_side else prompt + answer  # in the second case, it carries the conversation on
    if any(turn["role"] != "system" for turn in missing):
        notes.append("the answer is a whole conversation that differs from the prompt's column, which is not used")
    # The repeated turns are still the prompt's, so they stay context.
    repeated = len(prompt) - len(missing)
    return [turn for turn in missing if turn["role"] == "system"] + untrained(answer[:repeated]) + answer[repeated:]
