"""Loads a file or a mapping, with overrides, as a validated `Config`. An error names the line and suggests a fix."""

import copy
import glob
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tunecli.config.document import KeyPath, Origins, read_document, read_override
from tunecli.config.optimizers import OPTIMIZERS, OptimizerOptions
from tunecli.config.other_tools import OUR_NAME, find_tool
from tunecli.config.schema import Config, OptimizerSettings, Section, Shorthand
from tunecli.errors import UserError, nearest, suggest

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
SectionT = TypeVar("SectionT", bound=Section)

# These mean "which one" in any section, though each is also a key of one section in particular.
_WHICH = ("name", "type", "path")
_CHOICES = {"model": "name", "method": "name", "adapter": "type", "data": "train", "train.optimizer": "name"}


def load_config(
    source: ConfigSource, overrides: Sequence[str] = (), encoding: str | None = None, *, origins: Origins | None = None
) -> Config:
    """Reads and checks a config. Inputs that exist on disk come back as absolute paths.

    A file that is not in Unicode is read in `encoding`, or else in its own data.encoding, or else in a guessed one.
    `origins` says where the keys of a mapping came from.
    """
    if isinstance(source, Mapping):
        values, origins, folder, name = _plain(source), origins or Origins(), Path(), "run"
    else:
        path = Path(source).expanduser()
        (values, origins), folder, name = read_document(path, encoding), path.parent, path.stem
    if not isinstance(values, dict):
        raise UserError(f"{origins.source}: a config needs at least `model:` and `data:`; `tunecli init` writes one.")
    if not isinstance(source, Mapping) and (tool := find_tool(values)):
        command = f"tunecli init --from {shlex.quote(origins.source)}"
        raise UserError(f"{origins.source} is a config of {tool}. `{command}` translates it into one of tunecli.")
    for override in overrides:
        _apply_override(values, override, origins)
    if origins.repeats:
        raise UserError(origins.repeats[0])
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
    if key in OUR_NAME:
        return f"In tunecli that is {OUR_NAME[key]}."
    if key in full_names:
        return f"It belongs elsewhere: write it as {full_names[key]}."
    if "." in key:
        section, _, rest = key.partition(".")
        return f"In the file, write '{rest}' indented under '{section}:'."
    if match := _misspelling_of(key, siblings):
        return f"Did you mean '{match}'?"
    if match := _misspelling_of(key, [*full_names, *OUR_NAME]):
        return f"Did you mean {(OUR_NAME | full_names)[match]}?"
    return f"Choose from: {', '.join(siblings)}." if siblings else "It takes none."


def _misspelling_of(key: str, choices: Iterable[str]) -> str | None:
    """Returns the key that this is a slip for. A shared word is no evidence: `wandb_name` doesn't mean `name`."""
    words, close = re.split("[-_ ]", key.lower()), []
    for choice in choices:
        its_words = choice.split("_")
        typed = "".join(word for word in words if word not in its_words)
        meant = "".join(word for word in its_words if word not in words)
        if meant.startswith(typed) or SequenceMatcher(None, typed, meant).ratio() >= 0.75:
            close.append(choice)
    return nearest(key, close)
