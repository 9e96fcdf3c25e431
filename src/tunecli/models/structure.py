"""Finds the parts of a transformers model."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def unwrapped(model: Any) -> Any:
    """Returns the transformers model, with any adapter's layers inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_wrapper(config: Any) -> bool:
    """Tells whether the config holds a language model's own, beside those of towers for pictures or sound."""
    return not config.is_encoder_decoder and config.get_text_config() is not config


def language_model(model: Any) -> Any:
    """Returns the module that turns tokens into hidden states, without towers or a head."""
    model = unwrapped(model)
    text = model.get_decoder() if is_wrapper(model.config) else model.base_model
    has_head = hasattr(text, "lm_head") and hasattr(text, "model")  # Llama 4 answers both with its causal model
    return text.model if has_head else text


def other_parts(model: Any) -> dict[str, nn.Module]:
    """Returns what a wrapper holds beside its language model and head, by name: towers, projectors and the like."""
    model = unwrapped(model)
    body, text = model.base_model, language_model(model)
    if text is body or text is model:
        return {}
    own = {text, model.get_input_embeddings(), model.get_output_embeddings()}
    parts = names_of(model, (child for child in body.children() if own.isdisjoint(child.modules())))
    return {name: part for name, part in parts.items() if not is_in_head(model, name)}


def towers(model: Any) -> dict[str, nn.Module]:
    """Returns a wrapper's encoders of pictures and of sound, by name."""
    parts = other_parts(model)
    encoders = [unwrapped(model).get_encoder(modality) for modality in ("image", "audio") if parts]
    return {name: part for name, part in parts.items() if part in encoders}


def vision_tower(model: Any) -> Any:
    """Returns a wrapper's encoder of pictures, or None."""
    return next((each for each in towers(model).values() if each is unwrapped(model).get_encoder("image")), None)


def projectors(model: Any) -> dict[str, nn.Module]:
    """Returns the modules between the vision tower and the language model, by name.

    They stand beside the tower or else, as in Qwen-VL, are its own children after its blocks.
    """
    if (tower := vision_tower(model)) is None:
        return {}
    encoders = towers(model)
    found = [part for name, part in other_parts(model).items() if name not in encoders and "audio" not in name]
    if not any(map(_has_weights, found)):
        blocks = set(_blocks(tower))
        found = list(itertools.takewhile(lambda child: blocks.isdisjoint(child.modules()), [*tower.children()][::-1]))
    callable_ones = (each for part in found for each in (part if isinstance(part, nn.ModuleList) else [part]))
    return names_of(unwrapped(model), filter(_has_weights, callable_ones))


def routers(model: Any) -> dict[str, nn.Module]:
    """Returns the modules that choose each token's experts, by name."""
    found = (
        child
        for module in language_model(model).modules()
        for name, child in module.named_children()
        if name == "router" or (name == "gate" and hasattr(module, "experts"))
    )
    return names_of(unwrapped(model), found)


def repeated_layers(model: Any) -> list[nn.Module]:
    """Returns the transformer blocks of the language model, and of a tower that is trained."""
    layers = _blocks(unwrapped(model))
    frozen = {inner for part in other_parts(model).values() for inner in part.modules()}
    for tower in towers(model).values():
        if any(parameter.requires_grad for block in _blocks(tower) for parameter in block.parameters()):
            frozen -= set(tower.modules())
    return [layer for layer in layers if layer not in frozen]


def _blocks(model: nn.Module) -> list[nn.Module]:
    names = [name for name in getattr(model, "_no_split_modules", None) or () if "Embedding" not in name]
    found = [
        module
        for module in model.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__.removeprefix("FSDP") in names
    ]
    nested = {inner for module in found for inner in module.modules() if inner is not module}
    return [module for module in found if module not in nested]


def names_of(model: nn.Module, modules: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Returns these modules by their names in the model."""
    wanted = set(modules)
    return {name: module for name, module in model.named_modules() if module in wanted}


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def is_within(name: str, parents: Iterable[str]) -> bool:
    """Tells whether the named module or tensor is one of these modules, or lies inside one."""
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def is_in_head(model: Any, name: str) -> bool:
    """Tells whether the named module or tensor belongs to a task's head."""
    return any(head in name.split(".") for head in getattr(model, "head_names", ()))


def is_outside_body(model: Any, name: str) -> bool:
    """Tells whether the name belongs to a head, or to the pooler that an embedding model carries unused."""
    return is_in_head(model, name) or "pooler" in name.split(".")


def bypassed_modules(config: Any) -> tuple[str, ...]:
    """Returns the layers whose weights Mamba reads directly, so that adapters and quantisation don't work on them."""
    return ("dt_proj", "out_proj") if "mamba" in config.model_type or config.model_type == "falcon_h1" else ()


def unadapted_name(name: str) -> str:
    """Returns the name that a module or tensor had before peft wrapped it."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.\w+)", "", name)
