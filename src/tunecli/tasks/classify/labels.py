"""Chooses a classifier's labels, and finds the rows that have others."""

import re
from collections.abc import Sequence

from tunecli.data.dataset.statistics import place
from tunecli.data.dataset.store import ExampleSet, label_key
from tunecli.data.layouts.names import list_names
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.terminal import plural

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_FEWEST_TO_JUDGE = 20  # labels; below that, even one row for each may be meant


def training_labels(examples: ExampleSet, events: Events, *, exact: bool = False) -> list[str]:
    """Returns the labels, sorted by value or by alphabet. Unless `exact`, a label's spellings are merged."""
    counts, source = examples.label_counts(), ", ".join(examples.store.report.sources)
    if len(counts) < 2:
        raise UserError(f"{source}: every training row has the label {list_names(counts)}. A classifier needs two.")
    are_numbers = all(map(_NUMBER.fullmatch, counts))
    if len(counts) >= _FEWEST_TO_JUDGE and 2 * len(examples.store.report.labels) > len(examples.store.rows):
        way = "To predict a number, set method.regression: true." if are_numbers else "Check data.columns."
        events.warn(f"{source}: there are {len(counts):,} labels in {plural(len(examples), 'row')}. {way}")
    usual = _usual_spellings(examples)
    if not exact and 1 < len(usual) < len(counts):
        rare = next(label for label in counts if label != usual[label_key(label)])
        events.warn(
            f"{source}: labels that differ only in spelling, such as '{rare}' and '{usual[label_key(rare)]}', are one "
            "class. To keep them apart, set method.exact_labels: true."
        )
        return sorted(usual.values())
    return sorted(counts, key=float) if are_numbers else sorted(counts)


def respelled(labels: Sequence[str], examples: ExampleSet, *, exact: bool) -> list[str] | None:
    """Returns a head's labels as the rows spell them, or None if the rows have others too."""
    if examples.label_counts().keys() <= set(labels):
        return list(labels)
    keys, usual = list(map(label_key, labels)), _usual_spellings(examples)
    if exact or len(set(keys)) < len(keys) or usual.keys() - set(keys):
        return None
    return [usual.get(key, label) for key, label in zip(keys, labels, strict=True)]


def _usual_spellings(examples: ExampleSet) -> dict[str, str]:
    counts = examples.label_counts()
    return {label_key(label): label for label in sorted(counts, key=counts.__getitem__)}


def unknown_labels(examples: ExampleSet) -> dict[str, int]:
    """Returns the labels that have no class, each with its number of rows."""
    classes = dict(zip(examples.store.report.labels, examples.classes or (), strict=True))
    return {label: rows for label, rows in examples.label_counts().items() if classes[label] is None}


def for_evaluation(examples: ExampleSet, labels: Sequence[str], events: Events) -> ExampleSet:
    examples = examples.with_classes(labels)
    if unknown := unknown_labels(examples):
        first = place(examples.store, next(row for row in examples.rows if examples.store.label(row) in unknown))
        rows, where = sum(unknown.values()), f"first: {first['source']}, line {first['line']}"
        message = f"In {rows:,} of {plural(len(examples), 'held-out row')} ({where}), training never saw the label"
        if rows == len(examples):
            raise UserError(f"{message}: {list_names(unknown)}. Use the model's labels: {list_names(labels)}.")
        events.warn(f"{message}: {list_names(unknown)}. They count as wrong, and are left out of the loss.")
    return examples
