"""The objectives, and the registry that finds them by name. Nothing here imports torch."""

import inspect
import pkgutil
from functools import partial
from importlib.metadata import entry_points

from tunecli.config import Config, validate_section
from tunecli.config.loading import locate
from tunecli.config.schema import MethodSettings
from tunecli.errors import UserError, first_line, suggest
from tunecli.methods.base import (
    CoupledMethod,
    Mean,
    Method,
    Scores,
    logsigmoid,
    lower_is_better,
    per_example,
    per_token,
)
from tunecli.tasks.registry import Task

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
    "grpo": "tunecli.methods.grpo:GRPO",
    "reward": "tunecli.methods.reward:Reward",
    "distill": "tunecli.methods.distill:Distill",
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
    """Returns the config's method, and refuses the keys that would have no effect with it."""
    schema = find_method(config.method.name, config.where("method", "name"))
    method = validate_section(schema, config.method.options, config, "method")
    method = method.with_paths(partial(locate, config))
    if method.needs_reference and schema.collect is not Method.collect:
        raise UserError(f"{config.method.name}: reference scores are kept by row, so `collect` can't change the rows.")
    spec, chosen = method.task.spec, f"method {config.method.name} and adapter.type {config.adapter.type}"
    if config.adapter.type == "head" and not spec.has_head:
        raise UserError(f"{config.where('adapter', 'type')}: {chosen} don't go together; only a classifier has a head.")
    has_two_rates = spec.has_head and config.adapter.type != "head"
    for key in (*(() if has_two_rates else ["train.head_learning_rate"]), *spec.unused_keys):
        name, inner = key.split(".")
        section = getattr(config, name)
        if getattr(section, inner) != type(section).model_fields[inner].default:
            raise UserError(f"{config.where(name, inner)}: {key} has no effect with {chosen}; remove it.")
    return method


def method_settings(config: Config, method: Method) -> MethodSettings:
    """Returns the config's `method` section with every option, defaults included."""
    return MethodSettings(name=config.method.name, **method.model_dump(mode="json", by_alias=True))
