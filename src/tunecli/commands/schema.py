import pkgutil
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from tunecli import callbacks, methods
from tunecli.config.optimizers import OPTIMIZERS
from tunecli.config.schema import (
    AdapterSettings,
    Config,
    DataSettings,
    MethodSettings,
    ModelSettings,
    Named,
    OptimizerSettings,
    TrainSettings,
)
from tunecli.methods import rewards

_EXPONENT = {"type": "string", "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"}
_USERS_OWN = {"type": "string", "pattern": "[:.]"}
_HUB_DATA_SET = {
    "type": "object",
    "properties": {key: {"type": "string"} for key in ("name", "config", "split")},
    "required": ["name"],
    "additionalProperties": False,
}


class _AsWritten(GenerateJsonSchema):
    """Describes values as a config may write them."""

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), _EXPONENT]}  # YAML 1.1 reads 1e-4 as text

    def list_schema(self, schema: core_schema.ListSchema) -> JsonSchemaValue:
        listed = super().list_schema(schema)
        return {"anyOf": [listed, listed["items"]]}  # one item stands for a list of it

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Names the bounds of a union as JSON Schema does, where pydantic leaves its own `gt` and `le`."""
        names = self.ValidationsMapping.numeric
        return {names.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def config_schema() -> dict[str, Any]:
    """Return a JSON Schema of the config, for editors. It takes the names of the plug-ins that are installed."""
    plug_ins = {"enum": sorted(entry_points(group=methods.ENTRY_POINT_GROUP).names - methods.BUILT_IN.keys())}
    # Each section that chooses by name: the options of each name, and what other names it takes.
    choices: dict[type[BaseModel], tuple[Mapping[str, type[BaseModel]], Sequence[JsonSchemaValue]]] = {
        MethodSettings: (_resolved(methods.BUILT_IN), [plug_ins] if plug_ins["enum"] else []),
        OptimizerSettings: (OPTIMIZERS, []),
        Named: (_resolved(callbacks.BUILT_IN), [_USERS_OWN]),
        rewards.RewardSettings: (rewards.BUILT_IN, [_USERS_OWN]),
    }
    shorthands: list[type[BaseModel]] = [ModelSettings, AdapterSettings, DataSettings, *choices]
    models: list[type[BaseModel]] = [Config, TrainSettings, *shorthands]
    models += [each for options, _ in choices.values() for each in options.values()]
    references, whole = models_json_schema([(each, "validation") for each in models], schema_generator=_AsWritten)
    names = {model: reference["$ref"].rpartition("/")[2] for (model, _), reference in references.items()}
    definitions = whole["$defs"]

    for section, (options, others) in choices.items():
        own = definitions[names[section]]
        name = own["properties"]["name"]
        own["properties"]["name"] = {"description": "Which one.", "anyOf": [{"enum": list(options)}, *others]}
        own["allOf"] = []
        for choice, model in options.items():
            definitions[names[model]]["properties"] |= {key: {} for key in own["properties"]}
            is_chosen = {"properties": {"name": {"const": choice}}, "required": ["name"]}
            if choice == name.get("default"):
                del is_chosen["required"]
            own["allOf"].append({"if": is_chosen, "then": references[model, "validation"]})
    reward = definitions[names[rewards.RewardSettings]]
    reward["anyOf"] = [{"required": ["name"]}, {"required": ["model"], "propertyNames": {"enum": ["model", "weight"]}}]

    # What the schema's validators take beside their declared types.
    data, train = (definitions[names[each]]["properties"] for each in (DataSettings, TrainSettings))
    sources = {"type": "array", "items": {"anyOf": [{"type": "string"}, _HUB_DATA_SET]}, "minItems": 1}
    data["train"]["anyOf"] += [_HUB_DATA_SET, sources]
    data["eval"]["anyOf"] += [_HUB_DATA_SET, sources, {"enum": [None, False, 0]}]
    train["loss_scale"]["anyOf"].append({"const": False})  # YAML 1.1's reading of `off`

    for section in shorthands:
        long = definitions[names[section]]
        first = long["properties"][next(iter(section.model_fields))]
        # A mapping is always the long form.
        short = {"allOf": [first, {"not": {"type": "object"}}]}
        definitions[names[section]] = {"description": long.pop("description"), "anyOf": [short, long]}
    config = definitions.pop(names[Config])
    for key in config["properties"].keys() - config["required"]:  # a key with nothing under it is as good as absent
        config["properties"][key] = {"anyOf": [config["properties"][key], {"type": "null"}]}
    return {"$schema": _AsWritten.schema_dialect, **config, "title": "tunecli config", "$defs": definitions}


def _resolved(registry: Mapping[str, str]) -> dict[str, type[BaseModel]]:
    return {name: pkgutil.resolve_name(place) for name, place in registry.items()}
