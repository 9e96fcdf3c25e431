"""Lists of turns, in anyone's spelling, to messages. One that must not be trained carries `UNTRAINED`."""

import re
from typing import Any

from tunecli.data.layouts.cells import as_text, as_verdict, is_empty, unpacked
from tunecli.data.layouts.content import Content, read_content
from tunecli.data.layouts.names import COMPLETION, PROMPT, normal
from tunecli.data.layouts.tools import read_calls
from tunecli.data.records import Message
from tunecli.data.rows import BadRow, Correction
from tunecli.errors import nearest, suggest

UNTRAINED = "untrained"

_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot ai",
    "tool": "tool function observation ipython tool_response tool_result function_response",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_CALLERS = ("function_call", "tool_call", "tool_calls")  # roles of an assistant turn whose text is a call
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "train", "loss")


def as_turns(cell: Any) -> list[Any] | None:
    """The turns in a cell that might as well hold plain text or other data."""
    if isinstance(cell, str):
        if not cell.startswith(("[", "{")):
            return None
        cell = unpacked(cell)
    if isinstance(cell, dict):
        cell = cell.get("messages", [cell])
    return cell if isinstance(cell, list) and cell and _is_turn(cell[0]) else None


def _is_turn(item: Any) -> bool:
    keys = {normal(key) for key in item} if isinstance(item, dict) else set()
    has_content = "content" in keys or "tool_calls" in keys or "parts" in keys
    return ("role" in keys and has_content) or {"from", "value"} <= keys


def read_turns(items: list[Any], notes: list[str]) -> list[Message]:
    turns: list[Message] = []
    for number, item in enumerate(items, start=1):
        if turn := _plain_turn(item):
            turns.append(turn)
            continue
        try:
            _add(turns, unpacked(item), notes)
        except BadRow as error:
            reason = f"turn {number}: {error}"
            raise BadRow(Correction(reason) if isinstance(error.args[0], Correction) else reason) from None
    return turns


def _plain_turn(item: Any) -> Message | None:
    """A short cut for nearly every turn of nearly every file."""
    if isinstance(item, dict) and len(item) == 2:
        role, text = (item["role"], item.get("content")) if "role" in item else (item.get("from"), item.get("value"))
        if isinstance(role, str) and role in _ROLES and isinstance(text, str):
            return {"role": _ROLES[role], "content": text}
    return None


def _add(turns: list[Message], item: Any, notes: list[str]) -> None:
    if isinstance(item, list) and len(item) == 2 and not any(isinstance(side, list | dict) for side in item):
        item = {"user": item[0], "assistant": item[1]}  # as in Alpaca's history
    if not isinstance(item, dict):
        raise BadRow("it must be an object with a 'role' and a 'content'")
    fields = {normal(key): value for key, value in item.items() if value is not None}
    if (role := _take(fields, _ROLE_KEYS)) is not None:
        _add_turn(turns, str(role), fields, notes)
    else:
        _add_exchange(turns, fields, notes)
    notes += [f"the key '{key}' of a turn is not used" for key, value in fields.items() if not is_empty(value)]


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _add_exchange(turns: list[Message], fields: dict[str, Any], notes: list[str]) -> None:
    """An item that holds a question and its answer, under keys that stand for the roles."""
    sides = {
        "system": _take(fields, ("system",)),
        "user": _take(fields, PROMPT),
        "assistant": _take(fields, COMPLETION),
    }
    if all(side is None for side in sides.values()):
        raise BadRow("it has no 'role'")
    turns += [{"role": role, "content": as_text(side, notes)} for role, side in sides.items() if side is not None]


def _add_turn(turns: list[Message], spelling: str, fields: dict[str, Any], notes: list[str]) -> None:
    is_call = normal(spelling) in _CALLERS
    role = "assistant" if is_call else _role(spelling)
    value = _take(fields, _CONTENT_KEYS)
    # A tool's result is often an object, and JSON is the only way to show it.
    own_notes: list[str] = []
    content = read_content(None if is_call else value, own_notes)
    notes += [note for note in own_notes if role != "tool" or isinstance(note, Correction)]
    if role == "tool" and content.calls:  # a result that merely looks like a call
        content = Content(as_text(value, []))
    turn: Message = {"role": role, "content": content.text}
    turn |= {key: str(given) for key in ("name", "tool_call_id") if not is_empty(given := fields.pop(key, None))}
    is_trained = _is_trained(_take(fields, _WEIGHT_KEYS))
    calls = content.calls + read_calls(value if is_call else None)
    calls += read_calls(fields.pop("tool_calls", None)) + read_calls(fields.pop("function_call", None))
    reasoning = content.reasoning + read_content(_take(fields, _REASONING_KEYS), notes).text
    if role != "assistant" and (calls or reasoning):
        raise BadRow(f"a {role} turn has {'tool calls' if calls else 'reasoning'}, which only the assistant can have")
    extras = {"reasoning_content": reasoning, "tool_calls": calls, UNTRAINED: role == "assistant" and not is_trained}
    turn |= {key: extra for key, extra in extras.items() if extra}
    turns += content.results
    if is_call and turns and turns[-1]["role"] == "assistant" and _is_one_reply(turns[-1], turn):
        turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + calls
    elif content.text or calls or reasoning or not content.results:
        turns.append(turn)


def _is_one_reply(earlier: Message, call: Message) -> bool:
    """ShareGPT writes a reply's text and each of its calls as turns of their own."""
    return earlier.get(UNTRAINED) == call.get(UNTRAINED) and "reasoning_content" not in call


def _role(spelling: str) -> str:
    if role := _ROLES.get(normal(spelling)):
        return role
    match = nearest(spelling, [*_ROLES, *_CALLERS])
    advice = suggest(match or spelling, [match] if match else _SPELLINGS)
    raise BadRow(f"unknown role '{spelling[:40]}'. {advice}")


def _is_trained(weight: Any) -> bool:
    verdict = True if is_empty(weight) else as_verdict(weight)
    if verdict is None:
        raise BadRow(f"its weight is {str(weight)[:40]}, and must be 1 (trained) or 0 (context only)")
    return verdict


_SPEAKER = "(Human|User|Assistant|System): ?"
_OPENING = re.compile(r"\s*(?:Human|User|System):")
# A single line break parts turns only where blank lines don't, since an answer may quote a dialogue.
_BORDERS = [re.compile(rf"(?:\A\s*|{gap}){_SPEAKER}") for gap in (r"\r?\n\r?\n", r"\r?\n")]


def read_transcript(text: str) -> list[Message] | None:
    if not _OPENING.match(text):
        return None
    for border in _BORDERS:
        _, *pieces = border.split(text)
        if "Assistant" in pieces[::2]:
            return [
                {"role": "user" if speaker == "Human" else speaker.lower(), "content": content}
                for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
            ]
    return None
