import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunecli.callbacks import import_dotted
from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.data.dataset.early_faults import check_readable
from tunecli.errors import TunecliError, UserError, suggest
from tunecli.inference.options import EvalOptions, InferenceOptions, OwnMetric, Schema, pass_at
from tunecli.methods import Task
from tunecli.runs.rows import legacy_data_settings
from tunecli.runs.targets import Target, find_target
from tunecli.tables import check_table, write_table

_OTHER_NAMES = {
    "rouge": ("rougeL", "rouge1", "rouge2"),
    **{
        name: (f"rouge{name[-1].upper()}",)
        for name in ("rougel", "rouge_l", "rouge-l", "rouge_1", "rouge-1", "rouge_2", "rouge-2")
    },
    **dict.fromkeys(("mcc", "matthews"), ("matthews_correlation",)),
}
_OF_ANSWERS = ["bleu", "chrf", "rouge1", "rouge2", "rougeL", "matthews_correlation", "exact_match", "token_f1"]
_OF_ANSWERS += ["final_number_match", "valid_json", "tool_call_match", "macro_f1", "invalid_labels", "stopped"]


class NotBetter(TunecliError):
    """Raised when `require_better` is missed. `result` is the whole evaluation."""

    exit_status = 3

    def __init__(self, result: dict[str, Any], missed: dict[str, Any]) -> None:
        super().__init__(f"--require-better: by {missed['decided_by']}, the verdict is '{missed['finding']}'.")
        self.result = result


def evaluate(
    run: PathLike | Iterable[PathLike],
    *,
    require_better: bool = False,
    output: PathLike | None = None,
    overwrite: bool = False,
    allow_changed_base: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Compare a run with its base, or several with each other too. The `options` are those of `eval_options`."""
    targets = [find_target(each, allow_changed_base) for each in listed(run)]
    settings, table = eval_options(targets, **options), None if output is None else Path(output).expanduser()
    for target in targets:
        target.check_base()
        if table:
            target.check_output(table, settings.data, settings.general)
            check_table(table, overwrite)
        if require_better and target.folder is None:
            raise UserError(f"--require-better compares a run with its base, and {target.name} is a plain model.")
    with reporting(quiet) as events:
        from tunecli.evaluation.comparison import run_evaluation

        comparison = run_evaluation(targets, settings, events)
        runs: dict[str, Any] = comparison.runs
        if table:
            rows = [({"run": name} if len(runs) > 1 else {}) | row for name, each in runs.items() for row in each.rows]
            write_table(table, rows)
            scores = "losses" if "tuned_loss" in rows[0] else "rewards"
            events.say(f"Wrote each row's {'answers and ' if 'tuned' in rows[0] else ''}{scores} to {table}.")
    results = [each.result for each in runs.values()]
    named = [{"run": name} | each.result for name, each in runs.items()]
    result = comparison.ranking | {"runs": named} if comparison.ranking else results[0]
    for each in results if require_better else ():
        if each["verdict"] != "better":
            raise NotBetter(result, each)
    return result


def listed(runs: PathLike | Iterable[PathLike]) -> list[PathLike]:
    if not (names := [runs] if isinstance(runs, str | os.PathLike) else list(runs)):
        raise UserError("Name at least one run.")
    return names


def eval_options(
    targets: Sequence[Target],
    *,
    data: PathLike | None = None,
    columns: Mapping[str, str] | Iterable[str] = (),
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
    samples: int | None = None,
    judge: PathLike | None = None,
    judge_model: str | None = None,
    decide_by: str | None = None,
) -> EvalOptions:
    """Checks the options that `eval` and `report` share."""
    paths = [Path(target.name).resolve() for target in targets]
    if repeated := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"{repeated[0]} is named twice.")
    answers = InferenceOptions(max_new_tokens, temperature, system, only_labels)
    answers, asked = answers.with_controls(top_k, top_p, seed, stop, json_schema), _find_metrics(metrics)
    data, general, judge = (None if path is None else os.path.expanduser(path) for path in (data, general, judge))  # noqa: PTH111
    methods = [target.method for target in targets]
    needs_answers = any(function is None and (name in _OF_ANSWERS or pass_at(name)) for name, function in asked.items())
    generate = generate or bool(judge)
    given = {"max-new-tokens": max_new_tokens, "temperature": temperature, "only-labels": only_labels}
    given |= {"seed": seed is not None, "stop": bool(answers.stop), "json-schema": json_schema is not None}
    for name, value in given.items():
        if value and not (generate or needs_answers or any(method and method.reward_settings for method in methods)):
            raise UserError(f"--{name} is for generated answers. Add --generate.")
    named = _columns(columns)
    check_readable(data, legacy_data_settings(targets[0].config.data, targets[0].record), named)
    return EvalOptions(
        data, limit, general, generate, answers, asked, decide_by, samples, named, judge, judge_model, needs_answers
    )


def check_metric(name: str, known: Sequence[str], task: Task, generates: bool) -> None:
    """Refuses a name that is no metric of any run's, for a sweep that has yet to train one."""
    names = [
        *known,
        *(_OF_ANSWERS if generates else ["pearson", "spearman"] if task.regression else ["matthews_correlation"]),
    ]
    for found, function in _find_metrics(name).items():
        if not (function or found in names or (generates and pass_at(found))):
            raise UserError(f"--metric: there is no metric '{name}'. {suggest(name, names)}")


def _columns(given: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    pairs = list(given.items()) if isinstance(given, Mapping) else [each.partition("=")[::2] for each in given]
    if not all(map(all, pairs)):
        raise UserError("--column takes ROLE=NAME, such as --column prompt=text --column completion=category.")
    return dict(pairs)


def _find_metrics(metrics: Iterable[str | OwnMetric]) -> dict[str, OwnMetric | None]:
    found: dict[str, OwnMetric | None] = {}
    for metric in [metrics] if isinstance(metrics, str) else metrics:
        if isinstance(metric, str) and not {":", "."} & set(metric):
            found |= dict.fromkeys(_OTHER_NAMES.get(metric.lower(), [metric if "/" in metric else metric.lower()]))
            continue
        function: Any = import_dotted(metric, "--metric") if isinstance(metric, str) else metric
        name = metric.replace(":", ".").rpartition(".")[2] if isinstance(metric, str) else ""
        name = name or getattr(function, "__name__", type(function).__name__)
        try:
            inspect.signature(function).bind("answer", "expected")
        except (TypeError, ValueError):
            raise UserError(f"--metric: {name} must be a function of two texts: answer and expected.") from None
        if name in found:
            raise UserError(f"--metric: two metrics have the name '{name}'. Rename one.")
        found[name] = function
    return found
