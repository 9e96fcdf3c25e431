"""The training loop. It knows no method, no fast path and no screen."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tunecli.data.splits import Splits
from tunecli.data.steps import StepPlan
from tunecli.evaluation.scoring import measure_set, summarise
from tunecli.events import EpochEnd, EpochStart, Evaluation, Progress, StepEnd
from tunecli.models.devices import peak_memory
from tunecli.models.objective import References
from tunecli.runs import RunRecord
from tunecli.training.optimizers import rate_factor
from tunecli.training.step import Stepper


class Loop:
    def __init__(self, stepper: Stepper, plan: StepPlan, splits: Splits, record: RunRecord) -> None:
        self.stepper = stepper
        self.objective, self.settings, self.events = stepper.objective, stepper.settings, stepper.events
        self.plan = plan
        self.held_out = splits.held_out
        self.record = record
        self.references = {"train": References(len(splits.train)), "eval": References(len(splits.held_out or ()))}
        self._evaluated_at: int | None = None

    def run(self) -> None:
        plan, record, events = self.plan, self.record, self.events
        self._evaluate()
        self._compute_references()
        while record.steps < plan.total_steps and not events.stop:
            epoch = plan.epoch_of(record.steps + 1)
            events.emit(EpochStart(epoch))
            while record.steps < min(epoch * plan.steps_per_epoch, plan.total_steps) and not events.stop:
                self._step(record.steps + 1, epoch)
                if self.settings.eval_every and record.steps % self.settings.eval_every == 0:
                    self._evaluate()
            self._evaluate()
            events.emit(EpochEnd(epoch, record.steps))
        if events.stop and record.steps < plan.total_steps:
            record.stop_reason = events.stop.reason

    def _step(self, step: int, epoch: int) -> None:
        record, seconds_before = self.record, self.record.train_seconds
        rate = float(self.settings.learning_rate) * rate_factor(step, self.plan.total_steps, self.settings)
        with self._timed():
            examples = self.plan.batch(step)
            result = self.stepper.run(step, examples, self.references["train"], rate)
        for references in self.references.values():
            references.sealed = True
        tokens = sum(example.tokens for example in examples)
        record.steps = step
        record.examples += len(examples)
        record.tokens += tokens
        record.computed_tokens += result.computed_tokens
        record.peak_memory_bytes = max(record.peak_memory_bytes, peak_memory(self.objective.scorer.device))
        self.events.emit(
            StepEnd(
                step=step,
                epoch=epoch,
                loss=result.figures["loss"],
                learning_rate=rate,
                grad_norm=result.grad_norm,
                figures={name: value for name, value in result.figures.items() if name != "loss"},
                tokens=tokens,
                seconds=record.train_seconds - seconds_before,
                peak_memory_bytes=record.peak_memory_bytes,
            )
        )

    def _evaluate(self) -> None:
        step = self.record.steps
        if self.held_out is None or self._evaluated_at == step:
            return
        self._evaluated_at = step
        measurements = measure_set(self.objective, self.held_out, self.references["eval"], self.events)
        metrics = summarise(self.objective.method, measurements)
        if step == 0:
            self.record.eval_before = metrics
        self.record.eval_after = metrics
        self.events.emit(Evaluation(step, metrics))

    def _compute_references(self) -> None:
        """Score the rows that the run will use, step by step as training will, so that both round alike.

        The first step needs no pass of its own: it runs on the starting weights, and so is its own reference.
        """
        if not self.objective.method.needs_reference:
            return
        steps = range(2, min(self.plan.total_steps, self.plan.steps_per_epoch) + 1)
        with self._timed():
            for done, step in enumerate(steps, start=1):
                self.objective.evaluate(self.plan.batch(step), self.references["train"])
                self.events.emit(Progress("Reference scores", done, len(steps)))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.record.train_seconds += time.perf_counter() - start
