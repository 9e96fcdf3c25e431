"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from tunecli.methods.base import HIGHER, CoupledMethod, Mean, Scores, per_example

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example


class KTO(CoupledMethod):
    """Learns from single answers that are marked good or bad, relative to the starting weights."""

    rows = "feedback"
    needs_reference = True
    allows_dropout = False
    adapter_learning_rate = 5e-5
    full_learning_rate = 1e-6
    metric_directions = {"reward_accuracy": HIGHER}

    beta: float = Field(0.1, gt=0)
    """How closely the model is held to its reference."""
    desirable_weight: float = Field(1.0, gt=0)
    """The weight of good answers."""
    undesirable_weight: float = Field(1.0, gt=0)
    """The weight of bad answers. The paper advises weights under which neither kind outweighs the other by much."""

    def prepare(self, example: Example) -> Example:
        assert example.mismatched is not None
        return replace(example, sequences=(*example.sequences, example.mismatched))

    def measure_together(
        self, examples: Sequence[Example], scores: Sequence[Sequence[Scores]]
    ) -> list[dict[str, Mean]]:
        # How far the model has drifted in general, judged on answers to other prompts.
        first, *rest = (mismatched.log_ratio.detach() for _, mismatched in scores)
        baseline = (sum(rest, first) / len(scores)).clamp(min=0)
        return [self._measure(example, own, baseline) for example, (own, _) in zip(examples, scores, strict=True)]

    def _measure(self, example: Example, answer: Scores, baseline: Tensor) -> dict[str, Mean]:
        sign, weight = (1, self.desirable_weight) if example.label else (-1, self.undesirable_weight)
        margin = sign * self.beta * (answer.log_ratio - baseline)
        return {
            "loss": per_example(weight * (-margin).sigmoid()),
            "reward_accuracy": per_example((margin.sign() + 1) / 2),  # a tie, as at the start, counts half
            "margin": per_example(margin),
            "kl": per_example(baseline),
        }
