"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from tunecli.methods.base import HIGHER, Mean, Method, Scores, logsigmoid, per_example, per_token

if TYPE_CHECKING:
    from torch import Tensor

    from tunecli.data.examples import Example


class DPO(Method):
    """Raises the chosen answer against the rejected one, relative to the starting weights."""

    rows = "pairs"
    needs_reference = True
    allows_dropout = False  # or the model would differ from its reference before the first update
    adapter_learning_rate = 5e-5
    full_learning_rate = 1e-6
    metric_directions = {"preference_accuracy": HIGHER, "reward_accuracy": HIGHER}

    beta: float = Field(0.1, gt=0)
    """How closely the model is held to its reference."""
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """`ipo` (Azar et al., 2023) aims at a fixed gap; `hinge` (Liu et al., 2023) stops pushing at a margin of 1."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """For the sigmoid loss: the share of pairs that are taken to be labelled the wrong way round."""
    sft_weight: float = Field(0.0, ge=0)
    """Adds this much of the chosen answers' SFT loss, which keeps them from becoming less likely too."""

    @model_validator(mode="after")
    def _smoothing_needs_sigmoid(self) -> Self:
        if self.label_smoothing and self.loss != "sigmoid":
            raise ValueError(f"label_smoothing has no effect with the {self.loss} loss; remove it")
        return self

    def counts(self, example: Example) -> dict[str, int]:
        return {"examples": 1, "tokens": example.sequences[0].trained_count}

    def measure(self, example: Example, scores: Sequence[Scores]) -> dict[str, Mean]:
        chosen, rejected = scores
        chosen_reward, rejected_reward = self.beta * chosen.log_ratio, self.beta * rejected.log_ratio
        margin = chosen_reward - rejected_reward
        loss = per_example(self._pair_loss(chosen, rejected, margin))
        return {
            "loss": loss + per_token(-self.sft_weight * chosen.total) if self.sft_weight else loss,
            "preference_accuracy": per_example(chosen.mean > rejected.mean),
            "reward_accuracy": per_example((margin.sign() + 1) / 2),  # a tie, as at the start, counts half
            "margin": per_example(margin),
            "chosen_reward": per_example(chosen_reward),
            "rejected_reward": per_example(rejected_reward),
        }

    def _pair_loss(self, chosen: Scores, rejected: Scores, margin: Tensor) -> Tensor:
        match self.loss:
            case "sigmoid":
                return -(1 - self.label_smoothing) * logsigmoid(margin) - self.label_smoothing * logsigmoid(-margin)
            case "hinge":
                return (1 - margin).relu()
            case "ipo":  # per token, as TRL has it, or the square would grow with the answers' length
                gap = chosen.log_ratio / len(chosen.logprobs) - rejected.log_ratio / len(rejected.logprobs)
                return (gap - 1 / (2 * self.beta)).square()
