"""Reads chat turns, with their content parts and tool calls, from any usual format into the one that templates take."""

import re
from dataclasses import dataclass, field
from typing import Any

from tunecli.data.layouts.cells import as_bool, as_text, is_empty, parse_nested
from tunecli.data.layouts.names import COMPLETION, PROMPT, normal
from tunecli.data.layouts.pictures import mark, source_of
from tunecli.data.rows import BadRow, Correction, Message
from tunecli.errors import nearest, suggest

UNTRAINED = "untrained"  # the key of a turn that is context only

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
_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("thinking", "reasoning")
_PICTURE = ("image", "image_url", "input_image")
_MEDIA = (*_PICTURE, "audio", "audio_url", "input_audio", "video", "video_url", "file")
_KINDS = (*_TEXT, *_REASONING, *_MEDIA, "tool_use", "tool_result")
# Parts of Gemini's and Bedrock's, which have no type but a key that holds the rest, and one of the keys inside it.
_WRAPPED = {
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), ("call", "name")),
    **dict.fromkeys(("functionResponse", "function_response"), ("result", "response")),
    "toolResult": ("result", "toolUseId"),
    **dict.fromkeys(("inlineData", "inline_data"), ("file", "data")),
    "fileData": ("file", "fileUri"),
    "file_data": ("file", "file_uri"),
    "executableCode": ("code", "code"),
    "codeExecutionResult": ("code", "outcome"),
}
_BESIDE = {"thought", "thoughtSignature", "thought_signature"}
_CALL_TYPES = ("function", "function_call", "tool_call", "tool-call")
PART_READ = Correction("a content part is read as what it is, and no longer trained as JSON")


def as_turns(cell: Any) -> list[Any] | None:
    """Returns the turns in a cell that might as well hold plain text or other data."""
    if isinstance(cell, str):
        if not cell.startswith(("[", "{")):
            return None
        cell = parse_nested(cell)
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
            _add(turns, parse_nested(item), notes)
        except BadRow as error:
            reason = f"turn {number}: {error}"
            raise BadRow(Correction(reason) if isinstance(error.args[0], Correction) else reason) from None
    return turns


def _plain_turn(item: Any) -> Message | None:
    """Reads a turn of only a role and a text: the fast path for nearly every turn of nearly every file."""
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
    """Adds the turns of an item that holds a question and its answer, under keys that stand for the roles."""
    role_keys = {"system": ("system",), "user": PROMPT, "assistant": COMPLETION}
    sides = {role: _take(fields, keys) for role, keys in role_keys.items()}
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
    weight = _take(fields, _WEIGHT_KEYS)
    if (is_trained := is_empty(weight) or as_bool(weight)) is None:
        raise BadRow(f"its weight is {str(weight)[:40]}, and must be 1 (trained) or 0 (context only)")
    calls = content.calls + read_calls(value if is_call else None)
    calls += read_calls(fields.pop("tool_calls", None)) + read_calls(fields.pop("function_call", None))
    reasoning = content.reasoning + read_content(_take(fields, _REASONING_KEYS), notes).text
    if role != "assistant" and (calls or reasoning):
        raise BadRow(f"a {role} turn has {'tool calls' if calls else 'reasoning'}, which only the assistant can have")
    extras = {"reasoning_content": reasoning, "tool_calls": calls, UNTRAINED: role == "assistant" and not is_trained}
    turn |= {key: extra for key, extra in extras.items() if extra}
    turns += content.results
    # ShareGPT writes a reply's text and each of its calls as turns of their own.
    continues_reply = is_call and not reasoning and turns and turns[-1]["role"] == "assistant"
    if continues_reply and turns[-1].get(UNTRAINED) == turn.get(UNTRAINED):
        turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + calls
    elif content.text or calls or reasoning or not content.results:
        turns.append(turn)


def _role(spelling: str) -> str:
    if role := _ROLES.get(normal(spelling)):
        return role
    match = nearest(spelling, [*_ROLES, *_CALLERS])
    advice = f"Did you mean '{match}'?" if match else suggest(spelling, _SPELLINGS)
    raise BadRow(f"unknown role '{spelling[:40]}'. {advice}")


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


@dataclass(slots=True)
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tool turns, which Anthropic's form puts in a user's turn


def read_content(value: Any, notes: list[str]) -> Content:
    if not isinstance(value, list | dict):
        return Content("" if value is None or value != value else as_text(value, notes))
    parts = value if isinstance(value, list) else [value]
    is_typed, is_untyped = (
        _has_typed_parts(value),
        any(isinstance(part, dict) and _untyped_kind(part) for part in parts),
    )
    is_lone_call = isinstance(value, dict) and value.get("type") == "tool_use" and "input" in value
    if not (is_typed or is_untyped or is_lone_call):  # data, such as a tool's result
        return Content("" if value == [] else as_text(value, notes))
    content = Content()
    if is_untyped or not is_typed:
        notes.append(PART_READ)
    for part in parts:
        kind = _kind(part)
        if kind in _TEXT:
            content.text += _text(part, kind)
        elif kind in _REASONING:
            content.reasoning += _text(part, kind)
        elif kind in _PICTURE:
            content.text += mark(source_of(part))
        elif kind == "tool_use":
            content.calls += read_calls(part)
        elif kind == "call":
            call = _inner(part)
            content.calls += read_calls({"name": call.get("toolName"), **call, "id": _id(call)})
        elif kind == "result":
            inner = _inner(part)
            given = inner.get("response", inner.get("content"))
            keys = {"name": inner.get("name"), "tool_call_id": _id(inner)}
            result = {"role": "tool", "content": read_content(given, []).text}
            content.results.append(result | {key: str(text) for key, text in keys.items() if text})
        elif kind == "tool_result":
            result = {"role": "tool", "content": read_content(part.get("content"), notes).text}
            content.results.append(result | ({"tool_call_id": str(id_)} if (id_ := part.get("tool_use_id")) else {}))
        else:
            reason = f"it has a content part of type '{kind or 'unknown'}', and only text and pictures can be trained"
            raise BadRow(Correction(reason) if PART_READ in notes else reason)
    return content


def _has_typed_parts(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(part, dict) and _kind(part) in _KINDS for part in value)
    return isinstance(value, dict) and value.get("type") == "text" and value.keys() == {"type", "text"}


def _kind(part: Any) -> Any:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    return "text" if part.keys() == {"text"} else _untyped_kind(part) or part.get("type")


def _untyped_kind(part: dict[str, Any]) -> str | None:
    """Returns the kind of a part that its keys give away."""
    keys = part.keys() - _BESIDE
    if keys == {"text"} and len(part) > 1:
        return "reasoning" if part.get("thought") else "text"
    if len(keys) == 1 and (key := keys.pop()) in _WRAPPED:
        kind, needed = _WRAPPED[key]
        if needed == "data" and isinstance(inner := part[key], dict):
            kind = "image" if str(inner.get("mimeType") or inner.get("mime_type")).startswith("image/") else kind
        return kind if isinstance(part[key], dict) and needed in part[key] else None
    is_call = part.get("type") in _CALL_TYPES and (call := _inner(part)).keys() & {"name", "toolName"}
    return "call" if is_call and call.keys() & {"arguments", "args", "input"} else None


def _inner(part: dict[str, Any]) -> dict[str, Any]:
    inner = next((part[key] for key in (*_WRAPPED, "function") if isinstance(part.get(key), dict)), part)
    return {"id": part.get("id"), **inner}


def _id(fields: dict[str, Any]) -> Any:
    return next(filter(None, map(fields.get, ("call_id", "toolUseId", "toolCallId", "id"))), None)


def _text(part: Any, kind: str) -> str:
    candidates = [part.get(key) for key in (kind, "text", "content", "value")] if isinstance(part, dict) else [part]
    for text in candidates:
        if isinstance(text, str):
            return text
    raise BadRow(f"a content part of type '{kind}' has no text")


def read_tools(cell: Any) -> list[dict[str, Any]] | None:
    return [_tool(tool) for item in _items(cell) for tool in _declared(item)] or None


def _declared(item: Any) -> list[Any]:
    """Returns a tool's functions, of which Gemini lists several in one."""
    listed = isinstance(item, dict) and (item.get("functionDeclarations") or item.get("function_declarations"))
    return listed if isinstance(listed, list) else [item]


def read_calls(cell: Any) -> list[dict[str, Any]]:
    return [_call(item) for item in _items(cell)]


def _items(cell: Any) -> list[Any]:
    value = parse_nested(cell)
    if is_empty(value) or value == "null":
        return []
    return [parse_nested(item) for item in value] if isinstance(value, list) else [value]


def _function(item: Any) -> dict[str, Any] | None:
    """Returns the part with the name, which OpenAI wraps in an object and others don't."""
    function = (item.get("function") or item) if isinstance(item, dict) else None
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]
    return function if is_named else None


def _tool(item: Any) -> dict[str, Any]:
    if not (function := _function(item)):
        raise BadRow("its tools must be a JSON list of functions, each with a 'name'")
    fields = {
        "parameters" if key == "input_schema" else key: value
        for key, value in function.items()
        if value is not None and key != "type"
    }
    if "parameters" in fields:
        fields["parameters"] = parse_nested(fields["parameters"])
    return {"type": "function", "function": fields}


def _call(item: Any) -> dict[str, Any]:
    if not (function := _function(item)):
        raise BadRow("a tool call must be a JSON object with a 'name' and 'arguments'")
    given = (function[key] for key in ("arguments", "input", "args", "parameters") if not is_empty(function.get(key)))
    # Templates serialise the arguments themselves, and would quote a string of JSON a second time.
    arguments = parse_nested(next(given, {}))
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of the call to '{function['name']}' are not a JSON object")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call if is_empty(item.get("id")) else {"id": str(item["id"]), **call}
