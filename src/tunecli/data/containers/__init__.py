"""Data files to rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunecli.data.rows import Problem, Row
from tunecli.errors import UserError


def read_rows(source: str) -> Iterator[Row | Problem]:
    try:
        text = Path(source).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"The data file {source} does not exist.") from None
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"The data file {source} can't be read: {error}.") from None
    if text.lstrip().startswith("["):
        try:
            yield from (_row(source, number, item) for number, item in enumerate(json.loads(text), start=1))
        except json.JSONDecodeError as error:
            raise UserError(f"{source}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
        return
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                yield _row(source, number, json.loads(line))
            except json.JSONDecodeError as error:
                yield Problem(source, number, f"this is not valid JSON ({error.msg})")


def _row(source: str, line: int, item: Any) -> Row | Problem:
    return Row(source, line, item) if isinstance(item, dict) else Problem(source, line, "a row must be a JSON object")
