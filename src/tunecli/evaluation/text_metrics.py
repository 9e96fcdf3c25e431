"""Metrics of generated answers against the expected ones."""

import json
import logging
import os
import re
import string
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from sacrebleu.metrics import CHRF

from tunecli.data.tokenize.responses import ToolCall
from tunecli.evaluation.intervals import MetricStats, mean_of

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_TOOL_MARKUP = re.compile(r"[<\[][^<>\[\]\s]*(?:tool.?call|function.?call|function=)[^<>\[\]\s]*[>\]]", re.IGNORECASE)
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


def text_stats(
    expected: Sequence[str], answers: Sequence[str], parsed_calls: Mapping[str, list[ToolCall]] | None = None
) -> list[MetricStats]:
    """Returns the text metrics. The expected answers alone decide which apply, and to which rows.

    `parsed_calls` has the calls of each text that holds some in the chat template's markup.
    """

    def calls_in(text: str) -> list[Any]:
        return [(call.name, call.arguments) for call in (parsed_calls or {}).get(text, ())] or written_calls(text)

    pairs = list(zip(answers, expected, strict=True))
    stats = [
        mean_of("exact_match", [answer == wanted for answer, wanted in pairs]),
        mean_of("token_f1", [token_f1(*pair) for pair in pairs]),
        _chrf(expected, answers),
    ]
    numeric = [pair for pair in pairs if ends_in_number(pair[1]) and not (is_json(pair[1]) or calls_in(pair[1]))]
    if 2 * len(numeric) >= len(pairs):  # a few answers end in a number by chance
        stats.append(mean_of("final_number_match", [are_equal(*map(final_number, pair)) for pair in numeric]))
    if structured := [is_json(answer) for answer, wanted in pairs if is_json(wanted)]:
        stats.append(mean_of("valid_json", structured))
    if calls := [calls_in(answer) == wanted for answer, text in pairs if (wanted := calls_in(text))]:
        stats.append(mean_of("tool_call_match", calls))
    return stats


def token_f1(answer: str, expected: str) -> float:
    """Computes F1 as SQuAD does: on words, without case, punctuation and articles."""
    given, wanted = (
        Counter(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()) for text in (answer, expected)
    )
    words = given.total() + wanted.total()
    return 2 * (given & wanted).total() / words if words else 1.0


def _chrf(expected: Sequence[str], answers: Sequence[str]) -> MetricStats:
    """Computes corpus chrF, from 0 to 100, with the two private methods that sacrebleu's own bootstrap uses."""
    metric = CHRF()
    rows = np.array(metric._extract_corpus_statistics(answers, [expected]), np.float64)
    score = metric._compute_score_from_stats
    return MetricStats(rows, lambda sums: {"chrf": np.array([score(each).score for each in sums.tolist()])})


def is_json(text: str) -> bool:
    """Tells whether the text is one object or array, and nothing else."""
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False


def written_calls(text: str) -> list[Any]:
    """Returns the tool calls in an answer's text, in a form that ignores spacing and the order of keys."""
    pieces = list(_pieces(text))
    calls = [
        (piece["name"], _parsed(piece[key]))
        for piece in pieces
        if isinstance(piece, dict) and "name" in piece
        for key in ("arguments", "parameters")
        if key in piece
    ]
    if calls or not (markup := _TOOL_MARKUP.search(text)):
        return calls
    # Others write the name, or the arguments too, in markup of their own.
    return [piece.split() if isinstance(piece, str) else piece for piece in _pieces(text[markup.start() :])]


def _pieces(text: str) -> Iterator[str | dict[str, Any]]:
    """Yields the JSON objects in a text, and what stands between them."""
    decoder, done, start = json.JSONDecoder(), 0, text.find("{")
    while start >= 0:
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            start = text.find("{", start + 1)
            continue
        yield from (text[done:start], value)
        done, start = end, text.find("{", end)
    yield text[done:]


def _parsed(arguments: Any) -> Any:
    return json.loads(arguments) if isinstance(arguments, str) and is_json(arguments) else arguments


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
