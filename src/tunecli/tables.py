"""Writes rows of results to a file, in the format that its extension names."""

import base64
import csv
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from tunecli import files
from tunecli.errors import UserError

EXCEL_CELL_LIMIT = 32_767  # characters
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_EXTENSIONS = (*_DELIMITERS, ".jsonl", ".json")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # some spreadsheets take the full-width signs too
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)*([eE][+-]?[0-9]+)?")


def check_table(path: Path, overwrite: bool) -> None:
    files.check_new_file(path, overwrite)
    if path.suffix.lower() not in _EXTENSIONS:
        raise UserError(f"{path}: the extension chooses the format. Use one of {', '.join(_EXTENSIONS)}.")


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> set[str]:
    """Returns the columns that have cells too long for a spreadsheet."""
    # Not files.write_text, which on Windows would rewrite the line ends inside cells.
    with (
        files.replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if delimiter := _DELIMITERS.get(path.suffix.lower()):
            return _write_delimited(file, delimiter, rows)
        is_array = path.suffix.lower() == ".json"
        file.write("[\n" * is_array)
        for number, row in enumerate(rows, start=1):
            line = _json({column: _finite(value) for column, value in row.items()})
            file.write(line + (",\n" if is_array and number < len(rows) else "\n"))
        file.write("]\n" * is_array)
        return set()


def _write_delimited(file: IO[str], delimiter: str, rows: Sequence[Mapping[str, Any]]) -> set[str]:
    columns, too_long = list(dict.fromkeys(column for row in rows for column in row)), set[str]()
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(map(_cell, columns))
    for row in rows:
        cells = {column: _cell(row.get(column)) for column in columns}
        too_long.update(column for column, cell in cells.items() if len(cell) > EXCEL_CELL_LIMIT)
        writer.writerow(cells.values())
    return too_long


def _cell(value: Any) -> str:
    """Formats a cell. A leading apostrophe makes a spreadsheet take for text what it would otherwise run."""
    if _finite(value) is None:
        return ""
    text = _json(value) if isinstance(value, Mapping | list | bool) else _plain(value)
    return f"'{text}" if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):  # a picture from a Parquet file, in a form that can be read again
        return "data:;base64," + base64.b64encode(value).decode()
    return dict(value.items()) if isinstance(value, Mapping) else str(value)
