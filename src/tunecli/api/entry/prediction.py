"""`predict` and `chat`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunecli.api.entry import PathLike
from tunecli.api.options import AnswerOptions
from tunecli.api.reporting import reporting
from tunecli.api.targets import Target, find_target
from tunecli.errors import UserError
from tunecli.evaluation.tables import check_table, write_table

if TYPE_CHECKING:
    from tunecli.api.prediction import Chat


def predict(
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
    output: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> list[dict[str, Any]]:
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
    if table:
        check_table(table, overwrite, keep=[source])
    target = _find(run, base)
    with reporting(quiet) as events:
        from tunecli.api.inputs import joined, read_inputs, text_inputs
        from tunecli.api.prediction import run_prediction
        from tunecli.api.serving import TargetModels
        from tunecli.api.task_prediction import run_task_prediction

        models = TargetModels(target)
        if prompt_name and models.task.name != "embed":
            raise UserError(f"--prompt-name is for embedding models, and {target.name} is not one. Leave it out.")
        data_settings, task = target.config.data, models.task
        inputs = read_inputs(source, column, data_settings, task, events) if source else text_inputs(texts, events)
        if task.generates or options != AnswerOptions():
            results = run_prediction(models, inputs, options, not base, events)
        else:
            results = run_task_prediction(models, inputs, prompt_name, not base, events)
        if table:
            write_table(table, joined(inputs, results, [name for name in results[0] if name != "stopped"], events))
            events.say(f"Wrote {len(results):,} {'row' if len(results) == 1 else 'rows'} to {table}.")
    return [{"input": item.shown, **result} for item, result in zip(inputs, results, strict=True)]


@contextmanager
def chat(
    run: PathLike,
    *,
    base: bool = False,
    max_new_tokens: int | None = None,
    temperature: float,
    system: str | None = None,
) -> Iterator["Chat"]:
    options, target = AnswerOptions(max_new_tokens, temperature, system), _find(run, base)
    with reporting(quiet=False) as events:
        from tunecli.api.prediction import Chat

        yield Chat(target, options, not base, events)


def _find(run: PathLike, base: bool) -> Target:
    target = find_target(run)
    if base and target.folder is None:
        raise UserError(f"--base is for a run or an adapter, and {target.name} is a plain model. Leave it out.")
    return target
