"""Metrics for answers out of a closed set of labels, whether generated or classified."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from tunecli.evaluation.intervals import MetricStats, Numbers, mean_of, ratio
from tunecli.methods.base import LOWER

_MOST_LABELS, _LONGEST_LABEL = 1000, 120
_UNSEEN_SHARE = 0.1
_CONFUSIONS_SHOWN = 5

LabelSets = Sequence[Sequence[str]]  # each row's labels


def closed_set(answers: Iterable[str]) -> list[str] | None:
    """Returns the distinct answers if they look like a fixed set of labels."""
    counts: Counter[str] = Counter()
    for answer in answers:
        counts[answer] += 1
        if len(counts) > _MOST_LABELS or len(answer) > _LONGEST_LABEL:
            return None
    # The share of answers that came once estimates the share that haven't come yet (Good-Turing).
    lone = sum(count == 1 for count in counts.values())
    return sorted(counts) if len(counts) > 1 and lone <= _UNSEEN_SHARE * counts.total() else None


def macro_f1(expected: Sequence[str], answers: Sequence[str], labels: Sequence[str]) -> MetricStats:
    """Averages F1 over the labels that were expected or given. An answer that is no label is a miss, not a class."""
    counts = _label_counts([[each] for each in expected], [[each] for each in answers], labels)
    return MetricStats(counts, _macro_f1)


def multi_label_metrics(expected: LabelSets, answers: LabelSets, labels: Sequence[str]) -> list[MetricStats]:
    """Returns micro and macro F1, and `accuracy`: the share of rows that got exactly their labels."""
    exact = [set(wanted) == set(given) for wanted, given in zip(expected, answers, strict=True)]
    f1 = MetricStats(_label_counts(expected, answers, labels), lambda sums: _micro_f1(sums) | _macro_f1(sums))
    return [f1, mean_of("accuracy", exact)]


def _label_counts(expected: LabelSets, answers: LabelSets, labels: Sequence[str]) -> csr_array:
    """Returns [rows, 2 * labels]: hits in the first half of the columns, and mentions on either side in the second."""
    columns, cells = {label: column for column, label in enumerate(labels)}, []
    for row, (wanted, given) in enumerate(zip(expected, answers, strict=True)):
        cells += [(row, columns[label]) for label in wanted if label in given]
        cells += [(row, len(labels) + columns[label]) for label in (*wanted, *given) if label in columns]
    return csr_array((np.ones(len(cells)), np.array(cells, int).reshape(-1, 2).T), (len(expected), 2 * len(labels)))


def _micro_f1(sums: Numbers) -> dict[str, Numbers]:
    hits, mentions = np.split(sums, 2, axis=1)
    return {"micro_f1": ratio(2 * hits.sum(1), mentions.sum(1))}


def _macro_f1(sums: Numbers) -> dict[str, Numbers]:
    hits, mentions = np.split(sums, 2, axis=1)
    return {"macro_f1": ratio(ratio(2 * hits, mentions).sum(1), np.count_nonzero(mentions, axis=1))}


def invalid_labels(answers: Sequence[str], labels: Sequence[str]) -> MetricStats:
    known = set(labels)
    return mean_of("invalid_labels", [answer not in known for answer in answers], LOWER)


def confusions(expected: Sequence[str], answers: Sequence[str], labels: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the labels that were most often given in place of another."""
    known, pairs = set(labels), zip(expected, answers, strict=True)
    counts = Counter((wanted, answer) for wanted, answer in pairs if answer != wanted and answer in known)
    return [
        {"expected": wanted, "answer": answer, "rows": rows}
        for (wanted, answer), rows in counts.most_common(_CONFUSIONS_SHOWN)
    ]
