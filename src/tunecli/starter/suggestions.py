"""Finds settings that suit the data and this machine, by preparing the data as `train` would."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from tunecli.config import Config, load_config
from tunecli.config.schema import AdapterSettings, DataSettings
from tunecli.data.dataset.splits import Splits, load_splits
from tunecli.data.dataset.statistics import lengths
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.formats import read_first_rows
from tunecli.data.formats.file import ReadOptions
from tunecli.data.formats.sources import resolve_files
from tunecli.data.layouts.layout import FileLayout
from tunecli.data.layouts.names import some_columns, spell_columns
from tunecli.data.layouts.recognition import guess_columns, possible_labels, recognise
from tunecli.data.row_kind import RowKind
from tunecli.data.rows import Row, RowsRefused, UnclearColumns
from tunecli.errors import UserError
from tunecli.evaluation.text_metrics import ends_in_number, is_json
from tunecli.events import Events
from tunecli.methods import create_method
from tunecli.models.adapters import add_adapter
from tunecli.models.devices import DTYPES, fastest_precision, find_device, free_memory
from tunecli.models.weights import build_skeleton
from tunecli.starter.writing import Setting, Starter, path_for_config, row_kind_of
from tunecli.tasks.base import TaskModel
from tunecli.tasks.detection import method_for_data, method_for_model
from tunecli.tasks.loading import open_model
from tunecli.tasks.registry import find_row_kind
from tunecli.terminal import gibibytes, plural
from tunecli.training.int8 import int8_target
from tunecli.training.memory import Footprint

_USUAL_LENGTH: int = DataSettings.model_fields["max_length"].default
_LONGEST, _SHORTEST = 8192, 256  # the range in which data.max_length is chosen
_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_VISION_MODEL_TILE = 512  # pixels; at its own size, it cuts even a small picture into 17 tiles
_ROWS_READ, _LABEL_TOKENS, _WORKING_TOKENS = 500, 16, 255  # a number needs room to be worked out
_LONG_RUN = 1e12  # tokens times weights: about half a minute an epoch on a laptop
_MAX_SKIPPED = 0.25  # more bad rows than this are a wrong setting, not stray faults


def suggest_settings(data: str, model: str | None, method: str | None, output: Path, events: Events) -> Starter:
    options = ReadOptions(load_config({"model": "any", "data": {"train": data}}).data.encoding)
    method = method or method_for_data(data, options) or method_for_model(model) or "sft"
    kind = row_kind_of(method)
    remarks: list[str] = []
    sources = resolve_files([data], pictures=kind.has_pictures)
    samples = [read_first_rows(source, options, remarks.append) for source in sources]
    starter = Starter(model or kind.task.spec.default_model, method)
    if "on_policy" in starter.options and all(_are_bare_prompts(rows, kind) for rows in samples):
        starter.options["on_policy"] = Setting(1, "the rows have no answers, so the student writes them all")
        kind = find_row_kind("prompts")
    found = [_detect_layout(rows, kind) for rows in samples]
    layouts = [layout for layout, _ in found]
    if not model and any(layout.has_pictures for layout in layouts):
        starter.model, starter.max_image_size = _VISION_MODEL, _VISION_MODEL_TILE
        events.say(f"The rows have pictures, so the model is {starter.model}.")
    starter.data["train"] = Setting(path_for_config(output, data))
    columns = _choose_columns(starter, layouts, any(is_guess for _, is_guess in found), events)
    chosen = {"name": starter.model, "max_image_size": starter.max_image_size}
    named = {"name": method} | {key: setting.value for key, setting in starter.options.items()}
    config = load_config({"model": chosen, "method": named, "data": {"train": data, "columns": columns}})
    try:
        base = open_model(config.model, task=create_method(config).task)
    except UserError as error:
        for remark in remarks:
            events.warn(remark)
        events.warn(f"{error} The config is written without looking at lengths or memory.")
        return starter
    kind = find_row_kind(base.resolve_method(create_method(config), config.data).row_kind)
    splits, data_settings = _read_data(config, base, kind, events)
    base.check_examples(splits.train, events)
    base = replace(base, uses_pictures=bool(splits.train.store.pictures))
    _describe_data(starter, data_settings, splits, events)
    rows = plural(len(splits.train), "row")
    starter.epochs = Setting(
        base.suggest_epochs(splits.train), f"passes over {rows}; a small set needs more than a large one"
    )
    if "rewards" in starter.options:
        _choose_rewards(starter, splits.train, base, events)
    _fit_machine(starter, config, base, splits, events)
    return starter


def _are_bare_prompts(rows: list[Row], answers: RowKind) -> bool:
    has_answers = FileLayout(rows, {}, answers).name or "completion" in guess_columns(rows, answers)
    return not has_answers and bool(FileLayout(rows, {}, find_row_kind("prompts")).name)


def _detect_layout(rows: list[Row], kind: RowKind) -> tuple[FileLayout, bool]:
    """Returns the rows' layout, and whether its columns are a guess."""
    answers = find_row_kind("answers")
    if kind.keeps_columns and possible_labels(FileLayout(rows, {}, answers)):  # rewards can compare with those
        return recognise(rows, guess_columns(rows, answers), kind), True
    try:
        return recognise(rows, {}, kind), False
    except UnclearColumns as error:
        # Any two columns could be taken for a pair, so that guess counts only where `train` would offer it too.
        if not (columns := error.guess if kind.has_sides else guess_columns(rows, kind)):
            raise
    return recognise(rows, columns, kind), True


def _choose_columns(starter: Starter, layouts: Sequence[FileLayout], is_guess: bool, events: Events) -> dict[str, str]:
    columns = dict(layouts[0].columns)
    if any(layout.columns != columns for layout in layouts):
        return {}  # data.columns holds for every file, so each is left to be recognised by itself
    if "images" in columns and columns["images"] == columns.get("prompt"):  # a column is given only one role
        del columns["images"]
    unused = list(dict.fromkeys(column for layout in layouts for column in layout.unused))
    comment = "a guess; check it" if is_guess else "role: column"
    starter.data["columns"] = Setting(columns, comment + (f". Not used: {some_columns(unused)}" if unused else ""))
    if is_guess:
        starter.data["columns_guessed"] = Setting(
            True, "once the columns are right, delete this line to end the warning"
        )
        events.warn(
            f"The columns' roles are a guess: {spell_columns(columns)}. If it is wrong, change data.columns; if the "
            "first line is a row and not a header, set `data.header: false`. Then delete `columns_guessed: true`."
        )
    if unused:
        events.warn(f"These columns are not used: {some_columns(unused)}.")
    return columns


def _read_data(config: Config, base: TaskModel, kind: RowKind, events: Events) -> tuple[Splits, DataSettings]:
    """Reads all the data, at the usual length first, since `train` then finds the tokens in the cache."""
    has_room = not kind.has_pictures and (base.max_length or _LONGEST) > _USUAL_LENGTH
    try:
        splits, data = _read(config, base, kind, events)
        if not has_room or not splits.train.store.report.overlong:
            return splits, data
    except RowsRefused as error:
        if not has_room or not error.overlong:
            raise
    return _read(config.with_values({"data.max_length": _LONGEST}), base, kind, events)


def _read(config: Config, base: TaskModel, kind: RowKind, events: Events) -> tuple[Splits, DataSettings]:
    """Loads the splits, and skips bad rows if there are only a few."""
    encoder, data = base.create_encoder(config, date.today()), base.resolve_data(config.data)
    try:
        return load_splits(data, encoder, kind, config.train.seed, events), data
    except RowsRefused as error:
        if not error.bad:
            raise
        data = data.model_copy(update={"bad_rows": "skip"})
        splits = load_splits(data, encoder, kind, config.train.seed, events)
        if len(splits.train.store.report.dropped) > _MAX_SKIPPED * splits.train.store.report.rows:
            raise
        return splits, data


def _describe_data(starter: Starter, data: DataSettings, splits: Splits, events: Events) -> None:
    store = splits.train.store
    report, summary = store.report, lengths(store.rows["length"])
    found = f"{plural(report.rows, 'row')}, read as {', '.join(dict.fromkeys(s['name'] for s in report.layouts))}"
    events.say(f"Found {found}.")
    starter.data["train"] = Setting(starter.data["train"].value, found)
    held_out = f"holds out {plural(len(splits.held_out), 'row')}" if splits.held_out else "holds out no rows here"
    starter.data["eval"] = Setting("auto", f"{held_out}; or a file, a fraction such as 0.1, or none")
    length = data.max_length
    if length > _USUAL_LENGTH and not report.overlong:
        length = min(length, 1 << (summary["max"] - 1).bit_length())
    if not splits.kind.has_pictures:
        comment = f"tokens; the median row has {summary['median']:,}, and the longest {summary['max']:,}"
        starter.data["max_length"] = Setting(length, comment)
    if report.long_texts:
        starter.data["overlong"] = Setting(
            "split", "longer texts become several examples; truncate keeps only the start"
        )
    if data.bad_rows == "skip":
        starter.data["bad_rows"] = Setting("skip", "some rows can't be read; once they are mended, remove this")
        events.warn("Some rows can't be read, so the config has `data.bad_rows: skip`.")
    if report.dropped:
        events.warn(
            f"{len(report.dropped):,} of {plural(report.rows, 'row')} will be dropped. First: {report.dropped[0]}"
        )


def _choose_rewards(starter: Starter, examples: ExampleSet, base: TaskModel, events: Events) -> None:
    rows = (examples[index].row for index in range(min(len(examples), _ROWS_READ)))
    turns = [row.expected for row in rows if row and row.expected]
    if not turns:
        events.warn("The rows have no answers to compare with. Name your own reward in method.rewards.")
        return
    texts = [turn["content"] for turn in turns]
    longest = max(
        len(ids)
        for ids in base.tokenizer(
            [json.dumps(turn) if "tool_calls" in turn else turn["content"] for turn in turns]
        ).input_ids
    )
    if 2 * sum("tool_calls" in turn for turn in turns) > len(turns):
        rewards = ["tool_call_match"]
    elif all(map(is_json, texts)):
        rewards = ["valid_json", "exact_match"]
    elif 2 * sum(map(ends_in_number, texts)) > len(texts):
        rewards, longest = ["final_number_match"], max(longest, _WORKING_TOKENS)
    else:
        rewards = ["exact_match" if longest <= _LABEL_TOKENS else "token_f1"]
    starter.options["rewards"] = Setting(rewards, "against each row's own answer; or your own MODULE:FUNCTION")
    starter.options["max_new_tokens"] = Setting(
        1 << longest.bit_length() + (longest < _LABEL_TOKENS), "answers are cut off here"
    )


def _fit_machine(starter: Starter, config: Config, base: TaskModel, splits: Splits, events: Events) -> None:
    """Chooses LoRA if it fits, since it is faster and exact; else QLoRA, and then shorter rows."""
    device = find_device("auto")
    free, dtype = free_memory(device), DTYPES[fastest_precision(device)]
    skeleton = add_adapter(build_skeleton(base), config.adapter, base.peft_task_type)
    tokens = int(splits.train.column("tokens").sum())
    if (
        (target := int8_target(device))
        and target.multiplier != "amx"
        and tokens * skeleton.num_parameters() > _LONG_RUN
    ):
        starter.precision = Setting("auto", "exact; int8 is faster on this CPU, with a slightly rounded gradient")
        events.say("On this CPU, train.precision: int8 would train faster, with a slightly rounded gradient.")
    lora, qlora = (
        Footprint.of(skeleton, base, adapter, dtype, fast=True).tokens_that_fit(free, checkpointing=True)
        for adapter in (AdapterSettings(type="lora"), AdapterSettings(type="qlora"))
    )
    largest = int(splits.train.column("tokens").max())
    room = f"the {gibibytes(free)} free on this machine's {device.type}"
    if lora >= largest:
        starter.adapter = Setting("lora", f"fits in {room}; qlora needs less. Also dora, qdora and full")
        return
    starter.adapter = Setting("qlora", f"a 4-bit base, since lora would not fit in {room}")
    if qlora >= largest:
        return
    length = qlora // int(splits.train.column("sequences").max())
    if length >= _SHORTEST and not splits.kind.has_pictures:
        starter.data["max_length"] = Setting(length - length % _SHORTEST, f"tokens; longer rows don't fit in {room}")
        events.warn(f"The longest rows don't fit in {room}, so data.max_length cuts them.")
    else:
        events.warn(f"Not even qlora fits in {room}. Choose a smaller --model, or train on another machine.")
