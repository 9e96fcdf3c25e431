"""Tells `init` which method some data, or a model, is evidently meant for."""

from contextlib import suppress
from pathlib import Path

from tunecli.config.schema import ModelSettings
from tunecli.data.formats import read_first_rows
from tunecli.data.formats.file import ReadOptions
from tunecli.data.formats.sources import has_pictures, is_picture, resolve_files
from tunecli.data.layouts.cells import as_bool, as_list, is_empty
from tunecli.data.layouts.layout import FileLayout
from tunecli.data.layouts.recognition import guess_columns
from tunecli.data.rows import Row
from tunecli.errors import UserError
from tunecli.models.base import is_encoder
from tunecli.tasks.classify.rows import Labels
from tunecli.tasks.classify_image import LabelledPictures
from tunecli.tasks.embed import Anchors
from tunecli.tasks.generate.rows import ANSWERS, PAIRS
from tunecli.tasks.loading import open_model
from tunecli.tasks.registry import Task


def method_for_data(data: str, options: ReadOptions) -> str | None:
    """Returns the only method that suits this data, or None if several could."""
    if Path(data).is_dir() and sum(map(has_pictures, Path(data).iterdir())) > 1:
        return "classify-image"
    sources = resolve_files([data])
    rows = read_first_rows(sources[0], options)
    if _are_pairs(rows) and all(_are_pairs(read_first_rows(source, options)) for source in sources[1:]):
        return "dpo"
    answers = FileLayout(rows, {}, ANSWERS)
    if any(answers.is_bad_answer(row.values, reading) for row, reading in answers.first_rows):
        return "kto"
    if answers.name:
        return "classify" if "text" in answers.columns and _have_label_lists(rows) else None
    if FileLayout(rows, {}, Anchors()).name:
        return "embed"
    column = FileLayout(rows, {}, LabelledPictures()).columns.get("image")
    if column is not None and is_picture(Path(str(rows[0].values.get(column)))):
        return "classify-image"
    return "classify" if _have_label_lists(rows) else None


def _have_label_lists(rows: list[Row]) -> bool:
    """Tells whether each row is a text with a list of labels. Unless its name says so, the labels must recur."""
    kind = Labels()
    if not (columns := guess_columns(rows, kind)) or not isinstance(rows[0].values.get(columns["text"]), str):
        return False
    lists = [as_list(row.values.get(columns["label"])) or [] for row in rows]
    labels = [label for each in lists for label in each]
    if max(map(len, lists)) < 2 or any(isinstance(label, list | dict) for label in labels):
        return False
    return bool(FileLayout(rows, {}, kind).name) or 2 * len(set(labels)) <= len(labels)


def _are_pairs(rows: list[Row]) -> bool:
    """Tells whether the rows are preference pairs. A column `rejected` of true and false is only a flag."""
    if "chosen" in FileLayout(rows, {}, ANSWERS).columns:
        return True
    column = FileLayout(rows, {}, PAIRS).columns.get("rejected")
    answers = [row for row in rows if column and not is_empty(cell := row.values.get(column)) and as_bool(cell) is None]
    return 2 * len(answers) > len(rows)


def method_for_model(model: str | None) -> str | None:
    """Returns `classify` for an encoder: it can't generate, so its rows' answers are taken for labels."""
    with suppress(UserError):
        if model and is_encoder(open_model(ModelSettings(name=model), task=Task("classify")).config):
            return "classify"
    return None
