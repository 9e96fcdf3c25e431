"""`predict` and `chat`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

from tunecli.api.entry import PathLike
from tunecli.api.options import AnswerOptions
from tunecli.api.reporting import reporting
from tunecli.api.targets import Target, find_target
from tunecli.errors import UserError
from tunecli.evaluation.tables import EXCEL_CELL_LIMIT, check_table, write_table

if TYPE_CHECKING:
    from tunecli.api.prediction import Chat

Arguments = ParamSpec("Arguments")
Row = dict[str, Any]


def _with_plain_values(function: Callable[Arguments, list[Row]]) -> Callable[Arguments, list[Row]]:
    @wraps(function)
    def plain(*arguments: Arguments.args, **options: Arguments.kwargs) -> list[Row]:
        rows = function(*arguments, **options)
        return [
            {key: dict(each.items()) if isinstance(each, Mapping) else each for key, each in row.items()}
            for row in rows
        ]

    return plain


def predict_compactly(
    run: PathLike,
    texts: str | Iterable[str] = (),
    *,
    data: PathLike | None = None,
    column: str | None = None,
    base: bool = False,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    system: str | None = None,
    only_labels: bool = False,
    prompt_name: str | None = None,
    top_labels: int | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    allow_changed_base: bool = False,
    quiet: bool = False,
) -> list[Row]:
    """Answer, classify or embed each text, or each row of `data`. With `base`, as the model did before the run."""
    options = AnswerOptions(max_new_tokens, temperature, system, only_labels)
    texts = [texts] if isinstance(texts, str) else list(texts)
    source = None if data is None else os.path.expanduser(data)  # noqa: PTH111 (it may be a Hub id)
    if bool(texts) == bool(source):
        problem = "Give texts or --data, not both." if texts else "There is nothing to answer."
        raise UserError(problem + ("" if texts else " Give texts, --data FILE, or lines on standard input."))
    if column and not source:
        raise UserError("--column names a column of --data. Give that too, or leave it out.")
    table = None if output is None else Path(output).expanduser()
    if top_labels is not None and top_labels < 1:
        raise UserError(f"--top-labels can't be {top_labels}; expected at least 1.")
    target = _find(run, base, allow_changed_base)
    if table:
        target.check_output(table, source)
        check_table(table, overwrite)
    with reporting(quiet) as events:
        from tunecli.api.inputs import joined, read_inputs, text_inputs
        from tunecli.api.prediction import run_prediction
        from tunecli.api.serving import TargetModels
        from tunecli.api.task_prediction import run_task_prediction

        models = TargetModels(target)
        if prompt_name and models.task.name != "embed":
            raise UserError(f"--prompt-name is for embedding models, and {target.name} is not one. Leave it out.")
        if top_labels and not models.task.has_labels:
            raise UserError(f"--top-labels is for classifiers, and {target.name} is not one. Leave it out.")
        data_settings, task = target.config.data, models.task
        inputs = read_inputs(source, column, data_settings, task, events) if source else text_inputs(texts, events)
        if task.generates or options != AnswerOptions():
            results = run_prediction(models, inputs, options, not base, events)
        else:
            results = run_task_prediction(models, inputs, prompt_name, top_labels, not base, events)
        if table:
            rows = joined(inputs, results, [name for name in results[0] if name != "stopped"], events)
            if too_long := write_table(table, rows):
                way = "--top-labels N keeps the likeliest labels only." if task.has_labels else "Write .jsonl instead."
                events.warn(
                    f"Cells in the column {min(too_long)} have over {EXCEL_CELL_LIMIT:,} characters, which is more "
                    f"than Excel can hold. {way}"
                )
            events.say(f"Wrote {len(results):,} {'row' if len(results) == 1 else 'rows'} to {table}.")
    return [{"input": item.shown, **result} for item, result in zip(inputs, results, strict=True)]


predict = _with_plain_values(predict_compactly)  # a dict of probabilities takes twenty times the memory


@contextmanager
def chat(
    run: PathLike,
    *,
    base: bool = False,
    max_new_tokens: int | None = None,
    temperature: float,
    system: str | None = None,
    allow_changed_base: bool = False,
) -> Iterator["Chat"]:
    options, target = AnswerOptions(max_new_tokens, temperature, system), _find(run, base, allow_changed_base)
    with reporting(quiet=False) as events:
        from tunecli.api.prediction import Chat

        yield Chat(target, options, not base, events)


def _find(run: PathLike, base: bool, allow_changed_base: bool) -> Target:
    target = find_target(run, allow_changed_base)
    if base and target.folder is None:
        raise UserError(f"--base is for a run or an adapter, and {target.name} is a plain model. Leave it out.")
    return target
