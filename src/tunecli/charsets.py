"""Which encoding a file's bytes are in."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass

DAMAGED = "\udcff"  # stands for bytes that the encoding doesn't have; no sound text decodes to it
MARK_DAMAGE = "tunecli.mark"  # the `errors` argument that writes it
codecs.register_error(MARK_DAMAGE, lambda error: (DAMAGED, error.end))

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_LATIN = ["cp1252", "cp1250", "cp1254", "cp1257", "mac_roman", "cp850"]
_OTHER = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "cp950"]
_EVIDENCE_BYTES = 100_000
_SIGN_IN_WORD = re.compile(r"[A-Za-z][ƒ†‡ˆ‰˜¡¢£¤¥¦§¨©ª¬¯±²³µ¶¸¹º¼½¾¿×÷][a-z]|[a-z][À-ÖØ-ÞŒŽŠŸ]")  # noqa: RUF001
# Western languages' letters. Text whose accents fit none of them is in another code page.
_ALPHABETS = ["àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñ", "áâãàçéêíóôõú", "àèéìíòóù", "æøåéäö", "áðéíóúýþæö", "äöõüšž"]


@dataclass(frozen=True)
class Charset:
    name: str
    guessed: bool = False


def detect(chunks: Iterable[bytes]) -> Charset:
    """Looks at every chunk, since the first accent may come on the last line."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    evidence, sound, damaged = bytearray(), 0, 0
    for index, chunk in enumerate(chunks):
        if index == 0 and (name := unicode_form(chunk)):
            return Charset(name)
        text = decoder.decode(chunk)
        if text.isascii():
            continue
        faults = text.count("\ufffd") - chunk.count("\ufffd".encode())
        damaged += faults
        sound += len(text) - len(text.encode("ascii", "ignore")) - faults
        if faults and len(evidence) < _EVIDENCE_BYTES:
            evidence += b"\n".join(line for line in chunk.splitlines() if not line.isascii()) + b"\n"
    # Other encodings seldom form UTF-8 by chance, so this is UTF-8 with a few bad bytes.
    if sound >= damaged or not evidence:
        return Charset("utf-8")
    end = evidence.rfind(b" ", 0, _EVIDENCE_BYTES) if len(evidence) > _EVIDENCE_BYTES else -1
    return Charset(_code_page(bytes(evidence[:end] if end > 0 else evidence)), guessed=True)


def unicode_form(head: bytes) -> str | None:
    """By the byte-order mark, or else by where ASCII characters leave their zeros."""
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    head = head[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20 and min(even, odd) <= max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _code_page(evidence: bytes) -> str:
    # Statistics are unreliable on a few accents, so the commonest code page wins wherever it reads well.
    western = evidence.decode("cp1252", "replace")
    letters = [letter for letter in western.lower() if letter.isalpha() and not letter.isascii()]
    in_runs = sum(map(len, re.findall(r"[^\x00-\x7f]{4,}", western)))
    is_latin = in_runs < 0.3 * len(re.findall(r"[^\x00-\x7f]", western))
    fitting = max(sum(letter in alphabet for letter in letters) for alphabet in _ALPHABETS)
    reads_well = "\ufffd" not in western and len(_SIGN_IN_WORD.findall(western)) <= len(letters) / 50
    if is_latin and reads_well and (fitting >= 0.9 * len(letters) or len(letters) < 12):
        return "cp1252"
    if not is_latin and _is_chinese(evidence):
        return "gb18030"
    from charset_normalizer import from_bytes

    matches = from_bytes(evidence, cp_isolation=_LATIN if is_latin else _OTHER, preemptive_behaviour=False)
    best = matches.best()
    if best is None:
        return "cp1252"
    for match in matches:
        is_as_good = match.chaos <= best.chaos + 0.01 and match.coherence >= best.coherence - 0.02
        if reads_well and is_as_good and "cp1252" in match.could_be_from_charset:
            return "cp1252"
    return best.encoding


def _is_chinese(evidence: bytes) -> bool:
    """GBK keeps its common characters in one block, of which Korean's code page uses only the first part."""
    pairs = re.findall(rb"[\x81-\xfe].", evidence, re.DOTALL)
    common = [pair[0] for pair in pairs if pair[1] > 0xA0 and (0xA1 <= pair[0] <= 0xA3 or 0xB0 <= pair[0] <= 0xD7)]
    return len(common) >= 0.95 * len(pairs) and sum(lead > 0xC8 for lead in common) > 0.15 * len(pairs)
