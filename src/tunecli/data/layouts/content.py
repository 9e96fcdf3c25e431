"""A turn's content, which is text or a list of typed parts."""

from dataclasses import dataclass, field
from typing import Any

from tunecli.data.layouts.cells import as_text
from tunecli.data.layouts.tools import read_calls
from tunecli.data.records import Message
from tunecli.data.rows import BadRow, Correction

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("thinking", "reasoning")
_MEDIA = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url", "file")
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


@dataclass(slots=True)
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # tool turns, which Anthropic's form puts in a user's turn


def read_content(value: Any, notes: list[str]) -> Content:
    if not has_parts(value):
        return Content("" if value is None or value == [] or value != value else as_text(value, notes))
    content = Content()
    parts = value if isinstance(value, list) else [value]
    if not _has_typed_parts(value) or any(isinstance(part, dict) and _untyped_kind(part) for part in parts):
        notes.append(PART_READ)
    for part in parts:
        kind = _kind(part)
        if kind in _TEXT:
            content.text += _text(part, kind)
        elif kind in _REASONING:
            content.reasoning += _text(part, kind)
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
            reason = f"it has a content part of type '{kind or 'unknown'}', and only text can be trained"
            raise BadRow(Correction(reason) if PART_READ in notes else reason)
    return content


def has_parts(value: Any) -> bool:
    """Tells content parts from data that merely is a list or an object, such as a tool's result."""
    if isinstance(value, list):
        return _has_typed_parts(value) or any(isinstance(part, dict) and _untyped_kind(part) for part in value)
    is_lone = isinstance(value, dict) and (
        _untyped_kind(value) or (value.get("type") == "tool_use" and "input" in value)
    )
    return bool(is_lone) or _has_typed_parts(value)


def _has_typed_parts(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(part, dict) and _kind(part) in _KINDS for part in value)
    return isinstance(value, dict) and value.get("type") == "text" and value.keys() == {"type", "text"}


def _kind(part: Any) -> Any:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    return "text" if part.keys() == {"text"} else _untyped_kind(part) or part.get("type")


def _untyped_kind(part: dict[str, Any]) -> str | None:
    """The kind of a part that its keys give away."""
    keys = part.keys() - _BESIDE
    if keys == {"text"} and len(part) > 1:
        return "reasoning" if part.get("thought") else "text"
    if len(keys) == 1 and (key := keys.pop()) in _WRAPPED:
        kind, needed = _WRAPPED[key]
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
