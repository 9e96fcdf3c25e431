"""Notices a run that is going wrong."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median_low

from tunecli.errors import TunecliError
from tunecli.events import Events
from tunecli.runs.record import RunRecord
from tunecli.training.step import StepResult

_MOST_IN_A_ROW, _STEPS_TO_WARN = 5, 3
_ADVICE = "Lower train.learning_rate; in fp16, also try train.precision: bf16 or fp32."


@dataclass
class DivergenceMonitor:
    """Watches the loss and the gradient. Its fields are saved with each checkpoint."""

    first_loss: float | None = None
    recent_losses: list[float] = field(default_factory=list)
    faults_in_a_row: int = 0
    zero_gradients_in_a_row: int = 0
    has_climbed: bool = False
    warnings_in_a_row: dict[str, int] = field(default_factory=dict)

    def observe(self, result: StepResult, record: RunRecord, events: Events) -> None:
        if not result.skipped:
            self.faults_in_a_row = 0
            self._watch_loss(result.metrics["loss"], record, events)
            if result.computed_tokens:
                self._watch_gradient(result.grad_norm, record, events)
        elif not result.scale_was_too_high:
            self.faults_in_a_row += 1
            events.warn("A gradient was not finite, so its step was skipped; run.json counts them in skipped_steps.")
            if self.faults_in_a_row == _MOST_IN_A_ROW:
                raise self._diverged(record)

    def pass_on(self, warnings: Iterable[str], record: RunRecord, events: Events) -> None:
        """Gives those of a step's warnings that have held for a few steps."""
        self.warnings_in_a_row = {warning: self.warnings_in_a_row.get(warning, 0) + 1 for warning in warnings}
        for warning, steps in self.warnings_in_a_row.items():
            if steps == min(_STEPS_TO_WARN, record.total_steps):
                events.warn(warning)

    def check_result(self, record: RunRecord) -> None:
        """Fails a run that ends diverged, since a short one can end before it has had enough faults in a row."""
        if self.faults_in_a_row > 1:
            raise self._diverged(record)
        if record.steps and record.skipped_steps == record.steps:
            raise TunecliError(f"No step had a finite gradient, so nothing was learnt. {_ADVICE}")

    def _diverged(self, record: RunRecord) -> TunecliError:
        return TunecliError(
            f"The run has diverged: the gradient was not finite in {self.faults_in_a_row} steps in a row, up to step "
            f"{record.steps}. {_ADVICE}"
        )

    def _watch_loss(self, loss: float, record: RunRecord, events: Events) -> None:
        if self.first_loss is None:  # one batch can be an easy one, so the held-out loss counts too
            self.first_loss = max(loss, (record.eval_before or {}).get("loss", loss))
        self.recent_losses = [*self.recent_losses[-2:], loss]
        start, level = self.first_loss, median_low(self.recent_losses)
        if level > start + max(abs(start), 2) and not self.has_climbed:
            self.has_climbed = True
            events.warn(
                f"The loss climbed from {start:.3g} to {level:.3g} by step {record.steps}. "
                "train.learning_rate is probably too high."
            )

    def _watch_gradient(self, norm: float, record: RunRecord, events: Events) -> None:
        self.zero_gradients_in_a_row = 0 if norm else self.zero_gradients_in_a_row + 1
        if self.zero_gradients_in_a_row == min(_MOST_IN_A_ROW, record.total_steps):
            events.warn(
                "The gradient stays zero, so nothing is being learnt. Check adapter.targets and the trained tokens "
                "(`tunecli check`), or lower train.learning_rate."
            )


def check_evaluation(metrics: dict[str, float], step: int) -> None:
    if not math.isfinite(metrics.get("loss", 0)):
        advice = _ADVICE if step else "Try another train.precision, and check that the base model works."
        raise TunecliError(f"The held-out loss is not finite at step {step}. {advice}")
