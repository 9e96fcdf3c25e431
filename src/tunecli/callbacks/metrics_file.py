"""Writes metrics.jsonl."""

import math
from collections.abc import Mapping

from tunecli.events import Callback, Evaluation, StepEnd
from tunecli.runs import RunFolder


class MetricsFile(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def on_step_end(self, event: StepEnd) -> None:
        figures = {"loss": event.loss, "learning_rate": event.learning_rate, "grad_norm": event.grad_norm}
        line = {"step": event.step, "epoch": event.epoch, **_valid({**figures, **event.figures})}
        self._folder.append_metrics(line | {"skipped": True} if event.skipped else line)

    def on_evaluation(self, event: Evaluation) -> None:
        self._folder.append_metrics({"step": event.step, "eval": _valid(event.metrics)})


def _valid(figures: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
