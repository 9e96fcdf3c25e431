"""Walks JSON text one value at a time, counting lines, with only a window of it in memory.

The standard library parses each value. ijson would give no line, and can't go on after a bad row.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tunecli.charsets import DAMAGED
from tunecli.data.formats.limits import MAX_NESTING, MAX_ROW, NOT_TEXT, TOO_DEEP, TOO_LONG, is_too_deep
from tunecli.data.rows import Number

_WINDOW = 2**16
_MARGIN = 16  # a value or an error this near the window's end may be due to the cut
# Between values: commas, the marks of joined files, comment lines and a chat's code fences.
_GAP = re.compile(r"(?:[\s,\ufeff\x1e\x1a]+|(?://|#|```)[^\n]*)*")
_decode = json.JSONDecoder(parse_float=Number.spelled).raw_decode


class Fault(Exception):
    """A value that can't be used. The scanner stands at its start."""

    def __init__(self, reason: str, line: int) -> None:
        super().__init__(reason)
        self.line = line
        self.is_too_long = reason == TOO_LONG


class Scanner:
    def __init__(self, stream: IO[str]) -> None:
        self.line = 1
        self._stream = stream
        self._text, self._at, self._ended, self._suspect = "", 0, False, False
        self._gap = "\n"

    def peek(self) -> str:
        """Moves to the next value or bracket, and returns its first character; nothing at the end."""
        while (end := _GAP.match(self._text, self._at).end()) + _MARGIN > len(self._text):  # type: ignore[union-attr]
            if self._ended:
                break
            if end - self._at > MAX_ROW:
                self._move(end)
            self._fill()
        if end > self._at:
            self._gap = self._text[self._at : end]
            self.line += self._gap.count("\n")
            self._at = end
        return self._text[end : end + 1]

    def step(self) -> None:
        self._at += 1
        self._gap = ""

    def ahead(self, pattern: re.Pattern[str]) -> bool:
        if len(self._text) - self._at < _WINDOW // 2 and not self._ended:
            self._fill()
        return bool(pattern.match(self._text, self._at))

    @property
    def indent(self) -> int | None:
        """Of the next value, if it is the first on its line."""
        _, newline, space = self._gap.rpartition("\n")
        return len(space) if newline else None

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
                if self._ended or end + _MARGIN <= len(self._text):
                    break
            except json.JSONDecodeError as error:
                if self._ended or not (error.pos + _MARGIN > len(self._text) or error.msg.startswith("Unterminated")):
                    line = self.line + self._text.count("\n", self._at, min(error.pos, len(self._text.rstrip())))
                    raise Fault(_explain(error), line) from None
            except RecursionError:
                raise Fault(TOO_DEEP, self.line) from None
            except ValueError:
                raise Fault("it has a number with too many digits", self.line) from None
            if len(self._text) - self._at > MAX_ROW + _MARGIN:
                raise Fault(TOO_LONG, self.line)
            self._fill()
        self._check(value, self._text[self._at : end])
        self._move(end)
        self._gap = ""
        return value

    def keys(self) -> Iterator[str]:
        """Enters an object. The caller takes each key's value before asking for the next key."""
        self.step()
        while self.peek() != "}":
            key = self.value()
            if not isinstance(key, str) or self.peek() != ":":
                raise Fault("this is not valid JSON (a key and a colon are expected)", self.line)
            self.step()
            self.peek()
            yield key
        self.step()

    def skip_to(self, pattern: re.Pattern[str]) -> None:
        """Moves to the next line that `pattern` matches from its newline, or to the end."""
        while not (match := pattern.search(self._text, self._at)) and not self._ended:
            self._move(max(self._at, len(self._text) - 1024))
            self._fill()
        self._move(match.start() if match else len(self._text))

    def _check(self, value: Any, text: str) -> None:
        if len(text) > MAX_ROW:
            raise Fault(TOO_LONG, self.line)
        if len(text) > 2 * MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING and is_too_deep(value):
            raise Fault(TOO_DEEP, self.line)
        if self._suspect and DAMAGED in text:
            raise Fault(NOT_TEXT, self.line)
        if self._suspect and ("\\ud" in text or "\\uD" in text):
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise Fault("it has half of an escaped character, such as an emoji cut in two", self.line) from None

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        # Doubling keeps the repeated attempts at a long row linear.
        rest = self._text[self._at :]
        more = self._stream.read(max(_WINDOW, len(rest)))
        self._text, self._at, self._ended = rest + more, 0, not more
        self._suspect = any(sign in self._text for sign in (DAMAGED, "\\ud", "\\uD"))


def _explain(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if error.msg.startswith("Unterminated") or (error.msg.startswith("Invalid control") and found == "\n"):
        return "this is not valid JSON (the line ends inside a text; a line break there is written \\n)"
    if found and found in "'“”":
        return f'this is not valid JSON (it has {found} where JSON needs ")'
    return f"this is not valid JSON ({error.msg.removesuffix(' at')})"
