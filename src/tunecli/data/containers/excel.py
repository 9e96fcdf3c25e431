"""Excel workbooks. A cell reads as the sheet shows it, so a number formatted 000 keeps its zeros."""

import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from tunecli.data.containers import table
from tunecli.data.containers.file import DataFile
from tunecli.data.rows import Problem, Row
from tunecli.errors import UserError, first_line

_FIXED = re.compile(r"(0+)(?:\.(0+))?(%?)")
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # how the format spells control characters
_LAST_ROW = 2**20


def read(file: DataFile) -> Iterator[Row | Problem]:
    import openpyxl

    try:
        with file.binary() as stream:
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it leaves out
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                yield from table.read(file.source, _grid(book[_choose_sheet(file, book)]), overflow=None)
    except UserError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part happens to raise
        raise UserError(f"{file.source} is a damaged workbook ({first_line(error)}). Save it again.") from error


def _choose_sheet(file: DataFile, book: Any) -> str:
    if part := file.chosen_part([sheet.title for sheet in book.worksheets]):
        return part
    merits = {}
    for sheet in book.worksheets:
        grid = [cells for _, cells in itertools.islice(_grid(sheet), table.SAMPLE)]
        if (start := table.find_header(grid)) is not None and sum(map(any, grid[start:])) > 1:
            is_train = sheet.title.lower() in ("train", "training")
            names, width = table.known_names(grid[start]), table.filled(grid[start])
            merits[sheet.title] = (sheet.sheet_state == "visible", is_train, min(names, 2), width > 1)
    if not merits:
        return book.worksheets[0].title
    name = max(merits, key=lambda title: merits[title])
    if others := [title for title in merits if title != name]:
        file.remarks.append(
            f"{file.source}: the sheet '{name}' is read, and not {', '.join(map(repr, others))}. "
            f"To choose, write {file.path.name}@{others[0]}; data.train takes a list of these."
        )
    return name


def _grid(sheet: Any) -> Iterator[table.Cells]:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the rows
    for number, cells in enumerate(itertools.islice(sheet.iter_rows(), _LAST_ROW), start=1):
        yield number, [_shown(cell) for cell in cells]


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error such as #REF! is no text to learn
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    if fixed := _FIXED.fullmatch(cell.number_format or ""):
        places = len(fixed[2] or "")
        width = len(fixed[1]) + (places and places + 1) + (value < 0)
        return f"{value * (100 if fixed[3] else 1):0{width}.{places}f}{fixed[3]}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
