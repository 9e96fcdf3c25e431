"""Limits how much a data file may ask of the machine. docs/files.md states these limits."""

from typing import Any

from tunecli.errors import UserError

MAX_ROW = 10_000_000  # characters
MAX_COLUMNS = 16_384  # as many as a sheet of Excel has
MAX_NESTING = 100
MAX_UNPACKED = 512 * 2**20
MAX_RATIO = 200  # of unpacked to packed bytes, once past MAX_UNPACKED
MAX_EXPANSION = 2_000  # likewise, with every repeat of a value that is stored once
CELL_BYTES = 32  # what a value counts for beside its text

TOO_LONG = f"the row is over the limit of {MAX_ROW:,} characters"
TOO_WIDE = f"the row is over the limit of {MAX_COLUMNS:,} columns"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels"
NOT_TEXT = "it has bytes that are not text in the file's encoding (if all of it is in another, set data.encoding)"


def too_wide(place: str) -> UserError:
    return UserError(f"{place}: {TOO_WIDE}. Save only the columns that are needed.")


def characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(characters, value.values() if isinstance(value, dict) else value))
    if isinstance(value, bytes):  # a picture, which may be several times as large as the longest text
        return len(value) // 8
    return len(value) if isinstance(value, str) else 1


def is_too_deep(value: Any, text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:  # in the text that it was parsed from
        return False
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
