"""The training loop: it steps, evaluates and saves. It knows no method, no fast path and no screen."""

import time
from dataclasses import asdict

from tunecli.distributed.sharding import local_shard
from tunecli.errors import Interrupted, RewardError, TunecliError, suggest
from tunecli.evaluation.measure import measure_examples, measure_rewards, output_metrics, summarise
from tunecli.events import EpochEnd, EpochStart, Evaluation, Events, StepEnd
from tunecli.methods.base import LOWER, metric_direction
from tunecli.runs.checkpoint_files import SavedState
from tunecli.runs.record import RunRecord
from tunecli.scoring.measurements import Measurement
from tunecli.training.checkpoints import CheckpointManager
from tunecli.training.divergence import DivergenceMonitor, check_evaluation
from tunecli.training.optimizers import LossScale, lr_multiplier, trained_parameters
from tunecli.training.step import TrainState, train_step

_SAMPLED_STEPS = 20  # of a run, whose answers are shown


class Trainer:
    """Runs the training loop. Every process has one, in lockstep with the others."""

    def __init__(self, state: TrainState, record: RunRecord, checkpoints: CheckpointManager, events: Events) -> None:
        self.state, self.record, self.checkpoints, self.events = state, record, checkpoints, events
        self.config, self.steps, self.processes = state.plan.config, state.plan.steps, state.batcher.processes
        self.evaluations: dict[int, dict[str, float]] = {}
        self.monitor = DivergenceMonitor()
        self._saved_step: int | None = None

    def restore(self, saved: SavedState, *, rows_changed: bool) -> None:
        """Resumes from a checkpoint. With `rows_changed`, a frozen model's saved scores are computed again."""
        state = self.state
        for frozen, rows in zip(state.frozen.values(), state.plan.splits.sets if rows_changed else (), strict=False):
            starts, size = range(0, len(rows), self.config.train.batch_size), self.config.train.batch_size
            batches = ([rows[index] for index in range(len(rows))[start : start + size]] for start in starts)
            for progress in frozen.precompute(state.batcher, batches, len(starts)):
                self.events.emit(progress)
            frozen.stop_recording(self.processes)
        self.checkpoints.load(saved.record.steps)
        for frozen in state.frozen.values() if saved.record.steps else ():
            frozen.stop_recording(self.processes)
        self.steps.total_steps, self._saved_step = saved.record.total_steps, saved.record.steps
        self.evaluations, self.monitor = saved.evaluations, DivergenceMonitor(**saved.health)
        if state.loss_scale.is_dynamic and saved.loss_scale["is_dynamic"]:
            state.loss_scale = LossScale(**saved.loss_scale)

    def run(self) -> None:
        try:
            self._train()
        except Interrupted:
            self._save()
            raise
        except RewardError as error:
            self._save()
            raise RewardError(
                f"{error} Once it is mended, --resume goes on after step {self.record.steps:,}."
            ) from error
        if self.config.early_stopping and self.evaluations:
            self._return_to_best()
        self.monitor.check_result(self.record)
        if not self._weights_are_finite():
            raise TunecliError("The run has diverged: its weights are not finite. Lower train.learning_rate.")

    def evaluation_event(self, step: int) -> Evaluation:
        metrics = self.evaluations[step]
        lower_is_better = [name for name in metrics if metric_direction(self.state.method, name) == LOWER]
        return Evaluation(step, metrics, lower_is_better)

    def measure_held_out(self) -> list[Measurement]:
        state, held_out, size = self.state, self.state.plan.splits.held_out, self.config.train.batch_size
        assert held_out is not None
        context, frozen = state.context(self.record.steps, self.events, is_held_out=True), state.frozen["eval"]
        return measure_examples(state.method, state.batcher, held_out, frozen, size, self.events, context=context)

    def _train(self) -> None:
        steps, record = self.steps, self.record
        self._between_steps()
        if record.steps == 0:
            with self.state.batcher.scorer.in_int8():
                self._precompute()
        while not self._is_over:
            epoch = steps.epoch_of(record.steps + 1)
            self.events.emit(EpochStart(epoch))
            while record.steps < epoch * steps.steps_per_epoch and not self._is_over:
                self._step(record.steps + 1, epoch)
                self._between_steps()
            self.events.emit(EpochEnd(epoch, record.steps))
            self._synchronise()

    @property
    def _is_over(self) -> bool:
        return self.record.steps == self.steps.total_steps or self.record.stop_reason is not None

    def _step(self, step: int, epoch: int) -> None:
        record, settings, start = self.record, self.config.train, time.perf_counter()
        factor = lr_multiplier(step, self.steps.total_steps, settings)
        with self.state.batcher.scorer.in_int8():
            result = train_step(self.state, step, factor, self.events)
        seconds = time.perf_counter() - start

        record.steps = step
        record.train_seconds += seconds
        record.skipped_steps += result.skipped
        record.examples += result.examples
        record.tokens += result.tokens
        record.computed_tokens += result.computed_tokens
        record.peak_memory_bytes = max(record.peak_memory_bytes, result.peak_memory_bytes)
        self.events.emit(
            StepEnd(
                step=step,
                epoch=epoch,
                loss=result.metrics["loss"],
                learning_rate=float(settings.learning_rate) * factor,
                grad_norm=result.grad_norm,
                figures={name: value for name, value in result.metrics.items() if name != "loss"},
                tokens=result.tokens,
                seconds=seconds,
                peak_memory_bytes=record.peak_memory_bytes,
                skipped=result.skipped,
                samples=result.samples
                if step == 1 or step % max(1, self.steps.total_steps // _SAMPLED_STEPS) == 0
                else (),
            )
        )
        self.monitor.observe(result, record, self.events)
        self.monitor.pass_on(self.state.method.warnings(result.metrics), record, self.events)

    def _between_steps(self) -> None:
        step, every = self.record.steps, self.config.train.eval_every
        is_save_due = self._synchronise() and step > 0
        if step % self.steps.steps_per_epoch == 0 or (every and step % every == 0) or self._is_over:
            self._evaluate()
            self._synchronise()
        # The start is worth keeping only if the run may have to return to it; the end is saved as the result.
        is_best = self.checkpoints.best_step(self.evaluations) == step and (step > 0 or self.config.early_stopping)
        if (is_save_due or (is_best and not self._is_over)) and not self.monitor.faults_in_a_row:
            self._save()

    def _synchronise(self) -> bool:
        """Takes the main process's decision on stopping, and returns its decision on whether a checkpoint is due."""
        stop, is_due = self.processes.gather_or_stop((self.events.stop, self.checkpoints.is_due(self.record.steps)))[0]
        if stop and not self._is_over:
            self.record.stop_reason = stop.reason
        return is_due

    def _evaluate(self) -> None:
        state, step, held_out = self.state, self.record.steps, self.state.plan.splits.held_out
        if held_out is None or step in self.evaluations:
            return
        if (method := state.method).reward_settings:
            metrics = measure_rewards(method, held_out, state.context(step, self.events, is_held_out=True))
        else:
            measurements = self.measure_held_out()
            metrics = summarise(method, measurements) | output_metrics(state.plan.base, held_out, measurements)
        check_evaluation(metrics, step)
        if (watched := self.checkpoints.metric) not in metrics:  # a plug-in's metrics may depend on its scores
            raise TunecliError(f"early-stopping: there is no '{watched}'. {suggest(watched, metrics)}")
        self.evaluations[step] = self.record.eval_after = metrics
        self.record.eval_before = self.evaluations[0]
        self._saved_step = None
        self.events.emit(self.evaluation_event(step))

    def _precompute(self) -> None:
        """Precomputes a frozen model's scores, batched as in training so that the rounding matches.

        The first step is left out, since it runs on the starting weights anyway.
        """
        steps = range(2, min(self.steps.total_steps, self.steps.steps_per_epoch) + 1)
        batches, start = map(self.steps.batch, steps), time.perf_counter()
        for progress in self.state.frozen["train"].precompute(self.state.batcher, batches, len(steps)):
            self.record.train_seconds += time.perf_counter() - start
            self.events.emit(progress)
            self._saved_step = None
            if self.processes.gather(self.checkpoints.is_due_by_clock())[0]:
                self._save()
            start = time.perf_counter()

    def _save(self) -> None:
        if self._saved_step == self.record.steps or not self._weights_are_finite():
            return
        self.record.warnings = self.events.warnings
        saved = SavedState(
            record=self.record,
            config=self.config.to_dict(),
            evaluations=self.evaluations,
            health=asdict(self.monitor),
            loss_scale=asdict(self.state.loss_scale),
        )
        self.checkpoints.save(saved)
        self._saved_step = self.record.steps

    def _weights_are_finite(self) -> bool:
        weights = trained_parameters(self.state.batcher.scorer.model).values()
        return all(self.processes.gather(all(local_shard(each.detach()).isfinite().all() for each in weights)))

    def _return_to_best(self) -> None:
        record, best = self.record, self.checkpoints.best_step(self.evaluations)
        if best is not None and best != record.steps:
            if damage := self.processes.run_on_main(self.checkpoints.folder.checkpoints.at(best).damage):
                self.events.warn(f"The best checkpoint, of step {best}, is damaged ({damage}); the last weights stay.")
                return
            self.checkpoints.load(best, weights_only=True)
            record.eval_after = self.evaluations[best]
        record.best_step = best
        if best == 0:
            self.events.warn("No evaluation was better than the one before training, so the result is the start.")
