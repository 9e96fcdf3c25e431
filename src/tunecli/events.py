"""Defines the events that a run sends to its callbacks. All reporting goes through them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar


@dataclass(frozen=True)
class Event:
    hook: ClassVar[str]


@dataclass(frozen=True)
class Notice(Event):
    """Tells the user something, such as dropped rows or a fast path that is off."""

    hook = "on_notice"
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Progress(Event):
    """Reports long work other than training steps. It is over when `done` reaches `total`."""

    hook = "on_progress"
    task: str
    done: int
    total: int | None


@dataclass(frozen=True)
class RunStart(Event):
    hook = "on_run_start"
    output: Path
    config: Mapping[str, Any]  # every setting, as in config.yaml
    step: int  # steps already done
    total_steps: int
    trained_parameters: int
    evaluations: Sequence["Evaluation"] = ()  # those before a resumed run stopped
    main_metric: str = "loss"  # or "reward"


@dataclass(frozen=True)
class EpochStart(Event):
    hook = "on_epoch_start"
    epoch: int


@dataclass(frozen=True)
class StepEnd(Event):
    hook = "on_step_end"
    step: int
    epoch: int
    loss: float
    learning_rate: float
    grad_norm: float
    figures: Mapping[str, float]  # the method's own
    tokens: int
    seconds: float
    peak_memory_bytes: int
    skipped: bool = False  # the gradient wasn't finite, so the weights are as they were
    samples: Sequence[Mapping[str, Any]] = ()  # at some steps: a `prompt`, each `answer` to it, and their `reward`


@dataclass(frozen=True)
class Evaluation(Event):
    hook = "on_evaluation"
    step: int
    metrics: Mapping[str, float]
    lower_is_better: Sequence[str] | None = field(default=None, compare=False)  # names; by default, their ends say


@dataclass(frozen=True)
class EpochEnd(Event):
    hook = "on_epoch_end"
    epoch: int
    step: int


@dataclass(frozen=True)
class Save(Event):
    """Sent when a checkpoint is saved, or the run's result; `path` is then the run folder."""

    hook = "on_save"
    step: int
    path: Path


@dataclass(frozen=True)
class RunEnd(Event):
    """Sent however the run ends; `summary` is the content of run.json."""

    hook = "on_run_end"
    summary: Mapping[str, Any]


@dataclass(frozen=True)
class Stop:
    """Returned by a hook to end the run after the current step. The run is saved and counts as finished."""

    reason: str = "a callback asked to stop"


class Callback:
    """Listens to a run. Override the hooks that you need; any of them may return `Stop`."""

    def on_notice(self, event: Notice) -> Stop | None:
        return None

    def on_progress(self, event: Progress) -> Stop | None:
        return None

    def on_run_start(self, event: RunStart) -> Stop | None:
        return None

    def on_epoch_start(self, event: EpochStart) -> Stop | None:
        return None

    def on_step_end(self, event: StepEnd) -> Stop | None:
        return None

    def on_evaluation(self, event: Evaluation) -> Stop | None:
        return None

    def on_epoch_end(self, event: EpochEnd) -> Stop | None:
        return None

    def on_save(self, event: Save) -> Stop | None:
        return None

    def on_run_end(self, event: RunEnd) -> Stop | None:
        return None


HOOKS = tuple(kind.hook for kind in Event.__subclasses__())


class Events:
    """Hands each event to the callbacks in turn, and remembers the first request to stop."""

    def __init__(self, callbacks: Iterable[object] = ()) -> None:
        self.callbacks = list(callbacks)
        self.stop: Stop | None = None
        self.warnings: list[str] = []

    def emit(self, event: Event) -> None:
        for callback in self.callbacks:
            hook = getattr(callback, event.hook, None)
            answer = hook(event) if hook else None
            if isinstance(answer, Stop) and self.stop is None:
                self.stop = answer

    def say(self, message: str) -> None:
        self.emit(Notice(message))

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.emit(Notice(message, warning=True))
