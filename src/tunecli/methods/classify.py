"""Texts or pictures to a label, and texts to a number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tunecli.methods.base import HIGHER, LOWER, Mean, Method, StepContext, logsigmoid, per_example
from tunecli.tasks.registry import Task, find_row_kind

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example
    from tunecli.data.row_kind import RowKind


class _CrossEntropy(Method):
    adapter_learning_rate = 5e-4
    full_learning_rate = 3e-5
    metric_directions = {"accuracy": HIGHER, "mean_squared_error": LOWER}

    exact_labels: bool = False
    """Keep labels apart that differ only in case, or in spaces, `_` and `-` between words."""
    multi_label: Literal["auto"] | bool = "auto"
    """A row has any number of labels. `auto` is true with a `separator`, or if a training row lists two or more."""
    separator: str | None = Field(None, min_length=1)
    """What stands between the labels of one cell, such as `;`. An empty cell then has none."""

    @model_validator(mode="after")
    def _one_label_has_no_separator(self) -> Self:
        if self.separator and not self.multi_label:
            raise ValueError("separator has no effect with multi_label: false; remove one of them")
        return self

    @property
    def row_kind(self) -> str | RowKind:
        # Until training resolves it, and in the runs of releases without this key.
        if self.multi_label == "auto" and not self.separator:
            return self.rows
        return find_row_kind(self.rows).with_options(multi_label=bool(self.multi_label), separator=self.separator)

    def counts(self, example: Example) -> dict[str, int]:
        return {"examples": 1, "known": example.label is not None}

    def measure(self, example: Example, scores: Sequence[Tensor]) -> dict[str, Mean]:
        (logits,) = scores
        if example.labels is not None:  # binary cross-entropy, averaged over the labels as transformers does
            signs = logits.new_full(logits.shape, -1)
            signs[list(example.labels)] = 1
            return {"loss": per_example(-logsigmoid(signs * logits).mean())}
        if example.label is None:  # a held-out label that the model lacks: a miss, with no finite loss to add
            return {"loss": Mean({"known": logits.new_zeros(())}), "accuracy": per_example(logits.new_zeros(()))}
        return {
            "loss": Mean({"known": -logits.log_softmax(0)[int(example.label)]}),
            "accuracy": per_example(logits.argmax() == example.label),
        }


class Classify(_CrossEntropy):
    """The cross-entropy of the label or labels of a text, or of a pair of texts."""

    rows = "labels"

    regression: bool = False
    """The labels are numbers, and the loss is the mean squared error."""
    keep_pooling: bool = True
    """On a sentence-embedding model, put the head on its own pooling. `false` takes transformers' usual head."""

    @model_validator(mode="after")
    def _numbers_are_no_labels(self) -> Self:
        for key in ("exact_labels", "multi_label", "separator") if self.regression else ():
            if getattr(self, key) not in (False, type(self).model_fields[key].default):
                raise ValueError(f"{key} has no effect with regression; remove it")
        return self

    @property
    def row_kind(self) -> str | RowKind:
        return "numbers" if self.regression else super().row_kind

    @property
    def task(self) -> Task:
        return replace(super().task, pooled=self.keep_pooling)

    def measure(self, example: Example, scores: Sequence[Tensor]) -> dict[str, Mean]:
        if not self.regression:
            return super().measure(example, scores)
        assert example.label is not None
        error = per_example((scores[0][0] - example.label).square())
        return {"loss": error, "mean_squared_error": error}


class ClassifyImage(_CrossEntropy):
    """The cross-entropy of a picture's label or labels."""

    rows = "images"

    augment: list[Literal["crop", "flip", "colour"]] = []
    """Random changes to each training picture: `crop`, `flip` (left to right) and `colour`, in the order given."""
    image_size: int | None = Field(None, gt=0)
    """Scale pictures to this many pixels a side instead, on a model that takes any size, as DINOv2 does."""

    @property
    def task(self) -> Task:
        return replace(super().task, image_size=self.image_size)

    @field_validator("augment", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value or []
        return ["colour" if name == "color" else name for name in names] if isinstance(names, list) else value

    def collect(self, examples: Sequence[Example], context: StepContext) -> Sequence[Example]:
        def augmented(picture: Any, seed: tuple[int, ...]) -> Any:
            return replace(picture, augment=tuple(self.augment), seed=seed)

        return [replace(each, sequences=(augmented(each.sequences[0], each.seed or ()),)) for each in examples]
