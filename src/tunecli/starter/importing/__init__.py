"""`init --from` translates the config of Axolotl, LLaMA-Factory or TRL into one of ours."""

import textwrap
from pathlib import Path
from typing import Any

import yaml

from tunecli import files
from tunecli.config import Config, load_config
from tunecli.config.document import read_document
from tunecli.config.other_tools import find_tool
from tunecli.errors import UserError
from tunecli.methods import create_method
from tunecli.starter.importing.axolotl import AXOLOTL
from tunecli.starter.importing.llama_factory import LLAMA_FACTORY
from tunecli.starter.importing.translation import Translation
from tunecli.starter.importing.trl import TRL, guess_method
from tunecli.starter.writing import path_for_config

_TOOLS = {tool.name: tool for tool in (AXOLOTL, LLAMA_FACTORY, TRL)}
_METHODS = ("sft", "dpo", "orpo", "simpo", "kto", "grpo", "reward", "distill")


def import_config(source: Path, output: Path, method: str | None, model: str | None, data: str | None) -> str:
    """Writes the translation, and returns the listing of keys. `model` and `data` replace the file's own."""
    if not source.is_file():
        raise UserError(f"--from: there is no file {source}. Name the other tool's YAML or JSON config.")
    values, origins = read_document(source)  # of a repeated key the last holds, as in those tools
    if not isinstance(values, dict) or not (name := find_tool(values)):
        raise UserError(
            f"{source} is not a config of Axolotl, LLaMA-Factory or TRL, which name their model in `base_model` or "
            "`model_name_or_path`. `tunecli init DATA` writes a config for your data."
        )
    t = Translation(_TOOLS[name], values, origins, output)
    t.remarks += origins.warnings
    _choose_method(t, method)
    t.tool.translate(t)
    for key, given, flag in (("model.name", model, "--model NAME"), ("data.train", data, "DATA")):
        if given:
            t.replace(key, path_for_config(output, given))
        elif key not in t.settings:
            raise UserError(f"{source} names no {key.partition('.')[0]}. Give it: tunecli init {flag} --from {source}")
    settings = _nested(t.settings)
    create_method(load_config(settings, origins=t.origins()))

    lines = [f"From {source}, a config of {name} for {t.method}.", *t.listing()]
    lines = ["".join(each if each.isprintable() else " " for each in line) for line in lines]  # or a comment could end
    wrapped = [part for line in lines for part in _wrap(line)]
    sections = [yaml.safe_dump({key: each}, sort_keys=False, allow_unicode=True) for key, each in settings.items()]
    files.write_text(output, "\n".join([*sections, "".join(f"# {line}\n" for line in wrapped)]))
    return "\n".join(wrapped) + "\n"


def _choose_method(t: Translation, asked: str | None) -> None:
    own, keys = t.tool.method(t) or (None, "")
    key, choices = keys.partition(" ")[0], ", ".join(_METHODS)
    if asked and asked not in _METHODS:
        raise UserError(f"--method: {asked} can't be imported. Choose from: {choices}.")
    if own and own not in _METHODS:
        if not asked:
            raise t.error(key, f"tunecli has no {own} training. To carry the rest over, pass --method: {choices}.")
        t.refuse(keys, f"tunecli has no {own} training, so {asked} is used")
        own = None
    if own and asked and own != asked:
        raise t.error(key, f"this config is for {own}, and --method says {asked}. Leave --method out.")
    method = own or asked or (guess_method(t) if t.tool is TRL else "sft")
    if not method:
        raise UserError(f"{t.source} is a config of TRL, where the command names the method. Pass --method: {choices}.")
    t.method = method
    if own:
        t.set("method.name", method, keys)
    else:
        t.settings["method.name"] = method


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns dotted keys as sections, in the order of the reference."""
    nested: dict[str, Any] = {}
    for key in sorted(settings, key=lambda key: Config.keys().index(key.partition(".")[0])):
        *path, last = key.split(".")
        section = nested
        for name in path:
            section = section.setdefault(name, {})
        section[last] = settings[key]
    return nested


def _wrap(line: str) -> list[str]:
    return textwrap.wrap(line, 118, subsequent_indent="      ", break_long_words=False, break_on_hyphens=False)
