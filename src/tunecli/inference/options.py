"""The options of `eval`, `predict` and `chat`, which are checked before torch is imported."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunecli.errors import UserError

OwnMetric = Callable[[str, str], float]  # of the answer and the expected one


@dataclass(frozen=True)
class InferenceOptions:
    max_new_tokens: int | None = None  # None leaves it to the command
    temperature: float = 0.0
    system: str | None = None  # None is the one that was trained, and "" is none
    only_labels: bool = False
    prompt_name: str | None = None
    top_labels: int | None = None
    tuned: bool = True  # False asks the model as it was before the run
    images: Sequence[str] = ()  # for the first message of a chat

    @property
    def needs_generation(self) -> bool:
        return bool(self.max_new_tokens or self.temperature or self.only_labels) or self.system is not None

    def __post_init__(self) -> None:
        if self.top_labels is not None and self.top_labels < 1:
            raise UserError(f"--top-labels can't be {self.top_labels}; expected at least 1.")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise UserError(f"--max-new-tokens can't be {self.max_new_tokens}; expected at least 1.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"--temperature can't be {self.temperature}; expected 0 or more.")
        if self.only_labels and self.max_new_tokens:
            raise UserError("--max-new-tokens has no effect with --only-labels, which gives whole labels. Drop one.")


@dataclass(frozen=True)
class EvalOptions:
    data: str | None = None
    limit: int | None = None
    general: str | None = None
    generate: bool = False
    answers: InferenceOptions = field(default_factory=InferenceOptions)
    metrics: Mapping[str, OwnMetric] = field(default_factory=dict)
    decide_by: str | None = None

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise UserError(f"limit can't be {self.limit}; expected at least 1.")


def picture_paths(images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[str]:
    paths = [Path(image).expanduser() for image in ([images] if isinstance(images, str | os.PathLike) else images)]
    if missing := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113 (a name may be too long)
        raise UserError(f"The picture {missing[0]} does not exist.")
    return list(map(str, paths))
