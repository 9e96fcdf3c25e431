"""Chooses a classifier's labels, and finds the rows that have others."""

import re
from collections.abc import Collection, Sequence
from itertools import product

from tunecli.data.dataset.statistics import place
from tunecli.data.dataset.store import ExampleSet, label_key
from tunecli.data.layouts.cells import as_list
from tunecli.data.layouts.names import list_names
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.tasks.classify.rows import SINGLE_LABEL
from tunecli.terminal import plural

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_FEWEST_TO_JUDGE = 20  # labels; below that, even one row for each may be meant
_USUAL_SEPARATORS = "|;,"


def training_labels(examples: ExampleSet, events: Events, *, exact: bool = False) -> list[str]:
    """Returns the labels, sorted by value or by alphabet. Unless `exact`, a label's spellings are merged."""
    counts, source = examples.label_counts(), ", ".join(examples.store.report.sources)
    if len(counts) < 2 and examples.store.report.label_sets:
        found = f"only the label {list_names(counts)}" if counts else "no label"
        raise UserError(f"{source}: the training rows have {found}. A classifier needs two.")
    if len(counts) < 2:
        raise UserError(f"{source}: every training row has the label {list_names(counts)}. A classifier needs two.")
    if joined := _joined_label(counts):
        events.warn(
            f"{source}: '{joined[0]}' is read as one label. If it is several, set method.separator: \"{joined[1]}\"."
        )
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


def _joined_label(labels: Collection[str]) -> tuple[str, str] | None:
    """Finds a label that is made of others, and the separator between them."""
    for label, separator in product(labels, _USUAL_SEPARATORS):
        if separator in label and all(part.strip() in labels for part in label.split(separator)):
            return label, separator
    return None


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
        is_single = not examples.store.report.label_sets
        if is_single and (lists := [label for label in unknown if len(as_list(label) or ()) > 1]):
            raise UserError(f"{_rows_with(examples, lists)[1]}: the row has the labels {lists[0]}; {SINGLE_LABEL}.")
        rows, first = _rows_with(examples, unknown)
        message = (
            f"In {rows:,} of {plural(len(examples), 'held-out row')} (first: {first}), training never saw the label"
        )
        if rows == len(examples) and len(unknown) == len(examples.label_counts()):
            raise UserError(f"{message}: {list_names(unknown)}. Use the model's labels: {list_names(labels)}.")
        events.warn(f"{message}: {list_names(unknown)}. They count as wrong, and are left out of the loss.")
    return examples


def _rows_with(examples: ExampleSet, labels: Collection[str]) -> tuple[int, str]:
    """Counts the rows that have any of these labels, and names the first."""
    store = examples.store
    numbers = {number for number, label in enumerate(store.report.labels) if label in labels}
    rows = examples.rows[[not numbers.isdisjoint(store.label_numbers(each)) for each in examples.column("label")]]
    return len(rows), "{source}, line {line}".format(**place(store, rows[0]))
