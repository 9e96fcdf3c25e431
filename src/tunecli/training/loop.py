"""The training loop. It knows no method, no fast path and no screen. Every process runs it in step with the others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from tunecli.config import Config
from tunecli.data.splits import Splits
from tunecli.data.steps import StepPlan
from tunecli.errors import Interrupted, TunecliError, suggest
from tunecli.evaluation.scoring import measure_set, output_figures, summarise
from tunecli.events import EpochEnd, EpochStart, Evaluation, Progress, StepEnd
from tunecli.models.references import References
from tunecli.runs import RunRecord
from tunecli.runs.checkpoints import SavedState
from tunecli.training.health import Health, check_evaluation
from tunecli.training.keeper import Keeper
from tunecli.training.loss_scale import LossScale
from tunecli.training.optimizers import rate_factor
from tunecli.training.state import TrainingState
from tunecli.training.step import Stepper


class Loop:
    def __init__(
        self, config: Config, stepper: Stepper, plan: StepPlan, splits: Splits, record: RunRecord, keeper: Keeper
    ) -> None:
        self.config, self.stepper, self.plan, self.record, self.keeper = config, stepper, plan, record, keeper
        self.objective, self.events, self.processes = stepper.objective, stepper.events, stepper.objective.processes
        self.held_out = splits.held_out
        self.references = {"train": References(len(splits.train)), "eval": References(len(splits.held_out or ()))}
        self.state = TrainingState(stepper, self.references)
        self.evaluations: dict[int, dict[str, float]] = {}
        self.health = Health()
        self._saved_step: int | None = None

    def restore(self, saved: SavedState, *, rows_changed: bool) -> None:
        """With `rows_changed`, the saved reference scores are of other tokens, so they are computed again."""
        if rows_changed and self.objective.method.needs_reference:  # now, while the weights are the starting ones
            for name, rows in (("train", self.plan.examples), ("eval", self.held_out)):
                if rows:
                    measure_set(self.objective, rows, self.references[name], self.events, "Reference scores")
                    self.references[name].seal(self.processes)
        self.keeper.load(saved.record.steps, self.state)
        self.plan.total_steps = saved.record.total_steps
        self.evaluations, self.health, self._saved_step = saved.evaluations, Health(**saved.health), saved.record.steps
        if self.stepper.loss_scale.is_dynamic and saved.loss_scale["is_dynamic"]:
            self.stepper.loss_scale = LossScale(**saved.loss_scale)
        for references in self.references.values():
            references.sealed = saved.record.steps > 0

    def run(self) -> None:
        try:
            self._train()
        except Interrupted:
            self._save()
            raise
        if self.config.early_stopping and self.evaluations:
            self._return_to_best()
        self.health.check_result(self.record)
        if not self._weights_are_finite():
            raise TunecliError("The run has diverged: its weights are not finite. Lower train.learning_rate.")

    def _train(self) -> None:
        plan, record = self.plan, self.record
        self._between_steps()
        if record.steps == 0:
            self._compute_references()
        while not self._is_over:
            epoch = plan.epoch_of(record.steps + 1)
            self.events.emit(EpochStart(epoch))
            while record.steps < epoch * plan.steps_per_epoch and not self._is_over:
                self._step(record.steps + 1, epoch)
                self._between_steps()
            self.events.emit(EpochEnd(epoch, record.steps))
            self._agree()

    @property
    def _is_over(self) -> bool:
        return self.record.steps == self.plan.total_steps or self.record.stop_reason is not None

    def _step(self, step: int, epoch: int) -> None:
        record, settings, seconds_before = self.record, self.config.train, self.record.train_seconds
        factor = rate_factor(step, self.plan.total_steps, settings)
        with self._timed():
            examples = self.plan.batch(step)
            result = self.stepper.run(step, examples, self.references["train"], factor)
        if step == 1:
            for references in self.references.values():
                references.seal(self.processes)
        tokens = sum(example.tokens for example in examples)
        record.steps = step
        record.skipped_steps += result.skipped
        record.examples += len(examples)
        record.tokens += tokens
        record.computed_tokens += result.computed_tokens
        record.peak_memory_bytes = max(record.peak_memory_bytes, result.peak_memory_bytes)
        self.events.emit(
            StepEnd(
                step=step,
                epoch=epoch,
                loss=result.figures["loss"],
                learning_rate=float(settings.learning_rate) * factor,
                grad_norm=result.grad_norm,
                figures={name: value for name, value in result.figures.items() if name != "loss"},
                tokens=tokens,
                seconds=record.train_seconds - seconds_before,
                peak_memory_bytes=record.peak_memory_bytes,
                skipped=result.skipped,
            )
        )
        self.health.observe(result, record, self.events)

    def _between_steps(self) -> None:
        step, every = self.record.steps, self.config.train.eval_every
        is_save_due = self._agree() and step > 0
        if step % self.plan.steps_per_epoch == 0 or (every and step % every == 0) or self._is_over:
            self._evaluate()
            self._agree()
        # The start is worth keeping only if the run may have to return to it; the end is saved as the result.
        is_best = self.keeper.best_step(self.evaluations) == step and (step > 0 or self.config.early_stopping)
        if (is_save_due or (is_best and not self._is_over)) and not self.health.faults_in_a_row:
            self._save()

    def _agree(self) -> bool:
        """Take the main process's word on stopping, and return its word on whether a checkpoint is due."""
        record = self.record
        stop, is_save_due = self.processes.gather_or_stop((self.events.stop, self.keeper.is_due(record.steps)))[0]
        if stop and not self._is_over:
            record.stop_reason = stop.reason
        return is_save_due

    def _evaluate(self) -> None:
        step = self.record.steps
        if self.held_out is None or step in self.evaluations:
            return
        measurements = measure_set(self.objective, self.held_out, self.references["eval"], self.events)
        metrics = summarise(self.objective.method, measurements)
        metrics |= output_figures(self.objective.scorer, self.held_out, measurements)
        check_evaluation(metrics, step)
        if (watched := self.keeper.metric) not in metrics:  # a plug-in's metrics may depend on its scores
            raise TunecliError(f"early-stopping: there is no '{watched}'. {suggest(watched, metrics)}")
        self.evaluations[step] = self.record.eval_after = metrics
        self.record.eval_before = self.evaluations[0]
        self._saved_step = None
        self.events.emit(Evaluation(step, metrics))

    def _compute_references(self) -> None:
        """Score the rows that the run will use, step by step as training will, so that both round alike.

        The first step needs no pass of its own: it runs on the starting weights, and so is its own reference.
        """
        if not self.objective.method.needs_reference:
            return
        steps, references = (
            range(2, min(self.plan.total_steps, self.plan.steps_per_epoch) + 1),
            self.references["train"],
        )
        for done, step in enumerate(steps, start=1):
            with self._timed():
                if not references.cover(examples := self.plan.batch(step)):
                    self.objective.evaluate(examples, references)
            self.events.emit(Progress("Reference scores", done, len(steps)))
            self._saved_step = None
            if self.processes.gather(self.keeper.is_due_by_clock())[0]:
                self._save()

    def _save(self) -> None:
        if self._saved_step == self.record.steps or not self._weights_are_finite():
            return
        for references in self.references.values():
            references.share(self.processes)
        self.record.warnings = self.events.warnings
        saved = SavedState(
            record=self.record,
            config=self.config.to_dict(),
            evaluations=self.evaluations,
            health=asdict(self.health),
            loss_scale=asdict(self.stepper.loss_scale),
        )
        self.keeper.save(saved, self.state)
        self._saved_step = self.record.steps

    def _weights_are_finite(self) -> bool:
        return all(self.processes.gather(self.state.is_finite()))

    def _return_to_best(self) -> None:
        record, best = self.record, self.keeper.best_step(self.evaluations)
        if best is not None and best != record.steps:
            if damage := self.keeper.damage(best):
                self.events.warn(f"The best checkpoint, of step {best}, is damaged ({damage}); the last weights stay.")
                return
            self.keeper.load(best, self.state, weights_only=True)
            record.eval_after = self.evaluations[best]
        record.best_step = best
        if best == 0:
            self.events.warn("No evaluation was better than the one before training, so the result is the start.")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.record.train_seconds += time.perf_counter() - start
