"""Rows that know where they came from, and the reasons why one is not trained."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Row:
    source: str
    line: int
    values: dict[str, Any]
    notes: tuple[str, ...] = ()  # as a record's


@dataclass(frozen=True, slots=True)
class Problem:
    """Why a row isn't trained."""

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
