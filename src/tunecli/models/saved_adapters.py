"""Reads a saved adapter in the names of the model that it is put on.

An adapter may have been made on a wrapper's text-only class, whose `model.layers` the wrapper has under another name.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, load_peft_weights
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError, safe_open

from tunecli.models.experts import stacked_experts
from tunecli.models.structure import is_within, language_model, names_of, other_parts, unwrapped

PREFIX = "base_model.model."


@dataclass(frozen=True)
class Renaming:
    prefixes: dict[str, str]  # a module's name in the text-only class, and in the wrapper

    @classmethod
    def of(cls, model: Any) -> "Renaming":
        model = unwrapped(model)
        if not other_parts(model):
            return cls({})
        text, head = language_model(model), model.get_output_embeddings()
        (inside,), taken = names_of(model, [text]), dict(model.named_modules())
        prefixes = {f"model.{name}": f"{inside}.{name}" for name, _ in text.named_children()}
        prefixes["lm_head"] = next(iter(names_of(model, [head])), "lm_head")
        return cls({old: new for old, new in prefixes.items() if old not in taken and old != new})

    def __call__(self, key: str) -> str:
        """Returns the wrapper's name for a module or tensor, which may have peft's prefix."""
        name = key.removeprefix(PREFIX)
        old = next((old for old in self.prefixes if is_within(name, [old])), None)
        return key.removesuffix(name) + self.prefixes[old] + name.removeprefix(old) if old else key

    @property
    def key_mapping(self) -> dict[str, str] | None:
        """Returns the same in the form that peft takes."""
        return {rf"^{re.escape(old)}\.": f"{new}." for old, new in self.prefixes.items()} or None


@dataclass(frozen=True)
class SavedAdapter:
    config: Any  # peft's
    renamed: Renaming  # from a stored tensor's key to the one that peft gives it on this model


def read_adapter(model: Any, folder: Path) -> SavedAdapter:
    """Reads an adapter's config, for a model that has no adapter yet."""
    config, renamed = PeftConfig.from_pretrained(str(folder)), Renaming.of(model)
    if isinstance(config, LoraConfig) and not config.target_parameters and stacked_experts(model):
        # peft saves endings such as `down_proj`, and on loading takes them for the experts too. The tensors tell.
        layers = {name.partition(".lora_")[0] for name in tensor_names(folder) if ".lora_" in name}
        if layers and layers <= dict(model.named_modules()).keys():
            config.target_modules = layers
    if not (renamed.prefixes and isinstance(config, LoraConfig)):
        return SavedAdapter(config, Renaming({}))
    if all(renamed(name) == name for name in tensor_names(folder)):
        return SavedAdapter(config, Renaming({}))
    # In full names, since the adapter's endings and patterns would fit other modules in the wrapper.
    original = Renaming({new: old for old, new in renamed.prefixes.items()})
    parts = other_parts(model)
    names = {name: original(name) for name, _ in model.named_modules() if name and not is_within(name, parts)}
    config.target_modules = {name for name, old in names.items() if check_target_module_exists(config, old)}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    if config.modules_to_save:
        endings = tuple(f".{ending}" for ending in config.modules_to_save)
        config.modules_to_save = [name for name, old in names.items() if f".{old}".endswith(endings)]
    config.target_parameters = config.target_parameters and list(map(renamed, config.target_parameters))
    for field in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(by_name := getattr(config, field), dict):
            setattr(config, field, {renamed(name): value for name, value in by_name.items()})
    return SavedAdapter(config, renamed)


def tensor_names(folder: Path) -> frozenset[str]:
    """Returns the names of an adapter's tensors, without peft's prefix. Damage is reported on loading."""
    keys: Any = ()
    with suppress(OSError, RuntimeError, SafetensorError):
        if (folder / SAFETENSORS_WEIGHTS_NAME).is_file():
            with safe_open(folder / SAFETENSORS_WEIGHTS_NAME, "numpy") as tensors:
                keys = tensors.keys()
        elif (folder / WEIGHTS_NAME).is_file():
            keys = load_peft_weights(str(folder), "meta")
    return frozenset(key.removeprefix(PREFIX) for key in keys)
