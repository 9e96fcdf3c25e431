"""Detects which encoding a file's bytes are in."""

import codecs
import io
from collections.abc import Iterable
from dataclasses import dataclass

DAMAGED = "\udcff"  # stands for bytes that the encoding doesn't have; no sound text decodes to it
MARK_DAMAGE = "tunecli.mark"  # the `errors` argument that writes it
codecs.register_error(MARK_DAMAGE, lambda error: (DAMAGED, error.end))

# Among all that chardet knows, a lone apostrophe or currency sign is often taken for a letter of a rare code page.
_CANDIDATES = """utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 cp1252 cp1253
cp1254 cp1255 cp1256 cp1257 cp850 cp866 cp874 cp932 cp949 cp950 gb18030 euc-jp koi8-r mac-roman iso8859-1
iso8859-9""".split()  # noqa: SIM905
_SAMPLE_BYTES = 100_000


@dataclass(frozen=True)
class Charset:
    name: str
    sample: bytes = b""  # the first line, and lines that are not ASCII

    @property
    def is_guess(self) -> bool:
        return not (self.name.startswith("utf") or self.sample.isascii())

    def example(self) -> str:
        """Returns a decoded line, from shortly before its first character that is not ASCII."""
        lines = self.sample.decode(self.name, "replace").splitlines()
        line = next((line for line in lines if not line.isascii()), "").strip(" \t")
        start = max(0, next((index for index, letter in enumerate(line) if not letter.isascii()), 0) - 60)
        return f'"{"..." * bool(start)}{line[start : start + 160]}{"..." * (len(line) > start + 160)}"'


def detect(chunks: Iterable[bytes]) -> Charset:
    """Shows chardet the lines that tell encodings apart, since the first accent may come on the last line."""
    sample = b""
    for chunk in chunks:
        if not sample or b"\0" in chunk or not chunk.isascii():
            lines = enumerate(io.BytesIO(chunk))
            sample += b"".join(line for number, line in lines if not number or b"\0" in line or not line.isascii())
        if len(sample) > _SAMPLE_BYTES:
            break
    # chardet takes UTF-8 with one damaged byte for a code page, as confidently as it takes a short Western text.
    text = sample.decode("utf-8", MARK_DAMAGE)
    if b"\0" not in sample and 2 * text.count(DAMAGED) <= len(text) - len(text.encode("ascii", "ignore")):
        return Charset("utf-8", sample)
    import chardet

    found = chardet.detect(sample, prefer_superset=True, compat_names=False, include_encodings=_CANDIDATES)
    return Charset(found["encoding"] or "utf-8", sample)
