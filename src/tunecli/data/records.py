"""Defines what a row means, whatever layout it was written in."""

from dataclasses import dataclass
from typing import Any

# As chat templates take it: "role" and a string "content", and perhaps "reasoning_content", "tool_calls", "name" or
# "tool_call_id". The roles are system, user, assistant and tool.
Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    trained: tuple[int, ...]  # the indices of the assistant turns to learn
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    """A plain prompt and its answer, which `data.chat` may wrap in the chat template."""

    prompt: str
    answer: str
    system: str | None = None
    raw: bool = False  # the two are one text, cut where a pair's sides part, so no template may come between them


@dataclass(frozen=True, slots=True)
class Document:
    """Text that is trained or read whole, or a picture's path."""

    text: str


Sample = Conversation | Completion | Document
Label = str | float | None  # a name; a number to predict, or 1 for a good answer and 0 for a bad one


@dataclass(frozen=True, slots=True)
class Record:
    samples: tuple[Sample, ...]  # one; chosen and rejected; two texts; or an anchor, its positive and its negatives
    notes: tuple[str, ...] = ()  # what the user should hear about the row, worded to follow "In 3 rows, "
    label: Label = None
    columns: dict[str, Any] | None = None  # the unused ones, if the row's kind keeps them


@dataclass(frozen=True, slots=True)
class Prompt:
    """Holds an input to answer, classify or embed."""

    input: str | list[Message]  # turns hold their own system prompt
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    second: str | None = None  # of a pair of texts
