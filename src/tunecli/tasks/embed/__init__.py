"""Text embedding: a pooling maps a text to a vector. A row has an anchor, its positive, and perhaps negatives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tunecli.data.layouts import names
from tunecli.data.layouts.cells import Cells, as_label, as_text, is_empty, parse_nested
from tunecli.data.layouts.layout import Layout
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Document, Label, Sample
from tunecli.tasks.registry import CHAT_KEYS, Task, TaskSpec

if TYPE_CHECKING:
    from tunecli.data.tokenize.text_encoder import TextEncoder
    from tunecli.data.tokenize.vocabulary import Passage


def read_anchor(cells: Cells) -> tuple[Sample, ...]:
    positive, *others = _listed(cells.need("positive")) or [""]
    if is_empty(positive):
        raise cells.fault("positive", "is empty")
    if others:
        cells.notes.append("there are several positives, of which the first is used; give each a row of its own")
    negatives = [text for role in cells.columns if role.startswith("negative") for text in _listed(cells.get(role))]
    return tuple(Document(as_text(text, cells.notes)) for text in (cells.need("anchor"), positive, *negatives))


def read_group(cells: Cells) -> Label:
    return None if (group := cells.get("group")) is None else as_label(group, cells.notes)


def _listed(cell: Any) -> list[Any]:
    items = parse_nested(cell)
    is_list = isinstance(items, list) and all(item is None or isinstance(item, str) for item in items)
    return [item for item in (items if is_list else [cell]) if not is_empty(item)]


_NUMBERED_NEGATIVES = {f"negative_{number}": (f"negative_{number}", f"negative{number}") for number in range(1, 65)}
_LAYOUT = Layout(
    "anchor-positive",
    read_anchor,
    {"anchor": names.ANCHOR, "positive": names.POSITIVE},
    {"negative": names.NEGATIVE, "group": ("group",), **_NUMBERED_NEGATIVES},
    read_label=read_group,
)


class Anchors(RowKind):
    name = "anchors"
    task = Task("embed")
    layouts = (
        replace(_LAYOUT, needs={**_LAYOUT.needs, "positive": names.POSITIVE[:3]}),
        # A column such as these may say that the two texts don't belong together.
        replace(_LAYOUT, unless=(*names.NUMBER, "is_duplicate", "relevance", "relevant")),
    )
    needed_roles = ("anchor", "positive")
    description = "an anchor and a positive that belongs with it"
    has_targets = False
    sequence_names = ("anchor", "positive", "negative")
    sample = ("ticket-neighbours.jsonl", "each with another for the same team")
    batch_size = 32, "examples per optimizer step, which are each other's negatives"

    def render(self, encoder: TextEncoder, samples: Sequence[Any], notes: set[str]) -> list[Passage]:
        query, document = encoder.format.prompt("query"), encoder.format.prompt("document", "passage", "corpus")
        anchor, *rest = (sample.text for sample in samples)
        return [encoder.passage(anchor, prompt=query), *(encoder.passage(text, prompt=document) for text in rest)]

    def describe_label(self, label: Any) -> str:
        return f"group {label}"


SPEC = TaskSpec(
    "tunecli.tasks.embed.model:EmbeddingModel",
    (Anchors(),),
    "sentence-transformers/all-MiniLM-L6-v2",
    unused_keys=CHAT_KEYS,
)
