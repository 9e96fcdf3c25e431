"""Finds the pieces of a row that its chat template leaves out, so that none vanishes without a word.

A text may be escaped, or equal to another. So each piece is replaced by a mark of its own, which is then looked for.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from tunecli.data.rows import BadRow, Correction, Message
from tunecli.data.tokenize.template import MARK, OTHER_MARK, QUESTION, ChatTemplate

_EARLIER_REASONING = "the chat template drops the reasoning of earlier turns from later answers' context"
_OWN_REASONING = "the chat template drops the answer's reasoning, so it is not trained"
_EARLIER_TEXT = "the chat template drops the text of earlier answers from later answers' context"
_PART_OF_TEXT = "the chat template drops a part of a turn's text"
_PART_OF_TOOL = "the chat template leaves out a part of a tool's definition ({})"
_ADVICE = "set model.chat_template to one that has them"
_WORD = re.compile(r"[A-Za-z0-9]+")

Piece = tuple[int, str, int]  # its turn; "text", "reasoning", "call" or "arguments"; the number of its call


class OmissionCheck:
    """Raises BadRow for a lost piece that the row needs, and adds to `notes` for one that it can do without."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # Most rows have the same layout and the same tools.
        self._lost_pieces = lru_cache(256)(self._find_lost_pieces)
        self._tool_notes = lru_cache(256)(self._find_tool_notes)

    def check_tools(self, tools: list[dict[str, Any]], notes: set[str]) -> None:
        notes.update(self._tool_notes(json.dumps(tools, default=str)))

    def check_turns(self, turns: list[Message], tools: Any, context: str, answer: str, notes: set[str]) -> None:
        """Checks that the last turn is in the answer, and that the others are in its context."""
        last = len(turns) - 1
        for index, turn in enumerate(turns):
            text = answer if index == last else context
            if len(turn) > 2 or turn["content"].strip() not in text:
                self._check_texts(turns, index, tools, text, notes)
        for index, kind, number in self._lost_pieces(tuple(map(_layout, turns)), bool(tools)):
            if kind == "reasoning":
                notes.add(_OWN_REASONING if index == last else _EARLIER_REASONING)
            elif kind == "text":
                _report_text(turns, index, notes, Correction)
            else:
                what = f"{'the arguments of ' if kind == 'arguments' else ''}tool call {number + 1} of turn {index + 1}"
                advice = "give each call a turn of its own, or " * (kind == "call" and number > 0) + _ADVICE
                raise BadRow(Correction(f"the chat template leaves out {what}; {advice}"))

    def _check_texts(self, turns: list[Message], index: int, tools: Any, text: str, notes: set[str]) -> None:
        """Finds what a template drops because of what the text says, such as an inline reasoning block."""
        turn, shows = turns[index], self._template.shows
        content = turn["content"]
        inline, closed, _ = content.rpartition("</think>") if turn["role"] == "assistant" else ("", "", "")
        content = content[len(inline + closed) :]
        if any(part.strip() not in text for part in (turn.get("reasoning_content", ""), inline.replace("<think>", ""))):
            notes.add(_OWN_REASONING if index == len(turns) - 1 else _EARLIER_REASONING)
        if content.strip() not in text:
            marked = [*turns[:index], {**turn, "content": turn["content"] + MARK}, *turns[index + 1 :]]
            if not (shows(marked, tools) or shows(marked[:-1], tools, prompt=True)):
                _report_text(turns, index, notes, str)
            elif any(word not in text for word in set(_WORD.findall(content))):
                notes.add(_PART_OF_TEXT)
        if any(call["function"]["name"] not in text for call in turn.get("tool_calls", ())):
            raise BadRow(f"the chat template leaves out its tool calls; {_ADVICE}")

    def _find_lost_pieces(self, layout: tuple[tuple[Any, ...], ...], has_tools: bool) -> list[Piece]:
        pieces: dict[str, Piece] = {}

        def mark(*piece: Any) -> str:
            pieces[text := f"{MARK}{len(pieces)}x"] = piece
            return text

        turns: list[Message] = []
        for index, (role, has_text, *rest) in enumerate(layout):
            turn = {"role": role, "content": mark(index, "text", 0) if has_text else ""}
            if rest:
                has_reasoning, others = rest
                turn |= json.loads(others)
                if has_reasoning:
                    turn["thinking"] = turn["reasoning_content"] = mark(index, "reasoning", 0)
                for number, call in enumerate(turn.get("tool_calls", ())):
                    name = mark(index, "call", number)
                    arguments = _replaced(call["function"]["arguments"], lambda: mark(index, "arguments", number))  # noqa: B023
                    call["function"] = {"name": name, "arguments": arguments}
            turns.append(turn)
        tools = [_TRIAL_TOOL] if has_tools else None
        full = self._template.try_render(turns, tools)
        context = self._template.try_render(turns[:-1], tools, prompt=True) or full
        shown = [set(re.findall(f"{MARK}[0-9]+x", text)) for text in (context, full)]
        return [piece for text, piece in pieces.items() if full and text not in shown[piece[0] == len(turns) - 1]]

    def _find_tool_notes(self, definition: str) -> list[str]:
        tools = json.loads(definition)
        pieces: dict[str, str] = {}
        for number, tool in enumerate(tools):
            function = tool.get("function", tool)
            function["name"] = f"{OTHER_MARK}{number}x"
            for holder, key, kind in _tool_texts(function):
                pieces[text := f"{MARK}{len(pieces)}x"] = kind
                holder[key] = text
        text = self._template.try_render([QUESTION], tools, prompt=True)
        if missing := [number for number in range(len(tools)) if f"{OTHER_MARK}{number}x" not in text]:
            if not text:
                self._template.render([QUESTION], json.loads(definition), prompt=True)  # for the template's own reason
            if missing[0] == 0:
                raise BadRow(f"it has tools, which the chat template ignores; {_ADVICE}")
            raise BadRow(Correction(f"the chat template leaves out tool {missing[0] + 1} of its tools; {_ADVICE}"))
        lost = {kind for mark, kind in pieces.items() if mark not in text}
        schemas = [each["properties"] for each in _objects(tools) if isinstance(each.get("properties"), dict)]
        lost.update("a parameter" for schema in schemas for name in schema if name.isidentifier() and name not in text)
        return [_PART_OF_TOOL.format(kind) for kind in lost]


_TRIAL_TOOL = {
    "type": "function",
    "function": {"name": "look", "description": "Looks", "parameters": {"type": "object", "properties": {}}},
}


def _report_text(turns: list[Message], index: int, notes: set[str], reason: Callable[[str], str]) -> None:
    role = turns[index]["role"]
    if index == len(turns) - 1 or role != "assistant":
        raise BadRow(reason(f"the chat template leaves out the text of turn {index + 1} ({role})"))
    notes.add(_EARLIER_TEXT)


def _layout(turn: Message) -> tuple[Any, ...]:
    """Returns a turn's structure without its text."""
    start = (turn["role"], bool(turn["content"].strip()))
    if len(turn) == 2:
        return start
    others = {
        key: value for key, value in turn.items() if key not in ("role", "content", "reasoning_content", "thinking")
    }
    if "tool_calls" in turn:
        others["tool_calls"] = [
            {**call, "function": {"arguments": _replaced(call["function"]["arguments"], None)}}
            for call in turn["tool_calls"]
        ]
    return (*start, bool(turn.get("reasoning_content", "").strip()), json.dumps(others, default=str))


def _replaced(value: Any, mark: Callable[[], str] | None) -> Any:
    """Replaces each key and text of the arguments by a mark; without `mark`, by the same filling for all rows."""
    if isinstance(value, dict):
        return {mark() if mark else str(index): _replaced(item, mark) for index, item in enumerate(value.values())}
    if isinstance(value, list):
        return [_replaced(item, mark) for item in value]
    return (mark() if mark else "text") if isinstance(value, str) and value else value


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(item)


def _tool_texts(function: dict[str, Any]) -> Iterator[tuple[Any, Any, str]]:
    """Returns where each description and each allowed value lies, and which of the two it is."""
    for schema in _objects(function):
        if isinstance(schema.get("description"), str) and schema["description"]:
            yield schema, "description", "a description"
        for index, value in enumerate(schema["enum"] if isinstance(schema.get("enum"), list) else ()):
            if isinstance(value, str):
                yield schema["enum"], index, "an allowed value"
