"""Reads plain text and Markdown as `text` rows."""

import re
from collections.abc import Iterator

from tunecli.charsets import DAMAGED
from tunecli.data.formats.file import MARKDOWN_SUFFIXES, DataFile
from tunecli.data.formats.limits import MAX_ROW, NOT_TEXT, TOO_LONG
from tunecli.data.rows import Problem, Row
from tunecli.errors import UserError

_UNITS = ["lines", "paragraphs", "sections", "whole"]
_HEADING = re.compile(r"#{1,6}\s")
_LONGEST_PARAGRAPH = 20  # lines, on average; beyond that the blank lines are strays in a list


def read(file: DataFile) -> Iterator[Row | Problem]:
    unit = file.chosen_part(_UNITS) or _evident_unit(file)
    last = 0
    for line, block in _blocks(file, unit):
        if unit == "lines" and file.options.keep_all:
            yield from (Row(file.source, blank, {"text": ""}) for blank in range(last + 1, line))
        last = line
        text = "".join(block).rstrip()
        yield Problem(file.source, line, NOT_TEXT) if DAMAGED in text else Row(file.source, line, {"text": text})


def _evident_unit(file: DataFile) -> str:
    if file.suffix in MARKDOWN_SUFFIXES and re.search(rf"^{_HEADING.pattern}", file.opening, re.MULTILINE):
        return "sections"
    paragraphs = re.split(r"\n\s*\n", file.opening.strip())
    lines = sum(paragraph.count("\n") + 1 for paragraph in paragraphs)
    if len(paragraphs) == 1 or lines > _LONGEST_PARAGRAPH * len(paragraphs):
        return "lines"
    if lines > len(paragraphs):
        file.warnings.append(f"{file.source}: each paragraph is a row. For a row a line, write {file.path.name}@lines.")
    return "paragraphs"


def _blocks(file: DataFile, unit: str) -> Iterator[tuple[int, list[str]]]:
    block: list[str] = []
    start = size = 0
    in_code = has_body = False
    for number, line in enumerate(file.lines(), start=1):
        is_blank, is_heading = not line.strip(), not in_code and bool(_HEADING.match(line))
        in_code ^= file.suffix in MARKDOWN_SUFFIXES and line.lstrip().startswith(("```", "~~~"))
        ends_paragraph = unit == "paragraphs" and is_blank and not in_code
        if block and (unit == "lines" or ends_paragraph or (unit == "sections" and is_heading and has_body)):
            yield start, block
            block = []
        if not block:
            if is_blank:
                continue
            start, size, has_body = number, 0, False
        block.append(line)
        size += len(line)
        has_body = has_body or not (is_blank or is_heading)
        if size > MAX_ROW:
            raise UserError(f"{file.source}, line {start}: {TOO_LONG}. Write {file.path.name}@lines for a row a line.")
    if block:
        yield start, block
