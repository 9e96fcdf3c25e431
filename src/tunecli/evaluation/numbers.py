"""Finds the final number of an answer, and compares two."""

import logging
import os
import re
import threading
from decimal import Decimal

_PLAIN = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,4}(?!\d))?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_COMMAND = rf"\\[dt]?frac\s*(?:{_GROUP}|\d)\s*(?:{_GROUP}|\d)|\\sqrt(?:\[\d\])?\s*(?:{_GROUP}|\d)|\\pi\b"
_FACTOR = rf"(?:{_COMMAND}|{_PLAIN})(?:\^(?:{_GROUP}|-?\d+))*"
_JOINER = r" ?(?:/|\\times|\\cdot) ?|:| ?(?=\\)| (?=\d+/\d)"
_PRODUCT = rf"{_FACTOR}(?:(?:{_JOINER}){_FACTOR})*"
# A sum is one number only if it has a term such as a root, since "10-5" may be a range or a score.
_NUMBER = re.compile(
    rf"(?:(?<![\w.])-?|(?=\\))(?:{_PRODUCT} ?[-+] ?(?=\d*\\))?{_PRODUCT}(?:(?<=[}}i]) ?[-+] ?{_PRODUCT})*"
)
_BOXED = re.compile(rf"\\boxed\s*({_GROUP})")
_SPELLINGS = {"\u2212": "-", "\u00d7": r"\times ", "{,}": ",", r"\!": "", "\u03c0": r"\pi "}
_AFTER_FINAL_NUMBER = 20  # characters: room for a unit and a full stop
_LONGEST, _SECONDS = 100, 5
_HUGE_POWER = re.compile(
    r"\^\{?-?\d{4}|\^(?:\{[^}]*|-?\d+|\{[^}]*\}+)\^|\^\{[^}]*[^-\d/}]|[eE][-+]?\d{4}|!|\\(?![dt]?frac|sqrt|pi|times|cdot)"
)


def final_number(text: str) -> str | None:
    """Returns the last number as written, such as 1,200 or 51/100 or \\frac{52}{97}. A boxed one goes first."""
    text = _respelled(text)
    boxed = _BOXED.findall(text)
    numbers = (boxed and _NUMBER.findall(boxed[-1])) or _NUMBER.findall(text)
    return numbers[-1] if numbers else None


def ends_in_number(text: str) -> bool:
    text = _respelled(text)
    ends = [match.end() for match in _NUMBER.finditer(text)]
    return bool(ends) and len(text) - ends[-1] <= _AFTER_FINAL_NUMBER


def are_equal(answer: str | None, expected: str | None) -> bool:
    if answer is None or expected is None or answer == expected:
        return answer == expected
    if all(re.fullmatch(f"-?{_PLAIN}", text) for text in (answer, expected)):
        return Decimal(answer.replace(",", "")) == Decimal(expected.replace(",", ""))
    # A time or a ratio is compared as written, and so is what could take long to compute.
    if any(len(text) > _LONGEST or ":" in text or _HUGE_POWER.search(text) for text in (answer, expected)):
        return answer.replace(" ", "") == expected.replace(" ", "")
    from math_verify import LatexExtractionConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns of a missing timeout
    # Its timeout is a signal, which only the main thread can take. On Windows it would start a process.
    seconds = _SECONDS if os.name == "posix" and threading.current_thread() is threading.main_thread() else None
    wanted, given = (
        parse(f"${_as_latex(text)}$", [LatexExtractionConfig()], parsing_timeout=seconds) for text in (expected, answer)
    )
    return bool(verify(wanted, given, timeout_seconds=seconds))


def _respelled(text: str) -> str:
    for spelling, usual in _SPELLINGS.items():
        text = text.replace(spelling, usual)
    return text


def _as_latex(number: str) -> str:
    number = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", number.replace(",", ""))  # a mixed number
    return re.sub(r"\^(-?\d+)", r"^{\1}", re.sub(r"(?<=\d)[eE]\+?(?=-?\d)", r"\\times 10^", number))
