import os
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.errors import UserError
from tunecli.inference.inputs import check_inputs, joined, read_inputs, text_inputs
from tunecli.inference.options import InferenceOptions, Schema, picture_paths
from tunecli.runs.rows import legacy_data_settings
from tunecli.runs.targets import find_target
from tunecli.tables import EXCEL_CELL_LIMIT, check_table, write_table
from tunecli.terminal import plural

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

    plain.__name__ = plain.__qualname__ = "predict"  # by which pickle finds it
    return plain


def predict_compactly(
    run: PathLike,
    texts: str | Iterable[str] = (),
    *,
    images: PathLike | Iterable[PathLike] = (),
    data: PathLike | None = None,
    column: str | None = None,
    base: bool = False,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: str | Iterable[str] = (),
    json_schema: Schema = None,
    samples: int = 1,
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
    options = InferenceOptions(max_new_tokens, temperature, system, only_labels, prompt_name, top_labels, not base)
    options = options.with_controls(top_k, top_p, seed, stop, json_schema, samples)
    texts = [texts] if isinstance(texts, str) else list(texts)
    source = None if data is None else os.path.expanduser(data)  # noqa: PTH111 (it may be a Hub id)
    pictures = picture_paths(images)
    if source and (texts or pictures):
        raise UserError(f"Give {'texts' if texts else '--image'} or --data, not both.")
    if not (source or texts or pictures):
        raise UserError("There is nothing to answer. Give texts, --data FILE, or lines on standard input.")
    if column and not source:
        raise UserError("--column names a column of --data. Give that too, or leave it out.")
    table = None if output is None else Path(output).expanduser()
    target = find_target(run, allow_changed_base, needs_run=base)
    if table:
        target.check_output(table, source)
        check_table(table, overwrite)
    check_inputs(source, column, target.config.data)
    with reporting(quiet) as events:
        from tunecli.inference.trained import TrainedModel

        trained = TrainedModel(target)
        trained.require(prompt_name=prompt_name, top_labels=top_labels, generation=options.needs_generation)
        model, kind, settings = trained.base, trained.base.input_kind, trained.config.data
        if kind.has_pictures:  # each picture is an input of its own
            texts, pictures = [*texts, *pictures], []
        trained.require(pictures=pictures)
        if source:
            inputs = read_inputs(source, column, legacy_data_settings(settings, target.record), kind, events)
        else:
            inputs = text_inputs(texts, pictures, events)
        inputs = [item for item in inputs for _ in range(samples)]
        found = model.predict(trained, inputs, options, events)
        blank = dict.fromkeys(found[min(found)])
        results = [found.get(index, blank) for index in range(len(inputs))]
        if samples > 1:
            results = [{"sample": index % samples + 1} | result for index, result in enumerate(results)]
        if table:
            rows = joined(inputs, results, [name for name in results[0] if name != "stopped"], events)
            if too_long := write_table(table, rows):
                has_labels = "top_labels" in model.features
                way = "--top-labels N keeps the likeliest labels only." if has_labels else "Write .jsonl instead."
                events.warn(
                    f"Cells in the column {min(too_long)} have over {EXCEL_CELL_LIMIT:,} characters, which is more "
                    f"than Excel can hold. {way}"
                )
            events.say(f"Wrote {plural(len(results), 'row')} to {table}.")
    return [item.shown | result for item, result in zip(inputs, results, strict=True)]


predict = _with_plain_values(predict_compactly)  # a dict of probabilities takes twenty times the memory
