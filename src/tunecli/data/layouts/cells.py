"""Looks up a row's cells by role, and converts the values that a cell may hold."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunecli.data.formats.limits import is_too_deep
from tunecli.data.rows import BadRow, Correction, Number

_AS_WRITTEN = Correction("a number keeps the digits that it was written with")
_AS_JSON = "a list or an object stands where text is expected, and is written as JSON"
_ARRAY_ITEM = r"""'[^']*'|"[^"]*"|-?\d+\.?\d*"""
_PRINTED_ARRAY = re.compile(rf"\s*\[\s*(?:{_ARRAY_ITEM})(?:\s+(?:{_ARRAY_ITEM}))++\s*\]\s*")  # numpy's has no commas


@dataclass(slots=True)
class Cells:
    values: Mapping[str, Any]
    columns: Mapping[str, str]
    source: str = ""
    notes: list[str] = field(default_factory=list)

    def get(self, role: str) -> Any:
        """Returns the role's cell, or None if the row lacks it or leaves it empty."""
        if role not in self.columns:
            return None
        cell = self.values[self.columns[role]]
        return None if is_empty(cell) else cell

    def need(self, role: str) -> Any:
        if (cell := self.get(role)) is None:
            raise self.fault(role, "is empty")
        return cell

    def fault(self, role: str, reason: str) -> BadRow:
        return BadRow(f"the column '{self.columns[role]}' {reason}")


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    if isinstance(cell, list | dict):
        return not cell
    return cell is None or cell != cell  # NaN is how pandas writes a gap


def as_text(value: Any, notes: list[str]) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        notes.append(_AS_JSON)
    return _as_json(value, notes)


def _as_json(value: Any, notes: list[str]) -> str:
    """Writes a value as json.dumps does, which can't be told to keep 3.10."""
    if isinstance(value, Number):
        notes.append(_AS_WRITTEN)
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(_as_json(item, notes) for item in value)}]"
    if isinstance(value, dict):
        items = (f"{_as_json(str(key), notes)}: {_as_json(item, notes)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    return json.dumps(value, ensure_ascii=False, default=str)


def parse_nested(cell: Any) -> Any:
    """Parses a string that spells a list or an object, as JSON or as Python prints it. Other cells are unchanged."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    try:
        value = _parse(text)
        if "\\ud" in text or "\\uD" in text:  # half of a surrogate pair is no text
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return cell
    return cell if is_too_deep(value, text) else value


def _parse(text: str) -> Any:
    try:
        return json.loads(text, strict=False, parse_float=Number.spelled)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            # pandas prints an array's items on lines of their own, without commas.
            literal = ast.literal_eval(text.replace("}\n {", "}, {"))
        return json.loads(json.dumps(literal))


def as_list(cell: Any) -> list[Any] | None:
    """Returns the list that a cell holds or spells, or None if it has none."""
    if isinstance(cell, str) and _PRINTED_ARRAY.fullmatch(cell):  # Python would join its strings into one
        cell = f"[{', '.join(re.findall(_ARRAY_ITEM, cell))}]"
    return value if isinstance(value := parse_nested(cell), list) else None


def as_bool(cell: Any) -> bool | None:
    """Reads true or false, however a table spells them; anything else gives None."""
    word = str(cell).strip().lower()
    return True if word in ("true", "1", "1.0") else False if word in ("false", "0", "0.0") else None


def as_label(label: Any, notes: list[str]) -> str:
    """Spells a label alike in every format: a table with a gap turns 1 into 1.0, and each has its own true."""
    name = as_text(label, [] if isinstance(label, list | dict) else notes).strip()
    return name.lower() if name.lower() in ("true", "false") else re.sub(r"\A(-?\d+)\.0+\Z", r"\1", name)
