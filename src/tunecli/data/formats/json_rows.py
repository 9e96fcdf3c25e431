"""Reads JSON Lines, arrays, objects one after another, and an object that wraps the rows or holds their columns."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from tunecli.charsets import DAMAGED
from tunecli.data.formats.file import DataFile
from tunecli.data.formats.limits import CELL_BYTES, MAX_NESTING, MAX_ROW, NOT_TEXT, TOO_DEEP, TOO_LONG, is_too_deep
from tunecli.data.formats.table import COLUMN_NAMES
from tunecli.data.rows import Number, Problem, Row
from tunecli.errors import UserError

_WRAPPERS = ("train", "data", "rows", "records", "examples", "items", "instances", "samples", "dataset", "results")
_TURN_KEYS = ({"role", "content"}, {"role", "parts"}, {"role", "tool_calls"}, {"from", "value"})
_TURNS = re.compile(r'\[\s*\{\s*"(role|content|from|value)"\s*:\s*"(?:[^"\\]|\\.)*+"\s*,\s*"(role|content|from|value)"')
_Item = tuple[int, Any]  # a line, and what is there: a value, a Fault, or an index and its row
_WINDOW = 2**16
_MARGIN = 16  # a value or an error this near the window's end may be due to the cut
# Between values: commas, the marks of joined files, comment lines and a chat's code fences.
_GAP = re.compile(r"(?:[\s,\ufeff\x1e\x1a]+|(?://|#|```)[^\n]*)*")
_decode = json.JSONDecoder(parse_float=Number.spelled).raw_decode


class JSONError(Exception):
    """A value can't be used. The scanner stands at its start."""

    def __init__(self, reason: str, line: int) -> None:
        super().__init__(reason)
        self.line = line
        self.is_too_long = reason == TOO_LONG


class Scanner:
    """Walks JSON text one value at a time, counting lines, with only a window of it in memory.

    The standard library parses each value. ijson would give no line, and can't go on after a bad row.
    """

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
        """Returns the indent of the next value, if it is the first on its line."""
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
                    raise JSONError(_explain(error), line) from None
            except RecursionError:
                raise JSONError(TOO_DEEP, self.line) from None
            except ValueError:
                raise JSONError("it has a number with too many digits", self.line) from None
            if len(self._text) - self._at > MAX_ROW + _MARGIN:
                raise JSONError(TOO_LONG, self.line)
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
                raise JSONError("this is not valid JSON (a key and a colon are expected)", self.line)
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
            raise JSONError(TOO_LONG, self.line)
        if len(text) > 2 * MAX_NESTING and is_too_deep(value, text):
            raise JSONError(TOO_DEEP, self.line)
        if self._suspect and DAMAGED in text:
            raise JSONError(NOT_TEXT, self.line)
        if self._suspect and ("\\ud" in text or "\\uD" in text):
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise JSONError("it has half of an escaped character, such as an emoji cut in two", self.line) from None

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        # Doubling keeps the repeated attempts at a long row linear.
        rest = self._text[self._at :]
        more = self._stream.read(max(_WINDOW, len(rest)))
        self._text, self._at, self._ended = rest + more, 0, not more
        self._suspect = any(sign in self._text for sign in (DAMAGED, "\\ud", "\\uD"))


def read(file: DataFile) -> Iterator[Row | Problem]:
    # Where the whole file is one line, a row is easier to find by its place.
    by_position = _is_one_line(file)
    are_texts = None
    for place, (line, item) in enumerate(_items(file), start=1):
        line = place if by_position else line
        if are_texts is None:
            are_texts = isinstance(item, str)
        if isinstance(item, tuple):
            index, values = item
            yield Row(file.source, line, values, columns={"index": index, **values} if file.options.keep_all else None)
        elif isinstance(item, dict):
            yield Row(file.source, line, item)
        elif isinstance(item, JSONError):
            yield Problem(file.source, line, str(item))
        elif isinstance(item, list) and item and _is_turn(item[0]):
            yield Row(file.source, line, {"messages": item})
        elif are_texts and (isinstance(item, str) or (item is None and file.options.keep_all)):
            yield Row(file.source, line, {"text": item})
        else:
            yield Problem(file.source, line, 'a row must be a JSON object, such as {"text": "..."}')


def _is_one_line(file: DataFile) -> bool:
    with file.text() as stream:
        while chunk := stream.readline(2**20):
            if chunk.endswith("\n"):
                return not stream.read(1024).strip()
    return True


def _items(file: DataFile) -> Iterator[_Item]:
    outline = _outline(file)
    path = _wrapper(file, outline or {})
    with file.text() as stream:
        scanner = Scanner(stream)
        try:
            if path:
                yield from _wrapped(scanner, path)
            elif outline is not None:
                yield from _lone_object(file, scanner)
            else:
                yield from _sequence(scanner)
        except JSONError as fault:
            raise UserError(f"{file.source}, line {fault.line}: {fault}. The rest can't be read; mend it.") from None


def _sequence(scanner: Scanner) -> Iterator[_Item]:
    while first := scanner.peek():
        if first == "[" and not scanner.ahead(_TURNS):
            yield from _array(scanner)
            continue
        line = scanner.line
        try:
            yield line, scanner.value()
        except JSONError as fault:
            yield _recover(scanner, fault, rf"\n[ \t]{{0,{scanner.indent or 0}}}[^\s}}\]]")


def _array(scanner: Scanner) -> Iterator[_Item]:
    scanner.step()
    while (first := scanner.peek()) != "]":
        line = scanner.line
        if not first:
            yield line, JSONError("the file ends before the list of rows does, so it may be cut short", line)
            return
        try:
            yield line, scanner.value()
        except JSONError as fault:
            if (indent := scanner.indent) is None:  # nothing shows where the next row starts
                raise
            yield _recover(scanner, fault, rf"\n(?:[ \t]{{{indent}}}\{{|[ \t]{{0,{indent}}}\])")
    scanner.step()


def _recover(scanner: Scanner, fault: JSONError, next_row: str) -> _Item:
    start = scanner.line
    scanner.skip_to(re.compile(next_row))
    # A row that lacks its closing brace is only found out in the next one.
    return (fault.line if fault.line <= scanner.line else start), fault


def _outline(file: DataFile) -> dict[tuple[str, ...], Any] | None:
    """Maps a lone object's keys to the first item of each list and the type of each other value; else None."""
    found: dict[tuple[str, ...], Any] = {}

    def walk(path: tuple[str, ...]) -> None:
        for key in scanner.keys():  # noqa: SIM118 (not a dict)
            if scanner.peek() == "[":
                first: list[Any] = []
                found[(*path, key)] = first
                for _, item in _array(scanner):
                    if not first and not isinstance(item, JSONError):
                        first.append(item)
            elif scanner.peek() == "{" and key.lower() in _WRAPPERS and len(path) < 2:
                walk((*path, key))
            else:
                found[(*path, key)] = type(scanner.value())

    with file.text() as stream:
        scanner = Scanner(stream)
        if scanner.peek() != "{":
            return None
        try:
            walk(())
        except JSONError as fault:
            if fault.is_too_long and scanner.peek() == "{":
                raise _too_large(file) from None
            # Reading a broken wrapper's list finds the fault's own line.
            return found if any(path[-1] in _WRAPPERS and _holds_rows(found[path]) for path in found) else None
        return None if scanner.peek() else found


def _wrapper(file: DataFile, outline: dict[tuple[str, ...], Any]) -> tuple[str, ...] | None:
    """Returns the keys that lead to the list of rows."""
    lists = {".".join(path): path for path, value in outline.items() if _holds_rows(value)}
    if not lists:
        file.refuse_part()
    if part := file.chosen_part(list(lists)):
        return lists[part]
    if any(value is str and path[0].lower() in COLUMN_NAMES - {"id", "name"} for path, value in outline.items()):
        lists = {name: path for name, path in lists.items() if path[-1].lower() in _WRAPPERS}  # else it is one row
    if any(isinstance(value, list) and value and _is_turn(value[0]) for value in outline.values()):
        return None
    usual = [name for wrapper in _WRAPPERS for name, path in lists.items() if path[-1].lower() == wrapper]
    if len(lists) > 1 and not usual:
        raise UserError(
            f"{file.source} has several lists of rows: {', '.join(lists)}. "
            f"Choose one, as in {file.source}@{next(iter(lists))}."
        )
    if not lists:
        return None
    name = (usual or list(lists))[0]
    if others := [other for other in lists if other != name]:
        file.warnings.append(
            f"{file.source}: the rows under '{name}' are read, and not those under {', '.join(others)}. "
            f"To choose, write {file.path.name}@{others[0]}."
        )
    return lists[name]


def _holds_rows(first: Any) -> bool:
    return isinstance(first, list) and bool(first) and isinstance(first[0], dict) and not _is_turn(first[0])


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and any(keys <= {key.lower() for key in item} for keys in _TURN_KEYS)


def _wrapped(scanner: Scanner, path: tuple[str, ...]) -> Iterator[_Item]:
    scanner.peek()
    for key in scanner.keys():  # noqa: SIM118 (not a dict)
        if key == path[0] and scanner.peek() == ("{" if path[1:] else "["):
            yield from _wrapped(scanner, path[1:]) if path[1:] else _array(scanner)
        elif scanner.peek() == "[":
            for _ in _array(scanner):
                pass
        else:
            scanner.value()


def _lone_object(file: DataFile, scanner: Scanner) -> Iterator[_Item]:
    """Reads an object as one row, or as a table in one of pandas' layouts, whose rows go by their position."""
    scanner.peek()
    line = scanner.line
    try:
        whole = scanner.value()
    except JSONError as fault:
        raise _too_large(file) if fault.is_too_long else fault from None
    rows = _table(file, whole)
    yield from [(line, whole)] if rows is None else enumerate(rows, start=1)


def _table(file: DataFile, whole: dict[str, Any]) -> Iterable[Any] | None:
    values = list(whole.values())
    if not values or any(whole.get(key) == [] for key in _WRAPPERS):
        return []
    if all(isinstance(value, list) for value in values):
        names, data = whole.get("columns"), whole.get("data")
        if names and data and all(isinstance(cells, list) and len(cells) == len(names) for cells in data):
            rows = (dict(zip(map(str, names), cells, strict=True)) for cells in data)
            return zip(whole["index"], rows, strict=True) if len(whole.get("index", ())) == len(data) else rows
        if len(set(map(len, values))) == 1 and not any(value and _is_turn(value[0]) for value in values):
            return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    if all(isinstance(value, dict) and not _is_turn(value) for value in values):
        labels = dict.fromkeys(label for value in values for label in value)
        if all(map(str.isdigit, labels)) or COLUMN_NAMES & set(whole):
            file.check_expanded(CELL_BYTES * len(labels) * len(whole))
            return ((label, {name: column.get(label) for name, column in whole.items()}) for label in labels)
        return whole.items()
    return None


def _too_large(file: DataFile) -> UserError:
    return UserError(
        f"{file.source}, line 1: the file is one JSON object, and {TOO_LONG}. "
        "Save it with one row a line; in pandas, to_json(orient='records', lines=True)."
    )


def _explain(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if error.msg.startswith("Unterminated") or (error.msg.startswith("Invalid control") and found == "\n"):
        return "this is not valid JSON (the line ends inside a text; a line break there is written \\n)"
    if found and found in "'“”":
        return f'this is not valid JSON (it has {found} where JSON needs ")'
    return f"this is not valid JSON ({error.msg.removesuffix(' at')})"
