"""Group relative policy optimisation (Shao et al., 2024)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from tunecli.methods.base import HIGHER, Mean, Method, Scores, StepContext, per_example, per_token
from tunecli.methods.rewards import RewardSettings

if TYPE_CHECKING:
    from tunecli.data.examples import Example


class GRPO(Method):
    """Samples several answers to each prompt, and raises those with the higher [rewards](rewards.md)."""

    rows = "prompts"
    allows_dropout = False  # or the answers would be scored by another model than the one that wrote them
    adapter_learning_rate = 1e-4
    full_learning_rate = 1e-6
    metric_directions = {"reward": HIGHER}

    rewards: list[RewardSettings] = Field(["exact_match"], min_length=1, validate_default=True)
    """Each is a built-in's name, `MODULE:FUNCTION`, `{name: ..., weight: 0.5}` or `{model: REWARD_RUN}`."""
    generations: int = Field(8, ge=2)
    """Answers to each prompt. `train.batch_size` counts prompts."""
    max_new_tokens: int = Field(256, gt=0)
    """An answer is cut off here, or at `data.max_length` with its prompt."""
    temperature: float = Field(1.0, gt=0)
    """Answers are sampled and scored at this temperature, from the whole vocabulary."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL term to the starting model."""
    normalizer: Literal["tokens", "sequences", "constant"] = "tokens"
    """What divides the loss: the step's tokens (DAPO), each answer's own (GRPO), or `max_new_tokens` (Dr. GRPO)."""
    scale_rewards: bool = True
    """Divide advantages by their group's standard deviation."""
    mask_truncated: bool = False
    """Leave answers that were cut off out of the loss. They still count in their group's mean."""
    updates: int = Field(1, gt=0)
    """Optimizer updates on each step's answers."""
    clip: float = Field(0.2, gt=0)
    """With several updates, a token stops counting once its probability has moved by this share."""
    clip_high: float | None = Field(None, gt=0)
    """Another `clip` for tokens that become likelier."""
    reward_timeout: float = Field(300, gt=0, le=10**6)
    """Seconds that one call of a reward function may take."""

    _sampling_logprobs: dict[int, Any] = {}  # by example: those of its first update

    @field_validator("rewards", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @field_serializer("rewards")
    def _as_written(self, rewards: list[RewardSettings]) -> list[dict[str, Any]]:
        return [each.model_dump(mode="json", exclude_none=True) for each in rewards]

    @model_validator(mode="after")
    def _clipping_needs_updates(self) -> Self:
        if self.updates == 1 and (self.clip_high or self.clip != GRPO.model_fields["clip"].default):
            raise ValueError("clipping has no effect with one update; set `updates`, or remove `clip` and `clip_high`")
        return self

    def with_paths(self, locate: Callable[[str], str | None]) -> Self:
        return self.model_copy(update={"rewards": [each.with_paths(locate) for each in self.rewards]})

    @property
    def reward_settings(self) -> Sequence[RewardSettings]:
        return self.rewards

    @property
    def score_temperature(self) -> float:
        return self.temperature

    @property
    def updates_per_step(self) -> int:
        return self.updates

    @property
    def sampled_size(self) -> tuple[int, int]:
        return (self.generations, self.max_new_tokens)

    @property
    def frozen_model(self) -> str | None:
        return "start" if self.beta else None

    def collect(self, examples: Sequence[Example], context: StepContext) -> Sequence[Example]:
        size, self._sampling_logprobs = self.generations, {}
        asked = [example for example in examples for _ in range(size)]
        answers = context.sample([each.sequences[0].ids for each in asked], self.max_new_tokens, self.temperature)
        rewards = context.reward(asked, answers)
        groups = [self._advantages(rewards[start : start + size]) for start in range(0, len(asked), size)]
        context.log("no_spread", fmean(not any(group) for group in groups))
        scored = zip(asked, answers, (advantage for group in groups for advantage in group), strict=True)
        return [replace(example, sequences=(answer,), label=advantage) for example, answer, advantage in scored]

    def _advantages(self, rewards: Sequence[float | None]) -> list[float]:
        known = [reward for reward in rewards if reward is not None]
        if len(set(known)) < 2:
            return [0.0] * len(rewards)
        mean, scale = fmean(known), stdev(known) + 1e-4 if self.scale_rewards else 1.0
        return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]

    def counts(self, example: Example) -> dict[str, int]:
        answer: Any = example.sequences[0]
        return {"examples": 1, "tokens": answer.trained_count if answer.stopped or not self.mask_truncated else 0}

    def needs_scores(self, example: Example) -> bool:
        return bool(self.counts(example)["tokens"] and (example.label or self.beta))

    def measure(self, example: Example, scores: Sequence[Scores]) -> dict[str, Mean]:
        logprobs, advantage, metrics = scores[0].logprobs, example.label or 0.0, {}
        ratio = (logprobs - self._sampling_logprobs.setdefault(id(example), logprobs.detach())).exp()
        low, high = 1 - self.clip, 1 + (self.clip_high or self.clip)
        clipped = ratio.clamp(max=high) if advantage > 0 else ratio.clamp(min=low) if advantage < 0 else ratio
        losses = -advantage * clipped
        if self.updates > 1:
            metrics["clipped"] = per_token((clipped != ratio).sum())
        if (reference := scores[0].reference_logprobs) is not None:
            # Schulman's estimator. Without the ratio, its gradient would be that of the opposite KL.
            kl = ((reference - logprobs).expm1() - (reference - logprobs)) * ratio
            losses, metrics["kl"] = losses + self.beta * kl, per_token(kl.sum())
        if self.normalizer == "tokens":
            return {"loss": per_token(losses.sum()), **metrics}
        length = len(losses) if self.normalizer == "sequences" else self.max_new_tokens
        return {"loss": per_example(losses.sum() / length), **metrics}

    def warnings(self, metrics: Mapping[str, float]) -> Iterator[str]:
        if metrics["no_spread"] == 1:
            yield (
                "The rewards have no spread: each prompt's answers all get the same, so nothing is learnt. If they are "
                "all wrong, start from an SFT run with adapter.from, or add a reward for partial credit. If they are "
                "all alike, raise method.temperature or use harder prompts."
            )
        if metrics["cut_off"] > 0.5:
            yield (
                "Most answers are cut off before they end, so the rewards judge unfinished ones. Raise "
                f"method.max_new_tokens ({self.max_new_tokens:,}), and data.max_length if that is the limit."
            )
