"""A data file's bytes and text, whatever it is packed or encoded in."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

from tunecli.charsets import MARK_DAMAGE, detect
from tunecli.data.containers.limits import MAX_ROW, TOO_LONG, check_unpacked
from tunecli.errors import UserError, suggest

PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zip")
_HEAD = 2**17


def split_part(source: str) -> tuple[Path, str | None]:
    """`book.xlsx@March` names a part of a file, unless a file has that very name."""
    if not Path(source).exists():
        for mark in re.finditer("@", source):
            if mark.start() and Path(source[: mark.start()]).exists():
                return Path(source[: mark.start()]), source[mark.end() :]
    return Path(source), None


def inner_suffix(name: str) -> str:
    """`.jsonl` for `rows.JSONL.gz`."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in PACKED_SUFFIXES else path.suffix


class DataFile:
    def __init__(self, source: str) -> None:
        self.source = source
        self.path, self.part = split_part(source)
        self.remarks: list[str] = []  # the guesses that reading it took
        if not self.path.exists():
            raise UserError(f"The data file {source} does not exist.")
        if not self.path.is_file():
            raise UserError(f"{source} is a folder, a pipe or a device. Save the rows to a file, and give that.")
        self.suffix = inner_suffix(self.path.name)
        with self.binary() as stream:
            self.head = stream.read(_HEAD)

    def refuse_part(self) -> None:
        if self.part is not None:
            raise UserError(f"{self.path} has no parts to choose from. Remove '@{self.part}'.")

    def chosen_part(self, names: list[str]) -> str | None:
        if self.part is not None and self.part not in names:
            raise UserError(f"{self.path} has no part '{self.part}'. {suggest(self.part, names)}")
        return self.part

    def check_unpacked(self, size: int) -> None:
        check_unpacked(self.source, size, self.path.stat().st_size)

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(self.path.open("rb"))
            magic = stream.peek(10)
            if magic.startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.open(stream))
            elif magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
                stream = stack.enter_context(bz2.open(stream))
            elif magic.startswith(b"\xfd7zXZ\0"):
                stream = stack.enter_context(lzma.open(stream))
            elif magic.startswith(b"\x28\xb5\x2f\xfd"):
                import pyarrow

                stream = stack.enter_context(pyarrow.CompressedInputStream(stream, "zstd"))
            elif magic.startswith(b"PK\x03\x04"):
                archive = stack.enter_context(zipfile.ZipFile(stream))
                self.check_unpacked(sum(member.file_size for member in archive.infolist()))
                if member := self._only_member(archive):
                    self.suffix = inner_suffix(member.filename)
                    stream = stack.enter_context(archive.open(member))
                else:
                    stream.seek(0)
            yield stream

    def _only_member(self, archive: zipfile.ZipFile) -> zipfile.ZipInfo | None:
        """None for a workbook, which is read as a whole."""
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
        chunks = self._chunks()
        charset = detect(chunks)
        for _ in chunks:  # a file past the limit is refused now, not after its rows are tokenised
            pass
        if charset.guessed:
            self.remarks.append(
                f"{self.source} is not UTF-8, and was read as {charset.name}. If it looks wrong, save it as UTF-8."
            )
        return charset.name

    def _chunks(self) -> Iterator[bytes]:
        size = 0
        with self.binary() as stream:
            while chunk := stream.read(2**20):
                size += len(chunk)
                self.check_unpacked(size)
                yield chunk

    @cached_property
    def opening(self) -> str:
        """The start of the text."""
        with self.text() as stream:
            return stream.read(_HEAD).lstrip("\ufeff")

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Every kind of line ending reads as a newline."""
        with self.binary() as stream, io.TextIOWrapper(stream, self.encoding, MARK_DAMAGE) as text:
            yield text

    def lines(self) -> Generator[str, None, None]:
        with self.text() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), start=1):
                if len(line) > MAX_ROW:
                    raise UserError(f"{self.source}, line {number}: {TOO_LONG}. Split it into shorter rows.")
                yield line.lstrip("\ufeff")  # files joined with `cat` keep their marks
