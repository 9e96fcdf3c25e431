"""A row as its file has it, the record that it means, and the reasons why one is not trained."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunecli.data.layouts.names import spell_columns
from tunecli.errors import UserError


@dataclass(frozen=True, slots=True)
class Row:
    source: str
    line: int
    values: dict[str, Any]
    notes: tuple[str, ...] = ()  # as a record's
    columns: dict[str, Any] | None = None  # `values` and a table's index, where every column was asked for


class Number(float):
    """A number that its file spells otherwise than Python does, such as 3.10."""

    text: str

    @classmethod
    def spelled(cls, text: str, value: float | None = None) -> float:
        if repr(value := float(text) if value is None else value) == text:
            return value
        number = cls(value)
        number.text = text
        return number


class Formatted(str):
    """A spreadsheet's number or date, as text."""

    number: float | None = None  # for a regression, which has no use for a currency sign
    note: str | None = None  # for the record, if the cell is used


@dataclass(frozen=True, slots=True)
class Problem:
    """Says why a row isn't trained."""

    source: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}: {self.reason}"


class Correction(str):
    """A note, or a bad row's reason, which says that the first release made other tokens of the row.

    As a note it is no warning: it tells a run of that release that its data was corrected, not changed.
    """


class BadRow(Exception):
    """The row is faulty. That is an error unless `data.bad_rows` is `skip`."""


class UnusableRow(Exception):
    """The row is sound but has nothing to teach, so it is dropped and counted."""


class RowsRefused(UserError):
    """Some rows are faulty or too long, or none is left."""

    def __init__(self, message: str, *, bad: bool = False, overlong: bool = False) -> None:
        super().__init__(message)
        self.bad = bad  # `data.bad_rows: skip` would leave some of them out
        self.overlong = overlong  # a higher data.max_length would keep some of them


class UnclearColumns(UserError):
    """The columns' roles can't be told. `guess` is the value of data.columns that the message offers, if any."""

    def __init__(self, message: str, guess: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.guess = dict(guess or {})

    @classmethod
    def offering(cls, message: str, guess: Mapping[str, str]) -> "UnclearColumns":
        way_on = "Set data.columns, under `data:` in the config. This is a guess:"
        return cls(f"{message} {way_on}\n  columns: {spell_columns(guess)}", guess)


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
Label = str | list[str] | float | None  # one name or several; a number to predict, or 1 for a good answer and 0 if not


@dataclass(frozen=True, slots=True)
class Record:
    samples: tuple[Sample, ...]  # one; chosen and rejected; two texts; or an anchor, its positive and its negatives
    notes: tuple[str, ...] = ()  # what the user should hear about the row, worded to follow "In 3 rows, "
    label: Label = None
    columns: dict[str, Any] | None = None  # the unused ones, if the row's kind keeps them
    expected: Message | None = None  # the answer that a prompt comes with, which is not trained


@dataclass(frozen=True, slots=True)
class Prompt:
    """Holds an input to answer, classify or embed."""

    input: str | list[Message]  # turns hold their own system prompt
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    second: str | None = None  # of a pair of texts
    samples: tuple[Sample, ...] = field(default=(), compare=False)  # all that was read of its row
