"""The parts of a transformers model."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def unwrapped(model: Any) -> Any:
    """The transformers model, with any adapter's layers inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def repeated_layers(model: Any) -> list[nn.Module]:
    """The units of recomputation and of sharding."""
    names = [name for name in model._no_split_modules or () if "Embedding" not in name]
    found = [
        module
        for module in model.modules()
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__.removeprefix("FSDP") in names
    ]
    nested = {inner for module in found for inner in module.modules() if inner is not module}
    return [module for module in found if module not in nested]


def is_in_head(model: Any, name: str) -> bool:
    """`name` is a module's or a tensor's."""
    return any(head in name.split(".") for head in getattr(model, "head_names", ()))


def is_outside_body(model: Any, name: str) -> bool:
    """A head, or the pooler that an embedding model carries along unused."""
    return is_in_head(model, name) or "pooler" in name.split(".")


def bypassed_modules(config: Any) -> tuple[str, ...]:
    """Layers whose weights Mamba reads directly, so that neither an adapter nor quantisation works on them."""
    return ("dt_proj", "out_proj") if "mamba" in config.model_type or config.model_type == "falcon_h1" else ()
