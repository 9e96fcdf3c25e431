"""One trial of a sweep: a run that can be paused at an evaluation. All its state is in its folder."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from tunecli.callbacks import create_callbacks
from tunecli.config import ConfigSource, load_config
from tunecli.errors import Interrupted, first_line
from tunecli.evaluation.measure import metric_names
from tunecli.events import Evaluation, Events, Notice, Progress, StepEnd
from tunecli.methods import Method, create_method
from tunecli.runs.folder import RunFolder
from tunecli.runs.inheritance import inherit_adapter
from tunecli.search.space import typed
from tunecli.training.plan import plan_run

_PAUSED = 0  # in place of a signal's number
QUARTERS = 4


@dataclass(frozen=True)
class TrialPlan:
    total_steps: int
    eval_every: int | None
    learning_rate: float
    model: str
    method: Method
    generates: bool
    metrics: list[str]  # of its evaluations; none if it holds out no rows
    deciding_metric: str
    held_out_lines: bytes
    held_out_tokens: bytes  # how many each row trains, if its loss is by token


def plan_trial(source: ConfigSource, overrides: list[str], events: Events) -> TrialPlan:
    """Checks a trial as `train` would. Its tokens are then in the cache, for every trial that has the same."""
    config = load_config(source, overrides)
    method = create_method(config)
    create_callbacks(config)
    plan = plan_run(inherit_adapter(config), method, date.today(), events)
    train, rows, names, deciding = plan.config.train, plan.splits.held_out, [], method.main_metric
    if rows:
        names, watched = (
            metric_names(method, plan.base, rows),
            config.early_stopping and config.early_stopping.options.get("metric"),
        )
        deciding = str(
            watched or (deciding if method.reward_settings else plan.base.output_evaluator(rows).deciding_metric(names))
        )
    lines = rows.column("line").tobytes() if rows else b""
    tokens = rows.column("trained").tobytes() if rows and rows.store.kind.has_targets else b""
    return TrialPlan(
        plan.steps.total_steps,
        train.eval_every,
        float(train.learning_rate),
        config.model.name,
        method,
        "generation" in plan.base.features,
        names,
        deciding,
        lines,
        tokens,
    )


@dataclass
class Trial:
    settings: dict[str, str]
    folder: RunFolder
    common: list[str]  # the overrides of every trial
    plan: TrialPlan | None = None
    error: str | None = None
    evaluation: dict[str, Any] = field(default_factory=dict)  # the last that the sweep looked at
    steps: int = 0
    is_finished: bool = False
    score: float | None = None  # by a metric that training doesn't compute

    @property
    def name(self) -> str:
        return f"{self.folder.path.name} ({', '.join(f'{key}={value}' for key, value in self.settings.items())})"

    @property
    def overrides(self) -> list[str]:
        return [*self.common, *(f"{key}={value}" for key, value in self.settings.items()), f"output={self.folder.path}"]

    def advance(self, quarters: int, train: Callable[..., Any], events: Events) -> None:
        """Trains up to the first evaluation after this many quarters of its steps, unless that was done before."""
        assert self.plan
        total, quarter = self.plan.total_steps, max(1, self.plan.total_steps // QUARTERS)
        goal = total if quarters == QUARTERS else min(total, quarters * quarter)
        if self._read(goal):
            return
        every = [f"train.eval_every={quarter}"] if goal < total and (self.plan.eval_every or total) > quarter else []
        try:
            train(
                [_Watcher(self.name, goal, total, events)], overrides=[*self.overrides, *every], resume=True, quiet=True
            )
        except Interrupted as stop:
            if stop.signal != _PAUSED:
                raise Interrupted(stop.signal, f"Stopped in {self.name}.") from None
        except Exception as error:  # a trial may fail in any way, such as by running out of memory
            self.error = first_line(error)
        finally:
            events.emit(Progress(self.name, total, total))
        self._read(goal)

    def _read(self, goal: int) -> bool:
        if self.error or not self.folder.is_run:
            return False
        record, lines = self.folder.read_record(), self.folder.read_metrics()
        paused = next((line for line in lines if "eval" in line and line["step"] >= goal), None)
        if paused and paused["step"] < record.total_steps:
            self.evaluation, self.steps = paused["eval"], paused["step"]
        elif record.status == "finished":
            self.evaluation, self.steps, self.is_finished = record.eval_after or {}, record.steps, True
        else:
            return False
        return True

    def cost(self, metric: str, direction: int) -> tuple[float, float]:
        """Orders trials, the best first. The loss breaks ties, of which an accuracy has many."""
        value, loss = (self.evaluation.get(name) for name in (metric, "loss"))
        return math.inf if value is None else -direction * value, loss or 0.0

    def result(self, metric: str, pruned_by: str) -> dict[str, Any]:
        held_out = None if self.error else self.evaluation.get(pruned_by)
        return {
            "settings": {key: typed(value) for key, value in self.settings.items()},
            "output": str(self.folder.path),
            "status": "failed" if self.error else "finished" if self.is_finished else "pruned",
            "metric": held_out if metric == pruned_by else self.score,
            "held_out": held_out,
            "steps": self.steps,
            "error": self.error,
        }


@dataclass
class _Watcher:
    name: str
    goal: int
    total: int
    events: Events

    def on_step_end(self, event: StepEnd) -> None:
        self.events.emit(Progress(self.name, event.step, self.total))

    def on_notice(self, event: Notice) -> None:
        if event.warning:
            self.events.warn(event.message)

    def on_evaluation(self, event: Evaluation) -> None:
        if self.goal <= event.step < self.total:
            raise Interrupted(_PAUSED)  # which saves a checkpoint
