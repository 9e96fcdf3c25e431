"""The metrics that are computed only when `--metric` asks for them: the field's, and the user's own."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from tunecli.errors import TunecliError, UserError, first_line
from tunecli.evaluation.intervals import CorpusStats, MetricStats, Numbers, Stats, mean_of, ratio
from tunecli.evaluation.text_metrics import best_of, corpus_stats
from tunecli.inference.options import EvalOptions, OwnMetric, pass_at
from tunecli.methods.base import HIGHER, LOWER, lower_is_better

_OWN_RESAMPLES = 200  # since each calls the user's function on all rows
_PLURALS = ("answers", "predictions", "hypotheses")


@dataclass(frozen=True)
class Answered:
    """Holds a model's answer to each prompt, or to each row of a classifier, with what was expected."""

    answers: Sequence[Any]
    references: Sequence[Sequence[Any]]
    places: Sequence[str]
    is_text: bool = False
    passed: Sequence[int] = field(default=())  # of each prompt's drawn answers, for pass@k
    are_labels: bool = False


def asked_stats(options: EvalOptions, answered: Answered, *, is_trial: bool = False) -> Iterator[Stats]:
    """Yields the stats of each asked metric that isn't always computed. A trial calls none of the user's code."""
    examples = sum(max(len(own), 1) for own in answered.references) if answered.is_text else None
    for name, function in options.metrics.items():
        if function is not None:
            stats = mean_of(name, [0] * len(answered.answers)) if is_trial else _own(name, function, answered)
        elif count := pass_at(name):
            draws = options.draws
            stats = mean_of(
                name, [1 - math.comb(draws - right, count) / math.comb(draws, count) for right in answered.passed]
            )
        elif name in _FIELD:
            kind, make = _FIELD[name]
            if not (answered.answers and all(answered.references)) or not isinstance(answered.references[0][0], kind):
                what = "a regression's numbers" if kind is float else "texts or labels that each row has an answer for"
                raise UserError(f"--metric: {name} is for {what}.")
            stats = make(name, answered)
        else:
            continue
        yield replace(stats, examples=examples)


def _rouge(name: str, answered: Answered) -> MetricStats:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    scorer = RougeScorer([name], tokenizer=(tokenizer := DefaultTokenizer()))
    if 2 * sum(bool(tokenizer.tokenize(own[0])) for own in answered.references) <= len(answered.references):
        raise UserError(f"--metric: {name} reads only Latin letters and digits, which these answers lack. Use chrf.")
    return best_of(
        name, lambda ours, theirs: scorer.score(theirs, ours)[name].fmeasure, answered.answers, answered.references
    )


def _matthews(name: str, answered: Answered) -> MetricStats:
    """Computes the correlation for any number of classes (Gorodkin, 2004), from the counts of each on either side."""
    rows = [(unit, answered.answers[unit], wanted) for unit, own in enumerate(answered.references) for wanted in own]
    labels = {label: number for number, label in enumerate(dict.fromkeys(label for row in rows for label in row[1:]))}
    cells = [(unit, 2 * len(labels)) for unit, answer, wanted in rows if answer == wanted]
    cells += [(row[0], side * len(labels) + labels[row[1 + side]]) for row in rows for side in (0, 1)]

    def compute(sums: Numbers) -> dict[str, Numbers]:
        given, wanted = np.split(sums[:, :-1], 2, axis=1)
        total = wanted.sum(1)
        spreads = (total**2 - (given**2).sum(1)) * (total**2 - (wanted**2).sum(1))
        return {name: ratio(sums[:, -1] * total - (given * wanted).sum(1), np.sqrt(spreads))}

    shape = len(answered.answers), 2 * len(labels) + 1
    return MetricStats(csr_array((np.ones(len(cells)), np.transpose(cells)), shape), compute)


def _correlation(name: str, answered: Answered) -> CorpusStats:
    from scipy import stats

    def correlate(pairs: list[tuple[float, float]]) -> float:
        with warnings.catch_warnings(action="ignore"):  # one side may be constant, which counts as 0
            found = getattr(stats, f"{name}r")(*np.array(pairs).T).statistic if len(pairs) > 1 else 0
        return float(np.nan_to_num(found))

    pairs = zip(answered.answers, answered.references, strict=True)
    return CorpusStats(name, [[(answer, own[0])] for answer, own in pairs], correlate)


_FIELD: dict[str, tuple[type, Callable[[str, Answered], Stats]]] = {
    "bleu": (str, lambda name, answered: corpus_stats(name, answered.references, answered.answers)),
    **dict.fromkeys(("rouge1", "rouge2", "rougeL"), (str, _rouge)),
    "matthews_correlation": (str, _matthews),
    **dict.fromkeys(("pearson", "spearman"), (float, _correlation)),
}
FIELD_METRICS = (*_FIELD, "pass@K")


def is_corpus_level(function: OwnMetric) -> bool:
    first = next(iter(inspect.signature(function).parameters.values()))
    return first.name in _PLURALS or any(word in str(first.annotation).lower() for word in ("list", "sequence"))


def checked_score(name: str, function: OwnMetric, place: str, answer: Any, expected: Any) -> float:
    try:
        if not math.isfinite(score := function(answer, expected)):
            raise ValueError(f"it gave {score}")
    except Exception as error:  # the user's code may raise anything
        shown = repr(answer[:80] if isinstance(answer, str) else answer)[:200]
        raise TunecliError(
            f"{place}: the metric {name} failed on the answer {shown} "
            f"({type(error).__name__}: {first_line(error)}). It must give a number for any answer."
        ) from error
    return float(score)


def _own(name: str, function: OwnMetric, answered: Answered) -> Stats:
    direction = LOWER if lower_is_better(name) or name.startswith("invalid_") else HIGHER
    references = [own or [""] for own in answered.references]
    if not is_corpus_level(function):
        answers = list(zip(answered.places, answered.answers, strict=True))
        return best_of(
            name,
            lambda own, wanted: checked_score(name, function, own[0], own[1], wanted),
            answers,
            references,
            direction,
            by_row=answered.are_labels,
        )
    takes_lists = list(inspect.signature(function).parameters)[1:2] == ["references"]
    pairs = zip(answered.answers, references, strict=True)
    items = [[(answer, wanted) for wanted in ([list(own)] if takes_lists else own)] for answer, own in pairs]
    score = partial(checked_score, name, function, "--metric")
    return CorpusStats(
        name, items, lambda drawn: score(*map(list, zip(*drawn, strict=True))), direction, _OWN_RESAMPLES
    )
