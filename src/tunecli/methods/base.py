"""What a method is: a few lines of maths on one example's scores."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from tunecli.config import Section

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example

RowKind = Literal["answers", "pairs", "feedback", "labels", "numbers", "anchors", "images"]
TaskName = Literal["generate", "classify", "embed", "classify-image"]

_TASKS: dict[str, TaskName] = {
    "labels": "classify",
    "numbers": "classify",
    "anchors": "embed",
    "images": "classify-image",
}


@dataclass(frozen=True)
class Task:
    """What the model gives for a sequence: its tokens' `Scores`, a tensor of logits, or a vector."""

    name: TaskName = "generate"
    regression: bool = False
    pooled: bool = False  # a classifier whose head reads a sentence-embedding model's own pooling
    labels: tuple[str, ...] = ()  # a classifier's, once they are known
    paired: bool | None = None  # whether a classifier was trained on pairs of texts, if that is known
    image_size: int | None = None  # in place of the model's own

    @classmethod
    def of(cls, rows: RowKind) -> Task:
        return cls(_TASKS.get(rows, "generate"), regression=rows == "numbers")

    @property
    def generates(self) -> bool:
        return self.name == "generate"

    @property
    def has_head(self) -> bool:
        return self.name in ("classify", "classify-image")

    @property
    def has_labels(self) -> bool:
        return self.has_head and not self.regression


@dataclass(frozen=True)
class Scores:
    """What the model makes of one sequence's trained tokens."""

    logprobs: Tensor  # [trained tokens], fp32
    correct: Tensor  # [trained tokens], whether each was the model's first choice
    reference: Tensor | None = None  # `total` under the starting weights, if the method asks for it

    @property
    def total(self) -> Tensor:
        return self.logprobs.sum()

    @property
    def mean(self) -> Tensor:
        return self.logprobs.mean()

    @property
    def log_ratio(self) -> Tensor:
        """How much likelier the sequence has become than it was under the starting weights."""
        if self.reference is None:
            raise TypeError("A method that uses log_ratio must set needs_reference = True.")
        return self.total - self.reference


@dataclass(frozen=True)
class Mean:
    """One example's part in a mean over the step: for each count, the amount that is divided by it.

    The counts are known before any forward pass, so a step's value doesn't depend on how it is cut up.
    """

    parts: Mapping[str, Tensor]

    def __add__(self, other: Mean) -> Mean:
        parts = dict(self.parts)
        for count, amount in other.parts.items():
            parts[count] = parts[count] + amount if count in parts else amount
        return Mean(parts)


def per_token(amount: Tensor) -> Mean:
    return Mean({"tokens": amount})


def per_example(amount: Tensor) -> Mean:
    return Mean({"examples": amount})


def logsigmoid(x: Tensor) -> Tensor:
    """As torch's own, from tensor methods alone, so that a method's options can be checked without torch."""
    return -(-x).logaddexp(x.new_zeros(()))


def lower_is_better(figure: str) -> bool:
    return figure.endswith(("loss", "perplexity", "nll", "error"))


class Method(Section):
    """An objective. Its fields are its options in the config."""

    rows: ClassVar[RowKind] = "answers"
    needs_reference: ClassVar[bool] = False
    allows_dropout: ClassVar[bool] = True
    adapter_learning_rate: ClassVar[float] = 2e-4
    full_learning_rate: ClassVar[float] = 2e-5

    @property
    def row_kind(self) -> RowKind:
        """`rows`, unless an option changes it."""
        return self.rows

    @property
    def task(self) -> Task:
        return Task.of(self.row_kind)

    def prepare(self, example: Example) -> Example:
        """The example as it is to be scored."""
        return example

    def counts(self, example: Example) -> dict[str, int]:
        """What a prepared example adds to the step's counts."""
        return {"examples": 1, "tokens": sum(sequence.trained_count for sequence in example.sequences)}

    @abstractmethod
    def measure(self, example: Example, scores: Sequence[Any]) -> dict[str, Mean]:
        """The example's "loss", and any other figures to report. There is one score for each sequence."""

    def derive(self, means: Mapping[str, float]) -> dict[str, float]:
        """Further figures for an evaluation that follow from the means, such as perplexity."""
        return {}


class CoupledMethod(Method):
    """An objective in which an example's loss depends on the others of its step."""

    @abstractmethod
    def measure_together(self, examples: Sequence[Example], scores: Sequence[Sequence[Any]]) -> list[dict[str, Mean]]:
        """As `measure`, for each example of a whole step, whatever micro-batches and processes scored them."""

    def measure(self, example: Example, scores: Sequence[Any]) -> dict[str, Mean]:
        return self.measure_together([example], [scores])[0]
