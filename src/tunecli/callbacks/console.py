"""Shows a run's progress: a live bar on a terminal, and plain lines anywhere else."""

import math
import shlex
import textwrap
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rich import progress
from rich.table import Column

from tunecli import terminal
from tunecli.events import Callback, EpochEnd, Evaluation, Events, Notice, Progress, RunEnd, RunStart, StepEnd
from tunecli.imports import import_libraries
from tunecli.terminal import duration, gibibytes, plural, quiet_libraries

_SECONDS_BETWEEN_LINES = 10
_STEPS = "Step"


class ConsoleReporter(Callback):
    def __init__(self) -> None:
        self._console = terminal.console(stderr=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=None, table_column=Column(ratio=1, min_width=4)),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._tasks: dict[str, progress.TaskID] = {}
        self._silent_since: dict[str, float] = {}  # for each task, so that quick ones print nothing
        self._total_steps = 0
        self._is_full, self._metric = False, "loss"
        self._recent: deque[StepEnd] = deque(maxlen=20)
        self._epoch_values: list[float] = []
        self._epoch_seconds = 0.0
        self._early_warnings: set[str] = set()  # those about the data and settings, which the summary leaves out

    def close(self) -> None:
        for task in list(self._tasks):
            self._finish(task)

    def on_notice(self, event: Notice) -> None:
        if not self._total_steps:
            self._early_warnings.add(event.message)
        self._print(f"Warning: {event.message}" if event.warning else event.message, "yellow" if event.warning else "")

    def on_progress(self, event: Progress) -> None:
        if event.done == event.total:
            self._finish(event.task)
        else:
            self._show(event.task, event.done, event.total)

    def on_run_start(self, event: RunStart) -> None:
        self._total_steps, self._metric = event.total_steps, event.main_metric
        config, train = event.config, event.config["train"]
        self._is_full = config["adapter"]["type"] == "full"
        self._print(
            f"Training {event.trained_parameters:,} weights ({config['method']['name']}, {config['adapter']['type']}) "
            f"for {plural(event.total_steps, 'step')} on {train['device']} in {train['precision']}."
        )
        if event.step:
            self._print(f"Resuming after step {event.step:,}.")

    def on_step_end(self, event: StepEnd) -> None:
        self._recent.append(event)
        value = event.figures.get(self._metric, event.loss if self._metric == "loss" else math.nan)
        if not event.skipped and not math.isnan(value):
            self._epoch_values.append(value)
        self._epoch_seconds += event.seconds
        seconds = sum(step.seconds for step in self._recent)
        rate = sum(step.tokens for step in self._recent) / seconds
        left = seconds / len(self._recent) * (self._total_steps - event.step)
        detail = (
            f"{self._metric} {value:.3f}  lr {event.learning_rate:.1e}  {rate:,.0f} tok/s  {duration(left)} left  "
            f"{gibibytes(event.peak_memory_bytes)}"
        )
        is_edge = len(self._recent) == 1 or event.step == self._total_steps
        self._show(_STEPS, event.step, self._total_steps, detail, always=is_edge)
        if event.samples:
            self._show_samples(event)

    def _show_samples(self, event: StepEnd) -> None:
        self._print(
            f"Step {event.step:,}: " + ", ".join(f"{name} {value:.3g}" for name, value in event.figures.items())
        )
        best, worst = event.samples[0], event.samples[-1]
        lines = [
            ("prompt", best["prompt"]),
            *((f"{each['reward'] or 0:.3g}", each["answer"]) for each in (best, worst)),
        ]
        for label, text in dict.fromkeys(lines):
            self._print(f"{label:>8}  {textwrap.shorten(text[:400], 100, placeholder='...')}", "dim")

    def on_evaluation(self, event: Evaluation) -> None:
        metrics = ", ".join(f"{name} {value:.4g}" for name, value in event.metrics.items())
        self._print(f"Held-out {f'at step {event.step}' if event.step else 'before training'}: {metrics}")

    def on_epoch_end(self, event: EpochEnd) -> None:
        if values := self._epoch_values:
            self._print(
                f"Epoch {event.epoch}: mean {self._metric} {fmean(values):.4f} over {plural(len(values), 'step')}, "
                f"in {duration(self._epoch_seconds)}."
            )
        self._epoch_values, self._epoch_seconds = [], 0.0

    def on_run_end(self, event: RunEnd) -> None:
        self.close()
        if event.summary["status"] == "finished":
            self._print("")
            for warning in event.summary["warnings"]:
                if warning not in self._early_warnings:
                    self._print(f"Warning: {warning}", "yellow")
            for index, line in enumerate(_closing_lines(event.summary, self._is_full, self._metric)):
                self._print(line, "" if index else "bold green")

    def _print(self, text: str, style: str = "") -> None:
        self._console.print(terminal.printable(text), style=style)

    def _show(self, task: str, done: int, total: int | None, detail: str = "", *, always: bool = False) -> None:
        label = f"{task} {done:,}" + (f"/{total:,}" if total else "")
        if self._console.is_terminal:
            if task not in self._tasks:
                self._tasks[task] = self._bars.add_task(label, total=total, detail=detail)
                self._bars.start()
            self._bars.update(self._tasks[task], description=label, completed=done, detail=detail)
            return
        now = time.monotonic()
        if always or now - self._silent_since.setdefault(task, now) > _SECONDS_BETWEEN_LINES:
            self._print(f"{label}  {detail}".rstrip())
            self._silent_since[task] = now

    def _finish(self, task: str) -> None:
        self._silent_since.pop(task, None)
        if task in self._tasks:
            self._bars.remove_task(self._tasks.pop(task))
            if not self._tasks:
                self._bars.stop()


def _closing_lines(run: Mapping[str, Any], is_full: bool, metric: str) -> list[str]:
    early = f" of {run['total_steps']:,}, because {run['stop_reason']}" if run["stop_reason"] else ""
    lines = [
        f"Finished {plural(run['steps'], 'step')}{early}: {run['tokens']:,} tokens in "
        f"{duration(run['train_seconds'])}, peak memory {gibibytes(run['peak_memory_bytes'])}."
    ]
    if (saved := 1 - run["computed_tokens"] / max(run["tokens"], 1)) >= 0.01:
        savers = "Shared prefixes" if metric == "loss" else "Shared prompts, and answers without an advantage,"
        lines.append(f"{savers} saved {saved:.0%} of the tokens from being computed.")
    if run["skipped_steps"]:
        lines.append(f"Skipped {plural(run['skipped_steps'], 'step')} whose gradient was not finite.")
    if run["best_step"] is not None:
        lines.append(f"The result has the weights of step {run['best_step']:,}, the best on the held-out rows.")
    if run["eval_before"] and run["eval_after"]:
        before, after = run["eval_before"][metric], run["eval_after"][metric]
        change = f" ({after / before - 1:+.0%})" if before > 0 else ""
        lines.append(f"Held-out {metric}: {before:.4f} before, {after:.4f} after{change}.")
    else:
        lines.append("No rows were held out, so the result is unmeasured: set data.eval, or give `eval` a --data file.")
    output = shlex.quote(run["output"])
    lines.append(f"The {'model' if is_full else 'adapter'} is in {run['output']}. Next:")
    lines.append(f"  tunecli eval {output}" + ("" if run["eval_after"] else " --data FILE"))
    if not is_full:
        lines.append(f"  tunecli merge-adapter {output} --output {shlex.quote(run['output'].rstrip('/') + '-merged')}")
    return lines


@contextmanager
def reporting(quiet: bool, listeners: Sequence[object] = ()) -> Iterator[Events]:
    screen = ConsoleReporter()
    try:
        with quiet_libraries():
            import_libraries()
            yield Events(listeners if quiet else [screen, *listeners])
    finally:
        screen.close()
