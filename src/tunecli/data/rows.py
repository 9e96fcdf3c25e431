"""Defines rows, which know where they came from, and the reasons why one is not trained."""

from collections.abc import Mapping
from dataclasses import dataclass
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
