"""Reads data files as rows. A file's content decides how it is read, and its name only breaks ties."""

import json
import re
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tunecli.data.formats import delimited, excel, json_rows, prose
from tunecli.data.formats.file import (
    JSON_SUFFIXES,
    MARKDOWN_SUFFIXES,
    PROSE_SUFFIXES,
    TABLE_SUFFIXES,
    DataFile,
    ReadOptions,
    damaged,
)
from tunecli.data.formats.limits import MAX_COLUMNS, TOO_WIDE, characters, too_wide
from tunecli.data.formats.sources import read_picture_folder
from tunecli.data.rows import Correction, Problem, Row
from tunecli.errors import UserError
from tunecli.errors import first_line as first_line

_JSON = re.compile(r"""(?:\s|(?://|#)[^\n]*\n)*+(?:\{\s*["'}]|\[\s*(?:[{\]]|\[\s*[{"]|"[^\n]*"\s*[,\]]))""")
_FENCE = re.compile(r"\s*```\w*\n")
_NOT_DATA = {
    r"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`, or download the file itself",
    r"(?i)\s*<(!doctype html|html|head|body)\b": "is a web page, not the data. Download the raw file instead",
    r"\s*<\?xml": "is XML, perhaps a server's error. Save the rows as JSON Lines or CSV",
    r"%PDF-": "is a PDF. Save its text as a .txt file",
    r"\{\\rtf": "is rich text. Save it as plain text",
    r"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as .xlsx or CSV, without a password",
    r"SQLite format": "is a database. Export the rows as CSV",
    r"\x80[\x02-\x05]": "is a pickle, which could run code and is never opened. Save the rows as JSON Lines",
}
_NOT_ASCII = Correction("the text is read in a guessed code page")
_FIRST_ROWS, _FIRST_CHARACTERS = 512, 2**25
_DEFAULTS = ReadOptions()


def read_rows(
    source: str, options: ReadOptions = _DEFAULTS, warn: Callable[[str], None] = lambda message: None
) -> Generator[Row | Problem, None, None]:
    """Yields a file's rows in order, with a Problem for each that can't be read. A file without rows is an error.

    `warn` hears of the guesses that reading takes, such as the encoding or the sheet.
    """
    try:
        if Path(source).is_dir():
            yield from read_picture_folder(source)
            return
        file, is_first = DataFile(source, options), True
        for row in _reader(file):
            while file.warnings:
                warn(file.warnings.pop(0))
            if isinstance(row, Row) and len(row.values) > MAX_COLUMNS:
                if is_first:
                    raise too_wide(f"{source}, line {row.line}")
                row = Problem(source, row.line, TOO_WIDE)
            if (
                file.guessed_encoding
                and isinstance(row, Row)
                and not json.dumps(row.values, ensure_ascii=False).isascii()
            ):
                row = replace(row, notes=(*row.notes, _NOT_ASCII))
            is_first = False
            yield row
        if is_first:
            raise UserError(f"{source} has no rows.")
    except (OSError, zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"The data file {source} can't be read: {error.strerror}.") from error
        raise damaged(source, error) from error


def first_rows(items: Iterable[Row | Problem]) -> list[Row | Problem]:
    """Takes the rows by which a file's layout is recognised: fewer if they are very long or wide."""
    taken, size = [], 0
    for item in items:
        taken.append(item)
        size += characters(item.values) + 100 * len(item.values) if isinstance(item, Row) else 0
        if len(taken) == _FIRST_ROWS or size > _FIRST_CHARACTERS:
            break
    return taken


def _reader(file: DataFile) -> Iterator[Row | Problem]:
    if file.head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from tunecli.data.formats import arrow  # pyarrow is slow to import

        return arrow.read(file)
    if file.head.startswith(b"PK\x03\x04"):
        return excel.read(file)
    _refuse_other_files(file)
    fence = _FENCE.match(file.opening)
    if _JSON.match(file.opening, fence.end() if fence else 0) and file.suffix not in MARKDOWN_SUFFIXES:
        return json_rows.read(file)
    if file.suffix in MARKDOWN_SUFFIXES or (file.part and file.suffix in PROSE_SUFFIXES):
        return prose.read(file)
    dialect = delimited.sniff(file)
    has_setting = file.options.header != "auto" and (file.options.is_run_data or dialect.separator == "\t")
    if dialect.is_evident or file.suffix in TABLE_SUFFIXES or (has_setting and file.suffix not in JSON_SUFFIXES):
        return delimited.read(file, dialect)
    if file.suffix in JSON_SUFFIXES:
        return json_rows.read(file)
    if file.suffix in ("", *PROSE_SUFFIXES) or not file.opening.strip():
        return prose.read(file)
    raise UserError(
        f"{file.source} is neither JSON nor a table. To train on it as plain text, give it a name that ends in .txt."
    )


def _refuse_other_files(file: DataFile) -> None:
    raw = file.head[:4096].removeprefix(b"\xef\xbb\xbf").decode("latin-1")
    start = file.opening[:4096] if "\0" in raw or file.options.encoding != "auto" else raw  # UTF-16 has zeros
    for pattern, reason in _NOT_DATA.items():
        if re.match(pattern, raw) or re.match(pattern, start):
            raise UserError(f"{file.source} {reason}.")
    if len(re.findall(r"[\x00-\x08\x0e-\x19\x1c\x1d]", start)) > max(2, len(start) / 20):
        raise UserError(
            f"{file.source} is not text, nor a Parquet, Arrow or Excel file. Save the rows as JSON Lines, or if it is "
            "text, set data.encoding."
        )


def read_first_rows(source: str, options: ReadOptions, warn: Callable[[str], None] = lambda message: None) -> list[Row]:
    items = first_rows(read_rows(source, options, warn))
    if not (rows := [item for item in items if isinstance(item, Row)]):
        problems = [str(item) for item in items[:3] if isinstance(item, Problem)]
        raise UserError("\n".join([f"{source} has no rows{' that can be read' if problems else ''}.", *problems]))
    return rows
