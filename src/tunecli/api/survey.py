"""`init DATA`: settings that suit the data and this machine, found by preparing the data as `train` would."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path

from tunecli.api.encoders import create_encoder
from tunecli.api.starter import Setting, Starter, default_model, spelled_for
from tunecli.config import Config, load_config
from tunecli.config.schema import AdapterSettings, DataSettings, ModelSettings
from tunecli.data.classes import training_labels
from tunecli.data.containers import first_rows, read_rows
from tunecli.data.containers.file import ReadOptions
from tunecli.data.containers.picture_folder import has_pictures, is_picture
from tunecli.data.findings import plural, some_columns
from tunecli.data.rows import Problem, Row, RowsRefused
from tunecli.data.shapes import Shape, UnclearColumns, guess_columns, recognise
from tunecli.data.shapes.cells import as_verdict, is_empty
from tunecli.data.shapes.wording import spell_columns
from tunecli.data.sources import expand
from tunecli.data.splits import Splits, load_splits
from tunecli.data.statistics import lengths
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.methods import Task, create_method, find_method
from tunecli.models.adapters import add_adapter
from tunecli.models.base import BaseModel, open_base
from tunecli.models.devices import DTYPES, fastest_precision, find_device, free_memory
from tunecli.models.loading import build_skeleton
from tunecli.models.tasks import is_encoder
from tunecli.terminal import gibibytes
from tunecli.training.memory import Footprint

_USUAL_LENGTH: int = DataSettings.model_fields["max_length"].default
_LONGEST, _SHORTEST = 8192, 256  # the range in which data.max_length is chosen
_MOST_SKIPPED = 0.25  # more bad rows than this are a wrong setting, not stray faults


def survey(
    data: str, model: str | None, method: str | None, output: Path, events: Events, encoding: str = "auto"
) -> Starter:
    options = ReadOptions(load_config({"model": "any", "data": {"train": data, "encoding": encoding}}).data.encoding)
    method = method or _evident_method(data, options) or _method_of(model)
    kind = find_method(method, "--method").rows if method else "answers"
    remarks: list[str] = []
    sources = expand([data], pictures=kind == "images")
    found = [_shape_of(_first_rows(source, options, remarks.append), kind) for source in sources]
    shapes = [shape for shape, _ in found]
    method = method or "sft"
    starter = Starter(model := model or default_model(method), method)
    starter.data["train"] = Setting(spelled_for(output, data))
    if encoding != "auto":
        starter.data["encoding"] = Setting(encoding)
    columns = _choose_columns(starter, shapes, any(is_guess for _, is_guess in found), events)
    section = {"train": data, "columns": columns, "encoding": encoding}
    config = load_config({"model": model, "method": starter.method, "data": section})
    try:
        base = open_base(config.model, task=create_method(config).task)
    except UserError as error:
        for remark in remarks:
            events.warn(remark)
        events.warn(f"{error} The config is written without looking at lengths or memory.")
        return starter
    splits = _read_whole(config, base, events)
    if base.task.has_labels:
        training_labels(splits.train, events)  # for its warnings
    _describe_data(starter, config, splits, events)
    _fit_machine(starter, config, base, splits, events)
    return starter


def _evident_method(data: str, options: ReadOptions) -> str | None:
    """For data that suits nothing but one of these methods."""
    if Path(data).is_dir() and sum(map(has_pictures, Path(data).iterdir())) > 1:
        return "classify-image"
    sources = expand([data])
    rows = _first_rows(sources[0], options)
    if _are_pairs(rows) and all(_are_pairs(_first_rows(source, options)) for source in sources[1:]):
        return "dpo"
    answers = Shape(rows, {}, "answers")
    if any(answers.is_bad_answer(row.values, reading) for row, reading in answers.first_rows):
        return "kto"
    if answers.name:
        return None
    return "embed" if Shape(rows, {}, "anchors").name else "classify-image" if _names_pictures(rows) else None


def _are_pairs(rows: list[Row]) -> bool:
    """A column `rejected` of true and false is a moderator's flag."""
    if "chosen" in Shape(rows, {}, "answers").columns:
        return True
    column = Shape(rows, {}, "pairs").columns.get("rejected")
    answers = [
        row for row in rows if column and not is_empty(cell := row.values.get(column)) and as_verdict(cell) is None
    ]
    return 2 * len(answers) > len(rows)


def _method_of(model: str | None) -> str | None:
    """An encoder can't answer, so its rows' answers are taken for labels."""
    with suppress(UserError):
        if model and is_encoder(open_base(ModelSettings(name=model), task=Task("classify")).config):
            return "classify"
    return None


def _names_pictures(rows: list[Row]) -> bool:
    column = Shape(rows, {}, "images").columns.get("image")
    return column is not None and is_picture(Path(str(rows[0].values.get(column))))


def _first_rows(source: str, options: ReadOptions, warn: Callable[[str], None] = lambda message: None) -> list[Row]:
    items = first_rows(read_rows(source, options, warn))
    if not (rows := [item for item in items if isinstance(item, Row)]):
        problems = [str(item) for item in items[:3] if isinstance(item, Problem)]
        raise UserError("\n".join([f"{source} has no rows{' that can be read' if problems else ''}.", *problems]))
    return rows


def _shape_of(rows: list[Row], kind: str) -> tuple[Shape, bool]:
    """And whether its columns are a guess."""
    try:
        return recognise(rows, {}, kind), False
    except UnclearColumns as error:
        # Any two columns could be taken for a pair, so that guess counts only where `train` would offer it too.
        if not (columns := error.guess if kind == "pairs" else guess_columns(rows, kind)):
            raise
    return recognise(rows, columns, kind), True


def _choose_columns(starter: Starter, shapes: Sequence[Shape], is_guess: bool, events: Events) -> dict[str, str]:
    columns = dict(shapes[0].columns)
    if any(shape.columns != columns for shape in shapes):
        return {}  # data.columns holds for every file, so each is left to be recognised by itself
    unused = list(dict.fromkeys(column for shape in shapes for column in shape.unused))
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


def _read_whole(config: Config, base: BaseModel, events: Events) -> Splits:
    """At the usual length first, since `train` then finds the tokens in the cache."""
    has_room = base.task.name != "classify-image" and (base.max_length or _LONGEST) > _USUAL_LENGTH
    try:
        splits = _read(config, base, events)
        if not has_room or not splits.train.store.report.overlong:
            return splits
    except RowsRefused as error:
        if not has_room or not error.overlong:
            raise
    config.data.max_length = _LONGEST
    return _read(config, base, events)


def _read(config: Config, base: BaseModel, events: Events) -> Splits:
    """Skips bad rows if there are a few."""
    encoder, kind = create_encoder(config, base, date.today()), find_method(config.method.name).rows
    try:
        return load_splits(config.data, encoder, kind, config.train.seed, events)
    except RowsRefused as error:
        if not error.bad:
            raise
        config.data.bad_rows = "skip"
        splits = load_splits(config.data, encoder, kind, config.train.seed, events)
        report = splits.train.store.report
        if len(report.dropped) > _MOST_SKIPPED * report.rows:
            raise
        return splits


def _describe_data(starter: Starter, config: Config, splits: Splits, events: Events) -> None:
    store, rows = splits.train.store, len(splits.train)
    report, figures = store.report, lengths(store.rows["length"])
    found = f"{plural(report.rows, 'row')}, read as {', '.join(dict.fromkeys(s['name'] for s in report.shapes))}"
    events.say(f"Found {found}.")
    starter.data["train"] = Setting(starter.data["train"].value, found)
    held_out = f"holds out {plural(len(splits.held_out), 'row')}" if splits.held_out else "holds out no rows here"
    starter.data["eval"] = Setting("auto", f"{held_out}; or a file, a fraction such as 0.1, or none")
    length = config.data.max_length
    if length > _USUAL_LENGTH and not report.overlong:
        length = min(length, 1 << (figures["max"] - 1).bit_length())
    if splits.kind != "images":
        comment = f"tokens; the median row has {figures['median']:,}, and the longest {figures['max']:,}"
        starter.data["max_length"] = Setting(length, comment)
    if report.long_texts:
        starter.data["overlong"] = Setting(
            "split", "longer texts become several examples; truncate keeps only the start"
        )
    if config.data.bad_rows == "skip":
        starter.data["bad_rows"] = Setting("skip", "some rows can't be read; once they are mended, remove this")
        events.warn("Some rows can't be read, so the config has `data.bad_rows: skip`.")
    if report.dropped:
        events.warn(
            f"{len(report.dropped):,} of {plural(report.rows, 'row')} will be dropped. First: {report.dropped[0]}"
        )
    epochs = 3 if rows < 1_000 else 2 if rows < 5_000 else 1
    starter.epochs = Setting(epochs, f"passes over {plural(rows, 'row')}; a small set needs more than a large one")


def _fit_machine(starter: Starter, config: Config, base: BaseModel, splits: Splits, events: Events) -> None:
    """LoRA if it fits, since it is faster and exact; else QLoRA, and then shorter rows."""
    device = find_device("auto")
    free, dtype = free_memory(device), DTYPES[fastest_precision(device)]
    skeleton = add_adapter(build_skeleton(base), config.adapter, base.task)
    lora, qlora = (
        Footprint.of(skeleton, adapter, dtype, fast=True).tokens_that_fit(free, checkpointing=True)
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
    if length >= _SHORTEST and splits.kind != "images":
        starter.data["max_length"] = Setting(length - length % _SHORTEST, f"tokens; longer rows don't fit in {room}")
        events.warn(f"The longest rows don't fit in {room}, so data.max_length cuts them.")
    else:
        events.warn(f"Not even qlora fits in {room}. Choose a smaller --model, or train on another machine.")
