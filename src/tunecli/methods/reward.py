"""A reward model, by the Bradley-Terry loss (Christiano et al., 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tunecli.methods.base import HIGHER, Mean, Method, logsigmoid, per_example

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example


class Reward(Method):
    """Trains a head to score the chosen answer above the rejected one."""

    rows = "scored-pairs"
    adapter_learning_rate = 5e-4
    full_learning_rate = 1e-5
    metric_directions = {"preference_accuracy": HIGHER}

    def measure(self, example: Example, scores: Sequence[Tensor]) -> dict[str, Mean]:
        margin = scores[0][0] - scores[1][0]
        return {
            "loss": per_example(-logsigmoid(margin)),
            "preference_accuracy": per_example(margin > 0),
            "margin": per_example(margin),
        }
