"""Finds the parts of a transformers model."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def unwrapped(model: Any) -> Any:
    """Returns the transformers model, with any adapter's layers inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def repeated_layers(model: Any) -> list[nn.Module]:
    """Returns the transformer blocks, which are the units of activation checkpointing and of sharding."""
    names = [name for name in model._no_split_modules or () if "Embedding" not in name]
    found = [
        module
        for module in model.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__.removeprefix("FSDP") in names
    ]
    nested = {inner for module in found for inner in module.modules() if inner is not module}
    return [module for module in found if module not in nested]


def is_in_head(model: Any, name: str) -> bool:
    """Tells whether the named module or tensor belongs to a task's head."""
    return any(head in name.split(".") for head in getattr(model, "head_names", ()))


def is_outside_body(model: Any, name: str) -> bool:
    """Tells whether the name belongs to a head, or to the pooler that an embedding model carries unused."""
    return is_in_head(model, name) or "pooler" in name.split(".")


def bypassed_modules(config: Any) -> tuple[str, ...]:
    """Returns the layers whose weights Mamba reads directly, so that adapters and quantisation don't work on them."""
    return ("dt_proj", "out_proj") if "mamba" in config.model_type or config.model_type == "falcon_h1" else ()
