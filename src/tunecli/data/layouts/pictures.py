"""Reads a row's pictures, in each usual spelling, as marks in its text that say where each picture is to be found."""

import base64
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunecli.data.formats.sources import is_picture, resolve_path
from tunecli.data.layouts.cells import is_empty, parse_nested
from tunecli.data.rows import BadRow, Completion, Conversation, Document, Sample
from tunecli.terminal import plural

TYPED_MARKER = "<image>"
# A mark names a file to open, so it starts with random private-use characters, which no text can imitate.
MARK_START, _MARK_END = "".join(chr(0xE000 + secrets.randbelow(4096)) for _ in range(8)), "\ufdd2"
MARK = re.compile(f"{MARK_START}([^{_MARK_END}]*){_MARK_END}")
BARE_MARK = MARK_START + _MARK_END  # its picture is listed elsewhere

# The keys under which parts and cells hold a picture, or an object that does.
_HOLDERS = ("bytes", "image", "image_url", "path", "url", "source", "inlineData", "inline_data")
_BASE64 = re.compile("(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/]{20}")  # how PNG, JPEG, GIF and WebP start


def mark(source: str) -> str:
    """Returns the mark of a path or a data URL."""
    return MARK_START + source + _MARK_END


def source_of(value: Any) -> str:
    """Returns the path or data URL in a content part or a cell, or an empty text if it has none."""
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    if isinstance(value, dict):
        if isinstance(encoded := value.get("base64") or value.get("data"), str):
            return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
        return next(filter(None, (source_of(value.get(key)) for key in _HOLDERS)), "")
    text = value.strip().removeprefix("file://") if isinstance(value, str) else ""
    return f"data:;base64,{text}" if _BASE64.match(text) else text


def _items(cell: Any) -> list[Any]:
    cell = parse_nested(cell)
    return [item for item in (cell if isinstance(cell, list) else [cell]) if not is_empty(item)]


def holds_pictures(cell: Any, file: str = "") -> bool:
    """Tells a picture from what else a column called `image` may hold, such as the name of a container."""
    return any(_is_picture(item, file) for item in _items(cell))


def _is_picture(item: Any, file: str) -> bool:
    if isinstance(item, str):
        path = Path((source := source_of(item)).partition("?")[0])
        return source.startswith("data:") or is_picture(path) or os.path.isfile(resolve_path(file, source))  # noqa: PTH113
    return isinstance(item, bytes) or (isinstance(item, dict) and not item.keys().isdisjoint((*_HOLDERS, "base64")))


def listed_sources(cell: Any) -> list[str]:
    sources = list(map(source_of, _items(cell)))
    if not all(sources):
        raise BadRow("a picture must be a path, a data URL or the bytes of a file")
    return sources


def texts_of(sample: Sample) -> list[str]:
    if isinstance(sample, Conversation):
        return [turn["content"] for turn in sample.messages]
    return [sample.text] if isinstance(sample, Document) else [sample.system or "", sample.prompt, sample.answer]


def has_marks(sample: Sample) -> bool:
    return any(MARK_START in text for text in texts_of(sample))


def map_inputs(sample: Completion | Conversation, change: Callable[[str], str]) -> Completion | Conversation:
    """Changes each text that the model is given, in order, and none of its answers."""
    if isinstance(sample, Completion):
        return replace(sample, system=sample.system and change(sample.system), prompt=change(sample.prompt))
    turns = [
        turn if turn["role"] == "assistant" else turn | {"content": change(turn["content"])} for turn in sample.messages
    ]
    return replace(sample, messages=turns)


def with_pictures(sample: Sample, listed: Sequence[str] | None, file: str = "") -> Sample:
    """Puts the `listed` pictures at the sample's bare marks or typed markers, or else before its first question.

    A row without a list keeps a typed marker as text. Paths are resolved from the folder of its `file`.
    """
    if isinstance(sample, Document):
        if listed or has_marks(sample):
            raise BadRow("it has a picture and no prompt; add a prompt, or set `images: none` in data.columns")
        return sample
    if any(MARK_START in text for text in _answers(sample)):
        raise BadRow("an answer has a picture, and a model writes only text")
    if listed is not None and not has_marks(sample):
        sample = map_inputs(sample, lambda text: text.replace(TYPED_MARKER, BARE_MARK))
    places = sum(text.count(BARE_MARK) for text in texts_of(sample))
    if listed and not has_marks(sample):
        sample, places = _opened_with(sample, BARE_MARK * len(listed)), len(listed)
    # Some files list a picture and name it in its part too.
    if places != len(listed or ()) and (places or not has_marks(sample)):
        raise BadRow(f"its text has a place for {plural(places, 'picture')}, and it comes with {len(listed or ())}")
    sources = iter(listed or ())

    def resolved(match: re.Match[str]) -> str:
        source = match[1] or next(sources)
        if re.match(r"\w+://", source):
            raise BadRow(f"the picture {source[:200]} is an address; download it, and name the file")
        return mark(source if source.startswith("data:") else resolve_path(file, source))

    return map_inputs(sample, lambda text: MARK.sub(resolved, text))


def _answers(sample: Completion | Conversation) -> Iterable[str]:
    if isinstance(sample, Completion):
        return [sample.answer]
    answers = (turn for turn in sample.messages if turn["role"] == "assistant")
    return (turn["content"] + turn.get("reasoning_content", "") for turn in answers)


def _opened_with(sample: Completion | Conversation, marks: str) -> Completion | Conversation:
    if isinstance(sample, Completion):
        return replace(sample, prompt=marks + sample.prompt)
    turns = list(sample.messages)
    if (first := next((index for index, turn in enumerate(turns) if turn["role"] == "user"), None)) is None:
        raise BadRow("it has a picture, and no user turn to show it in")
    turns[first] = turns[first] | {"content": marks + turns[first]["content"]}
    return replace(sample, messages=turns)


def as_parts(text: str) -> list[Mapping[str, str]]:
    """Returns a turn's text as the content parts that a chat template takes."""
    first, *rest = ({"type": "text", "text": piece} for piece in text.split(BARE_MARK))
    parts = [first, *(part for piece in rest for part in ({"type": "image"}, piece))]
    return [part for part in parts if part.get("text") != "" or not rest]
