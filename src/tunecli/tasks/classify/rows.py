"""Rows of a text, or a pair of texts, with a label or a number."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tunecli.data.layouts import names
from tunecli.data.layouts.cells import Cells, as_label, as_text
from tunecli.data.layouts.layout import Layout
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import BadRow, Document, Formatted, Label, Sample
from tunecli.tasks.registry import Task

if TYPE_CHECKING:
    from tunecli.data.dataset.store import ExampleSet
    from tunecli.data.tokenize.vocabulary import Passage


def read_texts(cells: Cells) -> tuple[Sample, ...]:
    roles = ("text", "text_pair") if "text_pair" in cells.columns else ("text",)
    return tuple(Document(as_text(cells.need(role), cells.notes)) for role in roles)


def read_class(cells: Cells) -> Label:
    if "image" in cells.columns and cells.get("label") is None:
        raise BadRow(f"the picture {cells.get('image')} has no label; put it in its class's folder, or fill its cell")
    label = cells.need("label")
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if isinstance(label, list | dict):
        raise cells.fault("label", "must hold one label")
    return as_label(label, cells.notes)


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


class Labels(RowKind):
    name = "labels"
    task = Task("classify")
    layouts = tuple(layout.with_label(names.CLASS, read_class) for layout in _TEXTS)
    needed_roles = ("text", "label")
    description = "a text and a label"
    role_aliases = {"prompt": "text", "completion": "label"}  # so that one data section serves sft and classify
    has_targets = False
    sample: tuple[str, str] | None = ("ticket-teams.jsonl", "each with its team")

    def render(self, encoder: Any, samples: Sequence[Any], notes: set[str]) -> list[Passage]:
        if len(samples) > 1 and not encoder.separates_pairs:
            notes.add("the tokenizer puts nothing between a pair's texts; end the first with a mark of your own")
        return [encoder.passage(*(sample.text for sample in samples))]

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
