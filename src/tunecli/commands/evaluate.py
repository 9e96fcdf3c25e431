import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunecli.callbacks import import_dotted
from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.errors import TunecliError, UserError
from tunecli.inference.options import EvalOptions, InferenceOptions, OwnMetric, Schema
from tunecli.runs.targets import find_target
from tunecli.tables import check_table, write_table


class NotBetter(TunecliError):
    """Raised when `require_better` is missed. `result` is the whole evaluation."""

    exit_status = 3

    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(f"--require-better: by {result['decided_by']}, the verdict is '{result['verdict']}'.")
        self.result = result


def evaluate(
    run: PathLike,
    *,
    data: PathLike | None = None,
    limit: int | None = None,
    general: PathLike | None = None,
    generate: bool = False,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: str | Iterable[str] = (),
    json_schema: Schema = None,
    system: str | None = None,
    only_labels: bool = False,
    metrics: Iterable[str | OwnMetric] = (),
    decide_by: str | None = None,
    require_better: bool = False,
    output: PathLike | None = None,
    overwrite: bool = False,
    allow_changed_base: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Compare the base and the tuned model on the run's held-out set, or on `data`."""
    answers = InferenceOptions(max_new_tokens, temperature, system, only_labels)
    answers = answers.with_controls(top_k, top_p, seed, stop, json_schema)
    data, general = (None if path is None else os.path.expanduser(path) for path in (data, general))  # noqa: PTH111
    options = EvalOptions(data, limit, general, generate, answers, _own_metrics(metrics), decide_by)
    given = {"max-new-tokens": max_new_tokens, "temperature": temperature, "only-labels": only_labels}
    given |= {"seed": seed is not None, "stop": bool(answers.stop), "json-schema": json_schema is not None}
    for name, value in (given | {"metric": bool(options.metrics)}).items():
        if value and not (generate or find_target(run, allow_changed_base).is_rewarded):
            raise UserError(f"--{name} is for generated answers. Add --generate.")
    table = None if output is None else Path(output).expanduser()
    target = find_target(run, allow_changed_base)
    target.check_base()
    if table:
        target.check_output(table, data, general)
        check_table(table, overwrite)
    if require_better and target.folder is None:
        raise UserError(f"--require-better compares a run with its base, and {target.name} is a plain model.")
    with reporting(quiet) as events:
        from tunecli.evaluation.comparison import run_evaluation

        comparison = run_evaluation(target, options, events)
        if table:
            write_table(table, comparison.rows)
            first = comparison.rows[0]
            scores = "losses" if "tuned_loss" in first else "rewards"
            events.say(f"Wrote each row's {'answers and ' if 'tuned' in first else ''}{scores} to {table}.")
    if require_better and comparison.result["verdict"] != "better":
        raise NotBetter(comparison.result)
    return comparison.result


def _own_metrics(metrics: Iterable[str | OwnMetric]) -> dict[str, OwnMetric]:
    functions: dict[str, OwnMetric] = {}
    for metric in [metrics] if isinstance(metrics, str) else metrics:
        function: Any = import_dotted(metric, "--metric") if isinstance(metric, str) else metric
        name = metric.replace(":", ".").rpartition(".")[2] if isinstance(metric, str) else ""
        name = name or getattr(function, "__name__", type(function).__name__)
        try:
            inspect.signature(function).bind("answer", "expected")
        except (TypeError, ValueError):
            raise UserError(f"--metric: {name} must be a function of two texts: answer and expected.") from None
        if name in functions:
            raise UserError(f"--metric: two metrics have the name '{name}'. Rename one.")
        functions[name] = function
    return functions
