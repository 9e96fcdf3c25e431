"""Supervised fine-tuning."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tunecli.methods.base import HIGHER, LOWER, Mean, Method, Scores, per_token

if TYPE_CHECKING:
    from tunecli.data.examples import Example


class SFT(Method):
    """The negative log-likelihood of the answers, per trained token."""

    adapter_learning_rate = 5e-4
    metric_directions = {"perplexity": LOWER, "token_accuracy": HIGHER}

    def measure(self, example: Example, scores: Sequence[Scores]) -> dict[str, Mean]:
        first, *rest = scores
        return {
            "loss": per_token(-sum((score.total for score in rest), first.total)),
            "token_accuracy": per_token(sum((score.correct.sum() for score in rest), first.correct.sum())),
        }

    def derive(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))}  # beyond that, a float overflows
