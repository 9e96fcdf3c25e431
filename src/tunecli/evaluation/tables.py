"""Rows of results as a file, in the format that its extension names."""

import csv
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from tunecli import files
from tunecli.errors import UserError

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_EXTENSIONS = (*_DELIMITERS, ".jsonl", ".json")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # some spreadsheets take the full-width signs too
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)*([eE][+-]?[0-9]+)?")


def check_table(path: Path, overwrite: bool, keep: Iterable[str | None] = ()) -> None:
    """`keep` are the command's inputs, which even `overwrite` doesn't replace."""
    if path.exists() and any(name and Path(name).exists() and path.samefile(name) for name in keep):
        raise UserError(f"{path} is also an input. Choose another name for the output.")
    files.check_new_file(path, overwrite)
    if path.suffix.lower() not in _EXTENSIONS:
        raise UserError(f"{path}: the extension chooses the format. Use one of {', '.join(_EXTENSIONS)}.")


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.staging(path.parent) as stage:
        # Not files.write_text, which on Windows would rewrite the line ends inside cells.
        with (stage / path.name).open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            _write(file, path.suffix.lower(), rows)
        files.publish(stage, path.parent)


def _write(file: IO[str], extension: str, rows: Sequence[Mapping[str, Any]]) -> None:
    if extension in _DELIMITERS:
        columns = list(dict.fromkeys(column for row in rows for column in row))
        writer = csv.writer(file, delimiter=_DELIMITERS[extension])
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
        return
    lines = [_json({column: _finite(value) for column, value in row.items()}) for row in rows]
    file.write("\n".join(lines) + "\n" if extension == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]\n")


def _cell(value: Any) -> str:
    """A leading apostrophe makes a spreadsheet take for text what it would otherwise run."""
    if _finite(value) is None:
        return ""
    text = _json(value) if isinstance(value, dict | list | bool) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
