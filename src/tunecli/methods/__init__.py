"""The objectives, and the registry that finds them by name. Nothing here imports torch."""

import inspect
import pkgutil
from importlib.metadata import entry_points

from tunecli.config import Config, validate_section
from tunecli.errors import UserError, first_line, suggest
from tunecli.methods.base import (
    CoupledMethod,
    Mean,
    Method,
    Scores,
    Task,
    logsigmoid,
    lower_is_better,
    per_example,
    per_token,
)

__all__ = [
    "CoupledMethod",
    "Mean",
    "Method",
    "Scores",
    "Task",
    "logsigmoid",
    "lower_is_better",
    "per_example",
    "per_token",
]

ENTRY_POINT_GROUP = "tunecli.methods"
BUILT_IN = {
    "sft": "tunecli.methods.sft:SFT",
    "dpo": "tunecli.methods.dpo:DPO",
    "orpo": "tunecli.methods.orpo:ORPO",
    "simpo": "tunecli.methods.simpo:SimPO",
    "kto": "tunecli.methods.kto:KTO",
    "classify": "tunecli.methods.classify:Classify",
    "embed": "tunecli.methods.embed:Embed",
    "classify-image": "tunecli.methods.classify:ClassifyImage",
}


def find_method(name: str, place: str = "method") -> type[Method]:
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name])
    plug_ins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plug_ins.names:
        raise UserError(f"{place}: there is no method '{name}'. {suggest(name, [*BUILT_IN, *plug_ins.names])}")
    try:
        method = plug_ins[name].load()
    except (ImportError, AttributeError) as error:
        raise UserError(f"{place}: the plug-in for '{name}' doesn't load: {first_line(error)}") from error
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise UserError(f"{place}: the plug-in {plug_ins[name].value} must subclass tunecli.methods.Method.")
    if inspect.isabstract(method):
        raise UserError(f"{place}: the plug-in {plug_ins[name].value} must define measure().")
    return method


def create_method(config: Config) -> Method:
    """The config's method. Its options, defaults included, are written back to the config."""
    chosen = config.method
    schema = find_method(chosen.name, config.where("method", "name"))
    method = validate_section(schema, chosen.options, config, "method")
    config.method = type(chosen)(name=chosen.name, **method.model_dump(mode="json", by_alias=True))
    _refuse_unused_keys(config, method.task)
    return method


def _refuse_unused_keys(config: Config, task: Task) -> None:
    unused = [] if task.has_head and config.adapter.type != "head" else [("train", "head_learning_rate")]
    if not task.generates:
        unused += [("data", "system"), ("data", "chat"), ("model", "chat_template")]
    if task.name == "classify-image":
        unused += [("model", "tokenizer"), ("model", "add_tokens"), ("data", "max_length"), ("data", "overlong")]
    chosen = f"method {config.method.name} and adapter.type {config.adapter.type}"
    if config.adapter.type == "head" and not task.has_head:
        raise UserError(f"{config.where('adapter', 'type')}: {chosen} don't go together; only a classifier has a head.")
    for name, key in unused:
        section = getattr(config, name)
        if getattr(section, key) != type(section).model_fields[key].default:
            raise UserError(f"{config.where(name, key)}: {name}.{key} has no effect with {chosen}; remove it.")
