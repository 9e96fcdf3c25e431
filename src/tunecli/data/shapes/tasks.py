"""Readers of rows with a label, and of the texts or the picture that a model reads whole."""

import math
import re
from pathlib import Path
from typing import Any

from tunecli.data.containers.file import split_part
from tunecli.data.records import Document, Label, Sample
from tunecli.data.rows import BadRow, Formatted
from tunecli.data.shapes.cells import Cells, as_text, as_verdict, is_empty, unpacked

_GOOD, _BAD = ("yes", "good", "up", "desirable", "positive"), ("no", "bad", "down", "undesirable", "negative", "-1")


def read_texts(cells: Cells) -> tuple[Sample, ...]:
    roles = ("text", "text_pair") if "text_pair" in cells.columns else ("text",)
    return tuple(Document(as_text(cells.need(role), cells.notes)) for role in roles)


def read_anchor(cells: Cells) -> tuple[Sample, ...]:
    positive, *others = _listed(cells.need("positive")) or [""]
    if is_empty(positive):
        raise cells.fault("positive", "is empty")
    if others:
        cells.notes.append("there are several positives, of which the first is used; give each a row of its own")
    negatives = [text for role in cells.columns if role.startswith("negative") for text in _listed(cells.get(role))]
    return tuple(Document(as_text(text, cells.notes)) for text in (cells.need("anchor"), positive, *negatives))


def read_picture(cells: Cells) -> tuple[Sample, ...]:
    if not isinstance(path := cells.need("image"), str):
        raise cells.fault("image", "must hold a path; save the pictures as files")
    return (Document(beside(cells.source, path)),)


def beside(source: str, name: str) -> str:
    """A path that a table names: from the table's folder, or else from the working directory."""
    folder, spellings = split_part(source)[0].parent, (name.strip(), name.strip().replace("\\", "/"))
    paths = [start / spelling for start in (folder, Path()) for spelling in spellings]
    try:
        return str(next((path for path in paths if path.is_file()), paths[0]).absolute())
    except OSError:  # too long for a path; opening it will say so
        return name


def read_class(cells: Cells) -> Label:
    if "image" in cells.columns and cells.get("label") is None:
        raise BadRow(f"the picture {cells.get('image')} has no label; put it in its class's folder, or fill its cell")
    label = cells.need("label")
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if isinstance(label, list | dict):
        raise cells.fault("label", "must hold one label")
    return _name(label, cells.notes)


def read_group(cells: Cells) -> Label:
    return None if (group := cells.get("group")) is None else _name(group, cells.notes)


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


def read_verdict(cells: Cells) -> Label:
    word = str(cell := cells.need("label")).strip().lower()
    if (verdict := word in _GOOD if word in _GOOD + _BAD else as_verdict(cell)) is None:
        raise cells.fault("label", f"holds {word[:40]!r}; it must be true for a good answer and false for a bad one")
    return float(verdict)


def _name(label: Any, notes: list[str]) -> str:
    """The same in every container: a table with a gap turns 1 into 1.0, and each has its own spelling of true."""
    name = as_text(label, [] if isinstance(label, list | dict) else notes).strip()
    return name.lower() if name.lower() in ("true", "false") else re.sub(r"\A(-?\d+)\.0+\Z", r"\1", name)


def _listed(cell: Any) -> list[Any]:
    items = unpacked(cell)
    is_list = isinstance(items, list) and all(item is None or isinstance(item, str) for item in items)
    return [item for item in (items if is_list else [cell]) if not is_empty(item)]
