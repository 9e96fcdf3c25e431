"""What a reward is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunecli.data.examples import PromptRow
from tunecli.data.tokenize.responses import Response

Pending = Callable[[], list[float | None]]  # waits for each answer's reward, which is None where it doesn't apply


@dataclass(frozen=True)
class Rollout:
    """Holds one answer, and the row that it is to."""

    row: PromptRow
    columns: Mapping[str, Any]
    pictures: list[str]
    ids: list[int]  # with its stop token
    text: str  # without special tokens
    response: Response


@dataclass(frozen=True)
class Batch:
    rollouts: list[Rollout]
    trainer_state: Mapping[str, float]
    metrics: dict[str, list[Any]] = field(default_factory=dict)  # from `log_metric`
    columns: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`
