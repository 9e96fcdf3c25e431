"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from tunecli.methods.base import Mean, Method, Scores, logsigmoid, per_example

if TYPE_CHECKING:
    from tunecli.data.examples import Example


class DPO(Method):
    """Raises the chosen answer against the rejected one, relative to the starting weights."""

    rows = "pairs"
    needs_reference = True
    allows_dropout = False  # or the model would differ from its reference before the first update
    adapter_learning_rate = 5e-5
    full_learning_rate = 1e-6

    beta: float = Field(0.1, gt=0)
    """How closely the model is held to its reference."""

    def measure(self, example: Example, scores: Sequence[Scores]) -> dict[str, Mean]:
        chosen, rejected = scores
        chosen_reward, rejected_reward = self.beta * chosen.log_ratio, self.beta * rejected.log_ratio
        margin = chosen_reward - rejected_reward
        return {
            "loss": per_example(-logsigmoid(margin)),
            "preference_accuracy": per_example(chosen.mean > rejected.mean),
            "reward_accuracy": per_example((margin.sign() + 1) / 2),  # a tie, as at the start, counts half
            "margin": per_example(margin),
            "chosen_reward": per_example(chosen_reward),
            "rejected_reward": per_example(rejected_reward),
        }
