"""Simple preference optimisation (Meng et al., 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from tunecli.methods.base import HIGHER, Mean, Method, Scores, logsigmoid, per_example

if TYPE_CHECKING:
    from tunecli.data.examples import Example


class SimPO(Method):
    """Raises the chosen answer's per-token log-probability above the rejected one's by a margin, with no reference."""

    rows = "pairs"
    adapter_learning_rate = 5e-5
    full_learning_rate = 1e-6
    metric_directions = {"preference_accuracy": HIGHER}

    beta: float = Field(2.0, gt=0)
    """The scale of the rewards."""
    gamma: float = Field(0.5, ge=0)
    """The margin that the chosen reward should lead by."""

    def measure(self, example: Example, scores: Sequence[Scores]) -> dict[str, Mean]:
        chosen, rejected = scores
        margin = self.beta * (chosen.mean - rejected.mean)
        return {
            "loss": per_example(-logsigmoid(margin - self.gamma)),
            "preference_accuracy": per_example(chosen.mean > rejected.mean),
            "margin": per_example(margin),
        }
