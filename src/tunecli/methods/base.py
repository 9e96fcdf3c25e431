"""What a method is: a few lines of maths on one example's scores."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from tunecli.config import Section
from tunecli.tasks.registry import Task

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example, SampledSequence, Tokens, TokenSequence
    from tunecli.data.row_kind import RowKind
    from tunecli.methods.rewards import RewardSettings


HIGHER, LOWER = 1, -1  # which way a metric is better


@dataclass(frozen=True)
class Scores:
    """Holds the model's scores of one sequence's trained tokens."""

    logprobs: Tensor  # [trained tokens], fp32
    correct: Tensor  # [trained tokens], whether each was the model's first choice
    reference: Tensor | None = None  # `total` under the starting weights, if the method asks for it
    reference_logprobs: Tensor | None = None  # `logprobs` under them, for a method that samples
    divergence: Tensor | None = None  # [trained tokens], from a teacher; `logprobs` then has no gradient

    @property
    def total(self) -> Tensor:
        return self.logprobs.sum()

    @property
    def mean(self) -> Tensor:
        return self.logprobs.mean()

    @property
    def log_ratio(self) -> Tensor:
        """Returns how much likelier the sequence has become than it was under the starting weights."""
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
    """Computes torch's logsigmoid from tensor methods alone, so that a method can be imported without torch."""
    return -(-x).logaddexp(x.new_zeros(()))


def lower_is_better(figure: str) -> bool:
    """Judges a metric by its name. This is the default for those that don't declare a direction."""
    return figure.endswith(("loss", "perplexity", "nll", "error"))


def metric_direction(method: Method, name: str) -> int:
    """Returns HIGHER or LOWER for the better side of a method's metric, or 0 if it has none."""
    by_name = LOWER if lower_is_better(name) or name.startswith("invalid_") else int(name.endswith(("accuracy", "f1")))
    return method.metric_directions.get(name, by_name)


class StepContext(Protocol):
    """`collect` uses this to reach the model that is being trained."""

    @property
    def step(self) -> int:
        """The step's number, from 1."""

    def sample(self, prompts: Sequence[Tokens], max_new_tokens: int, temperature: float = 1.0) -> list[SampledSequence]:
        """Returns each prompt with an answer from the current weights, whose tokens are the trained ones."""

    def reward(self, examples: Sequence[Example], answers: Sequence[SampledSequence]) -> list[float | None]:
        """Returns each answer's weighted sum of the method's rewards, or None if none applies, and logs them."""

    def log(self, name: str, value: float) -> None:
        """Adds a metric to the step's."""

    def decode(self, sequence: TokenSequence) -> str:
        """Returns the text of a sequence."""


@dataclass(frozen=True)
class Distillation:
    teacher: str
    divergence: str
    temperature: float


class Method(Section):
    """An objective. Its fields are its options in the config."""

    rows: ClassVar[Any] = "answers"  # a `RowKind`, or its name
    metric_directions: ClassVar[Mapping[str, int]] = {}
    needs_reference: ClassVar[bool] = False
    allows_dropout: ClassVar[bool] = True
    adapter_learning_rate: ClassVar[float] = 2e-4
    full_learning_rate: ClassVar[float] = 2e-5

    @property
    def row_kind(self) -> str | RowKind:
        """Returns `rows`, unless an option changes it."""
        return self.rows

    @property
    def task(self) -> Task:
        return Task.of(self.row_kind)

    @property
    def frozen_model(self) -> str | None:
        """Names the frozen model whose scores `measure` needs beside the trained one's. Scoring supplies them."""
        return "reference" if self.needs_reference else None

    @property
    def distillation(self) -> Distillation | None:
        """Says whose divergence the scores are to have."""
        return None

    @property
    def reward_settings(self) -> Sequence[RewardSettings]:
        """Lists the rewards of `context.reward`. With any, rows are evaluated by them, and have no loss."""
        return ()

    @property
    def main_metric(self) -> str:
        return "reward" if self.reward_settings else "loss"

    @property
    def score_temperature(self) -> float:
        return 1.0

    @property
    def updates_per_step(self) -> int:
        return 1

    @property
    def sampled_size(self) -> tuple[int, int]:
        """Tells the memory plan how many answers are sampled for a row, and their most tokens."""
        return 1, 0

    @property
    def other_models(self) -> list[str]:
        names = [
            self.distillation.teacher if self.distillation else None,
            *(each.model for each in self.reward_settings),
        ]
        return list(filter(None, names))

    def with_paths(self, locate: Callable[[str], str | None]) -> Self:
        """Returns the method with the paths in its options made absolute."""
        return self

    @property
    def collects(self) -> bool:
        """Tells whether a step's examples may depend on the weights, and be longer than the rows."""
        return type(self).collect is not Method.collect

    def collect(self, examples: Sequence[Example], context: StepContext) -> Sequence[Example]:
        """Turns a training step's examples into those to be scored. A method that samples does it here."""
        return examples

    def prepare(self, example: Example) -> Example:
        """Returns the example as it is to be scored, in training and in evaluation."""
        return example

    def needs_scores(self, example: Example) -> bool:
        """Tells whether a collected example has a gradient. One without is counted, and not computed."""
        return True

    def warnings(self, metrics: Mapping[str, float]) -> Iterator[str]:
        """Says what is amiss in a step's metrics. The user hears it once it has held for a few steps in a row."""
        return iter(())

    def counts(self, example: Example) -> dict[str, int]:
        """Returns what a prepared example adds to the step's counts."""
        return {"examples": 1, "tokens": sum(sequence.trained_count for sequence in example.sequences)}

    @abstractmethod
    def measure(self, example: Example, scores: Sequence[Any]) -> dict[str, Mean]:
        """Returns the example's "loss", and any other metrics to report. There is one score for each sequence."""

    def derive(self, means: Mapping[str, float]) -> dict[str, float]:
        """Returns further metrics for an evaluation that follow from the means, such as perplexity."""
        return {}


class CoupledMethod(Method):
    """An objective in which an example's loss depends on the others of its step."""

    @abstractmethod
    def measure_together(self, examples: Sequence[Example], scores: Sequence[Sequence[Any]]) -> list[dict[str, Mean]]:
        """Measures each example of a whole step, whatever micro-batches and processes scored them."""

    def measure(self, example: Example, scores: Sequence[Any]) -> dict[str, Mean]:
        return self.measure_together([example], [scores])[0]
