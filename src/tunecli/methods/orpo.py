"""Odds-ratio preference optimisation (Hong et al., 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from tunecli.methods.base import HIGHER, LOWER, Mean, Method, Scores, logsigmoid, per_example, per_token

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example


class ORPO(Method):
    """SFT on the chosen answers, plus a term that raises their odds against the rejected ones."""

    rows = "pairs"
    adapter_learning_rate = 2e-4
    full_learning_rate = 8e-6
    metric_directions = {"preference_accuracy": HIGHER, "nll": LOWER}

    beta: float = Field(0.1, ge=0)
    """The weight of the odds-ratio term: the paper's lambda."""
    nll_on_prompt: bool = False
    """Extend the SFT term over the prompt, as TRL does."""

    def prepare(self, example: Example) -> Example:
        if not self.nll_on_prompt:
            return example
        # The third sequence has the tokens of the first, so a forest computes them once.
        return replace(example, sequences=(*example.sequences, example.sequences[0].with_context_trained()))

    def counts(self, example: Example) -> dict[str, int]:
        return {"examples": 1, "tokens": example.sequences[self._nll_index].trained_count}

    def measure(self, example: Example, scores: Sequence[Scores]) -> dict[str, Mean]:
        chosen, rejected = scores[:2]
        nll = per_token(-scores[self._nll_index].total)
        log_odds_ratio = log_odds(chosen.mean) - log_odds(rejected.mean)
        return {
            "loss": nll + per_example(-self.beta * logsigmoid(log_odds_ratio)),
            "preference_accuracy": per_example(chosen.mean > rejected.mean),
            "margin": per_example(chosen.mean - rejected.mean),
            "log_odds_ratio": per_example(log_odds_ratio),
            "nll": nll,
        }

    @property
    def _nll_index(self) -> int:
        return 2 if self.nll_on_prompt else 0


def log_odds(logprob: Tensor) -> Tensor:
    logprob = logprob.clamp(max=-1e-7)  # a certain answer has infinite odds
    return logprob - (-logprob.expm1()).log()
