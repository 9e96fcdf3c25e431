"""Image classification: a head maps a picture to logits. A row has a picture's path and its label."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tunecli.data.examples import Picture, Tokens, TokenSequence
from tunecli.data.formats.sources import resolve_path
from tunecli.data.layouts import names
from tunecli.data.layouts.layout import Layout
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Document, Sample
from tunecli.tasks.classify.rows import LABEL_COLUMNS, Labels, read_class
from tunecli.tasks.registry import CHAT_KEYS, Task, TaskSpec

if TYPE_CHECKING:
    from tunecli.data.layouts.cells import Cells
    from tunecli.data.tokenize.pictures import PictureEncoder
    from tunecli.data.tokenize.vocabulary import Passage


def read_picture(cells: Cells) -> tuple[Sample, ...]:
    if not isinstance(path := cells.need("image"), str):
        raise cells.fault("image", "must hold a path; save the pictures as files")
    return (Document(resolve_path(cells.source, path)),)


_LAYOUT = Layout("image", read_picture, {"image": names.IMAGE})


class LabelledPictures(Labels):
    name = "images"
    task = Task("classify-image")
    layouts = (_LAYOUT.with_label(LABEL_COLUMNS, read_class),)
    needed_roles = ("image", "label")
    description = "a picture's path and a label"
    role_aliases = {}
    has_pictures = True
    sample = None

    def render(self, encoder: PictureEncoder, samples: Sequence[Any], notes: set[str]) -> list[Passage]:
        return [encoder.passage(samples[0].text)]

    def stored_sequence(self, ids: Tokens, trained: Any, second: int, texts: Sequence[str]) -> TokenSequence:
        return Picture(ids, trained, path=texts[0])


class Pictures(RowKind):
    """The input side of a row, for `predict`."""

    task = LabelledPictures.task
    layouts = (_LAYOUT,)
    needed_roles = ("image",)
    description = "a picture's path"
    has_pictures = True


SPEC = TaskSpec(
    "tunecli.tasks.classify_image.model:ImageClassifier",
    (LabelledPictures(),),
    "facebook/dinov2-small",
    has_head=True,
    unused_keys=(*CHAT_KEYS, "model.tokenizer", "model.add_tokens", "data.max_length", "data.overlong"),
)
