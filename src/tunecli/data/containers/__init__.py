"""Data files to rows. A file's content decides how it is read, and its name only breaks ties."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tunecli.charsets import unicode_form
from tunecli.data.containers import arrow, delimited, excel, json_rows, picture_folder, prose
from tunecli.data.containers.file import DataFile
from tunecli.data.rows import Problem, Row
from tunecli.errors import UserError, first_line

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
BINARY_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".parquet", ".pq", ".arrow", ".feather")
PROSE_SUFFIXES = (".txt", *prose.MARKDOWN_SUFFIXES)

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


def read_rows(source: str) -> Iterator[Row | Problem]:
    """A file's rows in order, with a Problem for each that can't be read. A file without rows is an error."""
    with _errors_of(source):
        yield from picture_folder.read(source) if Path(source).is_dir() else _rows(DataFile(source))


def remarks(source: str) -> list[str]:
    """The guesses that reading this file takes, such as its encoding or sheet, for the user to know."""
    if Path(source).is_dir():
        return []
    with _errors_of(source):
        file = DataFile(source)
        with closing(_rows(file)) as rows:
            next(rows)
        return file.remarks


def _rows(file: DataFile) -> Generator[Row | Problem, None, None]:
    rows = _reader(file)
    if (first := next(rows, None)) is None:
        raise UserError(f"{file.source} has no rows.")
    yield first
    yield from rows


def _reader(file: DataFile) -> Iterator[Row | Problem]:
    if file.head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return arrow.read(file)
    if file.head.startswith(b"PK\x03\x04"):
        return excel.read(file)
    _refuse_other_files(file)
    fence = _FENCE.match(file.opening)
    if _JSON.match(file.opening, fence.end() if fence else 0) and file.suffix not in prose.MARKDOWN_SUFFIXES:
        return json_rows.read(file)
    if file.suffix in prose.MARKDOWN_SUFFIXES or (file.part and file.suffix in PROSE_SUFFIXES):
        return prose.read(file)
    dialect = delimited.sniff(file)
    if dialect.is_evident or file.suffix in TABLE_SUFFIXES:
        return delimited.read(file, dialect)
    if file.suffix in JSON_SUFFIXES:
        return json_rows.read(file)
    if file.suffix in ("", *PROSE_SUFFIXES) or not file.opening.strip():
        return prose.read(file)
    raise UserError(
        f"{file.source} is neither JSON nor a table. To train on it as plain text, give it a name that ends in .txt."
    )


def _refuse_other_files(file: DataFile) -> None:
    form = unicode_form(file.head)
    start = file.head[:4096].decode(form or "latin-1", "replace")
    for pattern, reason in _NOT_DATA.items():
        if re.match(pattern, start):
            raise UserError(f"{file.source} {reason}.")
    if len(re.findall(r"[\x00-\x08\x0e-\x19\x1c\x1d]", start)) > max(2, len(start) / 20):
        raise UserError(f"{file.source} is not text, nor a Parquet, Arrow or Excel file. Save the rows as JSON Lines.")


@contextmanager
def _errors_of(source: str) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
        NotImplementedError,
        ValueError,
    ) as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"The data file {source} can't be read: {error.strerror}.") from error
        raise UserError(f"{source} is damaged or cut short ({first_line(error)}). Fetch it again.") from error
