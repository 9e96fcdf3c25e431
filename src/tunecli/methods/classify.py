"""Texts or pictures to a label, and texts to a number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tunecli.methods.base import HIGHER, LOWER, Mean, Method, StepContext, per_example
from tunecli.tasks.registry import Task

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example


class _CrossEntropy(Method):
    adapter_learning_rate = 5e-4
    full_learning_rate = 3e-5
    metric_directions = {"accuracy": HIGHER, "mean_squared_error": LOWER}

    exact_labels: bool = False
    """Keep labels apart that differ only in case, or in spaces, `_` and `-` between words."""

    def counts(self, example: Example) -> dict[str, int]:
        return {"examples": 1, "known": example.label is not None}

    def measure(self, example: Example, scores: Sequence[Tensor]) -> dict[str, Mean]:
        (logits,) = scores
        if example.label is None:  # a held-out label that the model lacks: a miss, with no finite loss to add
            return {"loss": Mean({"known": logits.new_zeros(())}), "accuracy": per_example(logits.new_zeros(()))}
        return {
            "loss": Mean({"known": -logits.log_softmax(0)[int(example.label)]}),
            "accuracy": per_example(logits.argmax() == example.label),
        }


class Classify(_CrossEntropy):
    """The cross-entropy of the label of a text, or of a pair of texts."""

    rows = "labels"

    regression: bool = False
    """The labels are numbers, and the loss is the mean squared error."""
    keep_pooling: bool = True
    """On a sentence-embedding model, put the head on its own pooling. `false` takes transformers' usual head."""

    @model_validator(mode="after")
    def _numbers_have_no_spelling(self) -> Self:
        if self.regression and self.exact_labels:
            raise ValueError("exact_labels has no effect with regression; remove it")
        return self

    @property
    def row_kind(self) -> str:
        return "numbers" if self.regression else "labels"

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
    """The cross-entropy of a picture's label."""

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
