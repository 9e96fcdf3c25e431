"""Reads Excel workbooks. A cell reads as the sheet shows it, so a number formatted 000 keeps its zeros."""

import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

from tunecli.data.formats import table
from tunecli.data.formats.file import DataFile
from tunecli.data.formats.limits import CELL_BYTES, MAX_ROW, TOO_LONG
from tunecli.data.rows import Correction, Formatted, Problem, Row
from tunecli.errors import UserError, first_line

_FIXED = re.compile(r"0+(\.0+)?%?")
# In a number format: quoted or escaped text, a currency, what only colours or aligns, and signs that stand as they are.
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[A-Za-z]+\d*\]|[_*].|([-+()% $:]|[^\x00-\x7f])')
_DIGITS = re.compile(r"(?P<whole>[#0]+(?:,[#0]+)*)?(?:\.(?P<places>0*#*))?(?P<thousands>,*)(?:E\+(?P<power>0+))?")
_NUMBER_FORMAT = re.compile(
    rf"(?P<before>(?:{_LITERAL.pattern})*+){_DIGITS.pattern}(?P<after>(?:{_LITERAL.pattern})*+)"
)
_AS_SHOWN = Correction("a number is read as the sheet shows it")
_NOT_AS_SHOWN = "a number has a format that can't be followed, and is read as its plain value; store it as text"
_DATE = "a date is read as in 2025-03-01, and not as the sheet shows it; store it as text to keep its format"
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # how the format spells control characters
_LAST_ROW = 2**20
_READ_AHEAD = 20_000  # rows, so that a long text in every cell is refused before any is tokenised


def read(file: DataFile) -> Iterator[Row | Problem]:
    import openpyxl

    try:
        with file.binary() as stream:
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it leaves out
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                grid = _within_limits(file, _grid(book[_choose_sheet(file, book)]))
                ahead = list(itertools.islice(grid, _READ_AHEAD))
                yield from table.read(file, itertools.chain(ahead, grid), overflow=None)
    except UserError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part happens to raise
        raise UserError(f"{file.source} is a damaged workbook ({first_line(error)}). Save it again.") from error


def _choose_sheet(file: DataFile, book: Any) -> str:
    if part := file.chosen_part([sheet.title for sheet in book.worksheets]):
        return part
    scores = {}
    for sheet in book.worksheets:
        grid = [cells for _, cells in itertools.islice(_grid(sheet), table.SAMPLE)]
        if (start := table.find_header(grid)) is not None and sum(map(any, grid[start:])) > 1:
            is_train = sheet.title.lower() in ("train", "training")
            names, width = table.known_names(grid[start]), table.filled(grid[start])
            scores[sheet.title] = (sheet.sheet_state == "visible", is_train, min(names, 2), width > 1)
    if not scores:
        return book.worksheets[0].title
    name = max(scores, key=lambda title: scores[title])
    if others := [title for title in scores if title != name]:
        file.warnings.append(
            f"{file.source}: the sheet '{name}' is read, and not {', '.join(map(repr, others))}. "
            f"To choose, write {file.path.name}@{others[0]}; data.train takes a list of these."
        )
    return name


def _grid(sheet: Any) -> Iterator[table.Cells]:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the rows
    for number, cells in enumerate(itertools.islice(sheet.iter_rows(), _LAST_ROW), start=1):
        texts = ["" if cell.value is None else _shown(cell) for cell in cells]
        yield number, texts if any(texts) else []


def _within_limits(file: DataFile, grid: Iterator[table.Cells]) -> Iterator[table.Cells | Problem]:
    """Checks the rows' expanded size: a workbook stores each text once, and no empty cell."""
    size = 0
    for number, cells in grid:
        length = sum(map(len, cells))
        file.check_expanded(size := size + length + CELL_BYTES * len(cells))
        yield Problem(file.source, number, TOO_LONG) if length > MAX_ROW else (number, cells)


def _shown(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":  # an error such as #REF! is no text to learn
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    code = cell.number_format or "General"
    if isinstance(value, datetime.datetime):
        text = value.date().isoformat() if value.time() == datetime.time() else str(value)
        return text if code.lower().replace("\\", "").startswith("yyyy-mm-dd") else _formatted(text, None, _DATE)
    if not isinstance(value, int | float):
        return str(value)
    plain = str(value) if isinstance(value, int) else f"{value:.15g}"
    if code.lower() in ("general", "@"):
        return plain
    if (shown := _in_format(Decimal(plain), code)) is None:
        return _formatted(plain, value, _NOT_AS_SHOWN)
    if not _FIXED.fullmatch(code):
        return _formatted(shown, float(plain), _AS_SHOWN if shown != plain else None)
    # Rounding the binary value, as Python does, gives 12% for 0.125.
    digits, scale = shown.removesuffix("%"), 100 if code.endswith("%") else 1
    is_same = f"{value * scale:0{len(digits)}.{len(digits.partition('.')[2])}f}" == digits
    return _formatted(shown, value if scale > 1 else float(shown), None if is_same else _AS_SHOWN)


def _formatted(text: str, number: float | None, note: str | None) -> Formatted:
    cell = Formatted(text)
    cell.number, cell.note = number, note
    return cell


def _in_format(value: Decimal, code: str) -> str | None:
    """Writes a number as Excel does in English. Fractions, conditions and text among the digits give None."""
    sections = code.split(";")  # for positive numbers, negative ones and zero
    own = 1 if value < 0 and sections[1:] else 2 if value == 0 and sections[2:] else 0
    if not (form := _NUMBER_FORMAT.fullmatch(sections[own].replace("?", " "))) or not value.is_finite():
        return None
    before, after = (_LITERAL.sub(lambda part: "".join(part.groups("")), form[side]) for side in ("before", "after"))
    if form["whole"] is None and form["places"] is None:
        return before.strip()
    percents = sum(part[4] == "%" for part in _LITERAL.finditer(form["before"] + form["after"]))
    number, pattern = abs(value).scaleb(2 * percents - 3 * len(form["thousands"])), form["whole"] or ""
    places, power = form["places"] or "", ""
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{number:{',' * (',' in pattern)}.{len(places)}{'e' if form['power'] else 'f'}}"
    if form["power"]:
        if pattern != "0":
            return None
        digits, _, exponent = digits.partition("e")
        power = f"E{int(exponent) if number else 0:+0{len(form['power']) + 1}}"
    whole, _, fraction = digits.partition(".")
    sign = "-" * (value < 0 and own == 0 and bool(digits.strip("0.,")))
    fraction = "" if form["places"] is None else "." + fraction.rstrip("0").ljust(places.count("0"), "0")
    return f"{sign}{before}{whole.lstrip('0').zfill(pattern.count('0'))}{fraction}{power}{after}".strip()
