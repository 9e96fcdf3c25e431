"""Distillation from a teacher (Hinton et al., 2015), on the student's own answers too (Agarwal et al., 2024)."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from tunecli.config.schema import Text
from tunecli.methods.base import HIGHER, Distillation, Mean, Method, Scores, StepContext, per_token

if TYPE_CHECKING:
    from tunecli.data.examples import Example


class Distill(Method):
    """Brings the distribution of each answer's tokens close to a teacher's."""

    adapter_learning_rate = 5e-4
    metric_directions = {"token_accuracy": HIGHER}

    teacher: Text
    """A Hub id, a folder or a run, with the same tokenizer as the model."""
    divergence: Literal["forward", "reverse", "jsd"] = "forward"
    """`forward` covers all that the teacher might say, `reverse` keeps to what it would, and `jsd` is between them."""
    temperature: float = Field(1.0, gt=0)
    """Softens both distributions. The student's own answers are sampled at it too."""
    on_policy: float = Field(0.0, ge=0, le=1)
    """The share of rows whose answer the student writes itself. At 1, rows need no answers."""
    max_new_tokens: int = Field(256, gt=0)
    """For `on_policy`: where the student's answers are cut off."""

    @model_validator(mode="after")
    def _limit_needs_sampling(self) -> Self:
        if not self.on_policy and self.max_new_tokens != Distill.model_fields["max_new_tokens"].default:
            raise ValueError("max_new_tokens has no effect without on_policy; remove it")
        return self

    def with_paths(self, locate: Callable[[str], str | None]) -> Self:
        return self.model_copy(update={"teacher": locate(self.teacher) or self.teacher})

    @property
    def row_kind(self) -> str:
        return "prompts" if self.on_policy == 1 else "answers"

    @property
    def distillation(self) -> Distillation:
        return Distillation(self.teacher, self.divergence, self.temperature)

    @property
    def collects(self) -> bool:
        return self.on_policy > 0

    @property
    def sampled_size(self) -> tuple[int, int]:
        return (1, self.max_new_tokens if self.on_policy else 0)

    def collect(self, examples: Sequence[Example], context: StepContext) -> Sequence[Example]:
        prompts = {}
        for place, example in enumerate(examples):
            last = example.sequences[-1]
            start = len(last) if example.row else last.spans()[-1].start
            if (example.row or start > 1) and random.Random(str(example.seed)).random() < self.on_policy:
                prompts[place] = last.ids[:start]  # bare text has none
        answers = context.sample(list(prompts.values()), self.max_new_tokens, self.temperature) if prompts else []
        own = {
            place: replace(examples[place], sequences=(answer,)) for place, answer in zip(prompts, answers, strict=True)
        }
        return [own.get(place, example) for place, example in enumerate(examples)]

    def measure(self, example: Example, scores: Sequence[Scores]) -> dict[str, Mean]:
        first, *rest = (
            (each.divergence.sum(), -each.total, each.correct.sum()) for each in scores if each.divergence is not None
        )
        loss, nll, correct = (sum(others, start) for start, *others in zip(first, *rest, strict=True))
        return {
            "loss": per_token(loss * self.temperature**2),
            "nll": per_token(nll),
            "token_accuracy": per_token(correct),
        }
