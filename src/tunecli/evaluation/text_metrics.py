"""Metrics of generated answers against the expected ones."""

import json
import logging
import os
import re
import string
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import zip_longest
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from tunecli.data.tokenize.responses import ToolCall
from tunecli.evaluation.intervals import MetricStats, Numbers, mean_of
from tunecli.methods.base import HIGHER

Score = Callable[[Any, Any], float]  # of an answer and one reference
Calls = Mapping[str, list[ToolCall]]  # of each text that holds some in the chat template's markup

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
    references: Sequence[Sequence[str]],
    answers: Sequence[str],
    parsed_calls: Calls | None = None,
    *,
    by_row: bool = False,
) -> list[MetricStats]:
    """Returns the text metrics of an answer to each prompt. Its references alone decide which of them apply.

    `by_row` scores it against each reference apart, as for labels, which contradict each other where they differ.
    """
    scores = _scores(references, parsed_calls or {})
    stats = [best_of(name, score, answers, kept, by_row=by_row) for name, (score, kept) in scores.items()]
    return [*stats[:2], corpus_stats("chrf", references, answers, by_row=by_row), *stats[2:]]


def is_right(references: Sequence[Sequence[str]], parsed_calls: Calls) -> Callable[[int, str], bool]:
    """Returns a check of an answer to a prompt: by its calls or its final number if they apply, or else its text."""
    scores = _scores(references, parsed_calls)
    found = [scores[name] for name in ("tool_call_match", "final_number_match", "exact_match") if name in scores]

    def check(prompt: int, answer: str) -> bool:
        score, kept = next(each for each in found if each[1][prompt])
        return any(score(answer, reference) for reference in kept[prompt])

    return check


def _scores(references: Sequence[Sequence[str]], parsed: Calls) -> dict[str, tuple[Score, list[list[str]]]]:
    """Returns each metric that applies, with those of each prompt's references that it applies to."""

    def calls_in(text: str) -> list[Any]:
        return [(call.name, call.arguments) for call in parsed.get(text, ())] or written_calls(text)

    def those(applies: Callable[[str], Any]) -> list[list[str]]:
        return [list(filter(applies, own)) for own in references]

    every, numeric = (
        those(lambda _: True),
        those(lambda text: ends_in_number(text) and not (is_json(text) or calls_in(text))),
    )
    is_numeric = 2 * sum(map(len, numeric)) >= sum(map(len, every))  # a few answers end in a number by chance
    scores: dict[str, tuple[Score, list[list[str]]]] = {
        "exact_match": (str.__eq__, every),
        "token_f1": (token_f1, every),
        "final_number_match": (lambda *pair: are_equal(*map(final_number, pair)), numeric if is_numeric else []),
        "valid_json": (lambda answer, _: is_json(answer), those(is_json)),
        "tool_call_match": (lambda answer, wanted: calls_in(answer) == calls_in(wanted), those(calls_in)),
    }
    return {name: found for name, found in scores.items() if any(found[1])}


def best_of(
    name: str,
    score: Score,
    answers: Sequence[Any],
    references: Sequence[Sequence[Any]],
    direction: int = HIGHER,
    *,
    by_row: bool = False,
) -> MetricStats:
    """Scores each answer by the reference that suits it best. Prompts without any are left out."""
    pairs, best = zip(answers, references, strict=True), max if direction == HIGHER else min
    scores = [[score(answer, reference) for reference in own] for answer, own in pairs if own]
    rows = np.array([(sum(own), len(own)) if by_row else (best(own), 1) for own in scores], np.float64)
    return replace(mean_of(name, [], direction), rows=rows, examples=sum(map(len, references)))


def token_f1(answer: str, expected: str) -> float:
    """Computes F1 as SQuAD does: on words, without case, punctuation and articles."""
    given, wanted = (
        Counter(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()) for text in (answer, expected)
    )
    words = given.total() + wanted.total()
    return 2 * (given & wanted).total() / words if words else 1.0


def corpus_stats(
    name: str, references: Sequence[Sequence[str]], answers: Sequence[str], *, by_row: bool = False
) -> MetricStats:
    """Computes `bleu` or `chrf`, from 0 to 100, with the two private methods that sacrebleu's own bootstrap uses."""
    metric: Any = BLEU(force=True) if name == "bleu" else CHRF()
    if by_row:
        pairs = zip(answers, references, strict=True)
        rows = np.array(
            [np.sum(metric._extract_corpus_statistics([ours] * len(own), [own]), 0) for ours, own in pairs], np.float64
        )
    else:  # a prompt with fewer references has None in their place
        rows = np.array(metric._extract_corpus_statistics(answers, list(zip_longest(*references))), np.float64)

    def compute(sums: Numbers) -> dict[str, Numbers]:
        return {name: np.array([metric._compute_score_from_stats(each).score for each in sums.astype(int).tolist()])}

    return MetricStats(rows, compute, examples=sum(map(len, references)))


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
