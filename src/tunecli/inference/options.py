"""The options of `eval`, `predict` and `chat`, which are checked before torch is imported."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tunecli.errors import UserError

OwnMetric = Callable[[Any, Any], float]  # of the answer and the expected one, or of lists of them
Schema = Mapping[str, Any] | str | os.PathLike[str] | None  # itself, its JSON, or a file of that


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
    top_k: int | None = None  # None is the model's own, and 0 is no limit
    top_p: float | None = None
    seed: int | None = None  # None is the run's, or in a chat a new one each time
    samples: int = 1  # answers to each prompt
    stop: Sequence[str] = ()
    json_schema: Mapping[str, Any] | None = None
    counts_tokens: bool = False  # adds each input's `tokens` to its label or vector

    @property
    def needs_generation(self) -> bool:
        given = self.system, self.seed, self.json_schema
        return any((self.max_new_tokens, self.temperature, self.only_labels, self.stop)) or given != (None,) * 3

    def __post_init__(self) -> None:
        if self.top_labels is not None and self.top_labels < 1:
            raise UserError(f"--top-labels can't be {self.top_labels}; expected at least 1.")
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise UserError(f"--max-new-tokens can't be {self.max_new_tokens}; expected at least 1.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"--temperature can't be {self.temperature}; expected 0 or more.")
        if self.only_labels and self.max_new_tokens:
            raise UserError("--max-new-tokens has no effect with --only-labels, which gives whole labels. Drop one.")
        for name, value, least in (("top-k", self.top_k, 0), ("seed", self.seed, 0), ("samples", self.samples, 1)):
            if value is not None and value < least:
                raise UserError(f"--{name} can't be {value}; expected at least {least}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"--top-p can't be {self.top_p}; expected more than 0, and at most 1.")
        if "" in self.stop:
            raise UserError("--stop can't be empty.")
        if self.only_labels and (self.stop or self.json_schema is not None):
            raise UserError("--only-labels gives whole labels, so it takes neither --stop nor --json-schema.")

    def with_controls(
        self,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        stop: str | Iterable[str],
        json_schema: Schema,
        samples: int = 1,
    ) -> Self:
        """Adds the options for generated answers, as a command takes them."""
        stops, schema = (stop,) if isinstance(stop, str) else tuple(stop), _read_schema(json_schema)
        options = replace(self, top_k=top_k, top_p=top_p, seed=seed, samples=samples, stop=stops, json_schema=schema)
        for name, is_given in {"top-k": top_k is not None, "top-p": top_p, "samples": samples > 1}.items():
            if is_given and not self.temperature:
                raise UserError(f"--{name} is for tokens that are drawn at random. Add --temperature, such as 0.7.")
        return options


def _read_schema(given: Schema) -> Mapping[str, Any] | None:
    if given is None or isinstance(given, Mapping):
        return given
    try:
        is_inline = isinstance(given, str) and given.lstrip().startswith("{")
        schema = json.loads(str(given) if is_inline else Path(given).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"--json-schema: {str(given)[:200]} is neither JSON nor a file of it ({error}).") from None
    if not isinstance(schema, dict):
        raise UserError(f'--json-schema: {given} must hold an object, such as {{"type": "object"}}.')
    return schema


@dataclass(frozen=True)
class EvalOptions:
    data: str | None = None
    limit: int | None = None
    general: str | None = None
    generate: bool = False
    answers: InferenceOptions = field(default_factory=InferenceOptions)
    metrics: Mapping[str, OwnMetric | None] = field(default_factory=dict)  # None for a built-in one
    decide_by: str | None = None
    samples: int | None = None  # answers to each prompt, for pass@k
    columns: Mapping[str, str] = field(default_factory=dict)  # of `data`
    judge: str | None = None  # a model, or an endpoint's URL
    judge_model: str | None = None  # at that endpoint
    needs_answers: bool = False  # for a metric, so a model that generates them does so unasked

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise UserError(f"limit can't be {self.limit}; expected at least 1.")
        most = max(map(pass_at, self.metrics), default=0)
        if self.samples is not None and not 0 < most <= self.samples:
            raise UserError("--samples is for --metric pass@K, and must be at least K.")
        if self.columns and not self.data:
            raise UserError("--column names a column of --data. Give that too, or leave it out.")
        if self.judge_model and not is_url(self.judge or ""):
            raise UserError("--judge-model names a model at an endpoint. Give the endpoint's URL to --judge.")

    @property
    def draws(self) -> int:
        return self.samples or max(map(pass_at, self.metrics), default=0)


def pass_at(metric: str) -> int:
    """Returns the K of `pass@K`, and 0 for any other metric."""
    return int(found[1]) if (found := re.fullmatch(r"pass@(\d{1,4})", metric)) else 0


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def picture_paths(images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[str]:
    paths = [Path(image).expanduser() for image in ([images] if isinstance(images, str | os.PathLike) else images)]
    if missing := [path for path in paths if not os.path.isfile(path)]:  # noqa: PTH113 (a name may be too long)
        raise UserError(f"The picture {missing[0]} does not exist.")
    return list(map(str, paths))
