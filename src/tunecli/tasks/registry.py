"""The registry of tasks, and of the kinds of rows that they read. It imports no torch."""

from __future__ import annotations

import json
import pkgutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tunecli.errors import UserError, suggest

if TYPE_CHECKING:
    from tunecli.data.row_kind import RowKind

TASKS = {
    "generate": "tunecli.tasks.generate:SPEC",
    "reward": "tunecli.tasks.reward:SPEC",
    "classify": "tunecli.tasks.classify:SPEC",
    "embed": "tunecli.tasks.embed:SPEC",
    "classify-image": "tunecli.tasks.classify_image:SPEC",
}
TASK_FILE = "task.json"
_MULTI_LABEL_KEYS = ("multi_label", "separator", "priors", "thresholds")
CHAT_KEYS = ("data.system", "data.chat", "model.chat_template", "model.chat_template_kwargs", "model.max_image_size")


@dataclass(frozen=True)
class TaskSpec:
    """A task's entry point, with what must be known of it before torch is imported."""

    model_class: str  # its `TaskModel`, as MODULE:CLASS
    row_kinds: tuple[RowKind, ...]
    default_model: str  # for `init`
    has_head: bool = False  # whether a new head is trained beside the adapter
    unused_keys: tuple[str, ...] = ()  # config keys that mean nothing for it


@dataclass(frozen=True)
class Task:
    """A task's name and settings. task.json stores these fields beside the weights."""

    name: str = "generate"
    regression: bool = False
    pooled: bool = False  # a classifier whose head reads a sentence-embedding model's own pooling
    labels: tuple[str, ...] = ()  # a classifier's, once they are known
    paired: bool | None = None  # whether a classifier was trained on pairs of texts, if that is known
    image_size: int | None = None  # in place of the model's own
    multi_label: bool = False  # whether a row has any number of the labels, each with a probability of its own
    separator: str | None = None  # between the labels of a cell
    priors: tuple[float, ...] = ()  # each label's share of the training rows, at which a new head starts
    thresholds: tuple[float, ...] = ()  # the probability from which each label is given

    @classmethod
    def of(cls, rows: str | RowKind) -> Task:
        return find_row_kind(rows).task

    @property
    def spec(self) -> TaskSpec:
        return pkgutil.resolve_name(TASKS[self.name])

    @property
    def generates(self) -> bool:
        return self.name == "generate"

    @property
    def has_head(self) -> bool:
        return self.spec.has_head

    @property
    def has_labels(self) -> bool:
        return self.has_head and not self.regression


def find_row_kind(rows: str | RowKind) -> RowKind:
    """Returns the kind itself, or the one that a task lists under this name."""
    if not isinstance(rows, str):
        return rows
    kinds = {kind.name: kind for name in TASKS for kind in Task(name).spec.row_kinds}
    if rows not in kinds:
        raise UserError(f"The method's `rows` can't be '{rows}'. {suggest(rows, kinds)}")
    return kinds[rows]


def write_task(task: Task, folder: Path) -> None:
    # Earlier releases refuse keys that they don't know, and can use any other task.
    values = {key: value for key, value in asdict(task).items() if task.multi_label or key not in _MULTI_LABEL_KEYS}
    (folder / TASK_FILE).write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
