"""A turn's content, which is text or a list of typed parts."""

from dataclasses import dataclass, field
from typing import Any

from tunecli.data.records import Message
from tunecli.data.rows import BadRow
from tunecli.data.shapes.cells import as_text
from tunecli.data.shapes.tools import read_calls

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("thinking", "reasoning")
_MEDIA = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url", "file")
_KINDS = (*_TEXT, *_REASONING, *_MEDIA, "tool_use", "tool_result")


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
    for part in value if isinstance(value, list) else [value]:
        kind = _kind(part)
        if kind in _TEXT:
            content.text += _text(part, kind)
        elif kind in _REASONING:
            content.reasoning += _text(part, kind)
        elif kind == "tool_use":
            content.calls += read_calls(part)
        elif kind == "tool_result":
            result = {"role": "tool", "content": read_content(part.get("content"), notes).text}
            content.results.append(result | ({"tool_call_id": str(id_)} if (id_ := part.get("tool_use_id")) else {}))
        else:
            raise BadRow(f"it has a content part of type '{kind or 'unknown'}', and only text can be trained")
    return content


def has_parts(value: Any) -> bool:
    """Tells content parts from data that merely is a list or an object, such as a tool's result."""
    if isinstance(value, list):
        return any(isinstance(part, dict) and _kind(part) in _KINDS for part in value)
    return isinstance(value, dict) and value.get("type") == "text" and value.keys() == {"type", "text"}


def _kind(part: Any) -> Any:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    return "text" if part.keys() == {"text"} else part.get("type")


def _text(part: Any, kind: str) -> str:
    candidates = [part.get(key) for key in (kind, "text", "content", "value")] if isinstance(part, dict) else [part]
    for text in candidates:
        if isinstance(text, str):
            return text
    raise BadRow(f"a content part of type '{kind}' has no text")
