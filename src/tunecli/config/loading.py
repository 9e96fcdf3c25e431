"""Loads a file or a mapping, with overrides, as a validated `Config`. An error names the line and suggests a fix."""

import copy
import glob
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tunecli.config.document import KeyPath, Origins, read_document, read_override
from tunecli.config.optimizers import OPTIMIZERS, OptimizerOptions
from tunecli.config.schema import Config, OptimizerSettings, Section, Shorthand
from tunecli.errors import UserError, nearest, suggest

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
SectionT = TypeVar("SectionT", bound=Section)
_PER_STEP = "train.batch_size (examples per optimizer step, in all; memory is set by train.micro_batch_tokens)"

# Our key, and what other tools call it.
_OTHER_NAMES = {
    "model.name": "base_model model_name model_name_or_path model_id pretrained_model_name_or_path",
    "model.tokenizer": "tokenizer_name tokenizer_name_or_path tokenizer_config",
    "model.chat_template": "template chat_template_path chat_template_jinja",
    "method.name": "stage rl trainer task loss_type",
    "method.beta": "pref_beta dpo_beta orpo_alpha rl_beta lambda",
    "adapter": "lora peft lora_config peft_config lora_parameters",
    "adapter.type": "finetuning_type fine_tune_type peft_type use_peft",
    "adapter.type: dora": "use_dora peft_use_dora",
    "adapter.type: qlora": "load_in_4bit quantization quantize bnb_4bit_quant_type",
    "adapter.type: qlora, with adapter.bits: 8": "load_in_8bit",
    "adapter.bits": "quantization_bit",
    "adapter.rank": "r lora_r lora_rank",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.targets": "target_modules lora_target lora_target_modules lora_target_linear",
    "adapter.ranks": "rank_pattern",
    "adapter.rslora": "use_rslora peft_use_rslora",
    "adapter.lora_plus": "loraplus_lr_ratio",
    "adapter.init": "init_lora_weights pissa_init",
    "adapter.full_modules": "modules_to_save lora_modules_to_save additional_target",
    "adapter.from": "adapter_name_or_path lora_model_dir resume_adapter_file",
    "data.train": "dataset datasets dataset_name train_file train_dataset data_path data_files path",
    "data.eval": "val_size val_set_size validation_split eval_dataset validation_file test_size test_datasets",
    "data.columns": "dataset_text_field text_column",
    "data.limit": "max_samples max_train_samples",
    "data.system": "system_prompt default_system",
    "data.max_length": "max_seq_length max_seq_len cutoff_len sequence_len block_size model_max_length",
    "train.epochs": "num_train_epochs num_epochs n_epochs",
    "train.max_steps": "iters steps",
    _PER_STEP: "gradient_accumulation_steps per_device_train_batch_size micro_batch_size global_batch_size",
    "train.learning_rate": "lr",
    "train.optimizer": "optim adam_beta1 adam_beta2 adam_epsilon",
    "train.schedule": "lr_scheduler_type lr_scheduler lr_schedule scheduler",
    "train.warmup": "warmup_steps warmup_ratio",
    "train.max_grad_norm": "gradient_clipping grad_clip clip_grad_norm",
    "train.precision": "bf16 fp16 dtype torch_dtype mixed_precision",
    "train.activation_checkpointing": "gradient_checkpointing grad_checkpoint",
    "train.fast (packing is on by default)": "packing sample_packing padding_free flash_attention",
    "train.eval_every": "eval_steps steps_per_eval eval_strategy evaluation_strategy",
    "train.save_every": "save_steps save_strategy checkpointing_steps",
    "train.shard": "fsdp fsdp_config deepspeed",
    "the flag --resume": "resume resume_from_checkpoint auto_resume_from_checkpoints",
    "callbacks": "report_to early_stopping_patience",
    "output": "output_dir adapter_path save_dir out_dir",
}
_OUR_NAME = {theirs: ours for ours, names in _OTHER_NAMES.items() for theirs in names.split()}

# These mean "which one" in any section, though each is also a key of one section in particular.
_WHICH = ("name", "type", "path")
_CHOICES = {"model": "name", "method": "name", "adapter": "type", "data": "train", "train.optimizer": "name"}


def load_config(source: ConfigSource, overrides: Sequence[str] = (), encoding: str | None = None) -> Config:
    """Reads and checks a config. Inputs that exist on disk come back as absolute paths.

    A file that is not in Unicode is read in `encoding`, or else in its own data.encoding, or else in a guessed one.
    """
    if isinstance(source, Mapping):
        values, origins, folder, name = _plain(source), Origins(), Path(), "run"
    else:
        path = Path(source).expanduser()
        (values, origins), folder, name = read_document(path, encoding), path.parent, path.stem
    if not isinstance(values, dict):
        raise UserError(f"{origins.source}: a config needs at least `model:` and `data:`; `tunecli init` writes one.")
    for override in overrides:
        _apply_override(values, override, origins)
    values = {key: value for key, value in values.items() if value is not None or key not in Config.model_fields}
    values.setdefault("output", f"runs/{name}")
    config = _validate(Config, values, (), origins)
    if origins.warnings and config.data.encoding != "auto" and encoding is None:
        with suppress(UserError):  # the data's encoding need not be one that the config could be in
            return load_config(source, overrides, config.data.encoding)
    config._origins, config._folder = origins, folder
    optimizer = OptimizerSettings(name=config.train.optimizer.name, **optimizer_options(config).given())
    checked = {"train.optimizer": optimizer, **_located_inputs(config, folder)}
    if any(override.startswith(("data.columns=", "data.columns.")) for override in overrides):
        checked["data.columns_guessed"] = False
    return config.with_values(checked)


def validate_section(schema: type[SectionT], values: Mapping[str, Any], config: Config, *path: str | int) -> SectionT:
    """Checks the options that stand at `path` against a schema that the config itself doesn't know."""
    return _validate(schema, dict(values), path, config._origins)


def optimizer_options(config: Config) -> OptimizerOptions:
    chosen = config.train.optimizer
    if chosen.name not in OPTIMIZERS:
        place = config.where("train", "optimizer", "name")
        raise UserError(f"{place}: there is no optimizer '{chosen.name}'. {suggest(chosen.name, OPTIMIZERS)}")
    return validate_section(OPTIMIZERS[chosen.name], chosen.options, config, "train", "optimizer")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else copy.copy(value)


def _first_key(path: KeyPath) -> str | None:
    """Returns the key that a section written in short stands for."""
    if path == ("train", "optimizer"):
        return "name"
    section = schema_at(Config, path) if len(path) == 1 else None
    return section.keys()[0] if section and issubclass(section, Shorthand) else None


def _apply_override(values: dict[str, Any], override: str, origins: Origins) -> None:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise UserError(f"'{override}' is not an override. Write KEY=VALUE, such as train.epochs=3.")
    place = f"override {override}"
    path: KeyPath = tuple(key.split("."))
    value = read_override(text, path, origins, place)
    # `adapter=qlora` changes the type and keeps the rest of the section.
    if (first := _first_key(path)) and not isinstance(value, dict):
        path = (*path, first)
    section = values
    for depth, part in enumerate(map(str, path[:-1]), start=1):
        inner = section.get(part)
        if not isinstance(inner, dict):
            first = _first_key(path[:depth])
            if inner is not None and first is None:
                raise UserError(f"{place}: {'.'.join(map(str, path[:depth]))} has no keys; set it as a whole.")
            section[part] = {} if inner is None else {first: inner}
            origins.places.setdefault(path[:depth], place)
        section = section[part]
    section[str(path[-1])] = value
    origins.places[path] = place


def _validate(schema: type[SectionT], values: dict[str, Any], root: KeyPath, origins: Origins) -> SectionT:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        by_key: dict[KeyPath, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(_key_of(detail, schema), []).append(detail)
        # A misspelt key is also a missing one, and the misspelling is the news.
        misspelt = {key[:-1] for key, details in by_key.items() if details[0]["type"] == "extra_forbidden"}
        problems = [
            f"{origins.of(root + key)}: {_explain(details, root + key, schema_at(schema, key[:-1]))}"
            for key, details in by_key.items()
            if details[0]["type"] != "missing" or key[:-1] not in misspelt
        ]
        raise UserError("\n".join(problems)) from None


def schema_at(schema: type[Section], path: KeyPath) -> type[Section] | None:
    for key in path:
        field = schema.model_fields.get(str(key))
        if not (field and isinstance(field.annotation, type) and issubclass(field.annotation, Section)):
            return None
        schema = field.annotation
    return schema


def _key_of(detail: ErrorDetails, schema: type[Section]) -> KeyPath:
    """Returns the error's location, without the labels that pydantic adds for the branches of a union."""
    location = detail["loc"]
    length = 0
    while length < len(location) and (schema_at(schema, location[:length]) or isinstance(location[length], int)):
        length += 1
    return location[:length]


def _explain(details: list[ErrorDetails], key: KeyPath, section: type[Section] | None) -> str:
    dotted, first = ".".join(map(str, key)), details[0]
    if first["type"] == "extra_forbidden":
        return f"unknown key '{dotted}'. {_advise_key(str(key[-1]), section.keys() if section else [], dotted)}"
    if first["type"] == "missing":
        return f"'{dotted}' is required."
    if first["type"] == "value_error":
        return f"{dotted}: {first['msg'].removeprefix('Value error, ')}."
    if first["type"] == "model_type":
        return f"'{dotted}' is a section: write its keys indented below it."
    wanted = " or ".join(
        dict.fromkeys(re.sub(r"^\w+ should (be )?|, unable to .*|, got .*| after val.*", "", d["msg"]) for d in details)
    )
    wanted = re.sub(r"less than or equal to (\d\d+)", lambda most: f"at most the limit of {int(most[1]):,}", wanted)
    match = nearest(str(first["input"]), re.findall(r"'([^']+)'", wanted))
    return f"{dotted} can't be {first['input']!r}; expected {wanted}." + (f" Did you mean '{match}'?" if match else "")


def _located_inputs(config: Config, folder: Path) -> dict[str, Any]:
    found: dict[str, Any] = {"output": os.path.expanduser(config.output)}  # noqa: PTH111 (keeps the spelling otherwise)
    for key in ("data.train", "data.eval"):
        if isinstance(sources := attrgetter(key)(config), list):
            found[key] = [_locate_data(source, folder) for source in sources]
    for key in ("model.name", "model.tokenizer", "model.chat_template", "adapter.start"):
        if name := attrgetter(key)(config):
            found[key] = _locate(name, folder) or name
    return found


def locate(config: Config, name: str) -> str | None:
    """Finds a path that the config names, for options that it doesn't know itself."""
    return _locate(name, config._folder)


def _locate(name: str, folder: Path) -> str | None:
    """Finds a path in the working directory, or else beside the config; with Windows' backslashes too."""
    for spelling in (name, name.replace("\\", "/")):
        for candidate in (os.path.expanduser(spelling), folder / spelling):  # noqa: PTH111 (never raises)
            if os.path.exists(candidate):  # noqa: PTH110 (never raises)
                return os.path.abspath(candidate)  # noqa: PTH100 (resolving links would lose a file's own name)
    return None


def _locate_data(source: str, folder: Path) -> str:
    """Finds a data source, which may also be a glob, or end in the name of a part, as in `book.xlsx@March`."""
    ends = [len(source), *(mark.start() for mark in re.finditer(r"(?<=..)[@:]", source))]
    for end in ends[:10]:
        if found := _locate(source[:end], folder):
            return found + source[end:]
    if re.search(r"[*?[]", source) and "\0" not in source:
        pattern = os.path.expanduser(source.replace("\\", "/"))  # noqa: PTH111
        for base in (Path.cwd(), folder.absolute()):
            # The folder's own name may hold brackets.
            if next(glob.iglob(located := os.path.join(glob.escape(str(base)), pattern), recursive=True), None):  # noqa: PTH118, PTH207
                return os.path.normpath(located)
    return source


def _full_names() -> dict[str, str]:
    """Returns each key's full name."""
    full_names = {"beta": "method.beta"}
    full_names |= {key: f"train.optimizer.{key}" for options in OPTIMIZERS.values() for key in options.model_fields}
    for name in Config.model_fields:
        if section := schema_at(Config, (name,)):
            full_names |= {key: f"{name}.{key}" for key in section.keys() if key not in full_names}  # noqa: SIM118
    return full_names | {name: f"{name}, at the top level" for name in Config.model_fields}


def _advise_key(key: str, siblings: list[str], dotted: str) -> str:
    """Returns what to write instead of the unknown `key`, whose full name is `dotted`."""
    full_names = {name: full_name for name, full_name in _full_names().items() if full_name != dotted}
    section = dotted.removesuffix(f".{key}")
    if key in _WHICH and section in _CHOICES:
        ours = "adapter.from" if dotted == "adapter.path" else f"{section}.{_CHOICES[section]}"
        return f"In tunecli that is {ours}."
    if key in _OUR_NAME:
        return f"In tunecli that is {_OUR_NAME[key]}."
    if key in full_names:
        return f"It belongs elsewhere: write it as {full_names[key]}."
    if "." in key:
        section, _, rest = key.partition(".")
        return f"In the file, write '{rest}' indented under '{section}:'."
    if not nearest(key, siblings) and (match := nearest(key, [*full_names, *_OUR_NAME])):
        return f"Did you mean {(_OUR_NAME | full_names)[match]}?"
    return suggest(key, siblings)
