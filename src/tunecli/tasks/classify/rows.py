"""Rows of a text, or a pair of texts, with a label, several labels or a number."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from tunecli.config.schema import DataSettings
from tunecli.data.formats import first_rows, read_rows
from tunecli.data.formats.file import ReadOptions
from tunecli.data.formats.sources import resolve_files
from tunecli.data.layouts import names
from tunecli.data.layouts.cells import Cells, as_label, as_list, as_text, is_empty
from tunecli.data.layouts.layout import Layout
from tunecli.data.layouts.recognition import recognise
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import BadRow, Document, Formatted, Label, Row, Sample
from tunecli.errors import UserError
from tunecli.tasks.registry import Task

if TYPE_CHECKING:
    from tunecli.data.dataset.store import ExampleSet
    from tunecli.data.tokenize.vocabulary import Passage

LABEL_COLUMNS = (*names.CLASS, *names.CLASSES)
SINGLE_LABEL = "this classifier gives one label a row, and several need a run with method.multi_label: true"
_BROKEN_LIST = re.compile(r"""\s*\[(\s*['"]|[^\]]*,)""")


def read_texts(cells: Cells) -> tuple[Sample, ...]:
    roles = ("text", "text_pair") if "text_pair" in cells.columns else ("text",)
    return tuple(Document(as_text(cells.need(role), cells.notes)) for role in roles)


def read_class(cells: Cells, *, parses_lists: bool = False) -> Label:
    """Reads a row's only label. Runs from before `method.multi_label` took the text `['a']` for a label's name."""
    if "image" in cells.columns and cells.get("label") is None:
        raise BadRow(f"the picture {cells.get('image')} has no label; put it in its class's folder, or fill its cell")
    cell = cells.values[cells.columns["label"]]
    listed = as_list(cell) if parses_lists or isinstance(cell, list) else None
    if listed == []:
        raise cells.fault("label", "is empty; [] means no label only to a run with method.multi_label: true")
    if isinstance(cell, list) and len(cell) > 1:
        raise cells.fault("label", f"must hold one label, and has {len(cell)}; {SINGLE_LABEL}")
    label = listed[0] if listed and len(listed) == 1 else cells.need("label")
    if isinstance(label, list | dict):
        raise cells.fault("label", "must hold one label")
    return as_label(label, cells.notes)


def read_classes(cells: Cells, separator: str | None) -> Label:
    """Reads a row's labels from a list, a list that is written as text, or a text with the `separator`."""
    cell = cells.values[cells.columns["label"]]
    if (labels := as_list(cell)) is None:
        if is_empty(cell) and not separator:
            raise cells.fault("label", "is empty; write [] for a row without labels")
        if isinstance(cell, str) and _BROKEN_LIST.match(cell):
            raise cells.fault("label", f'holds {cell[:40]!r}, which is no valid list; write it as ["a", "b"]')
        labels = cell.split(separator) if separator and isinstance(cell, str) else [cell]
    if any(isinstance(label, list | dict) for label in labels):
        raise cells.fault("label", 'must hold the names of labels, as in ["a", "b"]')
    found = [as_label(label, cells.notes) for label in labels if not is_empty(label)]
    if len(found) > len(set(found)) and set(found) <= {"0", "1", "true", "false"}:
        raise cells.fault("label", "holds a flag for each label; list the names or numbers of those that apply")
    return sorted(set(found))


def read_number(cells: Cells) -> Label:
    cell = cells.need("label")
    if isinstance(cell, Formatted) and cell.number is not None:
        return float(cell.number)
    try:
        if math.isfinite(number := float(cell)):
            return number
    except (ValueError, TypeError, OverflowError):
        pass
    raise cells.fault("label", f"holds {str(cell)[:40]!r}, and method.regression needs a number")


_TEXTS = (
    *(
        Layout("text-pair", read_texts, {"text": (first,), "text_pair": (second,)})
        for first, second in names.TEXT_PAIRS
    ),
    Layout("text", read_texts, {"text": names.PASSAGE}, {"text_pair": ("text_pair", "text2")}),
)


def lists_several_labels(data: DataSettings, kind: RowKind) -> bool:
    """Tells whether any training row has a list of two or more labels. That decides how all rows are read."""
    with suppress(UserError):  # reading the rows for their tokens explains it
        for source in resolve_files(data.train, pictures=kind.has_pictures):
            rows = (row for row in read_rows(source, ReadOptions.of(data, is_run_data=True)) if isinstance(row, Row))
            first = [row for row in first_rows(rows) if isinstance(row, Row)]
            bound = recognise(first, data.columns, kind).first_rows if first else []
            columns = {each.columns["label"] for _, each in bound}
            if any(len(as_list(row.values.get(name)) or ()) > 1 for row in chain(first, rows) for name in columns):
                return True
    return False


class Labels(RowKind):
    name = "labels"
    task = Task("classify")
    layouts = tuple(layout.with_label(LABEL_COLUMNS, read_class) for layout in _TEXTS)
    needed_roles = ("text", "label")
    description = "a text and a label"
    role_aliases = {"prompt": "text", "completion": "label"}  # so that one data section serves sft and classify
    has_targets = False
    sample: tuple[str, str] | None = ("ticket-teams.jsonl", "each with its team")

    def with_options(self, **options: Any) -> Self:
        kind, read = super().with_options(**options), partial(read_class, parses_lists=True)
        if options["multi_label"]:
            read = partial(read_classes, separator=options["separator"])
        kind.layouts = tuple(replace(layout, read_label=read) for layout in self.layouts)
        return kind

    @property
    def has_open_options(self) -> bool:
        return not (self.options or self.label_is_number)

    def settled_by(self, data: DataSettings) -> RowKind:
        return self.with_options(multi_label=lists_several_labels(data, self), separator=None)

    def render(self, encoder: Any, samples: Sequence[Any], notes: set[str]) -> list[Passage]:
        if len(samples) > 1 and not encoder.separates_pairs:
            notes.add("the tokenizer puts nothing between a pair's texts; end the first with a mark of your own")
        return [encoder.passage(*(sample.text for sample in samples))]

    def describe_label(self, label: Any) -> str:
        if isinstance(label, list):
            return f"labels {', '.join(label)}" if label else "no label"
        return super().describe_label(label)

    def label_counts(self, examples: ExampleSet) -> dict[str, int] | None:
        return None if self.task.regression else dict(Counter(examples.label_counts()).most_common())


class Numbers(Labels):
    name = "numbers"
    task = Task("classify", regression=True)
    layouts = tuple(layout.with_label(names.NUMBER, read_number) for layout in _TEXTS)
    description = "a text and a number as its label"
    label_is_number = True
    sample = None


class Texts(RowKind):
    """The input side of a row, for `predict`."""

    task = Task("classify")
    layouts = (*_TEXTS, replace(_TEXTS[-1], needs={"text": names.ANCHOR}, takes={}))
    needed_roles = ("text",)
    description = "a text"


class SingleTexts(Texts):
    """Reads one text from a row, and ignores any second one."""

    layouts = tuple(replace(layout, takes={}) for layout in Texts.layouts[-2:])
