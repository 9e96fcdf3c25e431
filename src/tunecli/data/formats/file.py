"""Opens a data file as bytes or text, however it is compressed or encoded."""

import codecs
import io
import re
import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

from xopen import xopen

from tunecli.charsets import MARK_DAMAGE, Charset, detect
from tunecli.config.schema import DataSettings
from tunecli.data.formats import limits
from tunecli.data.formats.limits import MAX_EXPANSION, MAX_RATIO, MAX_ROW, TOO_LONG
from tunecli.errors import UserError, first_line, suggest

MARKDOWN_SUFFIXES = (".md", ".markdown")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
BINARY_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".parquet", ".pq", ".arrow", ".feather")
PROSE_SUFFIXES = (".txt", *MARKDOWN_SUFFIXES)
PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zip")
_HEAD = 2**17


def split_part(source: str) -> tuple[Path, str | None]:
    """Splits `book.xlsx@March` into the file and its part, unless a file has that very name."""
    if not Path(source).exists():
        for mark in re.finditer("@", source):
            if mark.start() and Path(source[: mark.start()]).exists():
                return Path(source[: mark.start()]), source[mark.end() :]
    return Path(source), None


def inner_suffix(name: str) -> str:
    """Returns the suffix of the uncompressed file: `.jsonl` for `rows.JSONL.gz`."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in PACKED_SUFFIXES else path.suffix


def damaged(source: str, error: Exception) -> UserError:
    return UserError(f"{source} is damaged or cut short ({first_line(error)}). Fetch it again.")


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "auto"
    header: bool | str = "auto"
    names: tuple[str, ...] = ()  # columns that the user has named, by which a table's header is found
    is_run_data: bool = True  # these were set for this file; in another, they give way to what the file shows
    keep_all: bool = False  # blank rows and index columns too, for results to be written beside them

    @classmethod
    def of(cls, settings: DataSettings, *, is_run_data: bool = True) -> "ReadOptions":
        names = tuple(name for name in settings.columns.values() if name.lower() != "none")
        return cls(settings.encoding, settings.header, names, is_run_data)


class DataFile:
    def __init__(self, source: str, options: ReadOptions) -> None:
        self.source, self.options = source, options
        self.path, self.part = split_part(source)
        self.warnings: list[str] = []  # the guesses that reading it took
        if not self.path.exists():
            raise UserError(f"The data file {source} does not exist.")
        if not self.path.is_file():
            raise UserError(f"{source} is a folder, a pipe or a device. Save the rows to a file, and give that.")
        self.suffix = inner_suffix(self.path.name)
        self.size = self.path.stat().st_size
        self.guessed_encoding = False
        with closing(self.chunks()) as chunks:
            self.head = next(chunks, b"")[:_HEAD]
            with self.path.open("rb") as stored:
                is_packed = stored.read(_HEAD) != self.head
            for _ in chunks if is_packed else ():  # past the limit, it is refused before its rows are tokenised
                pass

    def refuse_part(self) -> None:
        if self.part is not None:
            raise UserError(f"{self.path} has no parts to choose from. Remove '@{self.part}'.")

    def chosen_part(self, names: list[str]) -> str | None:
        if self.part is not None and self.part not in names:
            raise UserError(f"{self.path} has no part '{self.part}'. {suggest(self.part, names)}")
        return self.part

    def check_unpacked(self, size: float, ratio: int = MAX_RATIO) -> None:
        if size > max(limits.MAX_UNPACKED, ratio * self.size):
            raise UserError(
                f"{self.source} unpacks to over {limits.MAX_UNPACKED // 2**20} MiB and {ratio:,} times its size, which "
                "is the limit. If that is right, give the data as uncompressed JSON Lines."
            )

    def check_expanded(self, size: float) -> None:
        """Applies the limit on the size of the values with all their repeats."""
        self.check_unpacked(size, MAX_EXPANSION)

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(self.path.open("rb"))
            stream.raw.name = ""  # or xopen would trust the extension over the content
            if not stream.peek(4).startswith(b"PK\x03\x04"):
                stream = stack.enter_context(xopen(stream, "rb", threads=0))
            else:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                self.check_unpacked(sum(member.file_size for member in archive.infolist()))
                if member := self._only_member(archive):
                    self.suffix = inner_suffix(member.filename)
                    stream = stack.enter_context(archive.open(member))
                else:
                    stream.seek(0)
            yield stream

    def _only_member(self, archive: zipfile.ZipFile) -> zipfile.ZipInfo | None:
        """Returns the archive's one file, or None for a workbook, which is read as a whole."""
        names = archive.namelist()
        if "xl/workbook.xml" in names:
            return None
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise UserError(f"{self.source} is an office document that can't be read. Save it as .xlsx, CSV or text.")
        names = [name for name in names if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
        if len(names) != 1:
            raise UserError(f"{self.source} is an archive of {len(names)} files. Unpack it, and give the folder.")
        member = archive.getinfo(names[0])
        if member.flag_bits & 1:
            raise UserError(f"{self.source} has a password. Unpack it, and give the file.")
        return member

    @cached_property
    def encoding(self) -> str:
        with closing(self.chunks()) as chunks:
            found = detect(chunks)
        named, is_unicode = self.options.encoding, not (found.is_guess or found.sample.isascii())
        if named != "auto" and (
            self.options.is_run_data or found.is_guess or not (is_unicode or b"\0" in found.sample)
        ):
            if is_unicode and not codecs.lookup(named).name.startswith("utf"):
                self.warnings.append(
                    f"{self.source} looks like {found.name}, and was read as {named}: "
                    f"{Charset(named, found.sample).example()}. If that is wrong, remove data.encoding."
                )
            # UTF-16 without a byte-order mark is UTF-16 still.
            return found.name if found.name.startswith(f"{codecs.lookup(named).name}-") else named
        if found.is_guess:
            self.guessed_encoding = True
            self.warnings.append(
                f"{self.source} is not UTF-8, and was read as {found.name}, which is a guess: {found.example()}. If "
                f"that reads right, set `data.encoding: {found.name}`; if not, name the right one there, or utf-8 if "
                "only a byte is damaged."
            )
        return found.name

    def chunks(self) -> Generator[bytes, None, None]:
        size = 0
        with self.binary() as stream:
            while True:
                try:
                    chunk = stream.read(2**20)
                except Exception as error:  # each decompressor has errors of its own
                    raise damaged(self.source, error) from error
                if not chunk:
                    return
                self.check_unpacked(size := size + len(chunk))
                yield chunk

    @cached_property
    def opening(self) -> str:
        """Returns the start of the text."""
        with self.text() as stream:
            return stream.read(_HEAD).lstrip("\ufeff")

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Opens the file as text, in which every kind of line ending reads as a newline."""
        with self.binary() as stream, io.TextIOWrapper(stream, self.encoding, MARK_DAMAGE) as text:
            try:
                yield text
            except UnicodeError as error:  # some codecs refuse a file as a whole
                raise UserError(f"{self.source} is not {self.encoding} ({error}). Change data.encoding.") from None

    def lines(self) -> Generator[str, None, None]:
        with self.text() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), start=1):
                if len(line) > MAX_ROW:
                    raise UserError(f"{self.source}, line {number}: {TOO_LONG}. Split it into shorter rows.")
                yield line.lstrip("\ufeff")  # files joined with `cat` keep their marks
