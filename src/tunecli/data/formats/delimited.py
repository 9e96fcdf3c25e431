"""Reads CSV and similar tables, with any usual separator. Cells stay the strings that they are.

The separator is found together with the header: sniffers split a lone column at its commas, and stumble over titles.
"""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from tunecli.charsets import DAMAGED
from tunecli.data.formats import table
from tunecli.data.formats.file import DataFile
from tunecli.data.formats.limits import MAX_COLUMNS, MAX_ROW, NOT_TEXT, TOO_LONG
from tunecli.data.rows import Problem, Row

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_DECLARED = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)
_FENCE = re.compile(r"```\w*\s*")


@dataclass(frozen=True)
class Dialect:
    separator: str
    spaced: bool = False  # a space follows each separator
    is_evident: bool = False  # the text is a table, whatever the file's name says


def sniff(file: DataFile) -> Dialect:
    if declared := _DECLARED.match(file.opening):
        return Dialect(declared[1], is_evident=True)
    with closing(file.lines()) as whole:
        lines = list(itertools.islice(whole, file.opening.count("\n") + 1))  # the last one uncut
    best, best_score = Dialect(_NO_SEPARATOR), (False, 0.5)
    for separator in _SEPARATORS:
        parsed = itertools.islice(_parse(file.source, iter(lines), Dialect(separator)), table.SAMPLE)
        grid = [entry[1][: MAX_COLUMNS + 1] for entry in parsed if not isinstance(entry, Problem)]
        start = table.find_header(grid, file.options.names)
        if start is None or len(header := grid[start]) < 2:
            continue
        used = [cells for cells in grid if table.filled(cells)]
        is_known = table.known_names(header) >= 2
        if not is_known and len(used[0]) == 1 and table.known_names(used[0]):
            continue  # one column, whose texts have commas
        body = [cells for cells in grid[start:] if table.filled(cells)]
        share = sum(len(cells) == len(header) for cells in body) / len(body)
        is_named = all(re.fullmatch(r"\s?[^\n]{0,60}?(?<![.?!])", cell) for cell in header)
        is_first = header is used[0]
        # Below a title, or with sentences for names, only a regular grid is taken for a table.
        score = (is_known, share * len(body) / len(used) + (0.5 if is_named and is_first else 0))
        if is_named and share > 0.8 and len(body) > 1:
            score = (is_known, max(score[1], 0.51))
        if separator == "\t" and file.suffix in (".tsv", ".tab") and share == 1:
            score = (is_known, score[1] + 0.51)  # the name breaks a tie with the texts' commas
        if score > best_score or (is_known and not best_score[0]):
            spaced = all(cell.startswith(" ") for cell in header[1:] if cell) and any(header[1:])
            is_plain = share == 1 and is_first and len(body) > 1 and all(re.fullmatch(r"[\w-]*", c) for c in header)
            is_evident = separator != "|" and (is_plain or (is_known and share > 0.5 and len(used) - len(body) < 5))
            best, best_score = Dialect(separator, spaced, is_evident), score
    return best


def read(file: DataFile, dialect: Dialect) -> Iterator[Row | Problem]:
    file.refuse_part()
    advice = f"put double quotes around a cell that holds {dialect.separator!r}"
    return table.read(file, _parse(file.source, file.lines(), dialect), advice)


def _parse(source: str, lines: Iterator[str], dialect: Dialect) -> Iterator[table.Cells | Problem]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 1))
    taken: list[str] = []  # the lines of the row being read
    returned: deque[str] = deque()
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        while (line := returned.popleft() if returned else next(lines, None)) is not None:
            taken.append(line)
            size += len(line)
            if size > MAX_ROW:
                raise csv.Error(TOO_LONG)
            yield line

    number = 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=dialect.separator, skipinitialspace=dialect.spaced, strict=True):
                if any(DAMAGED in line for line in taken):
                    yield Problem(source, number, NOT_TEXT)
                elif not ((number == 1 and _DECLARED.match(taken[0])) or _FENCE.fullmatch(taken[0])):
                    yield number, cells
                number, size = number + len(taken), 0
                taken.clear()
            return
        except csv.Error:
            # A stray quote swallows the lines after it, so they are read again.
            if size > MAX_ROW:
                yield Problem(source, number, f"{TOO_LONG}, or a quote is never closed")
            elif dialect.separator in ("\t", _NO_SEPARATOR) and DAMAGED not in taken[0]:  # these seldom use quoting
                yield number, taken[0].removesuffix("\n").split(dialect.separator)
            else:
                yield Problem(source, number, 'a quoted cell is not closed; inside one, a quote is written ""')
            returned.extendleft(reversed(taken[1:]))
            number, size = number + 1, 0
            taken.clear()
